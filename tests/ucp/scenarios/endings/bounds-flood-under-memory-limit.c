// A receiver under a limit of 64 MiB on its data (`ulimit -d`), half of what MAX_UNEXPECTED allows, is flooded with small messages.
// Right: it holds the sender back rather than run out of memory, and then gets everything in order.
#include "kit.h"

enum { COUNT = 1000000 };
static long *numbers;

static void sender(void) {
    start(0);
    peer *other = pair_up("sender", "receiver", UCP_ERR_HANDLING_MODE_PEER);
    exchange(other, 1), await("limited");
    for (long n = 0; n < COUNT; n++) {
        ucs_status_ptr_t send = start_send(other, 1, &numbers[n], sizeof *numbers);
        EXPECT(!UCS_PTR_IS_ERR(send), "a send failed");
        if (send) ucp_request_free(send);
        if (n % 64 == 0) step(PATIENCE_S, "sending"), spin();
    }
    linger(2), announce("sent");
}

static void receiver(void) {
    start(0);
    exchange(pair_up("receiver", "sender", UCP_ERR_HANDLING_MODE_PEER), 1);
    SYSTEM(setrlimit(RLIMIT_DATA, &(struct rlimit){64 * MIB, 64 * MIB}));
    announce("limited");
    step(3 * PATIENCE_S, "being flooded"), await("sent");
    for (long n = 0, number; n < COUNT; n++) {
        if (n % 4096 == 0) step(PATIENCE_S, "receiving");
        must(finish(start_receive(1, &number, sizeof number)), "a receive");
        EXPECT(number == n, "message %ld is out of order", n);
    }
}

void scenario(void) {
    numbers = shared(COUNT * sizeof *numbers);
    for (long n = 0; n < COUNT; n++) numbers[n] = n;
    SPAWN(HERE, sender), SPAWN(HERE, receiver);
}
