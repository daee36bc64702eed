//! Endpoints, and the listeners that bring them.

use super::*;

types! {
    /// How much the caller asks for when a peer fails: nothing, that every operation ends, or another path.
    ucp_err_handling_mode_t = c_uint;
    /// Hears, at most once, that an endpoint failed. The endpoint must still be closed.
    ucp_err_handler_cb_t = Option<unsafe extern "C" fn(arg: *mut c_void, ep: ucp_ep_h, status: ucs_status_t)>;
    /// Takes an endpoint that the listener accepted by itself.
    ucp_listener_accept_callback_t = Option<unsafe extern "C" fn(ep: ucp_ep_h, arg: *mut c_void)>;
    /// Takes a connection request, to be answered now or later with `ucp_ep_create` or `ucp_listener_reject`.
    ucp_listener_conn_callback_t = Option<unsafe extern "C" fn(
        conn_request: ucp_conn_request_h, arg: *mut c_void,
    )>;
}

structures! {
    /// That callback and its argument.
    struct ucp_err_handler_t {
        cb: ucp_err_handler_cb_t,
        arg: *mut c_void,
    }

    /// How to make an endpoint. Name the peer by one of `address`, `sockaddr` and `conn_request`.
    struct ucp_ep_params_t {
        field_mask: u64,
        address: *const ucp_address_t => UCP_EP_PARAM_FIELD_REMOTE_ADDRESS = 1 << 0,
        err_mode: ucp_err_handling_mode_t => UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE = 1 << 1,
        err_handler: ucp_err_handler_t => UCP_EP_PARAM_FIELD_ERR_HANDLER = 1 << 2,
        user_data: *mut c_void => UCP_EP_PARAM_FIELD_USER_DATA = 1 << 3,
        flags: c_uint => UCP_EP_PARAM_FIELD_FLAGS = 1 << 5,
        sockaddr: ucs_sock_addr_t => UCP_EP_PARAM_FIELD_SOCK_ADDR = 1 << 4,
        conn_request: ucp_conn_request_h => UCP_EP_PARAM_FIELD_CONN_REQUEST = 1 << 6,
        name: *const c_char => UCP_EP_PARAM_FIELD_NAME = 1 << 7,
        local_sockaddr: ucs_sock_addr_t => UCP_EP_PARAM_FIELD_LOCAL_SOCK_ADDR = 1 << 8,
    }

    /// One path of an endpoint.
    struct ucp_transport_entry_t {
        transport_name: *const c_char,
        device_name: *const c_char,
    }

    /// The caller's array of paths. `num_entries` is its capacity going in, and the number filled coming out.
    struct ucp_transports_t {
        entries: *mut ucp_transport_entry_t,
        num_entries: c_uint,
        entry_size: usize,
    }

    /// Facts about an endpoint. Only one that came through a listener has socket addresses.
    struct ucp_ep_attr_t {
        field_mask: u64,
        name: [c_char; UCP_ENTITY_NAME_MAX] => UCP_EP_ATTR_FIELD_NAME = 1 << 0,
        local_sockaddr: sockaddr_storage => UCP_EP_ATTR_FIELD_LOCAL_SOCKADDR = 1 << 1,
        remote_sockaddr: sockaddr_storage => UCP_EP_ATTR_FIELD_REMOTE_SOCKADDR = 1 << 2,
        transports: ucp_transports_t => UCP_EP_ATTR_FIELD_TRANSPORTS = 1 << 3,
        user_data: *mut c_void => UCP_EP_ATTR_FIELD_USER_DATA = 1 << 4,
    }

    /// The message to estimate.
    struct ucp_ep_evaluate_perf_param_t {
        field_mask: u64,
        message_size: usize => UCP_EP_PERF_PARAM_FIELD_MESSAGE_SIZE = 1 << 0,
    }

    /// The estimate, in seconds.
    struct ucp_ep_evaluate_perf_attr_t {
        field_mask: u64,
        estimated_time: f64 => UCP_EP_PERF_ATTR_FIELD_ESTIMATED_TIME = 1 << 0,
    }

    /// That callback and its argument. Deprecated: it cannot reject, nor set the endpoint's options.
    struct ucp_listener_accept_handler_t {
        cb: ucp_listener_accept_callback_t,
        arg: *mut c_void,
    }

    /// That callback and its argument.
    struct ucp_listener_conn_handler_t {
        cb: ucp_listener_conn_callback_t,
        arg: *mut c_void,
    }

    /// Where to listen, and one of the two handlers.
    struct ucp_listener_params_t {
        field_mask: u64,
        sockaddr: ucs_sock_addr_t => UCP_LISTENER_PARAM_FIELD_SOCK_ADDR = 1 << 0,
        accept_handler: ucp_listener_accept_handler_t => UCP_LISTENER_PARAM_FIELD_ACCEPT_HANDLER = 1 << 1,
        conn_handler: ucp_listener_conn_handler_t => UCP_LISTENER_PARAM_FIELD_CONN_HANDLER = 1 << 2,
    }

    /// Facts about a listener.
    struct ucp_listener_attr_t {
        field_mask: u64,
        sockaddr: sockaddr_storage => UCP_LISTENER_ATTR_FIELD_SOCKADDR = 1 << 0,
    }

    /// Who asks to connect.
    struct ucp_conn_request_attr_t {
        field_mask: u64,
        client_address: sockaddr_storage => UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ADDR = 1 << 0,
        client_id: u64 => UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ID = 1 << 1,
    }
}

constants! {
    ucp_err_handling_mode_t {
        UCP_ERR_HANDLING_MODE_NONE = 0,
        UCP_ERR_HANDLING_MODE_PEER = 1,
        UCP_ERR_HANDLING_MODE_FAILOVER = 2,
    }

    // For an endpoint's `flags`. CLIENT_SERVER goes with `sockaddr`.
    u32 {
        UCP_EP_PARAMS_FLAGS_CLIENT_SERVER = 1 << 0,
        UCP_EP_PARAMS_FLAGS_NO_LOOPBACK = 1 << 1,
        UCP_EP_PARAMS_FLAGS_SEND_CLIENT_ID = 1 << 2,
    }

    // For the `flags` of a close: cancel what is pending instead of finishing it.
    u32 {
        UCP_EP_CLOSE_FLAG_FORCE = 1 << 0,
    }
}
