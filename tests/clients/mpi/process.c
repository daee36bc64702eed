// What a rank's process may do beside MPI, with messages under way.
#include <signal.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "common.h"

static void exchange_around(void (*meanwhile)(void)) {
    EACH_LENGTH(length) {
        char *in = blank(length);
        MPI_Request requests[2];
        MPI_Irecv(in, length, MPI_BYTE, previous, 1, WORLD, &requests[0]);
        MPI_Isend(patterned(length, rank), length, MPI_BYTE, next, 1, WORLD, &requests[1]);
        meanwhile();
        MPI_Waitall(2, requests, (MPI_Status[2]){0});
        CHECK(has_pattern(in, length, previous));
    }
}

static void have_children(void) {
    int status;
    pid_t child = fork();
    if (child == 0) _exit(3);
    CHECK(waitpid(child, &status, 0) == child && WEXITSTATUS(status) == 3);
    CHECK(WEXITSTATUS(system("exit 4")) == 4);
}

CASE(fork_and_system) { exchange_around(have_children); }

static void ignore(int signal) {}
static void nap(void) { usleep(1000); }

// As under a profiler. Without SA_RESTART, a system call that blocks fails with EINTR.
CASE(timer_signals) {
    timer_t timer;
    struct sigevent event = {.sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGPROF};
    CHECK(!sigaction(SIGPROF, &(struct sigaction){.sa_handler = ignore}, NULL));
    CHECK(!timer_create(CLOCK_MONOTONIC, &event, &timer));
    CHECK(!timer_settime(timer, 0, &(struct itimerspec){{0, 500000}, {0, 500000}}, NULL));
    exchange_around(nap);
    timer_delete(timer);
}
