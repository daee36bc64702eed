/* The fields that state and report memory types, and the names in UCX_TLS. */
#include "gpu.h"

#define CUDA_TYPES (UCS_BIT(DEVICE) | UCS_BIT(MANAGED))
#define AS(type)   (&(ucp_request_param_t){UCP_OP_ATTR_FIELD_MEMORY_TYPE, .memory_type = type})

static uint64_t memory_types(ucp_context_h context)
{
    ucp_context_attr_t attr = {.field_mask = UCP_ATTR_FIELD_MEMORY_TYPES};

    CHECK_OK(ucp_context_query(context, &attr));
    return attr.memory_types;
}

static int type_of(void *request)
{
    ucp_request_attr_t attr = {.field_mask = UCP_REQUEST_ATTR_FIELD_MEM_TYPE};

    CHECK_OK(ucp_request_query(request, &attr));
    return attr.mem_type;
}

static ucs_status_t try_map(struct peer *peer, void *address, int type, ucp_mem_h *memh)
{
    const ucp_mem_map_params_t params = {
        UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH | UCP_MEM_MAP_PARAM_FIELD_FLAGS |
            UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE,
        address, 64 + GUARD, address ? 0 : UCP_MEM_MAP_ALLOCATE, .memory_type = type,
    };

    return ucp_mem_map(peer->context, &params, memh);
}

CASE(a_process_without_cuda_never_loads_it, ONCE)
{
    connect_pair(UCP_FEATURE_TAG | UCP_FEATURE_RMA);
    check_route(a, a->ep, b);
    CHECK_OK(ucp_mem_unmap(a->context, map_memory(a->context, blank(64), 64)));
    CHECK(memory_types(a->context) & UCS_BIT(HOST));
    CHECK(!cuda_is_loaded());
}

CASE(a_gpu_cannot_be_had_without_a_driver, ONCE)
{
    ucp_mem_h memh;

    setenv("CUDA_VISIBLE_DEVICES", "", 1);
    connect_pair(UCP_FEATURE_TAG | UCP_FEATURE_RMA);
    CHECK_STATUS(try_map(a, NULL, DEVICE, &memh), UCS_ERR_UNSUPPORTED);
    CHECK_STATUS(await(ucp_tag_send_nbx(a->ep, blank(8), 8, 1, AS(DEVICE))), UCS_ERR_UNSUPPORTED);
}

CASE(stated_types_are_taken_and_requests_report_them, LOCAL)
{
    uint8_t *data = patterned(LARGE, 1), record[1024] __attribute__((aligned(16)));

    allow("cuda_copy");
    start_cuda();
    connect_pair(UCP_FEATURE_TAG);
    CHECK_EQ(memory_types(a->context), UCS_BIT(HOST) | CUDA_TYPES);
    for (int type = MANAGED; type >= HOST; type--) {
        void *from = copy_to(type, data, LARGE), *to = blank_in(type, LARGE);
        void *send = ucp_tag_send_nbx(a->ep, from, LARGE, 1, AS(type));
        const ucp_request_param_t own = {UCP_OP_ATTR_FIELD_REQUEST, .request = record + sizeof record - 16};

        CHECK_EQ(type_of(send), type);
        CHECK(ucp_tag_recv_nbx(b->worker, to, LARGE, 1, EXACT, &own) == own.request);
        CHECK_EQ(type_of(own.request), type);
        WAIT_UNTIL(ucp_request_check_status(own.request) == UCS_OK);
        CHECK_OK(await(send));
        CHECK_HOLDS(type, to, data, LARGE);
    }
}

CASE(the_library_allocates_gpu_memory, ONCE)
{
    uint8_t *data = patterned(64 + GUARD, 1);

    start_cuda();
    connect_pair(UCP_FEATURE_TAG | UCP_FEATURE_RMA);
    memset(data + 64, BLANK, GUARD);
    for (int type = DEVICE; type <= MANAGED; type++) {
        ucp_mem_h memh;

        CHECK_OK(try_map(a, NULL, type, &memh));
        CHECK_EQ(query_memory(memh).mem_type, type);
        CHECK_OK(finish(tag_send(a->ep, data, 64 + GUARD, 1)));
        CHECK_OK(finish(tag_recv(b->worker, query_memory(memh).address, 64 + GUARD, 1, EXACT, .memh = memh)));
        CHECK_HOLDS(type, query_memory(memh).address, data, 64);
        CHECK_OK(ucp_mem_unmap(a->context, memh));
    }
}

CASE(what_cannot_be_done_is_refused, ONCE)
{
    uint8_t *host = blank(64);
    ucp_mem_h memh;

    start_cuda();
    connect_pair(UCP_FEATURE_TAG | UCP_FEATURE_RMA | UCP_FEATURE_AMO64);
    void *device = blank_in(DEVICE, 64);
    ucp_dt_iov_t mixed[] = {{device, 8}, {host, 8}};

    CHECK_STATUS(await(ucp_tag_send_nbx(a->ep, host, 8, 1, AS(DEVICE))), UCS_ERR_INVALID_PARAM);
    CHECK_STATUS(await(ucp_tag_send_nbx(a->ep, host, 8, 1, AS(UCS_MEMORY_TYPE_ROCM))), UCS_ERR_UNSUPPORTED);
    CHECK_STATUS(try_map(a, host, DEVICE, &memh), UCS_ERR_INVALID_PARAM);
    CHECK_STATUS(finish(tag_send(a->ep, device, 1ul << 45, 1)), UCS_ERR_INVALID_PARAM);
    CHECK_STATUS(finish(tag_send(a->ep, mixed, 2, 1, .datatype = UCP_DATATYPE_IOV)), UCS_ERR_INVALID_PARAM);
    CHECK_STATUS(finish(tag_send(a->ep, device, 8, 1, .attrs = UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL)), UCS_ERR_NO_RESOURCE);

    struct window window = {.ep = a->ep, .address = (uintptr_t)device, .memh = map_memory(b->context, device, 64)};
    CHECK_OK(ucp_ep_rkey_unpack(a->ep, pack_key(b->context, window.memh).bytes, &window.rkey));
    CHECK_STATUS(finish(atomic(window, 0, UCP_ATOMIC_OP_ADD, host, 8)), UCS_ERR_UNSUPPORTED);
    check_route(a, a->ep, b);
}

CASE(an_atomic_with_a_word_on_a_gpu_is_refused_and_has_no_effect, PAIRS)
{
    uint64_t *one = (uint64_t *)blank(MiB), old = 0;

    allow("cuda");
    connect_pair(UCP_FEATURE_RMA | UCP_FEATURE_AMO64);
    struct window window = {.ep = a->ep};
    CHECK_OK(try_map(b, NULL, HOST, &window.memh));
    window.address = (uintptr_t)query_memory(window.memh).address;
    CHECK_OK(ucp_ep_rkey_unpack(a->ep, pack_key(b->context, window.memh).bytes, &window.rkey));
    *one = 1;
    CHECK_OK(finish(atomic(window, 0, UCP_ATOMIC_OP_ADD, one, 8, .reply = &old)));

    start_cuda();
    for (int type = DEVICE; type <= MANAGED; type++) {
        void *word = blank_in(type, 8);

        CHECK_STATUS(finish(atomic(window, 0, UCP_ATOMIC_OP_ADD, word, 8)), UCS_ERR_UNSUPPORTED);
        CHECK_STATUS(finish(atomic(window, 0, UCP_ATOMIC_OP_ADD, one, 8, .reply = word)), UCS_ERR_UNSUPPORTED);
        CHECK_STATUS(finish(atomic(window, 0, UCP_ATOMIC_OP_CSWAP, one, 8, .reply = word)), UCS_ERR_UNSUPPORTED);
        CHECK_STATUS(ucp_atomic_fadd64(a->ep, 1, window.address, window.rkey, word), UCS_ERR_UNSUPPORTED);
    }
    CHECK_OK(finish(atomic(window, 0, UCP_ATOMIC_OP_ADD, one, 8, .reply = &old)));
    CHECK_EQ(old, 1);
}

CASE(tls_without_cuda_rules_gpu_memory_out, PAIRS)
{
    ucp_mem_h memh;

    start_cuda();
    connect_pair(UCP_FEATURE_TAG | UCP_FEATURE_RMA);
    CHECK_EQ(memory_types(a->context), UCS_BIT(HOST));
    CHECK_STATUS(finish(tag_send(a->ep, blank_in(DEVICE, 8), 8, 1)), UCS_ERR_UNSUPPORTED);
    CHECK_STATUS(try_map(a, NULL, DEVICE, &memh), UCS_ERR_UNSUPPORTED);
    check_route(a, a->ep, b);
}
