/* Two-sided transfers: tagged messages, streams and active messages. */
#ifndef RUCX_MESSAGE_H
#define RUCX_MESSAGE_H

#include <ucp/api/rucx/request.h>

BEGIN_C_DECLS

/* Sends a tagged message. Completion means that the buffer may be reused. */
ucs_status_ptr_t ucp_tag_send_nbx(ucp_ep_h ep, const void *buffer, size_t count, ucp_tag_t tag,
                                  const ucp_request_param_t *param);

/* The same, but completes only once a receive has matched the message. */
ucs_status_ptr_t ucp_tag_send_sync_nbx(ucp_ep_h ep, const void *buffer, size_t count, ucp_tag_t tag,
                                       const ucp_request_param_t *param);

/* Receives, from any peer, the oldest message whose tag equals `tag` in the bits of `tag_mask`. */
ucs_status_ptr_t ucp_tag_recv_nbx(ucp_worker_h worker, void *buffer, size_t count, ucp_tag_t tag,
                                  ucp_tag_t tag_mask, const ucp_request_param_t *param);

/* ucp_request_check_status, which also fills `info` once the receive has ended. */
ucs_status_t ucp_tag_recv_request_test(void *request, ucp_tag_recv_info_t *info);

/* Looks for a message that has arrived, without progress; NULL if there is none. With `remove`, only
 * ucp_tag_msg_recv_nbx can receive it, and must. */
ucp_tag_message_h ucp_tag_probe_nb(ucp_worker_h worker, ucp_tag_t tag, ucp_tag_t tag_mask, int remove,
                                   ucp_tag_recv_info_t *info);

/* Receives the message that a probe removed. */
ucs_status_ptr_t ucp_tag_msg_recv_nbx(ucp_worker_h worker, void *buffer, size_t count,
                                      ucp_tag_message_h message, const ucp_request_param_t *param);

/* For the `flags` of a stream receive: fill the whole buffer. */
typedef enum {
    UCP_STREAM_RECV_FLAG_WAITALL = 1 << 0
} ucp_stream_recv_flags_t;

/* An endpoint that has stream data to read. */
typedef struct ucp_stream_poll_ep {
    ucp_ep_h ep;
    void *user_data;
    unsigned flags;
    uint8_t reserved[16];
} ucp_stream_poll_ep_t;

/* Appends to the endpoint's stream, which keeps order but no boundaries. */
ucs_status_ptr_t ucp_stream_send_nbx(ucp_ep_h ep, const void *buffer, size_t count,
                                     const ucp_request_param_t *param);

/* Receives what has come, in whole elements. `length` is set only when NULL is returned. */
ucs_status_ptr_t ucp_stream_recv_nbx(ucp_ep_h ep, void *buffer, size_t count, size_t *length,
                                     const ucp_request_param_t *param);

/* ucp_request_check_status, which also gives the length once the receive has ended. */
ucs_status_t ucp_stream_recv_request_test(void *request, size_t *length);

/* Lends the stream's next bytes where they lie. Returns a pointer to them, NULL if none came, or an
 * error. */
ucs_status_ptr_t ucp_stream_recv_data_nb(ucp_ep_h ep, size_t *length);

/* Gives back bytes that ucp_stream_recv_data_nb lent. */
void ucp_stream_data_release(ucp_ep_h ep, void *data);

/* Lists endpoints that have stream data. Returns how many, or a negative status. */
ssize_t ucp_stream_worker_poll(ucp_worker_h worker, ucp_stream_poll_ep_t *poll_eps, size_t max_eps,
                               unsigned flags);

/* For the `flags` of an active message. Without COPY_HEADER, the header must live until completion. */
enum ucp_send_am_flags {
    UCP_AM_SEND_FLAG_REPLY = 1 << 0,
    UCP_AM_SEND_FLAG_EAGER = 1 << 1,
    UCP_AM_SEND_FLAG_RNDV = 1 << 2,
    UCP_AM_SEND_FLAG_COPY_HEADER = 1 << 3,
    UCP_AM_SEND_REPLY = 1 << 0
};

/* For a handler's `flags`. With PERSISTENT_DATA, the handler may always keep the data. */
enum ucp_am_cb_flags {
    UCP_AM_FLAG_WHOLE_MSG = 1 << 0,
    UCP_AM_FLAG_PERSISTENT_DATA = 1 << 1
};

/* Bits of `recv_attr`. DATA: the data may be kept. RNDV: it is only a descriptor for
 * ucp_am_recv_data_nbx. */
typedef enum {
    UCP_AM_RECV_ATTR_FIELD_REPLY_EP = 1 << 0,
    UCP_AM_RECV_ATTR_FLAG_DATA = 1 << 16,
    UCP_AM_RECV_ATTR_FLAG_RNDV = 1 << 17
} ucp_am_recv_attr_t;

/* What comes with an active message. */
typedef struct ucp_am_recv_param {
    uint64_t recv_attr;
    ucp_ep_h reply_ep;
} ucp_am_recv_param_t;

/* Handles an active message. UCS_INPROGRESS keeps the data; the header lasts only for the call. */
typedef ucs_status_t (*ucp_am_recv_callback_t)(void *arg, const void *header, size_t header_length,
                                               void *data, size_t length, const ucp_am_recv_param_t *param);

/* Bits of `field_mask` in ucp_am_handler_param_t. */
enum ucp_am_handler_param_field {
    UCP_AM_HANDLER_PARAM_FIELD_ID = 1 << 0,
    UCP_AM_HANDLER_PARAM_FIELD_FLAGS = 1 << 1,
    UCP_AM_HANDLER_PARAM_FIELD_CB = 1 << 2,
    UCP_AM_HANDLER_PARAM_FIELD_ARG = 1 << 3
};

/* The handler for one id. */
typedef struct ucp_am_handler_param {
    uint64_t field_mask;
    unsigned id;
    uint32_t flags;
    ucp_am_recv_callback_t cb;
    void *arg;
} ucp_am_handler_param_t;

/* Sets the handler for an id. A NULL callback removes it. */
ucs_status_t ucp_worker_set_am_recv_handler(ucp_worker_h worker, const ucp_am_handler_param_t *param);

/* Sends a header and data to the peer's handler for `id`. */
ucs_status_ptr_t ucp_am_send_nbx(ucp_ep_h ep, unsigned id, const void *header, size_t header_length,
                                 const void *buffer, size_t count, const ucp_request_param_t *param);

/* Receives the data that a handler was offered or kept, and releases the descriptor. */
ucs_status_ptr_t ucp_am_recv_data_nbx(ucp_worker_h worker, void *descriptor, void *buffer, size_t count,
                                      const ucp_request_param_t *param);

/* Gives back data that a handler kept, or declines a rendezvous. */
void ucp_am_data_release(ucp_worker_h worker, void *data);

END_C_DECLS

#endif
