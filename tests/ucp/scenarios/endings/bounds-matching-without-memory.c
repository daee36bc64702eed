// Many messages wait for receives. The program then takes every byte that malloc has, and receives them out of order, with
// several masks. In one run it has looked far into the queue before, so that part of that is indexed.
// Right: each receive gets the oldest message that matches.
#include "kit.h"
#include "without_memory.h"

enum { COUNT = 100000, TAGS = COUNT / 2, TAKEN = 100 };
static bool has_looked;

static void sender(void) {
    static long numbers[COUNT];
    start(0);
    peer *other = pair_up("sender", "receiver", UCP_ERR_HANDLING_MODE_PEER);
    exchange(other, 1);
    for (long number = 0; number < COUNT; number++) {
        if (number == COUNT * 3 / 4) await("looked");
        numbers[number] = number;
        MUST(finish(start_send(other, number % TAGS, &numbers[number], sizeof *numbers)));
    }
}

static void expect_message(ucp_tag_t tag, ucp_tag_t mask, long expected) {
    long number;
    MUST(finish(ucp_tag_recv_nbx(worker, &number, sizeof number, tag, mask, &plain)));
    EXPECT(number == expected, "message %ld came in place of %ld", number, expected);
}

static void receiver(void) {
    start(0);
    exchange(pair_up("receiver", "sender", UCP_ERR_HANDLING_MODE_PEER), 1);
    if (has_looked) expect_message(TAGS - 1, -1, TAGS - 1);
    announce("looked"), await("sent");
    linger(0.5);
    take_all_memory(RLIMIT_DATA);
    for (long tag = TAGS - 2; tag > TAGS - TAKEN; tag--) {
        ucp_tag_t mask = (ucp_tag_t)-1 >> tag % 3;
        expect_message(tag, mask, tag), expect_message(tag, mask, tag + TAGS);
    }
    give_memory_back();
    for (long number = 0; number <= TAGS - TAKEN; number++) expect_message(0, 0, number);
}

void scenario(void) {
    for (int way = 0; way < 2; way++) {
        has_looked = way;
        SPAWN(HERE, receiver), join(SPAWN(HERE, sender));
        announce("sent"), clear_stage();
    }
}
