// The hosts share a flat 1 Gb/s management network. Their 10 Gb/s data interfaces are in different subnets, joined
// by a router, as in a leaf-and-spine fabric. Every interface reports its true speed.
// Right: with no settings, at least three quarters of the data take the fast network.
// After openucx/ucx#9727 and NVIDIA/nccl#1580.
#include "kit.h"
#include "slow_switch.h"

static void rank(const char *self, const char *other, const char *result) {
    start(0);
    peer *partner = pair_up(self, other, UCP_ERR_HANDLING_MODE_NONE);
    step(PATIENCE_S, "exchanging messages");
    for (int i = 0; i < 4; i++) exchange(partner, 16 * MIB);
    post(result, (long[]){traffic("mgmt0"), traffic("data0")}, 2 * sizeof(long));
}

static void left(void) { rank("left", "right", "bytes at a"); }
static void right(void) { rank("right", "left", "bytes at b"); }

void scenario(void) {
    add_slow_and_fast_network();
    SPAWN("a", left);
    SPAWN("b", right);
    const long *bytes = await("bytes at a");
    figure("%ld MiB by the slow network, %ld MiB by the fast", bytes[0] / MIB, bytes[1] / MIB);
    EXPECT(bytes[1] >= 3 * bytes[0], "the data took the slow network");
}
