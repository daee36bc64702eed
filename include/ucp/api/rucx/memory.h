/* One-sided transfers: regions, their keys, put, get, atomics and ordering. */
#ifndef RUCX_MEMORY_H
#define RUCX_MEMORY_H

#include <ucp/api/rucx/request.h>

BEGIN_C_DECLS

/* For a region's `flags`. ALLOCATE makes new memory, at exactly `address` if FIXED. */
enum {
    UCP_MEM_MAP_NONBLOCK = 1 << 0,
    UCP_MEM_MAP_ALLOCATE = 1 << 1,
    UCP_MEM_MAP_FIXED = 1 << 2,
    UCP_MEM_MAP_SYMMETRIC_RKEY = 1 << 3,
    UCP_MEM_MAP_LOCK = 1 << 4
};

/* For a region's `prot`. The default is all four. */
enum {
    UCP_MEM_MAP_PROT_LOCAL_READ = 1 << 0,
    UCP_MEM_MAP_PROT_LOCAL_WRITE = 1 << 1,
    UCP_MEM_MAP_PROT_REMOTE_READ = 1 << 8,
    UCP_MEM_MAP_PROT_REMOTE_WRITE = 1 << 9
};

/* Bits of `field_mask` in ucp_mem_map_params_t. */
enum ucp_mem_map_params_field {
    UCP_MEM_MAP_PARAM_FIELD_ADDRESS = 1 << 0,
    UCP_MEM_MAP_PARAM_FIELD_LENGTH = 1 << 1,
    UCP_MEM_MAP_PARAM_FIELD_FLAGS = 1 << 2,
    UCP_MEM_MAP_PARAM_FIELD_PROT = 1 << 3,
    UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE = 1 << 4,
    UCP_MEM_MAP_PARAM_FIELD_EXPORTED_MEMH_BUFFER = 1 << 5
};

/* What to map or allocate. */
typedef struct ucp_mem_map_params {
    uint64_t field_mask;
    void *address;
    size_t length;
    unsigned flags;
    unsigned prot;
    ucs_memory_type_t memory_type;
    const void *exported_memh_buffer;
} ucp_mem_map_params_t;

/* Bits of `field_mask` in ucp_mem_attr_t. */
enum ucp_mem_attr_field {
    UCP_MEM_ATTR_FIELD_ADDRESS = 1 << 0,
    UCP_MEM_ATTR_FIELD_LENGTH = 1 << 1,
    UCP_MEM_ATTR_FIELD_MEM_TYPE = 1 << 2
};

/* Facts about a region. */
typedef struct ucp_mem_attr {
    uint64_t field_mask;
    void *address;
    size_t length;
    ucs_memory_type_t mem_type;
} ucp_mem_attr_t;

/* How memory is about to be used. */
typedef enum ucp_mem_advice {
    UCP_MADV_NORMAL = 0,
    UCP_MADV_WILLNEED = 1
} ucp_mem_advice_t;

/* Bits of `field_mask` in ucp_mem_advise_params_t. */
enum ucp_mem_advise_params_field {
    UCP_MEM_ADVISE_PARAM_FIELD_ADDRESS = 1 << 0,
    UCP_MEM_ADVISE_PARAM_FIELD_LENGTH = 1 << 1,
    UCP_MEM_ADVISE_PARAM_FIELD_ADVICE = 1 << 2
};

/* Advice on a part of a region. Every field is required. */
typedef struct ucp_mem_advise_params {
    uint64_t field_mask;
    void *address;
    size_t length;
    ucp_mem_advice_t advice;
} ucp_mem_advise_params_t;

/* Pack a handle that another process can map, instead of a remote key. */
enum ucp_memh_pack_flags {
    UCP_MEMH_PACK_FLAG_EXPORT = 1 << 0
};

/* Bits of `field_mask` in ucp_memh_pack_params_t. */
enum ucp_memh_pack_params_field {
    UCP_MEMH_PACK_PARAM_FIELD_FLAGS = 1 << 0
};

/* How to pack a region. */
typedef struct ucp_memh_pack_params {
    uint64_t field_mask;
    uint64_t flags;
} ucp_memh_pack_params_t;

/* No options so far: the mask is 0. */
typedef struct ucp_memh_buffer_release_params {
    uint64_t field_mask;
} ucp_memh_buffer_release_params_t;

/* No options so far: the mask is 0. */
typedef struct ucp_rkey_compare_params {
    uint64_t field_mask;
} ucp_rkey_compare_params_t;

/* What an atomic does to the remote word. */
typedef enum {
    UCP_ATOMIC_OP_ADD = 0,
    UCP_ATOMIC_OP_SWAP = 1,
    UCP_ATOMIC_OP_CSWAP = 2,
    UCP_ATOMIC_OP_AND = 3,
    UCP_ATOMIC_OP_OR = 4,
    UCP_ATOMIC_OP_XOR = 5,
    UCP_ATOMIC_OP_LAST = 6
} ucp_atomic_op_t;

/* What to pass for the address and the key when a ucp_dt_remote_sgl_t supplies them. */
#define UCP_REMOTE_ADDR_INVALID UINT64_MAX
#define UCP_RKEY_INVALID NULL

/* Makes a region that peers can reach, of the caller's memory or of new memory. */
ucs_status_t ucp_mem_map(ucp_context_h context, const ucp_mem_map_params_t *params, ucp_mem_h *memh);

/* Ends a region, and frees its memory if ucp_mem_map allocated it. */
ucs_status_t ucp_mem_unmap(ucp_context_h context, ucp_mem_h memh);

/* Tells where a region lies and what kind of memory it is. */
ucs_status_t ucp_mem_query(ucp_mem_h memh, ucp_mem_attr_t *attr);

/* Gives a hint, which changes no contents. */
ucs_status_t ucp_mem_advise(ucp_context_h context, ucp_mem_h memh, ucp_mem_advise_params_t *params);

/* Allocates the size that `mem_spec` spells, such as "64k", describes the region and frees it. */
void ucp_mem_print_info(const char *mem_spec, ucp_context_h context, FILE *stream);

/* Packs a region's key into bytes to hand to peers. */
ucs_status_t ucp_memh_pack(ucp_mem_h memh, const ucp_memh_pack_params_t *params, void **buffer,
                           size_t *buffer_size);

/* Frees those bytes. The key stays valid. */
void ucp_memh_buffer_release(void *buffer, const ucp_memh_buffer_release_params_t *params);

/* Unpacks a peer's key, for use on this endpoint. */
ucs_status_t ucp_ep_rkey_unpack(ucp_ep_h ep, const void *rkey_buffer, ucp_rkey_h *rkey);

/* Frees a key that no pending operation uses. */
void ucp_rkey_destroy(ucp_rkey_h rkey);

/* Gives a local pointer to a remote address, if the region is mapped into this process. */
ucs_status_t ucp_rkey_ptr(ucp_rkey_h rkey, uint64_t remote_addr, void **addr);

/* Orders two keys as strcmp would. Keys that compare equal can stand in for each other. */
ucs_status_t ucp_rkey_compare(ucp_worker_h worker, ucp_rkey_h rkey1, ucp_rkey_h rkey2,
                              const ucp_rkey_compare_params_t *params, int *result);

/* Writes to a peer's region. Completion frees the buffer; only a flush says that the bytes are there. */
ucs_status_ptr_t ucp_put_nbx(ucp_ep_h ep, const void *buffer, size_t count, uint64_t remote_addr,
                             ucp_rkey_h rkey, const ucp_request_param_t *param);

/* Reads from a peer's region. */
ucs_status_ptr_t ucp_get_nbx(ucp_ep_h ep, void *buffer, size_t count, uint64_t remote_addr, ucp_rkey_h rkey,
                             const ucp_request_param_t *param);

/* Changes one 4- or 8-byte word. The old value goes to `reply_buffer`, if there is one. For CSWAP,
 * `buffer` holds the value to expect and `reply_buffer` the one to store. */
ucs_status_ptr_t ucp_atomic_op_nbx(ucp_ep_h ep, ucp_atomic_op_t opcode, const void *buffer, size_t count,
                                   uint64_t remote_addr, ucp_rkey_h rkey, const ucp_request_param_t *param);

/* On each endpoint, remote accesses before the fence take effect before those after it. Does not wait. */
ucs_status_t ucp_worker_fence(ucp_worker_h worker);

/* Completes once the endpoint's earlier remote accesses have taken effect at the peer. */
ucs_status_ptr_t ucp_ep_flush_nbx(ucp_ep_h ep, const ucp_request_param_t *param);

/* The same for all the worker's endpoints. */
ucs_status_ptr_t ucp_worker_flush_nbx(ucp_worker_h worker, const ucp_request_param_t *param);

END_C_DECLS

#endif
