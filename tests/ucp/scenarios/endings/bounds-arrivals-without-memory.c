// The program has taken every byte that malloc has, and makes progress. A peer sends it far more than it has receives for,
// and a client comes to its listener.
// Right: the process lives, and serves new peers once memory is back. A sender that was quiet before is held back, and loses
// nothing. One that had earned a large window may overrun the receiver: then the endpoint fails, and there is no gap.
#include "kit.h"
#include "without_memory.h"

enum { TAG = 1 };
static const struct { enum { TAGGED, SYNCHRONOUS, STREAM } kind; long length, count; bool was_busy; } floods[] = {
    {TAGGED, 8, 20000}, {TAGGED, 4 * KIB, 5000}, {TAGGED, 100 * KIB, 200}, {SYNCHRONOUS, 8, 20000}, {STREAM, 4 * KIB, 5000},
    {TAGGED, 8, 100000, true}, {TAGGED, 4 * KIB, 10000, true}, {SYNCHRONOUS, 8, 50000, true}, {STREAM, 8, 100000, true}};
static __typeof__(&floods[0]) flood;

static void send_all(peer *other) {
    char *data = calloc(flood->count, flood->length);
    step(PATIENCE_S, "sending");
    for (long number = 0; number < flood->count && !other->errors; number++) {
        void *message = memcpy(data + number * flood->length, &number, sizeof number);
        ucs_status_ptr_t send = flood->kind == STREAM        ? ucp_stream_send_nbx(other->ep, message, flood->length, &plain)
                                : flood->kind == SYNCHRONOUS ? ucp_tag_send_sync_nbx(other->ep, message, flood->length, TAG, &plain)
                                                             : start_send(other, TAG, message, flood->length);
        if (UCS_PTR_IS_PTR(send)) ucp_request_free(send);
        ucp_worker_progress(worker);
    }
}

static void receive_all(peer *other) {
    static long message[100 * KIB / sizeof(long)];
    step(PATIENCE_S, "receiving %ld messages of %ld bytes", flood->count, flood->length);
    for (long number = 0; number < flood->count; number++) {
        ucs_status_ptr_t receive = flood->kind == STREAM ? start_stream_receive(other, message, flood->length)
                                                         : start_receive(TAG, message, flood->length);
        while (pending(receive) && !other->errors) spin();
        if (pending(receive)) ucp_request_cancel(worker, receive);
        if (finish(receive) != UCS_OK) {
            while (!other->errors) spin();
            EXPECT(flood->was_busy, "the endpoint failed with \"%s\"", status_text(other->error));
            break;
        }
        EXPECT(message[0] == number, "message %ld came in place of %ld", message[0], number);
    }
}

static void sender(void) {
    start(UCP_FEATURE_STREAM);
    peer *other = pair_up("sender", "greedy", UCP_ERR_HANDLING_MODE_PEER);
    exchange(other, 1);
    if (flood->was_busy) send_all(other);
    await("no memory");
    send_all(other);
    dial("127.0.0.1", PORT);
    linger(0.5);
    announce("sent");
}

static void newcomer(void) {
    start(0);
    await("memory is back");
    exchange(pair_up("newcomer", "greedy again", UCP_ERR_HANDLING_MODE_NONE), MIB);
}

static void greedy(void) {
    start(UCP_FEATURE_STREAM);
    listen_on(PORT);
    peer *other = pair_up("greedy", "sender", UCP_ERR_HANDLING_MODE_PEER);
    exchange(other, 1);
    if (flood->was_busy) receive_all(other);
    step(PATIENCE_S, "being sent %ld messages of %ld bytes without memory", flood->count, flood->length);
    take_all_memory(RLIMIT_DATA);
    announce("no memory");
    await("sent");
    give_memory_back();
    receive_all(other);
    announce("memory is back");
    exchange(pair_up("greedy again", "newcomer", UCP_ERR_HANDLING_MODE_NONE), MIB);
}

void scenario(void) {
    for (int way = 0; way < 2; way++) {
        if (way) setenv("UCX_TLS", "tcp", 1);
        for (flood = floods; flood < floods + sizeof floods / sizeof *floods; flood++)
            SPAWN(HERE, sender), SPAWN(HERE, greedy), SPAWN(HERE, newcomer), clear_stage();
    }
}
