//! Active messages

use std::ffi::c_void;
use std::mem::MaybeUninit;

use uct::{ActiveMessage, Peer};

use crate::argument::require;
use crate::options::uctrs_options;
use crate::request::post_operation;
use crate::status::{run_call, uctrs_status};
use crate::types::{uctrs_peer, uctrs_request};
use crate::worker::{HandlerWorker, uctrs_worker};

/// An active message, as its handler sees it. The struct and the data are valid only during the handler's call.
#[repr(C)]
pub struct uctrs_active_message {
    /// The library sets this field to its own `sizeof(uctrs_active_message)`.
    pub size: usize,
    /// The sender of the message.
    pub peer: uctrs_peer,
    /// The id that selected the handler.
    pub id: u16,
    /// The immediate data of the message.
    pub immediate: u64,
    /// The bytes of the message, in host memory.
    pub data: *const c_void,
    /// The length of the message, in bytes.
    pub len: usize,
}

/// Handles an active message. It runs inside a progress call or a wait, or on the progress thread.
///
/// The handler must use only the `worker` pointer that it is given, which is valid during the call. It may post
/// operations, and release or track their requests. It must not wait, make progress or destroy the worker.
pub type uctrs_handler = Option<
    unsafe extern "C" fn(
        worker: *mut uctrs_worker,
        message: *const uctrs_active_message,
        user_data: *mut c_void,
    ),
>;

/// Sets the handler of the active messages with this `id`, or removes it if `handler` is null. Messages without a
/// handler wait in the unexpected queue: see UCTRS_ACTIVE.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uctrs_handler_set(
    worker: Option<&uctrs_worker>,
    id: u16,
    handler: uctrs_handler,
    user_data: *mut c_void,
) -> uctrs_status {
    run_call(|| {
        require!(worker);
        let mut handler_worker = HandlerWorker::new(worker.shared.clone());
        let user_data = user_data.expose_provenance();
        worker.with_worker(|worker| {
            let Some(handler) = handler else { return worker.remove_handler(id) };
            worker.set_handler(id, move |worker, ActiveMessage { peer, id, immediate, bytes }| {
                let (size, peer) = (size_of::<uctrs_active_message>(), peer.to_bits());
                let (data, len) = (bytes.as_ptr().cast(), bytes.len());
                let message = uctrs_active_message { size, peer, id, immediate, data, len };
                let user_data = std::ptr::with_exposed_provenance_mut(user_data);
                handler_worker
                    .lend(worker, |worker| unsafe { handler(worker, &message, user_data) });
            });
        });
        Ok(())
    })
}

/// Posts an active message of any length to the peer's handler for `id`. `options` can give its immediate data, region,
/// memory type or segments. An active message has no tag context, so `context` must be 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uctrs_send_active(
    worker: Option<&uctrs_worker>,
    peer: uctrs_peer,
    id: u16,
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
            let options = unsafe { uctrs_options::read(options, 0) }?;
            options.check_no_context()?;
            let source = unsafe { options.to_source(worker.context(), buffer, len) }?;
            Ok(worker.send_active(Peer::from_bits(peer), id, options.immediate, source))
        },
    )
}
