//! Requests: waiting, cancelling and releasing
//!
//! A posted operation returns a request, which exactly one call must end: a wait or a test that reports its result,
//! uctrs_withdraw(), uctrs_release() or uctrs_track(). A wait that times out changes nothing.

use std::ffi::c_void;
use std::mem::{MaybeUninit, offset_of};
use std::ptr::null_mut;
use std::time::Duration;

use uct::{Done, Envelope, Failure, Handle, Request, RequestId, Worker, block_on};

use crate::argument::{
    CallerStruct, Extensible, read_array, read_timeout, reject_argument, require, write_optional,
};
use crate::status::{
    AGAIN, CallError, CallResult, UCTRS_TIMED_OUT, record_error, record_timeout, reject_post,
    run_call, uctrs_status,
};
use crate::types::{export_data, uctrs_peer, uctrs_request};
use crate::worker::{run_worker_call, uctrs_worker};

/// The result of an operation, or the description of a message. A receive that fails after it has matched a message
/// describes that message. After any other failure, all fields but `size` are zero.
#[repr(C)]
pub struct uctrs_done {
    /// The caller sets this field to `sizeof(uctrs_done)`.
    pub size: usize,
    /// The sender of the message.
    pub peer: uctrs_peer,
    /// The tag of the message.
    pub tag: u64,
    /// The length of the message in bytes, or the number of bytes received if it was truncated.
    pub len: usize,
    /// The previous value of the word that a fetching atomic has modified.
    pub value: u64,
    /// The immediate data of the message.
    pub immediate: u64,
    /// The full length of the message in bytes. It exceeds `len` only if the message was truncated.
    pub message_len: usize,
    /// The `len` bytes that a receive with UCTRS_ANY_SIZE has allocated, or else null. Free them with uctrs_data_free().
    pub data: *mut c_void,
}

unsafe impl Extensible for uctrs_done {
    const MIN_SIZE: usize = offset_of!(Self, immediate);
}

/// The caller's optional output for an operation's result.
pub type DoneOutput = Option<CallerStruct<uctrs_done>>;

/// Describes a message that has not been received in `output`, or zeroes `output` if there is no such message.
pub fn report_envelope(output: DoneOutput, envelope: Option<Envelope>) {
    let (peer, tag, len, immediate) = envelope.map_or((0, 0, 0, 0), |envelope| {
        (envelope.peer.to_bits(), envelope.tag, envelope.len, envelope.immediate)
    });
    if let Some(output) = output {
        let data = null_mut();
        output.write(uctrs_done {
            size: 0,
            peer,
            tag,
            len,
            value: 0,
            immediate,
            message_len: len,
            data,
        });
    }
}

/// Stores an operation's `result` in `output`, and returns its status.
#[inline(always)]
pub fn report_result(result: Result<Done, Failure>, output: DoneOutput) -> CallResult {
    match (result, output) {
        (Ok(_), None) => Ok(()),
        (Ok(Done { peer, tag, len, value, immediate, message_len, buffer }), Some(output)) => {
            let has_data = buffer.capacity() > 0 && output.size() >= size_of::<uctrs_done>();
            let data = if has_data { export_data(buffer, len) } else { null_mut() };
            let peer = peer.to_bits();
            output.write(uctrs_done {
                size: 0,
                peer,
                tag,
                len,
                value,
                immediate,
                message_len,
                data,
            });
            Ok(())
        }
        (Err(failure), output) => Err(report_failure(failure, output)),
    }
}

#[cold]
fn report_failure(failure: Failure, output: DoneOutput) -> CallError {
    report_envelope(output, failure.envelope());
    failure.into()
}

/// Runs the body of an exported function that posts an operation, and stores the operation's request.
#[inline(always)]
pub fn post_operation(
    worker: Option<&uctrs_worker>,
    request: Option<&mut MaybeUninit<uctrs_request>>,
    post: impl FnOnce(&mut Worker) -> CallResult<Result<Request, Failure>>,
) -> uctrs_status {
    run_worker_call(
        worker,
        #[inline(always)]
        |worker| {
            require!(request);
            let posted = post(worker)?.map_err(reject_post)?;
            request.write(worker.export(posted));
            Ok(())
        },
    )
}

#[inline(always)]
pub fn import_request(worker: &mut Worker, request: uctrs_request) -> CallResult<Request> {
    worker.import(request).ok_or_else(|| reject_request(request))
}

#[cold]
fn reject_request(request: uctrs_request) -> CallError {
    reject_argument(
        "request",
        format_args!("ended, being waited for, or another worker's: {request:#x}"),
    )
}

/// Makes progress until an operation completes, ends its request, and returns its status. `done` is optional. After
/// UCTRS_TIMED_OUT the operation continues, and the request remains valid.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uctrs_wait(
    worker: Option<&uctrs_worker>,
    request: uctrs_request,
    timeout: i64,
    done: *mut uctrs_done,
) -> uctrs_status {
    run_call(|| {
        require!(worker);
        let done = unsafe { CallerStruct::new("done", done) }?;
        if let Some(handle) = worker.get_handle() {
            return wait_on_handle(handle, request, read_timeout(timeout), done);
        }
        worker.with_worker(
            #[inline(always)]
            |worker| {
                let request = import_request(worker, request)?;
                if worker.is_done(&request) {
                    report_result(worker.wait(request), done)
                } else {
                    wait_on_worker(worker, request, timeout, done)
                }
            },
        )
    })
}

/// [`uctrs_wait`] for a `request` that is not done, on a worker with no lock.
#[inline(never)]
fn wait_on_worker(
    worker: &mut Worker,
    request: Request,
    timeout: i64,
    done: DoneOutput,
) -> CallResult {
    if worker.wait_for(&request, read_timeout(timeout)) {
        report_result(worker.wait(request), done)
    } else {
        Err(report_timeout(worker, request, read_timeout(timeout)))
    }
}

/// [`uctrs_wait`] for a thread-safe worker, which other threads can use during the wait.
#[inline(never)]
fn wait_on_handle(
    handle: &Handle,
    request: uctrs_request,
    timeout: Option<Duration>,
    done: DoneOutput,
) -> CallResult {
    let request = import_request(&mut handle.lock(), request)?;
    let is_done = block_on(handle.wait_for(&request), timeout).is_some();
    let worker = &mut *handle.lock();
    if is_done {
        report_result(worker.wait(request), done)
    } else {
        Err(report_timeout(worker, request, timeout))
    }
}

/// Hands a request that is not done back to the caller.
#[inline]
fn report_timeout(worker: &mut Worker, request: Request, timeout: Option<Duration>) -> CallError {
    record_timeout(worker.export(request), timeout, |request, timeout| {
        format!("request {request:#x} is not done after {timeout:?}")
    })
}

/// Like uctrs_wait(), but makes no progress and does not block. Returns UCTRS_AGAIN if the operation is not complete.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uctrs_test(
    worker: Option<&uctrs_worker>,
    request: uctrs_request,
    done: *mut uctrs_done,
) -> uctrs_status {
    run_worker_call(worker, |worker| {
        let done = unsafe { CallerStruct::new("done", done) }?;
        let request = import_request(worker, request)?;
        if !worker.is_done(&request) {
            worker.export(request);
            return Err(AGAIN);
        }
        report_result(worker.wait(request), done)
    })
}

/// Imports the first of `ids` that is done, and returns it with its index. The search ends at an invalid id.
#[inline(always)]
fn import_first_done(worker: &mut Worker, ids: &[uctrs_request]) -> Option<(usize, Request)> {
    for (index, &id) in ids.iter().enumerate() {
        let request = worker.import(id)?;
        if worker.is_done(&request) {
            return Some((index, request));
        }
        worker.export(request);
    }
    None
}

/// Like uctrs_wait(), for whichever of `count` requests completes first. `index` gets the index of that request, which
/// has then ended, and the call returns its status. If no request has ended, `index` gets `count`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uctrs_wait_any(
    worker: Option<&uctrs_worker>,
    requests: *const uctrs_request,
    count: usize,
    timeout: i64,
    index: Option<&mut MaybeUninit<usize>>,
    done: *mut uctrs_done,
) -> uctrs_status {
    run_call(|| {
        require!(worker, index);
        index.write(count);
        let done = unsafe { CallerStruct::new("done", done) }?;
        let (ids, timeout) =
            (unsafe { read_array("requests", requests, count) }?, read_timeout(timeout));
        if ids.is_empty() {
            return Err(reject_argument("count", "0"));
        }
        let first_result = worker.with_worker(|worker| {
            let (done_index, request) = import_first_done(worker, ids)?;
            index.write(done_index);
            Some(worker.wait(request))
        });
        if let Some(result) = first_result {
            return report_result(result, done);
        }
        let mut imported: Vec<_> =
            worker.with_worker(|worker| ids.iter().map_while(|&id| worker.import(id)).collect());
        let invalid_id = ids.get(imported.len());
        let done_index = match worker.get_handle() {
            _ if invalid_id.is_some() => None,
            Some(handle) => block_on(handle.wait_any(&imported), timeout),
            None => worker.with_worker(|worker| worker.wait_any(&imported, timeout)),
        };
        worker.with_worker(|worker| {
            let completed =
                done_index.map(|done_index| imported.swap_remove(*index.write(done_index)));
            for request in imported {
                worker.export(request);
            }
            match (completed, invalid_id) {
                (Some(request), _) => report_result(worker.wait(request), done),
                (None, Some(&id)) => Err(reject_request(id)),
                (None, None) => Err(record_error(
                    UCTRS_TIMED_OUT,
                    format_args!(
                        "none of {count} requests is done after {:?}",
                        timeout.unwrap_or_default()
                    ),
                )),
            }
        })
    })
}

/// Cancels an operation that has not started, or a receive that has matched no message. The optional `won` gets whether
/// that succeeded. The request does not end: its result is UCTRS_CANCELLED if the cancellation succeeded.
#[unsafe(no_mangle)]
pub extern "C" fn uctrs_cancel(
    worker: Option<&uctrs_worker>,
    request: uctrs_request,
    won: Option<&mut MaybeUninit<bool>>,
) -> uctrs_status {
    run_worker_call(worker, |worker| {
        let request = import_request(worker, request)?;
        write_optional(won, worker.cancel(&request));
        worker.export(request);
        Ok(())
    })
}

/// Asks the worker to cancel an operation in its next progress call, and wakes it. Any thread can call it at any time,
/// whatever the worker's flags, also while the request is being waited for or is tracked. The operation's result shows
/// whether the cancellation succeeded. A request that has ended is ignored.
#[unsafe(no_mangle)]
pub extern "C" fn uctrs_cancel_async(
    worker: Option<&uctrs_worker>,
    request: uctrs_request,
) -> uctrs_status {
    run_call(|| {
        require!(worker);
        worker.shared.canceller.cancel(RequestId::from_bits(request));
        Ok(())
    })
}

/// Withdraws an operation, without aborting any peer. A receive consumes nothing: a message that it has matched returns
/// to the unexpected queue, and its buffer is not accessed again. Any other operation that has not started has no
/// effect. In both cases the request ends, and `in_progress` gets false.
///
/// Otherwise `in_progress` gets true, and the request remains valid. A send then continues from a copy, unless the peer
/// may read its region directly. A put or a get continues with its memory.
#[unsafe(no_mangle)]
pub extern "C" fn uctrs_withdraw(
    worker: Option<&uctrs_worker>,
    request: uctrs_request,
    in_progress: Option<&mut MaybeUninit<bool>>,
) -> uctrs_status {
    run_worker_call(worker, |worker| {
        require!(in_progress);
        let request = import_request(worker, request)?;
        let remaining = worker.withdraw(request).map(|request| worker.export(request));
        in_progress.write(remaining.is_some());
        Ok(())
    })
}

/// Ends a request that nobody will wait for, like MPI_Request_free(). The operation continues, and its memory must stay
/// valid until a later flush or reply shows that it has completed.
#[unsafe(no_mangle)]
pub extern "C" fn uctrs_release(
    worker: Option<&uctrs_worker>,
    request: uctrs_request,
) -> uctrs_status {
    run_worker_call(worker, |worker| {
        let request = import_request(worker, request)?;
        worker.release(request);
        Ok(())
    })
}
