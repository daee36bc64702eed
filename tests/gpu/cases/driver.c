#include "gpu.h"

#include <stdio.h>

void *driver;

void allow(const char *names)
{
    char list[100];

    if (getenv("UCX_TLS")) {
        snprintf(list, sizeof list, "%s,%s", getenv("UCX_TLS"), names);
        setenv("UCX_TLS", list, 1);
    }
}

void start_cuda(void)
{
    size_t context;

    CHECK(getenv("RUCX_TEST_CUDA") != NULL);
    CHECK((driver = dlopen(getenv("RUCX_TEST_CUDA"), RTLD_NOW)) != NULL);
    CU(cuInit, 0, 0, 0);
    CU(cuDevicePrimaryCtxRetain, (size_t)&context, 0, 0);
    CU(cuCtxPushCurrent_v2, context, 0, 0);
}

bool cuda_is_loaded(void)
{
    return dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD) != NULL;
}

void double_remove(const char *name)
{
    enum { NOT_SUPPORTED = 801 };

    ((void (*)(const char *, long, int))dlsym(driver, "double_fail"))(name, 0, NOT_SUPPORTED);
}

long double_count(const char *what)
{
    long (*count)(const char *) = dlsym(driver, "double_count");

    return count ? count(what) : -1;
}

void *copy_to(int type, const void *data, size_t size)
{
    uint8_t *host = blank(size), *memory;

    if (data)
        memcpy(host, data, size);
    if (type == HOST)
        return host;
    if (type == DEVICE)
        CU(cuMemAlloc_v2, (size_t)&memory, size + GUARD, 0);
    else
        CU(cuMemAllocManaged, (size_t)&memory, size + GUARD, 1);
    CU(cuMemcpy, (size_t)memory, (size_t)host, size + GUARD);
    CU(cuStreamSynchronize, 0, 0, 0);
    free(host);
    return memory;
}

void *blank_in(int type, size_t size)
{
    return copy_to(type, NULL, size);
}

void release(int type, void *memory)
{
    if (type == HOST)
        free(memory);
    else
        CU(cuMemFree_v2, (size_t)memory, 0, 0);
}

void check_holds(int type, const void *memory, const void *data, size_t size)
{
    uint8_t *got = blank(size);

    if (type == HOST)
        memcpy(got, memory, size + GUARD);
    else
        CU(cuMemcpy, (size_t)got, (size_t)memory, size + GUARD);
    check_same(NULL, "the buffer", got, data, size);
    check_blank(NULL, "what follows the buffer", got + size, GUARD);
    free(got);
}
