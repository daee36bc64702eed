/* A stand-in for libcuda.so.1 with two GPUs, strict wherever the real driver is or may be:
 *
 * - The CPU faults on device memory, and on managed memory too, as it may while a kernel runs.
 * - A copy is made as late as the API allows, and its event is never ready when first asked.
 * - Calls need a current context, and streams and events work only in their own.
 * - IPC works between processes, and is refused within one and for managed and pooled memory.
 * - A freed address is the next to be handed out, and a reset context keeps its handle.
 * - What the documentation leaves undefined, or says may block unasked, aborts with a message.
 *
 * Tests steer and observe it through the double_* functions of control.c. One lock guards all state. */
#pragma once
#define _GNU_SOURCE
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "driver.h"

enum { GPUS = 2 };

struct CUctx_st {
    bool alive;
    CUdevice device;
    int retained;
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
extern bool stalled, peer_memory;
extern long live_objects, pinned_bytes, copied_on_gpu;

/* context.c */
extern bool started;
CUcontext current(void);
bool relaxed(void);

/* memory.c: where the double reaches the bytes of a range, or null if the driver does not know its start. */
char *reach(CUdeviceptr address, size_t length, bool *pinned);
void free_memory_of(CUcontext context);

/* stream.c */
bool is_being_copied(const char *bytes, size_t length);
void finish_default_stream(CUcontext context);
void destroy_streams_of(CUcontext context);

#pragma GCC visibility pop
