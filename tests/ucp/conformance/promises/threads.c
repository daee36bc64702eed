/* Open MPI's threads race to connect to a peer, and then count on one order of messages. */
#include "conformance.h"

static void *connect_a_to_b(void *unused)
{
    return connect_to(a, b, NULL);
}

/* The race has no outcome that taking turns does not have. */
static ucp_ep_h connect_in_another_thread(void)
{
    pthread_t thread;
    void *ep;

    CHECK(!pthread_create(&thread, NULL, connect_a_to_b, NULL));
    CHECK(!pthread_join(thread, &ep));
    return ep;
}

CASE(endpoints_that_two_threads_made_keep_one_order, LOCAL)
{
    enum { MESSAGES = 64 };
    struct op *sends[MESSAGES];
    uint8_t *buffer = blank(1);

    open_pair(UCP_FEATURE_TAG);
    ucp_ep_h eps[] = {connect_in_another_thread(), connect_in_another_thread()};

    for (size_t i = 0; i < MESSAGES; i++)
        sends[i] = tag_send(eps[i % 2], "x", 1, i);
    for (size_t i = 0; i < MESSAGES; i++) {
        struct op *recv = tag_recv(b->worker, buffer, 1, 0, ANY);

        CHECK_OK(finish(recv));
        CHECK_EQ(recv->info.sender_tag, i);
        CHECK_OK(finish(sends[i]));
    }
}

CASE(shared_endpoint_lasts_until_each_thread_has_closed_it, LOCAL)
{
    open_pair(UCP_FEATURE_TAG);
    for (unsigned force = 0; force <= 1; force++) {
        ucp_ep_h first = connect_in_another_thread(), second = connect_in_another_thread();

        CHECK(first == second);
        CHECK_OK(finish(ep_close(first, .flags = force ? UCP_EP_CLOSE_FLAG_FORCE : 0)));
        check_route(a, second, b);
        CHECK_OK(finish(ep_close(second)));
    }
}

CASE(thread_does_not_get_an_endpoint_that_is_being_closed, LOCAL)
{
    open_pair(UCP_FEATURE_TAG);
    ucp_ep_h first   = connect_in_another_thread();
    struct op *send  = tag_send(first, patterned(LARGE, 1), LARGE, 1);
    struct op *close = ep_close(first);
    ucp_ep_h second  = connect_in_another_thread();

    CHECK_OK(finish(tag_recv(b->worker, blank(LARGE), LARGE, 1, EXACT)));
    CHECK_OK(finish(send));
    CHECK_OK(finish(close));
    check_route(a, second, b);
}

/* With streams or replies, the peer can tell endpoints apart. */
CASE(other_features_give_each_thread_its_own_endpoint, ONCE)
{
    open_pair(UCP_FEATURE_TAG | UCP_FEATURE_STREAM);
    CHECK(connect_in_another_thread() != connect_in_another_thread());
}
