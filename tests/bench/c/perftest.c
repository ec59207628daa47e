/* The benchmarks of `uct_perftest` and `probe` through the C library. It prints a line of JSON for each size.
 *
 * With -DUSE_UCX, the tests of tagged messages run on UCP instead, so that both libraries do the same work.
 *
 * Usage: c_perftest -t TEST [-s SIZE,...] [-c CPU,...] [--time=MICROSECONDS] [--call=CALL] [--waiting=COUNT] [-n COUNT]
 *                   [--unstated-memory]
 * Each CPU gets one rank, except in the tests of local.h. */
#define _GNU_SOURCE
#include <getopt.h>
#include <string.h>

#include "ranks.h"

enum { WINDOW = 64, DATA_TAG = 0 };

static size_t size;
/* Both have 2 * size bytes, for the gaps between segments. */
static char *send_buffer, *receive_buffer;

#ifdef USE_UCX
#include "ucx.h"
#else
#include "uct.h"
#endif

#include "local.h"
#include "tagged.h"

#ifndef USE_UCX
#include "calls.h"
#include "rma.h"
#endif

/* How an iteration of a test relates to the reported operation. */
enum test_kind { SINGLE, ROUND_TRIP, MANY_TO_ONE, ALL_TO_ALL, LOCAL, RMA };

static const struct test {
    const char *name;
    round_function *run_round;
    enum test_kind kind;
} tests[] = {
    {"msg_lat", run_ping_pong, ROUND_TRIP},
    {"msg_bw", run_stream, SINGLE},
    {"many_to_one", run_many_to_one, MANY_TO_ONE},
    {"all_to_all", run_all_to_all, ALL_TO_ALL},
    {"message", run_local_messages, LOCAL},
#ifndef USE_UCX
    {"completion", run_local_completions, LOCAL},
    {"host_message", run_host_messages, LOCAL},
    {"progress", run_progress, LOCAL},
    {"empty_probe", run_empty_probes, LOCAL},
    {"zero_timeout", run_zero_timeouts, LOCAL},
    {"stream", run_call_stream, SINGLE},
    {"active_latency", run_active_ping_pong, ROUND_TRIP},
    {"put_bw", run_puts, RMA},
    {"get", run_gets, RMA},
    {"fadd", run_fetch_adds, RMA},
    {"gather", run_gather, RMA},
    {"gather_by_hand", run_gather_by_hand, RMA},
    {"scatter", run_scatter, RMA},
    {"scatter_by_hand", run_scatter_by_hand, RMA},
#endif
};

static int count_operations_per_iteration(enum test_kind kind) {
    switch (kind) {
    case ROUND_TRIP: return 2;
    case MANY_TO_ONE: return rank_count - 1;
    case ALL_TO_ALL: return rank_count * (rank_count - 1);
    default: return 1;
    }
}

static void connect_ranks(void) {
    size_t len;
    worker = create_worker();
    const void *address = get_address(worker, &len);
    all_gather(address, len);
    for (int index = 0; index < rank_count; index++)
        if (index != rank) peers[index] = add_peer(worker, shared->gathered[index].bytes, shared->gathered[index].len);
    wait_barrier();
    if (rank_count == 1) connect_local_workers();
}

int main(int argc, char **argv) {
    static const struct option options[] = {
        {"time", required_argument, NULL, 'T'},    {"json", no_argument, NULL, 'j'},
        {"call", required_argument, NULL, 'C'},    {"waiting", required_argument, NULL, 'w'},
        {"unstated-memory", no_argument, NULL, 'u'}, {0}};
    const struct test *test = NULL;
    char *sizes = (char[]){"8"}, *cpus = (char[]){"0,1"};
    double min_time_ns = 2e8;
    unsigned long fixed_count = 0;
    for (int option; (option = getopt_long(argc, argv, "t:s:c:n:", options, NULL)) != -1;) {
        for (size_t index = 0; option == 't' && index < sizeof tests / sizeof *tests; index++)
            if (!strcmp(optarg, tests[index].name)) test = &tests[index];
        if (option == 's') sizes = optarg;
        if (option == 'c') cpus = optarg;
        if (option == 'n') fixed_count = atol(optarg);
        if (option == 'T') min_time_ns = atof(optarg) * 1e3;
        if (option == '?') return 2;
#ifndef USE_UCX
        if (option == 'C') select_call(optarg);
        if (option == 'w') waiting_count = atol(optarg);
        if (option == 'u') host_options.memory_type = UCTRS_MEMORY_UNKNOWN;
#endif
    }
    if (!test) return fprintf(stderr, "%s: -t is missing or names no test\n", *argv), 2;
    fork_ranks(cpus, test->kind == LOCAL ? 1 : MAX_RANKS);
    connect_ranks();

    for (char *size_text; (size_text = strsep(&sizes, ","));) {
        size = atol(size_text);
        send_buffer = malloc(2 * size), receive_buffer = malloc(2 * size);
        memset(send_buffer, 1, size), memset(receive_buffer, 1, size);
#ifndef USE_UCX
        if (test->kind == RMA) create_regions(test->run_round);
        if (call == CALL_VECTOR || call == CALL_STRIDED) memset(send_buffer + size, 1, size);
#endif
        double operation_ns = time_rounds(test->run_round, min_time_ns, fixed_count) / count_operations_per_iteration(test->kind);
        if (rank == 0)
            printf("{\"latency_ns\": %f, \"messages_per_s\": %f, \"bytes_per_s\": %f}\n", operation_ns, 1e9 / operation_ns,
                   1e9 / operation_ns * size);
#ifndef USE_UCX
        if (test->kind == RMA) destroy_regions();
#endif
        free(send_buffer), free(receive_buffer);
    }
    wait_barrier();
    /* The kernel frees everything that either library holds, so the ranks need not close their connections. */
    exit_ranks();
}
