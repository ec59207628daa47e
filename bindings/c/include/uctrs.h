/* The C library of uct. This file is generated from bindings/c/src; docs/c.md is the manual.
 *
 * These rules hold for every function:
 * - A call that can fail returns a uctrs_status, and leaves a message for uctrs_last_error().
 * - A null or out-of-range argument gives UCTRS_INVALID, unless the argument is described as optional. Every other
 *   pointer must be valid.
 * - A destroy function accepts null. Objects can be destroyed in any order, and must not be used afterwards.
 * - A timeout is in nanoseconds.
 * - A struct that starts with `size` can grow in later releases. Set `size` to the struct's sizeof.
 */

#ifndef UCTRS_H
#define UCTRS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/** The major version of this header. */
#define UCTRS_VERSION_MAJOR 0

/** The minor version of this header. */
#define UCTRS_VERSION_MINOR 1

/** The patch version of this header. */
#define UCTRS_VERSION_PATCH 0

/** The version of this header as text. uctrs_version() returns that of the loaded library. */
#define UCTRS_VERSION_STRING "0.1.0"

/** Combines a version into one number, as in `#if UCTRS_VERSION >= UCTRS_MAKE_VERSION(0, 1, 0)`. */
#define UCTRS_MAKE_VERSION(major, minor, patch) ((major) * 1000000 + (minor) * 1000 + (patch))

/** The version of this header as one number. */
#define UCTRS_VERSION UCTRS_MAKE_VERSION(UCTRS_VERSION_MAJOR, UCTRS_VERSION_MINOR, UCTRS_VERSION_PATCH)

#ifdef __cplusplus
extern "C" {
#endif

/* ==================================================================================================================
 * Status codes and errors
 * ================================================================================================================== */

/** The result of a call. */
typedef enum uctrs_status {
  /** The call succeeded. */
  UCTRS_OK = 0,
  /** A system call or a device failed, or a peer violated the protocol. */
  UCTRS_FAILED = 1,
  /** A setting has an invalid value. */
  UCTRS_SETTING = 2,
  /** An argument, address or key is null, malformed, out of range, or belongs to another object. */
  UCTRS_INVALID = 3,
  /** A library, device or peer is unavailable, or the connection has ended. See uctrs_last_cause(). */
  UCTRS_UNAVAILABLE = 4,
  /** No transport supports the operation. */
  UCTRS_UNSUPPORTED = 5,
  /** The timeout expired. */
  UCTRS_TIMED_OUT = 6,
  /** There is no result yet, or a queue is full. Make progress and try again. */
  UCTRS_AGAIN = 7,
  /** A buffer is too small. */
  UCTRS_TOO_LARGE = 8,
  /** The operation was cancelled and had no effect. */
  UCTRS_CANCELLED = 9,
  /** The operation failed, and a device might still access its memory, which must never be reused. */
  UCTRS_QUARANTINED = 10,
  /** The library hit an internal error. Destroy the objects that were passed to the call. */
  UCTRS_PANICKED = 11,
} uctrs_status;

/** Why a connection has ended. */
typedef enum uctrs_cause {
  /** The failure has another cause than the three below, or its cause is unknown. */
  UCTRS_CAUSE_OTHER = 0,
  /** The peer ended the connection on purpose. */
  UCTRS_CAUSE_PEER_CLOSED = 1,
  /** The peer died or became unreachable. */
  UCTRS_CAUSE_PEER_LOST = 2,
  /** This side aborted or closed the connection. */
  UCTRS_CAUSE_ABORTED = 3,
} uctrs_cause;

/**
 * Returns the message of this thread's last failed call. The text is valid until the thread's next failure. A polling
 * call that returns UCTRS_AGAIN leaves it unchanged.
 */
const char *uctrs_last_error(void);

/**
 * Returns why the connection ended, if that made this thread's last operation, request, uctrs_peer_connect() or
 * uctrs_peer_next_ended() fail.
 */
enum uctrs_cause uctrs_last_cause(void);

/** Returns the version of the loaded library, such as "0.1.0". UCTRS_VERSION_STRING is that of the header. */
const char *uctrs_version(void);

/* ==================================================================================================================
 * Common handles and constants
 * ================================================================================================================== */

/** The timeout that never expires. Every other negative timeout has already expired, like 0. */
#define UCTRS_FOREVER -1

/** Stands for host memory, or for the calling thread, where a GPU ordinal is expected. */
#define UCTRS_HOST -1

/** A worker's handle of a remote worker, or of itself: an endpoint. No value is used twice. */
typedef uint64_t uctrs_peer;

/** Makes a receive or a probe match messages from every peer. */
#define UCTRS_ANY_PEER 0

/**
 * A worker's handle of an accepted operation. The operation's memory must stay valid and untouched until the request
 * has ended.
 */
typedef uint64_t uctrs_request;

/** The request of an operation that completed in the posting call. Waiting for it is optional. */
#define UCTRS_DONE 0

/** Frees the `len` bytes at `data` that the library allocated for a receive with UCTRS_ANY_SIZE. `data` may be null. */
void uctrs_data_free(void *data, size_t len);

/* ==================================================================================================================
 * Logging
 *
 * By default, messages at UCT_LOG_LEVEL or above (warnings, if it is not set) go to standard error.
 * ================================================================================================================== */

/** The level that disables logging. */
#define UCTRS_LOG_OFF 0

/** The level of errors that no call can return. */
#define UCTRS_LOG_ERROR 1

/** The level of warnings, such as a misspelled setting or a fallback to a slower transport. */
#define UCTRS_LOG_WARN 2

/** The level of notable events. */
#define UCTRS_LOG_INFO 3

/** The level of details for debugging. */
#define UCTRS_LOG_DEBUG 4

/** The most verbose level. */
#define UCTRS_LOG_TRACE 5

/**
 * Receives one log message, which has no trailing newline and is valid during the call. It can run on any thread,
 * concurrently, and must not call this library.
 */
typedef void (*uctrs_log_callback)(uint32_t level, const char *message, void *user_data);

/**
 * Sends the process's log messages to `callback`, or to standard error again if it is null. The previous callback is
 * no longer running when this call returns.
 */
enum uctrs_status uctrs_log_set_callback(uctrs_log_callback callback, void *user_data);

/** Sets the most verbose `UCTRS_LOG_*` level that is logged. From then on, UCT_LOG_LEVEL is ignored. */
enum uctrs_status uctrs_log_set_level(uint32_t level);

/* ==================================================================================================================
 * Contexts and settings
 *
 * A context loads the transports, and creates workers and memory regions.
 * ================================================================================================================== */

/** The loaded providers and their memory domains. Any thread can use a context. */
typedef struct uctrs_context uctrs_context;

/** A setting given in code, which takes precedence over the environment variable. */
typedef struct uctrs_setting {
  /** The setting's name, such as "UCT_TLS" or "tls". */
  const char *name;
  /** The setting's value, written as in the environment variable. */
  const char *value;
} uctrs_setting;

/**
 * Loads the providers and creates a context. `settings` is an array of `count` settings, and may be null if `count`
 * is 0.
 */
enum uctrs_status uctrs_context_create(const struct uctrs_setting *settings,
                                       size_t count,
                                       struct uctrs_context **context);

/**
 * Blocks until the work queued so far on the `cudaStream_t` `handle` of GPU `gpu` is done, so that transfers posted
 * afterwards see its results. A null `handle` is the default stream. It waits for no other stream, and fails with
 * UCTRS_UNSUPPORTED if the stream is capturing a graph. It fails with UCTRS_TIMED_OUT after `timeout` nanoseconds.
 */
enum uctrs_status uctrs_context_wait_for_stream(const struct uctrs_context *context,
                                                uint32_t gpu,
                                                void *handle,
                                                int64_t timeout);

/** Destroys a context. Its workers and regions remain usable. */
void uctrs_context_destroy(struct uctrs_context *context);

/* ==================================================================================================================
 * Workers and progress
 * ================================================================================================================== */

/** Lets any number of threads use the worker concurrently. */
#define UCTRS_WORKER_THREAD_SAFE 1

/** Makes the worker thread-safe, and starts a thread that makes progress while the program computes. */
#define UCTRS_WORKER_PROGRESS_THREAD 2

/** A progress engine with its own address and connections. One thread uses it at a time, unless its flags say otherwise. */
typedef struct uctrs_worker uctrs_worker;

/** Creates a worker. `flags` is 0 or a combination of `UCTRS_WORKER_*`. */
enum uctrs_status uctrs_worker_create(const struct uctrs_context *context,
                                      uint32_t flags,
                                      struct uctrs_worker **worker);

/** Gets the address that a peer passes to uctrs_peer_add(). The bytes are valid for as long as the worker. */
enum uctrs_status uctrs_worker_address(const struct uctrs_worker *worker, const void **address, size_t *len);

/** Advances the worker's operations and serves its peers, without blocking. Returns UCTRS_AGAIN if there was no work. */
enum uctrs_status uctrs_progress(const struct uctrs_worker *worker);

/**
 * Prepares to sleep in the caller's event loop. `fd` gets a descriptor that becomes readable when there is work, until
 * the next call on the worker. Returns UCTRS_AGAIN if there may be work already.
 */
enum uctrs_status uctrs_arm(const struct uctrs_worker *worker, int *fd);

/**
 * Makes the descriptor of uctrs_arm() readable, and ends the current or next uctrs_completion_wait(). Any thread can
 * call it at any time, whatever the worker's flags.
 */
enum uctrs_status uctrs_worker_wake(const struct uctrs_worker *worker);

/**
 * Starts a group. The operations posted until uctrs_group_end(), or until the next wait or progress call, share one
 * doorbell or system call.
 */
enum uctrs_status uctrs_group_start(const struct uctrs_worker *worker);

/** Ends a group and submits its operations. */
enum uctrs_status uctrs_group_end(const struct uctrs_worker *worker);

/**
 * Waits until everything that was sent has been delivered, and ends every connection. If something could not be
 * delivered within `timeout`, the call fails, and the error names the peers and the counts.
 */
enum uctrs_status uctrs_worker_close(const struct uctrs_worker *worker, int64_t timeout);

/** Starts uctrs_worker_close() without blocking. `request` completes with its result. */
enum uctrs_status uctrs_worker_close_start(const struct uctrs_worker *worker, int64_t timeout, uctrs_request *request);

/** Closes a worker within UCT_CLOSE_TIMEOUT, and frees it together with its requests. */
void uctrs_worker_destroy(struct uctrs_worker *worker);

/* ==================================================================================================================
 * Peers
 *
 * A peer is a worker's endpoint to another worker. These calls add, connect, inspect and remove peers.
 * ================================================================================================================== */

/** Adds the worker with this address as a peer. It connects on first use, and the other side need not add this worker. */
enum uctrs_status uctrs_peer_add(const struct uctrs_worker *worker, const void *address, size_t len, uctrs_peer *peer);

/**
 * Adds a separate connection to the worker with this address. The `count` settings can select its transport, device,
 * port or GID.
 */
enum uctrs_status uctrs_peer_add_with(const struct uctrs_worker *worker,
                                      const void *address,
                                      size_t len,
                                      const struct uctrs_setting *settings,
                                      size_t count,
                                      uctrs_peer *peer);

/** Starts to connect to `peer`, unless that has begun. If the connection has ended, it fails with the reason. */
enum uctrs_status uctrs_peer_connect(const struct uctrs_worker *worker, uctrs_peer peer);

/** Like uctrs_peer_connect(), with a `request` that completes when the connection is established. */
enum uctrs_status uctrs_peer_connect_start(const struct uctrs_worker *worker, uctrs_peer peer, uctrs_request *request);

/**
 * Gets the next peer whose connection has ended, and returns the status with which its operations fail.
 * uctrs_last_cause() then tells a peer that closed from one that died. Returns UCTRS_AGAIN if there is no such peer.
 */
enum uctrs_status uctrs_peer_next_ended(const struct uctrs_worker *worker, uctrs_peer *peer);

/** The traffic between a worker and one peer. */
typedef struct uctrs_counters {
  /** The caller sets this field to `sizeof(uctrs_counters)`. */
  size_t size;
  /** The number of sends, puts, gets, batches, atomics and signals that were accepted. */
  uint64_t operations;
  /** The total length of the accepted operations, in bytes. */
  uint64_t bytes;
  /** The number of messages that have arrived, including rendezvous messages whose data has not been fetched. */
  uint64_t messages_received;
  /** The total length of the messages that have arrived, in bytes. */
  uint64_t bytes_received;
  /** The number of operations that had to wait for the connection, for queue space or for credits. */
  uint64_t stalls;
  /** The number of operations that failed after they were accepted. */
  uint64_t errors;
  /** The number of bytes of puts, gets, atomics and signals that were emulated with messages. */
  uint64_t emulated_bytes;
  /** The number of bytes of GPU memory that were copied through bounce buffers. */
  uint64_t staged_bytes;
} uctrs_counters;

/** Gets the traffic counters of `peer`. */
enum uctrs_status uctrs_peer_counters(const struct uctrs_worker *worker,
                                      uctrs_peer peer,
                                      struct uctrs_counters *counters);

/**
 * Writes a report into `buffer`: the transport that is selected for the peer's host memory, or with `gpu` for its GPU
 * memory, and one line for each rejected transport with the reason. The optional `len` gets the capacity that the text
 * needs, including its terminator.
 */
enum uctrs_status uctrs_peer_choice(const struct uctrs_worker *worker,
                                    uctrs_peer peer,
                                    bool gpu,
                                    char *buffer,
                                    size_t capacity,
                                    size_t *len);

/** Ends the connection to `peer` at once, and fails its operations. Messages that have arrived can still be received. */
enum uctrs_status uctrs_peer_abort(const struct uctrs_worker *worker, uctrs_peer peer);

/**
 * Removes `peer` and discards its unreceived messages. It returns at once; earlier sends are delivered in the
 * background, as the worker makes progress.
 */
enum uctrs_status uctrs_peer_remove(const struct uctrs_worker *worker, uctrs_peer peer);

/* ==================================================================================================================
 * Bootstrap: joining the ranks of a job
 * ================================================================================================================== */

/** The ranks of a job. Each is a peer of the worker that joined, which the world's calls must be given. */
typedef struct uctrs_world uctrs_world;

/** The buffer size that holds any unique id, including its terminator. */
#define UCTRS_UNIQUE_ID_LEN 1024

/**
 * Starts a bootstrap server for one job, and writes its id into the UCTRS_UNIQUE_ID_LEN bytes at `id`. The caller
 * distributes the id to the ranks.
 */
enum uctrs_status uctrs_unique_id_create(const struct uctrs_context *context, char *id);

/**
 * The program's own all-gather. It fills `all` with the `len` bytes at `own` of each rank, in rank order, and returns
 * 0 on success.
 */
typedef int (*uctrs_all_gather)(const void *own, void *all, size_t len, void *context);

/**
 * The parameters of a join. A field that is zero takes its value from the settings, and then from the launcher. At
 * most one of `unique_id`, `file` and `all_gather` may be set.
 */
typedef struct uctrs_join {
  /** The caller sets this field to `sizeof(uctrs_join)`. */
  size_t size;
  /** The rank of this process. It is used only if `ranks` is not 0. */
  size_t rank;
  /** The number of ranks in the job. */
  size_t ranks;
  /** An id from uctrs_unique_id_create(), to join through its bootstrap server. */
  const char *unique_id;
  /** The path of a rendezvous file to join through. Rank 0 creates and removes it. */
  const char *file;
  /** The program's own all-gather to join through, such as a wrapper of MPI_Allgather(). */
  uctrs_all_gather all_gather;
  /** The last argument of each call of `all_gather`. */
  void *context;
  /** How long the join, and each later collective of the world, waits for other ranks. */
  int64_t timeout;
} uctrs_join;

/** Blocks until all ranks have joined, and adds them as peers of `worker`. `how` is optional. */
enum uctrs_status uctrs_world_join(const struct uctrs_worker *worker,
                                   const struct uctrs_join *how,
                                   struct uctrs_world **world);

/** A join that has been started. */
typedef struct uctrs_pending_join uctrs_pending_join;

/** Starts uctrs_world_join() without blocking. An `all_gather` callback runs inside this call. */
enum uctrs_status uctrs_world_join_start(const struct uctrs_worker *worker,
                                         const struct uctrs_join *how,
                                         struct uctrs_pending_join **pending);

/**
 * Waits up to `timeout` for a started join. Returns UCTRS_AGAIN if it is still pending, and UCTRS_TIMED_OUT if the
 * join's own timeout has expired.
 */
enum uctrs_status uctrs_pending_join_wait(struct uctrs_pending_join *pending,
                                          const struct uctrs_worker *worker,
                                          int64_t timeout,
                                          struct uctrs_world **world);

/** Destroys a started join. If it has not completed, this rank withdraws, and can join again. */
void uctrs_pending_join_destroy(struct uctrs_pending_join *pending);

/** The position of this process in its world. The arrays are valid for as long as the world. */
typedef struct uctrs_place {
  /** The caller sets this field to `sizeof(uctrs_place)`. */
  size_t size;
  /** The rank of this process, counted from 0. */
  size_t rank;
  /** The number of ranks in the world. */
  size_t ranks;
  /** The index of this process among the ranks on its node. */
  size_t local_rank;
  /** The number of ranks on this node. */
  size_t ranks_per_node;
  /** The array of the `ranks_per_node` ranks on this node. */
  const size_t *node;
  /** The number of ranks in this process's GPU IPC domain. */
  size_t ranks_per_ipc_domain;
  /** The array of the `ranks_per_ipc_domain` ranks in this process's GPU IPC domain. */
  const size_t *ipc_domain;
} uctrs_place;

/** Gets the rank and the locality of this process. The call is not collective. */
enum uctrs_status uctrs_world_place(const struct uctrs_world *world, struct uctrs_place *place);

/** Gets the peer of `rank`, which may be the rank of this process. */
enum uctrs_status uctrs_world_peer(const struct uctrs_world *world, size_t rank, uctrs_peer *peer);

/** Gets the rank of `peer`, such as the sender of a message. Returns UCTRS_INVALID if it is not in the world. */
enum uctrs_status uctrs_world_rank_of(const struct uctrs_world *world, uctrs_peer peer, size_t *rank);

/** Destroys a world. Its peers remain peers of the worker. */
void uctrs_world_destroy(struct uctrs_world *world);

/* ==================================================================================================================
 * Bootstrap collectives
 *
 * Every rank must start the same collectives in the same order. They fail after the timeout of the world's join.
 * ================================================================================================================== */

/** A collective that is in progress, or its result. */
typedef struct uctrs_collective uctrs_collective;

/** Blocks until every rank has entered the barrier. */
enum uctrs_status uctrs_world_barrier(struct uctrs_world *world, const struct uctrs_worker *worker);

/** Fills `all` with the `len` bytes at `own` of each rank, in rank order. `len` must be the same on all ranks. */
enum uctrs_status uctrs_world_all_gather(struct uctrs_world *world,
                                         const struct uctrs_worker *worker,
                                         const void *own,
                                         void *all,
                                         size_t len);

/**
 * Gathers the `len` bytes at `own` of each rank, where `len` may differ between ranks, as the length of packed keys
 * does. `result` gets a completed collective with one part for each rank: see uctrs_collective_part().
 */
enum uctrs_status uctrs_world_all_gather_uneven(struct uctrs_world *world,
                                                const struct uctrs_worker *worker,
                                                const void *own,
                                                size_t len,
                                                struct uctrs_collective **result);

/** Starts a barrier without blocking. Its result has no parts. */
enum uctrs_status uctrs_world_barrier_start(struct uctrs_world *world,
                                            const struct uctrs_worker *worker,
                                            struct uctrs_collective **collective);

/** Starts uctrs_world_all_gather_uneven() without blocking. It copies the bytes at `own`. */
enum uctrs_status uctrs_world_all_gather_uneven_start(struct uctrs_world *world,
                                                      const struct uctrs_worker *worker,
                                                      const void *own,
                                                      size_t len,
                                                      struct uctrs_collective **collective);

/**
 * Starts a broadcast of the `len` bytes at `data` of rank `root`, without blocking. It copies those bytes, and ignores
 * the data of the other ranks. Its result has one part.
 */
enum uctrs_status uctrs_world_broadcast_start(struct uctrs_world *world,
                                              const struct uctrs_worker *worker,
                                              size_t root,
                                              const void *data,
                                              size_t len,
                                              struct uctrs_collective **collective);

/**
 * Advances a collective for up to `timeout`, and returns its status. Returns UCTRS_AGAIN if it is still pending. A
 * collective advances only in this call, so use a `timeout` of 0 to poll it.
 */
enum uctrs_status uctrs_collective_wait(struct uctrs_collective *collective,
                                        const struct uctrs_worker *worker,
                                        int64_t timeout);

/** Gets part `index` of a completed collective's result. The bytes are valid for as long as the collective. */
enum uctrs_status uctrs_collective_part(const struct uctrs_collective *collective,
                                        size_t index,
                                        const void **data,
                                        size_t *len);

/** Abandons a pending collective, which then fails on every rank that has not completed it. */
enum uctrs_status uctrs_collective_cancel(struct uctrs_collective *collective, const struct uctrs_worker *worker);

/** Destroys a collective and its result. Cancel a pending one first, or the other ranks wait until their timeout. */
void uctrs_collective_destroy(struct uctrs_collective *collective);

/* ==================================================================================================================
 * Client and server: joining by IP address and port
 * ================================================================================================================== */

/** A thread that gives a worker's address to clients that know a shared secret. */
typedef struct uctrs_listener uctrs_listener;

/**
 * Listens on `address`, which is "HOST:PORT". Port 0 selects a free port. Whoever knows `secret` can reach the worker,
 * so make it long and random. A client becomes a peer when its first message arrives.
 */
enum uctrs_status uctrs_listener_create(const struct uctrs_worker *worker,
                                        const char *address,
                                        const char *secret,
                                        struct uctrs_listener **listener);

/**
 * Gets the "HOST:PORT" text of the listener's local address with this `index`. The text is valid for as long as the
 * listener. The optional `count` gets the number of addresses, which is at least 1.
 */
enum uctrs_status uctrs_listener_address(const struct uctrs_listener *listener,
                                         size_t index,
                                         const char **address,
                                         size_t *count);

/** Stops listening. Clients that have joined stay connected. */
void uctrs_listener_destroy(struct uctrs_listener *listener);

/** A client's attempt to join a listener. */
typedef struct uctrs_connector uctrs_connector;

/**
 * Prepares to connect to the listener at `address`, which is "HOST:PORT". The attempt is retried until the server is
 * up, and fails after `timeout`. A `timeout` of 0 stands for UCT_BOOTSTRAP_TIMEOUT.
 */
enum uctrs_status uctrs_connector_create(const struct uctrs_context *context,
                                         const char *address,
                                         const char *secret,
                                         int64_t timeout,
                                         struct uctrs_connector **connector);

/**
 * Waits up to `timeout` for the listener to respond, and adds its worker as a peer of `worker`. Returns UCTRS_AGAIN if
 * the attempt is still pending, and UCTRS_TIMED_OUT if the connector's own timeout has expired.
 */
enum uctrs_status uctrs_connector_wait(struct uctrs_connector *connector,
                                       const struct uctrs_worker *worker,
                                       int64_t timeout,
                                       uctrs_peer *peer);

/** Destroys a connector. A peer that it has added stays connected. */
void uctrs_connector_destroy(struct uctrs_connector *connector);

/* ==================================================================================================================
 * Memory regions
 *
 * A region is registered memory, which a NIC can access and which peers can access with its key.
 * ================================================================================================================== */

/** Host or GPU memory that is registered with every transport in use. Any thread can use a region. */
typedef struct uctrs_region uctrs_region;

/** Lets local operations write the region. They can always read it. */
#define UCTRS_LOCAL_WRITE 1

/** Lets peers get from the region. */
#define UCTRS_REMOTE_READ 2

/** Lets peers put into the region. It includes UCTRS_LOCAL_WRITE. */
#define UCTRS_REMOTE_WRITE 5

/** Allows every access, including remote atomics and signals. */
#define UCTRS_REMOTE_ALL 15

/**
 * Allocates `len` zeroed bytes that peers can access by the fastest path, on GPU `gpu` or with UCTRS_HOST in host
 * memory. `address` gets their address.
 */
enum uctrs_status uctrs_region_allocate(const struct uctrs_context *context,
                                        int32_t gpu,
                                        size_t len,
                                        uint32_t access,
                                        void **address,
                                        struct uctrs_region **region);

/**
 * Registers the program's own host or GPU memory. The memory must stay valid until the region is destroyed, its
 * operations are complete, the batches and tables that refer to it are destroyed, and peers have stopped using its key.
 */
enum uctrs_status uctrs_region_register(const struct uctrs_context *context,
                                        void *address,
                                        size_t len,
                                        uint32_t access,
                                        struct uctrs_region **region);

/**
 * Gets the packed remote key that a peer passes to uctrs_key_unpack(). The bytes are valid for as long as the region,
 * and their length differs between regions.
 */
enum uctrs_status uctrs_region_key(const struct uctrs_region *region, const void **key, size_t *len);

/** Destroys a region. It is deregistered after its last operation. Like cudaFree(), this can wait for queued GPU work. */
void uctrs_region_destroy(struct uctrs_region *region);

/* ==================================================================================================================
 * Requests: waiting, cancelling and releasing
 *
 * A posted operation returns a request, which exactly one call must end: a wait or a test that reports its result,
 * uctrs_withdraw(), uctrs_release() or uctrs_track(). A wait that times out changes nothing.
 * ================================================================================================================== */

/**
 * The result of an operation, or the description of a message. A receive that fails after it has matched a message
 * describes that message. After any other failure, all fields but `size` are zero.
 */
typedef struct uctrs_done {
  /** The caller sets this field to `sizeof(uctrs_done)`. */
  size_t size;
  /** The sender of the message. */
  uctrs_peer peer;
  /** The tag of the message. */
  uint64_t tag;
  /** The length of the message in bytes, or the number of bytes received if it was truncated. */
  size_t len;
  /** The previous value of the word that a fetching atomic has modified. */
  uint64_t value;
  /** The immediate data of the message. */
  uint64_t immediate;
  /** The full length of the message in bytes. It exceeds `len` only if the message was truncated. */
  size_t message_len;
  /** The `len` bytes that a receive with UCTRS_ANY_SIZE has allocated, or else null. Free them with uctrs_data_free(). */
  void *data;
} uctrs_done;

/**
 * Makes progress until an operation completes, ends its request, and returns its status. `done` is optional. After
 * UCTRS_TIMED_OUT the operation continues, and the request remains valid.
 */
enum uctrs_status uctrs_wait(const struct uctrs_worker *worker,
                             uctrs_request request,
                             int64_t timeout,
                             struct uctrs_done *done);

/** Like uctrs_wait(), but makes no progress and does not block. Returns UCTRS_AGAIN if the operation is not complete. */
enum uctrs_status uctrs_test(const struct uctrs_worker *worker, uctrs_request request, struct uctrs_done *done);

/**
 * Like uctrs_wait(), for whichever of `count` requests completes first. `index` gets the index of that request, which
 * has then ended, and the call returns its status. If no request has ended, `index` gets `count`.
 */
enum uctrs_status uctrs_wait_any(const struct uctrs_worker *worker,
                                 const uctrs_request *requests,
                                 size_t count,
                                 int64_t timeout,
                                 size_t *index,
                                 struct uctrs_done *done);

/**
 * Cancels an operation that has not started, or a receive that has matched no message. The optional `won` gets whether
 * that succeeded. The request does not end: its result is UCTRS_CANCELLED if the cancellation succeeded.
 */
enum uctrs_status uctrs_cancel(const struct uctrs_worker *worker, uctrs_request request, bool *won);

/**
 * Asks the worker to cancel an operation in its next progress call, and wakes it. Any thread can call it at any time,
 * whatever the worker's flags, also while the request is being waited for or is tracked. The operation's result shows
 * whether the cancellation succeeded. A request that has ended is ignored.
 */
enum uctrs_status uctrs_cancel_async(const struct uctrs_worker *worker, uctrs_request request);

/**
 * Withdraws an operation, without aborting any peer. A receive consumes nothing: a message that it has matched returns
 * to the unexpected queue, and its buffer is not accessed again. Any other operation that has not started has no
 * effect. In both cases the request ends, and `in_progress` gets false.
 *
 * Otherwise `in_progress` gets true, and the request remains valid. A send then continues from a copy, unless the peer
 * may read its region directly. A put or a get continues with its memory.
 */
enum uctrs_status uctrs_withdraw(const struct uctrs_worker *worker, uctrs_request request, bool *in_progress);

/**
 * Ends a request that nobody will wait for, like MPI_Request_free(). The operation continues, and its memory must stay
 * valid until a later flush or reply shows that it has completed.
 */
enum uctrs_status uctrs_release(const struct uctrs_worker *worker, uctrs_request request);

/* ==================================================================================================================
 * The completion queue
 *
 * Each worker has one queue, which delivers the results of tracked operations in the order in which they complete.
 * ================================================================================================================== */

/**
 * Ends a request by moving it to the completion queue, which reports its result together with `user_data`. `request`
 * may be UCTRS_DONE. uctrs_cancel_async() can still cancel the operation.
 */
enum uctrs_status uctrs_track(const struct uctrs_worker *worker, uctrs_request request, uint64_t user_data);

/**
 * Removes the next completion from the queue, without making progress. Returns UCTRS_AGAIN if the queue is empty.
 * Otherwise it returns UCTRS_OK, `user_data` gets the tracked word, `status` gets the operation's status, and the
 * optional `done` gets its result. If the operation failed, uctrs_last_error() has the message.
 */
enum uctrs_status uctrs_completion_next(const struct uctrs_worker *worker,
                                        uint64_t *user_data,
                                        enum uctrs_status *status,
                                        struct uctrs_done *done);

/**
 * Like uctrs_completion_next(), but makes progress until there is a completion. Returns UCTRS_TIMED_OUT after
 * `timeout`, and UCTRS_AGAIN after uctrs_worker_wake().
 */
enum uctrs_status uctrs_completion_wait(const struct uctrs_worker *worker,
                                        int64_t timeout,
                                        uint64_t *user_data,
                                        enum uctrs_status *status,
                                        struct uctrs_done *done);

/* ==================================================================================================================
 * Operation options
 *
 * The `options` argument of a call is optional. A field that is zero has its default.
 * ================================================================================================================== */

/** Makes a send complete only after a receive has matched it, like MPI_Ssend(). */
#define UCTRS_SYNCHRONOUS 1

/**
 * Makes a receive keep the start of a message that is too long and discard the rest, instead of failing. For a claimed
 * message, pass it to uctrs_claim().
 */
#define UCTRS_TRUNCATE 2

/**
 * Makes a receive allocate a buffer of the message's length, which `uctrs_done.data` returns. The call's own buffer
 * must be null.
 */
#define UCTRS_ANY_SIZE 4

/**
 * Makes a receive or a probe match the active messages whose id is its `tag`, if that id has no handler. Its mask is
 * ignored, and `context` must be 0.
 */
#define UCTRS_ACTIVE 8

/** Lets the library ask the GPU driver for a pointer's memory type. */
#define UCTRS_MEMORY_UNKNOWN 0

/** States that the memory is host memory, which saves that driver call. */
#define UCTRS_MEMORY_HOST 1

/** States that the memory is GPU memory. */
#define UCTRS_MEMORY_GPU 2

/** One element of a vector or strided message: `count` blocks of `len` bytes each. */
typedef struct uctrs_segment {
  /** The address of the first block, in host or GPU memory. */
  void *address;
  /** The length of each block, in bytes. */
  size_t len;
  /** The number of blocks. It has no default: 1 is a contiguous segment, and 0 an empty one. */
  size_t count;
  /** The distance from the start of one block to the start of the next, in bytes. */
  ptrdiff_t stride;
} uctrs_segment;

/** The optional parameters of an operation. */
typedef struct uctrs_options {
  /** The caller sets this field to `sizeof(uctrs_options)`. */
  size_t size;
  /** The flags of the operation: UCTRS_SYNCHRONOUS, UCTRS_TRUNCATE, UCTRS_ANY_SIZE or UCTRS_ACTIVE. */
  uint32_t flags;
  /** The `UCTRS_MEMORY_*` type of the buffer or the segments. It is ignored if `region` is set. */
  uint32_t memory_type;
  /** The tag context of a message, like an MPI communicator. A receive matches only messages of its own context. */
  uint16_t context;
  /** The 64 bits of immediate data that a send carries beside its tag, which `uctrs_done.immediate` returns. */
  uint64_t immediate;
  /** The region that holds the buffer, which lets a device move the data. It cannot be combined with `segments`. */
  const struct uctrs_region *region;
  /**
   * The segments whose concatenation is the message, in place of the call's own buffer, which must be null. The array
   * is read during the call. Puts and gets take no segments.
   */
  const struct uctrs_segment *segments;
  /** The number of elements in `segments`. */
  size_t segment_count;
} uctrs_options;

/* ==================================================================================================================
 * Tagged messages
 *
 * A receive matches the oldest message from `peer` whose tag equals `tag` in the bits of `mask`.
 * ================================================================================================================== */

/** The mask that compares all bits of a tag. */
#define UCTRS_WHOLE_TAG 18446744073709551615ull

/**
 * Posts a send of `len` bytes of host or GPU memory. It completes when `buffer` can be reused. The optional `region`
 * holds the buffer, which lets a device move the data.
 */
enum uctrs_status uctrs_send(const struct uctrs_worker *worker,
                             uctrs_peer peer,
                             uint64_t tag,
                             const void *buffer,
                             size_t len,
                             const struct uctrs_region *region,
                             uctrs_request *request);

/**
 * Posts a receive. If `capacity` is too small for the matched message, the receive fails with UCTRS_TOO_LARGE, and the
 * message stays for a receive that it fits; shorter ones pass over it. The optional `region` holds the buffer.
 */
enum uctrs_status uctrs_receive(const struct uctrs_worker *worker,
                                uctrs_peer peer,
                                uint64_t tag,
                                uint64_t mask,
                                void *buffer,
                                size_t capacity,
                                const struct uctrs_region *region,
                                uctrs_request *request);

/** Like uctrs_send(), with `options`. */
enum uctrs_status uctrs_send_with(const struct uctrs_worker *worker,
                                  uctrs_peer peer,
                                  uint64_t tag,
                                  const void *buffer,
                                  size_t len,
                                  const struct uctrs_options *options,
                                  uctrs_request *request);

/** Like uctrs_receive(), with `options`. */
enum uctrs_status uctrs_receive_with(const struct uctrs_worker *worker,
                                     uctrs_peer peer,
                                     uint64_t tag,
                                     uint64_t mask,
                                     void *buffer,
                                     size_t capacity,
                                     const struct uctrs_options *options,
                                     uctrs_request *request);

/**
 * Sends a message, and blocks until `buffer` can be reused. It first waits for space in the peer's send queue.
 *
 * After `timeout` the send is withdrawn as by uctrs_withdraw(), and the call returns UCTRS_TIMED_OUT. If the send
 * continues, the optional `pending` gets its request; otherwise it gets UCTRS_DONE. A send that continues from a region
 * may still read that region.
 */
enum uctrs_status uctrs_send_and_wait(const struct uctrs_worker *worker,
                                      uctrs_peer peer,
                                      uint64_t tag,
                                      const void *buffer,
                                      size_t len,
                                      const struct uctrs_options *options,
                                      int64_t timeout,
                                      uctrs_request *pending);

/**
 * Receives a message, and blocks until it has arrived. `done` is optional. After `timeout` the receive is withdrawn,
 * and the call returns UCTRS_TIMED_OUT: no message has been consumed, and `buffer` is not accessed again.
 */
enum uctrs_status uctrs_receive_and_wait(const struct uctrs_worker *worker,
                                         uctrs_peer peer,
                                         uint64_t tag,
                                         uint64_t mask,
                                         void *buffer,
                                         size_t capacity,
                                         const struct uctrs_options *options,
                                         int64_t timeout,
                                         struct uctrs_done *done);

/**
 * Waits for a message that a receive with these arguments would match, and describes it in the optional `found`. The
 * message stays in the unexpected queue.
 */
enum uctrs_status uctrs_probe(const struct uctrs_worker *worker,
                              uctrs_peer peer,
                              uint64_t tag,
                              uint64_t mask,
                              int64_t timeout,
                              struct uctrs_done *found);

/** Like uctrs_probe(), with `options` that select a tag context or UCTRS_ACTIVE. */
enum uctrs_status uctrs_probe_with(const struct uctrs_worker *worker,
                                   uctrs_peer peer,
                                   uint64_t tag,
                                   uint64_t mask,
                                   const struct uctrs_options *options,
                                   int64_t timeout,
                                   struct uctrs_done *found);

/** A worker's handle of a claimed message. Pass it once to uctrs_receive_claimed() or to uctrs_unclaim(). */
typedef uint64_t uctrs_message;

/** Like uctrs_probe_with(), but also removes the message from matching, like MPI_Mprobe(). */
enum uctrs_status uctrs_claim(const struct uctrs_worker *worker,
                              uctrs_peer peer,
                              uint64_t tag,
                              uint64_t mask,
                              const struct uctrs_options *options,
                              int64_t timeout,
                              struct uctrs_done *found,
                              uctrs_message *message);

/** Posts the receive of a claimed message. If the receive fails, the message returns to the unexpected queue. */
enum uctrs_status uctrs_receive_claimed(const struct uctrs_worker *worker,
                                        uctrs_message message,
                                        void *buffer,
                                        size_t capacity,
                                        const struct uctrs_options *options,
                                        uctrs_request *request);

/** Returns a claimed message to the unexpected queue. */
enum uctrs_status uctrs_unclaim(const struct uctrs_worker *worker, uctrs_message message);

/* ==================================================================================================================
 * Active messages
 * ================================================================================================================== */

/** An active message, as its handler sees it. The struct and the data are valid only during the handler's call. */
typedef struct uctrs_active_message {
  /** The library sets this field to its own `sizeof(uctrs_active_message)`. */
  size_t size;
  /** The sender of the message. */
  uctrs_peer peer;
  /** The id that selected the handler. */
  uint16_t id;
  /** The immediate data of the message. */
  uint64_t immediate;
  /** The bytes of the message, in host memory. */
  const void *data;
  /** The length of the message, in bytes. */
  size_t len;
} uctrs_active_message;

/**
 * Handles an active message. It runs inside a progress call or a wait, or on the progress thread.
 *
 * The handler must use only the `worker` pointer that it is given, which is valid during the call. It may post
 * operations, and release or track their requests. It must not wait, make progress or destroy the worker.
 */
typedef void (*uctrs_handler)(struct uctrs_worker *worker, const struct uctrs_active_message *message, void *user_data);

/**
 * Sets the handler of the active messages with this `id`, or removes it if `handler` is null. Messages without a
 * handler wait in the unexpected queue: see UCTRS_ACTIVE.
 */
enum uctrs_status uctrs_handler_set(const struct uctrs_worker *worker,
                                    uint16_t id,
                                    uctrs_handler handler,
                                    void *user_data);

/**
 * Posts an active message of any length to the peer's handler for `id`. `options` can give its immediate data, region,
 * memory type or segments. An active message has no tag context, so `context` must be 0.
 */
enum uctrs_status uctrs_send_active(const struct uctrs_worker *worker,
                                    uctrs_peer peer,
                                    uint16_t id,
                                    const void *buffer,
                                    size_t len,
                                    const struct uctrs_options *options,
                                    uctrs_request *request);

/* ==================================================================================================================
 * Remote keys
 *
 * A worker unpacks the key (rkey) of a peer's region before it puts to that region or gets from it.
 * ================================================================================================================== */

/** An unpacked remote key (rkey). It gives the worker that unpacked it access to one region of one peer. */
typedef struct uctrs_key uctrs_key;

/**
 * Unpacks the key of one of the regions of `peer`. It blocks until the peer is connected and has provided what the
 * transport needs, for which both sides must make progress.
 */
enum uctrs_status uctrs_key_unpack(const struct uctrs_worker *worker,
                                   uctrs_peer peer,
                                   const void *packed,
                                   size_t len,
                                   int64_t timeout,
                                   struct uctrs_key **key);

/** Like uctrs_key_unpack(), but does not block. After UCTRS_AGAIN, make progress and call it again. */
enum uctrs_status uctrs_key_try_unpack(const struct uctrs_worker *worker,
                                       uctrs_peer peer,
                                       const void *packed,
                                       size_t len,
                                       struct uctrs_key **key);

/** How a peer's region is accessed. */
typedef enum uctrs_path {
  /** The region is host memory that is mapped into this process. */
  UCTRS_PATH_MAPPED,
  /** The transport's own RMA operations access the region. */
  UCTRS_PATH_NATIVE,
  /** Messages emulate RMA, which needs the peer to make progress. */
  UCTRS_PATH_EMULATED,
  /** The region is GPU memory that the peer copies through bounce buffers, which needs the peer to make progress. */
  UCTRS_PATH_STAGED,
} uctrs_path;

/**
 * Gets the properties of a key. All three outputs are optional: `len` gets the region's length, `path` how it is
 * accessed, and `direct` the address at which it is mapped, or null.
 */
enum uctrs_status uctrs_key_describe(const struct uctrs_key *key, uint64_t *len, enum uctrs_path *path, void **direct);

/** Destroys a key. Its operations continue. Unmapping the peer's GPU memory can wait for queued GPU work. */
void uctrs_key_destroy(struct uctrs_key *key);

/* ==================================================================================================================
 * Remote memory access: puts, gets, atomics, signals and flushes
 * ================================================================================================================== */

/**
 * Posts a write of `len` bytes to `offset` of the remote region of `key`. It completes when `buffer` can be reused.
 * The data has arrived after a flush, and before a later signal. The optional `region` holds the buffer.
 */
enum uctrs_status uctrs_put(const struct uctrs_worker *worker,
                            const void *buffer,
                            size_t len,
                            const struct uctrs_region *region,
                            const struct uctrs_key *key,
                            uint64_t offset,
                            uctrs_request *request);

/** Like uctrs_put(), with `options` that give the region or state the memory type. */
enum uctrs_status uctrs_put_with(const struct uctrs_worker *worker,
                                 const void *buffer,
                                 size_t len,
                                 const struct uctrs_options *options,
                                 const struct uctrs_key *key,
                                 uint64_t offset,
                                 uctrs_request *request);

/** Posts a put followed by a signal to `counter_offset` of `counter`. Either both are accepted or neither is. */
enum uctrs_status uctrs_put_signal(const struct uctrs_worker *worker,
                                   const void *buffer,
                                   size_t len,
                                   const struct uctrs_region *region,
                                   const struct uctrs_key *key,
                                   uint64_t offset,
                                   const struct uctrs_key *counter,
                                   uint64_t counter_offset,
                                   uctrs_request *request);

/**
 * Posts an increment of the aligned 64-bit counter at `offset` of `counter`, which takes effect after all earlier puts
 * to that peer. Only this connection may write the counter.
 */
enum uctrs_status uctrs_signal(const struct uctrs_worker *worker,
                               const struct uctrs_key *counter,
                               uint64_t offset,
                               uctrs_request *request);

/** Makes progress until the counter at `offset` of the local `region`, which `peer` increments, has reached `count`. */
enum uctrs_status uctrs_wait_signal(const struct uctrs_worker *worker,
                                    uctrs_peer peer,
                                    const struct uctrs_region *region,
                                    size_t offset,
                                    uint64_t count,
                                    int64_t timeout);

/** Posts a read of `len` bytes from `offset` of the remote region of `key`. The optional `region` holds the buffer. */
enum uctrs_status uctrs_get(const struct uctrs_worker *worker,
                            void *buffer,
                            size_t len,
                            const struct uctrs_region *region,
                            const struct uctrs_key *key,
                            uint64_t offset,
                            uctrs_request *request);

/** Like uctrs_get(), with `options` that give the region or state the memory type. */
enum uctrs_status uctrs_get_with(const struct uctrs_worker *worker,
                                 void *buffer,
                                 size_t len,
                                 const struct uctrs_options *options,
                                 const struct uctrs_key *key,
                                 uint64_t offset,
                                 uctrs_request *request);

/** The atomic that adds the operand, with wraparound. */
#define UCTRS_ADD 0

/** The atomic that applies a bitwise AND. */
#define UCTRS_AND 1

/** The atomic that applies a bitwise OR. */
#define UCTRS_OR 2

/** The atomic that applies a bitwise XOR. */
#define UCTRS_XOR 3

/** The atomic that stores the operand. */
#define UCTRS_SWAP 4

/** The atomic that stores the operand if the word equals `compare`. */
#define UCTRS_COMPARE_SWAP 5

/**
 * Posts the atomic `kind`, such as UCTRS_ADD, on the remote word of `width` bytes, 4 or 8, at `offset`. With `fetch`,
 * `uctrs_done.value` returns the previous value.
 */
enum uctrs_status uctrs_atomic(const struct uctrs_worker *worker,
                               const struct uctrs_key *key,
                               uint64_t offset,
                               uint32_t kind,
                               uint32_t width,
                               uint64_t operand,
                               uint64_t compare,
                               bool fetch,
                               uctrs_request *request);

/** Posts a fence: later operations to `peer` take effect after the earlier puts, gets and atomics. */
enum uctrs_status uctrs_fence(const struct uctrs_worker *worker, uctrs_peer peer, uctrs_request *request);

/**
 * Posts a flush. It completes when all earlier puts, gets, atomics and signals to `peer` have taken effect, and all
 * earlier sends will arrive even if this process ends.
 */
enum uctrs_status uctrs_flush(const struct uctrs_worker *worker, uctrs_peer peer, uctrs_request *request);

/** Like uctrs_flush(), for puts, gets, atomics and signals only. It does not wait for sends. */
enum uctrs_status uctrs_flush_rma(const struct uctrs_worker *worker, uctrs_peer peer, uctrs_request *request);

/** Like uctrs_flush(), for all peers of the worker. */
enum uctrs_status uctrs_flush_all(const struct uctrs_worker *worker, uctrs_request *request);

/* ==================================================================================================================
 * Batches and block tables
 *
 * A batch posts many puts or gets with one completion. A table lists blocks that batches select by index.
 * ================================================================================================================== */

/**
 * A list of puts or gets to one peer, with one completion. It can be posted any number of times, and can be modified
 * while a post is in progress.
 */
typedef struct uctrs_batch uctrs_batch;

/** Indexed blocks of local regions. */
typedef struct uctrs_local_table uctrs_local_table;

/** Indexed blocks of one peer's regions. */
typedef struct uctrs_remote_table uctrs_remote_table;

/** One block of a table. */
typedef struct uctrs_block {
  /** The index of the block's region or key in the array that the table is created from. */
  size_t source;
  /** The offset of the block in its region, in bytes. */
  uint64_t offset;
  /** The length of the block in bytes, which must be below 4 GiB. */
  uint64_t len;
} uctrs_block;

/** Creates an empty batch of gets if `gets` is true, and otherwise of puts. */
enum uctrs_status uctrs_batch_create(uctrs_peer peer, bool gets, struct uctrs_batch **batch);

/**
 * Adds `count` blocks of `len` bytes. The local blocks start at `buffer` in `region`, `local_stride` bytes apart. The
 * remote blocks start at `offset` of `key`, `remote_stride` bytes apart.
 */
enum uctrs_status uctrs_batch_push(struct uctrs_batch *batch,
                                   const void *buffer,
                                   size_t len,
                                   const struct uctrs_region *region,
                                   const struct uctrs_key *key,
                                   uint64_t offset,
                                   uint32_t count,
                                   uint64_t local_stride,
                                   uint64_t remote_stride);

/**
 * Adds `count` transfers. Transfer i is between the blocks `local_indices[i]` and `remote_indices[i]`, which must have
 * the same length.
 */
enum uctrs_status uctrs_batch_select(struct uctrs_batch *batch,
                                     const struct uctrs_local_table *local,
                                     const uint32_t *local_indices,
                                     const struct uctrs_remote_table *remote,
                                     const uint32_t *remote_indices,
                                     size_t count);

/** Makes the batch increment the signal at `offset` of `counter`, after its data has been written or read. */
enum uctrs_status uctrs_batch_signal(struct uctrs_batch *batch, const struct uctrs_key *counter, uint64_t offset);

/** Makes the batch send a copy of a tagged message, which arrives after its data has been written or read. */
enum uctrs_status uctrs_batch_notify(struct uctrs_batch *batch, uint64_t tag, const void *message, size_t len);

/** Posts a batch. It completes when the sources of its puts can be reused, or when the data of its gets has arrived. */
enum uctrs_status uctrs_batch_post(const struct uctrs_worker *worker,
                                   const struct uctrs_batch *batch,
                                   uctrs_request *request);

/** Removes everything from a batch. */
enum uctrs_status uctrs_batch_clear(struct uctrs_batch *batch);

/** Destroys a batch. Its posted operations continue. */
void uctrs_batch_destroy(struct uctrs_batch *batch);

/** Creates a table of blocks in local regions. The blocks are validated once, so that batches can select them by index. */
enum uctrs_status uctrs_local_table_create(struct uctrs_region *const *regions,
                                           size_t region_count,
                                           const struct uctrs_block *blocks,
                                           size_t block_count,
                                           struct uctrs_local_table **table);

/** Creates a table of blocks in one peer's regions. */
enum uctrs_status uctrs_remote_table_create(struct uctrs_key *const *keys,
                                            size_t key_count,
                                            const struct uctrs_block *blocks,
                                            size_t block_count,
                                            struct uctrs_remote_table **table);

/** Destroys a local table. As with uctrs_region_destroy(), this can wait for queued GPU work. */
void uctrs_local_table_destroy(struct uctrs_local_table *table);

/** Destroys a remote table. As with uctrs_key_destroy(), this can wait for queued GPU work. */
void uctrs_remote_table_destroy(struct uctrs_remote_table *table);

/* ==================================================================================================================
 * Stream proxies, inboxes and outboxes
 * ================================================================================================================== */

/**
 * A worker that serves streams from its own thread. Its peers are the workers of other proxies, or its own worker. Any
 * thread can use a proxy.
 */
typedef struct uctrs_proxy uctrs_proxy;

/** The target of a put-with-signal: a signal that one peer increments, and optionally a region that it puts into. */
typedef struct uctrs_inbox uctrs_inbox;

/** The initiator's end of a peer's inbox. One stream uses it at a time. */
typedef struct uctrs_outbox uctrs_outbox;

/** Who moves the data of a stream operation. */
typedef enum uctrs_order {
  /** The stream writes the peer's mapped memory directly. */
  UCTRS_ORDER_NATIVE,
  /** The proxy thread moves the data through host memory. */
  UCTRS_ORDER_PROXY,
  /** Stream operations are not possible. */
  UCTRS_ORDER_UNSUPPORTED,
} uctrs_order;

/**
 * Takes over a worker that was created with no flags, starts the proxy thread, and sets `*worker` to null. The
 * worker's peers stay valid, and so do the bytes of its address. If the thread cannot start, the worker is destroyed.
 */
enum uctrs_status uctrs_proxy_start(struct uctrs_worker **worker, struct uctrs_proxy **proxy);

/** Like uctrs_peer_add(), for the proxy's worker. */
enum uctrs_status uctrs_proxy_peer_add(const struct uctrs_proxy *proxy,
                                       const void *address,
                                       size_t len,
                                       uctrs_peer *peer);

/**
 * Gets who moves the data when a stream puts into host memory, or with `gpu` into GPU memory, that `peer` has
 * allocated.
 */
enum uctrs_status uctrs_proxy_order(const struct uctrs_proxy *proxy,
                                    uctrs_peer peer,
                                    bool gpu,
                                    enum uctrs_order *order);

/** Ends the connection to `peer` at once, which unblocks the streams that wait for it, with an error. */
enum uctrs_status uctrs_proxy_abort(const struct uctrs_proxy *proxy, uctrs_peer peer);

/**
 * Removes `peer`, discards its unreceived stream messages, and unmaps its GPU memory. Unmapping can wait for queued
 * GPU work.
 */
enum uctrs_status uctrs_proxy_peer_remove(const struct uctrs_proxy *proxy, uctrs_peer peer);

/**
 * Waits until the work queued on all of the proxy's streams is done, and then closes its connections as
 * uctrs_worker_close() does. After `timeout` the connections end anyway, which unblocks the streams.
 */
enum uctrs_status uctrs_proxy_close(const struct uctrs_proxy *proxy, int64_t timeout);

/**
 * Destroys a proxy. Its thread stops once its streams, inboxes, outboxes and exchanges are destroyed too. Queued work
 * then gets UCT_CLOSE_TIMEOUT to finish.
 */
void uctrs_proxy_destroy(struct uctrs_proxy *proxy);

/** Creates a signal for `peer` to increment, after a put into the optional `region`. */
enum uctrs_status uctrs_inbox_create(const struct uctrs_proxy *proxy,
                                     uctrs_peer peer,
                                     const struct uctrs_region *region,
                                     struct uctrs_inbox **inbox);

/** Gets the packed key that the peer passes to uctrs_outbox_open(). The bytes are valid for as long as the inbox. */
enum uctrs_status uctrs_inbox_key(const struct uctrs_inbox *inbox, const void **key, size_t *len);

/**
 * Gets the state of an inbox. Both outputs are optional: `count` gets the signal's value, and `staged` whether puts
 * are staged through host memory, in which case they arrive only when a stream waits for them.
 */
enum uctrs_status uctrs_inbox_describe(const struct uctrs_inbox *inbox, uint64_t *count, bool *staged);

/**
 * Gets the address of the signal, for a kernel on GPU `gpu` to poll. The following 64-bit word has the same value, but
 * jumps to 2^62 if the connection ends: a kernel that waits on that word, and then reads the signal, never hangs.
 * Fails for a staged inbox.
 */
enum uctrs_status uctrs_inbox_address(const struct uctrs_inbox *inbox, uint32_t gpu, const uint64_t **address);

/** Destroys an inbox. Operations that are queued on it continue. */
void uctrs_inbox_destroy(struct uctrs_inbox *inbox);

/**
 * Opens the key of an inbox that `peer` has created for this proxy, on this thread's current GPU. Open each inbox at
 * most once. The optional `order` gets who moves the data of its puts.
 */
enum uctrs_status uctrs_outbox_open(const struct uctrs_proxy *proxy,
                                    uctrs_peer peer,
                                    const void *key,
                                    size_t len,
                                    int64_t timeout,
                                    enum uctrs_order *order,
                                    struct uctrs_outbox **outbox);

/** Destroys an outbox. Operations that are queued on it continue. */
void uctrs_outbox_destroy(struct uctrs_outbox *outbox);

/* ==================================================================================================================
 * Stream-ordered operations
 * ================================================================================================================== */

/** The operation that puts `buffer` at `offset` of the region of `outbox`, and then increments its signal. */
#define UCTRS_OP_PUT_SIGNAL 1

/** The operation that increments the signal of `outbox`. */
#define UCTRS_OP_SIGNAL 2

/** The operation that blocks the stream until the signal of `inbox` reaches `count`. */
#define UCTRS_OP_WAIT_SIGNAL 3

/**
 * The operation that sends `buffer` with `tag` to a stream of `peer`. It may block the stream until the peer receives
 * the message.
 */
#define UCTRS_OP_SEND 4

/** The operation that blocks the stream until a message from `peer` with `tag` is in `buffer`. */
#define UCTRS_OP_RECEIVE 5

/**
 * An ordered queue of operations: a GPU stream, on which each call only queues work, or the calling thread. One thread
 * uses it at a time.
 */
typedef struct uctrs_stream uctrs_stream;

/** Reports the length of one message that a stream has received. */
typedef struct uctrs_receipt uctrs_receipt;

/** One operation on a stream. Fields that its kind does not use are ignored. */
typedef struct uctrs_op {
  /** The caller sets this field to `sizeof(uctrs_op)`. */
  size_t size;
  /** The kind of the operation, which is one of `UCTRS_OP_*`. */
  uint32_t kind;
  /** The tag of a send or a receive. */
  uint32_t tag;
  /** The receiver of a send, or the sender of a receive. */
  uctrs_peer peer;
  /** The local host or GPU memory of a put, a send or a receive. */
  const void *buffer;
  /** The length of `buffer`, in bytes. */
  size_t len;
  /** The region that holds `buffer`. */
  const struct uctrs_region *region;
  /** The outbox of a put or a signal. */
  const struct uctrs_outbox *outbox;
  /** The byte offset of a put in the region of the peer's inbox. */
  uint64_t offset;
  /** The inbox whose signal UCTRS_OP_WAIT_SIGNAL waits for. */
  const struct uctrs_inbox *inbox;
  /** The signal value that UCTRS_OP_WAIT_SIGNAL waits for. */
  uint64_t count;
  /** An optional, unused receipt that gets the length of a receive's message. */
  const struct uctrs_receipt *receipt;
} uctrs_op;

/**
 * Wraps the program's `cudaStream_t` `handle` on GPU `gpu`, which must outlive the result. A null `handle` is the
 * default stream. With UCTRS_HOST and a null `handle`, operations run on the calling thread. `timeout` limits each
 * host-side wait of later calls; on the host stream, a call that times out aborts the peers that it was waiting for.
 */
enum uctrs_status uctrs_stream_create(const struct uctrs_proxy *proxy,
                                      int32_t gpu,
                                      void *handle,
                                      int64_t timeout,
                                      struct uctrs_stream **stream);

/**
 * Queues `count` operations. All of them start before any of them waits, so their order cannot deadlock. If one is
 * invalid, none is queued. On a GPU stream, a later check reports their failure. A stream that is capturing a graph
 * gives UCTRS_UNSUPPORTED.
 */
enum uctrs_status uctrs_stream_queue(struct uctrs_stream *stream, const struct uctrs_op *ops, size_t count);

/** Returns the first failure since the last report, and clears it. It does not wait. */
enum uctrs_status uctrs_stream_check(struct uctrs_stream *stream);

/** Waits until all queued work is done, and then checks for a failure. After UCTRS_TIMED_OUT the work continues. */
enum uctrs_status uctrs_stream_synchronize(struct uctrs_stream *stream, int64_t timeout);

/** Gets how many bytes of GPU memory the stream has staged through host memory, including queued copies. */
enum uctrs_status uctrs_stream_staged_bytes(const struct uctrs_stream *stream, uint64_t *bytes);

/** Destroys a stream. Its queued work continues, so synchronize it before you free registered memory. */
void uctrs_stream_destroy(struct uctrs_stream *stream);

/** Creates a receipt for one receive. */
enum uctrs_status uctrs_receipt_create(struct uctrs_receipt **receipt);

/** Gets the length of the message. Returns UCTRS_AGAIN if it has not been received. */
enum uctrs_status uctrs_receipt_length(const struct uctrs_receipt *receipt, size_t *len);

/** Destroys a receipt. Its receive continues. */
void uctrs_receipt_destroy(struct uctrs_receipt *receipt);

/* ==================================================================================================================
 * Persistent exchanges
 * ================================================================================================================== */

/**
 * Sends and receives that are queued together, round after round, such as a halo exchange. One thread uses it at a
 * time.
 */
typedef struct uctrs_exchange uctrs_exchange;

/** One dimension of a strided message. */
typedef struct uctrs_dimension {
  /** The number of repetitions along the dimension. */
  size_t count;
  /** The distance between two repetitions, in bytes. */
  size_t stride;
} uctrs_dimension;

/**
 * One message of an exchange. It is either strided, with `buffer` and `dimensions`, or indexed, with `indices`. A send
 * and a receive match by tag, and need only have the same total length.
 */
typedef struct uctrs_part {
  /** The caller sets this field to `sizeof(uctrs_part)`. */
  size_t size;
  /** This field is true for a receive, and false for a send. */
  bool receive;
  /** The tag of the message. */
  uint32_t tag;
  /** The neighbor that sends or receives the message, which may be this process. */
  uctrs_peer peer;
  /** The region that holds the data of the message. */
  const struct uctrs_region *region;
  /** The length of one row of a strided message, or of one element of an indexed message, in bytes. */
  size_t len;
  /** The address of the first row of a strided message. It is null for an indexed message. */
  const void *buffer;
  /** The dimensions along which the row is repeated, innermost first. */
  const struct uctrs_dimension *dimensions;
  /** The number of elements in `dimensions`. It is 0 for a contiguous message. */
  size_t dimension_count;
  /** The indices of an indexed message's elements, in the region viewed as an array of `len`-byte elements. */
  const size_t *indices;
  /** The number of elements in `indices`. */
  size_t index_count;
} uctrs_part;

/**
 * Builds an exchange of `count` messages, without waiting for the neighbors, which build theirs under the same `id`.
 * It runs on streams of GPU `gpu`. With UCTRS_HOST it runs on the GPU that holds any of its memory, or else on the
 * host stream.
 */
enum uctrs_status uctrs_exchange_create(const struct uctrs_proxy *proxy,
                                        uint32_t id,
                                        int32_t gpu,
                                        const struct uctrs_part *parts,
                                        size_t count,
                                        struct uctrs_exchange **exchange);

/**
 * Waits until every neighbor has built its side, and checks that the sides agree. Otherwise the first round does this.
 * The optional `staged_bytes` gets how many bytes of GPU memory each round stages through host memory.
 */
enum uctrs_status uctrs_exchange_connect(struct uctrs_exchange *exchange, int64_t timeout, size_t *staged_bytes);

/** Queues the sends of the next round of `count` exchanges. Later work on the stream can overwrite their source data. */
enum uctrs_status uctrs_schedule_exchange(struct uctrs_exchange *const *exchanges,
                                          size_t count,
                                          struct uctrs_stream *stream);

/** Queues the receives of the open round. They write their targets only from this point of the stream on. */
enum uctrs_status uctrs_schedule_wait(struct uctrs_exchange *const *exchanges,
                                      size_t count,
                                      struct uctrs_stream *stream);

/** Destroys an exchange. Its queued rounds continue. */
void uctrs_exchange_destroy(struct uctrs_exchange *exchange);

#ifdef __cplusplus
} /* extern "C" */
#endif

#endif /* UCTRS_H */
