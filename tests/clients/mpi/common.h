// What the MPI topics share. Errors are fatal unless a case says otherwise, so calls go unchecked.
#pragma once
#include <mpi.h>

#include "case.h"

#define WORLD MPI_COMM_WORLD

// The thread level that MPI granted, and this program's path.
extern int thread_level;
extern char *program;

// The body of a spawned process.
void serve_parent(MPI_Comm parent);

static inline int count_of(const MPI_Status *status, MPI_Datatype type) {
    int count;
    MPI_Get_count(status, type, &count);
    return count;
}

// Makes a window on zeroed memory of the caller's, or on memory that MPI allocates.
typedef enum { CREATED, ALLOCATED, KINDS } WindowKind;
MPI_Win open_window(WindowKind kind, size_t length, int unit, void *base);
#define EACH_KIND(kind) for (WindowKind kind = CREATED; kind < KINDS; kind++)

// Makes the completed remote accesses of all ranks visible to loads from this one's part of the window.
void settle(MPI_Win window);
