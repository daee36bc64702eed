// Two processes of one host run as hardened services that may open Unix and Internet sockets but no netlink socket,
// so they cannot list the network interfaces.
// Right: they still talk by worker address, through shared memory.
// After n0-computer/iroh#3265 and zeromq/libzmq#4737.
#include "kit.h"
#include "sandbox.h"

static void rank(const char *self, const char *other) {
    forbid_family(AF_NETLINK); // the fault
    start(0);
    step(PATIENCE_S, "talking by worker address");
    exchange(pair_up(self, other, UCP_ERR_HANDLING_MODE_NONE), 4 * MIB);
}

static void left(void) { rank("left", "right"); }
static void right(void) { rank("right", "left"); }

void scenario(void) {
    SPAWN(HERE, left);
    SPAWN(HERE, right);
    clear_stage();
    expect_quiet_loopback();
}
