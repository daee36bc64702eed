/* A stand-in for libcuda.so.1, strict wherever the real driver is or may be:
 *
 * - It has four GPUs, which CUDA_VISIBLE_DEVICES selects and renumbers. Only 0 and 1, and 2 and 3, reach each other.
 * - The CPU faults on device memory, and on managed memory too, as it may while a kernel runs.
 * - A copy is made as late as the API allows, and streams end in no order. A "synchronous" copy returns early unless
 *   its allocation or its context has the flag against that.
 * - Calls need a current context, and streams and events work only in their own.
 * - IPC handles work between processes, and only for cuMemAlloc's memory. Mapped memory is shared only as its creator
 *   has allowed, and a pointer's range is its whole reservation.
 * - Memory that is freed while a peer has it open is counted, and reads as zeros there.
 * - A freed address is the next to be handed out, and a reset context keeps its handle.
 * - What the documentation leaves undefined, or says may block unasked, aborts with a message.
 *
 * Tests steer and observe it through the double_* functions of control.c. One lock guards all state. */
#pragma once
#define _GNU_SOURCE
#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/types.h>

#include "driver.h"

enum { GPUS = 4, PAGE = 4096 };

struct CUctx_st {
    bool alive;
    CUdevice device;
    int retained;
    unsigned flags;
    unsigned long long id;
};

/* The bytes of device memory lie in a memfd, and this in the page after them, where every process sees it. */
struct trailer {
    int gpu;
    _Atomic int importers;
};

/* What a handle holds. Another process opens the memfd through /proc. */
struct origin {
    int process, file;
    ino_t inode;
    CUdeviceptr address;
    size_t length;
};

enum kind { DEVICE, MANAGED, POOLED, PINNED, REGISTERED, IMPORTED, RESERVED };

struct allocation {
    struct allocation *next; /* In address order. */
    enum kind kind;
    CUcontext context; /* None for pooled memory and reservations. */
    CUdevice device;
    unsigned long long id;
    CUdeviceptr address;
    size_t length;
    char *bytes; /* Where the double reaches them. The address that is handed out stays inaccessible. */
    int file, opened;
    bool synchronous;
    struct origin origin;
};

/* A part of a reservation, with the physical allocation that is mapped there. */
struct mapping {
    struct mapping *next;
    CUdeviceptr address;
    unsigned long long id;
    unsigned accessors; /* A bit for each device. */
    struct physical {
        int file, gpu, references;
        size_t length;
        unsigned long long id, handle_types;
        bool imported;
    } *physical;
};

/* Opens every entry point: takes the lock until it returns, counts the call, and returns early with an
 * injected failure or if what it `needs` is missing. */
enum needs { NOTHING, STARTED, CONTEXT };
#define ENTER(needs)                                                           \
    __attribute__((cleanup(leave))) CUresult refusal = enter(__func__, needs); \
    if (refusal) return refusal

#pragma GCC visibility push(hidden)

/* control.c */
CUresult enter(const char *call, enum needs needs);
void leave(CUresult *unused);
_Noreturn void misuse(const char *what);
bool is_failing(const char *call);
unsigned long long new_id(void);
extern pthread_mutex_t lock;
extern pthread_cond_t changed;
extern bool stalled, peer_memory, dma_buf;
extern long live_objects, pinned_bytes, copied_on_gpu, open_imports, freed_while_open, busy_streams;

/* context.c */
extern bool started;
CUcontext current(void);
bool relaxed(void);
CUresult check_device(CUdevice device);
int gpu_of(CUdevice device);
CUdevice device_of(int gpu);
bool reaches(CUdevice device, int gpu);

/* memory.c */
struct allocation *find(CUdeviceptr address);
CUdeviceptr place(size_t length, size_t alignment);
struct allocation *insert(struct allocation new);
void discard(struct allocation *old);
int create_file(size_t length, int gpu);
char *map_file(int file, size_t length);
struct trailer *trailer_of(const struct allocation *allocation);
CUresult release(CUdeviceptr address, enum kind first, enum kind last);
/* Where the double reaches the bytes of a range, or null if the driver does not know its start. */
char *reach(CUdeviceptr address, size_t length, bool *pinned);
void free_memory_of(CUcontext context);
extern struct allocation *allocations;

/* mapped.c */
struct mapping *find_mapping(CUdeviceptr address);
void check_mapped(CUdeviceptr address, size_t length);

/* sharing.c */
struct origin origin_of(int file, CUdeviceptr address, size_t length);
int open_origin(struct origin origin);
struct trailer read_trailer(int file);

/* stream.c */
bool is_being_copied(const char *bytes, size_t length);
void finish_default_stream(CUcontext context);
void finish_synchronous_calls(const char *bytes, size_t length);
void destroy_streams_of(CUcontext context);

#pragma GCC visibility pop
