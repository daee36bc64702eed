// Two processes have talked, over shared memory and then over TCP, and now one makes no call for a while.
// Right: the library's threads sleep through that, and the one that makes progress blocks every signal.
#include "kit.h"
#include <glob.h>

static long field(const char *task, const char *name, int base) {
    char path[128], line[256];
    long value = -1;
    snprintf(path, sizeof path, "%s/status", task);
    FILE *file = fopen(path, "r");
    while (fgets(line, sizeof line, file))
        if (!strncmp(line, name, strlen(name))) value = base ? (long)strtoul(line + strlen(name), NULL, base) : !!strstr(line, "rucx-progress");
    fclose(file);
    return value;
}

static void idler(void) {
    start(0);
    exchange(pair_up("idler", "other", UCP_ERR_HANDLING_MODE_NONE), MIB);
    glob_t tasks;
    const char *thread = NULL;
    SYSTEM(glob("/proc/self/task/*", 0, NULL, &tasks));
    for (size_t i = 0; i < tasks.gl_pathc; i++)
        if (field(tasks.gl_pathv[i], "Name:", 0)) thread = tasks.gl_pathv[i];
    EXPECT(thread, "there is no progress thread");
    long blocked = field(thread, "SigBlk:", 16);
    EXPECT(blocked >> (SIGINT - 1) & blocked >> (SIGALRM - 1) & blocked >> (SIGRTMAX - 1) & 1, "the thread takes signals");
    step(PATIENCE_S, "waiting for a whole second without a wake-up");
    for (long before = -1, count = 0; count != before; sleep(1)) {
        before = count, count = -field("/proc/thread-self", "voluntary_ctxt_switches:", 10);
        for (size_t i = 0; i < tasks.gl_pathc; i++) count += field(tasks.gl_pathv[i], "voluntary_ctxt_switches:", 10);
    }
    announce("rested");
}

static void other(void) {
    start(0);
    exchange(pair_up("other", "idler", UCP_ERR_HANDLING_MODE_NONE), MIB);
    await("rested");
}

void scenario(void) {
    SPAWN(HERE, idler), SPAWN(HERE, other), clear_stage();
    setenv("UCX_TLS", "tcp", 1), SPAWN(HERE, idler), SPAWN(HERE, other);
}
