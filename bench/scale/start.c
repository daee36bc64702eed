// start: the time from two new processes' first call until a message has passed between them.
#include "../kit.h"

enum { ROUNDS = 21 };

int main(void) {
    double *seconds = shared(ROUNDS * sizeof *seconds);
    for (int round = 0; round < ROUNDS; round++) {
        address *addresses = shared(2 * sizeof *addresses);
        for (int rank = 0; rank < 2; rank++) {
            if (fork_tied()) continue;
            double start = now();
            ucp_worker_h worker = open_worker(open_context(NULL), UCS_THREAD_MODE_SINGLE, &addresses[rank]);
            ucp_ep_h ep = connect_to(worker, &addresses[!rank]);
            ucs_status_ptr_t request = rank ? ucp_tag_recv_nbx(worker, NULL, 0, 1, ALL, &PLAIN) : ucp_tag_send_nbx(ep, NULL, 0, 1, &PLAIN);
            while (pending(request))
                if (!ucp_worker_progress(worker)) sched_yield();
            finish(worker, request);
            if (rank) seconds[round] = now() - start;
            while (!seconds[round]) ucp_worker_progress(worker), sched_yield();
            leave();
        }
        while (wait(NULL) > 0) {}
    }
    printf("%.2f ms\n", median(seconds, ROUNDS) * 1e3);
}
