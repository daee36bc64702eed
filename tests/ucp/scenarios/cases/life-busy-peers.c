// Two hosts fill each other's buffers, and then compute for several times the peer time-out. One is even stopped.
// Right: neither counts as dead, and everything arrives.
#include "kit.h"

enum { COUNT = 200, LENGTH = 100 * KIB, TAG = 1, BUSY_S = 8 };
static _Atomic int *busy;

static void talk(const char *self, const char *other, bool stops) {
    setenv("RUCX_PEER_TIMEOUT", "2s", 1);
    start(0);
    peer *far = pair_up(self, other, UCP_ERR_HANDLING_MODE_PEER);
    exchange(far, 8 * MIB);
    for (++*busy; *busy < 2;) usleep(1000);
    void *out = pattern(LENGTH, 1), *in = malloc(LENGTH);
    ucs_status_ptr_t sends[COUNT];
    for (int i = 0; i < COUNT; i++) sends[i] = start_send(far, TAG, out, LENGTH);
    pid_t me = getpid();
    if (stops && !fork()) sleep(1), kill(me, SIGSTOP), sleep(BUSY_S - 2), _exit(kill(me, SIGCONT));
    sleep(BUSY_S);
    for (int i = 0; i < COUNT; i++) {
        must(finish(start_receive(TAG, in, LENGTH)), "a receive");
        EXPECT(has_pattern(in, LENGTH, 1), "it is damaged");
    }
    for (int i = 0; i < COUNT; i++) must(finish(sends[i]), "a send");
    must(far->error, "the error handler");
}

static void first(void) { talk("first", "second", false); }
static void second(void) { talk("second", "first", true); }

void scenario(void) {
    busy = shared(sizeof *busy);
    shell("two_hosts; for host in a b; do on $host sh -c 'for way in r w; do echo 4096 16384 65536 >/proc/sys/net/ipv4/tcp_${way}mem; done'; done");
    SPAWN("a", first);
    SPAWN("b", second);
}
