// Stopping a role from the director, which knows no process ids in other hosts' namespaces.
#pragma once
#include <sys/mman.h>

// Made before the role is spawned. The role locks it, and the kernel tells the director who holds the lock.
static int new_marker(void) {
    int marker = memfd_create("marker", 0);
    SYSTEM(marker);
    return marker;
}

static void mark(int marker) { SYSTEM(lockf(marker, F_LOCK, 0)); }

static void signal_marked(int marker, int signal) {
    struct flock holder = {.l_type = F_WRLCK};
    SYSTEM(fcntl(marker, F_GETLK, &holder));
    EXPECT(holder.l_pid > 1, "set-up: nobody holds the marker");
    SYSTEM(kill(holder.l_pid, signal));
}
