/* Virtual memory management: physical allocations that the application maps into reserved addresses. */
#include "double.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

enum { GRANULE = 2 << 20, NO_ACCESS = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE };

static struct mapping *mappings;

struct mapping *find_mapping(CUdeviceptr address) {
    struct mapping *at = mappings;
    while (at && address - at->address >= at->physical->length) at = at->next;
    return at;
}

static CUdeviceptr end_of(const struct mapping *mapping) { return mapping->address + mapping->physical->length; }

void check_mapped(CUdeviceptr address, size_t length) {
    for (CUdeviceptr at = address; at < address + length; at = end_of(find_mapping(at))) {
        if (!find_mapping(at)) misuse("a copy touches reserved addresses at which nothing is mapped");
        if (!(find_mapping(at)->accessors & 1u << current()->device))
            misuse("a copy touches mapped memory to which its GPU was given no access");
    }
}

static CUmemGenericAllocationHandle new_physical(struct physical physical) {
    physical.id = new_id();
    physical.references = 1;
    live_objects++;
    open_imports += physical.imported;
    return (uintptr_t)memcpy(malloc(sizeof physical), &physical, sizeof physical);
}

/* A physical allocation's record is never freed, so that using it too late is caught. */
static struct physical *physical_of(CUmemGenericAllocationHandle handle) {
    struct physical *physical = (struct physical *)handle;
    if (!physical->references) misuse("a released allocation handle was used");
    return physical;
}

static void dereference(struct physical *physical) {
    if (--physical->references) return;
    live_objects--;
    open_imports -= physical->imported;
    close(physical->file);
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t length, const CUmemAllocationProp *properties,
                     unsigned long long flags) {
    ENTER(STARTED);
    if (!length || length % GRANULE || flags || check_device(properties->location.id)) return CUDA_ERROR_INVALID_VALUE;
    int gpu = gpu_of(properties->location.id);
    *handle = new_physical((struct physical){.file = create_file(length, gpu),
                                             .gpu = gpu,
                                             .length = length,
                                             .handle_types = properties->requestedHandleTypes});
    return CUDA_SUCCESS;
}

CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle *handle, void *address) {
    ENTER(STARTED);
    struct mapping *in = find_mapping((CUdeviceptr)address);
    if (!in) return CUDA_ERROR_INVALID_VALUE;
    in->physical->references++;
    *handle = (uintptr_t)in->physical;
    return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
    ENTER(STARTED);
    dereference(physical_of(handle));
    return CUDA_SUCCESS;
}

CUresult cuMemExportToShareableHandle(void *shareable, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType type, unsigned long long flags) {
    ENTER(STARTED);
    struct physical *physical = physical_of(handle);
    if (flags || !(physical->handle_types & type)) return CUDA_ERROR_INVALID_VALUE;
    if (type == CU_MEM_HANDLE_TYPE_FABRIC) {
        struct origin origin = origin_of(physical->file, 0, physical->length);
        memcpy(memset(shareable, 0, 64), &origin, sizeof origin);
    } else {
        *(int *)shareable = fcntl(physical->file, F_DUPFD_CLOEXEC, 0);
    }
    return CUDA_SUCCESS;
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle *handle, void *shareable,
                                        CUmemAllocationHandleType type) {
    ENTER(STARTED);
    struct origin origin;
    int file = type == CU_MEM_HANDLE_TYPE_FABRIC ? open_origin(*(struct origin *)memcpy(&origin, shareable, sizeof origin))
                                                 : fcntl((intptr_t)shareable, F_DUPFD_CLOEXEC, 0);
    if (file < 0) return CUDA_ERROR_INVALID_VALUE;
    *handle = new_physical((struct physical){
        .file = file, .gpu = read_trailer(file).gpu, .length = lseek(file, 0, SEEK_END) - PAGE, .imported = true});
    return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr *address, size_t length, size_t alignment, CUdeviceptr hint,
                             unsigned long long flags) {
    ENTER(STARTED);
    if (!length || length % PAGE || alignment & (alignment - 1) || hint || flags) return CUDA_ERROR_INVALID_VALUE;
    if (!(*address = place(length, alignment > GRANULE ? alignment : GRANULE))) return CUDA_ERROR_OUT_OF_MEMORY;
    insert((struct allocation){
        .kind = RESERVED, .address = *address, .length = length, .bytes = mmap(NULL, length, PROT_NONE, NO_ACCESS, -1, 0)});
    return CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr address, size_t length) {
    ENTER(STARTED);
    struct allocation *old = find(address);
    if (!old || old->kind != RESERVED || old->address != address || old->length != length)
        misuse("addresses were freed otherwise than they were reserved");
    for (struct mapping *at = mappings; at; at = at->next)
        if (at->address - address < length) misuse("addresses were freed while memory is mapped there");
    discard(old);
    return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr address, size_t length, size_t offset, CUmemGenericAllocationHandle handle,
                  unsigned long long flags) {
    ENTER(STARTED);
    struct allocation *in = find(address);
    struct physical *physical = physical_of(handle);
    if (!in || in->kind != RESERVED || length > in->address + in->length - address) return CUDA_ERROR_INVALID_VALUE;
    if (address % GRANULE || offset || flags || find_mapping(address)) return CUDA_ERROR_INVALID_VALUE;
    if (length != physical->length) return CUDA_ERROR_NOT_SUPPORTED;
    mmap(in->bytes + (address - in->address), length, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, physical->file, 0);
    struct mapping new = {.next = mappings, .address = address, .id = new_id(), .physical = physical};
    *(mappings = malloc(sizeof new)) = new;
    physical->references++;
    return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr address, size_t length) {
    ENTER(STARTED);
    struct mapping *old = find_mapping(address), **link = &mappings;
    if (!old || old->address != address || old->physical->length != length)
        misuse("memory was unmapped otherwise than it was mapped");
    char *bytes = find(address)->bytes + (address - find(address)->address);
    if (is_being_copied(bytes, length)) misuse("memory was unmapped while a copy uses it");
    mmap(bytes, length, PROT_NONE, NO_ACCESS | MAP_FIXED, -1, 0);
    while (*link != old) link = &(*link)->next;
    *link = old->next;
    dereference(old->physical);
    free(old);
    return CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr address, size_t length, const CUmemAccessDesc *access, size_t count) {
    ENTER(STARTED);
    if (count != 1 || access->location.type != CU_MEM_LOCATION_TYPE_DEVICE ||
        access->flags != CU_MEM_ACCESS_FLAGS_PROT_READWRITE)
        return CUDA_ERROR_NOT_SUPPORTED;
    for (CUdeviceptr at = address; at < address + length; at = end_of(find_mapping(at))) {
        struct mapping *mapping = find_mapping(at);
        if (!mapping || mapping->address != at) return CUDA_ERROR_INVALID_VALUE;
        if (check_device(access->location.id) || !reaches(access->location.id, mapping->physical->gpu))
            return CUDA_ERROR_INVALID_DEVICE;
        mapping->accessors |= 1u << access->location.id;
    }
    return CUDA_SUCCESS;
}
