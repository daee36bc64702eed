// Communicators, which share one worker and are told apart by bits of the tag.
#include "common.h"

CASE(wildcards_stay_within_their_communicator) {
    MPI_Comm copies[4];
    MPI_Request receives[COUNT(copies)];
    int got[COUNT(copies)];
    for (int i = 0; i < COUNT(copies); i++) {
        MPI_Comm_dup(WORLD, &copies[i]);
        MPI_Irecv(&got[i], 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, copies[i], &receives[i]);
    }
    MPI_Barrier(WORLD);
    for (int i = COUNT(copies) - 1; i >= 0; i--) MPI_Send(&i, 1, MPI_INT, next, 0, copies[i]);
    MPI_Waitall(COUNT(copies), receives, MPI_STATUSES_IGNORE);
    for (int i = 0; i < COUNT(copies); i++) CHECK(got[i] == i), MPI_Comm_free(&copies[i]);
}

CASE(halves_talk_across_and_merge) {
    MPI_Comm half, across, merged;
    int value = rank, place = rank % (ranks / 2), count, one = 1;
    MPI_Comm_split(WORLD, leads, rank, &half);
    MPI_Intercomm_create(half, 0, WORLD, leads ? ranks / 2 : 0, 1, &across);
    MPI_Sendrecv_replace(&value, 1, MPI_INT, place, 0, place, 0, across, MPI_STATUS_IGNORE);
    MPI_Intercomm_merge(across, !leads, &merged);
    MPI_Allreduce(&one, &count, 1, MPI_INT, MPI_SUM, merged);
    CHECK(value == partner && count == ranks);
    MPI_Comm_free(&merged), MPI_Comm_free(&across), MPI_Comm_free(&half);
}

CASE(neighbours_in_a_ring_gather) {
    MPI_Comm ring;
    int got[2];
    MPI_Cart_create(WORLD, 1, &ranks, (int[]){true}, false, &ring);
    MPI_Neighbor_allgather(&rank, 1, MPI_INT, got, 1, MPI_INT, ring);
    CHECK(got[0] == previous && got[1] == next);
    MPI_Comm_free(&ring);
}
