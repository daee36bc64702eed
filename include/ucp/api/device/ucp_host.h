/* The host's side of transfers that GPU code starts. They need hardware support: expect
 * UCS_ERR_UNSUPPORTED. */
#ifndef RUCX_DEVICE_H
#define RUCX_DEVICE_H

#include <ucp/api/ucp.h>

BEGIN_C_DECLS

/* Bits of `field_mask` in ucp_device_mem_list_elem_t. */
enum ucp_device_mem_list_elem_field {
    UCP_DEVICE_MEM_LIST_ELEM_FIELD_MEMH = 1 << 0,
    UCP_DEVICE_MEM_LIST_ELEM_FIELD_RKEY = 1 << 1,
    UCP_DEVICE_MEM_LIST_ELEM_FIELD_LOCAL_ADDR = 1 << 2,
    UCP_DEVICE_MEM_LIST_ELEM_FIELD_REMOTE_ADDR = 1 << 3,
    UCP_DEVICE_MEM_LIST_ELEM_FIELD_LENGTH = 1 << 4,
    UCP_DEVICE_MEM_LIST_ELEM_FIELD_EP = 1 << 5
};

/* One local or remote buffer. */
typedef struct ucp_device_mem_list_elem {
    uint64_t field_mask;
    ucp_mem_h memh;
    void *local_addr;
    size_t length;
    uint64_t remote_addr;
    ucp_rkey_h rkey;
    ucp_ep_h ep;
} ucp_device_mem_list_elem_t;

/* Bits of `field_mask` in ucp_device_mem_list_params_t. */
enum ucp_device_mem_list_params_field {
    UCP_DEVICE_MEM_LIST_PARAMS_FIELD_ELEMENTS = 1 << 0,
    UCP_DEVICE_MEM_LIST_PARAMS_FIELD_ELEMENT_SIZE = 1 << 1,
    UCP_DEVICE_MEM_LIST_PARAMS_FIELD_NUM_ELEMENTS = 1 << 2,
    UCP_DEVICE_MEM_LIST_PARAMS_FIELD_WORKER = 1 << 3
};

/* An array of buffers, `element_size` bytes apart. */
typedef struct ucp_device_mem_list_params {
    uint64_t field_mask;
    size_t element_size;
    size_t num_elements;
    ucp_worker_h worker;
    const ucp_device_mem_list_elem_t *elements;
} ucp_device_mem_list_params_t;

/* Bits of `field_mask` in ucp_device_counter_params_t. */
enum ucp_device_counter_params_field {
    UCP_DEVICE_COUNTER_PARAMS_FIELD_MEM_TYPE = 1 << 0,
    UCP_DEVICE_COUNTER_PARAMS_FIELD_MEMH = 1 << 1
};

/* Where a counter lies. */
typedef struct ucp_device_counter_params {
    uint64_t field_mask;
    ucs_memory_type_t mem_type;
    ucp_mem_h memh;
} ucp_device_counter_params_t;

/* Describes local buffers to GPU code. */
ucs_status_t ucp_device_local_mem_list_create(const ucp_device_mem_list_params_t *params,
                                              ucp_device_local_mem_list_h *list);

/* Describes peers' buffers to GPU code. */
ucs_status_t ucp_device_remote_mem_list_create(const ucp_device_mem_list_params_t *params,
                                               ucp_device_remote_mem_list_h *list);

/* The number of buffers in a list of either kind. */
uint32_t ucp_device_get_mem_list_length(const void *list);

/* Frees a list of either kind. */
void ucp_device_mem_list_release(void *list);

/* Zeroes a counter that peers' GPU code adds to. The context's attributes give its size. */
ucs_status_t ucp_device_counter_init(ucp_worker_h worker, const ucp_device_counter_params_t *params,
                                     void *counter_ptr);

/* Reads such a counter. */
uint64_t ucp_device_counter_read(ucp_worker_h worker, const ucp_device_counter_params_t *params,
                                 void *counter_ptr);

END_C_DECLS

#endif
