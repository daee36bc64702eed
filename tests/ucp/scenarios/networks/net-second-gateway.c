// Each host has two default routes. The preferred one leads to an office network, from which the other host cannot be
// reached. No rule picks the second, so only a socket that is bound to its interface gets there.
// Right: a worker connects with no settings to a peer whose answers find their way back.
#include "kit.h"

static void rank(const char *self, const char *other) {
    start(0);
    step(PATIENCE_S, "talking by worker address");
    exchange(pair_up(self, other, UCP_ERR_HANDLING_MODE_PEER), 4 * MIB);
}

static void left(void) { rank("left", "right"); }
static void right(void) { rank("right", "left"); }

void scenario(void) {
    shell("plug a eth0 192.168.1.2/24 office; plug gateway eth0 192.168.1.1/24 office\n"
          "plug a data0 10.1.1.2/24 leaf1; plug spine eth1 10.1.1.1/24 leaf1\n"
          "plug b data0 10.1.2.2/24 leaf2; plug spine eth2 10.1.2.1/24 leaf2\n"
          "on a ip route add default via 192.168.1.1; on a ip route add default via 10.1.1.1 metric 200\n"
          "on a sh -c 'echo 2 >/proc/sys/net/ipv4/conf/all/rp_filter'; on b ip route add default via 10.1.2.1\n"
          "on spine sh -c 'echo 1 >/proc/sys/net/ipv4/ip_forward'");
    SPAWN("a", left), SPAWN("b", right);
}
