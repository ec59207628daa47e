//! The completion queue
//!
//! Each worker has one queue, which delivers the results of tracked operations in the order in which they complete.

use std::mem::MaybeUninit;

use uct::Completion;

use crate::argument::{CallerStruct, read_timeout, require};
use crate::request::{DoneOutput, import_request, report_result, uctrs_done};
use crate::status::{AGAIN, UCTRS_OK, record_timeout, run_call, uctrs_status};
use crate::types::uctrs_request;
use crate::worker::{run_worker_call, uctrs_worker};

/// Ends a request by moving it to the completion queue, which reports its result together with `user_data`. `request`
/// may be UCTRS_DONE. uctrs_cancel_async() can still cancel the operation.
#[unsafe(no_mangle)]
pub extern "C" fn uctrs_track(
    worker: Option<&uctrs_worker>,
    request: uctrs_request,
    user_data: u64,
) -> uctrs_status {
    run_worker_call(worker, |worker| {
        let request = import_request(worker, request)?;
        worker.track(request, user_data);
        Ok(())
    })
}

#[inline]
fn report_completion(
    completion: Completion,
    user_data: &mut MaybeUninit<u64>,
    status: &mut MaybeUninit<uctrs_status>,
    done: DoneOutput,
) {
    user_data.write(completion.user_data);
    status
        .write(report_result(completion.result, done).map_or_else(|error| error.0, |()| UCTRS_OK));
}

/// Removes the next completion from the queue, without making progress. Returns UCTRS_AGAIN if the queue is empty.
/// Otherwise it returns UCTRS_OK, `user_data` gets the tracked word, `status` gets the operation's status, and the
/// optional `done` gets its result. If the operation failed, uctrs_last_error() has the message.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uctrs_completion_next(
    worker: Option<&uctrs_worker>,
    user_data: Option<&mut MaybeUninit<u64>>,
    status: Option<&mut MaybeUninit<uctrs_status>>,
    done: *mut uctrs_done,
) -> uctrs_status {
    run_worker_call(worker, |worker| {
        require!(user_data, status);
        let done = unsafe { CallerStruct::new("done", done) }?;
        report_completion(worker.next_completion().ok_or(AGAIN)?, user_data, status, done);
        Ok(())
    })
}

/// Like uctrs_completion_next(), but makes progress until there is a completion. Returns UCTRS_TIMED_OUT after
/// `timeout`, and UCTRS_AGAIN after uctrs_worker_wake().
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uctrs_completion_wait(
    worker: Option<&uctrs_worker>,
    timeout: i64,
    user_data: Option<&mut MaybeUninit<u64>>,
    status: Option<&mut MaybeUninit<uctrs_status>>,
    done: *mut uctrs_done,
) -> uctrs_status {
    run_call(|| {
        require!(worker, user_data, status);
        let (done, timeout) = (unsafe { CallerStruct::new("done", done) }?, read_timeout(timeout));
        let outcome = worker.wait_until(timeout, |worker| {
            worker.next_completion().map(Ok).or_else(|| worker.take_wakeup().then_some(Err(AGAIN)))
        });
        let completion = outcome.ok_or_else(|| {
            record_timeout(0, timeout, |_, timeout| format!("no completion within {timeout:?}"))
        })??;
        report_completion(completion, user_data, status, done);
        Ok(())
    })
}
