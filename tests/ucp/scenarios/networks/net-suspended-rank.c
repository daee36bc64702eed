// A rank on another host is stopped for half a minute, by a scheduler or a debugger, and just then it is sent its
// first message. Nobody asked for failure detection, as is usual in MPI.
// Right: the job goes on when the rank does.
// Reported in openucx/ucx#9461.
#include "kit.h"
#include "stopping.h"

enum { PAUSE_S = 30 };

static int marker;

static void sleeper(void) {
    start(0);
    mark(marker);
    publish_address("sleeper");
    step(PAUSE_S + PATIENCE_S, "talking after its pause");
    await("resumed");
    exchange(connect_to("sender", UCP_ERR_HANDLING_MODE_NONE), MIB);
}

static void sender(void) {
    start(0);
    publish_address("sender");
    await("stopped");
    step(PAUSE_S + PATIENCE_S, "talking to the stopped rank");
    exchange(connect_to("sleeper", UCP_ERR_HANDLING_MODE_NONE), MIB);
}

void scenario(void) {
    shell("two_hosts");
    marker = new_marker();
    SPAWN("b", sleeper);
    SPAWN("a", sender);
    await("sleeper");
    signal_marked(marker, SIGSTOP); // the fault
    announce("stopped");
    linger(PAUSE_S);
    signal_marked(marker, SIGCONT);
    announce("resumed");
}
