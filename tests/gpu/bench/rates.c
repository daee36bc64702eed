/* Tagged messages of 64 MiB between two processes, against what each path could do at best.
 * The two are measured in alternating rounds, and the medians are compared. */
#include "../cases/gpu.h"

#include <stdio.h>

#define SIZE (64 * MiB)
enum { ROUNDS = 7 };

typedef struct {
    char bytes[64];
} ipc_handle;

static void *memories[2]; /* by type */
static size_t neighbours; /* a's device memory, as b has opened it */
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
        CU(cuMemcpy, (size_t)memories[DEVICE], neighbours, SIZE);
        CU(cuStreamSynchronize, 0, 0, 0);
    }
}

static int by_value(const void *x, const void *y)
{
    return (*(double *)x > *(double *)y) - (*(double *)x < *(double *)y);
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
    qsort(rates[0], ROUNDS, sizeof(double), by_value);
    qsort(rates[1], ROUNDS, sizeof(double), by_value);
    double ours = rates[0][ROUNDS / 2], theirs = rates[1][ROUNDS / 2];
    ON(b) printf("rate: %s, %s to %s: %.1f GB/s, %.0f%% of %s at %.1f GB/s\n", setup == TCP_2P ? "tcp" : "shm",
                 names[from], names[to], ours, 100 * ours / theirs, best, theirs);
}

static void start(void)
{
    allow("cuda");
    start_cuda();
    connect_pair(UCP_FEATURE_TAG);
    repeats          = double_count("calls") < 0 ? 20 : 1;
    memories[HOST]   = blank_in(HOST, SIZE);
    memories[DEVICE] = blank_in(DEVICE, SIZE);
}

CASE(within_a_host, SHM_2P)
{
    ipc_handle handle;

    start();
    ON(a) CU(cuIpcGetMemHandle, (size_t)&handle, (size_t)memories[DEVICE], 0);
    share(a, &handle, sizeof handle);
    int (*open)(size_t *, ipc_handle, unsigned) = dlsym(driver, "cuIpcOpenMemHandle_v2");
    ON(b) CHECK_EQ(open(&neighbours, handle, 1), 0);
    compare(DEVICE, DEVICE, "cuMemcpy");
    meet();
}

CASE(over_tcp, TCP_2P)
{
    start();
    compare(DEVICE, DEVICE, "host to host");
    compare(DEVICE, HOST, "host to host");
    compare(HOST, DEVICE, "host to host");
}
