// One of the two-rank jobs that `mpi` times in turns. A rank sleeps on the driver's socket between its turns.
//
// usage: mpiexec -n 2 PROGRAM SOCKET
// says: its rank and the libucp that it has; then, for each line "WORKLOAD SIZE STEPS", the microseconds a step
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

#define REQUIRE(condition) \
    ((condition) ? (void)0 : (fprintf(stderr, "%s:%d: %s failed\n", __FILE__, __LINE__, #condition), exit(1)))

#include "mpi_workloads.h"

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
    set_up();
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
    int bytes;
    for (long steps; fscanf(orders, "%15s %d %ld", name, &bytes, &steps) == 3;) dprintf(driver, "%g\n", time_steps(name, bytes, steps));
    MPI_Win_free(&window);
    return MPI_Finalize();
}
