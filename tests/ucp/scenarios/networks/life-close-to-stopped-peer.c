// A rank without error handling sends a large message and closes, while its peer is held in a debugger.
// Right: the close waits for as long as that lasts, succeeds, and has lost nothing.
#include "kit.h"
#include "stopping.h"

enum { SIZE = 8 * MIB, PAUSE_S = 13 };
static int marker;

static void sender(void) {
    start(0);
    peer *other = pair_up("sender", "receiver", UCP_ERR_HANDLING_MODE_NONE);
    exchange(other, 1);
    await("stopped");
    ucp_request_free(start_send(other, 9, pattern(SIZE, 1), SIZE));
    step(PAUSE_S + PATIENCE_S, "closing");
    MUST(hang_up(other));
    exit(0);
}

static void receiver(void) {
    void *room = malloc(SIZE);
    start(0);
    mark(marker);
    exchange(pair_up("receiver", "sender", UCP_ERR_HANDLING_MODE_NONE), 1);
    announce("ready");
    step(PAUSE_S + PATIENCE_S, "receiving");
    must(finish(start_receive(9, room, SIZE)), "a receive");
    EXPECT(has_pattern(room, SIZE, 1), "the message is damaged");
}

void scenario(void) {
    shell("two_hosts");
    marker = new_marker();
    SPAWN("a", sender), SPAWN("b", receiver);
    await("ready"), linger(0.2);
    signal_marked(marker, SIGSTOP), announce("stopped"); // the fault
    linger(PAUSE_S);
    signal_marked(marker, SIGCONT);
}
