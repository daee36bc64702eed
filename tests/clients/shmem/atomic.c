// Atomics of both widths, locks, and the collectives that are built on them.
#include <shmem.h>

#include "case.h"

enum { ROUNDS = 5 };

#define APPLY_EVERY_OPERATION(word)                                   \
    do {                                                              \
        shmem_atomic_set(word, 12, next);                             \
        shmem_fence();                                                \
        CHECK(shmem_atomic_fetch_add(word, 3, next) == 12);           \
        CHECK(shmem_atomic_fetch_and(word, 6, next) == 15);           \
        CHECK(shmem_atomic_fetch_or(word, 9, next) == 6);             \
        CHECK(shmem_atomic_fetch_xor(word, 5, next) == 15);           \
        CHECK(shmem_atomic_compare_swap(word, 11, 1, next) == 10);    \
        CHECK(shmem_atomic_compare_swap(word, 10, 20, next) == 10);   \
        CHECK(shmem_atomic_swap(word, 7, next) == 20);                \
        shmem_atomic_xor(word, 2, next);                              \
        shmem_quiet();                                                \
        CHECK(shmem_atomic_fetch(word, next) == 5);                   \
    } while (0)

CASE(every_operation_on_both_widths) {
    static unsigned narrow;
    unsigned long *wide = shmem_malloc(sizeof *wide);
    APPLY_EVERY_OPERATION(&narrow);
    APPLY_EVERY_OPERATION(wide);
    shmem_free(wide);
}

CASE(contended_counter_gives_each_ticket_once) {
    static long drawn;
    long *counter = shmem_calloc(1, sizeof *counter);
    shmem_barrier_all();
    for (int round = 0; round < ROUNDS; round++)
        shmem_long_atomic_add(&drawn, 1L << shmem_long_atomic_fetch_inc(counter, 0), 0);
    shmem_barrier_all();
    CHECK(shmem_long_g(&drawn, 0) == (1L << ROUNDS * ranks) - 1);
    shmem_free(counter);
}

CASE(lock_guards_a_counter) {
    static long lock, counter;
    for (int round = 0; round < ROUNDS; round++) {
        shmem_set_lock(&lock);
        shmem_long_p(&counter, shmem_long_g(&counter, 0) + 1, 0);
        shmem_quiet();
        shmem_clear_lock(&lock);
    }
    shmem_barrier_all();
    CHECK(shmem_long_g(&counter, 0) == ROUNDS * ranks);
}

CASE(collectives) {
    static long sync[3][SHMEM_SYNC_SIZE], work[SHMEM_REDUCE_MIN_WRKDATA_SIZE + 1], mine, sum, copy, all[64];
    for (int i = 0; i < SHMEM_SYNC_SIZE; i++) sync[0][i] = sync[1][i] = sync[2][i] = SHMEM_SYNC_VALUE;
    mine = rank + 1;
    shmem_barrier_all();
    shmem_long_sum_to_all(&sum, &mine, 1, 0, 0, ranks, work, sync[0]);
    shmem_broadcast64(&copy, &mine, 1, 1, 0, 0, ranks, sync[1]);
    shmem_fcollect64(all, &mine, 1, 0, 0, ranks, sync[2]);
    CHECK(sum == ranks * (ranks + 1) / 2 && (rank == 1 || copy == 2));
    for (int i = 0; i < ranks; i++) CHECK(all[i] == i + 1);
}
