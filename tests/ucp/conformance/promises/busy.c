/* Links in steady use, with default options and no callbacks: what takes the shortcuts. */
#include "conformance.h"

enum { ROUNDS = 300, BURST = 150, LONGEST = 700, ID = 3 };

static const ucp_request_param_t PLAIN;

/* A series that both processes share. It mostly repeats itself, and is mostly short. */
static size_t next_length(size_t last)
{
    static unsigned seed = 1;

    return rand_r(&seed) % 8 ? last : (size_t)rand_r(&seed) % (rand_r(&seed) % 2 ? 18 : LONGEST);
}

static void take_turns(ucs_status_ptr_t (*send)(struct peer *, const void *, size_t),
                       ucs_status_ptr_t (*receive)(struct peer *, void *, size_t))
{
    for (size_t size = 1; size <= 9000; size += size < LONGEST ? 1 : 7) {
        for (int turn = 0; turn < 2; turn++) {
            struct peer *from = turn ? b : a, *to = turn ? a : b;
            uint8_t *data = patterned(size, size + turn), *buffer = blank(size);
            ucs_status_ptr_t request = to->here ? receive(to, buffer, size) : NULL;

            note("%zu bytes", size);
            ON(from) CHECK_OK(await(send(from, data, size)));
            CHECK_OK(await(request));
            ON(to) CHECK_SAME(buffer, data, size + GUARD);
        }
    }
}

static ucs_status_ptr_t send_tag(struct peer *from, const void *data, size_t size)
{
    return ucp_tag_send_nbx(from->ep, data, size, size, &PLAIN);
}

static ucs_status_ptr_t receive_tag(struct peer *to, void *buffer, size_t size)
{
    return ucp_tag_recv_nbx(to->worker, buffer, size, size, EXACT, &PLAIN);
}

static ucs_status_ptr_t send_stream(struct peer *from, const void *data, size_t size)
{
    return ucp_stream_send_nbx(from->ep, data, size, &PLAIN);
}

/* Every other short one has room to spare, and takes what there is. */
static ucs_status_ptr_t receive_stream(struct peer *to, void *buffer, size_t size)
{
    static size_t length;
    bool spare                = size % 2 && size < LONGEST;
    ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS,
                                 .flags        = spare ? 0 : UCP_STREAM_RECV_FLAG_WAITALL};

    return ucp_stream_recv_nbx(to->ep, buffer, size + spare, &length, &param);
}

CASE(tagged_answers_of_many_sizes, SHM | SHM_2P)
{
    connect_pair(UCP_FEATURE_TAG);
    take_turns(send_tag, receive_tag);
}

CASE(stream_answers_of_many_sizes, SHM | SHM_2P)
{
    connect_pair(UCP_FEATURE_STREAM);
    take_turns(send_stream, receive_stream);
}

CASE(tagged_bursts_keep_their_order_and_lengths, SELF | SHM | SHM_2P)
{
    uint8_t *data = patterned(LONGEST + BURST, 1), *buffers = blank(BURST * LONGEST);
    ucs_status_ptr_t requests[BURST];
    size_t lengths[BURST], length = 8;

    connect_pair(UCP_FEATURE_TAG);
    for (int round = 0; round < ROUNDS; round++) {
        struct peer *from = round % 3 ? a : b, *to = round % 3 ? b : a;
        int count = round % BURST + 1;

        for (int i = 0; i < count; i++) {
            lengths[i] = length = next_length(length);
            ON(to) requests[i] = ucp_tag_recv_nbx(to->worker, buffers + i * LONGEST, LONGEST, 0, ANY, &PLAIN);
        }
        meet();
        for (int i = 0; from->here && i < count; i++)
            CHECK_OK(await(ucp_tag_send_nbx(from->ep, data + i, lengths[i], i, &PLAIN)));
        for (int i = 0; to->here && i < count; i++) {
            ucp_tag_recv_info_t info;

            WAIT_UNTIL(ucp_tag_recv_request_test(requests[i], &info) != UCS_INPROGRESS);
            CHECK_OK(await(requests[i]));
            CHECK_EQ(info.sender_tag, i);
            CHECK_EQ(info.length, lengths[i]);
            CHECK_SAME(buffers + i * LONGEST, data + i, lengths[i]);
        }
        meet();
    }
}

static uint32_t handled;
static bool swapped;

static ucs_status_t count_message(void *arg, const void *header, size_t header_length, void *data, size_t length,
                                  const ucp_am_recv_param_t *param)
{
    uint32_t number = handled++, expected[] = {number, ~number};

    CHECK_EQ(arg != NULL, swapped);
    CHECK_EQ(header_length, number / 40 % 2 * 4);
    CHECK_EQ(!!(param->recv_attr & UCP_AM_RECV_ATTR_FIELD_REPLY_EP), number % 211 == 0);
    if (swapped)
        CHECK(param->recv_attr & UCP_AM_RECV_ATTR_FLAG_DATA);
    if (number % 1009 == 0 || (swapped && number % 7 == 0)) {
        swapped = !swapped;
        CHECK_OK(set_handler(b->worker, ID, swapped ? UCP_AM_FLAG_PERSISTENT_DATA : 0, count_message,
                             swapped ? &swapped : NULL));
    }
    if (number % 503 == 0)
        ucp_worker_progress(b->worker);
    CHECK_EQ(length, sizeof expected);
    CHECK_SAME(data, expected, length);
    CHECK_SAME(header, expected, header_length);
    return UCS_OK;
}

CASE(active_bursts_keep_their_order_when_a_handler_makes_progress_or_is_replaced, SELF | SHM | SHM_2P)
{
    uint32_t number = 0;

    connect_pair(UCP_FEATURE_AM);
    ON(b) CHECK_OK(set_handler(b->worker, ID, 0, count_message, NULL));
    for (int round = 0; round < ROUNDS; round++) {
        meet();
        for (int i = 0; i <= round % BURST; i++, number++) {
            uint32_t data[]           = {number, ~number};
            ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS,
                                         .flags        = number % 211 ? 0 : UCP_AM_SEND_FLAG_REPLY};

            ON(a) CHECK_OK(await(ucp_am_send_nbx(a->ep, ID, data, number / 40 % 2 * 4, data, sizeof data, &param)));
        }
        ON(b) WAIT_UNTIL(handled == number);
    }
    meet();
}

CASE(fetching_atomics_count_every_time, SHM | SHM_2P)
{
    connect_pair(UCP_FEATURE_RMA | UCP_FEATURE_AMO32 | UCP_FEATURE_AMO64);
    FOR_EACH_WINDOW(window, 16) {
        ON(b) memset(window.memory, 0, 16);
        meet();
        for (uint64_t i = 0; a->here && i < 2 * ROUNDS; i++) {
            uint64_t one = 1, old = i % 2 ? UINT32_MAX : UINT64_MAX;
            ucp_request_param_t param = {
                .op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_REPLY_BUFFER,
                .datatype     = ucp_dt_make_contig(i % 2 ? 4 : 8),
                .reply_buffer = &old,
            };

            CHECK_OK(await(ucp_atomic_op_nbx(window.ep, UCP_ATOMIC_OP_ADD, &one, 1, window.address + i % 2 * 8,
                                             window.rkey, &param)));
            CHECK_EQ(old, i / 2);
        }
        meet();
    }
}
