// Every send mode, blocking and not, at every length.
#include "common.h"

typedef int Send(const void *, int, MPI_Datatype, int, int, MPI_Comm);
typedef int StartSend(const void *, int, MPI_Datatype, int, int, MPI_Comm, MPI_Request *);

// Sends round the ring with either kind of call. The receive is posted first, as the ready mode requires.
static void pass_round(Send *send, StartSend *start) {
    EACH_LENGTH(length) {
        char *out = patterned(length, rank), *in = blank(length + 8);
        MPI_Request receive, request = MPI_REQUEST_NULL;
        MPI_Status status;
        MPI_Irecv(in, length + 8, MPI_BYTE, previous, 5, WORLD, &receive);
        MPI_Barrier(WORLD);
        if (send) send(out, length, MPI_BYTE, next, 5, WORLD);
        else start(out, length, MPI_BYTE, next, 5, WORLD, &request);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        memset(out, 0, length); // the buffer is ours again
        MPI_Wait(&receive, &status);
        CHECK(status.MPI_SOURCE == previous && status.MPI_TAG == 5 && count_of(&status, MPI_BYTE) == length);
        CHECK(has_pattern(in, length, previous) && in[length] == 0);
    }
}

// Unsafe by the standard, but many programs do it, and UCX buffers these.
CASE(both_partners_send_before_they_receive) {
    enum { LENGTH = 16000 };
    char *out = patterned(LENGTH, rank), *in = blank(LENGTH);
    for (int round = 0; round < 200; round++) {
        MPI_Send(out, LENGTH, MPI_BYTE, partner, 1, WORLD);
        MPI_Recv(in, LENGTH, MPI_BYTE, partner, 1, WORLD, MPI_STATUS_IGNORE);
        CHECK(has_pattern(in, LENGTH, partner));
    }
}

CASE(standard) { pass_round(MPI_Send, NULL), pass_round(NULL, MPI_Isend); }
CASE(synchronous) { pass_round(MPI_Ssend, NULL), pass_round(NULL, MPI_Issend); }
CASE(ready) { pass_round(MPI_Rsend, NULL), pass_round(NULL, MPI_Irsend); }

CASE(buffered) {
    int room = 4 * LONGEST;
    void *space = blank(room);
    MPI_Buffer_attach(space, room);
    pass_round(MPI_Bsend, NULL), pass_round(NULL, MPI_Ibsend);
    MPI_Buffer_detach(&space, &room);
}

CASE(blocking_receive_takes_a_message_that_came_first) {
    EACH_LENGTH(length) {
        char *in = blank(length);
        MPI_Request send;
        MPI_Status status;
        MPI_Isend(patterned(length, rank), length, MPI_BYTE, next, 6, WORLD, &send);
        MPI_Probe(previous, 6, WORLD, MPI_STATUS_IGNORE);
        MPI_Recv(in, length, MPI_BYTE, previous, MPI_ANY_TAG, WORLD, &status);
        CHECK(status.MPI_SOURCE == previous && status.MPI_TAG == 6 && count_of(&status, MPI_BYTE) == length);
        CHECK(has_pattern(in, length, previous));
        MPI_Wait(&send, MPI_STATUS_IGNORE);
    }
}

CASE(synchronous_send_waits_for_its_receive) {
    EACH_LENGTH(length) {
        MPI_Request send;
        int done;
        MPI_Issend(patterned(length, rank), length, MPI_BYTE, next, 1, WORLD, &send);
        MPI_Probe(previous, 1, WORLD, MPI_STATUS_IGNORE);
        MPI_Barrier(WORLD);
        MPI_Test(&send, &done, MPI_STATUS_IGNORE);
        CHECK(!done);
        MPI_Barrier(WORLD);
        MPI_Recv(blank(length), length, MPI_BYTE, previous, 1, WORLD, MPI_STATUS_IGNORE);
        MPI_Wait(&send, MPI_STATUS_IGNORE);
    }
}

CASE(to_oneself_and_to_nobody) {
    EACH_LENGTH(length) {
        char *out = patterned(length, 3), *in = blank(length);
        MPI_Request send;
        MPI_Status status;
        MPI_Issend(out, length, MPI_BYTE, rank, 1, WORLD, &send);
        MPI_Recv(in, length, MPI_BYTE, rank, 1, WORLD, MPI_STATUS_IGNORE);
        MPI_Wait(&send, MPI_STATUS_IGNORE);
        CHECK(has_pattern(in, length, 3));
        MPI_Sendrecv(out, length, MPI_BYTE, MPI_PROC_NULL, 1, in, length, MPI_BYTE, MPI_PROC_NULL, 1, WORLD, &status);
        CHECK(status.MPI_SOURCE == MPI_PROC_NULL && count_of(&status, MPI_BYTE) == 0);
    }
}

CASE(exchange_in_place) {
    EACH_LENGTH(length) {
        char *buffer = patterned(length, rank);
        MPI_Sendrecv_replace(buffer, length, MPI_BYTE, next, 1, previous, 1, WORLD, MPI_STATUS_IGNORE);
        CHECK(has_pattern(buffer, length, previous));
    }
}

// MPI does not promise this, but many programs count on it.
CASE(small_sends_return_before_anyone_receives) {
    for (int i = 0; i < 200; i++) MPI_Send(&i, 1, MPI_INT, partner, 1, WORLD);
    for (int i = 0, got; i < 200; i++) {
        MPI_Recv(&got, 1, MPI_INT, partner, 1, WORLD, MPI_STATUS_IGNORE);
        CHECK(got == i);
    }
}

CASE(bulk) {
    char *in = blank(BULK);
    MPI_Sendrecv(patterned(BULK, rank), BULK, MPI_BYTE, partner, 1, in, BULK, MPI_BYTE, partner, 1, WORLD,
                 MPI_STATUS_IGNORE);
    CHECK(has_pattern(in, BULK, partner));
}
