// Two equally throttled networks join two hosts, and one side gets and puts lists of scattered blocks.
// Right: the blocks arrive, and use both networks about equally in each direction.
#include "kit.h"

enum { COUNT = 1024, BLOCK = 4 * KIB, LENGTH = COUNT * BLOCK, ROUNDS = 3 };
static bool is_put;

static void initiator(void) {
    start(UCP_FEATURE_RMA);
    await("listening");
    peer *owner = dial("10.0.0.2", PORT);
    window remote = reach(owner, "cache");
    char *local = is_put ? pattern(LENGTH, 2) : calloc(1, LENGTH);
    static void *buffers[COUNT];
    static size_t lengths[COUNT];
    static uint64_t addresses[COUNT];
    static ucp_rkey_h keys[COUNT];
    for (int i = 0; i < COUNT; i++) {
        size_t offset = i * 37 % COUNT * BLOCK;
        buffers[i] = local + offset, addresses[i] = remote.address + offset, lengths[i] = BLOCK, keys[i] = remote.key;
    }
    ucp_dt_local_sgl_t here = {UCP_DT_LOCAL_SGL_FIELD_BUFFERS | UCP_DT_LOCAL_SGL_FIELD_LENGTHS, buffers, lengths};
    ucp_dt_remote_sgl_t there = {
        UCP_DT_REMOTE_SGL_FIELD_REMOTE_ADDRS | UCP_DT_REMOTE_SGL_FIELD_LENGTHS | UCP_DT_REMOTE_SGL_FIELD_RKEYS,
        addresses, lengths, keys,
    };
    ucp_request_param_t param = {
        .op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_REMOTE_DATATYPE | UCP_OP_ATTR_FIELD_REMOTE,
        .datatype = ucp_dt_make_sgl(), .remote_datatype = ucp_dt_make_sgl(), .remote = &there,
    };
    for (int i = 0; i < ROUNDS; i++) {
        step(PATIENCE_S, "moving list %d", i);
        must(finish(is_put ? ucp_put_nbx(owner->ep, &here, COUNT, UCP_REMOTE_ADDR_INVALID, UCP_RKEY_INVALID, &param)
                           : ucp_get_nbx(owner->ep, &here, COUNT, UCP_REMOTE_ADDR_INVALID, UCP_RKEY_INVALID, &param)),
             "a list");
    }
    EXPECT(is_put || has_pattern(local, LENGTH, 1), "what was read is damaged");
    announce("moved");
}

static void owner(void) {
    start(UCP_FEATURE_RMA);
    void *cache = pattern(LENGTH, 1);
    expose("cache", cache, LENGTH);
    listen_on(PORT);
    accept_peer();
    await("moved");
    EXPECT(has_pattern(cache, LENGTH, is_put ? 2 : 1), "what was written is damaged");
}

void scenario(void) {
    shell("two_hosts; plug a eth2 10.0.2.1/24 lan2; plug b eth2 10.0.2.2/24 lan2\n"
          "throttle a eth0 200mbit; throttle a eth2 200mbit; throttle b eth0 200mbit; throttle b eth2 200mbit");
    for (int round = 0; round < 2; round++) {
        long first = -traffic("a-eth0"), second = -traffic("a-eth2");
        is_put = round;
        SPAWN("a", initiator);
        SPAWN("b", owner);
        clear_stage();
        first += traffic("a-eth0"), second += traffic("a-eth2");
        EXPECT(first < 3 * second && second < 3 * first, "the networks carried %ld and %ld bytes", first, second);
    }
}
