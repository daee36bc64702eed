/* What only the double can show: which calls are made. */
#include "gpu.h"

#include <libgen.h>
#include <limits.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/param.h>

CASE(host_memory_is_looked_up_only_if_nothing_says_what_it_is, SELF)
{
    const ucp_request_param_t host = {UCP_OP_ATTR_FIELD_MEMORY_TYPE, .memory_type = UCS_MEMORY_TYPE_HOST};
    uint8_t *mapped = mmap(NULL, 8, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), on_stack[8] = {0};

    allow("cuda");
    start_cuda();
    connect_pair(UCP_FEATURE_TAG);
    ucp_mem_h memh = map_memory(a->context, mapped, 8);
    long before = double_count("calls");
    CHECK_OK(await(ucp_tag_send_nbx(a->ep, mapped, 8, 1, &host)));
    CHECK_OK(await(ucp_tag_recv_nbx(b->worker, mapped, 8, 1, EXACT, &host)));
    CHECK_OK(finish(tag_send(a->ep, mapped, 8, 1, .memh = memh)));
    CHECK_OK(finish(tag_recv(b->worker, mapped, 8, 1, EXACT, .memh = memh)));
    CHECK_OK(finish(tag_send(a->ep, on_stack, 8, 1)));
    CHECK_OK(finish(tag_recv(b->worker, blank(8), 8, 1, EXACT)));
    CHECK_EQ(double_count("calls"), before);
    CHECK_OK(finish(tag_send(a->ep, mapped, 8, 1)));
    CHECK_EQ(double_count("calls"), before + 1);
}

CASE(rocm_memory_is_refused, SELF)
{
    char path[4096];

    connect_pair(UCP_FEATURE_TAG | UCP_FEATURE_RMA);
    check_route(a, a->ep, b);
    snprintf(path, sizeof path, "%s/libhsa-runtime64.so.1", dirname(strdup(getenv("RUCX_TEST_CUDA"))));
    void *(*page)(int) = dlsym(dlopen(path, RTLD_NOW), "double_page"), *pinned = page(0), *on_gpu = page(1);
    const ucp_mem_map_params_t params = {UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH, on_gpu, 8};

    CHECK_STATUS(finish(tag_send(a->ep, on_gpu, 8, 1)), UCS_ERR_UNSUPPORTED);
    CHECK_STATUS(finish(tag_recv(b->worker, on_gpu, 8, 1, EXACT)), UCS_ERR_UNSUPPORTED);
    CHECK_STATUS(ucp_mem_map(a->context, &params, &(ucp_mem_h){0}), UCS_ERR_UNSUPPORTED);
    CHECK_OK(finish(tag_send(a->ep, pinned, 8, 1)));
    CHECK_OK(finish(tag_recv(b->worker, pinned, 8, 1, EXACT)));
}

/* The fewest calls of several tries: a process that loses its core for long also asks whether the GPU has faulted. */
static long calls_for(struct cache *cache, int blocks, bool put, bool with_handle)
{
    long fewest = LONG_MAX;

    for (int try = 0; try < 3; try++) {
        long before = double_count("calls");
        move_blocks(cache, blocks, put, with_handle);
        fewest = MIN(fewest, double_count("calls") - before);
    }
    printf("calls: %ld for %d %s, %s handles\n", fewest, blocks, put ? "puts" : "gets", with_handle ? "with" : "without");
    return fewest;
}

static struct cache *open_cache(void)
{
    allow("cuda");
    start_cuda();
    connect_pair(UCP_FEATURE_RMA);
    struct cache *cache = share_cache(64);
    ON(a) move_blocks(cache, BLOCKS, false, true);
    return cache;
}

CASE(a_lone_access_takes_three_calls_and_a_batch_far_fewer_for_each, APART)
{
    struct cache *cache = open_cache();

    ON(a) for (int way = 0; way < 4; way++) {
        CHECK_EQ(calls_for(cache, 1, way / 2, way % 2), 3);
        CHECK(calls_for(cache, BLOCKS, way / 2, way % 2) < BLOCKS / 4);
    }
    ON(a) CHECK_EQ(double_count("cuIpcOpenMemHandle_v2"), LAYERS);
    meet();
}

CASE(a_driver_without_batches_takes_about_one_call_for_each_block, SHM_2P)
{
    struct cache *cache = open_cache();

    double_remove("cuMemcpyBatchAsync");
    ON(a) CHECK(calls_for(cache, BLOCKS, false, true) < BLOCKS * 1.2);
    meet();
}

CASE(a_local_buffer_outside_any_region_takes_one_call_more, SHM_2P)
{
    struct cache *cache = open_cache();

    ON(a) CHECK_OK(ucp_mem_unmap(a->context, cache->layers[0].memh));
    ON(a) CHECK_EQ(calls_for(cache, 1, false, false), 4);
    meet();
}

CASE(an_allocation_is_told_once_to_finish_its_synchronous_copies, SELF)
{
    allow("cuda");
    start_cuda();
    connect_pair(UCP_FEATURE_TAG);
    uint8_t *memory = blank_in(DEVICE, 16);

    CHECK_OK(finish(tag_send(a->ep, memory, 8, 1)));
    CHECK_OK(finish(tag_send(a->ep, memory + 8, 8, 1)));
    CHECK_EQ(double_count("cuPointerSetAttribute"), 1);
}

static void check_copied_on_gpu(const char *names, size_t expected)
{
    allow(names);
    start_cuda();
    connect_pair(UCP_FEATURE_TAG);
    struct op *send = NULL;

    ON(a) send = tag_send(a->ep, blank_in(DEVICE, LARGE), LARGE, 1);
    ON(b) CHECK_OK(finish(tag_recv(b->worker, blank_in(DEVICE, LARGE), LARGE, 1, EXACT)));
    ON(a) CHECK_OK(finish(send));
    ON(b) CHECK_EQ(double_count("bytes copied on GPU"), expected);
}

CASE(cuda_ipc_in_tls_allows_one_copy, PAIRS | APART)
{
    check_copied_on_gpu("cuda_copy,cuda_ipc", LARGE);
}

CASE(cuda_copy_alone_stages, APART)
{
    check_copied_on_gpu("cuda_copy", 0);
}
