// Containers with networks of their own share /dev/shm. They meet through a listener, and one writes to the other's memory.
// Right: all of it goes through shared memory, and nothing is left in /dev/shm when they are killed.
#include "kit.h"
#include <sched.h>

enum { SIZE = 8 * MIB };

static void enter(const char *network) {
    SYSTEM(setns(open(network, O_RDONLY), CLONE_NEWNET)); // the fault
    start(UCP_FEATURE_RMA);
    step(PATIENCE_S, "talking");
}

static void server(void) {
    enter("/run/netns/b");
    listen_on(PORT);
    void *memory = calloc(1, SIZE);
    expose("window", memory, SIZE);
    exchange(accept_peer(), 4 * MIB);
    await("written");
    EXPECT(has_pattern(memory, SIZE, 5), "the put is damaged");
}

static void client(void) {
    enter("/run/netns/a");
    await("listening");
    peer *other = dial("10.0.0.2", PORT);
    exchange(other, 4 * MIB);
    MUST(put_and_flush(other, reach(other, "window"), 0, pattern(SIZE, 5), SIZE));
    announce("written");
}

void scenario(void) {
    shell("two_hosts");
    role *roles[] = {SPAWN(HERE, server), SPAWN(HERE, client)};
    for (int i = 0; i < 2; i++) join(roles[i]);
    for (int i = 0; i < 2; i++) end_with(roles[i], SIGKILL);
    EXPECT(traffic("a-eth0") < MIB, "the data did not go through shared memory");
    shell("test -z \"$(ls -A /dev/shm)\"");
}
