// threads COUNT: that many threads share a worker, and each sends windows of messages to it.
#include "../kit.h"
#include <pthread.h>

enum { WINDOW = 16, SECONDS = 2, MOST = 64 };

static ucp_worker_h worker;
static ucp_ep_h ep;
static _Atomic bool over;

static void *exchange(void *argument) {
    long tag = (long)argument, count = 0, in[WINDOW];
    for (; !over; count += WINDOW) {
        ucs_status_ptr_t receives[WINDOW];
        for (int w = 0; w < WINDOW; w++) receives[w] = ucp_tag_recv_nbx(worker, &in[w], 8, tag, ALL, &PLAIN);
        for (int w = 0; w < WINDOW; w++) finish(worker, ucp_tag_send_nbx(ep, &tag, 8, tag, &PLAIN));
        for (int w = 0; w < WINDOW; w++) {
            finish(worker, receives[w]);
            REQUIRE(in[w] == tag);
        }
    }
    return (void *)count;
}

int main(int argc, char **argv) {
    REQUIRE(argc == 2 && atoi(argv[1]) <= MOST);
    long count = atoi(argv[1]), total = 0, least = 1L << 62;
    static address own;
    ep = connect_to(worker = open_worker(open_context("sm"), UCS_THREAD_MODE_MULTI, &own), &own);
    pthread_t threads[MOST];
    double start = now();
    for (long i = 0; i < count; i++) pthread_create(&threads[i], NULL, exchange, (void *)i);
    sleep(SECONDS);
    over = true;
    for (long i = 0; i < count; i++) {
        void *done;
        pthread_join(threads[i], &done);
        total += (long)done, least = (long)done < least ? (long)done : least;
    }
    printf("%.2f M messages/s, the least served gets %.0f%% of a fair share\n", total / 1e6 / (now() - start), 100.0 * least * count / total);
    leave();
}
