// A connected client forks one child that makes a context and connects by itself, and one that outlives it.
// Right: the first child works and does its parent no harm, and the second does not hide its parent's death.
#include "kit.h"
#include <sys/wait.h>

static const char *server_ip;

static void server(void) {
    start(0);
    listen_on(PORT);
    peer *parent = accept_peer();
    exchange(parent, MIB);
    exchange(accept_peer(), MIB);
    exchange(parent, MIB);
    announce("served");
    await("dead");
    step(5, "waiting for the error");
    while (!parent->errors) spin();
}

static void client(void) {
    start(0);
    await("listening");
    peer *server = dial(server_ip, PORT);
    exchange(server, MIB);
    int status;
    if (!fork()) {
        stop();
        start(0);
        peer *own = dial(server_ip, PORT);
        exchange(own, MIB);
        hang_up(own);
        stop();
        _exit(0);
    }
    EXPECT(wait(&status) > 0 && status == 0, "the child failed");
    if (!fork()) sleep(20), _exit(0);
    exchange(server, MIB);
}

void scenario(void) {
    shell("two_hosts");
    for (int near = 0; near < 2; near++) {
        server_ip = near ? "127.0.0.1" : "10.0.0.2";
        SPAWN(near ? HERE : "b", server);
        role *parent = SPAWN(near ? HERE : "a", client);
        await("served");
        end_with(parent, SIGKILL);
        announce("dead");
        clear_stage();
    }
}
