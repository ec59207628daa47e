//! libibverbs and direct verbs, implemented as a driver of the mock HCA. Like the real libmlx5,
//! it writes WQEs to queue buffers and reads CQEs, so a program may also access them directly.
//!
//! Each handle starts with the fields of its public C structure, and the mock's state follows.
//! Misuse that the real library rejects with an `errno` is rejected with the same `errno`.
//!
//! - [`device`]: the device list, contexts and asynchronous events
//! - [`port`]: port, P_Key and GID queries, and address handles
//! - [`memory`]: protection domains and memory regions
//! - [`cq`]: CQs and completion channels
//! - [`qp`], [`modify_qp`]: QP creation, and QP state transitions
//! - [`send`], [`receive`]: posting to send queues; SRQs, and posting to receive queues
//! - [`direct`]: `mlx5dv_create_cq`, `mlx5dv_create_qp` and `mlx5dv_init_obj`
//! - [`unsupported`]: functions that must link, for features that the mock does not implement

mod cq;
pub mod device;
mod direct;
mod memory;
mod modify_qp;
mod port;
pub mod qp;
mod receive;
mod send;
mod unsupported;

use std::sync::{Mutex, MutexGuard};

/// Padding for the mutex, the condition variable and the event counters at the end of `ibv_cq`,
/// `ibv_qp` and `ibv_srq`, which the mock does not use.
#[repr(C)]
#[derive(Default)]
struct EventSyncPadding(
    [u64; (size_of::<libc::pthread_mutex_t>() + size_of::<libc::pthread_cond_t>()) / 8 + 1],
);

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(|_| violation!("the mock HCA panicked while holding a queue lock"))
}
