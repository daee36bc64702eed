/* Devices, contexts, and each thread's stack of current ones. */
#include "double.h"

#include <stdio.h>

enum { DEEPEST = 16 };

bool started;
static int visible[GPUS], visible_count;
static struct CUctx_st primaries[GPUS];
static _Thread_local CUcontext stack[DEEPEST + 1];
static _Thread_local int depth;
static _Thread_local CUstreamCaptureMode capture_mode;

CUcontext current(void) { return stack[depth]; }

bool relaxed(void) { return capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED; }

CUresult check_device(CUdevice device) {
    return device >= 0 && device < visible_count ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

int gpu_of(CUdevice device) { return visible[device]; }

CUdevice device_of(int gpu) {
    for (CUdevice device = 0; device < visible_count; device++)
        if (visible[device] == gpu) return device;
    return -1;
}

bool reaches(CUdevice device, int gpu) { return gpu_of(device) / 2 == gpu / 2; }

/* The list ends before the first item that is no GPU. */
static void read_visible(const char *list) {
    char *end;
    for (long gpu; visible_count < GPUS && (gpu = strtol(list, &end, 10)) >= 0 && gpu < GPUS && end != list;) {
        visible[visible_count++] = gpu;
        list = end + (*end == ',');
    }
}

static void create(CUcontext context, CUdevice device) {
    *context = (struct CUctx_st){
        .alive = true, .device = device, .retained = context->retained, .flags = CU_CTX_MAP_HOST, .id = new_id()};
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
    if (flags) return CUDA_ERROR_INVALID_VALUE;
    if (!started) read_visible(getenv("CUDA_VISIBLE_DEVICES") ?: "0,1,2,3");
    started = visible_count > 0;
    return started ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE;
}

CUresult cuDeviceGetCount(int *count) {
    ENTER(STARTED);
    *count = visible_count;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
    ENTER(STARTED);
    *device = ordinal;
    return check_device(ordinal);
}

CUresult cuDeviceGetName(char *name, int size, CUdevice device) {
    ENTER(STARTED);
    snprintf(name, size, "Test double");
    return check_device(device);
}

/* tests/rdma/fabric/cards.c puts these addresses, and RDMA devices, behind PCI switches. */
CUresult cuDeviceGetPCIBusId(char *bus, int size, CUdevice device) {
    ENTER(STARTED);
    if (check_device(device)) return check_device(device);
    snprintf(bus, size, "0000:%02X:00.0", 0xCA + gpu_of(device));
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    ENTER(STARTED);
    if (attribute != CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED) misuse("a device attribute that the double does not know");
    *value = dma_buf;
    return check_device(device);
}

CUresult cuDeviceTotalMem_v2(size_t *bytes, CUdevice device) {
    ENTER(STARTED);
    *bytes = (size_t)8 << 30;
    return check_device(device);
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    ENTER(STARTED);
    if (check_device(device)) return check_device(device);
    *context = &primaries[device];
    if (!(*context)->alive) create(*context, device);
    (*context)->retained++;
    live_objects++;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active) {
    ENTER(STARTED);
    if (check_device(device)) return check_device(device);
    *flags = primaries[device].flags;
    *active = primaries[device].alive;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease_v2(CUdevice device) {
    ENTER(STARTED);
    if (check_device(device)) return check_device(device);
    if (!primaries[device].retained) misuse("a primary context was released more often than retained");
    live_objects--;
    return --primaries[device].retained ? CUDA_SUCCESS : destroy(&primaries[device]);
}

CUresult cuDevicePrimaryCtxReset_v2(CUdevice device) {
    ENTER(STARTED);
    return check_device(device) ? check_device(device) : destroy(&primaries[device]);
}

CUresult cuCtxCreate_v2(CUcontext *context, unsigned flags, CUdevice device) {
    ENTER(STARTED);
    if (flags) return CUDA_ERROR_NOT_SUPPORTED;
    if (check_device(device)) return check_device(device);
    create(*context = calloc(1, sizeof **context), device);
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

static CUresult check_context(CUcontext context) {
    return !context ? CUDA_ERROR_INVALID_CONTEXT : context->alive ? CUDA_SUCCESS : CUDA_ERROR_CONTEXT_IS_DESTROYED;
}

CUresult cuCtxGetId(CUcontext context, unsigned long long *id) {
    ENTER(STARTED);
    context = context ?: current();
    if (!check_context(context)) *id = context->id;
    return check_context(context);
}

CUresult cuCtxGetFlags(unsigned *flags) {
    ENTER(STARTED);
    if (!check_context(current())) *flags = current()->flags;
    return check_context(current());
}

/* It does not wait for the calls that have returned early. The flags that it takes do not include MAP_HOST. */
CUresult cuCtxSetFlags(unsigned flags) {
    ENTER(CONTEXT);
    if (flags & CU_CTX_MAP_HOST) return CUDA_ERROR_INVALID_VALUE;
    current()->flags = flags | CU_CTX_MAP_HOST;
    return CUDA_SUCCESS;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) {
    ENTER(STARTED);
    CUstreamCaptureMode before = capture_mode;
    capture_mode = *mode;
    *mode = before;
    return CUDA_SUCCESS;
}
