// Makes malloc fail in the calling process, as it does for a program that has run into `ulimit -d` or `ulimit -v`.
#pragma once
#include "kit.h"

static void *taken;
static int limited;

// Under a limit of one page the process can map nothing more, so all that is left to take is what malloc has already.
static void take_all_memory(int resource) {
    SYSTEM(setrlimit(limited = resource, &(struct rlimit){4 * KIB, RLIM_INFINITY}));
    // Small blocks that have been freed serve only requests of their own size.
    for (size_t size = MIB; size >= sizeof taken; size = size > 2 * KIB ? size / 2 : size - 8)
        for (void **block; (block = malloc(size)); taken = block) *block = taken;
}

static void give_memory_back(void) {
    for (void **block; (block = taken); free(block)) taken = *block;
    SYSTEM(setrlimit(limited, &(struct rlimit){RLIM_INFINITY, RLIM_INFINITY}));
}
