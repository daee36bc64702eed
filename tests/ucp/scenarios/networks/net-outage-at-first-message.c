// The switch stops just before a job without failure detection sends its first message.
// Right: the job goes on when the switch does, and meanwhile its log says whom it waits for.
#include "kit.h"

enum { OUTAGE_S = 13 };

static void rank(const char *self, const char *other) {
    start(0);
    step(OUTAGE_S + PATIENCE_S, "talking across the outage");
    exchange(pair_up(self, other, UCP_ERR_HANDLING_MODE_NONE), MIB);
}

static void left(void) {
    setenv("UCX_LOG_FILE", "/run/left.log", 1);
    rank("left", "right");
}

static void right(void) { rank("right", "left"); }

void scenario(void) {
    shell("two_hosts; ip link set dev a-eth0 nomaster"); // the fault
    SPAWN("a", left), SPAWN("b", right);
    linger(OUTAGE_S);
    shell("ip link set dev a-eth0 master lan");
    clear_stage();
    shell("grep -q 'still waiting.*10.0.0.2' /run/left.log");
}
