// A synchronous send is never received, and its endpoint is closed gracefully. Without failure detection that is an MPI job's end.
// With it, the program loses patience and forces the close. Lastly, the peer is dead before a send and the close.
// Right: each close ends, through its request, and none succeeds.
#include "kit.h"

static enum { UNWATCHED, FORCED, DEAD } way;
#define MODE (way == UNWATCHED ? UCP_ERR_HANDLING_MODE_NONE : UCP_ERR_HANDLING_MODE_PEER)

static void receiver(void) {
    start(0);
    exchange(pair_up("receiver", "sender", MODE), 1);
}

static void sender(void) {
    const ucp_request_param_t force = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS, .flags = UCP_EP_CLOSE_FLAG_FORCE};
    // The progress thread would notice the death, and the send would then be refused.
    if (way == DEAD) setenv("RUCX_BACKGROUND_PROGRESS", "n", 1);
    start(0);
    peer *other = pair_up("sender", "receiver", MODE);
    exchange(other, 1), announce("quiet");
    while (!posted("go")) usleep(1000);
    step(30, "closing, in way %d", way);
    ucs_status_ptr_t send = (way == DEAD ? ucp_tag_send_nbx : ucp_tag_send_sync_nbx)(other->ep, "x", 1, 9, &plain);
    ucs_status_ptr_t close = ucp_ep_close_nbx(other->ep, &plain);
    EXPECT(!UCS_PTR_IS_ERR(send) && UCS_PTR_IS_PTR(close), "a call did not start its operation");
    if (way == FORCED) {
        linger(1);
        EXPECT(pending(close), "the close did not wait");
        MUST(finish(ucp_ep_close_nbx(other->ep, &force)));
        EXPECT(finish(send) == UCS_ERR_CANCELED, "the send was not cancelled");
    }
    EXPECT(finish(close) != UCS_OK, "the close succeeded");
}

void scenario(void) {
    for (int tcp = 0; tcp < 2; tcp++)
        for (way = UNWATCHED; way <= DEAD; way++) {
            if (tcp) setenv("UCX_TLS", "tcp", 1);
            role *target = SPAWN(HERE, receiver);
            SPAWN(HERE, sender);
            await("quiet"), join(target);
            if (way == DEAD) end_with(target, SIGKILL);
            announce("go"), clear_stage();
        }
}
