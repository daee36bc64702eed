// Endpoints without error handling are patient. Their peer dies or is cut off all the same.
// Right: a dead peer is reported at once, a time-out that the user has set applies, and so does the default one for a
// side that asks for failure detection after its peer has connected without.
#include "kit.h"

enum { TAG = 1 };

static ucs_status_t send_and_flush(peer *other) {
    ucs_status_t status = finish(start_send(other, TAG, pattern(64 * MIB, 1), 64 * MIB));
    return status != UCS_OK ? status : finish(ucp_ep_flush_nbx(other->ep, &plain));
}

static void idler(void) {
    start(0);
    publish_address("idler");
}

static void caller_of_the_dead(void) {
    start(0);
    await("dead");
    step(5, "calling a dead peer");
    EXPECT(send_and_flush(connect_to("idler", UCP_ERR_HANDLING_MODE_NONE)) != UCS_OK, "the send succeeded");
}

static void hasty(void) {
    setenv("RUCX_CONNECT_TIMEOUT", "1s", 1), setenv("RUCX_PEER_TIMEOUT", "2s", 1);
    start(0);
    peer *other = connect_to("idler", UCP_ERR_HANDLING_MODE_NONE);
    must(finish(start_send(other, TAG, "", 0)), "a send");
    announce("connected"), await("cut");
    step(8, "waiting for the time-outs that were set");
    EXPECT(send_and_flush(other) != UCS_OK, "a send over a cut link succeeded");
    EXPECT(send_and_flush(connect_to("idler", UCP_ERR_HANDLING_MODE_NONE)) != UCS_OK, "a new connection succeeded");
}

static void patient(void) {
    start(0);
    publish_address("patient");
    must(finish(start_send(connect_to("watchful", UCP_ERR_HANDLING_MODE_NONE), TAG, "", 0)), "a send");
}

static void watchful(void) {
    start(0);
    publish_address("watchful");
    must(finish(start_receive(TAG, NULL, 0)), "a receive");
    peer *other = connect_to("patient", UCP_ERR_HANDLING_MODE_PEER);
    announce("watching"), await("cut");
    for (step(30, "waiting for the error"); !other->errors;) ucp_worker_progress(worker), usleep(1000);
}

void scenario(void) {
    shell("two_hosts");
    role *victim = SPAWN("b", idler);
    SPAWN("a", caller_of_the_dead);
    await("idler"), end_with(victim, SIGKILL), announce("dead");
    clear_stage();

    SPAWN("b", idler), SPAWN("a", hasty), SPAWN("b", patient), SPAWN("a", watchful);
    await("connected"), await("watching");
    shell("ip link set dev a-eth0 nomaster"); // the fault
    announce("cut");
}
