/* Streams and exchanges between two proxies, in host memory or, with a second argument, on the GPU's default stream.
 * It is also built against the header of release 0.1.0, so it must use no later addition. */
#include "support.h"

#define OP(...) {.size = sizeof(uctrs_op), __VA_ARGS__}
#define PART(...) {.size = sizeof(uctrs_part), __VA_ARGS__}

enum { EDGE = 8 };

/* Side `a` uses the GPU, if there is one. The test reads and writes its cells through the host buffer `mirror`. */
static struct side {
    uctrs_proxy *proxy;
    uctrs_peer self, remote;
    uctrs_stream *stream;
    uctrs_region *region;
    int32_t *cells;
} a, b;
static uctrs_context *context;
static uctrs_region *mirror_region;
static int32_t *mirror, gpu;

static void create_sides(void) {
    uctrs_worker *workers[2], *shared;
    const void *addresses[2];
    size_t lens[2];
    CHECK(uctrs_worker_create(context, UCTRS_WORKER_THREAD_SAFE, &shared));
    EXPECT_ERROR(uctrs_proxy_start(&shared, &a.proxy), UCTRS_INVALID, "flags");
    uctrs_worker_destroy(shared);
    for (int index = 0; index < 2; index++) {
        CHECK(uctrs_worker_create(context, 0, &workers[index]));
        CHECK(uctrs_worker_address(workers[index], &addresses[index], &lens[index]));
    }
    CHECK(uctrs_peer_add(workers[0], addresses[0], lens[0], &a.self));
    CHECK(uctrs_peer_add(workers[1], addresses[0], lens[0], &b.remote));
    CHECK(uctrs_proxy_start(&workers[0], &a.proxy));
    EXPECT_ERROR(uctrs_proxy_start(&workers[0], &b.proxy), UCTRS_INVALID, "null");
    CHECK(uctrs_proxy_start(&workers[1], &b.proxy));
    CHECK(uctrs_proxy_peer_add(a.proxy, addresses[1], lens[1], &a.remote));

    size_t len = EDGE * EDGE * sizeof(int32_t);
    EXPECT_ERROR(uctrs_stream_create(a.proxy, UCTRS_HOST, &a, LONG_TIMEOUT, &a.stream), UCTRS_INVALID, "`handle`");
    CHECK(uctrs_stream_create(a.proxy, gpu, NULL, LONG_TIMEOUT, &a.stream));
    CHECK(uctrs_stream_create(b.proxy, UCTRS_HOST, NULL, LONG_TIMEOUT, &b.stream));
    CHECK(uctrs_region_allocate(context, gpu, len, UCTRS_REMOTE_ALL, (void **)&a.cells, &a.region));
    CHECK(uctrs_region_allocate(context, UCTRS_HOST, len, UCTRS_REMOTE_ALL, (void **)&b.cells, &b.region));
    CHECK(uctrs_region_allocate(context, UCTRS_HOST, len, UCTRS_REMOTE_ALL, (void **)&mirror, &mirror_region));
    for (int cell = 0; cell < EDGE * EDGE; cell++) mirror[cell] = cell, b.cells[cell] = 100 + cell;
}

/* Copies the cells of `a` to or from `mirror`, as a message to itself whose receive is listed before its send. */
static void copy_cells(bool to_mirror) {
    size_t len = EDGE * EDGE * sizeof(int32_t), received;
    uctrs_receipt *receipt;
    CHECK(uctrs_receipt_create(&receipt));
    assert(uctrs_receipt_length(receipt, &received) == UCTRS_AGAIN);
    uctrs_op ops[2];
    ops[!to_mirror] = (uctrs_op)OP(.peer = a.self, .buffer = mirror, .len = len, .region = mirror_region);
    ops[to_mirror] = (uctrs_op)OP(.peer = a.self, .buffer = a.cells, .len = len, .region = a.region);
    ops[0].kind = UCTRS_OP_RECEIVE, ops[0].receipt = receipt, ops[1].kind = UCTRS_OP_SEND;
    CHECK(uctrs_stream_queue(a.stream, ops, 2));
    CHECK(uctrs_stream_synchronize(a.stream, LONG_TIMEOUT));
    CHECK(uctrs_receipt_length(receipt, &received));
    assert(received == len);
    uctrs_receipt_destroy(receipt);
}

static void test_invalid_operations(void) {
    uctrs_op ops[] = {
        OP(.kind = 0), OP(.kind = UCTRS_OP_SIGNAL), OP(.kind = UCTRS_OP_WAIT_SIGNAL), OP(.kind = UCTRS_OP_SEND),
        OP(.kind = UCTRS_OP_SEND, .peer = b.remote, .buffer = mirror, .len = 4, .region = b.region), {0},
    };
    const char *expected_texts[] = {"`kind`", "`outbox`", "`inbox`", "`region`", "out of bounds", "sizeof"};
    for (int index = 0; index < 6; index++) EXPECT_ERROR(uctrs_stream_queue(b.stream, &ops[index], 1), UCTRS_INVALID, expected_texts[index]);
    EXPECT_ERROR(uctrs_stream_queue(b.stream, &ops[4], 2), UCTRS_INVALID, "one size");
    EXPECT_ERROR(uctrs_stream_queue(b.stream, NULL, 1), UCTRS_INVALID, "`ops` is null");
}

/* `a` sends its column 1 to four cells in each of two rows of `b`, and receives its last row from `b`. */
static void test_exchanges(void) {
    uctrs_dimension column = {EDGE, EDGE * sizeof(int32_t)};
    size_t indices[EDGE] = {3, 2, 1, 0, 11, 10, 9, 8}, row = EDGE * sizeof(int32_t), staged;
    uctrs_part parts_a[] = {
        PART(.peer = a.remote, .region = a.region, .buffer = a.cells + 1, .len = 4, .dimensions = &column, .dimension_count = 1),
        PART(.receive = true, .peer = a.remote, .region = a.region, .buffer = a.cells + 56, .len = row),
    }, parts_b[] = {
        PART(.receive = true, .peer = b.remote, .region = b.region, .len = 4, .indices = indices, .index_count = EDGE),
        PART(.peer = b.remote, .region = b.region, .buffer = b.cells + 16, .len = row),
    }, invalid_part = parts_b[0];
    uctrs_exchange *exchanges_a[2], *exchange_b;
    invalid_part.buffer = b.cells;
    EXPECT_ERROR(uctrs_exchange_create(b.proxy, 5, UCTRS_HOST, &invalid_part, 1, &exchange_b), UCTRS_INVALID, "`buffer`");
    CHECK(uctrs_exchange_create(a.proxy, 5, gpu, parts_a, 2, exchanges_a));
    EXPECT_ERROR(uctrs_exchange_connect(exchanges_a[0], 1000000, NULL), UCTRS_TIMED_OUT, "exchange 5");
    CHECK(uctrs_exchange_create(b.proxy, 5, UCTRS_HOST, parts_b, 2, &exchange_b));
    CHECK(uctrs_exchange_connect(exchange_b, LONG_TIMEOUT, &staged));
    exchanges_a[1] = exchanges_a[0];
    EXPECT_ERROR(uctrs_schedule_exchange(exchanges_a, 2, a.stream), UCTRS_INVALID, "twice");
    for (int round = 0; round < 3; round++) {
        CHECK(uctrs_schedule_exchange(exchanges_a, 1, a.stream));
        CHECK(uctrs_schedule_exchange(&exchange_b, 1, b.stream));
        CHECK(uctrs_schedule_wait(exchanges_a, 1, a.stream));
        CHECK(uctrs_schedule_wait(&exchange_b, 1, b.stream));
    }
    copy_cells(true);
    assert(b.cells[3] == 1 && b.cells[0] == 25 && b.cells[8] == 117 && b.cells[4] == 104);
    assert(mirror[55] == 55 && mirror[56] == 116 && mirror[63] == 123);
    uctrs_exchange_destroy(exchanges_a[0]);
    uctrs_exchange_destroy(exchange_b);
}

static void test_signals(bool is_mapped) {
    uctrs_inbox *inbox;
    uctrs_outbox *outbox;
    uctrs_order order, expected;
    const void *key;
    const uint64_t *address;
    size_t len;
    uint64_t count, staged_bytes;
    bool staged;
    CHECK(uctrs_inbox_create(b.proxy, b.remote, b.region, &inbox));
    CHECK(uctrs_inbox_key(inbox, &key, &len));
    EXPECT_ERROR(uctrs_outbox_open(a.proxy, a.remote, key, len - 1, LONG_TIMEOUT, NULL, &outbox), UCTRS_INVALID, "truncated");
    CHECK(uctrs_outbox_open(a.proxy, a.remote, key, len, LONG_TIMEOUT, &order, &outbox));
    CHECK(uctrs_proxy_order(a.proxy, a.remote, false, &expected));
    assert(order == expected && order == (is_mapped ? UCTRS_ORDER_NATIVE : UCTRS_ORDER_PROXY));

    uctrs_op puts[] = {
        OP(.kind = UCTRS_OP_PUT_SIGNAL, .buffer = a.cells + 7, .len = 4, .region = a.region, .outbox = outbox, .offset = 80),
        OP(.kind = UCTRS_OP_SIGNAL, .outbox = outbox),
    }, wait = OP(.kind = UCTRS_OP_WAIT_SIGNAL, .inbox = inbox, .count = 2);
    CHECK(uctrs_stream_queue(a.stream, puts, 2));
    CHECK(uctrs_stream_queue(b.stream, &wait, 1));
    CHECK(uctrs_inbox_describe(inbox, &count, &staged));
    assert(count == 2 && !staged && b.cells[20] == 7);
    assert(gpu == UCTRS_HOST || (uctrs_inbox_address(inbox, gpu, &address) == UCTRS_OK && *address == 2));
    CHECK(uctrs_stream_synchronize(a.stream, LONG_TIMEOUT));
    CHECK(uctrs_stream_staged_bytes(a.stream, &staged_bytes));
    assert((staged_bytes > 0) == (gpu != UCTRS_HOST));

    wait.count = 3;
    CHECK(uctrs_proxy_abort(b.proxy, b.remote));
    EXPECT_ERROR(uctrs_stream_queue(b.stream, &wait, 1), UCTRS_UNAVAILABLE, "aborted");
    CHECK(uctrs_stream_check(b.stream));
    uctrs_inbox_destroy(inbox);
    uctrs_outbox_destroy(outbox);
}

int main(int argc, char **argv) {
    assert(argc >= 2);
    gpu = argc > 2 ? 0 : UCTRS_HOST;
    context = create_context(argv[1]);
    create_sides();
    test_invalid_operations();
    copy_cells(false);
    test_exchanges();
    test_signals(strstr(argv[1], "shm"));
    uctrs_context_destroy(context);
    uctrs_region_destroy(mirror_region);
    for (struct side *side = &a; side; side = side == &a ? &b : NULL) {
        uctrs_proxy_destroy(side->proxy);
        uctrs_stream_destroy(side->stream);
        uctrs_region_destroy(side->region);
    }
    printf("streams pass on %s%s\n", argv[1], argc > 2 ? ", with a GPU" : "");
    return 0;
}
