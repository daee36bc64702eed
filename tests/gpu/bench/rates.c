/* Tagged messages of 64 MiB, and gets of scattered blocks, between two processes, against what each path could do at best.
 * The two are measured in alternating rounds, and the medians are compared. */
#include "../cases/gpu.h"

#include <stdio.h>

#define SIZE (64 * MiB)
enum { ROUNDS = 7, BLOCK_SIZE = 32 << 10 };

typedef struct {
    char bytes[64];
} ipc_handle;

static void *memories[2]; /* by type */
static size_t opened; /* a's device memory, as b has opened it */
static int repeats;

static void send_once(int from, int to)
{
    ON(a) CHECK_OK(finish(tag_send_sync(a->ep, memories[from], SIZE, 1)));
    ON(b) CHECK_OK(finish(tag_recv(b->worker, memories[to], SIZE, 1, EXACT)));
}

static void best_once(void)
{
    if (setup == TCP_2P) {
        send_once(HOST, HOST);
    } else if (b->here) {
        CU(cuMemcpy, (size_t)memories[DEVICE], opened, SIZE);
        CU(cuStreamSynchronize, 0, 0, 0);
    }
}

static int by_value(const void *x, const void *y)
{
    return (*(double *)x > *(double *)y) - (*(double *)x < *(double *)y);
}

static double median(double values[ROUNDS])
{
    qsort(values, ROUNDS, sizeof(double), by_value);
    return values[ROUNDS / 2];
}

/* Where the other process finds the memory of `owner`. */
static size_t open_memory(struct peer *owner, void *memory)
{
    int (*open)(size_t *, ipc_handle, unsigned) = dlsym(driver, "cuIpcOpenMemHandle_v2");
    ipc_handle handle;
    size_t address = 0;

    ON(owner) CU(cuIpcGetMemHandle, (size_t)&handle, (size_t)memory, 0);
    share(owner, &handle, sizeof handle);
    if (!owner->here)
        CHECK_EQ(open(&address, handle, 1), 0);
    return address;
}

static void compare(int from, int to, const char *best)
{
    static const char *names[] = {"host", "cuda"};
    double rates[2][ROUNDS];

    send_once(from, to);
    best_once();
    for (int round = 0; round < 2 * ROUNDS; round++) {
        meet();
        double start = now();
        for (int i = 0; i < repeats; i++)
            round % 2 ? best_once() : send_once(from, to);
        rates[round % 2][round / 2] = SIZE * repeats / (now() - start) / 1e9;
    }
    double ours = median(rates[0]), theirs = median(rates[1]);
    ON(b) printf("rate: %s, %s to %s: %.1f GB/s, %.0f%% of %s at %.1f GB/s\n", setup == TCP_2P ? "tcp" : "shm",
                 names[from], names[to], ours, 100 * ours / theirs, best, theirs);
}

static void start(const char *names)
{
    allow(names);
    start_cuda();
    connect_pair(UCP_FEATURE_TAG | UCP_FEATURE_RMA);
    repeats          = double_count("calls") < 0 ? 20 : 1;
    memories[HOST]   = blank_in(HOST, SIZE);
    memories[DEVICE] = blank_in(DEVICE, SIZE);
}

CASE(within_a_host, SHM_2P)
{
    start("cuda");
    opened = open_memory(a, memories[DEVICE]);
    compare(DEVICE, DEVICE, "cuMemcpy");
    meet();
}

CASE(scattered_blocks, SHM_2P)
{
    double times[3][ROUNDS];
    size_t stream;

    start("cuda");
    struct cache *cache = share_cache(BLOCK_SIZE);
    ON(a) move_blocks(cache, BLOCKS, false, true);
    ON(a) check_blocks(cache);
    for (struct layer *layer = cache->layers; layer < cache->layers + LAYERS; layer++)
        layer->opened = open_memory(b, layer->memory);
    CU(cuStreamCreate, (size_t)&stream, 1, 0);
    ON(a) for (int round = 0; round < 3 * ROUNDS; round++) {
        double start = now();
        for (int i = 0; i < repeats; i++)
            round % 3 == 2 ? copy_blocks(cache, stream) : move_blocks(cache, round % 3 ? BLOCKS : 1, false, true);
        times[round % 3][round / 3] = (now() - start) / repeats * 1e6;
    }
    ON(a) printf("rate: gets of %d KiB from %d regions: %.1f us for one, %.0f us for %d, and %.0f us with cuMemcpyAsync\n",
                 BLOCK_SIZE >> 10, LAYERS, median(times[0]), median(times[1]), BLOCKS, median(times[2]));
    meet();
}

CASE(over_tcp, TCP_2P)
{
    start("cuda_copy");
    compare(DEVICE, DEVICE, "host to host");
    compare(DEVICE, HOST, "host to host");
    compare(HOST, DEVICE, "host to host");
}
