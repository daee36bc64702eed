// One of the two-rank jobs that `mpi` times in turns. A rank sleeps on the driver's socket between its turns.
//
// usage: mpiexec -n 2 PROGRAM SOCKET
// says: its rank and the libucp that it has; then, for each line "WORKLOAD ROUNDS", the microseconds a message
#define _GNU_SOURCE
#include <dlfcn.h>
#include <mpi.h>
#include <sched.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>

enum { WINDOW = 64, DATA_TAG = 1, ACK_TAG = 2 };

#define REQUIRE(condition) \
    ((condition) ? (void)0 : (fprintf(stderr, "mpi.c:%d: %s failed\n", __LINE__, #condition), exit(1)))

static int rank, peer;

// A number goes there and back. Like `rate`, this returns how many messages it timed.
static long latency(long rounds) {
    int64_t number = 0;
    for (long round = 0; round < rounds; round++) {
        if (rank == 1) MPI_Recv(&number, 1, MPI_INT64_T, peer, DATA_TAG, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        number++;
        MPI_Send(&number, 1, MPI_INT64_T, peer, DATA_TAG, MPI_COMM_WORLD);
        if (rank == 0) MPI_Recv(&number, 1, MPI_INT64_T, peer, DATA_TAG, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    }
    REQUIRE(number == 2 * rounds);
    return 2 * rounds;
}

// A window of numbers goes one way, and an empty message comes back.
static long rate(long rounds) {
    int64_t numbers[WINDOW];
    MPI_Request requests[WINDOW];
    MPI_Status *volatile no_statuses = MPI_STATUSES_IGNORE; // GCC takes MPICH's constant for an empty array
    for (long round = 0; round < rounds; round++) {
        for (int i = 0; i < WINDOW; i++) {
            numbers[i] = rank == 0 ? round + i : -1;
            if (rank == 0) MPI_Isend(&numbers[i], 1, MPI_INT64_T, peer, DATA_TAG, MPI_COMM_WORLD, &requests[i]);
            else MPI_Irecv(&numbers[i], 1, MPI_INT64_T, peer, DATA_TAG, MPI_COMM_WORLD, &requests[i]);
        }
        MPI_Waitall(WINDOW, requests, no_statuses);
        REQUIRE(numbers[round % WINDOW] == round + round % WINDOW);
        if (rank == 0) MPI_Recv(NULL, 0, MPI_BYTE, peer, ACK_TAG, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        else MPI_Send(NULL, 0, MPI_BYTE, peer, ACK_TAG, MPI_COMM_WORLD);
    }
    return WINDOW * rounds;
}

// Every job uses the first two processors that it may.
static void pin(void) {
    cpu_set_t allowed, own;
    REQUIRE(!sched_getaffinity(0, sizeof allowed, &allowed) && CPU_COUNT(&allowed) >= 2);
    CPU_ZERO(&own);
    for (int cpu = 0, seen = 0; seen <= rank; cpu++)
        if (CPU_ISSET(cpu, &allowed) && seen++ == rank) CPU_SET(cpu, &own);
    REQUIRE(!sched_setaffinity(0, sizeof own, &own));
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    peer = 1 - rank;
    pin();

    struct sockaddr_un address = {.sun_family = AF_UNIX};
    int driver = socket(AF_UNIX, SOCK_STREAM, 0);
    REQUIRE(argc == 2 && strlen(argv[1]) < sizeof address.sun_path);
    strcpy(address.sun_path, argv[1]);
    REQUIRE(!connect(driver, (struct sockaddr *)&address, sizeof address));
    Dl_info library;
    dprintf(driver, "%d %s\n", rank, dladdr(dlsym(RTLD_DEFAULT, "ucp_init_version"), &library) ? library.dli_fname : "-");

    FILE *orders = fdopen(driver, "r");
    char name[16];
    for (long rounds; fscanf(orders, "%15s %ld", name, &rounds) == 2;) {
        long (*workload)(long) = strcmp(name, "rate") ? latency : rate;
        workload(rounds / 10 + 1);
        double start = MPI_Wtime();
        long messages = workload(rounds);
        dprintf(driver, "%g\n", (MPI_Wtime() - start) * 1e6 / messages);
    }
    return MPI_Finalize();
}
