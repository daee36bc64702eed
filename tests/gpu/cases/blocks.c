/* A cache of keys and values as vLLM has it: a region for each layer, of which a request wants scattered blocks. */
#include "gpu.h"

enum { BLOCKS_IN_LAYER = 2 * BLOCKS / LAYERS };

/* Odd steps visit every layer in turn, and half of each layer's blocks in no order. */
static struct layer *layer_of(struct cache *cache, int block)
{
    return &cache->layers[block * 7 % LAYERS];
}

static size_t offset_of(const struct cache *cache, int block)
{
    return block / LAYERS * 13 % BLOCKS_IN_LAYER * cache->block_size;
}

struct cache *share_cache(size_t block_size)
{
    struct cache *cache = calloc(1, sizeof *cache);
    size_t size = BLOCKS_IN_LAYER * block_size;

    cache->block_size = block_size;
    for (struct layer *layer = cache->layers; layer < cache->layers + LAYERS; layer++) {
        uint8_t *data = side ? patterned(size, layer - cache->layers) : NULL;
        struct blob key;

        layer->memory = copy_to(DEVICE, data, size);
        layer->memh   = map_memory((side ? b : a)->context, layer->memory, size);
        layer->remote = (uintptr_t)layer->memory;
        ON(b) key = pack_key(b->context, layer->memh);
        share(b, &layer->remote, sizeof layer->remote);
        share(b, &key, sizeof key);
        ON(a) CHECK_OK(ucp_ep_rkey_unpack(a->ep, key.bytes, &layer->rkey));
        free(data);
    }
    return cache;
}

void move_blocks(struct cache *cache, int count, bool put, bool with_handle)
{
    for (int block = 0; block < count; block++) {
        struct layer *layer = layer_of(cache, block);
        size_t offset = offset_of(cache, block), size = cache->block_size;
        const ucp_request_param_t param = {with_handle ? UCP_OP_ATTR_FIELD_MEMH : 0, .memh = layer->memh};
        ucs_status_ptr_t request =
            put ? ucp_put_nbx(a->ep, layer->memory + offset, size, layer->remote + offset, layer->rkey, &param)
                : ucp_get_nbx(a->ep, layer->memory + offset, size, layer->remote + offset, layer->rkey, &param);

        CHECK(!UCS_PTR_IS_ERR(request));
        if (request)
            ucp_request_free(request);
    }
    CHECK_OK(finish(ep_flush(a->ep)));
}

void copy_blocks(struct cache *cache, size_t stream)
{
    int (*copy)(uint8_t *, size_t, size_t, size_t) = dlsym(driver, "cuMemcpyAsync");

    for (int block = 0; block < BLOCKS; block++) {
        struct layer *layer = layer_of(cache, block);
        size_t offset = offset_of(cache, block);

        CHECK_EQ(copy(layer->memory + offset, layer->opened + offset, cache->block_size, stream), 0);
    }
    CU(cuStreamSynchronize, stream, 0, 0);
}

void check_blocks(struct cache *cache)
{
    size_t size = BLOCKS_IN_LAYER * cache->block_size;

    for (struct layer *layer = cache->layers; layer < cache->layers + LAYERS; layer++) {
        uint8_t *theirs = patterned(size, layer - cache->layers), *wanted = blank(size);

        for (int block = 0; block < BLOCKS; block++)
            if (layer_of(cache, block) == layer)
                memcpy(wanted + offset_of(cache, block), theirs + offset_of(cache, block), cache->block_size);
        CHECK_HOLDS(DEVICE, layer->memory, wanted, size);
        free(theirs);
        free(wanted);
    }
}
