// usage: mpiexec -n EVEN PROGRAM TOPIC/CASE...
#include <shmem.h>

#include "case.h"

int main(int argc, char **argv) {
    shmem_init();
    run_cases(argv + 1, shmem_my_pe(), shmem_n_pes(), shmem_barrier_all);
    shmem_finalize();
}
