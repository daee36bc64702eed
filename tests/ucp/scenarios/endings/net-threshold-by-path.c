// RNDV_THRESH gives one value for peers on this host and another for the rest.
// Right: a send between the two values waits for its receive on exactly the paths that have the lower one.
#include "kit.h"

enum { SIZE = 20 * KIB };
static bool waits;

static void sender(void) {
    start(0);
    peer *other = pair_up("sender", "receiver", UCP_ERR_HANDLING_MODE_NONE);
    exchange(other, 1);
    ucs_status_ptr_t send = start_send(other, 9, pattern(SIZE, 1), SIZE);
    if (waits) {
        linger(0.3);
        EXPECT(pending(send), "with %s, the send did not wait", getenv("UCX_RNDV_THRESH"));
        announce("receive");
    }
    step(30, "sending with %s", getenv("UCX_RNDV_THRESH"));
    must(finish(send), "the send");
    if (!waits) announce("receive");
}

static void receiver(void) {
    start(0);
    exchange(pair_up("receiver", "sender", UCP_ERR_HANDLING_MODE_NONE), 1);
    await("receive");
    must(finish(start_receive(9, malloc(SIZE), SIZE)), "the receive");
}

void scenario(void) {
    shell("two_hosts");
    for (int intra_is_low = 0; intra_is_low < 2; intra_is_low++) {
        setenv("UCX_RNDV_THRESH", intra_is_low ? "intra:1k,inter:64k" : "intra:64k,inter:1k", 1);
        waits = intra_is_low, SPAWN(HERE, sender), SPAWN(HERE, receiver), clear_stage();
        waits = !intra_is_low, SPAWN("a", sender), SPAWN("b", receiver), clear_stage();
    }
}
