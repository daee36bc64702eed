// Collectives, short and long, since the MPIs and UCC choose their algorithms by length.
#include "common.h"

#define EACH_COUNT(count) for (int count = 1; count <= 90000; count *= 300)

// The numbers first, first + 1, ...
static int *series(int count, int first) {
    int *numbers = blank(count * sizeof(int));
    for (int i = 0; i < count; i++) numbers[i] = first + i;
    return numbers;
}

static int *zeroes(int count) { return blank(count * sizeof(int)); }

// Whether this is the sum of series(count, first + r) over the ranks r below `contributors`.
static bool is_sum(const int *numbers, int count, int first, int contributors) {
    for (int i = 0; i < count; i++)
        if (numbers[i] != contributors * (first + i) + contributors * (contributors - 1) / 2) return false;
    return true;
}

static bool is_series(const int *numbers, int count, int first) { return is_sum(numbers, count, first, 1); }

CASE(broadcast) {
    EACH_LENGTH(length) {
        int root = length % ranks;
        char *buffer = patterned(length, rank);
        MPI_Bcast(buffer, length, MPI_BYTE, root, WORLD);
        CHECK(has_pattern(buffer, length, root));
    }
}

CASE(reductions) {
    EACH_COUNT(count) {
        int *mine = series(count, rank), *sum;
        MPI_Reduce(mine, sum = zeroes(count), count, MPI_INT, MPI_SUM, 1, WORLD);
        CHECK(rank != 1 || is_sum(sum, count, 0, ranks));
        MPI_Scan(mine, sum = zeroes(count), count, MPI_INT, MPI_SUM, WORLD);
        CHECK(is_sum(sum, count, 0, rank + 1));
        MPI_Exscan(mine, sum = zeroes(count), count, MPI_INT, MPI_SUM, WORLD);
        CHECK(rank == 0 || is_sum(sum, count, 0, rank));
        MPI_Reduce_scatter_block(series(count * ranks, rank), sum = zeroes(count), count, MPI_INT, MPI_SUM, WORLD);
        CHECK(is_sum(sum, count, rank * count, ranks));
        MPI_Allreduce(MPI_IN_PLACE, mine, count, MPI_INT, MPI_MAX, WORLD);
        CHECK(is_series(mine, count, ranks - 1));
    }
}

CASE(gather_and_scatter) {
    EACH_COUNT(count) {
        int *mine = series(count, rank * count), *all = zeroes(count * ranks), *part = zeroes(count);
        MPI_Gather(mine, count, MPI_INT, all, count, MPI_INT, 1, WORLD);
        MPI_Scatter(all, count, MPI_INT, part, count, MPI_INT, 1, WORLD);
        CHECK(is_series(part, count, rank * count));
        MPI_Allgather(mine, count, MPI_INT, all = zeroes(count * ranks), count, MPI_INT, WORLD);
        CHECK(is_series(all, count * ranks, 0));
    }
}

CASE(all_to_all) {
    EACH_COUNT(count) {
        int *in = zeroes(count * ranks);
        MPI_Alltoall(series(count * ranks, rank), count, MPI_INT, in, count, MPI_INT, WORLD);
        for (int from = 0; from < ranks; from++) CHECK(is_series(in + from * count, count, rank * count + from));
    }
}

// Rank r's share is r * 20000 numbers, so rank 0 has none.
CASE(unequal_shares) {
    int *shares = zeroes(ranks), *starts = zeroes(ranks), *same = zeroes(ranks), *steps = zeroes(ranks), total = 0;
    for (int r = 0; r < ranks; r++) starts[r] = total, total += shares[r] = r * 20000;
    int share = shares[rank], *mine = zeroes(share), *all;
    MPI_Scatterv(series(total, 0), shares, starts, MPI_INT, mine, share, MPI_INT, 0, WORLD);
    MPI_Allgatherv(mine, share, MPI_INT, all = zeroes(total), shares, starts, MPI_INT, WORLD);
    CHECK(is_series(all, total, 0));
    MPI_Gatherv(mine, share, MPI_INT, all = zeroes(total), shares, starts, MPI_INT, 0, WORLD);
    CHECK(rank != 0 || is_series(all, total, 0));
    for (int r = 0; r < ranks; r++) same[r] = share, steps[r] = r * share;
    all = zeroes(share * ranks);
    MPI_Alltoallv(series(total, rank), shares, starts, MPI_INT, all, same, steps, MPI_INT, WORLD);
    for (int r = 0; r < ranks; r++) CHECK(is_series(all + steps[r], share, starts[rank] + r));
}

CASE(nonblocking_ones_overlap) {
    EACH_COUNT(count) {
        int *sum = zeroes(count), *all = zeroes(count * ranks), *copy = series(count, rank);
        MPI_Request requests[4];
        MPI_Iallreduce(series(count, rank), sum, count, MPI_INT, MPI_SUM, WORLD, &requests[0]);
        MPI_Ibarrier(WORLD, &requests[1]);
        MPI_Ibcast(copy, count, MPI_INT, 1, WORLD, &requests[2]);
        MPI_Iallgather(series(count, rank * count), count, MPI_INT, all, count, MPI_INT, WORLD, &requests[3]);
        MPI_Waitall(4, requests, MPI_STATUSES_IGNORE);
        CHECK(is_sum(sum, count, 0, ranks) && is_series(copy, count, 1) && is_series(all, count * ranks, 0));
    }
}

#if MPI_VERSION >= 4 || OMPI_MAJOR_VERSION >= 5
CASE(persistent_one_starts_again) {
    int mine = 0, sum;
    MPI_Request request;
    MPI_Allreduce_init(&mine, &sum, 1, MPI_INT, MPI_SUM, WORLD, MPI_INFO_NULL, &request);
    for (int round = 0; round < 3; round++) {
        mine = round + rank;
        MPI_Start(&request);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        CHECK(is_sum(&sum, 1, round, ranks));
    }
    MPI_Request_free(&request);
}
#endif

CASE(bulk) {
    int count = BULK / sizeof(int), *sum = zeroes(count);
    MPI_Allreduce(series(count, rank), sum, count, MPI_INT, MPI_SUM, WORLD);
    CHECK(is_sum(sum, count, 0, ranks));
}
