/* Things may be destroyed in any order, in any process and from any thread. */
#include "conformance.h"

#include <dirent.h>
#include <signal.h>
#include <sys/wait.h>

#define FEATURES (UCP_FEATURE_TAG | UCP_FEATURE_STREAM | UCP_FEATURE_AM | UCP_FEATURE_RMA)

CASE(loading_starts_no_thread_and_handles_no_signal, ONCE)
{
    DIR *tasks = opendir("/proc/self/task");
    struct sigaction action;
    int threads = 0;

    CHECK(ucp_get_version_string() != NULL);
    for (struct dirent *task; (task = readdir(tasks));)
        threads += *task->d_name != '.';
    CHECK_EQ(threads, 1);
    connect_pair(FEATURES);
    check_route(a, a->ep, b);
    for (int signal = 1; signal < 32; signal++)
        CHECK(sigaction(signal, NULL, &action) == 0 && (action.sa_handler == SIG_DFL || action.sa_handler == SIG_IGN));
}

CASE(context_may_be_cleaned_up_before_its_worker_and_regions, PAIRS)
{
    connect_pair(FEATURES);
    struct window window = open_window(KiB, BY_LIBRARY);

    ucp_cleanup(b->context);
    check_route(a, a->ep, b);
    CHECK_OK(finish(put(window, 0, "x", 1)));
    CHECK_OK(finish(ep_flush(a->ep)));
    CHECK_SAME(window.memory, "x", 1);
    ucp_worker_destroy(b->worker);
    b->worker = NULL;
    CHECK_OK(ucp_mem_unmap(b->context, window.memh));
    close_peer(a);
    ucp_rkey_destroy(window.rkey);
}

CASE(requests_listeners_and_endpoints_outlive_their_worker, NETWORK)
{
    connect_pair(FEATURES);
    struct server *server = listen_on(b, loopback(AF_INET));
    struct op *done = tag_recv(b->worker, NULL, 0, 1, EXACT), *pending = tag_recv(b->worker, NULL, 0, 2, EXACT);

    CHECK_OK(finish(tag_send(a->ep, NULL, 0, 1)));
    WAIT_UNTIL(done->done);
    ucp_worker_destroy(b->worker);
    b->worker = NULL;

    CHECK_ERROR(finish(tag_send(b->ep, "x", 1, 7)));
    CHECK_OK(finish(ep_close(b->ep)));
    ucp_cleanup(b->context);
    ucp_listener_destroy(server->listener);
    CHECK_OK(finish(done));
    CHECK_STATUS(await(pending->request), UCS_ERR_CANCELED);
    CHECK(!pending->done);
}

CASE(operations_are_seen_to_end_before_the_close_that_cancels_them, LOCAL)
{
    connect_pair(FEATURES);
    struct op *recv = stream_recv(a->ep, blank(1), 1), *send = tag_send_sync(a->ep, "x", 1, 7);

    CHECK_OK(finish(ep_close(a->ep, .flags = UCP_EP_CLOSE_FLAG_FORCE)));
    CHECK(recv->done && send->done);
    CHECK_STATUS(finish(recv), UCS_ERR_CANCELED);
    CHECK_STATUS(finish(send), UCS_ERR_CANCELED);
}

CASE(forked_child_may_tear_down_what_it_inherited, PAIRS)
{
    int status;

    connect_pair(FEATURES);
    struct window window = open_window(KiB, BY_LIBRARY);

    check_route(a, a->ep, b);
    pid_t child = fork();

    if (child == 0) {
        ucp_ep_destroy(a->ep);
        ucp_mem_unmap(b->context, window.memh);
        close_peer(a);
        close_peer(b);
        _exit(0);
    }
    CHECK(waitpid(child, &status, 0) == child && status == 0);
    check_route(a, a->ep, b);
    CHECK_OK(finish(put(window, 0, "x", 1)));
    CHECK_OK(finish(ep_flush(a->ep)));
    CHECK_SAME(window.memory, "x", 1);
    close_window(&window);
}

static void *exchange(void *index)
{
    const ucp_tag_t tag = (uintptr_t)index;

    for (uint64_t sent = 0, got; sent < 3000; sent++) {
        void *recv = ucp_tag_recv_nbx(b->worker, &got, 8, tag, EXACT, &(ucp_request_param_t){0});

        CHECK_OK(await(ucp_tag_send_nbx(a->ep, &sent, 8, tag, &(ucp_request_param_t){0})));
        CHECK_OK(await(recv));
        CHECK_EQ(got, sent);
    }
    return NULL;
}

CASE(single_threaded_worker_is_safe_from_any_thread, LOCAL)
{
    pthread_t threads[3];

    connect_pair(FEATURES, .worker = {UCP_WORKER_PARAM_FIELD_THREAD_MODE, .thread_mode = UCS_THREAD_MODE_SINGLE});
    for (uintptr_t i = 0; i < COUNT(threads); i++)
        CHECK_EQ(pthread_create(&threads[i], NULL, exchange, (void *)i), 0);
    for (size_t i = 0; i < COUNT(threads); i++)
        pthread_join(threads[i], NULL);
}

/* A thread of Open MPI that ends closes its endpoints, while the others may be flushing them. */
CASE(endpoint_may_be_flushed_during_and_after_its_close, PAIRS)
{
    uint8_t *data = patterned(LARGE, 1);

    connect_pair(FEATURES);
    struct window window = open_window(LARGE, BY_CALLER);
    struct op *write = put(window, 0, data, LARGE), *close = ep_close(a->ep);

    CHECK_OK(finish(ep_flush(a->ep)));
    CHECK_SAME(window.memory, data, LARGE);
    CHECK_OK(finish(write));
    CHECK_OK(finish(close));
    CHECK_OK(finish(ep_flush(a->ep)));
    CHECK_ERROR(finish(tag_send(a->ep, NULL, 0, 1)));
    CHECK_ERROR(finish(ep_close(a->ep)));
}

/* UCXX takes no other status for this, but for a timeout. */
CASE(worker_that_has_gone_is_unreachable, PAIRS)
{
    open_pair(FEATURES);
    close_peer(b);
    a->ep = connect_to(a, b, &a->failure);
    CHECK_STATUS(finish(tag_send(a->ep, NULL, 0, 1)), UCS_ERR_UNREACHABLE);
    WAIT_UNTIL(a->failure.calls);
    CHECK_STATUS(a->failure.status, UCS_ERR_UNREACHABLE);
}
