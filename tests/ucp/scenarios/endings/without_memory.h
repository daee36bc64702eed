// Makes malloc fail in the calling process, as it does for a program that has run into `ulimit -d` or `ulimit -v`.
#pragma once
#include "kit.h"

static void *taken;
static int limited;

// Under a limit of one page the process can map nothing more, so all that is left to take is what malloc has already.
static inline void take_all_memory(int resource) {
    SYSTEM(setrlimit(limited = resource, &(struct rlimit){4 * KIB, RLIM_INFINITY}));
    // Small blocks that have been freed serve only requests of their own size.
    for (size_t size = MIB; size >= sizeof taken; size = size > 2 * KIB ? size / 2 : size - 8)
        for (void **block; (block = malloc(size)); taken = block) *block = taken;
}

static inline void give_memory_back(void) {
    for (void **block; (block = taken); free(block)) taken = *block;
    SYSTEM(setrlimit(limited, &(struct rlimit){RLIM_INFINITY, RLIM_INFINITY}));
}

// Sets the limit so that the process can map only that much more.
static inline void leave_only(long bytes, int resource) {
    FILE *status = fopen("/proc/self/status", "r");
    long used = 0;
    for (char line[256]; fgets(line, sizeof line, status);) sscanf(line, resource == RLIMIT_DATA ? "VmData: %ld" : "VmSize: %ld", &used);
    fclose(status);
    EXPECT(used > 0, "set-up: /proc/self/status lacks the size");
    SYSTEM(setrlimit(resource, &(struct rlimit){used * KIB + bytes, RLIM_INFINITY}));
}
