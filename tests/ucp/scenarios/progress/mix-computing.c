// Ranks run the randomized workload of mix.h, and keep leaving the library for up to a few milliseconds, so that the
// progress thread takes over in every state and hands back.
// Right: every byte arrives once and in order, no sleeper misses its wake-up, and the program's callbacks and its
// pack and unpack functions run on its own threads alone.
#include "mix.h"

void scenario(void) {
    mix.computes = 1;
    mix.ranks = 2, play_mix("2 ranks", NULL, 6, NULL);
    mix.edge = 1, play_mix("edge-triggered", NULL, 4, NULL);
    mix.edge = 0, mix.threads = 2, play_mix("2 threads", NULL, 4, NULL);
    mix.threads = 1, mix.ranks = 3, setenv("RUCX_MAX_UNEXPECTED", "64k", 1), play_mix("little room, stops", NULL, 6, stop_somebody);
    unsetenv("RUCX_MAX_UNEXPECTED"), setenv("UCX_TLS", "^cma", 1), play_mix("no cma", NULL, 4, NULL);
    setenv("UCX_TLS", "tcp", 1), play_mix("tcp", NULL, 6, NULL);
    mix.ranks = 2, mix.failover = 1, play_mix("tcp, failover", NULL, 4, NULL);
}
