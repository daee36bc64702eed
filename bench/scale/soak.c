// soak SECONDS: a server takes tagged messages and streams of all sizes from clients, over shared memory and TCP,
// which are killed at random. It reports its memory and descriptors after a tenth of the time and at the end.
#include "listener.h"

enum { CLIENTS = 4, PLACES = 64, LARGEST = 2 << 20 };
static char data[LARGEST];
typedef struct { _Atomic long killed, failed; } tally;

static _Noreturn void client(void) {
    srand(getpid());
    ucp_worker_h worker = open_worker(open_context(rand() % 2 ? "tcp" : NULL), UCS_THREAD_MODE_SINGLE, NULL);
    peer server;
    meet(worker, &server, false);
    for (;; usleep(2000)) {
        size_t length = 1 + rand() % (LARGEST >> rand() % 20);
        ucs_status_ptr_t send = rand() % 2 ? ucp_tag_send_nbx(server.ep, data, length, 1, &PLAIN) : ucp_stream_send_nbx(server.ep, data, length, &PLAIN);
        while (pending(send))
            if (!ucp_worker_progress(worker)) usleep(200);
        finish(worker, send);
    }
}

static _Noreturn void kill_and_replace(tally *ends) {
    pid_t clients[CLIENTS] = {0};
    for (int i = 0;; i = rand() % CLIENTS, usleep(rand() % 100000)) {
        if (clients[i]) {
            int status;
            kill(clients[i], SIGKILL), waitpid(clients[i], &status, 0);
            if (WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL) ends->killed++;
            else ends->failed++;
        }
        if (!(clients[i] = fork_tied())) client();
    }
}

static void report(const tally *ends) {
    int descriptors = -3;
    DIR *folder = opendir("/proc/self/fd");
    while (readdir(folder)) descriptors++;
    closedir(folder);
    printf("[%ld killed, %ld failed: %.1f MiB, %d descriptors] ", ends->killed, ends->failed,
           kibibytes("/proc/self/status", "RssAnon:") / 1024.0, descriptors);
}

int main(int argc, char **argv) {
    REQUIRE(argc == 2);
    tally *ends = shared(sizeof *ends);
    _Atomic bool *listening = shared(1);
    pid_t killer = fork_tied();
    if (!killer) {
        while (!*listening) usleep(1000);
        kill_and_replace(ends);
    }
    ucp_worker_h worker = open_worker(open_context(NULL), UCS_THREAD_MODE_SINGLE, NULL);
    listen_on(worker), *listening = true;
    static peer peers[PLACES];
    ucs_status_ptr_t receive = NULL;
    double start = now(), seconds = atof(argv[1]);
    for (bool warm = false; now() < start + seconds;) {
        if (!ucp_worker_progress(worker)) usleep(1000);
        while (!pending(receive)) outcome(worker, receive), receive = ucp_tag_recv_nbx(worker, data, LARGEST, 1, ALL, &PLAIN);
        for (peer *other = peers; other < peers + PLACES; other++) {
            size_t length;
            if (!other->ep && accepted < arrived) meet(worker, other, true);
            for (void *bytes; other->ep && UCS_PTR_IS_PTR(bytes = ucp_stream_recv_data_nb(other->ep, &length));)
                ucp_stream_data_release(other->ep, bytes);
            if (other->ep && other->failed) drop(worker, other);
        }
        if (!warm && now() > start + seconds / 10) warm = true, report(ends);
    }
    report(ends);
    puts("");
    kill(killer, SIGKILL), waitpid(killer, NULL, 0); // the clients go with it, before they can miss the server
    leave();
}
