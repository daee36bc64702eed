// Messages are matched in random order by receives with 40 different masks, first waiting for them and then finding them waiting.
// One thread drives it, and its own processor time is what counts.
// Right: eight times the work takes less than 24 times the time (linear is 8, quadratic 64), or under 0.3 s.
#include "kit.h"
#include <time.h>

enum { MASKS = 40, FEW = 5000 };

static double spent(void) {
    struct timespec time;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

static double match(peer *myself, long count, bool receives_wait) {
    long *order = calloc(count, sizeof *order);
    ucs_status_ptr_t *receives = calloc(count, sizeof *receives);
    for (long i = 0; i < count; i++) {
        long j = rand() % (i + 1);
        order[i] = order[j], order[j] = i;
    }
    double began = spent();
    for (int turn = 0; turn < 2; turn++) {
        for (long i = 0; i < count && turn == receives_wait; i++) must(finish(start_send(myself, i << MASKS, "", 0)), "a send");
        for (long i = 0; i < count && turn != receives_wait; i++)
            receives[i] = ucp_tag_recv_nbx(worker, NULL, 0, order[i] << MASKS, ~(1ul << i % MASKS), &plain);
        while (ucp_worker_progress(worker)) {}
    }
    for (long i = 0; i < count; i++) must(finish(receives[i]), "a receive");
    return spent() - began;
}

static void program(void) {
    start(0);
    peer *myself = pair_up("program", "program", UCP_ERR_HANDLING_MODE_NONE);
    for (int receives_wait = 0; receives_wait < 2; receives_wait++) {
        step(3 * PATIENCE_S, "matching");
        double few = match(myself, FEW, receives_wait), many = match(myself, 8 * FEW, receives_wait);
        figure("%.3f s, then %.3f s", few, many);
        EXPECT(many < 24 * few || many < 0.3, "it grows faster than linearly");
    }
}

void scenario(void) { SPAWN(HERE, program); }
