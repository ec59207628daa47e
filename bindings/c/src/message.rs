//! Tagged messages
//!
//! A receive matches the oldest message from `peer` whose tag equals `tag` in the bits of `mask`.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use uct::{Driver, Failure, Message, Peer, Worker};

use crate::argument::{CallerStruct, read_timeout, reject_argument, require};
use crate::buffer::{make_source, make_target};
use crate::options::{
    UCTRS_ACTIVE, UCTRS_ANY_SIZE, UCTRS_SYNCHRONOUS, UCTRS_TRUNCATE, make_filter, uctrs_options,
};
use crate::region::uctrs_region;
use crate::request::{post_operation, report_envelope, report_result, uctrs_done};
use crate::status::{CallResult, record_timeout, reject_post, run_call, uctrs_status};
use crate::types::{UCTRS_DONE, uctrs_peer, uctrs_request};
use crate::worker::uctrs_worker;

/// The mask that compares all bits of a tag.
pub const UCTRS_WHOLE_TAG: u64 = 0xffff_ffff_ffff_ffff;

const RECEIVE_FLAGS: u32 = UCTRS_TRUNCATE | UCTRS_ANY_SIZE | UCTRS_ACTIVE;

/// Posts a send of `len` bytes of host or GPU memory. It completes when `buffer` can be reused. The optional `region`
/// holds the buffer, which lets a device move the data.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uctrs_send(
    worker: Option<&uctrs_worker>,
    peer: uctrs_peer,
    tag: u64,
    buffer: *const c_void,
    len: usize,
    region: Option<&uctrs_region>,
    request: Option<&mut MaybeUninit<uctrs_request>>,
) -> uctrs_status {
    post_operation(
        worker,
        request,
        #[inline(always)]
        |worker| {
            let source = unsafe { make_source(worker.context(), buffer, len, region) };
            Ok(worker.send(Peer::from_bits(peer), tag, source))
        },
    )
}

/// Posts a receive. If `capacity` is too small for the matched message, the receive fails with UCTRS_TOO_LARGE, and the
/// message stays for a receive that it fits; shorter ones pass over it. The optional `region` holds the buffer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uctrs_receive(
    worker: Option<&uctrs_worker>,
    peer: uctrs_peer,
    tag: u64,
    mask: u64,
    buffer: *mut c_void,
    capacity: usize,
    region: Option<&uctrs_region>,
    request: Option<&mut MaybeUninit<uctrs_request>>,
) -> uctrs_status {
    post_operation(
        worker,
        request,
        #[inline(always)]
        |worker| {
            let target = unsafe { make_target(worker.context(), buffer, capacity, region) };
            Ok(worker.receive(make_filter(peer, tag, mask), target))
        },
    )
}

/// Like uctrs_send(), with `options`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uctrs_send_with(
    worker: Option<&uctrs_worker>,
    peer: uctrs_peer,
    tag: u64,
    buffer: *const c_void,
    len: usize,
    options: *const uctrs_options,
    request: Option<&mut MaybeUninit<uctrs_request>>,
) -> uctrs_status {
    post_operation(
        worker,
        request,
        #[inline(always)]
        |worker| {
            let options = unsafe { uctrs_options::read(options, UCTRS_SYNCHRONOUS) }?;
            let source = unsafe { options.to_source(worker.context(), buffer, len) }?;
            Ok(worker.send_with(Peer::from_bits(peer), tag, source, options.to_send_options()))
        },
    )
}

/// Like uctrs_receive(), with `options`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uctrs_receive_with(
    worker: Option<&uctrs_worker>,
    peer: uctrs_peer,
    tag: u64,
    mask: u64,
    buffer: *mut c_void,
    capacity: usize,
    options: *const uctrs_options,
    request: Option<&mut MaybeUninit<uctrs_request>>,
) -> uctrs_status {
    post_operation(
        worker,
        request,
        #[inline(always)]
        |worker| {
            let options = unsafe { uctrs_options::read(options, RECEIVE_FLAGS) }?;
            let target = unsafe { options.to_target(worker.context(), buffer, capacity) }?;
            Ok(worker.receive(options.to_filter(peer, tag, mask)?, target))
        },
    )
}

/// Sends a message, and blocks until `buffer` can be reused. It first waits for space in the peer's send queue.
///
/// After `timeout` the send is withdrawn as by uctrs_withdraw(), and the call returns UCTRS_TIMED_OUT. If the send
/// continues, the optional `pending` gets its request; otherwise it gets UCTRS_DONE. A send that continues from a region
/// may still read that region.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uctrs_send_and_wait(
    worker: Option<&uctrs_worker>,
    peer: uctrs_peer,
    tag: u64,
    buffer: *const c_void,
    len: usize,
    options: *const uctrs_options,
    timeout: i64,
    pending: Option<&mut MaybeUninit<uctrs_request>>,
) -> uctrs_status {
    run_call(|| {
        let pending = pending.map(|pending| pending.write(UCTRS_DONE));
        require!(worker);
        let options = unsafe { uctrs_options::read(options, UCTRS_SYNCHRONOUS) }?;
        let (peer, mut timeout) = (Peer::from_bits(peer), read_timeout(timeout));
        let request =
            { worker }.post_when_writable(peer, &mut timeout, |worker| -> CallResult<_> {
                let source = unsafe { options.to_source(worker.context(), buffer, len) }?;
                worker.send_with(peer, tag, source, options.to_send_options()).map_err(reject_post)
            })??;
        let (result, remaining) = { worker }.wait_or_withdraw(request, timeout);
        match (remaining, pending) {
            (Some(request), Some(pending)) => {
                *pending = worker.with_worker(|worker| worker.export(request))
            }
            (Some(request), None) => worker.with_worker(|worker| worker.release(request)),
            (None, _) => {}
        }
        report_result(result, None)
    })
}

/// Receives a message, and blocks until it has arrived. `done` is optional. After `timeout` the receive is withdrawn,
/// and the call returns UCTRS_TIMED_OUT: no message has been consumed, and `buffer` is not accessed again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uctrs_receive_and_wait(
    worker: Option<&uctrs_worker>,
    peer: uctrs_peer,
    tag: u64,
    mask: u64,
    buffer: *mut c_void,
    capacity: usize,
    options: *const uctrs_options,
    timeout: i64,
    done: *mut uctrs_done,
) -> uctrs_status {
    run_call(|| {
        require!(worker);
        let done = unsafe { CallerStruct::new("done", done) }?;
        let options = unsafe { uctrs_options::read(options, RECEIVE_FLAGS) }?;
        if options.flags & UCTRS_ANY_SIZE != 0 && done.is_none() {
            return Err(reject_argument(
                "done",
                "null, but UCTRS_ANY_SIZE returns the message in it",
            ));
        }
        let posted = worker.with_worker(|worker| -> CallResult<_> {
            let target = unsafe { options.to_target(worker.context(), buffer, capacity) }?;
            Ok(worker.receive(options.to_filter(peer, tag, mask)?, target))
        })?;
        let wait = |request| { worker }.wait_or_withdraw(request, read_timeout(timeout)).0;
        report_result(posted.and_then(wait), done)
    })
}

/// Makes progress until `find` returns a message or fails, or until `timeout` nanoseconds have passed.
fn wait_for_message<T>(
    worker: &uctrs_worker,
    timeout: i64,
    mut find: impl FnMut(&mut Worker) -> Result<Option<T>, Failure>,
) -> CallResult<T> {
    let timeout = read_timeout(timeout);
    let found = worker.wait_until(timeout, |worker| find(worker).transpose());
    let format = |_, timeout| format!("timed out after {timeout:?}: no message matches");
    Ok(found.ok_or_else(|| record_timeout(0, timeout, format))??)
}

/// Waits for a message that a receive with these arguments would match, and describes it in the optional `found`. The
/// message stays in the unexpected queue.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uctrs_probe(
    worker: Option<&uctrs_worker>,
    peer: uctrs_peer,
    tag: u64,
    mask: u64,
    timeout: i64,
    found: *mut uctrs_done,
) -> uctrs_status {
    unsafe { uctrs_probe_with(worker, peer, tag, mask, std::ptr::null(), timeout, found) }
}

/// Like uctrs_probe(), with `options` that select a tag context or UCTRS_ACTIVE.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uctrs_probe_with(
    worker: Option<&uctrs_worker>,
    peer: uctrs_peer,
    tag: u64,
    mask: u64,
    options: *const uctrs_options,
    timeout: i64,
    found: *mut uctrs_done,
) -> uctrs_status {
    run_call(|| {
        require!(worker);
        let found = unsafe { CallerStruct::new("found", found) }?;
        let filter =
            unsafe { uctrs_options::read(options, RECEIVE_FLAGS) }?.to_filter(peer, tag, mask)?;
        report_envelope(
            found,
            Some(wait_for_message(worker, timeout, |worker| worker.probe(filter))?),
        );
        Ok(())
    })
}

/// A worker's handle of a claimed message. Pass it once to uctrs_receive_claimed() or to uctrs_unclaim().
pub type uctrs_message = u64;

/// Like uctrs_probe_with(), but also removes the message from matching, like MPI_Mprobe().
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uctrs_claim(
    worker: Option<&uctrs_worker>,
    peer: uctrs_peer,
    tag: u64,
    mask: u64,
    options: *const uctrs_options,
    timeout: i64,
    found: *mut uctrs_done,
    message: Option<&mut MaybeUninit<uctrs_message>>,
) -> uctrs_status {
    run_call(|| {
        require!(worker, message);
        let found = unsafe { CallerStruct::new("found", found) }?;
        let filter =
            unsafe { uctrs_options::read(options, RECEIVE_FLAGS) }?.to_filter(peer, tag, mask)?;
        let (envelope, id) = wait_for_message(worker, timeout, |worker| {
            Ok(worker
                .claim(filter)?
                .map(|claimed| (claimed.envelope(), worker.export_message(claimed))))
        })?;
        report_envelope(found, Some(envelope));
        message.write(id);
        Ok(())
    })
}

fn import_message(worker: &mut Worker, message: uctrs_message) -> CallResult<Message> {
    worker.import_message(message).ok_or_else(|| {
        reject_argument("message", format_args!("already used, or another worker's: {message:#x}"))
    })
}

/// Posts the receive of a claimed message. If the receive fails, the message returns to the unexpected queue.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uctrs_receive_claimed(
    worker: Option<&uctrs_worker>,
    message: uctrs_message,
    buffer: *mut c_void,
    capacity: usize,
    options: *const uctrs_options,
    request: Option<&mut MaybeUninit<uctrs_request>>,
) -> uctrs_status {
    post_operation(worker, request, |worker| {
        let message = import_message(worker, message)?;
        let options = unsafe { uctrs_options::read(options, RECEIVE_FLAGS) }?;
        let message =
            if options.flags & UCTRS_TRUNCATE != 0 { message.truncate() } else { message };
        let target = unsafe { options.to_target(worker.context(), buffer, capacity) }?;
        Ok(worker.receive_claimed(message, target))
    })
}

/// Returns a claimed message to the unexpected queue.
#[unsafe(no_mangle)]
pub extern "C" fn uctrs_unclaim(
    worker: Option<&uctrs_worker>,
    message: uctrs_message,
) -> uctrs_status {
    run_call(|| {
        require!(worker);
        // A message is dropped outside the worker's lock, because its destructor may take that lock.
        worker.with_worker(|worker| import_message(worker, message)).map(drop)
    })
}
