/* Every operation between two processes, with every mix of memory types. None states its type. */
#include "gpu.h"

#define FEATURES (UCP_FEATURE_TAG | UCP_FEATURE_STREAM | UCP_FEATURE_AM | UCP_FEATURE_RMA)
#define FOR_SOME_SIZES(size) for (size_t size = 5; size <= LARGE; size *= 70)

/* CUDA comes last, after the workers have been used. */
static uint8_t *start(void)
{
    allow("cuda");
    connect_pair(FEATURES);
    check_route(a, a->ep, b);
    start_cuda();
    return patterned(LARGE, 1);
}

CASE(tagged_messages_are_received_directly_and_after_a_probe, APART)
{
    uint8_t *data = start();

    FOR_EACH_MIX(type) FOR_SOME_SIZES(size) {
        ON(a) {
            void *from = copy_to(type, data, size);
            CHECK_OK(finish(tag_send(a->ep, from, size, 1)));
            CHECK_OK(finish(tag_send_sync(a->ep, from, size, 2)));
            release(type, from);
        }
        ON(b) for (ucp_tag_t tag = 1; tag <= 2; tag++) {
            void *to = blank_in(type, size);
            struct op *op = tag == 1 ? tag_recv(b->worker, to, size + 1, tag, EXACT)
                                     : tag_msg_recv(b->worker, to, size, await_message(b->worker, tag, EXACT, 1, NULL));
            CHECK_OK(finish(op));
            CHECK_EQ(op->info.length, size);
            CHECK_HOLDS(type, to, data, size);
            release(type, to);
        }
    }
}

CASE(active_messages_are_received_from_their_descriptors, APART)
{
    uint8_t *data = start();
    struct inbox *inbox = NULL;

    ON(b) (inbox = open_inbox(b, 1, UCP_AM_FLAG_PERSISTENT_DATA))->keep = true;
    meet();
    FOR_EACH_MIX(type) FOR_SOME_SIZES(size) {
        void *memory = copy_to(type, side ? NULL : data, size);

        ON(a) CHECK_OK(finish(am_send(a->ep, 1, "header", 6, memory, size)));
        ON(b) CHECK_OK(finish(am_recv(b->worker, next_message(inbox)->descriptor, memory, size)));
        CHECK_HOLDS(type, memory, data, size);
        release(type, memory);
    }
}

CASE(streams_are_read_as_their_bytes_come, APART)
{
    uint8_t *data = start();

    FOR_EACH_MIX(type) FOR_SOME_SIZES(size) {
        uint8_t *memory = copy_to(type, side ? NULL : data, size);

        ON(a) CHECK_OK(finish(stream_send(a->ep, memory, size)));
        ON(b) for (size_t got = 0; got < size;) {
            struct op *op = stream_recv(b->ep, memory + got, size - got);
            CHECK_OK(finish(op));
            got += op->info.length;
        }
        CHECK_HOLDS(type, memory, data, size);
        release(type, memory);
    }
}

CASE(puts_and_gets_reach_mapped_memory, APART)
{
    uint8_t *data = start();

    FOR_EACH_MIX(type) FOR_SOME_SIZES(size) {
        struct window window = {.ep = a->ep};

        ON(b) {
            window.address = (uintptr_t)(window.memory = blank_in(type, size));
            window.memh    = map_memory(b->context, window.memory, size);
            window.key     = pack_key(b->context, window.memh);
            CHECK_EQ(query_memory(window.memh).mem_type, type);
        }
        share(b, &window.address, sizeof window.address);
        share(b, &window.key, sizeof window.key);
        ON(a) {
            void *from = copy_to(type, data, size), *to = blank_in(type, size), *pointer;

            CHECK_OK(ucp_ep_rkey_unpack(a->ep, window.key.bytes, &window.rkey));
            CHECK_ERROR(ucp_rkey_ptr(window.rkey, window.address, &pointer));
            CHECK(ucp_put_nbi(a->ep, from, size, window.address, window.rkey) >= UCS_OK);
            CHECK_OK(ucp_worker_fence(a->worker));
            CHECK(ucp_get_nbi(a->ep, to, size, window.address, window.rkey) >= UCS_OK);
            ucp_rkey_destroy(window.rkey);
            CHECK_OK(finish(worker_flush(a->worker)));
            CHECK_HOLDS(type, to, data, size);
            release(type, from);
            release(type, to);
        }
        meet();
        ON(b) {
            CHECK_HOLDS(type, window.memory, data, size);
            CHECK_OK(ucp_mem_unmap(b->context, window.memh));
            release(type, window.memory);
        }
    }
}

CASE(scattered_blocks_come_from_a_region_for_each_layer, APART)
{
    start();
    struct cache *cache = share_cache(512);

    ON(a) move_blocks(cache, BLOCKS, false, true);
    ON(a) check_blocks(cache);
    meet();
}

CASE(io_vectors_are_cut_anywhere, APART)
{
    uint8_t *data = start();

    FOR_EACH_MIX(type) FOR_SOME_SIZES(size) {
        struct pieces host = scatter(data, size, side ? 4 : 7);
        ucp_dt_iov_t iov[7];

        for (size_t i = 0; i < host.count; i++)
            iov[i] = (ucp_dt_iov_t){copy_to(type, side ? NULL : host.iov[i].buffer, host.iov[i].length), host.iov[i].length};
        ON(a) CHECK_OK(finish(tag_send(a->ep, iov, host.count, 1, .datatype = UCP_DATATYPE_IOV)));
        ON(b) CHECK_OK(finish(tag_recv(b->worker, iov, host.count, 1, EXACT, .datatype = UCP_DATATYPE_IOV)));
        for (size_t i = 0; i < host.count; i++) {
            CHECK_HOLDS(type, iov[i].buffer, host.iov[i].buffer, iov[i].length);
            release(type, iov[i].buffer);
            free(host.iov[i].buffer);
        }
    }
}

CASE(a_worker_that_sleeps_misses_no_copy, APART)
{
    uint8_t *data = patterned(LARGE, 1);

    allow("cuda");
    start_cuda();
    connect_pair(UCP_FEATURE_TAG | UCP_FEATURE_WAKEUP);
    FOR_EACH_MIX(type) FOR_SOME_SIZES(size) {
        void *memory  = copy_to(type, side ? NULL : data, size);
        struct op *op = side ? tag_recv(b->worker, memory, size, 1, EXACT) : tag_send(a->ep, memory, size, 1);

        SLEEP_UNTIL(side ? b : a, op->done);
        CHECK_OK(finish(op));
        CHECK_HOLDS(type, memory, data, size);
        release(type, memory);
    }
}
