/* Requests: the options of every *_nbx call, and how an operation ends. */
#ifndef RUCX_REQUEST_H
#define RUCX_REQUEST_H

#include <ucp/api/rucx/handles.h>

BEGIN_C_DECLS

/* The tag and the length in bytes of a matched message. */
typedef struct ucp_tag_recv_info {
    ucp_tag_t sender_tag;
    size_t length;
} ucp_tag_recv_info_t;

/* Ends a send, a remote access, a flush or a close. */
typedef void (*ucp_send_nbx_callback_t)(void *request, ucs_status_t status, void *user_data);

/* Ends a tagged receive. */
typedef void (*ucp_tag_recv_nbx_callback_t)(void *request, ucs_status_t status,
                                            const ucp_tag_recv_info_t *tag_info, void *user_data);

/* Ends a stream receive, with the number of bytes that came. */
typedef void (*ucp_stream_recv_nbx_callback_t)(void *request, ucs_status_t status, size_t length,
                                               void *user_data);

/* Ends the receive of an active message's data. */
typedef void (*ucp_am_recv_data_nbx_callback_t)(void *request, ucs_status_t status, size_t length,
                                                void *user_data);

/* Bits of `op_attr_mask`. NO_IMM_CMPL always calls back; FORCE_IMM_CMPL fails rather than return a
 * request. */
typedef enum {
    UCP_OP_ATTR_FIELD_REQUEST = 1 << 0,
    UCP_OP_ATTR_FIELD_CALLBACK = 1 << 1,
    UCP_OP_ATTR_FIELD_USER_DATA = 1 << 2,
    UCP_OP_ATTR_FIELD_DATATYPE = 1 << 3,
    UCP_OP_ATTR_FIELD_FLAGS = 1 << 4,
    UCP_OP_ATTR_FIELD_REPLY_BUFFER = 1 << 5,
    UCP_OP_ATTR_FIELD_MEMORY_TYPE = 1 << 6,
    UCP_OP_ATTR_FIELD_RECV_INFO = 1 << 7,
    UCP_OP_ATTR_FIELD_MEMH = 1 << 8,
    UCP_OP_ATTR_FIELD_REMOTE_DATATYPE = 1 << 9,
    UCP_OP_ATTR_FIELD_REMOTE = 1 << 10,
    UCP_OP_ATTR_FIELD_REMOTE_COUNT = 1 << 11,
    UCP_OP_ATTR_FLAG_NO_IMM_CMPL = 1 << 16,
    UCP_OP_ATTR_FLAG_FAST_CMPL = 1 << 17,
    UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL = 1 << 18,
    UCP_OP_ATTR_FLAG_MULTI_SEND = 1 << 19
} ucp_op_attr_t;

/* Options of one operation. With an empty mask, the buffer is plain bytes and nothing is called back. */
typedef struct {
    uint32_t op_attr_mask;
    uint32_t flags;
    void *request;
    union {
        ucp_send_nbx_callback_t send;
        ucp_tag_recv_nbx_callback_t recv;
        ucp_stream_recv_nbx_callback_t recv_stream;
        ucp_am_recv_data_nbx_callback_t recv_am;
    } cb;
    ucp_datatype_t datatype;
    void *user_data;
    void *reply_buffer;
    ucs_memory_type_t memory_type;
    union {
        size_t *length;
        ucp_tag_recv_info_t *tag_info;
    } recv_info;
    ucp_mem_h memh;
    ucp_datatype_t remote_datatype;
    const void *remote;
    size_t remote_count;
} ucp_request_param_t;

/* Bits of `field_mask` in ucp_request_attr_t. */
typedef enum {
    UCP_REQUEST_ATTR_FIELD_INFO_STRING = 1 << 0,
    UCP_REQUEST_ATTR_FIELD_INFO_STRING_SIZE = 1 << 1,
    UCP_REQUEST_ATTR_FIELD_STATUS = 1 << 2,
    UCP_REQUEST_ATTR_FIELD_MEM_TYPE = 1 << 3
} ucp_req_attr_field;

/* Facts about a request. The caller provides `debug_string` and its size. */
typedef struct {
    uint64_t field_mask;
    char *debug_string;
    size_t debug_string_size;
    ucs_status_t status;
    ucs_memory_type_t mem_type;
} ucp_request_attr_t;

/* UCS_INPROGRESS until the operation ends, then its result. Makes no progress. */
ucs_status_t ucp_request_check_status(void *request);

/* Fills the fields that the mask names. */
ucs_status_t ucp_request_query(void *request, ucp_request_attr_t *attr);

/* Ends a receive that is still unmatched, with UCS_ERR_CANCELED. The caller still frees the request. */
void ucp_request_cancel(ucp_worker_h worker, void *request);

/* Gives a request back. An operation that is under way goes on, but no longer calls back. */
void ucp_request_free(void *request);

END_C_DECLS

#endif
