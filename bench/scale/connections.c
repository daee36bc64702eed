// connections COUNT address|listener: how many a second are made and carry a message, a hundred at a time.
#include "listener.h"

enum { BATCH = 100 };

static void idle(ucp_worker_h worker) {
    if (!ucp_worker_progress(worker)) sched_yield();
}

int main(int argc, char **argv) {
    REQUIRE(argc == 3);
    int count = atoi(argv[1]);
    bool by_listener = !strcmp(argv[2], "listener");
    address *server = shared(sizeof *server);
    _Atomic double *start = shared(sizeof *start);
    _Atomic bool *listening = shared(1);
    peer *peers = calloc(count, sizeof *peers);
    int is_client = !fork_tied();
    ucp_worker_h worker = open_worker(open_context(NULL), UCS_THREAD_MODE_SINGLE, is_client ? NULL : server);
    if (!is_client) listen_on(worker), *listening = true;
    while (!*listening) sched_yield();
    if (is_client) *start = now();
    for (int done = 0; done < count; done += BATCH) {
        ucs_status_ptr_t requests[BATCH];
        for (int i = 0; i < BATCH; i++) {
            peer *other = &peers[done + i];
            while (by_listener && !is_client && accepted == arrived) idle(worker);
            if (by_listener) meet(worker, other, !is_client);
            else if (is_client) other->ep = connect_to(worker, server);
            requests[i] = is_client ? ucp_tag_send_sync_nbx(other->ep, NULL, 0, 1, &PLAIN) : ucp_tag_recv_nbx(worker, NULL, 0, 1, ALL, &PLAIN);
        }
        for (int i = 0; i < BATCH; i++) {
            while (pending(requests[i])) idle(worker);
            finish(worker, requests[i]);
        }
    }
    while (is_client) idle(worker);
    printf("%.0f a second\n", count / (now() - *start));
    leave();
}
