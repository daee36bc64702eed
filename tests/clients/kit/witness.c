// Preloaded into a client by `observe`: notes which library makes each of its workers.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <ucp/api/ucp.h>

ucs_status_t ucp_worker_create(ucp_context_h context, const ucp_worker_params_t *params, ucp_worker_h *worker) {
    __typeof__(ucp_worker_create) *create = dlsym(RTLD_NEXT, __func__);
    // Python loads its extensions' libraries outside the global scope.
    if (!create) create = dlsym(dlopen("libucp.so.0", RTLD_LAZY | RTLD_NOLOAD), __func__);
    Dl_info library;
    FILE *log = fopen(getenv("WITNESS_LOG"), "a");
    if (!log || !dladdr(create, &library)) abort();
    fprintf(log, "%s\n", library.dli_fname);
    fclose(log);
    return create(context, params, worker);
}
