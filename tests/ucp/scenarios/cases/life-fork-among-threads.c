// Threads keep making and destroying contexts, workers, endpoints and regions, while the main thread forks, as under Python's
// multiprocessing. Some forks meet a process in which all that has long been running, and others the library's very first call.
// Right: every child can make a context of its own and use it, whatever the other threads were doing at the fork.
#include "kit.h"
#include <pthread.h>
#include <sched.h>
#include <sys/wait.h>

enum { THREADS = 4, CHILDREN = 300, FRESH_PROCESSES = 40, CHILDREN_OF_FRESH = 5, CHILD_S = 30 };

static _Atomic bool over;

static ucs_status_t complete(ucp_worker_h workers[2], ucs_status_ptr_t request) {
    if (!UCS_PTR_IS_PTR(request)) return UCS_PTR_STATUS(request);
    ucs_status_t status;
    while ((status = ucp_request_check_status(request)) == UCS_INPROGRESS)
        if (!(ucp_worker_progress(workers[0]) + ucp_worker_progress(workers[1]))) sched_yield();
    ucp_request_free(request);
    return status;
}

// The whole life of a context, with a region and a message between two workers.
static void use_library(void) {
    ucp_context_h own;
    ucp_params_t features = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_TAG | UCP_FEATURE_RMA};
    MUST(ucp_init(&features, NULL, &own));
    ucp_worker_h workers[2];
    for (int i = 0; i < 2; i++) MUST(ucp_worker_create(own, &(ucp_worker_params_t){0}, &workers[i]));
    char out[8] = "1234567", in[8] = "";
    ucp_mem_h region;
    ucp_mem_map_params_t memory = {
        .field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH, .address = in, .length = sizeof in};
    MUST(ucp_mem_map(own, &memory, &region));
    ucp_worker_attr_t name = {.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS};
    MUST(ucp_worker_query(workers[1], &name));
    ucp_ep_h ep;
    ucp_ep_params_t to = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = name.address};
    MUST(ucp_ep_create(workers[0], &to, &ep));
    ucp_worker_release_address(workers[1], name.address);

    ucs_status_ptr_t receive = ucp_tag_recv_nbx(workers[1], in, sizeof in, 1, -1, &plain);
    must(complete(workers, ucp_tag_send_nbx(ep, out, sizeof out, 1, &plain)), "a send");
    must(complete(workers, receive), "a receive");
    EXPECT(!strcmp(in, out), "the message is damaged");

    must(complete(workers, ucp_ep_close_nbx(ep, &plain)), "a close");
    MUST(ucp_mem_unmap(own, region));
    for (int i = 0; i < 2; i++) ucp_worker_destroy(workers[i]);
    ucp_cleanup(own);
}

static void *keep_using(void *unused) {
    while (!over) use_library();
    return NULL;
}

// Each query has the library ask the dynamic loader for a GPU's driver.
static void *keep_asking(void *unused) {
    while (!over) {
        ucp_context_h own;
        MUST(ucp_init(&(ucp_params_t){.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_TAG}, NULL, &own));
        for (int i = 0; i < 1000; i++) MUST(ucp_context_query(own, &(ucp_context_attr_t){.field_mask = UCP_ATTR_FIELD_MEMORY_TYPES}));
        ucp_cleanup(own);
    }
    return NULL;
}

static void fork_among_threads(int children) {
    pthread_t threads[THREADS];
    for (int i = 0; i < THREADS; i++) EXPECT(!pthread_create(&threads[i], NULL, i ? keep_using : keep_asking, NULL), "set-up: a thread");
    // In batches, so that forks come close together.
    for (int done = 0; done < children; done += CHILDREN_OF_FRESH) {
        step(2 * CHILD_S, "forking child %d", done);
        for (int i = 0; i < CHILDREN_OF_FRESH; i++) {
            pid_t child = fork();
            SYSTEM(child);
            if (!child) alarm(CHILD_S), use_library(), _exit(0);
        }
        for (int i = 0, status; i < CHILDREN_OF_FRESH; i++) {
            SYSTEM(wait(&status));
            EXPECT(!WIFSIGNALED(status) || WTERMSIG(status) != SIGALRM, "one of the first %d children hangs", done + CHILDREN_OF_FRESH);
            EXPECT(status == 0, "a child ended with status %#x", status);
        }
    }
    step(PATIENCE_S, "ending the threads");
    over = true;
    for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
}

static void busy_process(void) { fork_among_threads(CHILDREN); }
static void fresh_process(void) { fork_among_threads(CHILDREN_OF_FRESH); }

void scenario(void) {
    for (int logs = 0; logs < 2; logs++) {
        if (logs) setenv("UCX_LOG_LEVEL", "debug", 1), setenv("UCX_LOG_FILE", "stderr", 1);
        SPAWN(HERE, busy_process), clear_stage();
        for (int i = 0; i < FRESH_PROCESSES / 2; i++) SPAWN(HERE, fresh_process), clear_stage();
    }
}
