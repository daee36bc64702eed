// Contexts, each of which is a worker. This topic runs last: over TCP, a later quiet can hang on UCX.
#include <shmem.h>

#include "case.h"

CASE(each_has_its_own_quiet) {
    shmem_ctx_t context;
    char *memory = shmem_malloc(LONGEST), *in = blank(LONGEST);
    CHECK(shmem_ctx_create(0, &context) == 0);
    shmem_barrier_all();
    shmem_ctx_putmem_nbi(context, memory, patterned(LONGEST, rank), LONGEST, next);
    shmem_ctx_quiet(context);
    shmem_ctx_getmem_nbi(context, in, memory, LONGEST, next);
    shmem_ctx_quiet(context);
    CHECK(has_pattern(in, LONGEST, rank));
    shmem_barrier_all();
    shmem_ctx_destroy(context);
    shmem_free(memory);
}
