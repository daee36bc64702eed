// One of two processes may copy to and from the other's memory, but not the other way round. Yama does that to a parent and its
// child; here the kernel does it because one process is not dumpable.
// Right: large messages and puts arrive intact in both directions, and through shared memory.
#include "kit.h"
#include <linux/capability.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

enum { LENGTH = 4 * MIB };

static void rank(const char *self, const char *name, bool is_open) {
    struct __user_cap_header_struct header = {_LINUX_CAPABILITY_VERSION_3};
    struct __user_cap_data_struct none[2] = {0};
    SYSTEM(syscall(SYS_capset, &header, none));
    SYSTEM(prctl(PR_SET_DUMPABLE, is_open, 0, 0, 0));
    start(UCP_FEATURE_RMA);
    step(PATIENCE_S, "exchanging messages");
    peer *other = pair_up(self, name, UCP_ERR_HANDLING_MODE_NONE);
    exchange(other, 16 * MIB);

    step(PATIENCE_S, "putting");
    void *memory = calloc(1, LENGTH);
    expose(is_open ? "open region" : "closed region", memory, LENGTH);
    window theirs = reach(other, is_open ? "closed region" : "open region");
    must(put_and_flush(other, theirs, 0, pattern(LENGTH, is_open), LENGTH), "a put");
    exchange(other, MIB);
    EXPECT(has_pattern(memory, LENGTH, !is_open), "the put is damaged");
}

static void open_one(void) { rank("open", "closed", true); }
static void closed_one(void) { rank("closed", "open", false); }

void scenario(void) {
    SPAWN(HERE, open_one);
    SPAWN(HERE, closed_one);
    clear_stage();
    expect_quiet_loopback();
}
