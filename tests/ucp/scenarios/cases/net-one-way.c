// Two workers have each other's address, but one host's firewall lets nothing new in, and the other's only two ports.
// The one that cannot get through dials first.
// Right: with those ports named in a setting, both endpoints work.
#include "kit.h"

static void hidden(void) {
    start(0);
    publish_address("hidden");
    await("dialled");
    linger(1);
    exchange(connect_to("open", UCP_ERR_HANDLING_MODE_PEER), 2 * MIB);
}

static void reachable(void) {
    setenv("UCX_TCP_PORT_RANGE", "7100-7101", 1);
    start(0);
    peer *other = pair_up("open", "hidden", UCP_ERR_HANDLING_MODE_PEER);
    announce("dialled");
    exchange(other, 2 * MIB);
}

void scenario(void) {
    shell("two_hosts; firewall a 'tcp flags syn / syn,ack drop'\n"
          "firewall b 'tcp dport != 7100-7101 tcp flags syn / syn,ack drop'");
    SPAWN("a", hidden);
    SPAWN("b", reachable);
}
