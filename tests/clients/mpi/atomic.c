// Accumulates and atomics on windows, with all ranks contending for the same words.
#include "common.h"

enum { ROUNDS = 4 };

CASE(accumulates_add_up) {
    enum { NUMBERS = 20000 };
    double *out = blank(NUMBERS * sizeof *out), *memory;
    for (int i = 0; i < NUMBERS; i++) out[i] = i;
    EACH_KIND(kind) {
        MPI_Win window = open_window(kind, NUMBERS * sizeof *out, sizeof *out, &memory);
        MPI_Win_fence(0, window);
        MPI_Accumulate(out, NUMBERS, MPI_DOUBLE, 0, 0, NUMBERS, MPI_DOUBLE, MPI_SUM, window);
        MPI_Win_fence(0, window);
        for (int i = 0; i < NUMBERS; i++) CHECK(memory[i] == (rank == 0 ? ranks * i : 0));
        MPI_Win_free(&window);
    }
}

CASE(accumulates_of_one_origin_keep_their_order) {
    static const struct { MPI_Op operation; int64_t operand, before; } steps[] = {
        {MPI_REPLACE, 12, 0}, {MPI_SUM, 3, 12},  {MPI_BAND, 6, 15}, {MPI_BOR, 9, 6},
        {MPI_BXOR, 5, 15},    {MPI_PROD, 3, 10}, {MPI_MIN, 7, 30},  {MPI_NO_OP, 0, 7},
    };
    EACH_KIND(kind) {
        int64_t *word, before[COUNT(steps)];
        MPI_Win window = open_window(kind, sizeof *word, sizeof *word, &word);
        MPI_Win_lock(MPI_LOCK_SHARED, next, 0, window);
        for (int i = 0; i < COUNT(steps); i++)
            MPI_Get_accumulate(&steps[i].operand, 1, MPI_INT64_T, &before[i], 1, MPI_INT64_T, next, 0, 1, MPI_INT64_T,
                               steps[i].operation, window);
        MPI_Win_unlock(next, window);
        for (int i = 0; i < COUNT(steps); i++) CHECK(before[i] == steps[i].before);
        MPI_Win_free(&window);
    }
}

// Every rank draws tickets from a counter on rank 0. The 32-bit one must leave its neighbour alone.
CASE(fetch_and_add_gives_each_ticket_once) {
    EACH_KIND(kind) {
        struct { int64_t wide; int32_t narrow, neighbour; } *counters, one = {1, 1, 0}, ticket;
        uint64_t drawn[2] = {0};
        MPI_Win window = open_window(kind, sizeof one, 4, &counters);
        MPI_Win_lock_all(0, window);
        for (int round = 0; round < ROUNDS; round++) {
            MPI_Fetch_and_op(&one.wide, &ticket.wide, MPI_INT64_T, 0, 0, MPI_SUM, window);
            MPI_Fetch_and_op(&one.narrow, &ticket.narrow, MPI_INT32_T, 0, 2, MPI_SUM, window);
            MPI_Win_flush(0, window);
            drawn[0] += 1ull << ticket.wide, drawn[1] += 1ull << ticket.narrow;
        }
        MPI_Win_unlock_all(window);
        MPI_Allreduce(MPI_IN_PLACE, drawn, 2, MPI_UINT64_T, MPI_SUM, WORLD);
        settle(window);
        CHECK(drawn[0] == (1ull << ROUNDS * ranks) - 1 && drawn[1] == drawn[0] && counters->neighbour == 0);
        MPI_Win_free(&window);
    }
}

CASE(compare_and_swap_has_one_winner) {
    EACH_KIND(kind) {
        int64_t *word, nobody = 0, claim = rank + 1, found;
        MPI_Win window = open_window(kind, sizeof *word, sizeof *word, &word);
        MPI_Win_lock(MPI_LOCK_SHARED, 0, 0, window);
        MPI_Compare_and_swap(&claim, &nobody, &found, MPI_INT64_T, 0, 0, window);
        MPI_Win_unlock(0, window);
        settle(window);
        int64_t winner = *word;
        MPI_Bcast(&winner, 1, MPI_INT64_T, 0, WORLD);
        CHECK(winner != nobody && found == (winner == claim ? nobody : winner));
        MPI_Win_free(&window);
    }
}

CASE(accumulates_with_requests) {
    EACH_KIND(kind) {
        int *word, five = 5, before;
        MPI_Request requests[2];
        MPI_Win window = open_window(kind, sizeof *word, sizeof *word, &word);
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, next, 0, window);
        MPI_Raccumulate(&five, 1, MPI_INT, next, 0, 1, MPI_INT, MPI_SUM, window, &requests[0]);
        MPI_Rget_accumulate(&five, 1, MPI_INT, &before, 1, MPI_INT, next, 0, 1, MPI_INT, MPI_SUM, window, &requests[1]);
        MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
        CHECK(before == 5);
        MPI_Win_unlock(next, window);
        settle(window);
        CHECK(*word == 10);
        MPI_Win_free(&window);
    }
}
