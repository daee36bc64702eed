// Hundreds of connections to a listener stay silent, more than the server has descriptors.
// Right: they hold only some of them, and a client that comes in the middle is served in time.
#include "kit.h"
#include <arpa/inet.h>

enum { STRANGERS = 600, LIMIT = 256 };

static void server(void) {
    SYSTEM(setrlimit(RLIMIT_NOFILE, &(struct rlimit){LIMIT, LIMIT}));
    start(0);
    listen_on(PORT);
    peer *client = accept_peer();
    exchange(client, MIB);
    EXPECT(open_descriptors() < LIMIT / 2, "%d descriptors are open", open_descriptors());
    EXPECT(connection_requests == 1, "the program saw %d requests", connection_requests);
}

static void client(void) {
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons(PORT), .sin_addr = {inet_addr("10.0.0.2")}};
    await("listening");
    for (int i = 0; i < STRANGERS; i++) SYSTEM(connect(socket(AF_INET, SOCK_STREAM, 0), (struct sockaddr *)&address, sizeof address));
    start(0);
    step(15, "connecting");
    exchange(dial("10.0.0.2", PORT), MIB);
}

void scenario(void) {
    shell("two_hosts");
    SPAWN("b", server);
    SPAWN("a", client);
}
