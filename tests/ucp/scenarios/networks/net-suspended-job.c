// A scheduler suspends a whole job while it connects, for longer than its time-outs. Failure detection is on.
// Right: time during which a process did not run counts against nobody, so the job goes on.
#include "kit.h"
#include "stopping.h"

static int markers[2];

static void callee(void) {
    start(0);
    mark(markers[0]);
    publish_address("callee");
    await("resumed");
    step(PATIENCE_S, "talking after the pause");
    exchange(connect_to("caller", UCP_ERR_HANDLING_MODE_PEER), MIB);
}

static void caller(void) {
    start(0);
    mark(markers[1]);
    publish_address("caller");
    await("callee is stopped");
    peer *other = connect_to("callee", UCP_ERR_HANDLING_MODE_PEER);
    announce("dialling");
    step(PATIENCE_S, "talking across the pause");
    exchange(other, MIB);
}

static void play(const char *one, const char *other) {
    markers[0] = new_marker(), markers[1] = new_marker();
    SPAWN(one, callee), SPAWN(other, caller);
    await("callee"), await("caller");
    signal_marked(markers[0], SIGSTOP), announce("callee is stopped");
    await("dialling"), linger(0.2);
    signal_marked(markers[1], SIGSTOP); // the fault
    linger(4);
    signal_marked(markers[1], SIGCONT), linger(0.2), signal_marked(markers[0], SIGCONT), announce("resumed");
    clear_stage();
}

void scenario(void) {
    setenv("RUCX_CONNECT_TIMEOUT", "3s", 1), setenv("RUCX_PEER_TIMEOUT", "3s", 1);
    shell("two_hosts");
    play("a", "b");
    play(HERE, HERE);
}
