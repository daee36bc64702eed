/* Sets of processors, for a worker's `cpu_mask`. Numbers past the end of a set are ignored. */
#ifndef RUCX_CPU_SET_H
#define RUCX_CPU_SET_H

#include <stddef.h>

typedef unsigned long ucs_cpu_mask_t;

/* Processors in a set and in one of its words; a processor's word, and its bit there. */
#define UCS_CPU_SETSIZE 1024
#define UCS_NCPUBITS (sizeof(ucs_cpu_mask_t) * 8)
#define UCS_CPUELT(cpu) ((cpu) / UCS_NCPUBITS)
#define UCS_CPUMASK(cpu) (1UL << (cpu) % UCS_NCPUBITS)

typedef struct {
    ucs_cpu_mask_t ucs_bits[UCS_CPUELT(UCS_CPU_SETSIZE)];
} ucs_cpu_set_t;

static inline void rucx_cpu_assign(size_t cpu, ucs_cpu_set_t *set, int member) {
    if (cpu >= UCS_CPU_SETSIZE) return;
    set->ucs_bits[UCS_CPUELT(cpu)] &= ~UCS_CPUMASK(cpu);
    if (member) set->ucs_bits[UCS_CPUELT(cpu)] |= UCS_CPUMASK(cpu);
}

/* Empties a set, adds a processor and removes one. */
#define UCS_CPU_ZERO(set) ((void)__builtin_memset((set)->ucs_bits, 0, sizeof(ucs_cpu_set_t)))
#define UCS_CPU_SET(cpu, set) rucx_cpu_assign(cpu, set, 1)
#define UCS_CPU_CLR(cpu, set) rucx_cpu_assign(cpu, set, 0)

/* Whether the set has the processor. */
static inline int ucs_cpu_is_set(int cpu, const ucs_cpu_set_t *set) {
    return (size_t)cpu < UCS_CPU_SETSIZE && (set->ucs_bits[UCS_CPUELT(cpu)] & UCS_CPUMASK(cpu));
}

/* The lowest processor in the set, or 0 if it has none. */
static inline int ucs_cpu_set_find_lcs(const ucs_cpu_set_t *set) {
    int cpu = 0;
    while (cpu < UCS_CPU_SETSIZE && !ucs_cpu_is_set(cpu, set)) cpu++;
    return cpu % UCS_CPU_SETSIZE;
}

/* Whether the set has no processor. */
static inline int ucs_cpu_set_is_empty(const ucs_cpu_set_t *set) {
    return !ucs_cpu_is_set(ucs_cpu_set_find_lcs(set), set);
}

#endif
