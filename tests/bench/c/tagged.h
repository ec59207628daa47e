/* Plain tagged messages between ranks, on either library. */

/* The outstanding requests, in a ring. */
struct window {
    request_handle requests[WINDOW];
    unsigned long post_count;
};

/* Waits for the oldest request of a full window, and returns its entry for the next request. */
static inline request_handle *acquire_entry(struct window *window) {
    request_handle *entry = &window->requests[window->post_count++ % WINDOW];
    wait_request(worker, *entry);
    return entry;
}

static void drain_window(struct window *window) {
    for (int index = 0; index < WINDOW; index++) *acquire_entry(window) = 0;
}

static void run_ping_pong(unsigned long count) {
    peer_handle peer = peers[!rank];
    if (rank == 1) wait_request(worker, post_receive(worker, peer, DATA_TAG));
    for (unsigned long index = rank; index < count; index++) {
        wait_request(worker, post_send(worker, peer, DATA_TAG));
        wait_request(worker, post_receive(worker, peer, DATA_TAG));
    }
    if (rank == 1) wait_request(worker, post_send(worker, peer, DATA_TAG));
}

static inline void stream_messages(bool is_sender, peer_handle peer, unsigned long count) {
    struct window window = {0};
    while (count--) {
        request_handle *entry = acquire_entry(&window);
        *entry = is_sender ? post_send(worker, peer, DATA_TAG) : post_receive(worker, peer, DATA_TAG);
    }
    drain_window(&window);
}

static void run_stream(unsigned long count) {
    stream_messages(rank == 0, peers[!rank], count);
}

static void run_many_to_one(unsigned long count) {
    if (rank == 0)
        stream_messages(false, ANY_PEER, count * (rank_count - 1));
    else
        stream_messages(true, peers[0], count);
}

static void run_all_to_all(unsigned long count) {
    struct window sends = {0}, receives = {0};
    while (count--) {
        for (int offset = 1; offset < rank_count; offset++) {
            int origin = (rank + rank_count - offset) % rank_count, destination = (rank + offset) % rank_count;
            request_handle *receive = acquire_entry(&receives), *send = acquire_entry(&sends);
            *receive = post_receive(worker, peers[origin], origin);
            *send = post_send(worker, peers[destination], rank);
        }
    }
    drain_window(&receives);
    drain_window(&sends);
}
