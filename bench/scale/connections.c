// connections COUNT address|workers|listener: how many a second are made and carry a message, a hundred at a time.
// All lead to one worker, by its address or through its listener, or else each leads to a worker of its own.
#include "listener.h"

enum { BATCH = 100 };

static void idle(ucp_worker_h worker) {
    if (!ucp_worker_progress(worker)) sched_yield();
}

int main(int argc, char **argv) {
    REQUIRE(argc == 3);
    int count = atoi(argv[1]);
    bool by_listener = !strcmp(argv[2], "listener");
    int servers = strcmp(argv[2], "workers") ? 1 : count;
    address *addresses = shared(servers * sizeof *addresses);
    ucp_worker_h *workers = calloc(servers, sizeof *workers);
    _Atomic double *start = shared(sizeof *start);
    _Atomic bool *listening = shared(1);
    peer *peers = calloc(count, sizeof *peers);
    int is_client = !fork_tied();
    ucp_context_h context = open_context(NULL);
    int owned = is_client ? 1 : servers;
    for (int i = 0; i < owned; i++) workers[i] = open_worker(context, UCS_THREAD_MODE_SINGLE, is_client ? NULL : &addresses[i]);
    if (!is_client) listen_on(workers[0]), *listening = true;
    while (!*listening) sched_yield();
    if (is_client) *start = now();
    for (int done = 0; done < count; done += BATCH) {
        ucs_status_ptr_t requests[BATCH];
        for (int i = 0; i < BATCH; i++) {
            peer *other = &peers[done + i];
            ucp_worker_h worker = workers[(done + i) % owned];
            while (by_listener && !is_client && accepted == arrived) idle(worker);
            if (by_listener) meet(worker, other, !is_client);
            else if (is_client) other->ep = connect_to(worker, &addresses[(done + i) % servers]);
            requests[i] = is_client ? ucp_tag_send_sync_nbx(other->ep, NULL, 0, 1, &PLAIN) : ucp_tag_recv_nbx(worker, NULL, 0, 1, ALL, &PLAIN);
        }
        for (int i = 0; i < BATCH; i++) {
            ucp_worker_h worker = workers[(done + i) % owned];
            while (pending(requests[i])) idle(worker);
            finish(worker, requests[i]);
        }
    }
    while (is_client) idle(workers[0]);
    printf("%.0f a second\n", count / (now() - *start));
    leave();
}
