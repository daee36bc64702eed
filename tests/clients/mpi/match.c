// Which receive gets which message: order, wildcards, probes and truncation.
#include "common.h"

// Starts a message of every length to the next rank, longest first. Message i has the seed i.
static void send_every_length(MPI_Request sends[LENGTHS], int tag_step) {
    for (int i = 0; i < LENGTHS; i++) {
        int length = lengths[LENGTHS - 1 - i];
        MPI_Isend(patterned(length, i), length, MPI_BYTE, next, i * tag_step, WORLD, &sends[i]);
    }
}

static void check_message(int i, const void *in, const MPI_Status *status) {
    int length = lengths[LENGTHS - 1 - i];
    CHECK(status->MPI_SOURCE == previous && count_of(status, MPI_BYTE) == length && has_pattern(in, length, i));
}

CASE(short_messages_do_not_overtake_long_ones) {
    MPI_Request sends[LENGTHS];
    MPI_Status status;
    char *in = blank(LONGEST);
    send_every_length(sends, 0);
    for (int i = 0; i < LENGTHS; i++) {
        MPI_Recv(in, LONGEST, MPI_BYTE, previous, 0, WORLD, &status);
        check_message(i, in, &status);
    }
    MPI_Waitall(LENGTHS, sends, MPI_STATUSES_IGNORE);
}

CASE(tags_pick_messages_out_of_order) {
    MPI_Request sends[LENGTHS];
    MPI_Status status;
    char *in = blank(LONGEST);
    send_every_length(sends, 1);
    for (int i = LENGTHS - 1; i >= 0; i--) {
        MPI_Recv(in, LONGEST, MPI_BYTE, previous, i, WORLD, &status);
        check_message(i, in, &status);
    }
    MPI_Waitall(LENGTHS, sends, MPI_STATUSES_IGNORE);
}

CASE(exact_and_wildcard_receives_match_in_posting_order) {
    enum { MESSAGES = 32 };
    MPI_Request receives[MESSAGES];
    int got[MESSAGES];
    for (int i = 0; i < MESSAGES; i++)
        MPI_Irecv(&got[i], 1, MPI_INT, i & 1 ? MPI_ANY_SOURCE : previous, i & 2 ? MPI_ANY_TAG : 9, WORLD, &receives[i]);
    MPI_Barrier(WORLD);
    for (int i = 0; i < MESSAGES; i++) MPI_Send(&i, 1, MPI_INT, next, 9, WORLD);
    MPI_Waitall(MESSAGES, receives, MPI_STATUSES_IGNORE);
    for (int i = 0; i < MESSAGES; i++) CHECK(got[i] == i);
}

CASE(any_source_hears_each_sender_in_order) {
    enum { MESSAGES = 100 };
    int total = rank == 0 ? MESSAGES * (ranks - 1) : 0;
    int *expected = blank(ranks * sizeof(int)), *got = blank(total * sizeof(int));
    MPI_Request *receives = blank(total * sizeof *receives);
    MPI_Status status;
    for (int i = 0; i < total; i++) MPI_Irecv(&got[i], 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &receives[i]);
    MPI_Barrier(WORLD);
    for (int i = 0; rank > 0 && i < MESSAGES; i++) MPI_Send(&i, 1, MPI_INT, 0, rank, WORLD);
    for (int i = 0; i < total; i++) {
        MPI_Wait(&receives[i], &status);
        CHECK(status.MPI_TAG == status.MPI_SOURCE && got[i] == expected[status.MPI_SOURCE]++);
    }
}

// MPICH 5.0 hangs here if the receive's callback runs inside ucp_tag_recv_nbx, instead of in a later progress.
CASE(any_source_takes_messages_that_came_first) {
    MPI_Request sends[LENGTHS];
    MPI_Status status;
    char *in = blank(LONGEST);
    send_every_length(sends, 1);
    MPI_Probe(previous, LENGTHS - 1, WORLD, &status);
    for (int i = 0; i < LENGTHS; i++) {
        MPI_Recv(in, LONGEST, MPI_BYTE, MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &status);
        check_message(i, in, &status);
    }
    MPI_Waitall(LENGTHS, sends, MPI_STATUSES_IGNORE);
}

CASE(wanted_message_is_found_behind_thousands) {
    enum { MESSAGES = 3000, LENGTH = 1000 };
    MPI_Request *sends = blank((MESSAGES + 1) * sizeof *sends);
    char *out = patterned(LENGTH, rank), *in = blank(LENGTH);
    for (int i = 0; i <= MESSAGES; i++) MPI_Isend(out, LENGTH, MPI_BYTE, partner, i == MESSAGES, WORLD, &sends[i]);
    for (int i = 0; i <= MESSAGES; i++) {
        MPI_Recv(memset(in, 0, LENGTH), LENGTH, MPI_BYTE, partner, i == 0, WORLD, MPI_STATUS_IGNORE);
        CHECK(has_pattern(in, LENGTH, partner));
    }
    MPI_Waitall(MESSAGES + 1, sends, MPI_STATUSES_IGNORE);
}

CASE(largest_tag_arrives) {
    int *largest, known, value = rank;
    MPI_Status status;
    MPI_Comm_get_attr(WORLD, MPI_TAG_UB, &largest, &known);
    MPI_Sendrecv_replace(&value, 1, MPI_INT, next, *largest, previous, MPI_ANY_TAG, WORLD, &status);
    CHECK(status.MPI_TAG == *largest && value == previous);
}

CASE(probe_tells_the_length_and_leaves_the_message) {
    MPI_Request sends[LENGTHS];
    MPI_Status status;
    char *in = blank(LONGEST);
    int found;
    send_every_length(sends, 1);
    for (int i = 0; i < LENGTHS; i++) {
        do MPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &found, &status);
        while (!found);
        CHECK(status.MPI_TAG == i);
        MPI_Probe(previous, i, WORLD, &status);
        MPI_Recv(in, count_of(&status, MPI_BYTE), MPI_BYTE, previous, i, WORLD, MPI_STATUS_IGNORE);
        check_message(i, in, &status);
    }
    MPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &found, &status);
    CHECK(!found);
    MPI_Waitall(LENGTHS, sends, MPI_STATUSES_IGNORE);
}

CASE(matched_probes_take_messages_for_later) {
    MPI_Request sends[LENGTHS], receive;
    MPI_Message messages[LENGTHS];
    MPI_Status status;
    char *in = blank(LONGEST);
    send_every_length(sends, 0);
    for (int i = 0; i < LENGTHS; i++) {
        int found = i % 2;
        if (found) MPI_Mprobe(previous, 0, WORLD, &messages[i], &status);
        while (!found) MPI_Improbe(MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &found, &messages[i], &status);
        CHECK(count_of(&status, MPI_BYTE) == lengths[LENGTHS - 1 - i]);
    }
    for (int i = LENGTHS - 1; i >= 0; i--) {
        if (i % 2) MPI_Mrecv(in, LONGEST, MPI_BYTE, &messages[i], &status);
        else MPI_Imrecv(in, LONGEST, MPI_BYTE, &messages[i], &receive), MPI_Wait(&receive, &status);
        check_message(i, in, &status);
    }
    MPI_Waitall(LENGTHS, sends, MPI_STATUSES_IGNORE);
}

static void truncate_messages(bool posted_first) {
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    EACH_LENGTH(length) {
        if (length == 0) continue;
        char *in = blank(length);
        int room = length / 2, class, after = rank;
        MPI_Request send, receive;
        if (posted_first) MPI_Irecv(in, room, MPI_BYTE, previous, 4, WORLD, &receive), MPI_Barrier(WORLD);
        MPI_Isend(patterned(length, rank), length, MPI_BYTE, next, 4, WORLD, &send);
        if (!posted_first) {
            MPI_Probe(previous, 4, WORLD, MPI_STATUS_IGNORE);
            MPI_Irecv(in, room, MPI_BYTE, previous, 4, WORLD, &receive);
        }
        MPI_Error_class(MPI_Wait(&receive, MPI_STATUS_IGNORE), &class);
        CHECK(class == MPI_ERR_TRUNCATE && !memcmp(in + room, blank(length), length - room));
        CHECK(MPI_Wait(&send, MPI_STATUS_IGNORE) == MPI_SUCCESS);
        // The long message is gone, and the next one is whole.
        MPI_Sendrecv_replace(&after, 1, MPI_INT, next, 4, previous, 4, WORLD, MPI_STATUS_IGNORE);
        CHECK(after == previous);
    }
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_ARE_FATAL);
}

CASE(truncation_fails_a_posted_receive) { truncate_messages(true); }
CASE(truncation_fails_a_late_receive) { truncate_messages(false); }
