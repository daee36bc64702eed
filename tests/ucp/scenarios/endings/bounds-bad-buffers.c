// A program sends from, or receives into, a large buffer of which a part is unmapped or protected. With kernel copies, through
// the ring, and over TCP.
// Right: the send and the receive both fail, nobody crashes, and the endpoint goes on.
#include "kit.h"
#include <sys/mman.h>

enum { SIZE = 8 * MIB };
enum flaw { NONE, PROTECTED_HALF, HOLE };

static void *buffer_with(enum flaw flaw) {
    char *memory = mmap(NULL, SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (flaw == PROTECTED_HALF) SYSTEM(mprotect(memory + SIZE / 2, SIZE / 2, PROT_NONE));
    if (flaw == HOLE) SYSTEM(munmap(memory + SIZE / 2 + 64 * KIB, sysconf(_SC_PAGESIZE)));
    return memory;
}

static void side(const char *self, const char *name, bool sends) {
    start(0);
    peer *other = pair_up(self, name, UCP_ERR_HANDLING_MODE_PEER);
    exchange(other, MIB);
    for (int round = 0; round < 4; round++) {
        step(30, "over %s, round %d", getenv("UCX_TLS"), round);
        void *memory = buffer_with(round % 2 == sends ? PROTECTED_HALF + round / 2 : NONE);
        ucs_status_t status = finish(sends ? start_send(other, 9, memory, SIZE) : start_receive(9, memory, SIZE));
        EXPECT(status == UCS_ERR_INVALID_PARAM, "it said \"%s\"", status_text(status));
        exchange(other, MIB);
    }
}

static void sender(void) { side("sender", "receiver", true); }
static void receiver(void) { side("receiver", "sender", false); }

void scenario(void) {
    const char *transports[] = {"sm", "posix", "tcp"};
    for (int i = 0; i < 3; i++) setenv("UCX_TLS", transports[i], 1), SPAWN(HERE, sender), SPAWN(HERE, receiver), clear_stage();
}
