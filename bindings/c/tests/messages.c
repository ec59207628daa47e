/* Operation options, claimed messages, active messages and flushes. */
#include "fixture.h"

static char payload[LARGE_LEN];

static void test_invalid_options(void) {
    char byte;
    uctrs_request request;
    uctrs_segment segment = {&byte, 1, 1, 0};
    EXPECT_ERROR(uctrs_send_with(a, to_b, 0, NULL, 0, &(uctrs_options){0}, &request), UCTRS_INVALID, "sizeof");
    EXPECT_ERROR(uctrs_send_with(a, to_b, 0, NULL, 0, OPTIONS(.flags = UCTRS_TRUNCATE), &request), UCTRS_INVALID, "`flags`");
    EXPECT_ERROR(uctrs_send_with(a, to_b, 0, NULL, 0, OPTIONS(.memory_type = 3), &request), UCTRS_INVALID, "`memory_type`");
    EXPECT_ERROR(uctrs_send_with(a, to_b, 0, &byte, 1, OPTIONS(.segments = &segment, .segment_count = 1), &request),
                 UCTRS_INVALID, "`segments`");
    EXPECT_ERROR(uctrs_send_with(a, to_b, 0, NULL, 0, OPTIONS(.segment_count = 1), &request), UCTRS_INVALID, "`segments`");
    EXPECT_ERROR(uctrs_receive_with(a, to_b, 0, 0, &byte, 1, OPTIONS(.flags = UCTRS_ANY_SIZE), &request), UCTRS_INVALID,
                 "`buffer`");
    EXPECT_ERROR(uctrs_receive_with(a, to_b, 1 << 16, 0, &byte, 1, OPTIONS(.flags = UCTRS_ACTIVE), &request), UCTRS_INVALID,
                 "`tag`");
    EXPECT_ERROR(uctrs_receive_with(a, to_b, 1, 0, &byte, 1, OPTIONS(.flags = UCTRS_ACTIVE, .context = 3), &request),
                 UCTRS_INVALID, "`context` is 3");
    /* The message of a timeout is formatted on demand, and must not replace that of a later failure. */
    assert(uctrs_probe(a, to_b, 1, UCTRS_WHOLE_TAG, 0, NULL) == UCTRS_TIMED_OUT);
    EXPECT_ERROR(uctrs_probe_with(a, to_b, 1, 0, OPTIONS(.flags = UCTRS_ACTIVE, .context = 4), 0, NULL), UCTRS_INVALID,
                 "`context` is 4");
}

static void test_contexts_and_immediate_data(void) {
    char text[8];
    POST_AND_WAIT(uctrs_send_with, b, to_a, 1, "other", 6, OPTIONS(.context = 9, .immediate = UINT64_MAX - 1));
    send_text_to_a(1, "default");
    expect_text_on_a(1, "default");
    assert(done.immediate == 0);
    EXPECT_ERROR(uctrs_probe(a, UCTRS_ANY_PEER, 0, 0, 0, NULL), UCTRS_TIMED_OUT, "no message");
    CHECK(uctrs_probe_with(a, to_b, 1, UCTRS_WHOLE_TAG, OPTIONS(.context = 9), LONG_TIMEOUT, &done));
    assert(done.immediate == UINT64_MAX - 1 && done.len == 6);
    POST_AND_WAIT(uctrs_receive_with, a, to_b, 1, UCTRS_WHOLE_TAG, text, 8,
                  OPTIONS(.context = 9, .memory_type = UCTRS_MEMORY_HOST));
    assert(done.immediate == UINT64_MAX - 1 && !strcmp(text, "other"));
}

static void test_truncation_and_any_size(void) {
    char prefix[5] = "....";
    send_text_to_a(2, "truncated");
    POST_AND_WAIT(uctrs_receive_with, a, to_b, 2, UCTRS_WHOLE_TAG, prefix, 3, OPTIONS(.flags = UCTRS_TRUNCATE));
    assert(done.len == 3 && done.message_len == 10 && !done.data && !strcmp(prefix, "tru."));

    memset(payload, 'A', sizeof payload);
    const size_t lens[] = {0, 100, LARGE_LEN};
    for (int index = 0; index < 3; index++) {
        uctrs_request send;
        CHECK(uctrs_send(b, to_a, 2, payload, lens[index], NULL, &send));
        CHECK(uctrs_receive_and_wait(a, to_b, 2, UCTRS_WHOLE_TAG, NULL, 0, OPTIONS(.flags = UCTRS_ANY_SIZE), LONG_TIMEOUT, &done));
        assert(done.len == lens[index] && (done.len ? !memcmp(done.data, payload, done.len) : !done.data));
        uctrs_data_free(done.data, done.len);
        CHECK(uctrs_wait(b, send, LONG_TIMEOUT, NULL));
    }
}

static void test_synchronous_send(void) {
    uctrs_request send;
    CHECK(uctrs_send_with(b, to_a, 3, "sync", 5, OPTIONS(.flags = UCTRS_SYNCHRONOUS), &send));
    CHECK(uctrs_probe(a, to_b, 3, UCTRS_WHOLE_TAG, LONG_TIMEOUT, NULL));
    assert(uctrs_wait(b, send, SHORT_TIMEOUT, NULL) == UCTRS_TIMED_OUT);
    expect_text_on_a(3, "sync");
    while (uctrs_test(b, send, NULL) == UCTRS_AGAIN) uctrs_progress(a);
}

static void test_segments(void) {
    char header[] = "<>", matrix[] = "a..b..c..", first[4] = "", second[] = "....";
    uctrs_segment sources[] = {{header, 2, 1, 0}, {matrix, 1, 3, 3}};
    uctrs_segment targets[] = {{first, 3, 1, 0}, {second + 3, 1, 2, -2}};
    POST_AND_WAIT(uctrs_send_with, b, to_a, 4, NULL, 0, OPTIONS(.segments = sources, .segment_count = 2));
    POST_AND_WAIT(uctrs_receive_with, a, to_b, 4, UCTRS_WHOLE_TAG, NULL, 0,
                  OPTIONS(.segments = targets, .segment_count = 2, .memory_type = UCTRS_MEMORY_HOST));
    assert(done.len == 5 && !strcmp(first, "<>a") && !strcmp(second, ".c.b"));
}

static void test_claimed_messages(void) {
    char text[8];
    uctrs_message message;
    EXPECT_ERROR(uctrs_claim(a, to_b, 5, UCTRS_WHOLE_TAG, NULL, 0, NULL, &message), UCTRS_TIMED_OUT, "no message");
    send_text_to_a(5, "first");
    send_text_to_a(5, "second");
    send_text_to_a(5, "third");
    CHECK(uctrs_claim(a, UCTRS_ANY_PEER, 5, UCTRS_WHOLE_TAG, NULL, LONG_TIMEOUT, &done, &message));
    assert(done.peer == to_b && done.len == 6);
    expect_text_on_a(5, "second");
    POST_AND_WAIT(uctrs_receive_claimed, a, message, text, sizeof text, NULL);
    assert(!strcmp(text, "first"));
    EXPECT_ERROR(uctrs_unclaim(a, message), UCTRS_INVALID, "`message`");
    CHECK(uctrs_claim(a, to_b, 5, UCTRS_WHOLE_TAG, NULL, LONG_TIMEOUT, NULL, &message));
    CHECK(uctrs_unclaim(a, message));
    expect_text_on_a(5, "third");
    send_text_to_a(5, "fourth");
    CHECK(uctrs_claim(a, to_b, 5, UCTRS_WHOLE_TAG, NULL, LONG_TIMEOUT, NULL, &message));
    POST_AND_WAIT(uctrs_receive_claimed, a, message, text, 3, OPTIONS(.flags = UCTRS_TRUNCATE));
    assert(done.len == 3 && done.message_len == 7 && !memcmp(text, "fou", 3));
}

/* Replies with a tagged message whose tag is the immediate data, and counts the received bytes in `user_data`. */
static void reply_to_active_message(uctrs_worker *worker, const uctrs_active_message *message, void *user_data) {
    uctrs_request reply;
    assert(message->id == 7 && !memcmp(message->data, payload, message->len));
    *(size_t *)user_data += message->len;
    CHECK(uctrs_send(worker, message->peer, message->immediate, "reply", 6, NULL, &reply));
    CHECK(uctrs_release(worker, reply));
}

static void test_active_messages(void) {
    size_t byte_count = 0;
    uctrs_request send, receive;
    char text[8];
    EXPECT_ERROR(uctrs_send_active(a, to_b, 7, NULL, 0, OPTIONS(.context = 1), &send), UCTRS_INVALID, "`context`");
    CHECK(uctrs_handler_set(b, 7, reply_to_active_message, &byte_count));
    POST_AND_WAIT(uctrs_send_active, a, to_b, 7, payload, LARGE_LEN, OPTIONS(.immediate = 60));
    expect_text_on_a(60, "reply");
    assert(byte_count == LARGE_LEN);

    CHECK(uctrs_handler_set(a, 7, reply_to_active_message, &byte_count));
    CHECK(uctrs_receive(b, to_a, 61, UCTRS_WHOLE_TAG, text, sizeof text, NULL, &receive));
    CHECK(uctrs_send_active(b, to_a, 7, payload, 3, OPTIONS(.immediate = 61), &send));
    while (uctrs_test(b, receive, NULL) == UCTRS_AGAIN) uctrs_progress(a);
    CHECK(uctrs_wait(b, send, LONG_TIMEOUT, NULL));
    assert(byte_count == LARGE_LEN + 3 && !strcmp(text, "reply"));

    CHECK(uctrs_handler_set(a, 7, NULL, NULL));
    POST_AND_WAIT(uctrs_send_active, b, to_a, 7, "queued", 7, NULL);
    POST_AND_WAIT(uctrs_receive_with, a, UCTRS_ANY_PEER, 7, 0, text, sizeof text, OPTIONS(.flags = UCTRS_ACTIVE));
    assert(byte_count == LARGE_LEN + 3 && !strcmp(text, "queued"));
}

static void test_rma_options_and_flushes(void) {
    uint64_t word = 42, *remote_word;
    uctrs_region *region;
    uctrs_key *key;
    uctrs_request send, flush;
    uctrs_status status;
    const void *packed;
    size_t len;
    CHECK(uctrs_region_allocate(context, UCTRS_HOST, 8, UCTRS_REMOTE_ALL, (void **)&remote_word, &region));
    CHECK(uctrs_region_key(region, &packed, &len));
    while ((status = uctrs_key_try_unpack(a, to_b, packed, len, &key)) == UCTRS_AGAIN) uctrs_progress(a);
    CHECK(status);

    /* Nothing receives this send, so only a flush that covers sends can complete it. */
    CHECK(uctrs_send(a, to_b, 8, payload, LARGE_LEN, NULL, &send));
    POST_AND_WAIT(uctrs_put_with, a, &word, 8, OPTIONS(.memory_type = UCTRS_MEMORY_HOST), key, 0);
    POST_AND_WAIT(uctrs_flush_rma, a, to_b);
    assert(*remote_word == 42 && uctrs_test(a, send, NULL) == UCTRS_AGAIN);
    CHECK(uctrs_flush_all(a, &flush));
    CHECK(uctrs_wait(a, flush, LONG_TIMEOUT, NULL));
    CHECK(uctrs_wait(a, send, LONG_TIMEOUT, NULL));

    *remote_word = 43;
    POST_AND_WAIT(uctrs_get_with, a, &word, 8, OPTIONS(.memory_type = UCTRS_MEMORY_HOST), key, 0);
    assert(word == 43);
    EXPECT_ERROR(uctrs_put_with(a, NULL, 0, OPTIONS(.segments = &(uctrs_segment){0}), key, 0, &send), UCTRS_INVALID,
                 "`segments`");
    uctrs_key_destroy(key);
    uctrs_region_destroy(region);
}

int main(int argc, char **argv) {
    create_workers(argc, argv);
    test_invalid_options();
    test_contexts_and_immediate_data();
    test_truncation_and_any_size();
    test_synchronous_send();
    test_segments();
    test_claimed_messages();
    test_active_messages();
    test_rma_options_and_flushes();
    destroy_workers();
    return 0;
}
