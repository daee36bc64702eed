// Two equally throttled networks join two hosts, and a third leads nowhere.
// Right: large messages use both about equally, whichever side sends. The rate over that of one network is reported.
#include "kit.h"

enum { COUNT = 6, LENGTH = 8 * MIB, TAG = 1 };
static double *seconds;
static int rails;

static void client(void) {
    if (rails == 1) setenv("UCX_MAX_RNDV_RAILS", "1", 1);
    start(0);
    await("listening");
    peer *server = dial("10.0.0.2", PORT);
    void *in = malloc(LENGTH);
    double begin = 0;
    for (int i = 0; i <= COUNT; i++) {
        step(PATIENCE_S, "receiving message %d", i);
        must(finish(start_receive(TAG, in, LENGTH)), "a receive");
        if (i == 0) begin = now();
    }
    seconds[rails] = now() - begin;
    EXPECT(has_pattern(in, LENGTH, 1), "it is damaged");
    exchange(server, KIB);
}

static void server(void) {
    start(0);
    listen_on(PORT);
    peer *other = accept_peer();
    void *out = pattern(LENGTH, 1);
    for (int i = 0; i <= COUNT; i++) must(finish(start_send(other, TAG, out, LENGTH)), "a send");
    exchange(other, KIB);
}

void scenario(void) {
    seconds = shared(3 * sizeof *seconds);
    shell("two_hosts; plug a eth1 10.0.1.1/24; plug b eth1 10.0.1.2/24\n"
          "plug a eth2 10.0.2.1/24 lan2; plug b eth2 10.0.2.2/24 lan2\n"
          "throttle a eth0 200mbit; throttle a eth2 200mbit");
    for (rails = 2; rails > 0; rails--) {
        SPAWN("a", client);
        SPAWN("b", server);
        clear_stage();
        long first = traffic("a-eth0"), second = traffic("a-eth2");
        EXPECT(rails == 1 || (first < 3 * second && second < 3 * first), "the networks carried %ld and %ld bytes", first, second);
    }
    figure("%.2f times the rate of one", seconds[1] / seconds[2]);
}
