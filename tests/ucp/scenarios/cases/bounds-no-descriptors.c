// A client makes endpoints until its descriptors run out, and then closes some.
// Right: the ones too many fail and the others work, and new ones work again afterwards. On one host none is too many.
#include "kit.h"

enum { COUNT = 100, TAG = 1 };
static int near;

static void server(void) {
    start(0);
    listen_on(PORT);
    while (!posted("done")) try_accept(), spin();
}

static void client(void) {
    SYSTEM(setrlimit(RLIMIT_NOFILE, &(struct rlimit){COUNT / 2, COUNT / 2}));
    start(0);
    await("listening");
    const char *server_ip = near ? "127.0.0.1" : "10.0.0.2";
    peer *peers[COUNT];
    int working = 0;
    for (int i = 0; i < COUNT; i++) {
        step(15, "making endpoint %d", i);
        peers[i] = dial(server_ip, PORT);
        working += peers[i]->ep && finish(start_send(peers[i], TAG, "", 1)) == UCS_OK;
    }
    EXPECT(near ? working == COUNT : working > COUNT / 5 && working < COUNT / 2, "%d endpoints work", working);
    must(finish(start_send(peers[0], TAG, "", 1)), "a send on the first");
    for (int i = 0; i < COUNT; i++) if (peers[i]->ep) hang_up(peers[i]);
    must(finish(start_send(dial(server_ip, PORT), TAG, "", 1)), "a send afterwards");
    announce("done");
}

void scenario(void) {
    shell("two_hosts");
    for (near = 0; near < 2; near++) {
        SPAWN(near ? HERE : "b", server);
        SPAWN(near ? HERE : "a", client);
        clear_stage();
    }
}
