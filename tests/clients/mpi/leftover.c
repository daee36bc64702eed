// Ranks finalise with messages that nobody has received. A launch's last case passes only if every rank then exits with 0.
#include "common.h"

CASE(job_ends_with_messages_unreceived) {
    const int lengths[] = {8, 16000, 300000, 4 << 20};
    MPI_Request send;
    // MPICH aborts if it frees a communicator that has unmatched messages, and it frees only its built-in ones.
    MPI_Comm leaked;
    MPI_Comm_dup(WORLD, &leaked);
    for (int i = 0; leads && i < 4; i++) {
        MPI_Isend(patterned(lengths[i], i), lengths[i], MPI_BYTE, partner, 1, leaked, &send);
        MPI_Request_free(&send);
    }
    if (leads) {
        MPI_Issend(&rank, 1, MPI_INT, partner, 2, leaked, &send);
        MPI_Request_free(&send);
    } else {
        MPI_Status status;
        MPI_Probe(partner, 2, leaked, &status);
        CHECK(status.MPI_SOURCE == partner);
    }
}
