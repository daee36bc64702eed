// idle COUNT TRANSPORTS: shared-memory latency beside that many idle, connected endpoints, over that with none.
// Two pairs of workers in the same two processes take turns.
#include "../kit.h"

enum { ROUNDS = 101, TRIPS = 4000, BATCH = 100, PING = 1, HELLO = 2 };

int main(int argc, char **argv) {
    REQUIRE(argc == 3);
    int count = atoi(argv[1]);
    address (*addresses)[2] = shared(4 * sizeof(address));
    int rank = !fork_tied();
    ucp_context_h context = open_context(NULL);
    ucp_worker_h workers[2];
    ucp_ep_h eps[2];
    for (int i = 0; i < 2; i++) workers[i] = open_worker(context, UCS_THREAD_MODE_SINGLE, &addresses[rank][i]);
    for (int i = 0; i < 2; i++) eps[i] = connect_to(workers[i], &addresses[!rank][i]);

    long word = 0, before = kibibytes("/proc/self/status", "VmRSS:");
    ucp_worker_h idler = rank ? open_worker(open_context(argv[2]), UCS_THREAD_MODE_SINGLE, NULL) : NULL;
    for (int done = 0; done < count; done += BATCH) {
        ucs_status_ptr_t requests[BATCH];
        for (int i = 0; i < BATCH; i++)
            requests[i] = rank ? ucp_tag_send_nbx(connect_to(idler, &addresses[0][1]), &word, 8, HELLO, &PLAIN)
                               : ucp_tag_recv_nbx(workers[1], &word, 8, HELLO, ALL, &PLAIN);
        for (int i = 0; i < BATCH; i++) finish(rank ? idler : workers[1], requests[i]);
    }
    pin(rank);
    double seconds[2][ROUNDS], ratios[ROUNDS];
    for (int round = 0; round < ROUNDS; round++) {
        for (int i = 0; i < 2; i++) {
            double start = now();
            for (int hop = 0; hop < 2 * TRIPS; hop++)
                finish(workers[i], hop % 2 == rank ? ucp_tag_send_nbx(eps[i], &word, 8, PING, &PLAIN)
                                                   : ucp_tag_recv_nbx(workers[i], &word, 8, PING, ALL, &PLAIN));
            seconds[i][round] = (now() - start) / (2 * TRIPS);
        }
        ratios[round] = seconds[1][round] / seconds[0][round];
    }
    if (!rank)
        printf("%.2f times the latency (%.3f us), %.1f KiB an endpoint\n", median(ratios, ROUNDS),
               median(seconds[1], ROUNDS) * 1e6, (double)(kibibytes("/proc/self/status", "VmRSS:") - before) / count);
    leave();
}
