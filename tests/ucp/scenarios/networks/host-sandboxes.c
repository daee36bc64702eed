// Sandboxes that forbid other families of sockets.
// Right: with no network sockets at all, shared memory works. With no netlink, or no IPv6, TCP between hosts does too.
#include "kit.h"
#include "sandbox.h"

static const int *forbidden;

static void rank(const char *self, const char *other) {
    for (const int *family = forbidden; *family; family++) forbid_family(*family); // the fault
    start(0);
    step(PATIENCE_S, "talking without family %d", *forbidden);
    exchange(pair_up(self, other, UCP_ERR_HANDLING_MODE_NONE), 4 * MIB);
}

static void left(void) { rank("left", "right"); }
static void right(void) { rank("right", "left"); }

void scenario(void) {
    forbidden = (int[]){AF_INET, AF_INET6, AF_NETLINK, 0};
    SPAWN(HERE, left), SPAWN(HERE, right), clear_stage();
    forbidden = (int[]){AF_INET, AF_INET6, 0};
    SPAWN(HERE, left), SPAWN(HERE, right), clear_stage();
    shell("two_hosts; on a ip address add fd00::1/64 dev eth0 nodad; on b ip address add fd00::2/64 dev eth0 nodad");
    forbidden = (int[]){AF_NETLINK, 0};
    SPAWN("a", left), SPAWN("b", right), clear_stage();
    forbidden = (int[]){AF_INET6, 0};
    SPAWN("a", left), SPAWN("b", right);
}
