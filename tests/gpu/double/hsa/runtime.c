/* A stand-in for ROCm's libhsa-runtime64.so.1 with two pages: one of a GPU's, on which the CPU faults, and one of pinned
 * host memory. The names and values are those of hsa.h and hsa_ext_amd.h. */
#include <stdint.h>
#include <sys/mman.h>

enum { PAGE = 4096, POINTER_TYPE_HSA = 1, AGENT_INFO_DEVICE = 17, INVALID_ARGUMENT = 0x1001 };

struct pointer_info {
    uint32_t size, type;
    void *agent_base, *host_base;
    uint64_t length;
    void *user_data;
    uint64_t owner;
};

/* By the type of their device: the CPU is 0, and a GPU 1. An agent's handle is that plus 1. */
static char *pages[2];

void *double_page(int device_type) {
    int rights = device_type ? PROT_NONE : PROT_READ | PROT_WRITE;
    return pages[device_type] = mmap(0, PAGE, rights, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
}

int hsa_amd_pointer_info(const char *pointer, struct pointer_info *info, void *allocate, void *count, void *agents) {
    if (info->size < sizeof *info || allocate || count || agents) return INVALID_ARGUMENT;
    info->type = 0;
    for (int type = 0; type < 2; type++)
        if (pages[type] && (uintptr_t)(pointer - pages[type]) < PAGE) info->type = POINTER_TYPE_HSA, info->owner = type + 1;
    return 0;
}

int hsa_agent_get_info(uint64_t agent, int attribute, uint32_t *value) {
    *value = agent - 1;
    return attribute == AGENT_INFO_DEVICE && *value < 2 ? 0 : INVALID_ARGUMENT;
}
