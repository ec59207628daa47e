/* A stream of messages through each of the worker's calls. `probe stream` and perftest.py do the same work. */

enum { HANDLER_ID = 1, MAX_STRIDED_BLOCK_LEN = 1024 };

/* The way in which a message is sent, received or completed. */
static enum {
    CALL_PLAIN,
    CALL_COMPLETION_QUEUE,
    CALL_WAIT_ANY,
    CALL_CLAIM,
    CALL_ANY_SIZE,
    CALL_TRUNCATE,
    CALL_SYNCHRONOUS,
    CALL_IMMEDIATE,
    CALL_CONTEXT,
    CALL_VECTOR,
    CALL_STRIDED,
    CALL_ACTIVE,
} call;
static const char *const call_names[] = {"plain",       "completion_queue", "wait_any", "claim",  "any_size", "truncate",
                                         "synchronous", "immediate",        "context",  "vector", "strided",  "active"};

static void select_call(const char *name) {
    for (call = CALL_PLAIN; call <= CALL_ACTIVE; call++)
        if (!strcmp(name, call_names[call])) return;
    fprintf(stderr, "unknown --call: %s\n", name);
    exit(2);
}

/* Returns this rank's options for `call`, which may refer to `segments`. */
static uctrs_options create_options(uctrs_segment segments[2]) {
    char *buffer = rank == 0 ? send_buffer : receive_buffer;
    size_t block_len = size < 2 ? 1 : size / 2 < MAX_STRIDED_BLOCK_LEN ? size / 2 : MAX_STRIDED_BLOCK_LEN;
    uctrs_options options = {.size = sizeof options, .context = call == CALL_CONTEXT};
    if (call == CALL_SYNCHRONOUS && rank == 0) options.flags = UCTRS_SYNCHRONOUS;
    if (call == CALL_IMMEDIATE && rank == 0) options.immediate = 1;
    if (call == CALL_TRUNCATE && rank == 1) options.flags = UCTRS_TRUNCATE;
    if (call == CALL_ANY_SIZE && rank == 1) options.flags = UCTRS_ANY_SIZE;
    if (call == CALL_VECTOR) {
        segments[0] = (uctrs_segment){buffer, size / 2, 1, 0}, segments[1] = (uctrs_segment){buffer + size, size / 2, 1, 0};
        options.segments = segments, options.segment_count = 2;
    }
    if (call == CALL_STRIDED) {
        segments[0] = (uctrs_segment){buffer, block_len, size / block_len, 2 * block_len};
        options.segments = segments, options.segment_count = 1;
    }
    return options;
}

static inline uctrs_request post_call_send(const uctrs_options *options) {
    uctrs_request request;
    switch (call) {
    case CALL_SYNCHRONOUS:
    case CALL_IMMEDIATE:
    case CALL_CONTEXT: CHECK(uctrs_send_with(worker, peers[1], DATA_TAG, send_buffer, size, options, &request)); break;
    case CALL_VECTOR:
    case CALL_STRIDED: CHECK(uctrs_send_with(worker, peers[1], DATA_TAG, NULL, 0, options, &request)); break;
    case CALL_ACTIVE: CHECK(uctrs_send_active(worker, peers[!rank], HANDLER_ID, send_buffer, size, NULL, &request)); break;
    default: return post_send(worker, peers[1], DATA_TAG);
    }
    return request;
}

static inline uctrs_request post_call_receive(const uctrs_options *options) {
    uctrs_request request;
    uctrs_message message;
    switch (call) {
    case CALL_CLAIM:
        CHECK(uctrs_claim(worker, peers[0], DATA_TAG, UCTRS_WHOLE_TAG, NULL, UCTRS_FOREVER, NULL, &message));
        CHECK(uctrs_receive_claimed(worker, message, receive_buffer, size, NULL, &request));
        break;
    case CALL_TRUNCATE:
    case CALL_CONTEXT:
        CHECK(uctrs_receive_with(worker, peers[0], DATA_TAG, UCTRS_WHOLE_TAG, receive_buffer, size - (call == CALL_TRUNCATE && size),
                                 options, &request));
        break;
    case CALL_ANY_SIZE:
    case CALL_VECTOR:
    case CALL_STRIDED: CHECK(uctrs_receive_with(worker, peers[0], DATA_TAG, UCTRS_WHOLE_TAG, NULL, 0, options, &request)); break;
    default: return post_receive(worker, peers[0], DATA_TAG);
    }
    return request;
}

static inline void complete_call(uctrs_request request) {
    if (call == CALL_COMPLETION_QUEUE) {
        wait_completion(worker);
    } else if (call == CALL_ANY_SIZE && rank == 1) {
        uctrs_done done = {.size = sizeof done};
        CHECK(uctrs_wait(worker, request, UCTRS_FOREVER, &done));
        uctrs_data_free(done.data, done.len);
    } else {
        wait_request(worker, request);
    }
}

static unsigned long handled_count;

static void count_active_message(uctrs_worker *owner, const uctrs_active_message *message, void *user_data) {
    (void)owner, (void)message, (void)user_data;
    handled_count++;
}

/* Makes progress until `count` further active messages have been handled. Messages wait for the first call. */
static inline void wait_active_messages(unsigned long count) {
    static unsigned long expected_count;
    if (!expected_count) CHECK(uctrs_handler_set(worker, HANDLER_ID, count_active_message, NULL));
    for (expected_count += count; handled_count < expected_count;) uctrs_progress(worker);
}

static void run_call_stream(unsigned long count) {
    if (call == CALL_ACTIVE && rank == 1) {
        wait_active_messages(count);
        return;
    }
    uctrs_segment segments[2];
    uctrs_options options = create_options(segments);
    uctrs_request requests[WINDOW];
    for (unsigned long index = 0; index < count; index++) {
        size_t entry = index % WINDOW;
        if (index >= WINDOW && call == CALL_WAIT_ANY)
            CHECK(uctrs_wait_any(worker, requests, WINDOW, UCTRS_FOREVER, &entry, NULL));
        else if (index >= WINDOW)
            complete_call(requests[entry]);
        requests[entry] = rank == 0 ? post_call_send(&options) : post_call_receive(&options);
        if (call == CALL_COMPLETION_QUEUE) CHECK(uctrs_track(worker, requests[entry], index));
    }
    for (unsigned long entry = 0; entry < count && entry < WINDOW; entry++) complete_call(requests[entry]);
}

static void run_active_ping_pong(unsigned long count) {
    call = CALL_ACTIVE;
    for (unsigned long step = 0; step < 2 * count; step++) {
        if (step % 2 == (unsigned)rank)
            wait_request(worker, post_call_send(NULL));
        else
            wait_active_messages(1);
    }
}
