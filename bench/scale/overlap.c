// overlap TRANSPORTS: a step that sends 64 MiB and computes, over the longer of the two jobs alone. The sender computes
// by sleeping, which leaves the copy a core even on a machine with two.
#include "../kit.h"

enum { SIZE = 64 << 20, ROUNDS = 15, DATA = 1, DONE = 2 };

int main(int argc, char **argv) {
    REQUIRE(argc == 2);
    address *addresses = shared(2 * sizeof(address));
    int rank = !fork_tied();
    ucp_worker_h worker = open_worker(open_context(argv[1]), UCS_THREAD_MODE_SINGLE, &addresses[rank]);
    ucp_ep_h ep = connect_to(worker, &addresses[!rank]);
    char *data = memset(malloc(SIZE), 1, SIZE);

    double transfer[ROUNDS], compute[ROUNDS], both[ROUNDS], ratios[ROUNDS];
    for (int round = 0; round < ROUNDS; round++) {
        for (int computing = 0; computing < 2; computing++) {
            if (rank) {
                finish(worker, ucp_tag_recv_nbx(worker, data, SIZE, DATA, ALL, &PLAIN));
                finish(worker, ucp_tag_send_nbx(ep, NULL, 0, DONE, &PLAIN));
                continue;
            }
            double start = now();
            ucs_status_ptr_t send = ucp_tag_send_nbx(ep, data, SIZE, DATA, &PLAIN);
            if (computing) usleep(transfer[round] * 1e6), compute[round] = now() - start;
            finish(worker, send), finish(worker, ucp_tag_recv_nbx(worker, NULL, 0, DONE, ALL, &PLAIN));
            (computing ? both : transfer)[round] = now() - start;
        }
        if (!rank) ratios[round] = both[round] / (transfer[round] > compute[round] ? transfer[round] : compute[round]);
    }
    if (!rank) printf("%.2f times the longer job (%.1f ms alone)\n", median(ratios, ROUNDS), median(transfer, ROUNDS) * 1e3);
    else sleep(1);
    leave();
}
