// The hosts use jumbo frames, which their switch silently drops. At first that is the only network; then there is a
// healthy but slower one beside it.
// Right: messages of every size arrive, by address and through a listener. The healthy network carries them if it can.
#include "kit.h"
#include "slow_switch.h"

static void rank(const char *self, const char *other) {
    start(0);
    step(PATIENCE_S, "talking by worker address");
    exchange(pair_up(self, other, UCP_ERR_HANDLING_MODE_NONE), 4 * MIB);
}

static void left(void) { rank("left", "right"); }
static void right(void) { rank("right", "left"); }

static void server(void) {
    start(0);
    listen_on(PORT);
    exchange(accept_peer(), 4 * MIB);
}

static void client(void) {
    start(0);
    await("listening");
    step(PATIENCE_S, "talking through a listener");
    exchange(dial("10.0.0.2", PORT), 4 * MIB);
}

void scenario(void) {
    shell("two_hosts; for host in a b; do on $host ip link set dev eth0 mtu 9000 gso_max_segs 1; done"); // the fault
    SPAWN("a", left), SPAWN("b", right), clear_stage();
    SPAWN("a", client), SPAWN("b", server), clear_stage();
    add_slow_and_fast_network();
    shell("for host in a b; do on $host ip link delete data0; done");
    long before = traffic("a-eth0");
    SPAWN("a", left), SPAWN("b", right), clear_stage();
    EXPECT(traffic("a-eth0") - before < MIB, "the data took the network that drops large packets");
}
