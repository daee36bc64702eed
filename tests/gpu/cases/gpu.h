/* The application's side of CUDA, for cases that run in the conformance harness. RUCX_TEST_CUDA names the driver. */
#pragma once
#include "conformance.h"

#include <dlfcn.h>

extern void *driver;

/* Calls a function of up to three integers or pointers. */
#define CU(name, ...) check_equal(NULL, #name, ((int (*)(size_t, size_t, size_t))dlsym(driver, #name))(__VA_ARGS__), 0)

#define HOST    UCS_MEMORY_TYPE_HOST
#define DEVICE  UCS_MEMORY_TYPE_CUDA
#define MANAGED UCS_MEMORY_TYPE_CUDA_MANAGED

/* Adds `names` to the set-up's UCX_TLS. */
void allow(const char *names);
/* Loads the driver, and makes the first GPU's primary context current. */
void start_cuda(void);
bool cuda_is_loaded(void);
/* Has the double's function of this name act as if the driver were too old for it. */
void double_remove(const char *name);
/* How often the double was called in this way, or -1 if the driver is real. */
long double_count(const char *what);

/* `size` bytes of `data` in memory of this type, then GUARD blank ones. */
void *copy_to(int type, const void *data, size_t size);
void *blank_in(int type, size_t size);
void release(int type, void *memory);
void check_holds(int type, const void *memory, const void *data, size_t size);

/* blocks.c. Peer `a` reaches the cache of `b`, in another process. */
enum { LAYERS = 80, BLOCKS = 2000 };
struct cache {
    size_t block_size;
    struct layer {
        uint8_t *memory;
        ucp_mem_h memh;
        uint64_t remote;
        ucp_rkey_h rkey;
        size_t opened; /* where the application has opened the remote one, for copy_blocks */
    } layers[LAYERS];
};
struct cache *share_cache(size_t block_size);
/* Gets or puts the first `count` blocks, and flushes. */
void move_blocks(struct cache *cache, int count, bool put, bool with_handle);
/* Gets all blocks with a bare cuMemcpyAsync each. */
void copy_blocks(struct cache *cache, size_t stream);
/* All blocks have come, and nothing else. */
void check_blocks(struct cache *cache);

#define CHECK_HOLDS(...) (reach(HERE), check_holds(__VA_ARGS__))

/* `mine` is the type that this process uses. */
#define FOR_EACH_MIX(mine)                                                                   \
    for (int mix = 0, mine; mine = side ? mix % 3 : mix / 3, mix < 9 &&                     \
                            (note("types %d and %d", mix / 3, mix % 3), true); mix++)
