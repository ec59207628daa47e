/* The cost of single calls, between two connected workers in one thread. Messages must be eager. They alternate in
 * direction, because uct's shm transport delays a worker that only receives, on purpose. */

/* A worker, and its peer for the other worker. The first one is `worker`. */
static struct local_side {
    worker_handle worker;
    peer_handle peer;
} local_sides[2];

static void connect_local_workers(void) {
    local_sides[0].worker = worker, local_sides[1].worker = create_worker();
    for (int index = 0; index < 2; index++) {
        size_t len;
        const void *address = get_address(local_sides[!index].worker, &len);
        local_sides[index].peer = add_peer(local_sides[index].worker, address, len);
    }
    /* An empty message in each direction opens the connection, which needs progress on both workers. */
    for (int index = 0; index < 2; index++) {
        struct local_side sender = local_sides[index], receiver = local_sides[!index];
        request_handle receive = post_receive(receiver.worker, receiver.peer, DATA_TAG);
        request_handle send = post_send(sender.worker, sender.peer, DATA_TAG);
        while (!is_complete(receiver.worker, receive)) progress_worker(sender.worker), progress_worker(receiver.worker);
        while (!is_complete(sender.worker, send)) progress_worker(sender.worker), progress_worker(receiver.worker);
    }
}

static void run_local_messages(unsigned long count) {
    while (count--) {
        struct local_side sender = local_sides[count % 2], receiver = local_sides[!(count % 2)];
        request_handle receive = post_receive(receiver.worker, receiver.peer, DATA_TAG);
        wait_request(sender.worker, post_send(sender.worker, sender.peer, DATA_TAG));
        wait_request(receiver.worker, receive);
    }
}

#ifndef USE_UCX
/* The number of receives that run_local_completions has yet to leave waiting on each worker. */
static unsigned long waiting_count;
static uctrs_options host_options = {.size = sizeof host_options, .memory_type = UCTRS_MEMORY_HOST};

static inline void post_tracked_receive(struct local_side side, uint64_t tag) {
    CHECK(uctrs_track(side.worker, post_receive(side.worker, side.peer, tag), tag));
}

static inline void wait_completion(worker_handle owner) {
    uint64_t user_data;
    uctrs_status status;
    CHECK(uctrs_completion_wait(owner, UCTRS_FOREVER, &user_data, &status, NULL));
    CHECK(status);
}

static void run_local_completions(unsigned long count) {
    /* The first round posts these receives. No message has their tags, so they never write their buffer. */
    for (; waiting_count > 0; waiting_count--)
        for (int index = 0; index < 2; index++) post_tracked_receive(local_sides[index], DATA_TAG + waiting_count);
    while (count--) {
        struct local_side sender = local_sides[count % 2], receiver = local_sides[!(count % 2)];
        post_tracked_receive(receiver, DATA_TAG);
        wait_request(sender.worker, post_send(sender.worker, sender.peer, DATA_TAG));
        wait_completion(receiver.worker);
    }
}

static void run_host_messages(unsigned long count) {
    while (count--) {
        struct local_side sender = local_sides[count % 2], receiver = local_sides[!(count % 2)];
        uctrs_request send, receive;
        CHECK(uctrs_receive_with(receiver.worker, receiver.peer, DATA_TAG, UCTRS_WHOLE_TAG, receive_buffer, size,
                                 &host_options, &receive));
        CHECK(uctrs_send_with(sender.worker, sender.peer, DATA_TAG, send_buffer, size, &host_options, &send));
        wait_request(sender.worker, send);
        wait_request(receiver.worker, receive);
    }
}

static void run_progress(unsigned long count) {
    while (count--) uctrs_progress(worker);
}

static void run_empty_probes(unsigned long count) {
    while (count--) uctrs_probe(worker, local_sides[0].peer, DATA_TAG, UCTRS_WHOLE_TAG, 0, NULL);
}

static void run_zero_timeouts(unsigned long count) {
    bool is_in_progress;
    uctrs_request receive = post_receive(worker, local_sides[0].peer, DATA_TAG);
    while (count--) uctrs_wait(worker, receive, 0, NULL);
    CHECK(uctrs_withdraw(worker, receive, &is_in_progress));
}
#endif
