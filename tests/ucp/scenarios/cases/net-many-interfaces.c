// Each host has three hundred addresses, of which one pair works, and the others drop what they are sent.
// Right: with no settings the workers connect, by an address that still fits in a few kilobytes.
#include "kit.h"

static void talk(const char *self, const char *other) {
    start(0);
    peer *far = pair_up(self, other, UCP_ERR_HANDLING_MODE_PEER);
    step(15, "connecting");
    exchange(far, 2 * MIB);
}

static void first(void) { talk("first", "second"); }
static void second(void) { talk("second", "first"); }

void scenario(void) {
    shell("plug a eth0 10.1.0.1/24; plug b eth0 10.1.0.2/24\n"
          "seq 2 300 | awk '{ printf \"address add 10.%%d.%%d.1/24 dev eth0\\n\", 2 + $1 / 256, $1 %% 256 }' | ip -n a -batch -\n"
          "seq 2 300 | awk '{ printf \"address add 10.%%d.%%d.2/24 dev eth0\\n\", 2 + $1 / 256, $1 %% 256 }' | ip -n b -batch -\n"
          "plug a eth1 10.9.0.1/24 lan; plug b eth1 10.9.0.2/24 lan");
    SPAWN("a", first);
    SPAWN("b", second);
}
