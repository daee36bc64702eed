// An MPI job of two ranks that does what its argument names. Each rank prints "ready RANK PID" when both have met.
#include <mpi.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { LARGE = 8 << 20, MANY = 1000000 };
static char out[LARGE], in[LARGE];
static int rank, peer;

static void send(int size, int tag) { MPI_Send(out, size, MPI_BYTE, peer, tag, MPI_COMM_WORLD); }
static void receive(int size, int tag) { MPI_Recv(in, size, MPI_BYTE, peer, tag, MPI_COMM_WORLD, MPI_STATUS_IGNORE); }

static void exchange(int size) {
    MPI_Sendrecv(out, size, MPI_BYTE, peer, 1, in, size, MPI_BYTE, peer, 1, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
}

int main(int argc, char **argv) {
    const char *mode = argv[1];
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    peer = 1 - rank;
    for (int i = 0; i < LARGE; i += 8) memcpy(out + i, "PAYLOAD!", 8);
    exchange(8);
    for (int i = 2; i < argc; i++) printf("rank %d has %s=%s\n", rank, argv[i], getenv(argv[i]) ?: "");
    printf("ready %d %d\n", rank, getpid());
    fflush(stdout);

    if (!strcmp(mode, "exchange")) {
        exchange(LARGE);
    } else if (!strcmp(mode, "both_send")) {
        send(LARGE, 5), receive(LARGE, 5);
    } else if (!strcmp(mode, "wrong_tag")) {
        if (rank == 0) send(64, 7);
        receive(64, 8);
    } else if (!strcmp(mode, "stop")) {
        if (rank == 1) raise(SIGSTOP);
        exchange(LARGE);
    } else if (!strcmp(mode, "flood_a_sleeper")) {
        for (int i = 0; i < MANY && rank == 0; i++) send(8, 3);
        if (rank == 0) puts("sent"), fflush(stdout);
        sleep(100);
    } else if (!strcmp(mode, "talk")) {
        for (int i = 0; i < 60000; i++) exchange(4096), usleep(1000);
    } else if (!strcmp(mode, "die")) {
        for (int i = 0; i < MANY; i++) {
            if (rank == 1 && i == 200) raise(SIGKILL);
            exchange(i % 2 ? 8 : 1 << 20);
        }
    } else if (!strcmp(mode, "leave_messages")) {
        for (int i = 0; i < 3 && rank == 0; i++) send(24, 9);
        exchange(8);
    } else {
        MPI_Abort(MPI_COMM_WORLD, 2);
    }
    return MPI_Finalize();
}
