// Leaves work for MPI_Finalize. A launch's last case passes only if every rank then exits with 0.
#include <unistd.h>

#include "common.h"

// Runs as MPI_Finalize begins. The leaders send and go straight on to close; their partners come late.
static int last_words(MPI_Comm self, int key, void *value, void *state) {
    EACH_LENGTH(length) {
        char *buffer = patterned(length, rank);
        if (leads) {
            MPI_Send(buffer, length, MPI_BYTE, partner, 1, WORLD);
        } else {
            usleep(20000);
            MPI_Recv(buffer, length, MPI_BYTE, partner, 1, WORLD, MPI_STATUS_IGNORE);
            CHECK(has_pattern(buffer, length, partner));
        }
    }
    if (leads) return MPI_Send(&rank, 1, MPI_INT, partner, 2, WORLD);
    int from;
    usleep(200000);
    MPI_Recv(&from, 1, MPI_INT, partner, 2, WORLD, MPI_STATUS_IGNORE);
    CHECK(from == partner);
    return MPI_SUCCESS;
}

CASE(messages_outlive_a_sender_that_is_closing) {
    int key;
    MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, last_words, &key, NULL);
    MPI_Comm_set_attr(MPI_COMM_SELF, key, NULL);
    MPI_Comm_free_keyval(&key);
}
