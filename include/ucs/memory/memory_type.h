/* Kinds of memory. */
#ifndef RUCX_MEMORY_TYPE_H
#define RUCX_MEMORY_TYPE_H

#include <ucs/sys/compiler_def.h>

/* Where a buffer lies. With UNKNOWN, the library finds out. */
typedef enum ucs_memory_type {
    UCS_MEMORY_TYPE_HOST = 0,
    UCS_MEMORY_TYPE_CUDA = 1,
    UCS_MEMORY_TYPE_CUDA_MANAGED = 2,
    UCS_MEMORY_TYPE_ROCM = 3,
    UCS_MEMORY_TYPE_ROCM_MANAGED = 4,
    UCS_MEMORY_TYPE_RDMA = 5,
    UCS_MEMORY_TYPE_ZE_HOST = 6,
    UCS_MEMORY_TYPE_ZE_DEVICE = 7,
    UCS_MEMORY_TYPE_ZE_MANAGED = 8,
    UCS_MEMORY_TYPE_GAUDI = 9,
    UCS_MEMORY_TYPE_LAST = 10,
    UCS_MEMORY_TYPE_UNKNOWN = 10
} ucs_memory_type_t;

/* The kinds that ordinary loads and stores reach, as a mask. */
#define UCS_MEMORY_TYPES_CPU_ACCESSIBLE                                        \
    (1ul << UCS_MEMORY_TYPE_HOST | 1ul << UCS_MEMORY_TYPE_ROCM_MANAGED |       \
     1ul << UCS_MEMORY_TYPE_ZE_HOST | 1ul << UCS_MEMORY_TYPE_ZE_MANAGED)

#endif
