/* Tagged messages on uct. ucx.h has the same functions. */
#include "../../../bindings/c/examples/check.h"

typedef uctrs_worker *worker_handle;
typedef uctrs_peer peer_handle;
/* A request of 0 is complete. */
typedef uctrs_request request_handle;
#define ANY_PEER UCTRS_ANY_PEER

static uctrs_context *context;
static worker_handle worker;
/* The peer of each other rank. */
static peer_handle peers[MAX_RANKS];

static worker_handle create_worker(void) {
    worker_handle created;
    if (!context) CHECK(uctrs_context_create(NULL, 0, &context));
    CHECK(uctrs_worker_create(context, 0, &created));
    return created;
}

static const void *get_address(worker_handle owner, size_t *len) {
    const void *address;
    CHECK(uctrs_worker_address(owner, &address, len));
    return address;
}

static peer_handle add_peer(worker_handle owner, const void *address, size_t len) {
    peer_handle peer;
    CHECK(uctrs_peer_add(owner, address, len, &peer));
    return peer;
}

static inline void progress_worker(worker_handle owner) {
    uctrs_progress(owner);
}

static void progress_rank(void) {
    progress_worker(worker);
}

static inline request_handle post_send(worker_handle owner, peer_handle peer, uint64_t tag) {
    request_handle request;
    CHECK(uctrs_send(owner, peer, tag, send_buffer, size, NULL, &request));
    return request;
}

static inline request_handle post_receive(worker_handle owner, peer_handle peer, uint64_t tag) {
    request_handle request;
    CHECK(uctrs_receive(owner, peer, tag, UCTRS_WHOLE_TAG, receive_buffer, size, NULL, &request));
    return request;
}

static inline bool is_complete(worker_handle owner, request_handle request) {
    uctrs_status status = uctrs_test(owner, request, NULL);
    if (status != UCTRS_AGAIN) CHECK(status);
    return status == UCTRS_OK;
}

static inline void wait_request(worker_handle owner, request_handle request) {
    if (request != UCTRS_DONE) CHECK(uctrs_wait(owner, request, UCTRS_FOREVER, NULL));
}
