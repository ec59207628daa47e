/* Puts, gets and atomics from rank 0 to rank 1, which serves them in the barrier that ends a round. The strided tests
 * do the same work as `probe strided`. */

enum { BLOCK_COUNT = 1024, BLOCK_LEN = 8, PACKED_LEN = BLOCK_COUNT * BLOCK_LEN, STRIDE = 64 };

static uint64_t strided_words[BLOCK_COUNT * STRIDE / BLOCK_LEN], packed_words[BLOCK_COUNT];
static uctrs_region *exposed_region, *packed_region;
/* The key of the peer's `exposed_region`. */
static uctrs_key *key;

static void run_puts(unsigned long count) {
    if (rank != 0) return;
    struct window window = {0};
    while (count--) CHECK(uctrs_put(worker, send_buffer, size, NULL, key, 0, acquire_entry(&window)));
    CHECK(uctrs_flush(worker, peers[1], acquire_entry(&window)));
    drain_window(&window);
}

static void run_gets(unsigned long count) {
    for (uctrs_request request; rank == 0 && count--; wait_request(worker, request))
        CHECK(uctrs_get(worker, receive_buffer, size, NULL, key, 0, &request));
}

static void run_fetch_adds(unsigned long count) {
    for (uctrs_request request; rank == 0 && count--; wait_request(worker, request))
        CHECK(uctrs_atomic(worker, key, 0, UCTRS_ADD, size, 1, 0, true, &request));
}

/* Waits for `request`, and until its data is at the peer. */
static void wait_with_flush(uctrs_request request) {
    uctrs_request flush;
    CHECK(uctrs_flush_rma(worker, peers[1], &flush));
    wait_request(worker, request);
    wait_request(worker, flush);
}

static void post_batches(unsigned long count, uint64_t remote_stride) {
    if (rank != 0) return;
    uctrs_batch *batch;
    CHECK(uctrs_batch_create(peers[1], false, &batch));
    CHECK(uctrs_batch_push(batch, strided_words, BLOCK_LEN, exposed_region, key, 0, BLOCK_COUNT, STRIDE, remote_stride));
    for (uctrs_request request; count--; wait_with_flush(request)) CHECK(uctrs_batch_post(worker, batch, &request));
    uctrs_batch_destroy(batch);
}

static void run_gather(unsigned long count) {
    post_batches(count, BLOCK_LEN);
}

static void run_scatter(unsigned long count) {
    post_batches(count, STRIDE);
}

static void pack_blocks(void) {
    for (int index = 0; index < BLOCK_COUNT; index++) packed_words[index] = strided_words[index * STRIDE / BLOCK_LEN];
}

static void run_gather_by_hand(unsigned long count) {
    for (uctrs_request request; rank == 0 && count--; wait_with_flush(request)) {
        pack_blocks();
        CHECK(uctrs_put(worker, packed_words, PACKED_LEN, packed_region, key, 0, &request));
    }
}

static void run_scatter_by_hand(unsigned long count) {
    for (uctrs_request data, acknowledgement; count--; wait_request(worker, acknowledgement)) {
        if (rank == 0) {
            pack_blocks();
            CHECK(uctrs_send(worker, peers[1], DATA_TAG, packed_words, PACKED_LEN, packed_region, &data));
            CHECK(uctrs_receive(worker, peers[1], DATA_TAG, UCTRS_WHOLE_TAG, NULL, 0, NULL, &acknowledgement));
            wait_request(worker, data);
        } else {
            CHECK(uctrs_receive(worker, peers[0], DATA_TAG, UCTRS_WHOLE_TAG, packed_words, PACKED_LEN, packed_region, &data));
            wait_request(worker, data);
            for (int index = 0; index < BLOCK_COUNT; index++) strided_words[index * STRIDE / BLOCK_LEN] = packed_words[index];
            CHECK(uctrs_send(worker, peers[0], DATA_TAG, NULL, 0, NULL, &acknowledgement));
        }
    }
}

/* Exposes allocated memory of `size` bytes, or `strided_words` for the strided tests, and unpacks the peer's key. */
static void create_regions(round_function *test) {
    const void *packed_key;
    void *address;
    size_t len;
    if (test == run_puts || test == run_gets || test == run_fetch_adds) {
        CHECK(uctrs_region_allocate(context, UCTRS_HOST, size, UCTRS_REMOTE_ALL, &address, &exposed_region));
    } else {
        memset(strided_words, 1, sizeof strided_words);
        CHECK(uctrs_region_register(context, strided_words, sizeof strided_words, UCTRS_REMOTE_ALL, &exposed_region));
    }
    CHECK(uctrs_region_register(context, packed_words, sizeof packed_words, UCTRS_REMOTE_ALL, &packed_region));
    CHECK(uctrs_region_key(exposed_region, &packed_key, &len));
    all_gather(packed_key, len);
    CHECK(uctrs_key_unpack(worker, peers[!rank], shared->gathered[!rank].bytes, shared->gathered[!rank].len, UCTRS_FOREVER, &key));
}

static void destroy_regions(void) {
    uctrs_key_destroy(key);
    uctrs_region_destroy(exposed_region);
    uctrs_region_destroy(packed_region);
}
