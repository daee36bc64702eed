// A sender is held back because its receiver has run out of memory. The receiver frees some, and then waits for the sender's
// last message, with the earlier ones still unreceived: far fewer than MAX_UNEXPECTED allows. It polls, or sleeps.
// Right: the sender is let go on, and everything arrives.
#include "kit.h"
#include "without_memory.h"

enum { EARLY = 1, LAST, COUNT = 20000 };
static bool sleeps;

static void sender(void) {
    static long numbers[COUNT + 1];
    start(0);
    peer *other = pair_up("sender", "receiver", UCP_ERR_HANDLING_MODE_PEER);
    exchange(other, 1), await("no memory");
    for (long number = 0; number <= COUNT; number++) {
        numbers[number] = number;
        ucs_status_ptr_t send = start_send(other, number < COUNT ? EARLY : LAST, &numbers[number], sizeof *numbers);
        EXPECT(!UCS_PTR_IS_ERR(send), "a send failed");
        if (send) ucp_request_free(send);
    }
    linger(0.5), announce("sent");
}

static void receiver(void) {
    start(UCP_FEATURE_WAKEUP);
    exchange(pair_up("receiver", "sender", UCP_ERR_HANDLING_MODE_PEER), 1);
    take_all_memory(RLIMIT_DATA);
    announce("no memory"), await("sent");
    give_memory_back();
    step(PATIENCE_S, "waiting for the last message");
    long number;
    ucs_status_ptr_t last = start_receive(LAST, &number, sizeof number);
    while (sleeps && pending(last))
        if (!ucp_worker_progress(worker)) MUST(ucp_worker_wait(worker));
    MUST(finish(last));
    for (long expected = 0; expected < COUNT; expected++) {
        MUST(finish(start_receive(EARLY, &number, sizeof number)));
        EXPECT(number == expected, "message %ld came in place of %ld", number, expected);
    }
}

void scenario(void) {
    for (int way = 0; way < 4; way++) {
        sleeps = way % 2;
        if (way == 2) setenv("UCX_TLS", "tcp", 1);
        SPAWN(HERE, sender), SPAWN(HERE, receiver), clear_stage();
    }
}
