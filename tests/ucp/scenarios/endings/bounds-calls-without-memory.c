// Under `ulimit -d` or `ulimit -v`, the program itself takes every byte that malloc has, and goes on calling the library.
// Right: calls that make something return UCS_ERR_NO_MEMORY, other errors are reported as ever, requests that the worker
// has can be used again and again, everything works once memory is back, and everything can be destroyed without any.
#include "kit.h"
#include "without_memory.h"
#include <netinet/in.h>

#define FEATURES (UCP_FEATURE_RMA | UCP_FEATURE_AM | UCP_FEATURE_STREAM | UCP_FEATURE_WAKEUP)
#define REFUSED(call) EXPECT((call) == UCS_ERR_NO_MEMORY, "%s did not report the lack of memory", #call)

enum { PING = 1, NEVER = 2, ROUNDS = 500, PIECES = 100000 };
static int resource;
static char memory[4 * KIB];
static ucp_dt_iov_t pieces[PIECES];

static void on_request(ucp_conn_request_h request, void *unused) {}

static void make_things(peer *other, const void *address, ucp_mem_h region, const void *key) {
    union { ucp_config_t *config; ucp_context_h context; ucp_worker_h worker; ucp_ep_h ep; ucp_listener_h listener; ucp_mem_h region;
            ucp_rkey_h key; ucp_address_t *address; ucp_datatype_t datatype; void *bytes; } made;
    struct sockaddr_in here = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    ucp_params_t features = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_TAG};
    ucp_ep_params_t to = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = address};
    ucp_listener_params_t at = {.field_mask = UCP_LISTENER_PARAM_FIELD_SOCK_ADDR | UCP_LISTENER_PARAM_FIELD_CONN_HANDLER,
                                .sockaddr = {(struct sockaddr *)&here, sizeof here}, .conn_handler = {on_request}};
    ucp_mem_map_params_t map = {.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH,
                                .address = memory, .length = sizeof memory};
    size_t length;
    REFUSED(ucp_config_read(NULL, NULL, &made.config));
    REFUSED(ucp_init(&features, NULL, &made.context));
    REFUSED(ucp_worker_create(context, &(ucp_worker_params_t){0}, &made.worker));
    REFUSED(ucp_worker_get_address(worker, &made.address, &length));
    REFUSED(ucp_ep_create(worker, &to, &made.ep));
    REFUSED(ucp_listener_create(worker, &at, &made.listener));
    REFUSED(ucp_mem_map(context, &map, &made.region));
    REFUSED(ucp_rkey_pack(context, region, &made.bytes, &length));
    REFUSED(ucp_ep_rkey_unpack(other->ep, key, &made.key));
    REFUSED(ucp_dt_create_generic(&(ucp_generic_dt_ops_t){0}, NULL, &made.datatype));
    ucp_request_param_t scattered = {.op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE, .datatype = ucp_dt_make_iov()};
    REFUSED(UCS_PTR_STATUS(ucp_tag_send_nbx(other->ep, pieces, PIECES, NEVER, &scattered)));
}

static void ask_and_err(peer *other, FILE *nowhere) {
    ucp_context_print_info(context, nowhere), ucp_worker_print_info(worker, nowhere), ucp_ep_print_info(other->ep, nowhere);
    MUST(ucp_ep_query(other->ep, &(ucp_ep_attr_t){.field_mask = UCP_EP_ATTR_FIELD_NAME}));
    MUST(ucp_worker_fence(worker));
    MUST(ucp_worker_signal(worker));
    MUST(ucp_worker_wait(worker));
    MUST(finish(ucp_worker_flush_nbx(worker, &plain)));
    EXPECT(UCS_PTR_STATUS(start_send(other, NEVER, NULL, 1)) == UCS_ERR_INVALID_PARAM, "a null buffer was not refused");
    ucs_status_ptr_t receive = start_receive(NEVER, memory, 1);
    EXPECT(pending(receive), "a spare request could not be used");
    ucp_request_cancel(worker, receive);
    EXPECT(finish(receive) == UCS_ERR_CANCELED, "a receive was not cancelled");
}

static void greedy(void) {
    start(FEATURES);
    peer *other = pair_up("greedy", "echo", UCP_ERR_HANDLING_MODE_PEER);
    exchange(other, 1);
    FILE *nowhere = fopen("/dev/null", "w");
    ucp_mem_h region = expose("window", memory, sizeof memory);
    void *key;
    MUST(ucp_rkey_pack(context, region, &key, &(size_t){0}));
    for (int i = 0; i < PIECES; i++) pieces[i] = (ucp_dt_iov_t){memory, 1};

    step(PATIENCE_S, "calling without memory");
    take_all_memory(resource);
    make_things(other, await("echo"), region, key);
    ask_and_err(other, nowhere);
    for (long round = 0, answer; round < ROUNDS; round++) {
        must(finish(start_send(other, PING, &round, sizeof round)), "a send");
        must(finish(start_receive(PING, &answer, sizeof answer)), "a receive");
        EXPECT(answer == round, "answer %ld came in place of %ld", answer, round);
    }
    ucs_status_ptr_t receive;
    for (int posted = 0; !UCS_PTR_IS_ERR(receive = start_receive(NEVER, memory, 1)); posted++)
        EXPECT(posted < ROUNDS, "receives were posted without end");
    REFUSED(UCS_PTR_STATUS(receive));

    step(PATIENCE_S, "going on with memory");
    give_memory_back();
    exchange(other, MIB);
    ucp_rkey_destroy(reach(other, "window").key);

    step(PATIENCE_S, "destroying everything without memory");
    await("exchanged");
    take_all_memory(resource);
    MUST(ucp_mem_unmap(context, region));
    must(hang_up(other), "a close");
    stop();
    give_memory_back();
}

static void echo(void) {
    start(FEATURES);
    peer *other = pair_up("echo", "greedy", UCP_ERR_HANDLING_MODE_PEER);
    exchange(other, 1);
    step(2 * PATIENCE_S, "answering");
    for (long round = 0, value; round < ROUNDS; round++) {
        must(finish(start_receive(PING, &value, sizeof value)), "a receive");
        must(finish(start_send(other, PING, &value, sizeof value)), "a send");
    }
    exchange(other, MIB);
    announce("exchanged");
}

void scenario(void) {
    for (int way = 0; way < 4; way++) {
        resource = way % 2 ? RLIMIT_AS : RLIMIT_DATA;
        if (way == 2) setenv("UCX_TLS", "tcp", 1);
        SPAWN(HERE, echo), SPAWN(HERE, greedy), clear_stage();
    }
}
