// busy-owner TRANSPORTS: the time of an 8-byte get, one every 200 us, from an owner that computes and makes no call.
#include "../kit.h"

enum { GETS = 5000, HELLO = 1 };

int main(int argc, char **argv) {
    REQUIRE(argc == 2);
    struct { address addresses[2]; char key[1024]; _Atomic bool computing; } *common = shared(sizeof *common);
    static uint64_t word = 42; // at one address in both processes
    int rank = !fork_tied();
    ucp_context_h context = open_context(argv[1]);
    ucp_worker_h worker = open_worker(context, UCS_THREAD_MODE_SINGLE, &common->addresses[rank]);
    ucp_ep_h ep = connect_to(worker, &common->addresses[!rank]);
    pin(rank);
    if (rank) {
        ucp_mem_h region;
        void *key;
        size_t length;
        ucp_mem_map_params_t params = {.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH, .address = &word, .length = 8};
        REQUIRE(ucp_mem_map(context, &params, &region) == UCS_OK && ucp_rkey_pack(context, region, &key, &length) == UCS_OK);
        memcpy(common->key, key, length);
        finish(worker, ucp_tag_send_sync_nbx(ep, NULL, 0, HELLO, &PLAIN));
        for (common->computing = true;;) {}
    }
    finish(worker, ucp_tag_recv_nbx(worker, NULL, 0, HELLO, ALL, &PLAIN));
    while (!common->computing) ucp_worker_progress(worker);
    ucp_rkey_h key;
    REQUIRE(ucp_ep_rkey_unpack(ep, common->key, &key) == UCS_OK);
    static double seconds[GETS];
    for (int i = 0; i < GETS; i++) {
        uint64_t value = 0;
        double start = now();
        finish(worker, ucp_get_nbx(ep, &value, 8, (uintptr_t)&word, key, &PLAIN));
        seconds[i] = now() - start;
        REQUIRE(value == 42);
        while (now() < start + 200e-6) ucp_worker_progress(worker);
    }
    double middle = median(seconds, GETS); // which sorts them
    printf("%.0f us at the median, %.0f us at the 99th percentile\n", middle * 1e6, seconds[GETS * 99 / 100] * 1e6);
    leave();
}
