// A receiver has a few MiB left under `ulimit -d` or `ulimit -v`. It keeps up with a busy sender for a long time, which would
// earn that sender a large window, and then falls behind. In some runs the sender was busy already while there was no limit.
// Right: the sender is never allowed more than the receiver can hold, so it is held back and everything arrives in order.
#include "kit.h"
#include "without_memory.h"

enum { TAG = 1, ROUND = 100, LONGEST = 4 * KIB + 8 };
// `count` messages use up the largest window a few times.
static const struct { enum { TAGGED, SYNCHRONOUS, STREAM } kind; long length, count; } floods[] = {
    {TAGGED, 8, 300000}, {TAGGED, LONGEST, 15000}, {SYNCHRONOUS, 8, 300000}, {STREAM, LONGEST, 15000}};
static const struct { int resource; long spare; bool was_busy; } limits[] = {
    {RLIMIT_DATA, 12 * MIB, false}, {RLIMIT_DATA, 20 * MIB, true}, {RLIMIT_AS, 8 * MIB, true}};
static __typeof__(&floods[0]) flood;
static __typeof__(&limits[0]) limit;
static _Atomic long *received;

static void sender(void) {
    start(UCP_FEATURE_STREAM);
    peer *other = pair_up("sender", "receiver", UCP_ERR_HANDLING_MODE_PEER);
    exchange(other, 1);
    long in_step = (1 + limit->was_busy) * flood->count, total = in_step + flood->count;
    // Messages overlap, and each starts with its number.
    long *numbers = malloc(total * sizeof *numbers + LONGEST);
    for (long number = 0; number < total; number++) numbers[number] = number;
    for (long number = 0; number < total; number++) {
        if (number % ROUND == 0) step(PATIENCE_S, "sending"), spin();
        while (number <= in_step && number - *received >= ROUND) spin();
        void *message = &numbers[number];
        ucs_status_ptr_t send = flood->kind == STREAM        ? ucp_stream_send_nbx(other->ep, message, flood->length, &plain)
                                : flood->kind == SYNCHRONOUS ? ucp_tag_send_sync_nbx(other->ep, message, flood->length, TAG, &plain)
                                                             : start_send(other, TAG, message, flood->length);
        EXPECT(!UCS_PTR_IS_ERR(send), "a send failed");
        if (send) ucp_request_free(send);
    }
    linger(0.3), announce("sent");
}

static void receive_some(peer *other) {
    static long message[LONGEST / sizeof(long)];
    for (long last = *received + flood->count; *received < last; ++*received) {
        if (*received % ROUND == 0) step(PATIENCE_S, "receiving messages of %ld bytes", flood->length);
        must(finish(flood->kind == STREAM ? start_stream_receive(other, message, flood->length) : start_receive(TAG, message, flood->length)),
             "a receive");
        EXPECT(message[0] == *received, "message %ld came in place of %ld", message[0], *received);
    }
}

static void receiver(void) {
    start(UCP_FEATURE_STREAM);
    peer *other = pair_up("receiver", "sender", UCP_ERR_HANDLING_MODE_PEER);
    exchange(other, 1);
    if (limit->was_busy) receive_some(other);
    leave_only(limit->spare, limit->resource);
    receive_some(other);
    step(PATIENCE_S, "falling behind"), await("sent");
    EXPECT(!other->errors, "the endpoint failed with \"%s\"", status_text(other->error));
    receive_some(other);
}

void scenario(void) {
    received = shared(sizeof *received);
    for (int way = 0; way < 2; way++) {
        if (way) setenv("UCX_TLS", "tcp", 1);
        for (flood = floods; flood < floods + sizeof floods / sizeof *floods; flood++)
            for (limit = limits; limit < limits + sizeof limits / sizeof *limits; limit++) {
                *received = 0;
                SPAWN(HERE, sender), SPAWN(HERE, receiver), clear_stage();
            }
    }
}
