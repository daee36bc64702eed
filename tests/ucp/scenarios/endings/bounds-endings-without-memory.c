// Many rendezvous messages wait for receives when the program takes every byte that malloc has. Then their connection ends.
// Right: however it ends, the process lives, and serves a new peer once memory is back.
#include "kit.h"
#include "without_memory.h"

enum { COUNT = 200000 };
static enum { SENDER_EXITS, SENDER_CLOSES, RECEIVER_CLOSES, RECEIVER_ABORTS, ENDINGS } ending;

static void sender(void) {
    static long number;
    start(0);
    await("listening");
    peer *other = dial("127.0.0.1", PORT);
    exchange(other, 1);
    for (long sent = 0; sent < COUNT; sent++) {
        ucs_status_ptr_t send = start_send(other, 1, &number, sizeof number);
        EXPECT(!UCS_PTR_IS_ERR(send), "a send failed");
        if (send) ucp_request_free(send);
        ucp_worker_progress(worker);
    }
    linger(0.5), announce("sent"), await("no memory");
    if (ending == SENDER_EXITS) exit(0);
    if (ending == SENDER_CLOSES) ucp_ep_close_nbx(other->ep, &plain);
}

static void receiver(void) {
    const ucp_request_param_t force = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS, .flags = UCP_EP_CLOSE_FLAG_FORCE};
    start(0);
    listen_on(PORT);
    peer *other = accept_peer();
    exchange(other, 1), await("sent");
    step(PATIENCE_S, "seeing ending %d without memory", ending);
    take_all_memory(RLIMIT_DATA);
    announce("no memory");
    if (ending == SENDER_EXITS)
        while (!other->errors) spin();
    else if (ending == SENDER_CLOSES) linger(1);
    else finish(ucp_ep_close_nbx(other->ep, ending == RECEIVER_ABORTS ? &force : &plain));
    give_memory_back();
    announce("memory is back");
    exchange(pair_up("receiver", "newcomer", UCP_ERR_HANDLING_MODE_NONE), MIB);
}

static void newcomer(void) {
    start(0);
    await("memory is back");
    exchange(pair_up("newcomer", "receiver", UCP_ERR_HANDLING_MODE_NONE), MIB);
}

void scenario(void) {
    setenv("UCX_RNDV_THRESH", "1", 1);
    for (ending = 0; ending < ENDINGS; ending++) SPAWN(HERE, sender), SPAWN(HERE, receiver), SPAWN(HERE, newcomer), clear_stage();
}
