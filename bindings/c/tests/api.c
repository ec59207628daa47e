/* The API of release 0.1.0, with valid and invalid arguments, between a plain worker `a` and a worker `b` with a
 * progress thread. It is also built against that release's header, so it must use no later addition. */
#include <poll.h>
#include <pthread.h>

#include "support.h"

static uctrs_context *context;
static uctrs_worker *a, *b;
static uctrs_peer to_a, to_b;
static _Thread_local uctrs_done done = {.size = sizeof done};

static void test_invalid_arguments(void) {
    uctrs_setting invalid_settings[] = {{"UCT_FALLBACK", "perhaps"}, {"tls", NULL}};
    uctrs_context *unused_context;
    uctrs_worker *unused_worker;
    uctrs_region *region;
    uctrs_request request;
    uctrs_done unsized = {0};
    void *address;
    EXPECT_ERROR(uctrs_context_create(invalid_settings, 1, &unused_context), UCTRS_SETTING, "UCT_FALLBACK");
    EXPECT_ERROR(uctrs_context_create(invalid_settings, 2, &unused_context), UCTRS_INVALID, "`value` is null");
    EXPECT_ERROR(uctrs_context_create(NULL, 1, &unused_context), UCTRS_INVALID, "`settings` is null");
    EXPECT_ERROR(uctrs_worker_create(context, 4, &unused_worker), UCTRS_INVALID, "`flags`");
    EXPECT_ERROR(uctrs_progress(NULL), UCTRS_INVALID, "`worker` is null");
    EXPECT_ERROR(uctrs_send(a, to_b, 0, NULL, 1, NULL, &request), UCTRS_INVALID, "local memory");
    EXPECT_ERROR(uctrs_send(a, to_b, 0, "x", SIZE_MAX, NULL, &request), UCTRS_INVALID, "local memory");
    EXPECT_ERROR(uctrs_send(a, to_b, 0, "x", 1, NULL, NULL), UCTRS_INVALID, "`request` is null");
    EXPECT_ERROR(uctrs_send(a, to_a, 0, "x", 1, NULL, &request), UCTRS_INVALID, "another worker");
    EXPECT_ERROR(uctrs_wait(a, 12345, 0, NULL), UCTRS_INVALID, "`request`");
    EXPECT_ERROR(uctrs_wait(a, UCTRS_DONE, 0, &unsized), UCTRS_INVALID, "sizeof");
    EXPECT_ERROR(uctrs_region_allocate(context, UCTRS_HOST, 8, 4, &address, &region), UCTRS_INVALID, "`access`");
    EXPECT_ERROR(uctrs_region_allocate(context, -2, 8, 0, &address, &region), UCTRS_INVALID, "`gpu`");
    EXPECT_ERROR(uctrs_region_allocate(context, 99, 8, 0, &address, &region), UCTRS_UNAVAILABLE, "GPU 99");
    EXPECT_ERROR(uctrs_region_register(context, NULL, 8, 0, &region), UCTRS_INVALID, "null");
    uctrs_context_destroy(NULL);
}

static void test_messages(void) {
    static char payload[3 << 20], received[sizeof payload];
    uctrs_request send, receive;
    bool is_cancelled;
    memset(payload, 'L', sizeof payload);
    CHECK(uctrs_group_start(a));
    CHECK(uctrs_send(a, to_b, 0x1f, payload, sizeof payload, NULL, &send));
    CHECK(uctrs_group_end(a));
    EXPECT_ERROR(uctrs_wait(a, send, 1000000, NULL), UCTRS_TIMED_OUT, "not done");
    assert(uctrs_test(a, send, NULL) == UCTRS_AGAIN);
    POST_AND_WAIT(uctrs_flush, a, to_b);
    CHECK(uctrs_probe(b, UCTRS_ANY_PEER, 0x10, 0xf0, LONG_TIMEOUT, &done));
    assert(done.peer == to_a && done.tag == 0x1f && done.len == sizeof payload);
    CHECK(uctrs_receive(b, to_a, 0x1f, UCTRS_WHOLE_TAG, received, 5, NULL, &receive));
    EXPECT_ERROR(uctrs_wait(b, receive, LONG_TIMEOUT, NULL), UCTRS_TOO_LARGE, "buffer has 5");
    EXPECT_ERROR(uctrs_wait(b, receive, LONG_TIMEOUT, NULL), UCTRS_INVALID, "ended");
    CHECK(uctrs_receive(b, to_a, 0x1f, UCTRS_WHOLE_TAG, received, sizeof received, NULL, &receive));
    CHECK(uctrs_wait(a, send, LONG_TIMEOUT, NULL));
    CHECK(uctrs_wait(b, receive, LONG_TIMEOUT, &done));
    assert(done.len == sizeof payload && !memcmp(payload, received, sizeof payload));

    CHECK(uctrs_receive(a, to_b, 1, UCTRS_WHOLE_TAG, NULL, 0, NULL, &receive));
    EXPECT_ERROR(uctrs_wait(a, receive, -2, NULL), UCTRS_TIMED_OUT, "not done");
    EXPECT_ERROR(uctrs_wait(a, receive, INT64_MIN, NULL), UCTRS_TIMED_OUT, "not done");
    CHECK(uctrs_cancel(a, receive, &is_cancelled));
    assert(is_cancelled && uctrs_wait(a, receive, 0, NULL) == UCTRS_CANCELLED);

    struct pollfd ready = {.events = POLLIN};
    CHECK(uctrs_receive(a, to_b, 2, UCTRS_WHOLE_TAG, NULL, 0, NULL, &receive));
    while (uctrs_arm(a, &ready.fd) == UCTRS_AGAIN) uctrs_progress(a);
    POST_AND_WAIT(uctrs_send, b, to_a, 2, NULL, 0, NULL);
    assert(poll(&ready, 1, 60000) == 1);
    CHECK(uctrs_wait(a, receive, LONG_TIMEOUT, NULL));
}

static void *run_echo_loop(void *tag) {
    for (int round = 0, word; round < 100; round++) {
        POST_AND_WAIT(uctrs_receive, b, to_a, (uintptr_t)tag, UCTRS_WHOLE_TAG, &word, sizeof word, NULL);
        POST_AND_WAIT(uctrs_send, b, to_a, (uintptr_t)tag, &word, sizeof word, NULL);
    }
    return NULL;
}

static void test_threads(void) {
    pthread_t echo_threads[3];
    for (uintptr_t tag = 0; tag < 3; tag++) pthread_create(&echo_threads[tag], NULL, run_echo_loop, (void *)tag);
    for (int round = 0, word; round < 300; round++) {
        POST_AND_WAIT(uctrs_send, a, to_b, round % 3, &round, sizeof round, NULL);
        POST_AND_WAIT(uctrs_receive, a, to_b, round % 3, UCTRS_WHOLE_TAG, &word, sizeof word, NULL);
        assert(word == round);
    }
    for (int tag = 0; tag < 3; tag++) pthread_join(echo_threads[tag], NULL);
}

static void test_rma(void) {
    uint64_t local_words[4] = {10, 11, 12, 13}, *remote_words, len;
    uctrs_region *local, *remote;
    uctrs_key *key;
    uctrs_path path;
    uctrs_request request;
    const void *packed;
    void *direct;
    size_t packed_len;
    CHECK(uctrs_region_register(context, local_words, sizeof local_words, UCTRS_LOCAL_WRITE, &local));
    CHECK(uctrs_region_allocate(context, UCTRS_HOST, 64, UCTRS_REMOTE_ALL, (void **)&remote_words, &remote));
    CHECK(uctrs_region_key(remote, &packed, &packed_len));
    CHECK(uctrs_key_unpack(a, to_b, packed, packed_len, LONG_TIMEOUT, &key));
    CHECK(uctrs_key_describe(key, &len, &path, &direct));
    assert(len == 64 && (path == UCTRS_PATH_MAPPED) == (direct != NULL));

    EXPECT_ERROR(uctrs_put(a, local_words, 8, local, key, 60, &request), UCTRS_INVALID, "out of bounds");
    EXPECT_ERROR(uctrs_put(a, &len, 8, local, key, 0, &request), UCTRS_INVALID, "out of bounds");
    EXPECT_ERROR(uctrs_atomic(a, key, 0, 6, 8, 1, 0, false, &request), UCTRS_INVALID, "`kind`");
    EXPECT_ERROR(uctrs_atomic(a, key, 0, UCTRS_ADD, 2, 1, 0, false, &request), UCTRS_INVALID, "`width`");
    POST_AND_WAIT(uctrs_put, a, local_words, 8, NULL, key, 8);
    POST_AND_WAIT(uctrs_put_signal, a, local_words + 1, 8, local, key, 16, key, 0);
    POST_AND_WAIT(uctrs_signal, a, key, 0);
    CHECK(uctrs_wait_signal(b, to_a, remote, 0, 2, LONG_TIMEOUT));
    assert(remote_words[1] == 10 && remote_words[2] == 11);
    POST_AND_WAIT(uctrs_atomic, a, key, 8, UCTRS_COMPARE_SWAP, 8, 99, 10, true);
    assert(done.value == 10);
    POST_AND_WAIT(uctrs_fence, a, to_b);
    POST_AND_WAIT(uctrs_get, a, local_words, 8, local, key, 8);
    assert(local_words[0] == 99);

    uctrs_block local_block = {0, 24, 8}, remote_block = {0, 56, 8};
    uctrs_local_table *local_table;
    uctrs_remote_table *remote_table;
    uctrs_batch *batch;
    uint32_t indices[] = {0, 1};
    char notification[5];
    CHECK(uctrs_local_table_create(&local, 1, &local_block, 1, &local_table));
    CHECK(uctrs_remote_table_create(&key, 1, &remote_block, 1, &remote_table));
    CHECK(uctrs_batch_create(to_b, false, &batch));
    EXPECT_ERROR(uctrs_batch_select(batch, local_table, indices, remote_table, indices, 2), UCTRS_INVALID,
                 "index=1, block_count=1");
    CHECK(uctrs_batch_select(batch, local_table, indices, remote_table, indices, 1));
    CHECK(uctrs_batch_push(batch, local_words + 1, 8, local, key, 24, 2, 8, 16));
    CHECK(uctrs_batch_signal(batch, key, 0));
    CHECK(uctrs_batch_notify(batch, 9, "done", 5));
    POST_AND_WAIT(uctrs_batch_post, a, batch);
    POST_AND_WAIT(uctrs_receive, b, to_a, 9, UCTRS_WHOLE_TAG, notification, sizeof notification, NULL);
    assert(remote_words[0] == 3 && remote_words[3] == 11 && remote_words[5] == 12 && remote_words[7] == 13 && !strcmp(notification, "done"));
    CHECK(uctrs_batch_clear(batch));

    uctrs_region_destroy(local);
    uctrs_region_destroy(remote);
    uctrs_key_destroy(key);
    uctrs_local_table_destroy(local_table);
    uctrs_remote_table_destroy(remote_table);
    uctrs_batch_destroy(batch);
}

static void test_single_rank_world(void) {
    char id[UCTRS_UNIQUE_ID_LEN];
    uctrs_join how = {.size = sizeof how, .ranks = 1, .unique_id = id, .file = "both"};
    uctrs_place place = {.size = sizeof place};
    uctrs_world *world;
    uctrs_peer peer;
    int own = 5, all;
    CHECK(uctrs_unique_id_create(context, id));
    EXPECT_ERROR(uctrs_world_join(a, &how, &world), UCTRS_INVALID, "more than one");
    how.file = NULL;
    CHECK(uctrs_world_join(a, &how, &world));
    CHECK(uctrs_world_place(world, &place));
    assert(place.ranks == 1 && place.ranks_per_node == 1 && place.node[0] == 0 && place.ipc_domain[0] == 0);
    EXPECT_ERROR(uctrs_world_peer(world, 1, &peer), UCTRS_INVALID, "`rank`");
    CHECK(uctrs_world_all_gather(world, a, &own, &all, sizeof own));
    assert(all == own);
    uctrs_world_destroy(world);
}

static void test_peers(const char *transport) {
    uctrs_setting tcp = {"tls", "tcp"};
    uctrs_counters counters = {.size = sizeof counters};
    uctrs_peer extra, ended;
    const void *address;
    char text[4096];
    size_t len;
    EXPECT_ERROR(uctrs_peer_choice(a, to_b, false, text, 3, &len), UCTRS_TOO_LARGE, "do not fit");
    CHECK(uctrs_peer_choice(a, to_b, false, text, len, NULL));
    assert(strstr(text, transport) == text + strlen("chosen    "));
    CHECK(uctrs_peer_counters(a, to_b, &counters));
    assert(counters.operations > 300 && counters.messages_received == 301);

    CHECK(uctrs_worker_address(b, &address, &len));
    CHECK(uctrs_peer_add_with(a, address, len, &tcp, 1, &extra));
    CHECK(uctrs_peer_connect(a, extra));
    CHECK(uctrs_peer_abort(a, extra));
    assert(uctrs_peer_next_ended(a, &ended) == UCTRS_UNAVAILABLE && ended == extra);
    assert(uctrs_peer_next_ended(a, &ended) == UCTRS_AGAIN);
    CHECK(uctrs_peer_remove(a, extra));
    CHECK(uctrs_worker_close(a, LONG_TIMEOUT));
    EXPECT_ERROR(uctrs_probe(b, to_a, 0, 0, LONG_TIMEOUT, NULL), UCTRS_UNAVAILABLE, "closed");
}

int main(int argc, char **argv) {
    assert(argc == 2);
    context = create_context(argv[1]);
    CHECK(uctrs_worker_create(context, 0, &a));
    CHECK(uctrs_worker_create(context, UCTRS_WORKER_PROGRESS_THREAD, &b));
    to_b = add_peer(a, b);
    to_a = add_peer(b, a);
    test_invalid_arguments();
    test_messages();
    test_threads();
    test_rma();
    test_single_rank_world();
    test_peers(strtok(argv[1], ","));
    uctrs_context_destroy(context);
    uctrs_worker_destroy(a);
    uctrs_worker_destroy(b);
    printf("uctrs %s passes on %s\n", uctrs_version(), argv[1]);
    return 0;
}
