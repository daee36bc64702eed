// Put and get, on the symmetric heap and on the program's own data, and what orders them.
#include <shmem.h>

#include "case.h"

static void put_and_get(char *memory) {
    EACH_LENGTH(length) {
        char *out = patterned(length, rank), *in = blank(length);
        shmem_putmem(memory + 1, out, length, next);
        memset(out, 0, length);
        shmem_barrier_all();
        CHECK(has_pattern(memory + 1, length, previous) && memory[0] == 0 && memory[1 + length] == 0);
        shmem_getmem(in, memory + 1, length, next);
        CHECK(has_pattern(in, length, rank));
        shmem_barrier_all();
    }
}

CASE(heap) {
    char *memory = shmem_calloc(LONGEST + 2, 1);
    shmem_barrier_all();
    put_and_get(memory);
    shmem_free(memory);
}

CASE(static_data) {
    static char memory[LONGEST + 2];
    put_and_get(memory);
}

CASE(strided) {
    static int spread[20];
    int out[10], in[10];
    for (int i = 0; i < 10; i++) out[i] = rank + i;
    shmem_int_iput(spread, out, 2, 1, 10, next);
    shmem_barrier_all();
    shmem_int_iget(in, spread, 1, 2, 10, next);
    for (int i = 0; i < 10; i++) CHECK(spread[2 * i] == previous + i && spread[2 * i + 1] == 0 && in[i] == out[i]);
}

CASE(fence_keeps_a_flag_behind_its_data) {
    static long flag;
    char *memory = shmem_malloc(LONGEST);
    for (long round = 1; round <= 3; round++) {
        shmem_putmem_nbi(memory, patterned(LONGEST, round), LONGEST, next);
        shmem_fence();
        shmem_long_p(&flag, round, next);
        shmem_long_wait_until(&flag, SHMEM_CMP_EQ, round);
        CHECK(has_pattern(memory, LONGEST, round));
        shmem_barrier_all();
    }
    shmem_free(memory);
}

CASE(pointer_reaches_the_heap_over_shared_memory) {
    const char *transports = getenv("UCX_TLS");
    int *word = shmem_malloc(sizeof *word);
    *word = rank;
    shmem_barrier_all();
    int *theirs = shmem_ptr(word, partner);
    if (transports && strstr(transports, "sm")) CHECK(theirs && *theirs == partner);
    else CHECK(!theirs);
    shmem_free(word);
}

CASE(bulk) {
    char *memory = shmem_malloc(BULK), *in = blank(BULK);
    shmem_putmem_nbi(memory, patterned(BULK, rank), BULK, partner);
    shmem_quiet();
    shmem_getmem_nbi(in, memory, BULK, partner);
    shmem_quiet();
    CHECK(has_pattern(in, BULK, rank));
    shmem_free(memory);
}
