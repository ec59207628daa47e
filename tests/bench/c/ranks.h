/* Forks one rank for each CPU, and times rounds. The ranks synchronize through shared memory, outside the library. */
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { MAX_RANKS = 64, MAX_GATHER_LEN = 16 << 10, POLLS_PER_YIELD = 1024, WARMUP_COUNT = 1000 };

/* Performs this rank's part of `count` iterations. */
typedef void round_function(unsigned long count);

static int rank, rank_count;
static struct {
    atomic_ulong arrival_count;
    /* The number of iterations of the next round, or 0 after the last round. */
    unsigned long next_count;
    struct {
        size_t len;
        char bytes[MAX_GATHER_LEN];
    } gathered[MAX_RANKS];
} *shared;

static void progress_rank(void);

static void exit_with_errno(const char *operation) {
    perror(operation);
    exit(1);
}

static double get_time_ns(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1e9 + time.tv_nsec;
}

/* Ends rank 0, and thereby all ranks, if a child has failed. */
static void reap_children(int options) {
    for (int status; waitpid(-1, &status, options) > 0;)
        if (status) _exit(1);
}

static void handle_child_exit(int signal_number) {
    (void)signal_number;
    reap_children(WNOHANG);
}

static void fork_ranks(char *cpu_list, int max_rank_count) {
    int cpus[MAX_RANKS];
    for (char *cpu; rank_count < max_rank_count && (cpu = strsep(&cpu_list, ","));) cpus[rank_count++] = atoi(cpu);
    shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (shared == MAP_FAILED) exit_with_errno("mmap");
    signal(SIGCHLD, handle_child_exit);
    for (int index = 1; index < rank_count && rank == 0; index++) {
        pid_t child = fork();
        if (child < 0) exit_with_errno("fork");
        if (child == 0) rank = index, prctl(PR_SET_PDEATHSIG, SIGKILL);
    }
    cpu_set_t cpu_set = {0};
    CPU_SET(cpus[rank], &cpu_set);
    if (sched_setaffinity(0, sizeof cpu_set, &cpu_set)) exit_with_errno("sched_setaffinity");
}

static _Noreturn void exit_ranks(void) {
    fflush(stdout);
    reap_children(0);
    _exit(0);
}

/* Makes progress until every rank has called this function. */
static void wait_barrier(void) {
    static unsigned long barrier_count;
    barrier_count++, shared->arrival_count++;
    for (unsigned poll_count = 1; shared->arrival_count < barrier_count * rank_count; poll_count++) {
        progress_rank();
        if (poll_count % POLLS_PER_YIELD == 0) sched_yield();
    }
}

/* Fills `shared->gathered`, which stays valid until the next barrier. */
static void all_gather(const void *bytes, size_t len) {
    if (len > MAX_GATHER_LEN) fprintf(stderr, "all_gather: len=%zu exceeds %d\n", len, MAX_GATHER_LEN), exit(1);
    memcpy(shared->gathered[rank].bytes, bytes, shared->gathered[rank].len = len);
    wait_barrier();
}

/* count-instructions collects only in functions whose names start with `counted_`. */
static __attribute__((noipa)) void counted_round(round_function *run_round, unsigned long count) {
    run_round(count);
    __asm__ volatile("" ::: "memory"); /* This prevents a tail call, which would leave the function early. */
}

/* Returns the nanoseconds per iteration of a round that lasts at least `min_time_ns`, or that has `fixed_count`
 * iterations. A round ends when every rank has finished. */
static double time_rounds(round_function *run_round, double min_time_ns, unsigned long fixed_count) {
    if (fixed_count) run_round(WARMUP_COUNT);
    wait_barrier();
    for (unsigned long count = fixed_count ? fixed_count : 2;; count = shared->next_count) {
        double start_ns = get_time_ns();
        counted_round(run_round, count);
        wait_barrier();
        double elapsed_ns = get_time_ns() - start_ns, growth = 1.2 * min_time_ns / elapsed_ns;
        bool is_last = fixed_count || (elapsed_ns >= min_time_ns && count > 2);
        if (rank == 0) shared->next_count = is_last ? 0 : 3 + count * (growth < 8 ? growth : 8);
        wait_barrier();
        if (!shared->next_count) return elapsed_ns / count;
    }
}
