/* Bad arguments get a status and a line in the log, and do no harm. */
#include "conformance.h"

#include <sys/mman.h>

#define FEATURES (UCP_FEATURE_TAG | UCP_FEATURE_STREAM | UCP_FEATURE_AM | UCP_FEATURE_RMA | UCP_FEATURE_AMO64)
#define INVALID(call) CHECK_STATUS(UCS_PTR_RAW_STATUS(call), UCS_ERR_INVALID_PARAM)

static const ucp_request_param_t plain;

/* Evaluates to what `call` writes to standard error. */
#define LOGGED(call)                                                           \
    ({                                                                         \
        int saved = dup(STDERR_FILENO), log = memfd_create("log", 0);          \
        char *text = calloc(1, 4096);                                          \
        dup2(log, STDERR_FILENO);                                              \
        call;                                                                  \
        dup2(saved, STDERR_FILENO);                                            \
        CHECK(pread(log, text, 4095, 0) >= 0);                                 \
        text;                                                                  \
    })

CASE(null_handles_and_buffers_are_refused, ONCE)
{
    size_t length;
    ucp_ep_h ep;
    char byte;

    connect_pair(FEATURES);
    INVALID(ucp_init(NULL, NULL, NULL));
    INVALID(ucp_worker_create(NULL, &(ucp_worker_params_t){0}, &(ucp_worker_h){0}));
    INVALID(ucp_ep_create(a->worker, &(ucp_ep_params_t){0}, &ep));
    INVALID(ucp_ep_create(a->worker, &(ucp_ep_params_t){UCP_EP_PARAM_FIELD_REMOTE_ADDRESS}, &ep));
    INVALID(ucp_listener_create(a->worker, &(ucp_listener_params_t){0}, &(ucp_listener_h){0}));
    INVALID(ucp_tag_send_nbx(NULL, "x", 1, 7, &plain));
    INVALID(ucp_tag_send_nbx(a->ep, NULL, 1, 7, &plain));
    INVALID(ucp_tag_send_nbx(a->ep, "x", SIZE_MAX, 7, &plain));
    INVALID(ucp_tag_recv_nbx(NULL, &byte, 1, 7, EXACT, &plain));
    INVALID(ucp_tag_recv_nbx(b->worker, NULL, 1, 7, EXACT, &plain));
    INVALID(ucp_tag_msg_recv_nbx(b->worker, &byte, 1, NULL, &plain));
    INVALID(ucp_stream_recv_nbx(NULL, &byte, 1, &length, &plain));
    INVALID(ucp_am_send_nbx(a->ep, 1, NULL, 4, NULL, 0, &plain));
    INVALID(ucp_am_send_nbx(a->ep, 1 << 16, NULL, 0, NULL, 0, &plain));
    INVALID(ucp_am_send_nbx(a->ep, 1, blank(MiB), MiB, NULL, 0, &plain));
    INVALID(ucp_am_recv_data_nbx(b->worker, &byte, &byte, 1, &plain));
    INVALID(ucp_put_nbx(a->ep, "x", 1, 0, NULL, &plain));
    INVALID(ucp_get_nbx(a->ep, &byte, 1, 0, NULL, &plain));
    INVALID(ucp_ep_flush_nbx(NULL, &plain));
    INVALID(ucp_ep_close_nbx(NULL, &plain));
    INVALID(ucp_mem_unmap(a->context, NULL));
    INVALID(ucp_request_check_status(NULL));
    INVALID(finish(tag_send(a->ep, "x", 1, 7, .datatype = UCP_DATATYPE_STRIDED)));
    INVALID(finish(tag_send(a->ep, &((ucp_dt_iov_t){NULL, 1}), 1, 7, .datatype = ucp_dt_make_iov())));
    ucp_dt_iov_t wrapping[] = {{&byte, SIZE_MAX / 2}, {&byte, SIZE_MAX / 2}, {&byte, 3}};
    INVALID(finish(tag_send(a->ep, wrapping, 3, 7, .datatype = ucp_dt_make_iov())));
    CHECK_EQ(ucp_worker_progress(NULL), 0);
    ucp_request_free(NULL);
    ucp_request_cancel(a->worker, NULL);
    ucp_am_data_release(a->worker, &byte);
    ucp_rkey_destroy(NULL);
    ucp_listener_destroy(NULL);
    ucp_worker_destroy(NULL);
    ucp_config_release(NULL);
    ucp_cleanup(NULL);
    check_route(a, a->ep, b);
}

/* MPICH does this when asked to cancel a send that it had passed through its own shared memory. */
CASE(cancelling_what_is_no_request_does_nothing, ONCE)
{
    uint8_t *junk = blank(2 * KiB), *copy = blank(2 * KiB);

    connect_pair(FEATURES);
    struct op *recv = tag_recv(b->worker, blank(1), 1, 7, EXACT);

    for (int byte = 0; byte <= UINT8_MAX; byte++) {
        memset(junk, byte, 2 * KiB);
        memset(copy, byte, 2 * KiB);
        ucp_request_cancel(b->worker, junk + KiB);
        CHECK_SAME(junk, copy, 2 * KiB);
    }
    CHECK_OK(finish(tag_send(a->ep, "x", 1, 7)));
    CHECK_OK(finish(recv));
}

CASE(foreign_address_and_key_are_refused, ONCE)
{
    ucp_ep_params_t params = {UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = (void *)patterned(64, 1)};

    connect_pair(FEATURES);
    CHECK_STATUS(ucp_ep_create(a->worker, &params, &(ucp_ep_h){0}), UCS_ERR_INVALID_ADDR);
    INVALID(ucp_ep_rkey_unpack(a->ep, patterned(64, 2), &(ucp_rkey_h){0}));
}

CASE(bad_atomics_leave_the_target_alone, LOCAL)
{
    const uint64_t one = 1;

    connect_pair(FEATURES);
    FOR_EACH_WINDOW(window, 16) {
        INVALID(finish(atomic(window, 0, UCP_ATOMIC_OP_LAST, &one, 8)));
        INVALID(finish(atomic(window, 0, UCP_ATOMIC_OP_ADD, &one, 2)));
        INVALID(finish(atomic(window, 0, UCP_ATOMIC_OP_ADD, NULL, 8)));
        INVALID(finish(atomic(window, 0, UCP_ATOMIC_OP_CSWAP, &one, 8)));
        CHECK_ERROR(finish(atomic(window, 3, UCP_ATOMIC_OP_ADD, &one, 8, .reply = &(uint64_t){0})));
        CHECK_ERROR(finish(atomic(window, 16, UCP_ATOMIC_OP_ADD, &one, 8, .reply = &(uint64_t){0})));
        CHECK_BLANK(window.memory, 16);
    }
}

CASE(hardware_features_say_that_they_are_unsupported, ONCE)
{
    ucp_mem_map_params_t on_device = {
        .field_mask  = UCP_MEM_MAP_PARAM_FIELD_LENGTH | UCP_MEM_MAP_PARAM_FIELD_FLAGS |
                       UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE,
        .length      = KiB,
        .flags       = UCP_MEM_MAP_ALLOCATE,
        .memory_type = UCS_MEMORY_TYPE_ROCM,
    };
    ucp_memh_pack_params_t export = {UCP_MEMH_PACK_PARAM_FIELD_FLAGS, UCP_MEMH_PACK_FLAG_EXPORT};
    ucp_mem_h memh;

    a = open_peer(FEATURES);
    CHECK_STATUS(ucp_mem_map(a->context, &on_device, &memh), UCS_ERR_UNSUPPORTED);
    memh = map_memory(a->context, NULL, KiB);
    CHECK_STATUS(ucp_memh_pack(memh, &export, &(void *){0}, &(size_t){0}), UCS_ERR_UNSUPPORTED);
    CHECK_OK(ucp_mem_unmap(a->context, memh));
}

CASE(bad_setting_is_logged_with_its_name_even_before_any_context, ONCE)
{
    ucp_config_t *config;

    setenv("RUCX_PEER_TIMEOUT", "soon", 1);
    char *text = LOGGED(INVALID(ucp_config_read(NULL, NULL, &config)));

    CHECK(strstr(text, "PEER_TIMEOUT") && strstr(text, "soon"));
}

CASE(normal_work_logs_nothing, LOCAL)
{
    char *text = LOGGED({
        connect_pair(FEATURES);
        check_route(a, a->ep, b);
        CHECK_OK(finish(ep_close(a->ep)));
        close_peer(a);
        settle();
        close_peer(b);
    });

    note("%s", text);
    CHECK_EQ(strlen(text), 0);
}

void ucs_log_dispatch(const char *file, unsigned line, const char *function, ucs_log_level_t level,
                      void *component, const char *format, ...) __attribute__((weak));

CASE(clients_own_log_lines_are_formatted, ONCE)
{
    const ucs_log_level_t levels[] = {UCS_LOG_LEVEL_ERROR, UCS_LOG_LEVEL_WARN, UCS_LOG_LEVEL_DEBUG};

    for (size_t i = 0; i < COUNT(levels); i++) {
        char *text = LOGGED(ucs_log_dispatch("src/x.c", 7, "f", levels[i], NULL, "%s %d %.1f", "a", 2, 3.5));

        CHECK(strstr(text, "x.c:7: a 2 3.5\n"));
    }
}
