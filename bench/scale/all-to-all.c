// all-to-all COUNT: the shared memory that each of that many workers needs, when all have sent to all.
#include "../kit.h"

enum { EACH = 8 }; // workers in a process
static const size_t SIZES[] = {8, 1000, 8000, 64 << 10};

static ucp_worker_h workers[EACH];

static void turn(void) {
    unsigned moved = 0;
    for (int w = 0; w < EACH; w++) moved |= ucp_worker_progress(workers[w]);
    if (!moved) usleep(1000);
}

int main(int argc, char **argv) {
    REQUIRE(argc == 2);
    int count = atoi(argv[1]), first = 0;
    address *addresses = shared(count * sizeof *addresses);
    _Atomic int *finished = shared(sizeof *finished);
    long before = kibibytes("/proc/meminfo", "Shmem:"), most = 0;
    double start = now();
    while (first < count && fork_tied()) first += EACH;
    if (first >= count) {
        while (*finished < count) {
            usleep(20000);
            long used = kibibytes("/proc/meminfo", "Shmem:") - before;
            if (used > most) most = used;
            REQUIRE(waitpid(-1, NULL, WNOHANG) == 0);
        }
        printf("%.2f MiB a worker at most, %.1f s in all\n", most / 1024.0 / count, now() - start);
        leave();
    }

    static char out[64 << 10], in[64 << 10];
    ucp_context_h context = open_context("sm,self");
    ucp_ep_h *eps = calloc(EACH * count, sizeof *eps);
    ucs_status_ptr_t *requests = calloc(2 * EACH * count, sizeof *requests);
    for (int w = 0; w < EACH; w++) workers[w] = open_worker(context, UCS_THREAD_MODE_SINGLE, &addresses[first + w]);
    for (int i = 0; i < EACH * count; i++) {
        eps[i] = connect_to(workers[i % EACH], &addresses[(first + i / EACH) % count]);
        if (i % 64 == 0) turn();
    }
    for (size_t s = 0; s < sizeof SIZES / sizeof *SIZES; s++) {
        for (int i = 0; i < EACH * count; i++) {
            requests[2 * i] = ucp_tag_recv_nbx(workers[i % EACH], in, SIZES[s], s, ALL, &PLAIN);
            requests[2 * i + 1] = ucp_tag_send_nbx(eps[i], out, SIZES[s], s, &PLAIN);
        }
        for (int i = 0; i < 2 * EACH * count; i++) {
            while (pending(requests[i])) turn();
            finish(NULL, requests[i]);
        }
    }
    for (*finished += EACH;;) turn();
}
