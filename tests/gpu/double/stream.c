/* Streams, events and copies. Work waits in one list, and is done only when a caller could tell otherwise. */
#include "double.h"

#include <signal.h>
#include <unistd.h>

/* Destroyed streams and events are never freed, so that using one is caught. */
struct CUstream_st {
    CUstream next;
    CUcontext context; /* None once destroyed. */
};

struct CUevent_st {
    CUevent next;
    CUcontext context; /* None once destroyed. */
    CUstream stream;
    long after; /* The number of the last work that it waits for. */
    bool asked;
};

static struct work {
    struct work *next;
    long number;
    CUcontext context;
    CUstream stream; /* None for the context's default stream. */
    char *to, *from; /* No source: fill with `value`. */
    bool owns_source, is_synchronous_call;
    bool is_signal; /* It writes a value that the CPU polls, so no call comes to ask for it. */
    uint32_t value;
    size_t length;
} *queue;

static long last_number;
static CUstream streams;
static CUevent events;

static void enqueue(struct work work) {
    struct work **link = &queue;
    while (*link) link = &(*link)->next;
    work.number = ++last_number;
    work.context = current();
    *(*link = malloc(sizeof work)) = work;
}

static void count_busy_streams(void) {
    long count = 0;
    for (CUstream stream = streams; stream; stream = stream->next) {
        struct work *work = stream->context ? queue : NULL;
        while (work && work->stream != stream) work = work->next;
        count += work != NULL;
    }
    if (count > busy_streams) busy_streams = count;
}

/* Does a stream's work up to number `last`. If the GPU is stalled, only tells whether there is none. */
static bool advance(CUcontext context, CUstream stream, long last) {
    for (struct work **link = &queue, *work; (work = *link) && work->number <= last;) {
        if (work->context != context || work->stream != stream) {
            link = &work->next;
            continue;
        }
        if (stalled) return false;
        if (work->is_signal)
            __atomic_store_n((uint32_t *)work->to, work->value, __ATOMIC_RELEASE);
        else
            work->from ? memmove(work->to, work->from, work->length) : memset(work->to, work->value, work->length);
        if (work->owns_source) free(work->from);
        *link = work->next;
        free(work);
    }
    return true;
}

static void finish(CUcontext context, CUstream stream) {
    if (!advance(context, stream, last_number)) misuse("a call blocks on a stalled GPU");
}

void finish_default_stream(CUcontext context) { finish(context, NULL); }

static bool touches(const struct work *work, const char *bytes, size_t length) {
    return (work->to < bytes + length && bytes < work->to + work->length) ||
           (work->from && work->from < bytes + length && bytes < work->from + work->length);
}

bool is_being_copied(const char *bytes, size_t length) {
    for (struct work *work = queue; work; work = work->next)
        if (touches(work, bytes, length)) return true;
    return false;
}

void finish_synchronous_calls(const char *bytes, size_t length) {
    for (struct work *work = queue; work; work = work->next)
        if (work->is_synchronous_call && touches(work, bytes, length)) return finish(work->context, NULL);
}

/* The stream that was given a signal last is served first, up to its oldest one. */
static struct work *next_signal(void) {
    struct work *newest = NULL, *work;
    if (stalled || is_failing("cuStreamQuery")) return NULL;
    for (work = queue; work; work = work->next)
        if (work->is_signal) newest = work;
    for (work = queue; newest && !(work->is_signal && work->stream == newest->stream);) work = work->next;
    return newest ? work : NULL;
}

static void *serve_signals(void *unused) {
    pthread_mutex_lock(&lock);
    for (struct work *work;;) {
        while (!next_signal()) pthread_cond_wait(&changed, &lock);
        pthread_mutex_unlock(&lock);
        usleep(20);
        pthread_mutex_lock(&lock);
        if ((work = next_signal())) advance(work->context, work->stream, work->number);
    }
    return unused;
}

static void start_thread(void) {
    pthread_t thread;
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    if (pthread_create(&thread, NULL, serve_signals, NULL)) misuse("cannot start a thread");
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

void destroy_streams_of(CUcontext context) {
    finish(context, NULL);
    for (CUstream stream = streams; stream; stream = stream->next)
        if (stream->context == context) finish(context, stream), stream->context = NULL, live_objects--;
    for (CUevent event = events; event; event = event->next)
        if (event->context == context) event->context = NULL, live_objects--;
}

static void check(CUcontext owner) {
    if (!owner) misuse("a destroyed stream or event was used");
    if (owner != current()) misuse("a stream or event was used outside its context");
}

CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
    ENTER(CONTEXT);
    if (flags != CU_STREAM_NON_BLOCKING)
        misuse("this stream would wait for the application's default stream");
    *(*stream = malloc(sizeof **stream)) = (struct CUstream_st){streams, current()};
    streams = *stream;
    live_objects++;
    return CUDA_SUCCESS;
}

static bool is_default(CUstream stream) { return !stream || stream == CU_STREAM_LEGACY || stream == CU_STREAM_PER_THREAD; }

CUresult cuStreamSynchronize(CUstream stream) {
    ENTER(CONTEXT);
    if (is_default(stream)) return finish(current(), NULL), CUDA_SUCCESS;
    if (!stream->context) misuse("a destroyed stream was used");
    finish(stream->context, stream);
    return CUDA_SUCCESS;
}

CUresult cuStreamQuery(CUstream stream) {
    ENTER(CONTEXT);
    check(stream->context);
    if (!relaxed()) misuse("this query would ruin a graph capture on another thread");
    return advance(current(), stream, last_number) ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult cuStreamWriteValue32_v2(CUstream stream, CUdeviceptr address, uint32_t value, unsigned flags) {
    ENTER(CONTEXT);
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    check(stream->context);
    bool pinned;
    struct work work = {.stream = stream, .to = reach(address, 4, &pinned), .is_signal = true, .value = value, .length = 4};
    if (!work.to || address % 4 || flags) return CUDA_ERROR_INVALID_VALUE;
    enqueue(work);
    count_busy_streams();
    pthread_once(&once, start_thread);
    pthread_cond_signal(&changed);
    return CUDA_SUCCESS;
}

/* Its work stays queued, as the real call does not wait either. */
CUresult cuStreamDestroy_v2(CUstream stream) {
    ENTER(CONTEXT);
    check(stream->context);
    stream->context = NULL;
    live_objects--;
    return CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent *event, unsigned flags) {
    ENTER(CONTEXT);
    if (flags != CU_EVENT_DISABLE_TIMING) return CUDA_ERROR_NOT_SUPPORTED;
    *(*event = malloc(sizeof **event)) =
        (struct CUevent_st){.next = events, .context = current(), .asked = true};
    events = *event;
    live_objects++;
    return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
    ENTER(CONTEXT);
    check(event->context);
    if (stream) check(stream->context);
    event->stream = stream;
    event->after = last_number;
    event->asked = false;
    return CUDA_SUCCESS;
}

CUresult cuEventQuery(CUevent event) {
    ENTER(CONTEXT);
    check(event->context);
    if (!relaxed()) misuse("this query would ruin a graph capture on another thread");
    bool ready = event->asked && advance(event->context, event->stream, event->after);
    event->asked = true;
    return ready ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult cuEventDestroy_v2(CUevent event) {
    ENTER(CONTEXT);
    check(event->context);
    event->context = NULL;
    live_objects--;
    return CUDA_SUCCESS;
}

static void start_copy(CUdeviceptr to, CUdeviceptr from, size_t length, CUstream stream) {
    if (is_default(stream)) misuse("a copy on the default stream waits for the application's kernels");
    check(stream->context);
    bool to_pinned, from_pinned;
    struct work work = {.stream = stream,
                        .to = reach(to, length, &to_pinned),
                        .from = reach(from, length, &from_pinned),
                        .length = length};
    if (!work.to || !work.from) misuse("an asynchronous copy of pageable or freed memory");
    if (to_pinned && from_pinned) misuse("a copy from host to host blocks");
    if (!to_pinned && !from_pinned) copied_on_gpu += length;
    /* The GPU may as well start at once, so what the CPU left in the destination is lost. */
    if (to_pinned && !is_being_copied(work.to, length)) memset(work.to, 0xDB, length);
    enqueue(work);
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t length, CUstream stream) {
    ENTER(CONTEXT);
    start_copy(to, from, length, stream);
    return CUDA_SUCCESS;
}

/* The copies of a batch have no order, so the last is made first. */
CUresult cuMemcpyBatchAsync(CUdeviceptr *to, CUdeviceptr *from, size_t *lengths, size_t count,
                            CUmemcpyAttributes *attributes, size_t *starts, size_t kinds, size_t *failed,
                            CUstream stream) {
    ENTER(CONTEXT);
    *failed = SIZE_MAX;
    if (!count || kinds != 1 || starts[0] || attributes->srcAccessOrder != CU_MEMCPY_SRC_ACCESS_ORDER_STREAM)
        return CUDA_ERROR_INVALID_VALUE;
    while (count--) start_copy(to[count], from[count], lengths[count], stream);
    return CUDA_SUCCESS;
}

static bool is_made_synchronous(CUdeviceptr address) {
    return current()->flags & CU_CTX_SYNC_MEMOPS || (find(address) && find(address)->synchronous);
}

/* Waits only where the documentation promises to: when the destination, or a pinned source, is host memory. */
CUresult cuMemcpy(CUdeviceptr to, CUdeviceptr from, size_t length) {
    ENTER(CONTEXT);
    if (!length) return CUDA_SUCCESS;
    bool to_pinned, from_pinned;
    struct work work = {.to = reach(to, length, &to_pinned),
                        .from = reach(from, length, &from_pinned),
                        .is_synchronous_call = true,
                        .length = length};
    bool waits = !work.to || to_pinned || from_pinned || is_made_synchronous(to) || is_made_synchronous(from);
    if (!work.to) work.to = (char *)to;
    if (!work.from) work.from = memcpy(malloc(length), (void *)from, length), work.owns_source = true;
    enqueue(work);
    if (waits) finish(current(), NULL);
    return CUDA_SUCCESS;
}

static CUresult start_fill(CUdeviceptr to, struct work work) {
    bool pinned;
    if (!(work.to = reach(to, work.length, &pinned))) return CUDA_ERROR_INVALID_VALUE;
    enqueue(work);
    if (work.is_synchronous_call && (pinned || is_made_synchronous(to))) finish(current(), NULL);
    return CUDA_SUCCESS;
}

CUresult cuMemsetD8_v2(CUdeviceptr to, unsigned char value, size_t length) {
    ENTER(CONTEXT);
    return start_fill(to, (struct work){.is_synchronous_call = true, .value = value, .length = length});
}

/* It stands for a kernel of the application's. */
CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t length, CUstream stream) {
    ENTER(CONTEXT);
    if (!is_default(stream)) check(stream->context);
    return start_fill(to, (struct work){.stream = is_default(stream) ? NULL : stream, .value = value, .length = length});
}
