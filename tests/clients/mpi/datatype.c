// Derived datatypes, which reach UCP as scattered or generic ones.
#include "common.h"

// Sends items of the type as they are and as packed bytes, and receives them both ways too. MPI_Pack, which
// does not involve UCP, says what should arrive.
static void exchange(MPI_Datatype type) {
    MPI_Aint lower, extent;
    int size;
    MPI_Type_commit(&type);
    MPI_Type_get_extent(type, &lower, &extent);
    MPI_Type_size(type, &size);
    for (int count = 1; count * size < LONGEST; count = count * 60 + 1) {
        int span = lower + count * extent, bytes = count * size, at;
        char *out = patterned(span, rank), *packed = blank(bytes), *theirs = blank(bytes), *wanted = blank(span);
        MPI_Pack(out, count, type, packed, bytes, (at = 0, &at), WORLD);
        MPI_Pack(patterned(span, previous), count, type, theirs, bytes, (at = 0, &at), WORLD);
        MPI_Unpack(theirs, bytes, (at = 0, &at), wanted, count, type, WORLD);

        char *in = blank(span);
        MPI_Sendrecv(out, count, type, next, 1, in, count, type, previous, 1, WORLD, MPI_STATUS_IGNORE);
        CHECK(!memcmp(in, wanted, span));
        MPI_Sendrecv(packed, bytes, MPI_PACKED, next, 2, in = blank(span), count, type, previous, 2, WORLD,
                     MPI_STATUS_IGNORE);
        CHECK(!memcmp(in, wanted, span));

        MPI_Request send;
        MPI_Issend(out, count, type, next, 3, WORLD, &send);
        MPI_Probe(previous, 3, WORLD, MPI_STATUS_IGNORE);
        MPI_Recv(in = blank(bytes), bytes, MPI_PACKED, previous, 3, WORLD, MPI_STATUS_IGNORE);
        MPI_Wait(&send, MPI_STATUS_IGNORE);
        CHECK(!memcmp(in, theirs, bytes));
    }
    MPI_Type_free(&type);
}

static MPI_Datatype vector(int blocks, int length, int stride, MPI_Datatype element) {
    MPI_Datatype type;
    MPI_Type_vector(blocks, length, stride, element, &type);
    return type;
}

CASE(contiguous_of_odd_size) { exchange(vector(1, 7, 7, MPI_BYTE)); }
CASE(small_blocks) { exchange(vector(5, 3, 4, MPI_INT)); }
CASE(large_blocks) { exchange(vector(3, 5000, 6000, MPI_BYTE)); }

CASE(indexed_backwards) {
    MPI_Datatype type;
    MPI_Type_indexed(3, (int[]){2, 1, 4}, (int[]){9, 6, 1}, MPI_INT, &type);
    exchange(type);
}

CASE(nested_structure) {
    MPI_Datatype inner = vector(2, 1, 3, MPI_SHORT), type;
    MPI_Type_create_struct(3, (int[]){1, 2, 3}, (MPI_Aint[]){0, 8, 32},
                           (MPI_Datatype[]){MPI_CHAR, MPI_INT64_T, inner}, &type);
    MPI_Type_free(&inner);
    exchange(type);
}

CASE(subarray) {
    MPI_Datatype type;
    MPI_Type_create_subarray(3, (int[]){6, 7, 8}, (int[]){3, 4, 5}, (int[]){1, 2, 3}, MPI_ORDER_C, MPI_INT, &type);
    exchange(type);
}

CASE(short_message_fills_part_of_a_type_that_was_freed) {
    enum { BLOCKS = 40000, SENT = 30001 };
    int *out = blank(SENT * sizeof(int)), *in = blank(2 * BLOCKS * sizeof(int));
    MPI_Datatype type = vector(BLOCKS, 1, 2, MPI_INT);
    MPI_Request receive;
    for (int i = 0; i < SENT; i++) out[i] = i + 1;
    MPI_Type_commit(&type);
    MPI_Irecv(in, 1, type, previous, 1, WORLD, &receive);
    MPI_Type_free(&type);
    MPI_Send(out, SENT, MPI_INT, next, 1, WORLD);
    MPI_Wait(&receive, MPI_STATUS_IGNORE);
    for (int i = 0; i < BLOCKS; i++) CHECK(in[2 * i] == (i < SENT ? i + 1 : 0) && in[2 * i + 1] == 0);
}
