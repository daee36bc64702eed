/* What the header offers, and UCX does not deliver. */
#include "conformance.h"

#define FEATURES (UCP_FEATURE_TAG | UCP_FEATURE_STREAM | UCP_FEATURE_AM | UCP_FEATURE_RMA | UCP_FEATURE_AMO64)
#define ALWAYS   UCP_OP_ATTR_FLAG_NO_IMM_CMPL
#define AT_ONCE  UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL

/* The harness fails an operation that returns no request under this flag. */
CASE(no_imm_cmpl_holds_for_every_operation, LOCAL)
{
    uint64_t word = 1;

    connect_pair(FEATURES);
    CHECK_OK(finish(stream_send(a->ep, "x", 1, ALWAYS)));
    settle();
    CHECK_OK(finish(stream_recv(b->ep, blank(1), 1, ALWAYS)));
    FOR_EACH_WINDOW(window, 8) {
        CHECK_OK(finish(put(window, 0, &word, 8, ALWAYS)));
        CHECK_OK(finish(ep_flush(a->ep, ALWAYS)));
        CHECK_OK(finish(atomic(window, 0, UCP_ATOMIC_OP_ADD, &word, 8, .attrs = ALWAYS, .reply = &word)));
        CHECK_OK(finish(worker_flush(a->worker, ALWAYS)));
        CHECK_OK(finish(get(window, 0, &word, 8, ALWAYS)));
        CHECK_EQ(word, *(uint64_t *)window.memory);
    }
    CHECK_OK(finish(ep_close(a->ep, ALWAYS)));
}

CASE(force_imm_cmpl_holds_for_streams_and_puts, LOCAL)
{
    uint8_t *buffer = blank(4);

    connect_pair(FEATURES);
    CHECK_OK(finish(stream_send(a->ep, "abc", 3)));
    settle();
    CHECK_STATUS(stream_recv_all(b->ep, buffer, 4, .attrs = AT_ONCE)->status, UCS_ERR_NO_RESOURCE);
    CHECK_OK(stream_recv_all(b->ep, buffer, 3, .attrs = AT_ONCE)->status);
    CHECK_SAME(buffer, "abc", 3);
    FOR_EACH_WINDOW(window, LARGE) {
        FOR_EACH_CLASS(size) {
            uint8_t *data = patterned(size, size);
            ucs_status_t status = put(window, 0, data, size, AT_ONCE)->status;

            memset(data, 0, size);
            CHECK_OK(finish(ep_flush(a->ep)));
            CHECK(status == UCS_OK || status == UCS_ERR_NO_RESOURCE);
            CHECK_SAME(window.memory, status == UCS_OK ? patterned(size, size) : blank(size), size);
            memset(window.memory, BLANK, size);
        }
    }
}

CASE(memh_pack_gives_a_remote_key, LOCAL)
{
    void *key;

    connect_pair(FEATURES);
    FOR_EACH_WINDOW(window, 8) {
        CHECK_OK(ucp_memh_pack(window.memh, &(ucp_memh_pack_params_t){0}, &key, &(size_t){0}));
        ucp_rkey_destroy(window.rkey);
        CHECK_OK(ucp_ep_rkey_unpack(a->ep, key, &window.rkey));
        ucp_memh_buffer_release(key, &(ucp_memh_buffer_release_params_t){0});
        CHECK_OK(finish(put(window, 0, "x", 1)));
        CHECK_OK(finish(ep_flush(a->ep)));
        CHECK_SAME(window.memory, "x", 1);
    }
}

CASE(scatter_gather_list_moves_whole_or_not_at_all, LOCAL)
{
    uint8_t *data = patterned(LARGE, 1);

    connect_pair(FEATURES);
    FOR_EACH_WINDOW(window, LARGE) {
        void *buffers[]      = {data + 8, data};
        size_t lengths[]     = {LARGE - 8, 8};
        uint64_t addresses[] = {window.address, window.address + LARGE - 7};
        ucp_rkey_h rkeys[]   = {window.rkey, window.rkey};
        ucp_dt_local_sgl_t local = {UCP_DT_LOCAL_SGL_FIELD_BUFFERS | UCP_DT_LOCAL_SGL_FIELD_LENGTHS, buffers, lengths};
        ucp_dt_remote_sgl_t remote = {
            UCP_DT_REMOTE_SGL_FIELD_REMOTE_ADDRS | UCP_DT_REMOTE_SGL_FIELD_LENGTHS | UCP_DT_REMOTE_SGL_FIELD_RKEYS,
            addresses, lengths, rkeys,
        };
        const ucp_request_param_t param = {
            .op_attr_mask    = UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_REMOTE_DATATYPE | UCP_OP_ATTR_FIELD_REMOTE,
            .datatype        = ucp_dt_make_sgl(),
            .remote_datatype = ucp_dt_make_sgl(),
            .remote          = &remote,
        };

        CHECK_ERROR(await(ucp_put_nbx(a->ep, &local, 2, UCP_REMOTE_ADDR_INVALID, UCP_RKEY_INVALID, &param)));
        CHECK_OK(finish(ep_flush(a->ep)));
        CHECK_BLANK(window.memory, LARGE);
        addresses[1]--;
        CHECK_OK(await(ucp_put_nbx(a->ep, &local, 2, UCP_REMOTE_ADDR_INVALID, UCP_RKEY_INVALID, &param)));
        CHECK_OK(finish(ep_flush(a->ep)));
        CHECK_SAME(window.memory, data + 8, LARGE - 8);
        CHECK_SAME(window.memory + LARGE - 8, data, 8);

        uint8_t *room = blank(LARGE);
        buffers[0] = room + 8, buffers[1] = room;
        addresses[1]++;
        CHECK_ERROR(await(ucp_get_nbx(a->ep, &local, 2, UCP_REMOTE_ADDR_INVALID, UCP_RKEY_INVALID, &param)));
        CHECK_BLANK(room, LARGE);
        addresses[1]--;
        CHECK_OK(await(ucp_get_nbx(a->ep, &local, 2, UCP_REMOTE_ADDR_INVALID, UCP_RKEY_INVALID, &param)));
        CHECK_SAME(room, data, LARGE);
    }
}

CASE(blocking_calls_finish_when_one_thread_has_both_workers, PAIRS)
{
    uint8_t *data = patterned(LARGE, 1), *buffer = blank(LARGE);

    connect_pair(FEATURES);
    FOR_EACH_WINDOW(window, LARGE) {
        CHECK_OK(ucp_put(a->ep, data, LARGE, window.address, window.rkey));
        CHECK_OK(ucp_worker_flush(a->worker));
        CHECK_OK(ucp_get(a->ep, buffer, LARGE, window.address, window.rkey));
        CHECK_SAME(buffer, data, LARGE);
    }
    ucp_ep_destroy(a->ep);
}

CASE(generic_type_is_finished_when_its_receive_is_cancelled, ONCE)
{
    struct generic *type = generic_create();

    a = open_peer(FEATURES);
    struct op *recv = tag_recv(a->worker, blank(8), 8, 7, EXACT, .datatype = type->datatype);

    ucp_dt_destroy(type->datatype);
    ucp_request_cancel(a->worker, recv->request);
    CHECK_STATUS(finish(recv), UCS_ERR_CANCELED);
    CHECK(type->started == 1 && type->finished == 1);
}

static ucs_status_t never(void *arg, void *data, size_t length, ucp_ep_h reply_ep, unsigned flags)
{
    fail(HERE, "a deprecated handler was given a rendezvous");
}

CASE(deprecated_handler_refuses_a_rendezvous, LOCAL)
{
    connect_pair(FEATURES);
    CHECK_OK(ucp_worker_set_am_handler(b->worker, 9, never, NULL, 0));
    CHECK_ERROR(finish(am_send(a->ep, 9, NULL, 0, blank(LARGE), LARGE, .flags = UCP_AM_SEND_FLAG_RNDV)));
}

CASE(endpoint_and_request_describe_themselves, ONCE)
{
    char text[200] = "";
    ucp_ep_attr_t ep = {UCP_EP_ATTR_FIELD_NAME};
    ucp_request_attr_t request = {
        UCP_REQUEST_ATTR_FIELD_INFO_STRING | UCP_REQUEST_ATTR_FIELD_INFO_STRING_SIZE, text, 8,
    };

    a = open_peer(FEATURES);
    a->ep = create_ep(a->worker, (ucp_ep_params_t){
        .field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_NAME,
        .address    = (ucp_address_t *)a->address.bytes,
        .name       = "a name that is too long for its field",
    }, NULL);
    CHECK_OK(ucp_ep_query(a->ep, &ep));
    CHECK_SAME(ep.name, "a name that is too long for its", UCP_ENTITY_NAME_MAX);
    CHECK_OK(ucp_request_query(tag_recv(a->worker, NULL, 0, 7, EXACT)->request, &request));
    CHECK_EQ(strlen(text), 7);
}

/* Arrow Flight 14, for one, passes the number that it had in UCX 1.17. */
CASE(unknown_memory_type_has_the_numbers_of_older_headers, PAIRS)
{
    const ucs_memory_type_t numbers[] = {5, 6, 9, UCS_MEMORY_TYPE_UNKNOWN};

    connect_pair(FEATURES);
    for (size_t i = 0; i < COUNT(numbers); i++) {
        uint8_t *data = patterned(LARGE, i), *buffer = blank(LARGE);
        const ucp_request_param_t param = {UCP_OP_ATTR_FIELD_MEMORY_TYPE, .memory_type = numbers[i]};
        const ucp_mem_map_params_t map  = {
            UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH | UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE,
            buffer, LARGE, .memory_type = numbers[i],
        };
        ucp_mem_h memh;

        note("type %d", numbers[i]);
        CHECK_OK(ucp_mem_map(b->context, &map, &memh));
        CHECK_EQ(query_memory(memh).mem_type, UCS_MEMORY_TYPE_HOST);
        void *send = ucp_tag_send_nbx(a->ep, data, LARGE, 7, &param);

        CHECK_OK(await(ucp_tag_recv_nbx(b->worker, buffer, LARGE, 7, EXACT, &param)));
        CHECK_OK(await(send));
        CHECK_SAME(buffer, data, LARGE);
        CHECK_OK(ucp_mem_unmap(b->context, memh));
    }
}

static unsigned handled;

static ucs_status_t count_deprecated(void *arg, void *data, size_t length, ucp_ep_h reply_ep, unsigned flags)
{
    CHECK_EQ(*(uint8_t *)data, handled++);
    return UCS_OK;
}

static ucs_status_t count_current(void *arg, const void *header, size_t header_length, void *data, size_t length,
                                  const ucp_am_recv_param_t *param)
{
    return count_deprecated(arg, data, length, NULL, 0);
}

/* MPICH's MPI_Win_start waits until such a count equals the size of a group. The next epoch's messages add to it. */
CASE(progress_returns_after_each_call_of_a_deprecated_handler, PAIRS)
{
    connect_pair(FEATURES);
    check_route(a, a->ep, b);
    CHECK_OK(ucp_worker_set_am_handler(b->worker, 0, count_deprecated, NULL, 0));
    CHECK_OK(set_handler(b->worker, 1, 0, count_current, NULL));
    b->paused = true;
    for (uint8_t i = 0; i < 9; i++)
        CHECK_OK(finish(am_send(a->ep, i % 3 == 1, NULL, 0, &i, 1)));
    while (handled < 9) {
        unsigned before = handled;

        ucp_worker_progress(b->worker);
        CHECK(handled - before <= (before % 3 == 1 ? 2 : 1));
    }
    b->paused = false;
}
