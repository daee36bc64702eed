/* Endpoints, and the listeners that bring them. */
#ifndef RUCX_ENDPOINT_H
#define RUCX_ENDPOINT_H

#include <ucp/api/rucx/request.h>

BEGIN_C_DECLS

/* How much the caller asks for when a peer fails: nothing, that every operation ends, or another path. */
typedef enum {
    UCP_ERR_HANDLING_MODE_NONE = 0,
    UCP_ERR_HANDLING_MODE_PEER = 1,
    UCP_ERR_HANDLING_MODE_FAILOVER = 2
} ucp_err_handling_mode_t;

/* Hears, at most once, that an endpoint failed. The endpoint must still be closed. */
typedef void (*ucp_err_handler_cb_t)(void *arg, ucp_ep_h ep, ucs_status_t status);

/* That callback and its argument. */
typedef struct ucp_err_handler {
    ucp_err_handler_cb_t cb;
    void *arg;
} ucp_err_handler_t;

/* For an endpoint's `flags`. CLIENT_SERVER goes with `sockaddr`. */
enum ucp_ep_params_flags_field {
    UCP_EP_PARAMS_FLAGS_CLIENT_SERVER = 1 << 0,
    UCP_EP_PARAMS_FLAGS_NO_LOOPBACK = 1 << 1,
    UCP_EP_PARAMS_FLAGS_SEND_CLIENT_ID = 1 << 2
};

/* Bits of `field_mask` in ucp_ep_params_t. */
enum ucp_ep_params_field {
    UCP_EP_PARAM_FIELD_REMOTE_ADDRESS = 1 << 0,
    UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE = 1 << 1,
    UCP_EP_PARAM_FIELD_ERR_HANDLER = 1 << 2,
    UCP_EP_PARAM_FIELD_USER_DATA = 1 << 3,
    UCP_EP_PARAM_FIELD_SOCK_ADDR = 1 << 4,
    UCP_EP_PARAM_FIELD_FLAGS = 1 << 5,
    UCP_EP_PARAM_FIELD_CONN_REQUEST = 1 << 6,
    UCP_EP_PARAM_FIELD_NAME = 1 << 7,
    UCP_EP_PARAM_FIELD_LOCAL_SOCK_ADDR = 1 << 8
};

/* How to make an endpoint. Name the peer by one of `address`, `sockaddr` and `conn_request`. */
typedef struct ucp_ep_params {
    uint64_t field_mask;
    const ucp_address_t *address;
    ucp_err_handling_mode_t err_mode;
    ucp_err_handler_t err_handler;
    void *user_data;
    unsigned flags;
    ucs_sock_addr_t sockaddr;
    ucp_conn_request_h conn_request;
    const char *name;
    ucs_sock_addr_t local_sockaddr;
} ucp_ep_params_t;

/* For the `flags` of a close: cancel what is pending instead of finishing it. */
typedef enum {
    UCP_EP_CLOSE_FLAG_FORCE = 1 << 0
} ucp_ep_close_flags_t;

/* One path of an endpoint. */
typedef struct {
    const char *transport_name;
    const char *device_name;
} ucp_transport_entry_t;

/* The caller's array of paths. `num_entries` is its capacity going in, and the number filled coming out. */
typedef struct {
    ucp_transport_entry_t *entries;
    unsigned num_entries;
    size_t entry_size;
} ucp_transports_t;

/* Bits of `field_mask` in ucp_ep_attr_t. */
enum ucp_ep_attr_field {
    UCP_EP_ATTR_FIELD_NAME = 1 << 0,
    UCP_EP_ATTR_FIELD_LOCAL_SOCKADDR = 1 << 1,
    UCP_EP_ATTR_FIELD_REMOTE_SOCKADDR = 1 << 2,
    UCP_EP_ATTR_FIELD_TRANSPORTS = 1 << 3,
    UCP_EP_ATTR_FIELD_USER_DATA = 1 << 4
};

/* Facts about an endpoint. Only one that came through a listener has socket addresses. */
typedef struct ucp_ep_attr {
    uint64_t field_mask;
    char name[UCP_ENTITY_NAME_MAX];
    struct sockaddr_storage local_sockaddr;
    struct sockaddr_storage remote_sockaddr;
    ucp_transports_t transports;
    void *user_data;
} ucp_ep_attr_t;

/* Bits of `field_mask` in ucp_ep_evaluate_perf_param_t. */
typedef enum ucp_ep_perf_param_field {
    UCP_EP_PERF_PARAM_FIELD_MESSAGE_SIZE = 1 << 0
} ucp_ep_perf_param_field_t;

/* The message to estimate. */
typedef struct {
    uint64_t field_mask;
    size_t message_size;
} ucp_ep_evaluate_perf_param_t;

/* Bits of `field_mask` in ucp_ep_evaluate_perf_attr_t. */
typedef enum ucp_ep_perf_attr_field {
    UCP_EP_PERF_ATTR_FIELD_ESTIMATED_TIME = 1 << 0
} ucp_ep_perf_attr_field_t;

/* The estimate, in seconds. */
typedef struct {
    uint64_t field_mask;
    double estimated_time;
} ucp_ep_evaluate_perf_attr_t;

/* Takes an endpoint that the listener accepted by itself. */
typedef void (*ucp_listener_accept_callback_t)(ucp_ep_h ep, void *arg);

/* That callback and its argument. Deprecated: it cannot reject, nor set the endpoint's options. */
typedef struct ucp_listener_accept_handler {
    ucp_listener_accept_callback_t cb;
    void *arg;
} ucp_listener_accept_handler_t;

/* Takes a connection request, to be answered now or later with ucp_ep_create or ucp_listener_reject. */
typedef void (*ucp_listener_conn_callback_t)(ucp_conn_request_h conn_request, void *arg);

/* That callback and its argument. */
typedef struct ucp_listener_conn_handler {
    ucp_listener_conn_callback_t cb;
    void *arg;
} ucp_listener_conn_handler_t;

/* Bits of `field_mask` in ucp_listener_params_t. */
enum ucp_listener_params_field {
    UCP_LISTENER_PARAM_FIELD_SOCK_ADDR = 1 << 0,
    UCP_LISTENER_PARAM_FIELD_ACCEPT_HANDLER = 1 << 1,
    UCP_LISTENER_PARAM_FIELD_CONN_HANDLER = 1 << 2
};

/* Where to listen, and one of the two handlers. */
typedef struct ucp_listener_params {
    uint64_t field_mask;
    ucs_sock_addr_t sockaddr;
    ucp_listener_accept_handler_t accept_handler;
    ucp_listener_conn_handler_t conn_handler;
} ucp_listener_params_t;

/* Bits of `field_mask` in ucp_listener_attr_t. */
enum ucp_listener_attr_field {
    UCP_LISTENER_ATTR_FIELD_SOCKADDR = 1 << 0
};

/* Facts about a listener. */
typedef struct ucp_listener_attr {
    uint64_t field_mask;
    struct sockaddr_storage sockaddr;
} ucp_listener_attr_t;

/* Bits of `field_mask` in ucp_conn_request_attr_t. */
enum ucp_conn_request_attr_field {
    UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ADDR = 1 << 0,
    UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ID = 1 << 1
};

/* Who asks to connect. */
typedef struct ucp_conn_request_attr {
    uint64_t field_mask;
    struct sockaddr_storage client_address;
    uint64_t client_id;
} ucp_conn_request_attr_t;

/* Starts to connect, or accepts a request. The endpoint can be used at once. */
ucs_status_t ucp_ep_create(ucp_worker_h worker, const ucp_ep_params_t *params, ucp_ep_h *ep);

/* Finishes pending operations (or with FORCE cancels them), then frees the endpoint. */
ucs_status_ptr_t ucp_ep_close_nbx(ucp_ep_h ep, const ucp_request_param_t *param);

/* Fills the fields that the mask names. */
ucs_status_t ucp_ep_query(ucp_ep_h ep, ucp_ep_attr_t *attr);

/* Describes the endpoint's paths, for people. */
void ucp_ep_print_info(ucp_ep_h ep, FILE *stream);

/* Estimates how long a message would take, without sending one. */
ucs_status_t ucp_ep_evaluate_perf(ucp_ep_h ep, const ucp_ep_evaluate_perf_param_t *param,
                                  ucp_ep_evaluate_perf_attr_t *attr);

/* Listens at a socket address; port 0 picks a free one. The handler runs from progress. */
ucs_status_t ucp_listener_create(ucp_worker_h worker, const ucp_listener_params_t *params,
                                 ucp_listener_h *listener);

/* Stops listening. Endpoints that were accepted stay open. */
void ucp_listener_destroy(ucp_listener_h listener);

/* Tells the address and port that the listener has. */
ucs_status_t ucp_listener_query(ucp_listener_h listener, ucp_listener_attr_t *attr);

/* Tells the client's address, and its id if it sent one. */
ucs_status_t ucp_conn_request_query(ucp_conn_request_h conn_request, ucp_conn_request_attr_t *attr);

/* Turns a request down and frees it. The client's endpoint fails with UCS_ERR_REJECTED. */
ucs_status_t ucp_listener_reject(ucp_listener_h listener, ucp_conn_request_h conn_request);

END_C_DECLS

#endif
