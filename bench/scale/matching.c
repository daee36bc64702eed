// matching COUNT posted|unexpected exact|masked: the time a message, when that many are matched last to first.
#include "../kit.h"

enum { ROUNDS = 3 };

int main(int argc, char **argv) {
    REQUIRE(argc == 4);
    long count = atol(argv[1]), *values = calloc(count, 8);
    bool posted = !strcmp(argv[2], "posted");
    ucp_tag_t mask = strcmp(argv[3], "masked") ? ALL : ~0xffffull;
    ucs_status_ptr_t *receives = calloc(count, sizeof *receives);
    static address own;
    // Nothing may hold the sender back, since it is also the receiver.
    setenv("RUCX_MAX_UNEXPECTED", "inf", 1);
    ucp_worker_h worker = open_worker(open_context("self"), UCS_THREAD_MODE_SINGLE, &own);
    ucp_ep_h ep = connect_to(worker, &own);
    double seconds[ROUNDS];
    for (int round = 0; round < ROUNDS; round++) {
        double start = now();
        for (int phase = 0; phase < 2; phase++) {
            for (long step = 0; step < count; step++) {
                long i = phase ? count - 1 - step : step;
                if (phase == posted) finish(worker, ucp_tag_send_nbx(ep, &i, 8, i << 16, &PLAIN));
                else receives[i] = ucp_tag_recv_nbx(worker, &values[i], 8, i << 16, mask, &PLAIN);
            }
            while (ucp_worker_progress(worker)) {}
        }
        for (long i = 0; i < count; i++) {
            finish(worker, receives[i]);
            REQUIRE(values[i] == i);
            values[i] = -1;
        }
        seconds[round] = (now() - start) / count;
    }
    printf("%.0f ns a message\n", median(seconds, ROUNDS) * 1e9);
    leave();
}
