// Two hosts share a cable and have only the IPv6 addresses that their kernels gave themselves.
// Right: the workers connect.
#include "kit.h"

static void talk(const char *self, const char *other) {
    start(0);
    exchange(pair_up(self, other, UCP_ERR_HANDLING_MODE_PEER), 2 * MIB);
}

static void first(void) { talk("first", "second"); }
static void second(void) { talk("second", "first"); }

void scenario(void) {
    shell("plug a spare 10.5.0.1/24; two_hosts; for host in a b; do ip -n $host -4 address flush dev eth0\n"
          "for _ in $(seq 100); do [ -z \"$(ip -n $host address show tentative)\" ] && break; sleep 0.1; done; done");
    SPAWN("a", first);
    SPAWN("b", second);
}
