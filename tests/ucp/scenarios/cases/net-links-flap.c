// In failover mode, two networks take turns to lose a cable while messages go both ways.
// Then both are cut.
// Right: nothing is lost, repeated or reordered while one works, and each side gets one error at the end.
#include "kit.h"

enum { TAG = 1, CUTS = 3 };
static _Atomic long *rounds;

static void talk(const char *self, const char *other) {
    setenv("RUCX_PEER_TIMEOUT", "8s", 1);
    start(0);
    peer *far = pair_up(self, other, UCP_ERR_HANDLING_MODE_FAILOVER);
    void *in = malloc(MIB);
    for (long round = 0; !far->errors; round++) {
        step(30, "round %ld", round);
        size_t length = round % 4 ? 100 : MIB;
        void *out = pattern(length, round);
        ucs_status_ptr_t send = start_send(far, TAG, out, length), receive = start_receive(TAG, in, length);
        while (pending(receive) && !far->errors) spin();
        if (pending(receive) || finish(receive) != UCS_OK || finish(send) != UCS_OK) break;
        EXPECT(has_pattern(in, length, round), "it is damaged or out of order");
        free(out);
        ++*rounds;
    }
    EXPECT(posted("all cut"), "it failed while a network worked: %s", status_text(far->error));
    linger(0.5);
    EXPECT(far->errors == 1, "%d errors were reported", far->errors);
}

static void first(void) { talk("first", "second"); }
static void second(void) { talk("second", "first"); }

static void await_rounds(void) {
    for (long goal = *rounds + 40; *rounds < goal;) spin();
}

void scenario(void) {
    rounds = shared(sizeof *rounds);
    shell("two_hosts; plug a eth1 10.0.1.1/24 lan1; plug b eth1 10.0.1.2/24 lan1");
    SPAWN("a", first);
    SPAWN("b", second);
    for (int cut = 0; cut < CUTS; cut++) {
        await_rounds();
        shell("ip link set dev a-eth%d up; sleep 1.2; pull a eth%d", (cut + 1) % 2, cut % 2);
    }
    await_rounds();
    announce("all cut");
    shell("pull a eth0; pull a eth1");
}
