/* Workers: progress, addresses and sleeping. */
#ifndef RUCX_WORKER_H
#define RUCX_WORKER_H

#include <ucp/api/rucx/handles.h>

BEGIN_C_DECLS

/* What wakes a sleeping worker. */
typedef enum ucp_wakeup_event_types {
    UCP_WAKEUP_RMA = 1 << 0,
    UCP_WAKEUP_AMO = 1 << 1,
    UCP_WAKEUP_TAG_SEND = 1 << 2,
    UCP_WAKEUP_TAG_RECV = 1 << 3,
    UCP_WAKEUP_TX = 1 << 10,
    UCP_WAKEUP_RX = 1 << 11,
    UCP_WAKEUP_EDGE = 1 << 16
} ucp_wakeup_event_t;

/* For a worker's `flags`. */
typedef enum {
    UCP_WORKER_FLAG_IGNORE_REQUEST_LEAK = 1 << 0
} ucp_worker_flags_t;

/* Bits of `field_mask` in ucp_worker_params_t. */
enum ucp_worker_params_field {
    UCP_WORKER_PARAM_FIELD_THREAD_MODE = 1 << 0,
    UCP_WORKER_PARAM_FIELD_CPU_MASK = 1 << 1,
    UCP_WORKER_PARAM_FIELD_EVENTS = 1 << 2,
    UCP_WORKER_PARAM_FIELD_USER_DATA = 1 << 3,
    UCP_WORKER_PARAM_FIELD_EVENT_FD = 1 << 4,
    UCP_WORKER_PARAM_FIELD_FLAGS = 1 << 5,
    UCP_WORKER_PARAM_FIELD_NAME = 1 << 6,
    UCP_WORKER_PARAM_FIELD_AM_ALIGNMENT = 1 << 7,
    UCP_WORKER_PARAM_FIELD_CLIENT_ID = 1 << 8
};

/* How to make a worker. `event_fd` is an epoll descriptor of the caller's, for the worker to join. */
typedef struct ucp_worker_params {
    uint64_t field_mask;
    ucs_thread_mode_t thread_mode;
    ucs_cpu_set_t cpu_mask;
    unsigned events;
    void *user_data;
    int event_fd;
    uint64_t flags;
    const char *name;
    size_t am_alignment;
    uint64_t client_id;
} ucp_worker_params_t;

/* For `address_flags`: leave out the paths that work only within this machine. */
typedef enum {
    UCP_WORKER_ADDRESS_FLAG_NET_ONLY = 1 << 0
} ucp_worker_address_flags_t;

/* Bits of `field_mask` in ucp_worker_attr_t. */
enum ucp_worker_attr_field {
    UCP_WORKER_ATTR_FIELD_THREAD_MODE = 1 << 0,
    UCP_WORKER_ATTR_FIELD_ADDRESS = 1 << 1,
    UCP_WORKER_ATTR_FIELD_ADDRESS_FLAGS = 1 << 2,
    UCP_WORKER_ATTR_FIELD_MAX_AM_HEADER = 1 << 3,
    UCP_WORKER_ATTR_FIELD_NAME = 1 << 4,
    UCP_WORKER_ATTR_FIELD_MAX_INFO_STRING = 1 << 5
};

/* Facts about a worker. The caller releases `address`. */
typedef struct ucp_worker_attr {
    uint64_t field_mask;
    ucs_thread_mode_t thread_mode;
    uint32_t address_flags;
    ucp_address_t *address;
    size_t address_length;
    size_t max_am_header;
    char name[UCP_ENTITY_NAME_MAX];
    size_t max_debug_string;
} ucp_worker_attr_t;

/* Bits of `field_mask` in ucp_worker_address_attr_t. */
enum ucp_worker_address_attr_field {
    UCP_WORKER_ADDRESS_ATTR_FIELD_UID = 1 << 0
};

/* Facts about an address. */
typedef struct ucp_worker_address_attr {
    uint64_t field_mask;
    uint64_t worker_uid;
} ucp_worker_address_attr_t;

/* Makes a worker in the context. */
ucs_status_t ucp_worker_create(ucp_context_h context, const ucp_worker_params_t *params,
                               ucp_worker_h *worker);

/* Frees a worker, along with the endpoints that it still has. */
void ucp_worker_destroy(ucp_worker_h worker);

/* Fills the fields that the mask names. */
ucs_status_t ucp_worker_query(ucp_worker_h worker, ucp_worker_attr_t *attr);

/* Describes the worker, for people. */
void ucp_worker_print_info(ucp_worker_h worker, FILE *stream);

/* Frees an address that this worker gave out. */
void ucp_worker_release_address(ucp_worker_h worker, ucp_address_t *address);

/* Tells which worker an address belongs to. */
ucs_status_t ucp_worker_address_query(ucp_address_t *address, ucp_worker_address_attr_t *attr);

/* Moves operations along and runs their callbacks, without waiting; not from a callback. Returns 0 if
 * idle. */
unsigned ucp_worker_progress(ucp_worker_h worker);

/* Gives the descriptor that becomes readable when an armed worker has work. The worker owns it. */
ucs_status_t ucp_worker_get_efd(ucp_worker_h worker, int *fd);

/* Call before each sleep on that descriptor. UCS_ERR_BUSY means there is work already: progress, then arm
 * again. */
ucs_status_t ucp_worker_arm(ucp_worker_h worker);

/* Sleeps until there is work or a signal. Progress until idle first. */
ucs_status_t ucp_worker_wait(ucp_worker_h worker);

/* Pauses while a peer is expected to write to the address. May return before it has. */
void ucp_worker_wait_mem(ucp_worker_h worker, void *address);

/* Wakes the worker. Any thread may call it, in every thread mode. */
ucs_status_t ucp_worker_signal(ucp_worker_h worker);

END_C_DECLS

#endif
