// fan-in COUNT: that many senders each keep a window full towards one receiver. How evenly are they served?
#include "../kit.h"

enum { WINDOW = 64, SECONDS = 2, MOST = 1024 };

int main(int argc, char **argv) {
    REQUIRE(argc == 2 && atoi(argv[1]) <= MOST);
    long count = atoi(argv[1]);
    address *receiver = shared(sizeof *receiver);
    _Atomic long *heard = shared(MOST * sizeof *heard);
    int is_sender = !fork_tied();
    ucp_context_h context = open_context("sm,self");
    if (is_sender) {
        static ucp_worker_h workers[MOST];
        static ucp_ep_h eps[MOST];
        static ucs_status_ptr_t sends[MOST];
        static long ids[MOST];
        for (long i = 0; i < count; i++)
            ids[i] = i, eps[i] = connect_to(workers[i] = open_worker(context, UCS_THREAD_MODE_SINGLE, NULL), receiver);
        for (long i = 0;; i = (i + 1) % count) {
            ucp_worker_progress(workers[i]);
            for (int w = 0; w < WINDOW && !pending(sends[i]); w++) {
                finish(NULL, sends[i]);
                sends[i] = ucp_tag_send_nbx(eps[i], &ids[i], 8, 1, &PLAIN);
            }
        }
    }
    ucp_worker_h worker = open_worker(context, UCS_THREAD_MODE_SINGLE, receiver);
    long id, total = 0, least = 1L << 62;
    for (double end = 0; total % 1024 || !end || now() < end; total++) {
        finish(worker, ucp_tag_recv_nbx(worker, &id, 8, 1, ALL, &PLAIN));
        heard[id]++;
        if (!end) end = now() + SECONDS;
    }
    for (long i = 0; i < count; i++) least = heard[i] < least ? heard[i] : least;
    printf("%.1f M messages/s, the least served gets %.0f%% of a fair share\n", total / 1e6 / SECONDS, 100.0 * least * count / total);
    leave();
}
