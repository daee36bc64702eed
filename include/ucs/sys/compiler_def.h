/* General macros that UCP programs are used to getting with the interface. */
#ifndef RUCX_COMPILER_DEF_H
#define RUCX_COMPILER_DEF_H

#include <stddef.h>
#include <stdint.h>

#ifndef __cplusplus
#define BEGIN_C_DECLS
#define END_C_DECLS
#else
#define BEGIN_C_DECLS extern "C" {
#define END_C_DECLS }
#endif

/* Bit `n` alone, the `n` lowest bits, and bit `n` of a value. */
#define UCS_BIT(n) (1UL << (n))
#define UCS_MASK(n) ((n) < 64 ? ~(~0UL << ((n) & 63)) : ~0UL)
#define UCS_BIT_GET(value, n) (((value) & UCS_BIT(n)) != 0)

/* Pointer arithmetic in bytes. */
#define UCS_PTR_BYTE_OFFSET(pointer, bytes) ((void *)((uintptr_t)(pointer) + (uintptr_t)(bytes)))
#define UCS_PTR_BYTE_DIFF(from, to) ((ptrdiff_t)((intptr_t)(to) - (intptr_t)(from)))

#define ucs_static_array_size(array) (sizeof(array) / sizeof *(array))
#define ucs_offsetof(type, field) offsetof(type, field)
#define ucs_container_of(pointer, type, field) ((type *)((uintptr_t)(pointer) - offsetof(type, field)))

#define ucs_likely(condition) __builtin_expect((condition), 1)
#define ucs_unlikely(condition) __builtin_expect((condition), 0)

#define UCS_F_ALWAYS_INLINE __inline__ __attribute__((__always_inline__))
#define UCS_F_MAYBE_UNUSED __attribute__((__unused__))
#define UCS_V_UNUSED __attribute__((__unused__))
#define UCS_S_PACKED __attribute__((__packed__))

#endif
