/* Handles by which other processes and RDMA devices reach an allocation. */
#include "double.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

struct origin origin_of(int file, CUdeviceptr address, size_t length) {
    struct stat status;
    fstat(file, &status);
    return (struct origin){getpid(), file, status.st_ino, address, length};
}

/* Fails if the memory has been freed. */
int open_origin(struct origin origin) {
    char path[64];
    struct stat status;
    snprintf(path, sizeof path, "/proc/%d/fd/%d", origin.process, origin.file);
    return stat(path, &status) || status.st_ino != origin.inode ? -1 : open(path, O_RDWR | O_CLOEXEC);
}

struct trailer read_trailer(int file) {
    struct trailer trailer;
    if (pread(file, &trailer, sizeof trailer, lseek(file, 0, SEEK_END) - PAGE) != sizeof trailer)
        misuse("a descriptor that the driver did not make was imported");
    return trailer;
}

CUresult cuIpcGetMemHandle(CUipcMemHandle *handle, CUdeviceptr address) {
    ENTER(CONTEXT);
    struct allocation *in = find(address);
    if (!in || in->kind != DEVICE) return CUDA_ERROR_INVALID_VALUE;
    if (in->address != address) misuse("IPC exports take the start of an allocation");
    if (in->context != current()) return CUDA_ERROR_INVALID_CONTEXT;
    struct origin origin = origin_of(in->file, address, in->length);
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
    int file = open_origin(origin);
    if (file < 0) return CUDA_ERROR_INVALID_HANDLE;
    if (!reaches(current()->device, read_trailer(file).gpu)) return close(file), CUDA_ERROR_PEER_ACCESS_UNSUPPORTED;
    *address = place(origin.length, PAGE);
    trailer_of(insert((struct allocation){.kind = IMPORTED,
                                          .context = current(),
                                          .device = current()->device,
                                          .address = *address,
                                          .length = origin.length,
                                          .bytes = map_file(file, origin.length),
                                          .file = file,
                                          .opened = 1,
                                          .origin = origin}))
        ->importers++;
    open_imports++;
    return CUDA_SUCCESS;
}

CUresult cuIpcCloseMemHandle(CUdeviceptr address) {
    ENTER(CONTEXT);
    return release(address, IMPORTED, IMPORTED);
}

/* The descriptor is no DMA-BUF. It is a memfd that holds the address at which the double has the range's bytes. */
CUresult cuMemGetHandleForAddressRange(void *handle, CUdeviceptr address, size_t length, CUmemRangeHandleType type,
                                       unsigned long long flags) {
    ENTER(CONTEXT);
    struct allocation *in = find(address);
    if (!dma_buf) misuse("a DMA-BUF was asked of a GPU that has said that it makes none");
    if (!in || (in->kind != DEVICE && in->kind != RESERVED) || type != CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD || flags)
        return CUDA_ERROR_INVALID_VALUE;
    if (address % PAGE || length % PAGE || address + length >= in->address + in->length + PAGE)
        return CUDA_ERROR_INVALID_VALUE;
    if (in->kind == RESERVED) check_mapped(address, length);
    const size_t range[] = {(size_t)in->bytes + (address - in->address), length};
    int file = *(int *)handle = create_file(sizeof range, 0);
    return pwrite(file, range, sizeof range, 0) < 0 ? CUDA_ERROR_OUT_OF_MEMORY : CUDA_SUCCESS;
}
