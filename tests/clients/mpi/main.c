// usage: mpiexec -n EVEN PROGRAM TOPIC/CASE...
#include "common.h"

int thread_level;
char *program;

static void barrier(void) { MPI_Barrier(WORLD); }

int main(int argc, char **argv) {
    // The thread level changes which kind of worker MPI asks for, so only the cases that need it raise it.
    bool threads = argc > 1 && strstr(argv[1], "thread/");
    int own_rank, rank_count;
    MPI_Comm parent;
    program = argv[0];
    if (argc > 1 && strstr(argv[1], "flood/")) setenv("RUCX_MAX_UNEXPECTED", "1M", 1);
    MPI_Init_thread(&argc, &argv, threads ? MPI_THREAD_MULTIPLE : MPI_THREAD_SINGLE, &thread_level);
    MPI_Comm_rank(WORLD, &own_rank);
    MPI_Comm_size(WORLD, &rank_count);
    MPI_Comm_get_parent(&parent);
    if (parent == MPI_COMM_NULL)
        run_cases(argv + 1, own_rank, rank_count, barrier);
    else
        serve_parent(parent);
    return MPI_Finalize();
}
