// What the programs here share, apart from the duel. Each is written against ucp.h.
#pragma once
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <dirent.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>
#include <ucp/api/ucp.h>
#include <unistd.h>

#define REQUIRE(condition) \
    do { if (!(condition)) { printf("failed: %s\n", #condition); fflush(stdout); _exit(1); } } while (0)
#define ALL (~(ucp_tag_t)0)

static const ucp_request_param_t PLAIN;
typedef struct { _Atomic bool ready; char bytes[2048]; } address;

static inline double now(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec + t.tv_nsec * 1e-9;
}

// Zeroed memory that children see too.
static inline void *shared(size_t length) {
    return mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
}

static inline pid_t fork_tied(void) {
    pid_t child = fork();
    if (!child) prctl(PR_SET_PDEATHSIG, SIGKILL);
    return child;
}

// Ends without a teardown, which is not what is measured.
static inline _Noreturn void leave(void) { _exit(fflush(stdout)); }

static inline void pin(int rank) {
    cpu_set_t allowed, mine = {0};
    sched_getaffinity(0, sizeof allowed, &allowed);
    for (int cpu = 0, seen = 0; cpu < CPU_SETSIZE; cpu++)
        if (CPU_ISSET(cpu, &allowed) && seen++ == rank) CPU_SET(cpu, &mine);
    REQUIRE(!sched_setaffinity(0, sizeof mine, &mine));
}

static inline ucp_context_h open_context(const char *transports) {
    ucp_config_t *config;
    ucp_context_h context;
    REQUIRE(ucp_config_read(NULL, NULL, &config) == UCS_OK);
    if (transports) REQUIRE(ucp_config_modify(config, "TLS", transports) == UCS_OK);
    ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_TAG | UCP_FEATURE_STREAM | UCP_FEATURE_AM | UCP_FEATURE_RMA};
    REQUIRE(ucp_init(&params, config, &context) == UCS_OK);
    ucp_config_release(config);
    return context;
}

// Makes a worker, and publishes its address if there is a place for it.
static inline ucp_worker_h open_worker(ucp_context_h context, ucs_thread_mode_t mode, address *place) {
    ucp_worker_h worker;
    ucp_worker_params_t params = {.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE, .thread_mode = mode};
    REQUIRE(ucp_worker_create(context, &params, &worker) == UCS_OK);
    if (place) {
        ucp_address_t *own;
        size_t length;
        REQUIRE(ucp_worker_get_address(worker, &own, &length) == UCS_OK && length <= sizeof place->bytes);
        memcpy(place->bytes, own, length);
        place->ready = true;
        ucp_worker_release_address(worker, own);
    }
    return worker;
}

static inline ucp_ep_h connect_to(ucp_worker_h worker, address *peer) {
    while (!peer->ready) sched_yield();
    ucp_ep_h ep;
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = (void *)peer->bytes};
    REQUIRE(ucp_ep_create(worker, &params, &ep) == UCS_OK);
    return ep;
}

static inline bool pending(ucs_status_ptr_t request) {
    return UCS_PTR_IS_PTR(request) && ucp_request_check_status(request) == UCS_INPROGRESS;
}

static inline ucs_status_t outcome(ucp_worker_h worker, ucs_status_ptr_t request) {
    if (!UCS_PTR_IS_PTR(request)) return UCS_PTR_STATUS(request);
    while (pending(request)) ucp_worker_progress(worker);
    ucs_status_t status = ucp_request_check_status(request);
    ucp_request_free(request);
    return status;
}

static inline void finish(ucp_worker_h worker, ucs_status_ptr_t request) { REQUIRE(outcome(worker, request) == UCS_OK); }

static inline int ascending(const void *a, const void *b) {
    return (*(double *)a > *(double *)b) - (*(double *)a < *(double *)b);
}

static inline double median(double *values, int count) {
    qsort(values, count, sizeof *values, ascending);
    return values[count / 2];
}

// A figure in KiB from a file such as /proc/meminfo.
static inline long kibibytes(const char *path, const char *field) {
    char line[256];
    long value = -1;
    FILE *file = fopen(path, "r");
    while (fgets(line, sizeof line, file))
        if (!strncmp(line, field, strlen(field))) value = atol(line + strlen(field));
    fclose(file);
    return value;
}
