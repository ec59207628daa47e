/* Blocking calls, withdrawing and releasing requests, the completion queue, and calls from another thread. */
#include "fixture.h"

static char payload[LARGE_LEN], received[LARGE_LEN];

static uctrs_request post_receive(uint64_t tag, void *buffer, size_t capacity) {
    uctrs_request request;
    CHECK(uctrs_receive(a, to_b, tag, UCTRS_WHOLE_TAG, buffer, capacity, NULL, &request));
    return request;
}

static void test_timed_out_receive_consumes_nothing(void) {
    char buffer[8] = "intact";
    for (int64_t timeout = -2; timeout <= SHORT_TIMEOUT; timeout += SHORT_TIMEOUT + 2) {
        EXPECT_ERROR(uctrs_receive_and_wait(a, to_b, 1, UCTRS_WHOLE_TAG, buffer, 8, NULL, timeout, &done),
                     UCTRS_TIMED_OUT, "no effect");
    }
    send_text_to_a(1, "late");
    expect_text_on_a(1, "late");
    assert(!strcmp(buffer, "intact"));
}

static void test_timed_out_send_continues_from_a_copy(void) {
    uctrs_request pending;
    memset(payload, 'P', sizeof payload);
    EXPECT_ERROR(uctrs_send_and_wait(a, to_b, 2, payload, sizeof payload, NULL, SHORT_TIMEOUT, &pending), UCTRS_TIMED_OUT,
                 "still being sent");
    assert(pending != UCTRS_DONE);
    memset(payload, 'X', sizeof payload);
    uctrs_request receive;
    CHECK(uctrs_receive(b, to_a, 2, UCTRS_WHOLE_TAG, received, sizeof received, NULL, &receive));
    CHECK(uctrs_wait(a, pending, LONG_TIMEOUT, NULL));
    CHECK(uctrs_wait(b, receive, LONG_TIMEOUT, &done));
    assert(done.len == LARGE_LEN && received[0] == 'P' && !memcmp(received, received + 1, LARGE_LEN - 1));
    CHECK(uctrs_send_and_wait(a, to_b, 2, NULL, 0, NULL, LONG_TIMEOUT, &pending));
    assert(pending == UCTRS_DONE);
}

static void test_withdrawn_receive_returns_its_message(void) {
    char buffer[8];
    bool in_progress;
    uctrs_request receive = post_receive(3, buffer, sizeof buffer);
    send_text_to_a(3, "first");
    send_text_to_a(4, "second");
    expect_text_on_a(4, "second");
    CHECK(uctrs_withdraw(a, receive, &in_progress));
    assert(!in_progress);
    memset(buffer, 0, sizeof buffer);
    EXPECT_ERROR(uctrs_test(a, receive, NULL), UCTRS_INVALID, "ended");
    expect_text_on_a(3, "first");
    assert(buffer[0] == 0);
}

static void test_released_receive_continues(void) {
    char buffer[8] = "";
    uctrs_request receive = post_receive(5, buffer, sizeof buffer);
    CHECK(uctrs_release(a, receive));
    EXPECT_ERROR(uctrs_release(a, receive), UCTRS_INVALID, "ended");
    CHECK(uctrs_release(a, UCTRS_DONE));
    send_text_to_a(5, "first");
    send_text_to_a(5, "second");
    expect_text_on_a(5, "second");
    assert(!strcmp(buffer, "first"));
}

static void test_wait_any(void) {
    char buffers[3][8];
    uctrs_request requests[3];
    size_t index;
    for (int tag = 0; tag < 3; tag++) requests[tag] = post_receive(10 + tag, buffers[tag], 8);
    EXPECT_ERROR(uctrs_wait_any(a, requests, 3, SHORT_TIMEOUT, &index, NULL), UCTRS_TIMED_OUT, "none of 3");
    assert(index == 3);
    uctrs_request duplicates[] = {requests[0], requests[0]};
    EXPECT_ERROR(uctrs_wait_any(a, duplicates, 2, 0, &index, NULL), UCTRS_INVALID, "`request`");
    EXPECT_ERROR(uctrs_wait_any(a, NULL, 0, 0, &index, NULL), UCTRS_INVALID, "`count`");
    send_text_to_a(12, "third");
    CHECK(uctrs_wait_any(a, requests, 3, LONG_TIMEOUT, &index, &done));
    assert(index == 2 && done.tag == 12 && !strcmp(buffers[2], "third"));

    send_text_to_a(11, "much too long");
    assert(uctrs_wait_any(a, requests, 2, LONG_TIMEOUT, &index, &done) == UCTRS_TOO_LARGE);
    assert(index == 1 && done.peer == to_b && done.tag == 11 && done.len == 14);
    expect_text_on_a(11, "much too long");
    send_text_to_a(10, "first");
    CHECK(uctrs_wait(a, requests[0], LONG_TIMEOUT, NULL));
}

static void test_completion_queue(void) {
    char buffers[2][8];
    uint64_t user_data;
    uctrs_status status;
    assert(uctrs_completion_next(a, &user_data, &status, NULL) == UCTRS_AGAIN);
    CHECK(uctrs_track(a, post_receive(20, buffers[0], 8), 100));
    CHECK(uctrs_track(a, post_receive(21, buffers[1], 1), 101));
    CHECK(uctrs_track(a, UCTRS_DONE, UINT64_MAX));
    CHECK(uctrs_completion_next(a, &user_data, &status, NULL));
    assert(user_data == UINT64_MAX && status == UCTRS_OK);
    EXPECT_ERROR(uctrs_completion_wait(a, SHORT_TIMEOUT, &user_data, &status, NULL), UCTRS_TIMED_OUT, "no completion");

    send_text_to_a(21, "long");
    send_text_to_a(20, "short");
    CHECK(uctrs_completion_wait(a, LONG_TIMEOUT, &user_data, &status, &done));
    assert(user_data == 101 && status == UCTRS_TOO_LARGE && done.tag == 21 && done.message_len == 5);
    CHECK(uctrs_completion_wait(a, LONG_TIMEOUT, &user_data, &status, &done));
    assert(user_data == 100 && status == UCTRS_OK && done.len == 6 && !strcmp(buffers[0], "short"));
    expect_text_on_a(21, "long");
}

static void *cancel_later(void *request) {
    sleep_briefly();
    CHECK(uctrs_cancel_async(a, *(uctrs_request *)request));
    return NULL;
}

static void *wake_later(void *unused) {
    sleep_briefly();
    CHECK(uctrs_worker_wake(a));
    return unused;
}

static void test_calls_from_another_thread(void) {
    pthread_t thread;
    uint64_t user_data;
    uctrs_status status;
    uctrs_request receive = post_receive(30, NULL, 0);
    pthread_create(&thread, NULL, cancel_later, &receive);
    assert(uctrs_wait(a, receive, LONG_TIMEOUT, NULL) == UCTRS_CANCELLED);
    pthread_join(thread, NULL);
    CHECK(uctrs_cancel_async(a, receive));

    receive = post_receive(30, NULL, 0);
    CHECK(uctrs_track(a, receive, 7));
    pthread_create(&thread, NULL, cancel_later, &receive);
    CHECK(uctrs_completion_wait(a, LONG_TIMEOUT, &user_data, &status, NULL));
    assert(user_data == 7 && status == UCTRS_CANCELLED);
    pthread_join(thread, NULL);

    /* With no timeout, a lost wake-up hangs the test rather than passing late. */
    pthread_create(&thread, NULL, wake_later, NULL);
    assert(uctrs_completion_wait(a, UCTRS_FOREVER, &user_data, &status, NULL) == UCTRS_AGAIN);
    pthread_join(thread, NULL);
}

int main(int argc, char **argv) {
    create_workers(argc, argv);
    test_timed_out_receive_consumes_nothing();
    test_timed_out_send_continues_from_a_copy();
    test_withdrawn_receive_returns_its_message();
    test_released_receive_continues();
    test_wait_any();
    test_completion_queue();
    test_calls_from_another_thread();
    destroy_workers();
    return 0;
}
