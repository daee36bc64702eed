/* Callbacks nest only so deep, and stay in order, whatever each of them starts. */
#include "conformance.h"

#define FEATURES                                                                                   \
    (UCP_FEATURE_TAG | UCP_FEATURE_STREAM | UCP_FEATURE_AM | UCP_FEATURE_RMA | UCP_FEATURE_AMO64 | \
     UCP_FEATURE_WAKEUP)
/* The options of the next operation of a chain. */
#define LINK .attrs = UCP_OP_ATTR_FLAG_NO_IMM_CMPL, .then = go_on, .arg = (void *)started++

enum { LENGTH = 200, DEEPEST = 20, ID = 3 };

static void (*next)(void);
static size_t started, ended, depth, deepest;
static unsigned fan_out = 1;
static struct window window;
static struct inbox *inbox;
static ucp_ep_h endpoints[LENGTH];
static void *receives[LENGTH];
static uint64_t word;

static void enter(void)
{
    if (++depth > deepest)
        deepest = depth;
}

static void start_next(void)
{
    enter();
    for (unsigned i = 0; i < fan_out && started < LENGTH; i++)
        next();
    depth--;
}

static void go_on(struct op *op)
{
    CHECK_OK(op->status);
    CHECK_EQ((size_t)op->how.arg, ended++);
    start_next();
}

static void begin_chain(void (*link)(void))
{
    next = link, started = ended = deepest = 0;
    next();
}

static void run_chain(const char *name, void (*link)(void))
{
    note("%s", name);
    begin_chain(link);
    WAIT_UNTIL(ended == LENGTH);
    CHECK(deepest <= DEEPEST);
}

static void link_tag_send(void) { tag_send(a->ep, "x", 1, 1, LINK); }
static void link_tag_recv(void) { tag_recv(b->worker, &word, 1, 1, EXACT, LINK); }
static void link_stream_send(void) { stream_send(a->ep, "x", 1, LINK); }
static void link_stream_recv(void) { stream_recv(b->ep, &word, 1, LINK); }
static void link_am_send(void) { am_send(a->ep, ID, NULL, 0, "x", 1, LINK); }
static void link_put(void) { put(window, 0, "x", 1, LINK); }
static void link_get(void) { get(window, 0, &word, 1, LINK); }
static void link_atomic(void) { atomic(window, 0, UCP_ATOMIC_OP_ADD, &word, 8, LINK); }
static void link_ep_flush(void) { ep_flush(a->ep, LINK); }
static void link_worker_flush(void) { worker_flush(a->worker, LINK); }

static void link_am_recv(void)
{
    void *descriptor = next_message(inbox)->descriptor;

    am_recv(b->worker, descriptor, &word, 1, LINK);
}

static void link_close(void)
{
    ucp_ep_h ep = endpoints[started];

    ep_close(ep, .flags = UCP_EP_CLOSE_FLAG_FORCE, LINK);
}

CASE(chains_of_every_operation_nest_only_so_deep, LOCAL)
{
    connect_pair(FEATURES);
    inbox       = open_inbox(b, ID, UCP_AM_FLAG_PERSISTENT_DATA);
    inbox->keep = true;
    window      = open_window(8, BY_LIBRARY);
    run_chain("tagged sends", link_tag_send);
    run_chain("stream sends", link_stream_send);
    run_chain("active messages", link_am_send);
    WAIT_UNTIL(inbox->arrived == LENGTH);
    run_chain("tagged receives", link_tag_recv);
    run_chain("stream receives", link_stream_recv);
    run_chain("receives of active messages' data", link_am_recv);
    run_chain("puts", link_put);
    run_chain("gets", link_get);
    run_chain("atomics", link_atomic);
    run_chain("flushes of an endpoint", link_ep_flush);
    run_chain("flushes of a worker", link_worker_flush);
    close_window(&window);
}

CASE(a_chain_of_closes_nests_only_so_deep, SELF)
{
    connect_pair(FEATURES);
    for (size_t i = 0; i < LENGTH; i++)
        endpoints[i] = connect_to(a, b, NULL);
    settle();
    run_chain("closes", link_close);
}

static void fill_backlog(void)
{
    for (size_t i = 0; i < LENGTH; i++)
        CHECK_OK(finish(tag_send(a->ep, "x", 1, 1)));
    CHECK_OK(finish(tag_send(a->ep, "x", 1, 2)));
    CHECK_OK(finish(tag_recv(b->worker, &word, 1, 2, EXACT)));
    settle();
}

CASE(no_callback_overtakes_one_that_was_left_to_progress, LOCAL)
{
    connect_pair(FEATURES);
    fill_backlog();
    fan_out = 2;
    run_chain("two receives from each callback", link_tag_recv);

    /* Once those have run, a callback comes before the call returns again. */
    fill_backlog();
    CHECK(tag_recv(b->worker, &word, 1, 1, EXACT, .attrs = UCP_OP_ATTR_FLAG_NO_IMM_CMPL)->done);
}

CASE(a_callback_that_is_left_to_progress_wakes_a_sleeper, LOCAL)
{
    connect_pair(FEATURES);
    fill_backlog();
    WAIT_UNTIL(try_arm(b));
    begin_chain(link_tag_recv);
    CHECK(ended < LENGTH && readable(efd_of(b), -1));
    CHECK_STATUS(ucp_worker_arm(b->worker), UCS_ERR_BUSY);
    SLEEP_UNTIL(b, ended == LENGTH);
}

static void on_old_receive(void *request, ucs_status_t status, ucp_tag_recv_info_t *info)
{
    ended++;
    start_next();
    ucp_request_free(request);
}

static void link_old_receive(void)
{
    started++;
    CHECK(UCS_PTR_IS_PTR(ucp_tag_recv_nb(b->worker, &word, 1, ucp_dt_make_contig(1), 1, EXACT, on_old_receive)));
}

static void link_cancel(void)
{
    ucp_request_cancel(b->worker, receives[started++]);
}

CASE(chains_of_deprecated_receives_and_of_cancels_nest_only_so_deep, LOCAL)
{
    connect_pair(FEATURES);
    fill_backlog();
    run_chain("deprecated receives", link_old_receive);
    for (size_t i = 0; i < LENGTH; i++)
        receives[i] = ucp_tag_recv_nb(b->worker, &word, 1, ucp_dt_make_contig(1), 1, EXACT, on_old_receive);
    run_chain("cancels", link_cancel);
}

static void block(size_t number)
{
    CHECK_EQ(number, ended++);
    enter();
    CHECK_OK(ucp_worker_flush(b->worker));
    depth--;
}

static void block_in_callback(struct op *op)
{
    block((size_t)op->how.arg);
}

static ucs_status_t block_in_handler(void *arg, const void *header, size_t header_length, void *data,
                                     size_t length, const ucp_am_recv_param_t *param)
{
    size_t number;

    memcpy(&number, data, sizeof number);
    block(number);
    return UCS_OK;
}

/* A blocking call makes progress, which finds the next callback waiting. */
CASE(callbacks_that_block_nest_only_so_deep, LOCAL)
{
    static size_t numbers[LENGTH];

    connect_pair(FEATURES);
    CHECK_OK(set_handler(b->worker, ID, 0, block_in_handler, NULL));
    for (size_t i = 0; i < LENGTH; i += 2)
        tag_recv(b->worker, &word, 1, 1, EXACT, .then = block_in_callback, .arg = (void *)i);
    b->paused = a != b;
    for (size_t i = 0; i < LENGTH; i += 2) {
        numbers[i] = i + 1;
        tag_send(a->ep, "x", 1, 1);
        am_send(a->ep, ID, NULL, 0, &numbers[i], sizeof numbers[i]);
    }
    settle();
    b->paused = false;
    WAIT_UNTIL(ended == LENGTH);
    CHECK(deepest <= DEEPEST);
}
