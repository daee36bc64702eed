/* Small types that settings and parameters use. */
#ifndef RUCX_TYPES_H
#define RUCX_TYPES_H

#include <sys/socket.h>

#include <ucs/sys/compiler_def.h>

/* How much a log line matters, the gravest first. */
typedef enum {
    UCS_LOG_LEVEL_FATAL = 0,
    UCS_LOG_LEVEL_ERROR = 1,
    UCS_LOG_LEVEL_WARN = 2,
    UCS_LOG_LEVEL_DIAG = 3,
    UCS_LOG_LEVEL_INFO = 4,
    UCS_LOG_LEVEL_DEBUG = 5,
    UCS_LOG_LEVEL_TRACE = 6,
    UCS_LOG_LEVEL_TRACE_REQ = 7,
    UCS_LOG_LEVEL_TRACE_DATA = 8,
    UCS_LOG_LEVEL_TRACE_ASYNC = 9,
    UCS_LOG_LEVEL_TRACE_FUNC = 10,
    UCS_LOG_LEVEL_TRACE_POLL = 11,
    UCS_LOG_LEVEL_LAST = 12,
    UCS_LOG_LEVEL_PRINT = 13
} ucs_log_level_t;

/* What ucp_config_print writes. */
typedef enum {
    UCS_CONFIG_PRINT_CONFIG = 1 << 0,
    UCS_CONFIG_PRINT_HEADER = 1 << 1,
    UCS_CONFIG_PRINT_DOC = 1 << 2,
    UCS_CONFIG_PRINT_HIDDEN = 1 << 3,
    UCS_CONFIG_PRINT_COMMENT_DEFAULT = 1 << 4
} ucs_config_print_flags_t;

/* A socket address and its length. */
typedef struct ucs_sock_addr {
    const struct sockaddr *addr;
    socklen_t addrlen;
} ucs_sock_addr_t;

#endif
