// MPI_THREAD_MULTIPLE: several threads of each rank inside MPI at once.
#include <pthread.h>

#include "common.h"

enum { THREADS = 3, ROUNDS = 6 };

static void (*task)(int thread);

static pthread_barrier_t all_done;

// Open MPI can crash if a thread ends while another flushes a window that both have used.
static void *start(void *thread) {
    task((intptr_t)thread);
    pthread_barrier_wait(&all_done);
    return NULL;
}

static void in_threads(void (*body)(int thread)) {
    pthread_t threads[THREADS];
    CHECK(thread_level == MPI_THREAD_MULTIPLE);
    task = body;
    pthread_barrier_init(&all_done, NULL, THREADS);
    for (intptr_t i = 0; i < THREADS; i++) CHECK(!pthread_create(&threads[i], NULL, start, (void *)i));
    for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
    pthread_barrier_destroy(&all_done);
}

static void exchange(int thread) {
    EACH_LENGTH(length) {
        char *in = blank(length);
        MPI_Sendrecv(patterned(length, rank + thread), length, MPI_BYTE, next, thread, in, length, MPI_BYTE, previous,
                     thread, WORLD, MPI_STATUS_IGNORE);
        CHECK(has_pattern(in, length, previous + thread));
    }
}

CASE(each_exchanges_on_its_own_tag) { in_threads(exchange); }

static _Atomic int times_seen[THREADS * ROUNDS];

static void compete(int thread) {
    for (int round = 0; round < ROUNDS; round++) {
        int out = thread * ROUNDS + round, in;
        MPI_Request send;
        MPI_Message message;
        MPI_Isend(&out, 1, MPI_INT, next, 0, WORLD, &send);
        MPI_Mprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &message, MPI_STATUS_IGNORE);
        MPI_Mrecv(&in, 1, MPI_INT, &message, MPI_STATUS_IGNORE);
        MPI_Wait(&send, MPI_STATUS_IGNORE);
        CHECK(in >= 0 && in < COUNT(times_seen));
        times_seen[in]++;
    }
}

CASE(competing_probes_take_each_message_once) {
    in_threads(compete);
    for (int i = 0; i < COUNT(times_seen); i++) CHECK(times_seen[i] == 1);
}

static void wake_the_first(int thread) {
    for (int from = 1, got; thread == 0 && from < THREADS; from++) {
        MPI_Recv(&got, 1, MPI_INT, rank, from, WORLD, MPI_STATUS_IGNORE);
        CHECK(got == from);
    }
    if (thread != 0) MPI_Ssend(&thread, 1, MPI_INT, rank, thread, WORLD);
}

CASE(blocked_receive_lets_another_thread_send_to_it) { in_threads(wake_the_first); }

static MPI_Comm copies[THREADS];

static void reduce(int thread) {
    for (int round = 0; round < ROUNDS; round++) {
        int sum = thread + round;
        MPI_Allreduce(MPI_IN_PLACE, &sum, 1, MPI_INT, MPI_SUM, copies[thread]);
        CHECK(sum == (thread + round) * ranks);
    }
}

CASE(each_reduces_on_its_own_communicator) {
    for (int i = 0; i < THREADS; i++) MPI_Comm_dup(WORLD, &copies[i]);
    in_threads(reduce);
    for (int i = 0; i < THREADS; i++) MPI_Comm_free(&copies[i]);
}

static MPI_Win window;

static void put_and_read_back(int thread) {
    for (int round = 1, got; round <= ROUNDS; round++) {
        MPI_Put(&round, 1, MPI_INT, next, thread, 1, MPI_INT, window);
        MPI_Win_flush(next, window);
        MPI_Get(&got, 1, MPI_INT, next, thread, 1, MPI_INT, window);
        MPI_Win_flush(next, window);
        CHECK(got == round);
    }
}

CASE(all_use_one_window) {
    int *memory;
    window = open_window(ALLOCATED, THREADS * sizeof(int), sizeof(int), &memory);
    MPI_Win_lock_all(0, window);
    in_threads(put_and_read_back);
    MPI_Win_unlock_all(window);
    settle(window);
    for (int i = 0; i < THREADS; i++) CHECK(memory[i] == ROUNDS);
    MPI_Win_free(&window);
}
