/* Tagged messages on UCP, with its default settings. uct.h has the same functions. */
#include <ucp/api/ucp.h>

typedef ucp_worker_h worker_handle;
typedef ucp_ep_h peer_handle;
/* A request of 0 is complete. */
typedef ucs_status_ptr_t request_handle;
#define ANY_PEER NULL

#define CHECK(call)                                                               \
    do {                                                                          \
        ucs_status_t call_status = (call);                                        \
        if (call_status != UCS_OK) {                                              \
            fprintf(stderr, "%s: %s\n", #call, ucs_status_string(call_status));   \
            exit(1);                                                              \
        }                                                                         \
    } while (0)

static const ucp_request_param_t default_parameters;
static ucp_context_h context;
static worker_handle worker;
/* The peer of each other rank. */
static peer_handle peers[MAX_RANKS];

static worker_handle create_worker(void) {
    worker_handle created;
    ucp_params_t parameters = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_TAG};
    if (!context) CHECK(ucp_init(&parameters, NULL, &context));
    CHECK(ucp_worker_create(context, &(ucp_worker_params_t){0}, &created));
    return created;
}

static const void *get_address(worker_handle owner, size_t *len) {
    ucp_address_t *address;
    CHECK(ucp_worker_get_address(owner, &address, len));
    return address;
}

static peer_handle add_peer(worker_handle owner, const void *address, size_t len) {
    (void)len;
    peer_handle peer;
    CHECK(ucp_ep_create(owner, &(ucp_ep_params_t){.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = address}, &peer));
    return peer;
}

static inline void progress_worker(worker_handle owner) {
    ucp_worker_progress(owner);
}

static void progress_rank(void) {
    progress_worker(worker);
}

static inline request_handle check_request(request_handle request) {
    if (UCS_PTR_IS_ERR(request)) CHECK(UCS_PTR_STATUS(request));
    return request;
}

static inline request_handle post_send(worker_handle owner, peer_handle peer, uint64_t tag) {
    (void)owner;
    return check_request(ucp_tag_send_nbx(peer, send_buffer, size, tag, &default_parameters));
}

/* UCP matches by tag alone, so a test that receives from several peers in turn puts the sender's rank into the tag. */
static inline request_handle post_receive(worker_handle owner, peer_handle peer, uint64_t tag) {
    (void)peer;
    return check_request(ucp_tag_recv_nbx(owner, receive_buffer, size, tag, UINT64_MAX, &default_parameters));
}

static inline bool is_complete(worker_handle owner, request_handle request) {
    (void)owner;
    if (!request) return true;
    ucs_status_t status = ucp_request_check_status(request);
    if (status == UCS_INPROGRESS) return false;
    CHECK(status);
    ucp_request_free(request);
    return true;
}

static inline void wait_request(worker_handle owner, request_handle request) {
    while (!is_complete(owner, request)) progress_worker(owner);
}
