/* The library, its settings and contexts. */
#ifndef RUCX_CONTEXT_H
#define RUCX_CONTEXT_H

#include <ucp/api/rucx/handles.h>
#include <ucp/api/ucp_version.h>

BEGIN_C_DECLS

/* What a context will be used for. */
enum ucp_feature {
    UCP_FEATURE_TAG = 1 << 0,
    UCP_FEATURE_RMA = 1 << 1,
    UCP_FEATURE_AMO32 = 1 << 2,
    UCP_FEATURE_AMO64 = 1 << 3,
    UCP_FEATURE_WAKEUP = 1 << 4,
    UCP_FEATURE_STREAM = 1 << 5,
    UCP_FEATURE_AM = 1 << 6,
    UCP_FEATURE_EXPORTED_MEMH = 1 << 7,
    UCP_FEATURE_DEVICE = 1 << 8
};

/* Prepares the caller's bytes of a request: once when they are allocated, not at each reuse. */
typedef void (*ucp_request_init_callback_t)(void *request);

/* Undoes that, before the bytes are freed. */
typedef void (*ucp_request_cleanup_callback_t)(void *request);

/* Bits of `field_mask` in ucp_params_t. */
enum ucp_params_field {
    UCP_PARAM_FIELD_FEATURES = 1 << 0,
    UCP_PARAM_FIELD_REQUEST_SIZE = 1 << 1,
    UCP_PARAM_FIELD_REQUEST_INIT = 1 << 2,
    UCP_PARAM_FIELD_REQUEST_CLEANUP = 1 << 3,
    UCP_PARAM_FIELD_TAG_SENDER_MASK = 1 << 4,
    UCP_PARAM_FIELD_MT_WORKERS_SHARED = 1 << 5,
    UCP_PARAM_FIELD_ESTIMATED_NUM_EPS = 1 << 6,
    UCP_PARAM_FIELD_ESTIMATED_NUM_PPN = 1 << 7,
    UCP_PARAM_FIELD_NAME = 1 << 8,
    UCP_PARAM_FIELD_NODE_LOCAL_ID = 1 << 9
};

/* How to make a context. Only `features` is required. */
typedef struct ucp_params {
    uint64_t field_mask;
    uint64_t features;
    size_t request_size;
    ucp_request_init_callback_t request_init;
    ucp_request_cleanup_callback_t request_cleanup;
    uint64_t tag_sender_mask;
    int mt_workers_shared;
    size_t estimated_num_eps;
    size_t estimated_num_ppn;
    const char *name;
    size_t node_local_id;
} ucp_params_t;

/* Bits of `field_mask` in ucp_context_attr_t. */
enum ucp_context_attr_field {
    UCP_ATTR_FIELD_REQUEST_SIZE = 1 << 0,
    UCP_ATTR_FIELD_THREAD_MODE = 1 << 1,
    UCP_ATTR_FIELD_MEMORY_TYPES = 1 << 2,
    UCP_ATTR_FIELD_NAME = 1 << 3,
    UCP_ATTR_FIELD_DEVICE_COUNTER_SIZE = 1 << 4
};

/* Facts about a context. `request_size` is the room to leave below a request that the caller provides. */
typedef struct ucp_context_attr {
    uint64_t field_mask;
    size_t request_size;
    ucs_thread_mode_t thread_mode;
    uint64_t memory_types;
    char name[UCP_ENTITY_NAME_MAX];
    size_t device_counter_size;
} ucp_context_attr_t;

/* Bits of `field_mask` in ucp_lib_attr_t. */
enum ucp_lib_attr_field {
    UCP_LIB_ATTR_FIELD_MAX_THREAD_LEVEL = 1 << 0
};

/* Facts about the library. */
typedef struct ucp_lib_attr {
    uint64_t field_mask;
    ucs_thread_mode_t max_thread_level;
} ucp_lib_attr_t;

/* The version of UCP that the loaded library implements. */
void ucp_get_version(unsigned *major_version, unsigned *minor_version, unsigned *release_number);

/* That version as static text, such as "1.23.0". */
const char *ucp_get_version_string(void);

/* Fills the fields that the mask names. Needs no context. */
ucs_status_t ucp_lib_query(ucp_lib_attr_t *attr);

/* Reads UCX_* variables, with PREFIX_UCX_* ones taking precedence. The prefix and the file may be NULL. */
ucs_status_t ucp_config_read(const char *env_prefix, const char *filename, ucp_config_t **config);

/* Changes one setting, named without its UCX_ prefix. */
ucs_status_t ucp_config_modify(ucp_config_t *config, const char *name, const char *value);

/* Writes the settings as UCX_NAME=value lines, with whatever else the flags ask for. */
void ucp_config_print(const ucp_config_t *config, FILE *stream, const char *title,
                      ucs_config_print_flags_t print_flags);

/* Frees settings. Contexts that were made from them keep their own copy. */
void ucp_config_release(ucp_config_t *config);

/* ucp_init, for a caller that names the API version it was built against. */
ucs_status_t ucp_init_version(unsigned api_major_version, unsigned api_minor_version,
                              const ucp_params_t *params, const ucp_config_t *config, ucp_context_h *context);

/* Makes a context. With a NULL config, the settings come from the environment. */
static inline ucs_status_t ucp_init(const ucp_params_t *params, const ucp_config_t *config,
                                    ucp_context_h *context) {
    return ucp_init_version(UCP_API_MAJOR, UCP_API_MINOR, params, config, context);
}

/* Frees a context. Destroy its workers and unmap its regions first. */
void ucp_cleanup(ucp_context_h context);

/* Fills the fields that the mask names. */
ucs_status_t ucp_context_query(ucp_context_h context, ucp_context_attr_t *attr);

/* Writes the context's transports and devices, one to a line. */
void ucp_context_print_info(ucp_context_h context, FILE *stream);

END_C_DECLS

#endif
