/* Drives UCX's own mlx5 transports through its public UCT API, between two interfaces of one
 * process. src/driver.rs runs the same workloads on uct's transports.
 *
 *   ucx_driver TRANSPORT operations          one of each operation, for the mock HCA's trace
 *   ucx_driver TRANSPORT send|put BATCH_SIZE ROUNDS   8-byte operations, for callgrind to count
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <uct/api/uct.h>
#include <unistd.h>

#define CHECK(call)                                                                     \
    do {                                                                                \
        ucs_status_t status = (call);                                                   \
        if (status < 0) {                                                               \
            fprintf(stderr, "%s: %s\n", #call, ucs_status_string(status));              \
            exit(1);                                                                    \
        }                                                                               \
    } while (0)

enum { AM_ID = 1, BUFFER_LEN = 1024 };

typedef struct {
    uct_worker_h worker;
    uct_iface_h iface;
    uct_ep_h ep;
    char device[256], address[256], ep_address[256];
} side_t;

static side_t client, server;
static uct_component_h component;
static uct_md_h md;
static uct_mem_h memh;
static uct_rkey_bundle_t key;
static uint64_t memory[2][BUFFER_LEN / 8] __attribute__((aligned(4096)));
#define TARGET ((uintptr_t)memory[1])

static ucs_status_t on_message(void *arg, void *data, size_t length, unsigned flags)
{
    return UCS_OK;
}

static void on_completion(uct_completion_t *completion)
{
    CHECK(completion->status);
}

static size_t pack_message(void *destination, void *arg)
{
    memset(destination, 0, BUFFER_LEN);
    return BUFFER_LEN;
}

static void open_domain(void)
{
    uct_component_h *components;
    unsigned count;
    uct_md_config_t *config;
    char packed[256];

    CHECK(uct_query_components(&components, &count));
    for (unsigned i = 0; i < count; i++) {
        uct_component_attr_t attr = {.field_mask = UCT_COMPONENT_ATTR_FIELD_NAME};
        CHECK(uct_component_query(components[i], &attr));
        if (!strcmp(attr.name, "ib")) {
            component = components[i];
        }
    }
    CHECK(component ? UCS_OK : UCS_ERR_NO_DEVICE);
    CHECK(uct_md_config_read(component, NULL, NULL, &config));
    CHECK(uct_md_open(component, "mlx5_0", config, &md));
    CHECK(uct_md_mem_reg(md, memory, sizeof memory, UCT_MD_MEM_ACCESS_ALL, &memh));
    CHECK(uct_md_mkey_pack(md, memh, packed));
    CHECK(uct_rkey_unpack(component, packed, &key));
}

static void open_side(side_t *side, const char *transport)
{
    ucs_async_context_t *async;
    uct_iface_config_t *config;
    uct_iface_params_t params = {
        .field_mask = UCT_IFACE_PARAM_FIELD_OPEN_MODE | UCT_IFACE_PARAM_FIELD_DEVICE,
        .open_mode = UCT_IFACE_OPEN_MODE_DEVICE,
        .mode.device = {.tl_name = transport, .dev_name = "mlx5_0:1"},
    };

    CHECK(ucs_async_context_create(UCS_ASYNC_MODE_THREAD_SPINLOCK, &async));
    CHECK(uct_worker_create(async, UCS_THREAD_MODE_SINGLE, &side->worker));
    CHECK(uct_md_iface_config_read(md, transport, NULL, NULL, &config));
    CHECK(uct_iface_open(md, side->worker, &params, config, &side->iface));
    CHECK(uct_iface_set_am_handler(side->iface, AM_ID, on_message, NULL, 0));
    uct_iface_progress_enable(side->iface, UCT_PROGRESS_SEND | UCT_PROGRESS_RECV);
    CHECK(uct_iface_get_device_address(side->iface, (void *)side->device));
    CHECK(uct_iface_get_address(side->iface, (void *)side->address));
}

static void connect_sides(int is_dc)
{
    side_t *sides[] = {&client, &server};
    for (int i = 0; i < 2; i++) {
        uct_ep_params_t params = {
            .field_mask = UCT_EP_PARAM_FIELD_IFACE |
                          (is_dc ? UCT_EP_PARAM_FIELD_DEV_ADDR | UCT_EP_PARAM_FIELD_IFACE_ADDR : 0),
            .iface = sides[i]->iface,
            .dev_addr = (void *)sides[!i]->device,
            .iface_addr = (void *)sides[!i]->address,
        };
        CHECK(uct_ep_create(&params, &sides[i]->ep));
        CHECK(is_dc ? UCS_OK : uct_ep_get_address(sides[i]->ep, (void *)sides[i]->ep_address));
    }
    for (int i = 0; i < 2 && !is_dc; i++) {
        CHECK(uct_ep_connect_to_ep(sides[i]->ep, (void *)sides[!i]->device,
                                   (void *)sides[!i]->ep_address));
    }
}

static void post_each_operation(void)
{
    static const uct_atomic_op_t kinds[] = {UCT_ATOMIC_OP_ADD, UCT_ATOMIC_OP_AND, UCT_ATOMIC_OP_OR,
                                            UCT_ATOMIC_OP_XOR, UCT_ATOMIC_OP_SWAP};
    static uint64_t result64;
    static uint32_t result32;
    uct_completion_t completion = {on_completion, 1, UCS_OK};
    uct_iov_t iov = {memory[0], BUFFER_LEN, memh, 0, 1};
    uct_ep_h ep = client.ep;

#define POST_AND_WAIT(call)                                    \
    do {                                                       \
        completion.count = 1;                                  \
        ucs_status_t posted = (call);                          \
        CHECK(posted);                                         \
        while (posted == UCS_INPROGRESS && completion.count) { \
            uct_worker_progress(client.worker);                \
            usleep(100);                                       \
        }                                                      \
    } while (0)

    POST_AND_WAIT(uct_ep_am_short(ep, AM_ID, 7, NULL, 0));
    CHECK(uct_ep_am_bcopy(ep, AM_ID, pack_message, NULL, 0) == BUFFER_LEN ? UCS_OK : UCS_ERR_IO_ERROR);
    POST_AND_WAIT(uct_ep_put_short(ep, memory[0], 8, TARGET, key.rkey));
    POST_AND_WAIT(uct_ep_put_zcopy(ep, &iov, 1, TARGET, key.rkey, &completion));
    POST_AND_WAIT(uct_ep_get_zcopy(ep, &iov, 1, TARGET, key.rkey, &completion));
    for (int i = 0; i < 5; i++) {
        POST_AND_WAIT(uct_ep_atomic64_fetch(ep, kinds[i], 0x35, &result64, TARGET, key.rkey, &completion));
        POST_AND_WAIT(uct_ep_atomic32_fetch(ep, kinds[i], 0x35, &result32, TARGET, key.rkey, &completion));
    }
    POST_AND_WAIT(uct_ep_atomic_cswap64(ep, 0x17, 0x35, TARGET, key.rkey, &result64, &completion));
    POST_AND_WAIT(uct_ep_atomic_cswap32(ep, 0x17, 0x35, TARGET, key.rkey, &result32, &completion));
    POST_AND_WAIT(uct_ep_fence(ep, 0));
    POST_AND_WAIT(uct_ep_put_zcopy(ep, &iov, 1, TARGET, key.rkey, &completion));
}

/* Callgrind counts the instructions of the functions whose names start with counted_. */
__attribute__((noipa)) void counted_one_send(int batch_size)
{
    CHECK(uct_ep_am_short(client.ep, AM_ID, 0, NULL, 0));
}

__attribute__((noipa)) void counted_one_put(int batch_size)
{
    CHECK(uct_ep_put_short(client.ep, memory[0], 8, TARGET, key.rkey));
}

__attribute__((noipa)) void counted_send(int batch_size)
{
    uct_ep_h ep = client.ep;
    for (int i = 0; i < batch_size; i++) {
        CHECK(uct_ep_am_short(ep, AM_ID, i, NULL, 0));
    }
}

__attribute__((noipa)) void counted_put(int batch_size)
{
    uct_ep_h ep = client.ep;
    for (int i = 0; i < batch_size; i++) {
        CHECK(uct_ep_put_short(ep, memory[0], 8, TARGET + 8 * i, key.rkey));
    }
}

__attribute__((noipa)) unsigned counted_progress(void)
{
    return uct_worker_progress(client.worker);
}

/* Sleeps between the counted calls until the mock HCA and the peer are idle, so that no counted call busy-polls. */
static void run_counted_rounds(void (*post)(int), int batch_size, int round_count)
{
    for (int round = 0; round < round_count; round++) {
        post(batch_size);
        do {
            usleep(1000 * (2 + batch_size));
        } while (uct_worker_progress(server.worker) && batch_size > 1);
        while (counted_progress() && batch_size > 1) {
        }
    }
}

int main(int argc, char **argv)
{
    CHECK(argc == 3 || argc == 5 ? UCS_OK : UCS_ERR_INVALID_PARAM);
    open_domain();
    open_side(&client, argv[1]);
    open_side(&server, argv[1]);
    connect_sides(!strcmp(argv[1], "dc_mlx5"));
    if (argc == 3) {
        post_each_operation();
    } else {
        int is_put = strcmp(argv[2], "send"), batch_size = atoi(argv[3]);
        void (*post_one)(int) = is_put ? counted_one_put : counted_one_send;
        run_counted_rounds(batch_size == 1 ? post_one : is_put ? counted_put : counted_send, batch_size, atoi(argv[4]));
    }
    _exit(0);
}
