// counts WAY [DRIVER]: passes 8-byte tagged messages in host memory between two workers of one thread. With a driver,
// the process has loaded CUDA and used a GPU. WAY is how the library learns that the buffers are the host's.
#include "../../bench/kit.h"

#include <dlfcn.h>

enum { WARM = 1024, MESSAGES = 4096 };

static ucp_worker_h workers[2];
static ucp_ep_h eps[2];
static ucp_request_param_t param;
static long *words;

static void await(int side, ucs_status_ptr_t request, bool is_warm) {
    while (pending(request))
        if (!ucp_worker_progress(workers[side]) && !is_warm) ucp_worker_progress(workers[!side]), sched_yield();
    finish(workers[side], request);
}

static void ping_pong(int messages, bool is_warm) {
    for (int hop = 0; hop < messages; hop++) {
        int from = hop % 2;
        ucs_status_ptr_t receive = ucp_tag_recv_nbx(workers[!from], &words[0], 8, 1, ALL, &param);
        await(from, ucp_tag_send_nbx(eps[from], &words[1], 8, 1, &param), is_warm);
        await(!from, receive, is_warm);
    }
}

// Only this is counted.
__attribute__((noipa)) void measured(void) { ping_pong(MESSAGES, true); }

static ucp_mem_h map(ucp_context_h context, void *start, ucs_memory_type_t type) {
    ucp_mem_h memory;
    ucp_mem_map_params_t map = {
        .field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH | UCP_MEM_MAP_PARAM_FIELD_FLAGS |
                      UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE,
        .address = start, .length = 16, .flags = start ? 0 : UCP_MEM_MAP_ALLOCATE, .memory_type = type};
    REQUIRE(ucp_mem_map(context, &map, &memory) == UCS_OK);
    return memory;
}

int main(int argc, char **argv) {
    static address addresses[2];
    REQUIRE(argc == 2 || (argc == 3 && dlopen(argv[2], RTLD_NOW)));
    ucp_context_h context = open_context("sm,cuda");
    if (argc == 3) map(context, NULL, UCS_MEMORY_TYPE_CUDA);
    for (int side = 0; side < 2; side++) workers[side] = open_worker(context, UCS_THREAD_MODE_SINGLE, &addresses[side]);
    for (int side = 0; side < 2; side++) eps[side] = connect_to(workers[side], &addresses[!side]);

    // A program's first messages say nothing of their memory.
    words = strcmp(argv[1], "heap") ? shared(16) : calloc(2, 8);
    ping_pong(WARM, false);
    if (!strcmp(argv[1], "type")) param.op_attr_mask = UCP_OP_ATTR_FIELD_MEMORY_TYPE;
    if (!strcmp(argv[1], "handle")) param.op_attr_mask = UCP_OP_ATTR_FIELD_MEMH;
    param.memory_type = UCS_MEMORY_TYPE_HOST;
    param.memh = map(context, words, UCS_MEMORY_TYPE_HOST);
    measured();
    printf("%d\n", MESSAGES);
    leave();
}
