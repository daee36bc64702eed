// Processes that join a running job, and leave it again.
#include "common.h"

enum { CHILDREN = 2 };

// Both sides run this: they merge, pass a long message round, and part.
static void meet(MPI_Comm across, bool is_child) {
    MPI_Comm merged;
    int place, places;
    MPI_Intercomm_merge(across, is_child, &merged);
    MPI_Comm_rank(merged, &place), MPI_Comm_size(merged, &places);
    int before = (place + places - 1) % places;
    EACH_LENGTH(length) {
        char *buffer = patterned(length, place);
        MPI_Sendrecv_replace(buffer, length, MPI_BYTE, (place + 1) % places, 0, before, 0, merged, MPI_STATUS_IGNORE);
        CHECK(has_pattern(buffer, length, before));
    }
    CHECK(is_child || places == ranks + CHILDREN);
    MPI_Comm_free(&merged);
    MPI_Comm_disconnect(&across);
}

void serve_parent(MPI_Comm parent) { meet(parent, true); }

CASE(children_join_and_leave) {
    MPI_Comm children;
    MPI_Comm_spawn(getenv("OBSERVER"), (char *[]){program, NULL}, CHILDREN, MPI_INFO_NULL, 0, WORLD, &children,
                   MPI_ERRCODES_IGNORE);
    meet(children, false);
}

// MPICH writes a worker address into the port's name in hexadecimal, so it must be under about 120 bytes.
CASE(halves_connect_through_a_port) {
    char port[MPI_MAX_PORT_NAME] = "";
    MPI_Comm half, across;
    int value = rank, place = rank % (ranks / 2);
    MPI_Comm_split(WORLD, leads, rank, &half);
    if (rank == 0) MPI_Open_port(MPI_INFO_NULL, port);
    MPI_Bcast(port, sizeof port, MPI_CHAR, 0, WORLD);
    (leads ? MPI_Comm_accept : MPI_Comm_connect)(port, MPI_INFO_NULL, 0, half, &across);
    MPI_Sendrecv_replace(&value, 1, MPI_INT, place, 0, place, 0, across, MPI_STATUS_IGNORE);
    CHECK(value == partner);
    MPI_Comm_disconnect(&across), MPI_Comm_free(&half);
    if (rank == 0) MPI_Close_port(port);
}
