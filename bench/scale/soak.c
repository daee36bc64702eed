// soak SECONDS: a server takes tagged messages and streams of all sizes from clients, over shared memory and TCP,
// which are killed at random. It reports its memory and descriptors after a tenth of the time, half, and all.
#include "listener.h"
#include <malloc.h>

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
    // What is resident also counts freed memory that malloc keeps, so only the heap in use can show a leak.
    struct mallinfo2 heap = mallinfo2();
    printf("[%ld killed, %ld failed: %.1f MiB resident, %.2f in use, %.2f freed, %d descriptors] ", ends->killed, ends->failed,
           kibibytes("/proc/self/status", "RssAnon:") / 1024.0, (heap.uordblks + heap.hblkhd) / 0x1p20, heap.fordblks / 0x1p20, descriptors);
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
    for (int reports = 0; now() < start + seconds;) {
        if (!ucp_worker_progress(worker)) usleep(1000);
        while (!pending(receive)) outcome(worker, receive), receive = ucp_tag_recv_nbx(worker, data, LARGEST, 1, ALL, &PLAIN);
        for (peer *other = peers; other < peers + PLACES; other++) {
            size_t length;
            if (!other->ep && accepted < arrived) meet(worker, other, true);
            for (void *bytes; other->ep && UCS_PTR_IS_PTR(bytes = ucp_stream_recv_data_nb(other->ep, &length));)
                ucp_stream_data_release(other->ep, bytes);
            if (other->ep && other->failed) drop(worker, other);
        }
        if (reports < 2 && now() > start + seconds / (reports ? 2 : 10)) reports++, report(ends);
    }
    report(ends);
    puts("");
    kill(killer, SIGKILL), waitpid(killer, NULL, 0); // the clients go with it, before they can miss the server
    leave();
}
