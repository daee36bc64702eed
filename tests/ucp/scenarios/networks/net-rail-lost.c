// Large messages cross two networks in both directions, and the spare one fails with data under way: its cable is
// pulled, or a firewall resets its connections. Nobody asked for failover. Then it is mended.
// Right: every message arrives whole, no endpoint fails, and the spare network is used again.
#include "kit.h"

static ucp_err_handling_mode_t mode;

static void rank(const char *self, const char *other, bool leads) {
    start(0);
    peer *partner = pair_up(self, other, mode);
    for (char goes_on = 1; goes_on;) {
        step(PATIENCE_S, "exchanging large messages");
        exchange(partner, 4 * MIB);
        goes_on = !posted("enough");
        must(finish(leads ? start_send(partner, 77, &goes_on, 1) : start_receive(77, &goes_on, 1)), "agreeing");
    }
    EXPECT(partner->errors == 0, "the endpoint failed");
}

static void left(void) { rank("left", "right", true); }
static void right(void) { rank("right", "left", false); }

static void await_traffic(const char *interface, long bytes, const char *when) {
    long goal = traffic(interface) + bytes;
    for (double end = now() + PATIENCE_S; traffic(interface) < goal; spin())
        EXPECT(now() < end, "%s carried too little %s", interface, when);
}

static void play(const char *fault, const char *repair) {
    SPAWN("a", left);
    SPAWN("b", right);
    await_traffic("a-eth1", 3 * MIB, "at first");
    shell("%s", fault);
    await_traffic("a-eth0", 24 * MIB, "after the fault");
    shell("%s", repair);
    await_traffic("a-eth1", 3 * MIB, "after the repair");
    announce("enough");
    clear_stage();
}

void scenario(void) {
    shell("two_hosts; plug a eth1 10.0.1.1/24 spare; plug b eth1 10.0.1.2/24 spare\n"
          "for host in a b; do throttle $host eth0 400mbit; throttle $host eth1 400mbit; done");
    mode = UCP_ERR_HANDLING_MODE_NONE;
    play("ip link set dev a-eth1 nomaster", "ip link set dev a-eth1 master spare");
    mode = UCP_ERR_HANDLING_MODE_PEER;
    play("for host in a b; do firewall $host 'iifname eth1 ip protocol tcp reject with tcp reset'; done",
         "for host in a b; do on $host nft flush ruleset; done");
}
