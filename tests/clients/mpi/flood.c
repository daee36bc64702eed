// All ranks send more than their partners hold of unmatched data, which `main` has limited to 1 MiB.
#include "common.h"

enum { MESSAGES = 256, SIZE = 8000 };

static void in_a_flood(void (*meanwhile)(void)) {
    MPI_Request sends[MESSAGES];
    char *in = blank(SIZE);
    for (int i = 0; i < MESSAGES; i++) MPI_Isend(patterned(SIZE, i), SIZE, MPI_BYTE, partner, i, WORLD, &sends[i]);
    MPI_Barrier(WORLD);
    if (meanwhile) meanwhile();
    MPI_Recv(in, SIZE, MPI_BYTE, partner, MESSAGES - 1, WORLD, MPI_STATUS_IGNORE);
    CHECK(has_pattern(in, SIZE, MESSAGES - 1));
    for (int i = 0; i < MESSAGES - 1; i++) {
        MPI_Recv(in, SIZE, MPI_BYTE, partner, MPI_ANY_TAG, WORLD, MPI_STATUS_IGNORE);
        CHECK(has_pattern(in, SIZE, i));
    }
    MPI_Waitall(MESSAGES, sends, (MPI_Status[MESSAGES]){0});
}

CASE(newest_message_is_received_first) { in_a_flood(NULL); }

// MPICH sends these as active messages, which are held back too.
static void use_a_window(void) {
    int *memory, five = 5, seven = 7, twelve = 12, old[3];
    MPI_Win window = open_window(CREATED, sizeof(int), sizeof(int), &memory);
    MPI_Win_lock(MPI_LOCK_EXCLUSIVE, partner, 0, window);
    MPI_Accumulate(&five, 1, MPI_INT, partner, 0, 1, MPI_INT, MPI_REPLACE, window);
    MPI_Fetch_and_op(&seven, &old[0], MPI_INT, partner, 0, MPI_SUM, window);
    MPI_Win_flush(partner, window);
    MPI_Compare_and_swap(&rank, &twelve, &old[1], MPI_INT, partner, 0, window);
    MPI_Win_flush(partner, window);
    MPI_Get_accumulate(NULL, 0, MPI_INT, &old[2], 1, MPI_INT, partner, 0, 1, MPI_INT, MPI_NO_OP, window);
    MPI_Win_unlock(partner, window);
    CHECK(old[0] == 5 && old[1] == 12 && old[2] == rank);
    MPI_Win_free(&window);
}

CASE(windows_work_meanwhile) { in_a_flood(use_a_window); }
