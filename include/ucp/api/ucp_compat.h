/* The deprecated calls. They work, and the MPIs use them; new programs want the *_nbx ones. */
#ifndef RUCX_COMPAT_H
#define RUCX_COMPAT_H

#include <ucp/api/ucp.h>

BEGIN_C_DECLS

/* Ends a send, a remote access or a flush. */
typedef void (*ucp_send_callback_t)(void *request, ucs_status_t status);

/* Ends a tagged receive. */
typedef void (*ucp_tag_recv_callback_t)(void *request, ucs_status_t status, ucp_tag_recv_info_t *info);

/* Ends a stream receive. */
typedef void (*ucp_stream_recv_callback_t)(void *request, ucs_status_t status, size_t length);

/* For the `flags` that an old-style handler gets: it may keep the data. */
enum ucp_cb_param_flags {
    UCP_CB_PARAM_FLAG_DATA = 1 << 0
};

/* Handles an active message that has no header. */
typedef ucs_status_t (*ucp_am_callback_t)(void *arg, void *data, size_t length, ucp_ep_h reply_ep,
                                          unsigned flags);

/* How ucp_ep_close_nb treats pending operations. */
enum ucp_ep_close_mode {
    UCP_EP_CLOSE_MODE_FORCE = 0,
    UCP_EP_CLOSE_MODE_FLUSH = 1
};

/* Atomics that return nothing. */
typedef enum {
    UCP_ATOMIC_POST_OP_ADD = 0,
    UCP_ATOMIC_POST_OP_AND = 1,
    UCP_ATOMIC_POST_OP_OR = 2,
    UCP_ATOMIC_POST_OP_XOR = 3,
    UCP_ATOMIC_POST_OP_LAST = 4
} ucp_atomic_post_op_t;

/* Atomics that return the old value. */
typedef enum {
    UCP_ATOMIC_FETCH_OP_FADD = 0,
    UCP_ATOMIC_FETCH_OP_SWAP = 1,
    UCP_ATOMIC_FETCH_OP_CSWAP = 2,
    UCP_ATOMIC_FETCH_OP_FAND = 3,
    UCP_ATOMIC_FETCH_OP_FOR = 4,
    UCP_ATOMIC_FETCH_OP_FXOR = 5,
    UCP_ATOMIC_FETCH_OP_LAST = 6
} ucp_atomic_fetch_op_t;

/* Gives the worker's address, to be freed with ucp_worker_release_address. */
ucs_status_t ucp_worker_get_address(ucp_worker_h worker, ucp_address_t **address, size_t *address_length);

/* Allocates a request for the caller's own use; NULL if it cannot. */
void *ucp_request_alloc(ucp_worker_h worker);

/* Non-zero once the operation has ended. */
int ucp_request_is_completed(void *request);

/* ucp_request_check_status, which also fills `info` for a tagged receive that has ended. */
ucs_status_t ucp_request_test(void *request, ucp_tag_recv_info_t *info);

/* ucp_request_free, except that an operation under way still calls back. */
void ucp_request_release(void *request);

/* ucp_ep_close_nbx, with a UCP_EP_CLOSE_MODE_*. */
ucs_status_ptr_t ucp_ep_close_nb(ucp_ep_h ep, unsigned mode);

/* ucp_ep_close_nb with UCP_EP_CLOSE_MODE_FLUSH. */
ucs_status_ptr_t ucp_disconnect_nb(ucp_ep_h ep);

/* The same, making progress until it is done. */
void ucp_ep_destroy(ucp_ep_h ep);

/* Changes an endpoint's error handler or user data. */
ucs_status_ptr_t ucp_ep_modify_nb(ucp_ep_h ep, const ucp_ep_params_t *params);

/* ucp_ep_flush_nbx, with a plain callback. */
ucs_status_ptr_t ucp_ep_flush_nb(ucp_ep_h ep, unsigned flags, ucp_send_callback_t callback);

/* The same, making progress until it is done. */
ucs_status_t ucp_ep_flush(ucp_ep_h ep);

/* ucp_worker_flush_nbx, with a plain callback. */
ucs_status_ptr_t ucp_worker_flush_nb(ucp_worker_h worker, unsigned flags, ucp_send_callback_t callback);

/* The same, making progress until it is done. */
ucs_status_t ucp_worker_flush(ucp_worker_h worker);

/* ucp_tag_send_nbx, with a plain callback. */
ucs_status_ptr_t ucp_tag_send_nb(ucp_ep_h ep, const void *buffer, size_t count, ucp_datatype_t datatype,
                                 ucp_tag_t tag, ucp_send_callback_t callback);

/* The same with the caller's request, which is in use if UCS_INPROGRESS is returned. */
ucs_status_t ucp_tag_send_nbr(ucp_ep_h ep, const void *buffer, size_t count, ucp_datatype_t datatype,
                              ucp_tag_t tag, void *request);

/* ucp_tag_send_sync_nbx, with a plain callback. */
ucs_status_ptr_t ucp_tag_send_sync_nb(ucp_ep_h ep, const void *buffer, size_t count, ucp_datatype_t datatype,
                                      ucp_tag_t tag, ucp_send_callback_t callback);

/* ucp_tag_recv_nbx, which here always returns a request and calls back, perhaps before it returns. */
ucs_status_ptr_t ucp_tag_recv_nb(ucp_worker_h worker, void *buffer, size_t count, ucp_datatype_t datatype,
                                 ucp_tag_t tag, ucp_tag_t tag_mask, ucp_tag_recv_callback_t callback);

/* The same with the caller's request, to be polled with ucp_tag_recv_request_test. */
ucs_status_t ucp_tag_recv_nbr(ucp_worker_h worker, void *buffer, size_t count, ucp_datatype_t datatype,
                              ucp_tag_t tag, ucp_tag_t tag_mask, void *request);

/* ucp_tag_msg_recv_nbx, which here always returns a request and calls back. */
ucs_status_ptr_t ucp_tag_msg_recv_nb(ucp_worker_h worker, void *buffer, size_t count, ucp_datatype_t datatype,
                                     ucp_tag_message_h message, ucp_tag_recv_callback_t callback);

/* ucp_stream_send_nbx, with a plain callback. */
ucs_status_ptr_t ucp_stream_send_nb(ucp_ep_h ep, const void *buffer, size_t count, ucp_datatype_t datatype,
                                    ucp_send_callback_t callback, unsigned flags);

/* ucp_stream_recv_nbx, with a plain callback. */
ucs_status_ptr_t ucp_stream_recv_nb(ucp_ep_h ep, void *buffer, size_t count, ucp_datatype_t datatype,
                                    ucp_stream_recv_callback_t callback, size_t *length, unsigned flags);

/* Sets the handler for the messages that ucp_am_send_nb sends to an id. */
ucs_status_t ucp_worker_set_am_handler(ucp_worker_h worker, uint16_t id, ucp_am_callback_t callback,
                                       void *arg, uint32_t flags);

/* Sends an active message that has no header. */
ucs_status_ptr_t ucp_am_send_nb(ucp_ep_h ep, uint16_t id, const void *buffer, size_t count,
                                ucp_datatype_t datatype, ucp_send_callback_t callback, unsigned flags);

/* Packs a region's key into bytes to hand to peers. */
ucs_status_t ucp_rkey_pack(ucp_context_h context, ucp_mem_h memh, void **rkey_buffer, size_t *size);

/* Frees those bytes. The key stays valid. */
void ucp_rkey_buffer_release(void *rkey_buffer);

/* ucp_put_nbx, with a plain callback. */
ucs_status_ptr_t ucp_put_nb(ucp_ep_h ep, const void *buffer, size_t length, uint64_t remote_addr,
                            ucp_rkey_h rkey, ucp_send_callback_t callback);

/* A put with no request. After UCS_INPROGRESS, the buffer is in use until a flush completes. */
ucs_status_t ucp_put_nbi(ucp_ep_h ep, const void *buffer, size_t length, uint64_t remote_addr,
                         ucp_rkey_h rkey);

/* A put that makes progress until the buffer may be reused. */
ucs_status_t ucp_put(ucp_ep_h ep, const void *buffer, size_t length, uint64_t remote_addr, ucp_rkey_h rkey);

/* ucp_get_nbx, with a plain callback. */
ucs_status_ptr_t ucp_get_nb(ucp_ep_h ep, void *buffer, size_t length, uint64_t remote_addr, ucp_rkey_h rkey,
                            ucp_send_callback_t callback);

/* A get with no request. After UCS_INPROGRESS, the bytes are there once a flush completes. */
ucs_status_t ucp_get_nbi(ucp_ep_h ep, void *buffer, size_t length, uint64_t remote_addr, ucp_rkey_h rkey);

/* A get that makes progress until the bytes are there. */
ucs_status_t ucp_get(ucp_ep_h ep, void *buffer, size_t length, uint64_t remote_addr, ucp_rkey_h rkey);

/* Starts an atomic on a word of `op_size` bytes. A flush completes it. */
ucs_status_t ucp_atomic_post(ucp_ep_h ep, ucp_atomic_post_op_t opcode, uint64_t value, size_t op_size,
                             uint64_t remote_addr, ucp_rkey_h rkey);

/* Starts an atomic that leaves the old value in `result`. For CSWAP, `value` is the value to expect and
 * `result` brings the one to store. */
ucs_status_ptr_t ucp_atomic_fetch_nb(ucp_ep_h ep, ucp_atomic_fetch_op_t opcode, uint64_t value, void *result,
                                     size_t op_size, uint64_t remote_addr, ucp_rkey_h rkey,
                                     ucp_send_callback_t callback);

/* Adds to a remote 32-bit word. A flush completes it. */
ucs_status_t ucp_atomic_add32(ucp_ep_h ep, uint32_t add, uint64_t remote_addr, ucp_rkey_h rkey);

/* The same for 64 bits. */
ucs_status_t ucp_atomic_add64(ucp_ep_h ep, uint64_t add, uint64_t remote_addr, ucp_rkey_h rkey);

/* Adds to a remote 32-bit word, and waits for its old value. */
ucs_status_t ucp_atomic_fadd32(ucp_ep_h ep, uint32_t add, uint64_t remote_addr, ucp_rkey_h rkey,
                               uint32_t *result);

/* The same for 64 bits. */
ucs_status_t ucp_atomic_fadd64(ucp_ep_h ep, uint64_t add, uint64_t remote_addr, ucp_rkey_h rkey,
                               uint64_t *result);

/* Replaces a remote 32-bit word, and waits for its old value. */
ucs_status_t ucp_atomic_swap32(ucp_ep_h ep, uint32_t swap, uint64_t remote_addr, ucp_rkey_h rkey,
                               uint32_t *result);

/* The same for 64 bits. */
ucs_status_t ucp_atomic_swap64(ucp_ep_h ep, uint64_t swap, uint64_t remote_addr, ucp_rkey_h rkey,
                               uint64_t *result);

/* Stores `swap` in a remote 32-bit word if that equals `compare`, and waits for its old value. */
ucs_status_t ucp_atomic_cswap32(ucp_ep_h ep, uint32_t compare, uint32_t swap, uint64_t remote_addr,
                                ucp_rkey_h rkey, uint32_t *result);

/* The same for 64 bits. */
ucs_status_t ucp_atomic_cswap64(ucp_ep_h ep, uint64_t compare, uint64_t swap, uint64_t remote_addr,
                                ucp_rkey_h rkey, uint64_t *result);

END_C_DECLS

#endif
