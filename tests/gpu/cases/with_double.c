/* What only the double can show: which calls are made. */
#include "gpu.h"

CASE(memory_stated_to_be_the_hosts_is_not_looked_up, SELF)
{
    const ucp_request_param_t host = {UCP_OP_ATTR_FIELD_MEMORY_TYPE, .memory_type = UCS_MEMORY_TYPE_HOST};
    uint8_t *data = blank(8);

    allow("cuda");
    start_cuda();
    connect_pair(UCP_FEATURE_TAG);
    long before = double_count("calls");
    CHECK_OK(await(ucp_tag_send_nbx(a->ep, data, 8, 1, &host)));
    CHECK_OK(await(ucp_tag_recv_nbx(b->worker, data, 8, 1, EXACT, &host)));
    CHECK_EQ(double_count("calls"), before);
    CHECK_OK(finish(tag_send(a->ep, data, 8, 1)));
    CHECK_EQ(double_count("calls"), before + 1);
}

CASE(an_allocation_is_told_once_to_finish_its_synchronous_copies, SELF)
{
    allow("cuda");
    start_cuda();
    connect_pair(UCP_FEATURE_TAG);
    uint8_t *memory = blank_in(DEVICE, 16);

    CHECK_OK(finish(tag_send(a->ep, memory, 8, 1)));
    CHECK_OK(finish(tag_send(a->ep, memory + 8, 8, 1)));
    CHECK_EQ(double_count("cuPointerSetAttribute"), 1);
}

static void check_copied_on_gpu(const char *names, size_t expected)
{
    allow(names);
    start_cuda();
    connect_pair(UCP_FEATURE_TAG);
    struct op *send = NULL;

    ON(a) send = tag_send(a->ep, blank_in(DEVICE, LARGE), LARGE, 1);
    ON(b) CHECK_OK(finish(tag_recv(b->worker, blank_in(DEVICE, LARGE), LARGE, 1, EXACT)));
    ON(a) CHECK_OK(finish(send));
    ON(b) CHECK_EQ(double_count("bytes copied on GPU"), expected);
}

CASE(cuda_ipc_in_tls_allows_one_copy, SHM | SHM_2P)
{
    check_copied_on_gpu("cuda_copy,cuda_ipc", LARGE);
}

CASE(cuda_copy_alone_stages, SHM_2P)
{
    check_copied_on_gpu("cuda_copy", 0);
}
