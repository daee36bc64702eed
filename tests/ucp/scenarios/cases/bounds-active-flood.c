// A sender floods a neighbour with tiny active messages, faster than their handler can take them.
// Right: the receiver grows by less than 32 MiB, and handles them all in order.
#include "kit.h"

enum { COUNT = 2000000 };
static long handled;

static ucs_status_t handle(void *argument, const void *header, size_t header_length, void *data, size_t length,
                           const ucp_am_recv_param_t *param) {
    EXPECT(*(long *)data == handled++, "message %ld is out of order", handled - 1);
    for (double until = now() + 5e-7; now() < until;) {}
    return UCS_OK;
}

static void sender(void) {
    start(UCP_FEATURE_AM);
    peer *other = pair_up("sender", "receiver", UCP_ERR_HANDLING_MODE_PEER);
    await("ready");
    for (long i = 0; i < COUNT; i++) must(finish(ucp_am_send_nbx(other->ep, 0, NULL, 0, &i, sizeof i, &plain)), "a send");
}

static void receiver(void) {
    start(UCP_FEATURE_AM);
    ucp_am_handler_param_t handler = {
        .field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB | UCP_AM_HANDLER_PARAM_FIELD_FLAGS,
        .cb = handle, .flags = UCP_AM_FLAG_PERSISTENT_DATA};
    MUST(ucp_worker_set_am_recv_handler(worker, &handler));
    pair_up("receiver", "sender", UCP_ERR_HANDLING_MODE_PEER);
    long before = resident_bytes();
    announce("ready");
    while (handled < COUNT) {
        spin();
        EXPECT(resident_bytes() - before < 32 * MIB, "it has grown by %ld MiB", (resident_bytes() - before) / MIB);
    }
}

void scenario(void) {
    SPAWN(HERE, sender);
    SPAWN(HERE, receiver);
}
