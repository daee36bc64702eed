/* Allocations, and what a pointer is. */
#include "double.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

struct allocation *allocations;

static const size_t SPACE = (size_t)16 << 30;

static size_t round_up(size_t value, size_t step) { return (value + step - 1) / step * step; }

static bool is_host(enum kind kind) { return kind == PINNED || kind == REGISTERED; }

struct allocation *find(CUdeviceptr address) {
    struct allocation *at = allocations;
    while (at && address - at->address >= at->length) at = at->next;
    return at;
}

/* The lowest free address with room for `length` bytes, or zero. */
CUdeviceptr place(size_t length, size_t alignment) {
    static CUdeviceptr space;
    if (!space)
        space = (CUdeviceptr)mmap(NULL, SPACE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    CUdeviceptr address = round_up(space, alignment);
    for (struct allocation *at = allocations; at; at = at->next) {
        if (is_host(at->kind)) continue;
        if (at->address >= address && at->address - address >= length) break;
        address = round_up(at->address + at->length, alignment);
    }
    return length <= space + SPACE - address ? address : 0;
}

struct allocation *insert(struct allocation new) {
    struct allocation **link = &allocations;
    while (*link && (*link)->address < new.address) link = &(*link)->next;
    new.next = *link;
    new.id = new_id();
    *(*link = malloc(sizeof new)) = new;
    live_objects++;
    return *link;
}

int create_file(size_t length, int gpu) {
    struct trailer trailer = {.gpu = gpu};
    int file = memfd_create("CUDA double", MFD_CLOEXEC);
    length = round_up(length, PAGE);
    if (file < 0 || ftruncate(file, length + PAGE) || pwrite(file, &trailer, sizeof trailer, length) < 0)
        misuse("cannot make a memfd");
    return file;
}

char *map_file(int file, size_t length) {
    char *bytes = mmap(NULL, length + PAGE, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (bytes == MAP_FAILED) misuse("cannot map an allocation");
    return bytes;
}

struct trailer *trailer_of(const struct allocation *allocation) {
    return (struct trailer *)(allocation->bytes + round_up(allocation->length, PAGE));
}

void discard(struct allocation *old) {
    struct allocation **link = &allocations;
    while (*link != old) link = &(*link)->next;
    *link = old->next;
    live_objects--;
    if (old->kind == PINNED) pinned_bytes -= old->length;
    if (old->kind == IMPORTED) open_imports--, trailer_of(old)->importers--;
    if (old->kind == DEVICE && trailer_of(old)->importers) {
        freed_while_open++;
        fallocate(old->file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, old->length);
    }
    if (old->kind == DEVICE && peer_memory)
        mmap((void *)old->address, old->length, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
    if (old->kind == RESERVED) {
        munmap(old->bytes, old->length);
    } else if (old->kind != REGISTERED) {
        munmap(old->bytes, old->length + PAGE);
        close(old->file);
    }
    free(old);
}

static CUresult allocate(enum kind kind, CUdeviceptr *address, size_t length) {
    if (!length) return CUDA_ERROR_INVALID_VALUE;
    if (!place(length, PAGE)) return CUDA_ERROR_OUT_OF_MEMORY;
    int file = create_file(length, gpu_of(current()->device));
    char *bytes = map_file(file, length);
    *address = kind == PINNED ? (CUdeviceptr)bytes : place(length, PAGE);
    insert((struct allocation){.kind = kind,
                               .context = kind == POOLED ? NULL : current(),
                               .device = current()->device,
                               .address = *address,
                               .length = length,
                               .bytes = bytes,
                               .file = file});
    memset(bytes, 0xCD, length < PAGE ? length : PAGE); /* New memory is not promised to be zero. */
    if (kind == PINNED) pinned_bytes += length;
    if (kind == DEVICE && peer_memory)
        mmap((void *)*address, length, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file, 0);
    return CUDA_SUCCESS;
}

/* Frees the allocation that starts at `address`, which must be of a kind from `first` to `last`. */
CUresult release(CUdeviceptr address, enum kind first, enum kind last) {
    struct allocation *old = find(address);
    if (!old || old->address != address || old->kind < first || old->kind > last)
        misuse("memory was freed twice, or with the wrong call");
    if (old->opened && --old->opened) return CUDA_SUCCESS;
    finish_default_stream(current());
    if (is_being_copied(old->bytes, old->length)) misuse("memory was freed while a copy uses it");
    discard(old);
    return CUDA_SUCCESS;
}

char *reach(CUdeviceptr address, size_t length, bool *pinned) {
    struct allocation *in = find(address);
    *pinned = in && is_host(in->kind);
    if (!in) return NULL;
    if (length > in->address + in->length - address) misuse("a copy runs past the end of its allocation");
    if (in->kind == IMPORTED && in->context != current())
        misuse("an IPC mapping is used outside its context");
    if (in->kind == RESERVED) check_mapped(address, length);
    return in->bytes + (address - in->address);
}

void free_memory_of(CUcontext context) {
    for (struct allocation *at = allocations, *next; at; at = next) {
        next = at->next;
        if (at->context == context) discard(at);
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

CUresult cuMemHostRegister_v2(void *pointer, size_t length, unsigned flags) {
    ENTER(CONTEXT);
    if (flags != CU_MEMHOSTREGISTER_DEVICEMAP || find((CUdeviceptr)pointer)) return CUDA_ERROR_INVALID_VALUE;
    insert((struct allocation){.kind = REGISTERED,
                               .context = current(),
                               .address = (CUdeviceptr)pointer,
                               .length = length,
                               .bytes = pointer});
    return CUDA_SUCCESS;
}

CUresult cuMemHostGetDevicePointer_v2(CUdeviceptr *address, void *pointer, unsigned flags) {
    ENTER(CONTEXT);
    struct allocation *in = find(*address = (CUdeviceptr)pointer);
    return in && is_host(in->kind) && !flags ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemHostUnregister(void *pointer) {
    ENTER(CONTEXT);
    return release((CUdeviceptr)pointer, REGISTERED, REGISTERED);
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
    const struct mapping *mapping = find_mapping(address);
    bool exists = in != &unknown && (in->kind != RESERVED || mapping);
    for (unsigned i = 0; i < count; i++) {
#define GIVE(name, type, value) case CU_POINTER_ATTRIBUTE_##name: *(type *)places[i] = value; break
        switch (attributes[i]) {
            GIVE(CONTEXT, CUcontext, in->context);
            GIVE(MEMORY_TYPE, unsigned, !exists ? 0 : is_host(in->kind) ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE);
            GIVE(SYNC_MEMOPS, bool, in->synchronous);
            GIVE(BUFFER_ID, unsigned long long, mapping ? mapping->id : exists ? in->id : 0);
            GIVE(IS_MANAGED, bool, in->kind == MANAGED);
            GIVE(DEVICE_ORDINAL, int, mapping ? device_of(mapping->physical->gpu) : in->device);
            GIVE(IS_LEGACY_CUDA_IPC_CAPABLE, bool, exists && in->kind == DEVICE);
            GIVE(RANGE_START_ADDR, CUdeviceptr, in->address);
            GIVE(RANGE_SIZE, size_t, in->length);
            GIVE(ALLOWED_HANDLE_TYPES, unsigned long long, mapping ? mapping->physical->handle_types : 0);
            GIVE(MEMPOOL_HANDLE, const void *, in->kind == POOLED ? &allocations : NULL);
            GIVE(MAPPING_SIZE, size_t, mapping ? mapping->physical->length : in->length);
            GIVE(MAPPING_BASE_ADDR, CUdeviceptr, mapping ? mapping->address : in->address);
            GIVE(MEMORY_BLOCK_ID, unsigned long long, mapping ? mapping->physical->id : in->id);
        default: misuse("a pointer attribute that the double does not know");
        }
    }
    return CUDA_SUCCESS;
}

CUresult cuPointerSetAttribute(const void *value, CUpointer_attribute attribute, CUdeviceptr address) {
    ENTER(CONTEXT);
    struct allocation *in = find(address);
    if (!in || attribute != CU_POINTER_ATTRIBUTE_SYNC_MEMOPS) return CUDA_ERROR_INVALID_VALUE;
    if (in->kind != DEVICE) return CUDA_ERROR_NOT_SUPPORTED;
    in->synchronous = *(const unsigned *)value;
    finish_synchronous_calls(in->bytes, in->length);
    return CUDA_SUCCESS;
}
