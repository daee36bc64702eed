/* Streams, events and copies. Work waits in one list, and is done only when a caller could tell otherwise. */
#include "double.h"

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
    bool owns_source;
    unsigned char value;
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

/* Does a stream's work up to number `last`. If the GPU is stalled, only tells whether there is none. */
static bool advance(CUcontext context, CUstream stream, long last) {
    for (struct work **link = &queue, *work; (work = *link) && work->number <= last;) {
        if (work->context != context || work->stream != stream) {
            link = &work->next;
            continue;
        }
        if (stalled) return false;
        work->from ? memmove(work->to, work->from, work->length)
                   : memset(work->to, work->value, work->length);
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

bool is_being_copied(const char *bytes, size_t length) {
    for (struct work *work = queue; work; work = work->next)
        if ((uintptr_t)work->to - (uintptr_t)bytes < length ||
            (uintptr_t)work->from - (uintptr_t)bytes < length)
            return true;
    return false;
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

CUresult cuStreamSynchronize(CUstream stream) {
    ENTER(CONTEXT);
    if (stream == CU_STREAM_LEGACY) stream = NULL;
    if (stream) check(stream->context);
    finish(current(), stream);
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

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t length, CUstream stream) {
    ENTER(CONTEXT);
    if (!stream) misuse("a copy on the default stream waits for the application's kernels");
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
    return CUDA_SUCCESS;
}

/* Waits only where the documentation promises to: when the destination, or a pinned source, is host memory.
 */
CUresult cuMemcpy(CUdeviceptr to, CUdeviceptr from, size_t length) {
    ENTER(CONTEXT);
    if (!length) return CUDA_SUCCESS;
    bool to_pinned, from_pinned;
    struct work work = {
        .to = reach(to, length, &to_pinned), .from = reach(from, length, &from_pinned), .length = length};
    bool waits = !work.to || to_pinned || from_pinned;
    if (!work.to) work.to = (char *)to;
    if (!work.from) work.from = memcpy(malloc(length), (void *)from, length), work.owns_source = true;
    enqueue(work);
    if (waits) finish(current(), NULL);
    return CUDA_SUCCESS;
}

CUresult cuMemsetD8_v2(CUdeviceptr to, unsigned char value, size_t length) {
    ENTER(CONTEXT);
    bool pinned;
    struct work work = {.to = reach(to, length, &pinned), .value = value, .length = length};
    if (!work.to) return CUDA_ERROR_INVALID_VALUE;
    enqueue(work);
    return CUDA_SUCCESS;
}
