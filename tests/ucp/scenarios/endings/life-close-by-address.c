// A sender that connected by address starts three large sends, frees their requests, closes gracefully and exits. The receiver has
// room for one, and is 3 s late. With and without failure detection, on one host and between two.
// Right: the close waits, succeeds, and has lost nothing.
#include "kit.h"

enum { SIZE = 8 * MIB, COUNT = 3 };
static ucp_err_handling_mode_t mode;

static void sender(void) {
    start(0);
    peer *other = pair_up("sender", "receiver", mode);
    exchange(other, 1);
    for (int n = 0; n < COUNT; n++) ucp_request_free(start_send(other, 9, pattern(SIZE, n), SIZE));
    step(PATIENCE_S, "closing");
    MUST(hang_up(other));
    exit(0);
}

static void receiver(void) {
    void *room = malloc(SIZE);
    start(0);
    exchange(pair_up("receiver", "sender", mode), 1);
    linger(3);
    for (int n = 0; n < COUNT; n++) {
        step(30, "receiving");
        must(finish(start_receive(9, room, SIZE)), "a receive");
        EXPECT(has_pattern(room, SIZE, n), "message %d is damaged", n);
    }
}

void scenario(void) {
    setenv("RUCX_MAX_UNEXPECTED", "12M", 1);
    shell("two_hosts");
    for (mode = UCP_ERR_HANDLING_MODE_NONE; mode <= UCP_ERR_HANDLING_MODE_PEER; mode++) {
        SPAWN(HERE, sender), SPAWN(HERE, receiver), clear_stage();
        SPAWN("a", sender), SPAWN("b", receiver), clear_stage();
    }
}
