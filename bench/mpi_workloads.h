// What `mpi.c` times. Each workload does one step on messages of `size` bytes. Every byte is written before it is sent
// and read when it has come, as a program's would be.

enum { LARGEST = 4 << 20, WINDOW = 64, FACES = 6, POSTED = 4, RUN = 64, DATA_TAG = 1, ACK_TAG = 2 };

static int rank, peer, size;
static int64_t *out, *in, *window_memory, stamp; // the stamp advances in step on both ranks
static MPI_Win window;
static MPI_Datatype column;
static MPI_Status *volatile no_statuses = MPI_STATUSES_IGNORE; // GCC takes MPICH's constant for an empty array

static int64_t *filled(int64_t *data, int bytes, int64_t first) {
    for (int i = 0; i < bytes / 8; i++) data[i] = first + i;
    return data;
}

static void check(const int64_t *data, int bytes, int64_t first, int64_t step) {
    int64_t wrong = 0;
    for (int i = 0; i < bytes / 8; i++) wrong |= data[i] ^ (first + i * step);
    REQUIRE(!wrong);
}

static void receive(void) {
    MPI_Recv(in, size, MPI_BYTE, peer, DATA_TAG, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    check(in, size, stamp, 1);
}

static void acknowledge(void) {
    if (rank) MPI_Send(NULL, 0, MPI_BYTE, peer, ACK_TAG, MPI_COMM_WORLD);
    else MPI_Recv(NULL, 0, MPI_BYTE, peer, ACK_TAG, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
}

static void ping_pong(void) {
    for (int sender = 0; sender < 2; sender++) {
        if (rank == sender) MPI_Send(filled(out, size, stamp), size, MPI_BYTE, peer, DATA_TAG, MPI_COMM_WORLD);
        else receive();
    }
}

// Starts `count` messages from rank 0, each with a place of its own.
static void post(int count, MPI_Request *requests) {
    for (int m = 0; m < count; m++) {
        if (rank) MPI_Irecv(in + m * size / 8, size, MPI_BYTE, peer, DATA_TAG, MPI_COMM_WORLD, &requests[m]);
        else MPI_Isend(filled(out + m * size / 8, size, stamp + m), size, MPI_BYTE, peer, DATA_TAG, MPI_COMM_WORLD, &requests[m]);
    }
}

static void await_posted(int count, MPI_Request *requests) {
    MPI_Waitall(count, requests, no_statuses);
    for (int m = 0; rank && m < count; m++) check(in + m * size / 8, size, stamp + m, 1);
}

static void flood(void) {
    MPI_Request requests[WINDOW];
    int count = size <= LARGEST / WINDOW ? WINDOW : POSTED;
    post(count, requests), await_posted(count, requests), acknowledge();
}

static void compute(void) {
    for (double end = MPI_Wtime() + 300e-6; MPI_Wtime() < end;) {}
}

// The sender computes after it has posted, and the receiver once it has the data.
static void overlap(void) {
    MPI_Request requests[POSTED];
    post(POSTED, requests);
    if (!rank) compute();
    await_posted(POSTED, requests);
    if (rank) compute();
    acknowledge();
}

// A stencil's step: both sides swap six faces at once.
static void halo(void) {
    MPI_Request requests[2 * FACES];
    for (int f = 0; f < FACES; f++) MPI_Irecv(in + f * size / 8, size, MPI_BYTE, peer, 16 + f, MPI_COMM_WORLD, &requests[f]);
    for (int f = 0; f < FACES; f++)
        MPI_Isend(filled(out + f * size / 8, size, stamp + f), size, MPI_BYTE, peer, 16 + (f ^ 1), MPI_COMM_WORLD, &requests[FACES + f]);
    MPI_Waitall(2 * FACES, requests, no_statuses);
    for (int f = 0; f < FACES; f++) check(in + f * size / 8, size, stamp + (f ^ 1), 1);
}

// A ping-pong of a derived type: runs with gaps between them.
static void vector(void) {
    int run = size < RUN ? size : RUN;
    for (int sender = 0; sender < 2; sender++) {
        for (int at = 0; rank == sender && at < size; at += run) filled(out + at / 4, run, stamp + at);
        if (rank == sender) MPI_Send(out, 1, column, peer, DATA_TAG, MPI_COMM_WORLD);
        else MPI_Recv(in, 1, column, peer, DATA_TAG, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        for (int at = 0; rank != sender && at < size; at += run) check(in + at / 4, run, stamp + at, 1);
    }
}

static void synchronous(void) {
    if (rank) receive();
    else MPI_Ssend(filled(out, size, stamp), size, MPI_BYTE, peer, DATA_TAG, MPI_COMM_WORLD);
}

static void allreduce(void) {
    MPI_Allreduce(filled(out, size, stamp), in, size / 8, MPI_INT64_T, MPI_SUM, MPI_COMM_WORLD);
    check(in, size, 2 * stamp, 2);
}

static void broadcast(void) {
    int root = stamp % 2;
    MPI_Bcast(rank == root ? filled(out, size, stamp) : in, size, MPI_BYTE, root, MPI_COMM_WORLD);
    if (rank != root) check(in, size, stamp, 1);
}

static void all_to_all(void) {
    MPI_Alltoall(filled(out, 2 * size, stamp), size, MPI_BYTE, in, size, MPI_BYTE, MPI_COMM_WORLD);
    for (int from = 0; from < 2; from++) check(in + from * size / 8, size, stamp + rank * size / 8, 1);
}

static void put_and_fence(void) {
    MPI_Put(filled(out, size, stamp), size, MPI_BYTE, peer, 0, size, MPI_BYTE, window);
    MPI_Win_fence(0, window);
    check(window_memory, size, stamp, 1);
    MPI_Win_fence(0, window);
}

static void create_window(void) {
    MPI_Win own;
    MPI_Win_create(in, size, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &own);
    MPI_Win_free(&own);
}

static const struct { const char *name; void (*step)(void); } WORKLOADS[] = {
    {"ping-pong", ping_pong}, {"flood", flood},         {"overlap", overlap},     {"halo", halo},
    {"vector", vector},       {"ssend", synchronous},   {"allreduce", allreduce}, {"bcast", broadcast},
    {"alltoall", all_to_all}, {"put-fence", put_and_fence}, {"win-create", create_window},
};

static void set_up(void) {
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    peer = 1 - rank;
    out = calloc(FACES, LARGEST), in = calloc(FACES, LARGEST), window_memory = calloc(1, LARGEST);
    MPI_Win_create(window_memory, LARGEST, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &window);
    MPI_Win_fence(0, window);
}

// Returns the microseconds of one step, after a few that warm up.
static double time_steps(const char *name, int bytes, long steps) {
    size_t w = 0, known = sizeof WORKLOADS / sizeof *WORKLOADS;
    while (w < known && strcmp(WORKLOADS[w].name, name)) w++;
    REQUIRE(w < known && bytes >= 8 && bytes <= LARGEST && bytes % (bytes < RUN ? 8 : RUN) == 0);
    size = bytes;
    int run = size < RUN ? size : RUN;
    MPI_Type_vector(size / run, run / 8, run / 4, MPI_INT64_T, &column), MPI_Type_commit(&column);
    double start = 0;
    for (long step = -(steps / 10 + 1); step < steps; step++) {
        if (step == 0) MPI_Barrier(MPI_COMM_WORLD), start = MPI_Wtime();
        stamp++, WORKLOADS[w].step();
    }
    double micros = (MPI_Wtime() - start) * 1e6 / steps;
    MPI_Type_free(&column);
    return micros;
}
