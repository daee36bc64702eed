// counts TRANSPORTS WORKLOAD MESSAGES: passes 8-byte messages between two workers of one thread, so that the work
// for each does not depend on timing.
#include "kit.h"

enum { WINDOW = 64, WARM = 1024 };

static ucp_worker_h workers[2];
static ucp_ep_h eps[2];
static long out, in, handled;
static ucp_rkey_h key;
static uint64_t remote;
static bool warm;

static void await(int side, ucs_status_ptr_t request) {
    while (pending(request))
        if (!ucp_worker_progress(workers[side]) && !warm) ucp_worker_progress(workers[!side]), sched_yield();
    finish(workers[side], request);
}

static ucs_status_t handle(void *argument, const void *header, size_t header_length, void *data, size_t length,
                           const ucp_am_recv_param_t *param) {
    handled++;
    return UCS_OK;
}

static void ping_pong(void) {
    for (int hop = 0; hop < WINDOW; hop++) {
        int from = hop % 2;
        ucs_status_ptr_t receive = ucp_tag_recv_nbx(workers[!from], &in, 8, 1, ALL, &PLAIN);
        await(from, ucp_tag_send_nbx(eps[from], &out, 8, 1, &PLAIN));
        await(!from, receive);
    }
}

static void count_receive(void *request, ucs_status_t status, const ucp_tag_recv_info_t *info, void *argument) { handled++; }

// A ping-pong with the options of MPI's non-blocking calls.
static void as_mpi(void) {
    ucp_request_param_t send = {.op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE, .datatype = ucp_dt_make_contig(1)}, receive = send;
    receive.op_attr_mask |= UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FLAG_NO_IMM_CMPL, receive.cb.recv = count_receive;
    for (int hop = 0; hop < WINDOW; hop++) {
        long from = hop % 2, goal = handled + 1;
        ucs_status_ptr_t request = ucp_tag_recv_nbx(workers[!from], &in, 8, 1, ALL, &receive);
        await(from, ucp_tag_send_nbx(eps[from], &out, 8, 1, &send));
        while (handled < goal) ucp_worker_progress(workers[!from]);
        ucp_request_free(request);
    }
}

static void call_and_answer(void) {
    for (int hop = 0; hop < WINDOW; hop++) {
        long goal = handled + 1;
        await(hop % 2, ucp_am_send_nbx(eps[hop % 2], 0, NULL, 0, &out, 8, &PLAIN));
        while (handled < goal) ucp_worker_progress(workers[!(hop % 2)]);
    }
}

// A window of tagged or of active messages, and an answer.
static void flood(bool active) {
    ucs_status_ptr_t sends[WINDOW], receives[WINDOW] = {0};
    long goal = handled + active * WINDOW;
    for (int w = 0; w < WINDOW && !active; w++) receives[w] = ucp_tag_recv_nbx(workers[1], &in, 8, 1, ALL, &PLAIN);
    for (int w = 0; w < WINDOW; w++)
        sends[w] = active ? ucp_am_send_nbx(eps[0], 0, NULL, 0, &out, 8, &PLAIN) : ucp_tag_send_nbx(eps[0], &out, 8, 1, &PLAIN);
    for (int w = 0; w < WINDOW; w++) await(0, sends[w]);
    for (int w = 0; w < WINDOW; w++) await(1, receives[w]);
    while (handled < goal) ucp_worker_progress(workers[1]);
    ucs_status_ptr_t answer = ucp_tag_recv_nbx(workers[0], NULL, 0, 2, ALL, &PLAIN);
    await(1, ucp_tag_send_nbx(eps[1], NULL, 0, 2, &PLAIN));
    await(0, answer);
}

// A window of messages that have all arrived before the first receive.
static void receive_late(void) {
    for (int w = 0; w < WINDOW; w++) await(0, ucp_tag_send_nbx(eps[0], &out, 8, 1, &PLAIN));
    while (ucp_worker_progress(workers[1])) {}
    for (int w = 0; w < WINDOW; w++) await(1, ucp_tag_recv_nbx(workers[1], &in, 8, 1, ALL, &PLAIN));
    ucp_worker_progress(workers[0]);
}

// Puts or fetching atomics into memory that the other side's library allocated.
static void access_memory(bool atomic) {
    ucp_request_param_t fetch = {.op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_REPLY_BUFFER,
                                 .datatype = ucp_dt_make_contig(8), .reply_buffer = &in};
    for (int w = 0; w < WINDOW; w++)
        REQUIRE(!(atomic ? ucp_atomic_op_nbx(eps[0], UCP_ATOMIC_OP_ADD, &out, 1, remote, key, &fetch)
                         : ucp_put_nbx(eps[0], &out, 8, remote, key, &PLAIN)));
    await(0, ucp_ep_flush_nbx(eps[0], &PLAIN));
}

static void share_memory(ucp_context_h owner) {
    ucp_mem_map_params_t map = {.field_mask = UCP_MEM_MAP_PARAM_FIELD_LENGTH | UCP_MEM_MAP_PARAM_FIELD_FLAGS,
                                .length = 8, .flags = UCP_MEM_MAP_ALLOCATE};
    ucp_mem_attr_t region = {.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS};
    ucp_mem_h memory;
    void *packed;
    REQUIRE(ucp_mem_map(owner, &map, &memory) == UCS_OK && ucp_mem_query(memory, &region) == UCS_OK);
    REQUIRE(ucp_rkey_pack(owner, memory, &packed, &(size_t){0}) == UCS_OK && ucp_ep_rkey_unpack(eps[0], packed, &key) == UCS_OK);
    remote = (uintptr_t)region.address;
    // Waits until the region is mapped, where it can be.
    ucp_rkey_ptr(key, remote, &(void *){0});
}

static void idle(void) {
    for (int turn = 0; turn < WINDOW; turn++) ucp_worker_progress(workers[0]);
}

// Only this is counted.
__attribute__((noipa)) void measured(const char *workload, long messages) {
    for (long done = 0; done < messages; done += WINDOW) {
        if (!strcmp(workload, "ping-pong")) ping_pong();
        else if (!strcmp(workload, "mpi")) as_mpi();
        else if (!strcmp(workload, "call")) call_and_answer();
        else if (!strcmp(workload, "unexpected")) receive_late();
        else if (!strcmp(workload, "idle")) idle();
        else if (!strcmp(workload, "put") || !strcmp(workload, "atomic")) access_memory(!strcmp(workload, "atomic"));
        else flood(!strcmp(workload, "active"));
    }
}

int main(int argc, char **argv) {
    REQUIRE(argc == 4);
    static address addresses[2];
    ucp_am_handler_param_t handler = {.field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB, .cb = handle};
    ucp_context_h contexts[] = {open_context(argv[1]), open_context(argv[1])};
    for (int side = 0; side < 2; side++) workers[side] = open_worker(contexts[side], UCS_THREAD_MODE_SINGLE, &addresses[side]);
    for (int side = 0; side < 2; side++) eps[side] = connect_to(workers[side], &addresses[!side]);
    for (int side = 0; side < 2; side++) REQUIRE(ucp_worker_set_am_recv_handler(workers[side], &handler) == UCS_OK);
    for (int done = 0; done < WARM; done += WINDOW) ping_pong();
    share_memory(contexts[1]);
    warm = true;
    // These two calls mark the same span for strace.
    getppid();
    measured(argv[2], atol(argv[3]));
    getppid();
    leave();
}
