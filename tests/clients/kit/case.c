// Keeps the list of cases and runs them.
#include "case.h"

#include <signal.h>
#include <stdio.h>
#include <unistd.h>

enum { SECONDS_A_CASE = 20 };

const int lengths[LENGTHS] = {0, 1, 100, 2000, 8300, 70000, LONGEST};
int rank, ranks, next, previous, partner;
bool leads;

static struct {
    char name[128];
    void (*body)(void);
} cases[256];
static int case_count;

static void *buffers[4096];
static _Atomic int buffer_count;

void fail(const char *file, int line, const char *what) {
    printf("error: rank %d, %s:%d: %s\n", rank, strrchr(file, '/') + 1, line, what);
    fflush(stdout);
    _exit(1);
}

static void time_is_up(int signal) {
    static const char text[] = "error: the case did not end within its time limit\n";
    _exit(write(STDOUT_FILENO, text, sizeof text - 1) < 0 ? 2 : 1);
}

void *blank(size_t length) {
    int slot = buffer_count++;
    CHECK(slot < COUNT(buffers) && (buffers[slot] = calloc(length + 1, 1)));
    return buffers[slot];
}

static uint8_t pattern_at(size_t at, int seed) { return at % 251 + (at >> 12) + seed * 37 + 1; }

void *patterned(size_t length, int seed) {
    uint8_t *bytes = blank(length);
    for (size_t at = 0; at < length; at++) bytes[at] = pattern_at(at, seed);
    return bytes;
}

bool has_pattern(const void *buffer, size_t length, int seed) {
    for (size_t at = 0; at < length; at++)
        if (((const uint8_t *)buffer)[at] != pattern_at(at, seed)) return false;
    return true;
}

void add_case(const char *file, const char *name, void (*body)(void)) {
    const char *topic = strrchr(file, '/') + 1;
    CHECK(case_count < COUNT(cases));
    snprintf(cases[case_count].name, sizeof cases->name, "%.*s/%s", (int)strcspn(topic, "."), topic, name);
    cases[case_count++].body = body;
}

void run_cases(char **names, int own_rank, int rank_count, void (*barrier)(void)) {
    rank = own_rank, ranks = rank_count;
    next = (rank + 1) % ranks, previous = (rank + ranks - 1) % ranks;
    partner = (rank + ranks / 2) % ranks, leads = rank < partner;
    CHECK(ranks % 2 == 0);
    signal(SIGALRM, time_is_up);
    for (; *names; names++) {
        int found = 0;
        while (found < case_count && strcmp(cases[found].name, *names)) found++;
        CHECK(found < case_count);
        alarm(SECONDS_A_CASE);
        cases[found].body();
        barrier();
        if (rank == 0) printf("ok %s\n", *names), fflush(stdout);
        // Nobody may fail the next case, and so end the job, before that line is out.
        barrier();
        while (buffer_count) free(buffers[--buffer_count]);
    }
    alarm(SECONDS_A_CASE); // for finalising
}
