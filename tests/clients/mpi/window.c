// Put and get on windows of every kind, under every kind of synchronisation.
#include "common.h"

enum { LENGTH = 300001 };

MPI_Win open_window(WindowKind kind, size_t length, int unit, void *base) {
    MPI_Win window;
    void **memory = base;
    if (kind == CREATED) MPI_Win_create(*memory = blank(length), length, unit, MPI_INFO_NULL, WORLD, &window);
    else MPI_Win_allocate(length, unit, MPI_INFO_NULL, WORLD, memory, &window);
    if (length) memset(*memory, 0, length);
    MPI_Barrier(WORLD);
    return window;
}

void settle(MPI_Win window) {
    MPI_Barrier(WORLD);
    MPI_Win_lock(MPI_LOCK_SHARED, rank, 0, window);
    MPI_Win_sync(window);
    MPI_Win_unlock(rank, window);
}

static void put(MPI_Win window, int target, MPI_Aint at, int length, int seed) {
    MPI_Put(patterned(length, seed), length, MPI_BYTE, target, at, length, MPI_BYTE, window);
}

static char *get(MPI_Win window, int target, MPI_Aint at, int length) {
    char *in = blank(length);
    MPI_Get(in, length, MPI_BYTE, target, at, length, MPI_BYTE, window);
    return in;
}

static MPI_Group group_of(int member) {
    MPI_Group everyone, group;
    MPI_Comm_group(WORLD, &everyone);
    MPI_Group_incl(everyone, 1, &member, &group);
    MPI_Group_free(&everyone);
    return group;
}

CASE(fence) {
    EACH_KIND(kind) {
        char *memory;
        MPI_Win window = open_window(kind, LONGEST + 4, 1, &memory);
        MPI_Win_fence(MPI_MODE_NOPRECEDE, window);
        EACH_LENGTH(length) {
            put(window, next, 3, length, rank + length);
            MPI_Win_fence(0, window);
            CHECK(memory[2] == 0 && has_pattern(memory + 3, length, previous + length) && memory[3 + length] == 0);
            char *in = get(window, next, 3, length);
            MPI_Win_fence(0, window);
            CHECK(has_pattern(in, length, rank + length));
        }
        MPI_Win_free(&window);
    }
}

CASE(post_start_complete_wait) {
    MPI_Group origin = group_of(previous), target = group_of(next);
    EACH_KIND(kind) {
        char *memory;
        MPI_Win window = open_window(kind, LENGTH, 1, &memory);
        for (int round = 0; round < 2; round++) {
            MPI_Win_post(origin, 0, window);
            MPI_Win_start(target, 0, window);
            put(window, next, 0, LENGTH, rank + round);
            MPI_Win_complete(window);
            if (round == 0) MPI_Win_wait(window);
            for (int done = round == 0; !done;) MPI_Win_test(window, &done);
            CHECK(has_pattern(memory, LENGTH, previous + round));
        }
        MPI_Win_free(&window);
    }
    MPI_Group_free(&origin), MPI_Group_free(&target);
}

CASE(exclusive_lock_guards_a_counter) {
    enum { ROUNDS = 4 };
    EACH_KIND(kind) {
        int *counter, value;
        MPI_Win window = open_window(kind, sizeof(int), sizeof(int), &counter);
        for (int round = 0; round < ROUNDS; round++) {
            MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 0, 0, window);
            MPI_Get(&value, 1, MPI_INT, 0, 0, 1, MPI_INT, window);
            MPI_Win_flush(0, window);
            value++;
            MPI_Put(&value, 1, MPI_INT, 0, 0, 1, MPI_INT, window);
            MPI_Win_unlock(0, window);
        }
        settle(window);
        CHECK(*counter == (rank == 0 ? ROUNDS * ranks : 0));
        MPI_Win_free(&window);
    }
}

CASE(flushes_complete_here_and_there) {
    EACH_KIND(kind) {
        char *memory, *out = patterned(LENGTH, rank);
        MPI_Win window = open_window(kind, ranks * LENGTH, LENGTH, &memory);
        MPI_Win_lock_all(0, window);
        for (int to = 0; to < ranks; to++) MPI_Put(out, LENGTH, MPI_BYTE, to, rank, LENGTH, MPI_BYTE, window);
        MPI_Win_flush_local_all(window);
        memset(out, 0, LENGTH);
        MPI_Win_flush_all(window);
        MPI_Barrier(WORLD);
        MPI_Win_sync(window);
        for (int from = 0; from < ranks; from++) CHECK(has_pattern(memory + from * LENGTH, LENGTH, from));
        char *in = get(window, next, previous, LENGTH);
        MPI_Win_flush_local(next, window);
        CHECK(has_pattern(in, LENGTH, previous));
        MPI_Win_unlock_all(window);
        MPI_Win_free(&window);
    }
}

CASE(put_and_get_with_requests) {
    EACH_KIND(kind) {
        char *memory, *out = patterned(LENGTH, rank), *in = blank(LENGTH);
        MPI_Request request;
        MPI_Win window = open_window(kind, LENGTH, 1, &memory);
        MPI_Win_lock(MPI_LOCK_SHARED, next, 0, window);
        MPI_Rput(out, LENGTH, MPI_BYTE, next, 0, LENGTH, MPI_BYTE, window, &request);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        memset(out, 0, LENGTH);
        MPI_Win_flush(next, window);
        MPI_Rget(in, LENGTH, MPI_BYTE, next, 0, LENGTH, MPI_BYTE, window, &request);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        CHECK(has_pattern(in, LENGTH, rank));
        MPI_Win_unlock(next, window);
        MPI_Win_free(&window);
    }
}

CASE(strided_put_and_get) {
    enum { NUMBERS = 300 };
    int out[NUMBERS], *memory;
    MPI_Datatype alternate;
    MPI_Type_vector(NUMBERS, 1, 2, MPI_INT, &alternate);
    MPI_Type_commit(&alternate);
    for (int i = 0; i < NUMBERS; i++) out[i] = rank + i;
    EACH_KIND(kind) {
        int *in = blank(2 * sizeof out);
        MPI_Win window = open_window(kind, 2 * sizeof out, sizeof(int), &memory);
        MPI_Win_fence(0, window);
        MPI_Put(out, NUMBERS, MPI_INT, next, 0, 1, alternate, window);
        MPI_Win_fence(0, window);
        MPI_Get(in, 1, alternate, next, 0, 1, alternate, window);
        MPI_Win_fence(0, window);
        for (int i = 0; i < NUMBERS; i++)
            CHECK(memory[2 * i] == previous + i && memory[2 * i + 1] == 0 && in[2 * i] == out[i]);
        MPI_Win_free(&window);
    }
    MPI_Type_free(&alternate);
}

CASE(some_ranks_expose_nothing) {
    EACH_KIND(kind) {
        char *memory;
        MPI_Win window = open_window(kind, leads ? 0 : LENGTH, 1, &memory);
        MPI_Win_fence(0, window);
        if (leads) put(window, partner, 0, LENGTH, rank);
        MPI_Win_fence(0, window);
        CHECK(leads || has_pattern(memory, LENGTH, partner));
        MPI_Win_free(&window);
    }
}

CASE(dynamic_window_gains_and_loses_memory) {
    MPI_Win window;
    MPI_Win_create_dynamic(MPI_INFO_NULL, WORLD, &window);
    for (int round = 0; round < 2; round++) {
        char *memory = blank(LENGTH);
        MPI_Aint address;
        MPI_Win_attach(window, memory, LENGTH);
        MPI_Get_address(memory, &address);
        MPI_Sendrecv_replace(&address, 1, MPI_AINT, previous, 0, next, 0, WORLD, MPI_STATUS_IGNORE);
        MPI_Win_lock(MPI_LOCK_SHARED, next, 0, window);
        put(window, next, address, LENGTH, rank + round);
        MPI_Win_flush(next, window);
        char *in = get(window, next, address, LENGTH);
        MPI_Win_unlock(next, window);
        settle(window);
        CHECK(has_pattern(memory, LENGTH, previous + round) && has_pattern(in, LENGTH, rank + round));
        MPI_Barrier(WORLD);
        MPI_Win_detach(window, memory);
    }
    MPI_Win_free(&window);
}

CASE(shared_window_takes_stores_and_puts) {
    MPI_Comm host;
    MPI_Win window;
    MPI_Aint length;
    int place, places, unit, *mine, *theirs;
    MPI_Comm_split_type(WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &host);
    MPI_Comm_rank(host, &place), MPI_Comm_size(host, &places);
    int neighbour = (place + 1) % places;
    MPI_Win_allocate_shared(2 * sizeof(int), sizeof(int), MPI_INFO_NULL, host, &mine, &window);
    MPI_Win_shared_query(window, neighbour, &length, &unit, &theirs);
    MPI_Win_fence(0, window);
    theirs[0] = 100 + neighbour;
    MPI_Put(&neighbour, 1, MPI_INT, neighbour, 1, 1, MPI_INT, window);
    MPI_Win_fence(0, window);
    CHECK(mine[0] == 100 + place && mine[1] == place);
    MPI_Win_free(&window), MPI_Comm_free(&host);
}
