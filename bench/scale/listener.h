// Connections through a listener on loopback, in peer error mode.
#pragma once
#include "../kit.h"

typedef struct { ucp_ep_h ep; bool failed; } peer;

static ucp_conn_request_h waiting[4096];
static long arrived, accepted;

static inline void note_request(ucp_conn_request_h request, void *unused) { waiting[arrived++ % 4096] = request; }
static inline void note_failure(void *argument, ucp_ep_h ep, ucs_status_t status) { ((peer *)argument)->failed = true; }

static inline ucs_sock_addr_t place(void) {
    static struct sockaddr_in at = {.sin_family = AF_INET};
    at.sin_port = htons(7000), at.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    return (ucs_sock_addr_t){(void *)&at, sizeof at};
}

static inline void listen_on(ucp_worker_h worker) {
    ucp_listener_h listener;
    ucp_listener_params_t params = {.field_mask = UCP_LISTENER_PARAM_FIELD_SOCK_ADDR | UCP_LISTENER_PARAM_FIELD_CONN_HANDLER,
                                    .sockaddr = place(), .conn_handler.cb = note_request};
    REQUIRE(ucp_listener_create(worker, &params, &listener) == UCS_OK);
}

// Accepts the oldest waiting client, or else dials.
static inline void meet(ucp_worker_h worker, peer *other, bool accepting) {
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE | UCP_EP_PARAM_FIELD_ERR_HANDLER,
                              .err_mode = UCP_ERR_HANDLING_MODE_PEER, .err_handler = {note_failure, other},
                              .flags = UCP_EP_PARAMS_FLAGS_CLIENT_SERVER, .sockaddr = place()};
    params.field_mask |= accepting ? UCP_EP_PARAM_FIELD_CONN_REQUEST : UCP_EP_PARAM_FIELD_FLAGS | UCP_EP_PARAM_FIELD_SOCK_ADDR;
    if (accepting) params.conn_request = waiting[accepted++ % 4096];
    other->failed = false;
    if (ucp_ep_create(worker, &params, &other->ep) != UCS_OK) other->ep = NULL;
}

static inline void drop(ucp_worker_h worker, peer *other) {
    ucp_request_param_t force = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS, .flags = UCP_EP_CLOSE_FLAG_FORCE};
    outcome(worker, ucp_ep_close_nbx(other->ep, &force));
    other->ep = NULL;
}
