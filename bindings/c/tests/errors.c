/* Each rejected call returns its status, and a message that names the invalid parameter and its value. */
#include "fixture.h"

static uctrs_request request;

/* UCTRS_ANY_PEER is no destination, and a worker knows neither a removed peer nor another worker's. */
static void test_unknown_peers(void) {
    const void *address;
    size_t len;
    char text[256];
    uctrs_key *key;
    uctrs_peer removed;
    CHECK(uctrs_worker_address(a, &address, &len));
    CHECK(uctrs_peer_add(a, address, len, &removed));
    CHECK(uctrs_peer_remove(a, removed));
    uctrs_peer peers[] = {UCTRS_ANY_PEER, to_a, removed};
    for (size_t index = 0; index < sizeof peers / sizeof *peers; index++) {
        uctrs_peer peer = peers[index];
        EXPECT_ERROR(uctrs_send(a, peer, 0, "x", 1, NULL, &request), UCTRS_INVALID, "`peer`");
        EXPECT_ERROR(uctrs_send_and_wait(a, peer, 0, "x", 1, NULL, 0, NULL), UCTRS_INVALID, "`peer`");
        EXPECT_ERROR(uctrs_flush(a, peer, &request), UCTRS_INVALID, "`peer`");
        EXPECT_ERROR(uctrs_peer_connect(a, peer), UCTRS_INVALID, "`peer`");
        EXPECT_ERROR(uctrs_peer_choice(a, peer, false, text, sizeof text, NULL), UCTRS_INVALID, "`peer`");
        EXPECT_ERROR(uctrs_key_unpack(a, peer, "x", 1, 0, &key), UCTRS_INVALID, "`peer`");
        EXPECT_ERROR(uctrs_key_try_unpack(a, peer, "x", 1, &key), UCTRS_INVALID, "`peer`");
    }
    EXPECT_ERROR(uctrs_receive(a, to_a, 0, 0, text, 1, NULL, &request), UCTRS_INVALID, "`peer`");
}

static void test_invalid_buffers(void) {
    char bytes[8];
    uctrs_segment segment = {.address = NULL, .len = 2, .count = 3, .stride = 4};
    EXPECT_ERROR(uctrs_send(a, to_b, 0, NULL, 5, NULL, &request), UCTRS_INVALID, "`buffer` is null: address=0x0, length=5");
    EXPECT_ERROR(uctrs_send_with(a, to_b, 0, NULL, 0, OPTIONS(.segments = &segment, .segment_count = 1), &request),
                 UCTRS_INVALID, "null address: address=0x0, length=2, count=3, stride=4");
    EXPECT_ERROR(uctrs_send_with(a, to_b, 0, bytes, 8, OPTIONS(.segments = &segment, .segment_count = 1), &request),
                 UCTRS_INVALID, "segment_count=1, buffer=0x");
    EXPECT_ERROR(uctrs_peer_add(a, NULL, 7, &(uctrs_peer){0}), UCTRS_INVALID, "`address` is null, but its length is 7");
}

static void test_invalid_ranges(void) {
    void *local_address, *remote_address;
    const void *packed;
    size_t len;
    uctrs_region *local, *remote;
    uctrs_key *key;
    uctrs_batch *batch;
    uctrs_local_table *table;
    CHECK(uctrs_region_allocate(context, UCTRS_HOST, 64, UCTRS_LOCAL_WRITE, &local_address, &local));
    CHECK(uctrs_region_allocate(context, UCTRS_HOST, 128, UCTRS_REMOTE_WRITE, &remote_address, &remote));
    CHECK(uctrs_region_key(remote, &packed, &len));
    CHECK(uctrs_key_unpack(a, to_b, packed, len, LONG_TIMEOUT, &key));
    CHECK(uctrs_batch_create(to_b, false, &batch));

    EXPECT_ERROR(uctrs_put(a, local_address, 64, local, key, 96, &request), UCTRS_INVALID,
                 "offset=96, length=64, region_length=128");
    EXPECT_ERROR(uctrs_put(a, local_address, 65, local, key, 0, &request), UCTRS_INVALID,
                 "offset=0, length=65, region_length=64");
    EXPECT_ERROR(uctrs_get(a, local_address, 8, local, key, 0, &request), UCTRS_INVALID, "access=REMOTE_WRITE");
    EXPECT_ERROR(uctrs_batch_push(batch, local_address, 8, local, key, 121, 1, 0, 0), UCTRS_INVALID,
                 "remote memory: offset=121, length=8, region_length=128");
    EXPECT_ERROR(uctrs_batch_push(batch, local_address, 8, local, key, 0, 2, 60, 8), UCTRS_INVALID,
                 "local memory: offset=0, length=68, region_length=64");
    EXPECT_ERROR(uctrs_batch_signal(batch, key, 8), UCTRS_INVALID, "offset=8, length=8");
    EXPECT_ERROR(uctrs_wait_signal(a, to_b, local, 4, 1, 0), UCTRS_INVALID, "offset=4, width=8");
    uctrs_block block = {.offset = 60, .len = 8};
    EXPECT_ERROR(uctrs_local_table_create(&local, 1, &block, 1, &table), UCTRS_INVALID,
                 "source=0, offset=60, length=8, region_length=64");
    uctrs_region *regions[] = {local, NULL};
    EXPECT_ERROR(uctrs_local_table_create(regions, 2, NULL, 0, &table), UCTRS_INVALID, "`regions[1]` is null");

    uctrs_batch_destroy(batch);
    uctrs_key_destroy(key);
    uctrs_region_destroy(remote);
    uctrs_region_destroy(local);
}

int main(int argc, char **argv) {
    create_workers(argc, argv);
    test_unknown_peers();
    test_invalid_buffers();
    test_invalid_ranges();
    CHECK(uctrs_worker_close(a, LONG_TIMEOUT));
    EXPECT_ERROR(uctrs_send(a, to_b, 0, "x", 1, NULL, &request), UCTRS_INVALID, "`worker` is closed");
    EXPECT_ERROR(uctrs_send_and_wait(a, to_b, 0, "x", 1, NULL, 0, NULL), UCTRS_INVALID, "`worker` is closed");
    destroy_workers();
    return 0;
}
