// Cases and checks for the MPI and OpenSHMEM programs. Every rank runs every case that the command line names.
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

// Defines the case "FILE/name".
#define CASE(name)                                                                          \
    static void name(void);                                                                 \
    __attribute__((constructor)) static void add_##name(void) { add_case(__FILE__, #name, name); } \
    static void name(void)

#define CHECK(condition) ((condition) ? (void)0 : fail(__FILE__, __LINE__, #condition))
#define COUNT(array) ((int)(sizeof(array) / sizeof *(array)))

// Lengths in bytes, on both sides of where libraries change from inline to fragments to rendezvous.
enum { LENGTHS = 7, LONGEST = (1 << 20) + 3, BULK = 8 << 20 };
extern const int lengths[LENGTHS];
#define EACH_LENGTH(length) \
    for (int at_ = 0, length; at_ < LENGTHS && (length = lengths[at_], true); at_++)

// This rank and the number of ranks, which is even; its neighbours in a ring; and its partner in the other
// half, which is the other host when there are two. The ranks of the first half lead.
extern int rank, ranks, next, previous, partner;
extern bool leads;

// Buffers that last until the case ends: zeroes, or bytes that depend on the seed and on their position.
void *blank(size_t length);
void *patterned(size_t length, int seed);
bool has_pattern(const void *buffer, size_t length, int seed);

void add_case(const char *file, const char *name, void (*body)(void));
_Noreturn void fail(const char *file, int line, const char *what);

// Runs the named cases, each under a time limit. Rank 0 prints "ok NAME" once all ranks have passed it.
void run_cases(char **names, int own_rank, int rank_count, void (*barrier)(void));
