// A client finds a server by its address on the management network. A routed fabric ten times as fast joins them too.
// Right: even small messages take the fabric. Where that is cut off, they still arrive.
#include "kit.h"
#include "slow_switch.h"

static void server(void) {
    start(0);
    listen_on(PORT);
    peer *other = accept_peer();
    for (int i = 0; i < 200; i++) exchange(other, 4 * KIB);
}

static void client(void) {
    start(0);
    await("listening");
    long slow = traffic("mgmt0"), fast = traffic("data0");
    peer *other = dial("192.168.0.2", PORT);
    step(PATIENCE_S, "exchanging small messages");
    for (int i = 0; i < 200; i++) exchange(other, 4 * KIB);
    post("bytes", (long[]){traffic("mgmt0") - slow, traffic("data0") - fast}, 2 * sizeof(long));
}

void scenario(void) {
    add_slow_and_fast_network();
    SPAWN("a", client), SPAWN("b", server);
    const long *bytes = await("bytes");
    EXPECT(bytes[1] > 20 * bytes[0], "%ld bytes took the slow network, and %ld the fast", bytes[0], bytes[1]);
    clear_stage();
    shell("on spine sh -c 'echo 0 >/proc/sys/net/ipv4/ip_forward'");
    SPAWN("a", client), SPAWN("b", server);
}
