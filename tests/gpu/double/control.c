/* What all entry points share, and the tests' hold on it. */
#include "double.h"

#include <stdio.h>

bool stalled, peer_memory, dma_buf;
long live_objects, pinned_bytes, copied_on_gpu, open_imports, freed_while_open, busy_streams;
pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
pthread_cond_t changed = PTHREAD_COND_INITIALIZER;

static long all_calls;
static struct call {
    char name[48];
    long count, spared;
    CUresult failure;
} calls[128];

static struct call *find_call(const char *name) {
    struct call *call = calls;
    while (call->name[0] && strcmp(call->name, name)) call++;
    if (!call->name[0]) snprintf(call->name, sizeof call->name, "%s", name);
    return call;
}

CUresult enter(const char *name, enum needs needs) {
    pthread_mutex_lock(&lock);
    struct call *call = find_call(name);
    call->count++;
    all_calls++;
    if (needs >= STARTED && !started) return CUDA_ERROR_NOT_INITIALIZED;
    if (needs >= CONTEXT && !current()) return CUDA_ERROR_INVALID_CONTEXT;
    if (needs >= CONTEXT && !current()->alive) misuse("the current context is destroyed");
    return call->failure && call->spared-- <= 0 ? call->failure : CUDA_SUCCESS;
}

void leave(CUresult *unused) {
    (void)unused;
    pthread_mutex_unlock(&lock);
}

void misuse(const char *what) {
    fprintf(stderr, "CUDA double: %s\n", what);
    abort();
}

bool is_failing(const char *name) { return find_call(name)->failure; }

unsigned long long new_id(void) {
    static unsigned long long last;
    return ++last;
}

/* After `spared` more calls, the function of this name returns `failure`. Zero mends it. While
 * cuStreamQuery is set to fail, the GPU has faulted, and ends no work by itself. */
void double_fail(const char *name, long spared, CUresult failure) {
    pthread_mutex_lock(&lock);
    find_call(name)->spared = spared;
    find_call(name)->failure = failure;
    pthread_cond_signal(&changed);
    pthread_mutex_unlock(&lock);
}

/* While the GPU is stalled no copy ends, and waiting for one aborts. */
void double_stall(bool stall) {
    pthread_mutex_lock(&lock);
    stalled = stall;
    pthread_cond_signal(&changed);
    pthread_mutex_unlock(&lock);
}

/* Stands in for the kernel module that lets RDMA devices register device memory. Later allocations are mapped
 * at their addresses, where the kernel can pin them, and so where the CPU can touch them too. */
void double_offer_peer_memory(void) {
    pthread_mutex_lock(&lock);
    peer_memory = true;
    pthread_mutex_unlock(&lock);
}

/* From now on the GPUs say that they can export memory as a DMA-BUF. */
void double_offer_dma_buf(void) {
    pthread_mutex_lock(&lock);
    dma_buf = true;
    pthread_mutex_unlock(&lock);
}

/* How often a function was called, or one of the totals named here. */
long double_count(const char *name) {
    pthread_mutex_lock(&lock);
    long count = !strcmp(name, "calls")                 ? all_calls
                 : !strcmp(name, "live objects")        ? live_objects
                 : !strcmp(name, "pinned bytes")        ? pinned_bytes
                 : !strcmp(name, "bytes copied on GPU") ? copied_on_gpu
                 : !strcmp(name, "open imports")        ? open_imports
                 : !strcmp(name, "freed while open")    ? freed_while_open
                 : !strcmp(name, "most busy streams")   ? busy_streams
                                                        : find_call(name)->count;
    pthread_mutex_unlock(&lock);
    return count;
}

#define ERROR(code, text) {code, #code, text}
static const struct {
    CUresult code;
    const char *name, *text;
} errors[] = {
    ERROR(CUDA_SUCCESS, "no error"),
    ERROR(CUDA_ERROR_INVALID_VALUE, "invalid argument"),
    ERROR(CUDA_ERROR_OUT_OF_MEMORY, "out of memory"),
    ERROR(CUDA_ERROR_NOT_INITIALIZED, "not initialised"),
    ERROR(CUDA_ERROR_NO_DEVICE, "no device"),
    ERROR(CUDA_ERROR_INVALID_DEVICE, "invalid device ordinal"),
    ERROR(CUDA_ERROR_INVALID_CONTEXT, "invalid context"),
    ERROR(CUDA_ERROR_MAP_FAILED, "mapping failed"),
    ERROR(CUDA_ERROR_ALREADY_MAPPED, "already mapped"),
    ERROR(CUDA_ERROR_PEER_ACCESS_UNSUPPORTED, "no peer access"),
    ERROR(CUDA_ERROR_INVALID_HANDLE, "invalid handle"),
    ERROR(CUDA_ERROR_NOT_READY, "not ready"),
    ERROR(CUDA_ERROR_ILLEGAL_ADDRESS, "illegal memory access"),
    ERROR(CUDA_ERROR_CONTEXT_IS_DESTROYED, "context is destroyed"),
    ERROR(CUDA_ERROR_NOT_SUPPORTED, "not supported"),
};

static CUresult describe(CUresult code, const char **string, bool by_name) {
    *string = NULL;
    for (size_t i = 0; i < sizeof errors / sizeof *errors; i++)
        if (errors[i].code == code) *string = by_name ? errors[i].name : errors[i].text;
    return *string ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuGetErrorName(CUresult code, const char **name) { return describe(code, name, true); }

CUresult cuGetErrorString(CUresult code, const char **text) { return describe(code, text, false); }
