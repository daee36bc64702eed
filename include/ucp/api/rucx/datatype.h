/* Datatypes: buffers that are not plain bytes. */
#ifndef RUCX_DATATYPE_H
#define RUCX_DATATYPE_H

#include <ucp/api/rucx/handles.h>

BEGIN_C_DECLS

/* The classes of datatype, and where the class lies in a ucp_datatype_t. */
enum ucp_dt_type {
    UCP_DATATYPE_CONTIG = 0,
    UCP_DATATYPE_STRIDED = 1,
    UCP_DATATYPE_IOV = 2,
    UCP_DATATYPE_SGL = 4,
    UCP_DATATYPE_GENERIC = 7,
    UCP_DATATYPE_SHIFT = 3,
    UCP_DATATYPE_CLASS_MASK = 7
};

/* Elements of `size` bytes, side by side. */
#define ucp_dt_make_contig(size) ((ucp_datatype_t)(size) << UCP_DATATYPE_SHIFT)
/* An array of ucp_dt_iov_t. */
#define ucp_dt_make_iov() ((ucp_datatype_t)UCP_DATATYPE_IOV)
/* A ucp_dt_local_sgl_t or a ucp_dt_remote_sgl_t. */
#define ucp_dt_make_sgl() ((ucp_datatype_t)UCP_DATATYPE_SGL)

/* One piece of a scattered buffer. An operation's `count` is then the number of pieces. */
typedef struct ucp_dt_iov {
    void *buffer;
    size_t length;
} ucp_dt_iov_t;

/* Bits of `field_mask` in ucp_dt_local_sgl_t. */
enum ucp_dt_local_sgl_field {
    UCP_DT_LOCAL_SGL_FIELD_BUFFERS = 1 << 0,
    UCP_DT_LOCAL_SGL_FIELD_LENGTHS = 1 << 1,
    UCP_DT_LOCAL_SGL_FIELD_MEMHS = 1 << 2,
    UCP_DT_LOCAL_SGL_FIELD_COUNTS = 1 << 3,
    UCP_DT_LOCAL_SGL_FIELD_STRIDES = 1 << 4
};

/* The local pieces of a scattered put or get, as parallel arrays. */
typedef struct {
    uint64_t field_mask;
    void *const *buffers;
    const size_t *lengths;
    ucp_mem_h const *memhs;
    const size_t *counts;
    const size_t *strides;
} ucp_dt_local_sgl_t;

/* Bits of `field_mask` in ucp_dt_remote_sgl_t. */
enum ucp_dt_remote_sgl_field {
    UCP_DT_REMOTE_SGL_FIELD_REMOTE_ADDRS = 1 << 0,
    UCP_DT_REMOTE_SGL_FIELD_LENGTHS = 1 << 1,
    UCP_DT_REMOTE_SGL_FIELD_RKEYS = 1 << 2
};

/* Their remote counterparts. */
typedef struct {
    uint64_t field_mask;
    const uint64_t *remote_addrs;
    const size_t *lengths;
    ucp_rkey_h const *rkeys;
} ucp_dt_remote_sgl_t;

/* The caller's own packing. A `start_*` returns the state that the others take; offsets count packed
 * bytes. */
typedef struct ucp_generic_dt_ops {
    void *(*start_pack)(void *context, const void *buffer, size_t count);
    void *(*start_unpack)(void *context, void *buffer, size_t count);
    size_t (*packed_size)(void *state);
    size_t (*pack)(void *state, size_t offset, void *dest, size_t max_length);
    ucs_status_t (*unpack)(void *state, size_t offset, const void *src, size_t length);
    void (*finish)(void *state);
} ucp_generic_dt_ops_t;

/* Bits of `field_mask` in ucp_datatype_attr_t. */
enum ucp_datatype_attr_field {
    UCP_DATATYPE_ATTR_FIELD_PACKED_SIZE = 1 << 0,
    UCP_DATATYPE_ATTR_FIELD_BUFFER = 1 << 1,
    UCP_DATATYPE_ATTR_FIELD_COUNT = 1 << 2
};

/* Asks for the `packed_size` of `count` items at `buffer`. */
typedef struct ucp_datatype_attr {
    uint64_t field_mask;
    size_t packed_size;
    const void *buffer;
    size_t count;
} ucp_datatype_attr_t;

/* Makes a datatype from packing functions, which are copied. `context` goes to each start_* call. */
ucs_status_t ucp_dt_create_generic(const ucp_generic_dt_ops_t *ops, void *context, ucp_datatype_t *datatype);

/* Frees a generic datatype, and does nothing to the others. */
void ucp_dt_destroy(ucp_datatype_t datatype);

/* Tells how many bytes a buffer of this datatype takes on the wire. */
ucs_status_t ucp_dt_query(ucp_datatype_t datatype, ucp_datatype_attr_t *attr);

END_C_DECLS

#endif
