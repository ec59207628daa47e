//! Workers and progress

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd};
use std::ptr::NonNull;
use std::sync::Arc;
use std::time::Duration;

use uct::{Canceller, Driver, Handle, Request, Waker, Worker, block_on};

use crate::argument::{destroy_object, export_object, read_duration, reject_argument, require};
use crate::context::uctrs_context;
use crate::request::post_operation;
use crate::status::{AGAIN, CallResult, run_call, uctrs_status};
use crate::types::uctrs_request;

/// Lets any number of threads use the worker concurrently.
pub const UCTRS_WORKER_THREAD_SAFE: u32 = 1;
/// Makes the worker thread-safe, and starts a thread that makes progress while the program computes.
pub const UCTRS_WORKER_PROGRESS_THREAD: u32 = 2;

/// A progress engine with its own address and connections. One thread uses it at a time, unless its flags say otherwise.
pub struct uctrs_worker {
    /// The worker, if it needs no lock. Exactly one of `unlocked` and `handle` is set.
    unlocked: Option<NonNull<Worker>>,
    handle: Option<Handle>,
    /// Whether `unlocked` is a box that this object frees, rather than a worker that is lent to a handler.
    is_owner: bool,
    pub(crate) shared: Arc<WorkerShared>,
}

/// What any thread can use without access to the worker.
pub struct WorkerShared {
    address: Vec<u8>,
    waker: Waker,
    pub canceller: Canceller,
}

/// The object through which an active message handler uses the worker that is calling it.
pub struct HandlerWorker(uctrs_worker);

// SAFETY: the pointer to the worker is used only during the `lend` call that has stored it.
unsafe impl Send for HandlerWorker {}

impl HandlerWorker {
    pub fn new(shared: Arc<WorkerShared>) -> Self {
        Self(uctrs_worker { unlocked: None, handle: None, is_owner: false, shared })
    }

    /// Calls `handler` with an object that refers to `worker`.
    #[inline(always)]
    pub fn lend(&mut self, worker: &mut Worker, handler: impl FnOnce(&mut uctrs_worker)) {
        self.0.unlocked = Some(worker.into());
        handler(&mut self.0);
    }
}

impl uctrs_worker {
    /// Returns whether the worker was created with no flags, so that [`into_worker`](Self::into_worker) can take it.
    pub fn is_exclusive(&self) -> bool {
        self.is_owner
    }

    pub fn into_worker(mut self) -> (Worker, Arc<WorkerShared>) {
        let worker =
            self.unlocked.take().filter(|_| self.is_owner).expect("the worker is exclusive");
        (*unsafe { Box::from_raw(worker.as_ptr()) }, self.shared.clone())
    }

    /// Returns the handle of a thread-safe worker.
    #[inline(always)]
    pub fn get_handle(&self) -> Option<&Handle> {
        if self.unlocked.is_some() { None } else { self.handle.as_ref() }
    }

    /// Calls `call` with the worker, locked if necessary. Other threads are blocked meanwhile.
    #[inline(always)]
    pub fn with_worker<R>(&self, call: impl FnOnce(&mut Worker) -> R) -> R {
        match self.unlocked {
            Some(mut worker) => call(unsafe { worker.as_mut() }),
            None => call(&mut self.handle.as_ref().expect("a locked worker has a handle").lock()),
        }
    }

    /// Makes progress until `poll` returns a value or `timeout` expires. Other threads can use the worker meanwhile.
    pub fn wait_until<T>(
        &self,
        timeout: Option<Duration>,
        poll: impl FnMut(&mut Worker) -> Option<T>,
    ) -> Option<T> {
        match self.get_handle() {
            Some(handle) => block_on(handle.wait_until(poll), timeout),
            None => self.with_worker(|worker| worker.wait_until(timeout, poll)),
        }
    }
}

impl Drop for uctrs_worker {
    fn drop(&mut self) {
        if let Some(worker) = self.unlocked.filter(|_| self.is_owner) {
            drop(unsafe { Box::from_raw(worker.as_ptr()) });
        }
    }
}

impl Driver for &uctrs_worker {
    #[inline]
    fn with<T>(&mut self, call: impl FnOnce(&mut Worker) -> T) -> T {
        self.with_worker(call)
    }

    fn wait_until<T>(
        &mut self,
        timeout: Option<Duration>,
        ready: impl FnMut(&mut Worker) -> Option<T>,
    ) -> Option<T> {
        uctrs_worker::wait_until(self, timeout, ready)
    }

    #[inline]
    fn wait_for(&mut self, request: &Request, timeout: Option<Duration>) -> bool {
        match self.get_handle() {
            Some(handle) => block_on(handle.wait_for(request), timeout).is_some(),
            None => self.with_worker(|worker| Driver::wait_for(worker, request, timeout)),
        }
    }
}

/// Runs the body of an exported function that uses `worker` without waiting.
#[inline(always)]
pub fn run_worker_call(
    worker: Option<&uctrs_worker>,
    body: impl FnOnce(&mut Worker) -> CallResult,
) -> uctrs_status {
    run_call(
        #[inline(always)]
        || {
            require!(worker);
            worker.with_worker(body)
        },
    )
}

/// Creates a worker. `flags` is 0 or a combination of `UCTRS_WORKER_*`.
#[unsafe(no_mangle)]
pub extern "C" fn uctrs_worker_create(
    context: Option<&uctrs_context>,
    flags: u32,
    worker: Option<&mut MaybeUninit<*mut uctrs_worker>>,
) -> uctrs_status {
    run_call(|| {
        require!(context, worker);
        if flags & !(UCTRS_WORKER_THREAD_SAFE | UCTRS_WORKER_PROGRESS_THREAD) != 0 {
            return Err(reject_argument(
                "flags",
                format_args!("{flags:#x}, which has an unknown bit"),
            ));
        }
        let created = context.0.worker()?;
        let shared = Arc::new(WorkerShared {
            address: created.address().to_vec(),
            waker: created.waker(),
            canceller: created.canceller(),
        });
        if flags == 0 {
            let unlocked = NonNull::new(Box::into_raw(Box::new(created)));
            return export_object(
                worker,
                uctrs_worker { unlocked, handle: None, is_owner: true, shared },
            );
        }
        let handle = Handle::new(created);
        if flags & UCTRS_WORKER_PROGRESS_THREAD != 0 {
            handle.start_progress_thread()?;
        }
        export_object(
            worker,
            uctrs_worker { unlocked: None, handle: Some(handle), is_owner: false, shared },
        )
    })
}

/// Gets the address that a peer passes to uctrs_peer_add(). The bytes are valid for as long as the worker.
#[unsafe(no_mangle)]
pub extern "C" fn uctrs_worker_address(
    worker: Option<&uctrs_worker>,
    address: Option<&mut MaybeUninit<*const c_void>>,
    len: Option<&mut MaybeUninit<usize>>,
) -> uctrs_status {
    run_call(|| {
        require!(worker, address, len);
        address.write(worker.shared.address.as_ptr().cast());
        len.write(worker.shared.address.len());
        Ok(())
    })
}

/// Advances the worker's operations and serves its peers, without blocking. Returns UCTRS_AGAIN if there was no work.
#[unsafe(no_mangle)]
pub extern "C" fn uctrs_progress(worker: Option<&uctrs_worker>) -> uctrs_status {
    run_worker_call(worker, |worker| worker.progress().then_some(()).ok_or(AGAIN))
}

/// Prepares to sleep in the caller's event loop. `fd` gets a descriptor that becomes readable when there is work, until
/// the next call on the worker. Returns UCTRS_AGAIN if there may be work already.
#[unsafe(no_mangle)]
pub extern "C" fn uctrs_arm(
    worker: Option<&uctrs_worker>,
    fd: Option<&mut MaybeUninit<c_int>>,
) -> uctrs_status {
    run_worker_call(worker, |worker| {
        require!(fd);
        fd.write(worker.as_fd().as_raw_fd());
        worker.arm().then_some(()).ok_or(AGAIN)
    })
}

/// Makes the descriptor of uctrs_arm() readable, and ends the current or next uctrs_completion_wait(). Any thread can
/// call it at any time, whatever the worker's flags.
#[unsafe(no_mangle)]
pub extern "C" fn uctrs_worker_wake(worker: Option<&uctrs_worker>) -> uctrs_status {
    run_call(|| {
        require!(worker);
        worker.shared.waker.wake();
        Ok(())
    })
}

/// Starts a group. The operations posted until uctrs_group_end(), or until the next wait or progress call, share one
/// doorbell or system call.
#[unsafe(no_mangle)]
pub extern "C" fn uctrs_group_start(worker: Option<&uctrs_worker>) -> uctrs_status {
    run_worker_call(worker, |worker| {
        worker.start_group();
        Ok(())
    })
}

/// Ends a group and submits its operations.
#[unsafe(no_mangle)]
pub extern "C" fn uctrs_group_end(worker: Option<&uctrs_worker>) -> uctrs_status {
    run_worker_call(worker, |worker| {
        worker.end_group();
        Ok(())
    })
}

/// Waits until everything that was sent has been delivered, and ends every connection. If something could not be
/// delivered within `timeout`, the call fails, and the error names the peers and the counts.
#[unsafe(no_mangle)]
pub extern "C" fn uctrs_worker_close(worker: Option<&uctrs_worker>, timeout: i64) -> uctrs_status {
    run_call(|| {
        require!(worker);
        Ok({ worker }.close_peers(read_duration(timeout))?)
    })
}

/// Starts uctrs_worker_close() without blocking. `request` completes with its result.
#[unsafe(no_mangle)]
pub extern "C" fn uctrs_worker_close_start(
    worker: Option<&uctrs_worker>,
    timeout: i64,
    request: Option<&mut MaybeUninit<uctrs_request>>,
) -> uctrs_status {
    post_operation(worker, request, |worker| Ok(Ok(worker.start_close(read_duration(timeout)))))
}

/// Closes a worker within UCT_CLOSE_TIMEOUT, and frees it together with its requests.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uctrs_worker_destroy(worker: *mut uctrs_worker) {
    unsafe { destroy_object(worker, drop) }
}
