/* Allocations and IPC. The bytes of each lie in a memfd that is mapped away from the address handed out,
 * which stays inaccessible; another process opens the memfd through /proc. */
#include "double.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

enum kind { DEVICE, MANAGED, POOLED, PINNED, IMPORTED };

/* What a CUipcMemHandle holds. */
struct origin {
    int process, file;
    ino_t inode;
    CUdeviceptr address;
    size_t length;
};

static struct allocation {
    struct allocation *next; /* In address order. */
    enum kind kind;
    CUcontext context; /* None for pooled memory. */
    CUdevice device;
    unsigned long long id;
    CUdeviceptr address;
    size_t length;
    char *bytes;
    int file, opened;
    bool synchronous;
    struct origin origin;
} *allocations;

static const size_t SPACE = (size_t)16 << 30, ALIGNMENT = 4096;

static struct allocation *find(CUdeviceptr address) {
    struct allocation *at = allocations;
    while (at && address - at->address >= at->length) at = at->next;
    return at;
}

/* The lowest free address with room for `length` bytes, or zero. */
static CUdeviceptr place(size_t length) {
    static CUdeviceptr space;
    if (!space)
        space = (CUdeviceptr)mmap(NULL, SPACE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    CUdeviceptr address = space;
    for (struct allocation *at = allocations; at; at = at->next) {
        if (at->kind == PINNED) continue;
        if (at->address - address >= length) break;
        address = at->address + (at->length + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
    }
    return length <= space + SPACE - address ? address : 0;
}

static struct allocation *map(enum kind kind, int file, size_t length) {
    static unsigned long long last_id;
    char *bytes = mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (bytes == MAP_FAILED) misuse("cannot map an allocation");
    struct allocation *new = malloc(sizeof *new), **link = &allocations;
    *new = (struct allocation){.kind = kind,
                               .context = kind == POOLED ? NULL : current(),
                               .device = current()->device,
                               .id = ++last_id,
                               .address = kind == PINNED ? (CUdeviceptr)bytes : place(length),
                               .length = length,
                               .bytes = bytes,
                               .file = file};
    while (*link && (*link)->address < new->address) link = &(*link)->next;
    new->next = *link;
    live_objects++;
    if (kind == PINNED) pinned_bytes += length;
    return *link = new;
}

static void unmap(struct allocation *old) {
    struct allocation **link = &allocations;
    while (*link != old) link = &(*link)->next;
    *link = old->next;
    live_objects--;
    if (old->kind == PINNED) pinned_bytes -= old->length;
    if (old->kind == DEVICE && peer_memory)
        mmap((void *)old->address, old->length, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
    munmap(old->bytes, old->length);
    close(old->file);
    free(old);
}

static CUresult allocate(enum kind kind, CUdeviceptr *address, size_t length) {
    if (!length) return CUDA_ERROR_INVALID_VALUE;
    if (!place(length)) return CUDA_ERROR_OUT_OF_MEMORY;
    int file = memfd_create("CUDA double", MFD_CLOEXEC);
    if (file < 0 || ftruncate(file, length)) misuse("cannot make a memfd");
    struct allocation *new = map(kind, file, length);
    memset(new->bytes, 0xCD, length < 4096 ? length : 4096); /* New memory is not promised to be zero. */
    if (kind == DEVICE && peer_memory)
        mmap((void *)new->address, length, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file, 0);
    *address = new->address;
    return CUDA_SUCCESS;
}

/* Frees the allocation that starts at `address`, which must be of a kind from `first` to `last`. */
static CUresult release(CUdeviceptr address, enum kind first, enum kind last) {
    struct allocation *old = find(address);
    if (!old || old->address != address || old->kind < first || old->kind > last)
        misuse("memory was freed twice, or with the wrong call");
    if (old->opened && --old->opened) return CUDA_SUCCESS;
    finish_default_stream(current());
    if (is_being_copied(old->bytes, old->length)) misuse("memory was freed while a copy uses it");
    unmap(old);
    return CUDA_SUCCESS;
}

char *reach(CUdeviceptr address, size_t length, bool *pinned) {
    struct allocation *in = find(address);
    *pinned = in && in->kind == PINNED;
    if (!in) return NULL;
    if (length > in->address + in->length - address) misuse("a copy runs past the end of its allocation");
    if (in->kind == IMPORTED && in->context != current())
        misuse("an IPC mapping is used outside its context");
    return in->bytes + (address - in->address);
}

void free_memory_of(CUcontext context) {
    for (struct allocation *at = allocations, *next; at; at = next) {
        next = at->next;
        if (at->context == context) unmap(at);
    }
}

CUresult cuMemAlloc_v2(CUdeviceptr *address, size_t length) {
    ENTER(CONTEXT);
    return allocate(DEVICE, address, length);
}

CUresult cuMemAllocManaged(CUdeviceptr *address, size_t length, unsigned flags) {
    ENTER(CONTEXT);
    return flags == CU_MEM_ATTACH_GLOBAL ? allocate(MANAGED, address, length) : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemAllocAsync(CUdeviceptr *address, size_t length, CUstream stream) {
    ENTER(CONTEXT);
    return stream ? CUDA_ERROR_NOT_SUPPORTED : allocate(POOLED, address, length);
}

CUresult cuMemHostAlloc(void **pointer, size_t length, unsigned flags) {
    ENTER(CONTEXT);
    CUdeviceptr address = 0;
    CUresult result =
        flags & ~CU_MEMHOSTALLOC_PORTABLE ? CUDA_ERROR_NOT_SUPPORTED : allocate(PINNED, &address, length);
    *pointer = (void *)address;
    return result;
}

CUresult cuMemFree_v2(CUdeviceptr address) {
    ENTER(CONTEXT);
    return release(address, DEVICE, POOLED);
}

CUresult cuMemFreeHost(void *pointer) {
    ENTER(CONTEXT);
    return release((CUdeviceptr)pointer, PINNED, PINNED);
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute *attributes, void **places,
                                CUdeviceptr address) {
    ENTER(STARTED);
    static const struct allocation unknown;
    const struct allocation *in = find(address) ?: &unknown;
    unsigned type = in == &unknown ? 0 : in->kind == PINNED ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE;
    for (unsigned i = 0; i < count; i++) {
        switch (attributes[i]) {
        case CU_POINTER_ATTRIBUTE_CONTEXT: *(CUcontext *)places[i] = in->context; break;
        case CU_POINTER_ATTRIBUTE_MEMORY_TYPE: *(unsigned *)places[i] = type; break;
        case CU_POINTER_ATTRIBUTE_SYNC_MEMOPS: *(bool *)places[i] = in->synchronous; break;
        case CU_POINTER_ATTRIBUTE_BUFFER_ID: *(unsigned long long *)places[i] = in->id; break;
        case CU_POINTER_ATTRIBUTE_IS_MANAGED: *(bool *)places[i] = in->kind == MANAGED; break;
        case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL: *(int *)places[i] = in->device; break;
        case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR: *(CUdeviceptr *)places[i] = in->address; break;
        case CU_POINTER_ATTRIBUTE_RANGE_SIZE: *(size_t *)places[i] = in->length; break;
        default: misuse("a pointer attribute that the double does not know");
        }
    }
    return CUDA_SUCCESS;
}

CUresult cuPointerSetAttribute(const void *value, CUpointer_attribute attribute, CUdeviceptr address) {
    ENTER(CONTEXT);
    struct allocation *in = find(address);
    if (!in || attribute != CU_POINTER_ATTRIBUTE_SYNC_MEMOPS) return CUDA_ERROR_INVALID_VALUE;
    if (in->kind == POOLED) return CUDA_ERROR_NOT_SUPPORTED;
    in->synchronous = *(const unsigned *)value;
    return CUDA_SUCCESS;
}

CUresult cuIpcGetMemHandle(CUipcMemHandle *handle, CUdeviceptr address) {
    ENTER(CONTEXT);
    struct allocation *in = find(address);
    struct stat status;
    if (!in || in->kind != DEVICE || fstat(in->file, &status)) return CUDA_ERROR_INVALID_VALUE;
    if (in->address != address) misuse("IPC exports take the start of an allocation");
    if (in->context != current()) return CUDA_ERROR_INVALID_CONTEXT;
    struct origin origin = {getpid(), in->file, status.st_ino, address, in->length};
    memcpy(memset(handle, 0, sizeof *handle), &origin, sizeof origin);
    return CUDA_SUCCESS;
}

CUresult cuIpcOpenMemHandle_v2(CUdeviceptr *address, CUipcMemHandle handle, unsigned flags) {
    ENTER(CONTEXT);
    struct origin origin;
    memcpy(&origin, &handle, sizeof origin);
    if (flags != CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS) return CUDA_ERROR_INVALID_VALUE;
    if (origin.process == getpid()) return CUDA_ERROR_INVALID_CONTEXT;
    for (struct allocation *at = allocations; at; at = at->next) {
        if (at->kind != IMPORTED || at->origin.process != origin.process || at->device != current()->device)
            continue;
        if (at->context != current())
            return CUDA_ERROR_INVALID_CONTEXT; /* One context a device may import. */
        if (at->origin.inode == origin.inode) return at->opened++, *address = at->address, CUDA_SUCCESS;
        if (at->origin.address < origin.address + origin.length &&
            origin.address < at->origin.address + at->length)
            return CUDA_ERROR_ALREADY_MAPPED;
    }
    char path[64];
    struct stat status;
    snprintf(path, sizeof path, "/proc/%d/fd/%d", origin.process, origin.file);
    if (stat(path, &status) || status.st_ino != origin.inode) return CUDA_ERROR_INVALID_HANDLE;
    int file = open(path, O_RDWR | O_CLOEXEC);
    if (file < 0) return CUDA_ERROR_MAP_FAILED;
    struct allocation *new = map(IMPORTED, file, origin.length);
    new->origin = origin;
    new->opened = 1;
    *address = new->address;
    return CUDA_SUCCESS;
}

CUresult cuIpcCloseMemHandle(CUdeviceptr address) {
    ENTER(CONTEXT);
    return release(address, IMPORTED, IMPORTED);
}
