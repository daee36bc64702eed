// Requests: waiting and testing, cancelling, freeing, and the persistent and partitioned kinds.
#include "common.h"

static bool cancel(MPI_Request *request) {
    MPI_Status status;
    int cancelled;
    MPI_Cancel(request);
    MPI_Wait(request, &status);
    MPI_Test_cancelled(&status, &cancelled);
    return cancelled;
}

CASE(every_way_of_waiting_completes_each_request_once) {
    enum { MESSAGES = 12 };
    for (int way = 0; way < 5; way++) {
        MPI_Request receives[MESSAGES];
        int got[MESSAGES], which[MESSAGES], total = 0;
        for (int i = 0; i < MESSAGES; i++) MPI_Irecv(&got[i], 1, MPI_INT, previous, i, WORLD, &receives[i]);
        for (int i = MESSAGES - 1; i >= 0; i--) MPI_Send(&i, 1, MPI_INT, next, i, WORLD);
        for (int done = 1; total < MESSAGES; total += done) {
            if (way == 0) MPI_Waitany(MESSAGES, receives, which, MPI_STATUS_IGNORE);
            if (way == 1) MPI_Testany(MESSAGES, receives, which, &done, MPI_STATUS_IGNORE);
            if (way == 2) MPI_Waitsome(MESSAGES, receives, &done, which, MPI_STATUSES_IGNORE);
            if (way == 3) MPI_Testsome(MESSAGES, receives, &done, which, MPI_STATUSES_IGNORE);
            if (way == 4) MPI_Testall(MESSAGES, receives, &done, MPI_STATUSES_IGNORE), done *= MESSAGES;
        }
        for (int i = 0; i < MESSAGES; i++) CHECK(got[i] == i && receives[i] == MPI_REQUEST_NULL);
    }
}

CASE(cancelled_receive_leaves_the_message_to_the_next) {
    int untouched = -1, value = rank;
    MPI_Request exact, wildcard;
    MPI_Irecv(&untouched, 1, MPI_INT, previous, 1, WORLD, &exact);
    MPI_Irecv(&untouched, 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &wildcard);
    CHECK(cancel(&exact) && cancel(&wildcard));
    MPI_Barrier(WORLD);
    MPI_Sendrecv_replace(&value, 1, MPI_INT, next, 1, previous, 1, WORLD, MPI_STATUS_IGNORE);
    CHECK(value == previous && untouched == -1);
}

CASE(cancel_that_races_a_message_loses_nothing) {
    EACH_LENGTH(length) {
        char *in = blank(length);
        MPI_Request send, receive;
        MPI_Isend(patterned(length, rank), length, MPI_BYTE, next, 1, WORLD, &send);
        if (length % 200 != 0) MPI_Probe(previous, 1, WORLD, MPI_STATUS_IGNORE);
        MPI_Irecv(in, length, MPI_BYTE, previous, 1, WORLD, &receive);
        if (cancel(&receive)) MPI_Recv(in, length, MPI_BYTE, previous, 1, WORLD, MPI_STATUS_IGNORE);
        CHECK(has_pattern(in, length, previous));
        MPI_Wait(&send, MPI_STATUS_IGNORE);
    }
}

CASE(cancelled_send_either_arrives_or_says_so) {
    EACH_LENGTH(length) {
        char *in = blank(length);
        MPI_Request send, receive;
        MPI_Irecv(in, length, MPI_BYTE, previous, 1, WORLD, &receive);
        MPI_Isend(patterned(length, rank), length, MPI_BYTE, next, 1, WORLD, &send);
        int cancelled = cancel(&send);
        MPI_Sendrecv_replace(&cancelled, 1, MPI_INT, next, 2, previous, 2, WORLD, MPI_STATUS_IGNORE);
        if (cancelled) CHECK(cancel(&receive));
        else MPI_Wait(&receive, MPI_STATUS_IGNORE), CHECK(has_pattern(in, length, previous));
        MPI_Barrier(WORLD);
    }
}

CASE(freed_send_still_arrives) {
    EACH_LENGTH(length) {
        char *in = blank(length);
        MPI_Request send;
        MPI_Isend(patterned(length, rank), length, MPI_BYTE, next, 1, WORLD, &send);
        MPI_Request_free(&send);
        MPI_Recv(in, length, MPI_BYTE, previous, 1, WORLD, MPI_STATUS_IGNORE);
        CHECK(has_pattern(in, length, previous));
    }
}

CASE(persistent_requests_start_again_in_every_mode) {
    __typeof__(MPI_Send_init) *modes[] = {MPI_Send_init, MPI_Ssend_init, MPI_Rsend_init, MPI_Bsend_init};
    int room = 8 * LONGEST;
    void *space = blank(room);
    MPI_Buffer_attach(space, room);
    for (int mode = 0; mode < COUNT(modes); mode++)
        for (int length = 30; length < LONGEST; length *= 100) {
            char *out = blank(length), *in = blank(length);
            MPI_Request pair[2];
            MPI_Recv_init(in, length, MPI_BYTE, previous, 1, WORLD, &pair[0]);
            modes[mode](out, length, MPI_BYTE, next, 1, WORLD, &pair[1]);
            for (int round = 0; round < 2; round++) {
                memcpy(out, patterned(length, rank + round), length);
                MPI_Start(&pair[0]);
                MPI_Barrier(WORLD);
                MPI_Startall(1, &pair[1]);
                MPI_Waitall(2, pair, MPI_STATUSES_IGNORE);
                CHECK(has_pattern(in, length, previous + round));
            }
            MPI_Request_free(&pair[0]), MPI_Request_free(&pair[1]);
        }
    MPI_Buffer_detach(&space, &room);
}

#if MPI_VERSION >= 4 || OMPI_MAJOR_VERSION >= 5
CASE(partitions_may_be_ready_in_any_order) {
    enum { PARTS = 4, PART = 50000 };
    char *buffer = blank(PARTS * PART);
    MPI_Request request;
    if (leads) MPI_Psend_init(buffer, PARTS, PART, MPI_BYTE, partner, 1, WORLD, MPI_INFO_NULL, &request);
    else MPI_Precv_init(buffer, PARTS, PART, MPI_BYTE, partner, 1, WORLD, MPI_INFO_NULL, &request);
    for (int round = 0; round < 3; round++) {
        MPI_Start(&request);
        for (int part = PARTS - 1; part >= 0; part--) {
            char *place = buffer + part * PART;
            if (leads) memcpy(place, patterned(PART, round + part), PART), MPI_Pready(part, request);
            for (int arrived = leads; !arrived;) MPI_Parrived(request, part, &arrived);
            CHECK(has_pattern(place, PART, round + part));
        }
        MPI_Wait(&request, MPI_STATUS_IGNORE);
    }
    MPI_Request_free(&request);
}
#endif
