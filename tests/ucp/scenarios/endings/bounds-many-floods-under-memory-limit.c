// Four senders flood a receiver that has 24 MiB left under `ulimit -d`, while it polls or while it computes. It then takes a
// message from each in turn, so that its receives look far into the queue and most messages go by rendezvous.
// Right: everything arrives in order.
#include "kit.h"
#include "without_memory.h"

enum { SENDERS = 4, COUNT = 100000 };
static long identity;
static bool computes;
static struct { _Atomic long connected, done; } *senders;

static void sender(void) {
    static long numbers[COUNT];
    start(0);
    peer *other = connect_to("receiver", UCP_ERR_HANDLING_MODE_PEER);
    MUST(finish(ucp_ep_flush_nbx(other->ep, &plain)));
    senders->connected++;
    await("limited");
    for (long number = 0; number < COUNT; number++) {
        numbers[number] = number;
        ucs_status_ptr_t send = start_send(other, identity, &numbers[number], sizeof *numbers);
        EXPECT(!UCS_PTR_IS_ERR(send), "a send failed");
        if (send) ucp_request_free(send);
        if (number % 64 == 0) step(PATIENCE_S, "sending"), spin();
    }
    linger(0.3);
    senders->done++;
}

static void receiver(void) {
    start(0);
    publish_address("receiver");
    while (senders->connected < SENDERS) spin();
    leave_only(24 * MIB, RLIMIT_DATA);
    announce("limited");
    step(PATIENCE_S, "being flooded");
    while (senders->done < SENDERS) computes ? (void)usleep(1000) : spin();
    for (long expected = 0, number; expected < COUNT; expected++)
        for (int from = 0; from < SENDERS; from++) {
            if (expected % 4096 == 0) step(PATIENCE_S, "receiving");
            must(finish(start_receive(from, &number, sizeof number)), "a receive");
            EXPECT(number == expected, "message %ld came in place of %ld", number, expected);
        }
}

void scenario(void) {
    for (int way = 0; way < 2; way++) {
        computes = way, senders = shared(sizeof *senders);
        for (identity = 0; identity < SENDERS; identity++) SPAWN(HERE, sender);
        SPAWN(HERE, receiver), clear_stage();
    }
}
