/* Devices, contexts, and each thread's stack of current ones. */
#include "double.h"

#include <stdio.h>

enum { DEEPEST = 16 };

bool started;
static struct CUctx_st primaries[GPUS];
static _Thread_local CUcontext stack[DEEPEST + 1];
static _Thread_local int depth;
static _Thread_local CUstreamCaptureMode capture_mode;

CUcontext current(void) { return stack[depth]; }

bool relaxed(void) { return capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED; }

static CUresult check(CUdevice device) {
    return device >= 0 && device < GPUS ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

static CUresult push(CUcontext context) {
    if (!context->alive) misuse("a destroyed context was made current");
    if (depth == DEEPEST) misuse("contexts are pushed and not popped");
    stack[++depth] = context;
    return CUDA_SUCCESS;
}

static CUresult destroy(CUcontext context) {
    destroy_streams_of(context);
    free_memory_of(context);
    context->alive = false;
    return CUDA_SUCCESS;
}

CUresult cuInit(unsigned flags) {
    ENTER(NOTHING);
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    if (flags) return CUDA_ERROR_INVALID_VALUE;
    if (visible && !*visible) return CUDA_ERROR_NO_DEVICE;
    started = true;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int *count) {
    ENTER(STARTED);
    *count = GPUS;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
    ENTER(STARTED);
    *device = ordinal;
    return check(ordinal);
}

CUresult cuDeviceGetName(char *name, int size, CUdevice device) {
    ENTER(STARTED);
    snprintf(name, size, "Test double");
    return check(device);
}

CUresult cuDeviceGetPCIBusId(char *bus, int size, CUdevice device) {
    ENTER(STARTED);
    snprintf(bus, size, "0000:%02X:00.0", device + 1);
    return check(device);
}

CUresult cuDeviceTotalMem_v2(size_t *bytes, CUdevice device) {
    ENTER(STARTED);
    *bytes = (size_t)8 << 30;
    return check(device);
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    ENTER(STARTED);
    if (check(device)) return check(device);
    *context = &primaries[device];
    **context = (struct CUctx_st){.alive = true, .device = device, .retained = (*context)->retained + 1};
    live_objects++;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease_v2(CUdevice device) {
    ENTER(STARTED);
    if (check(device)) return check(device);
    if (!primaries[device].retained) misuse("a primary context was released more often than retained");
    live_objects--;
    return --primaries[device].retained ? CUDA_SUCCESS : destroy(&primaries[device]);
}

CUresult cuDevicePrimaryCtxReset_v2(CUdevice device) {
    ENTER(STARTED);
    return check(device) ? check(device) : destroy(&primaries[device]);
}

CUresult cuCtxCreate_v2(CUcontext *context, unsigned flags, CUdevice device) {
    ENTER(STARTED);
    if (flags) return CUDA_ERROR_NOT_SUPPORTED;
    if (check(device)) return check(device);
    *context = malloc(sizeof **context);
    **context = (struct CUctx_st){.alive = true, .device = device};
    return push(*context);
}

CUresult cuCtxDestroy_v2(CUcontext context) {
    ENTER(STARTED);
    if (!context->alive) misuse("a context was destroyed twice");
    if (current() == context) depth--;
    return destroy(context);
}

CUresult cuCtxPushCurrent_v2(CUcontext context) {
    ENTER(STARTED);
    return context ? push(context) : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuCtxPopCurrent_v2(CUcontext *context) {
    ENTER(STARTED);
    if (!depth) return CUDA_ERROR_INVALID_CONTEXT;
    if (context) *context = current();
    depth--;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *context) {
    ENTER(STARTED);
    *context = current();
    return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice *device) {
    ENTER(CONTEXT);
    *device = current()->device;
    return CUDA_SUCCESS;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) {
    ENTER(STARTED);
    CUstreamCaptureMode before = capture_mode;
    capture_mode = *mode;
    *mode = before;
    return CUDA_SUCCESS;
}
