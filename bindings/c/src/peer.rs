//! Peers
//!
//! A peer is a worker's endpoint to another worker. These calls add, connect, inspect and remove peers.

use std::ffi::{c_char, c_void};
use std::mem::MaybeUninit;

use uct::{MemoryType, Peer, Worker};

use crate::argument::{
    CallerStruct, Extensible, read_bytes, reject_argument, require, write_bytes,
};
use crate::context::{read_settings, uctrs_setting};
use crate::request::post_operation;
use crate::status::{AGAIN, CallError, to_c_string, uctrs_status};
use crate::types::{uctrs_peer, uctrs_request};
use crate::worker::{run_worker_call, uctrs_worker};

/// Converts the `error` of a call on `peer`. If `peer` is unknown or its connection has ended, that is the cause.
#[cold]
pub fn explain_error(worker: &Worker, peer: Peer, error: uct::Error) -> CallError {
    worker.check(peer).map_or_else(CallError::from, |()| error.into())
}

/// Adds the worker with this address as a peer. It connects on first use, and the other side need not add this worker.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uctrs_peer_add(
    worker: Option<&uctrs_worker>,
    address: *const c_void,
    len: usize,
    peer: Option<&mut MaybeUninit<uctrs_peer>>,
) -> uctrs_status {
    run_worker_call(worker, |worker| {
        require!(peer);
        peer.write(worker.add_peer(unsafe { read_bytes("address", address, len) }?)?.to_bits());
        Ok(())
    })
}

/// Adds a separate connection to the worker with this address. The `count` settings can select its transport, device,
/// port or GID.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uctrs_peer_add_with(
    worker: Option<&uctrs_worker>,
    address: *const c_void,
    len: usize,
    settings: *const uctrs_setting,
    count: usize,
    peer: Option<&mut MaybeUninit<uctrs_peer>>,
) -> uctrs_status {
    run_worker_call(worker, |worker| {
        require!(peer);
        let address = unsafe { read_bytes("address", address, len) }?;
        let settings = unsafe { read_settings(settings, count) }?;
        peer.write(worker.add_peer_with(address, &settings)?.to_bits());
        Ok(())
    })
}

/// Starts to connect to `peer`, unless that has begun. If the connection has ended, it fails with the reason.
#[unsafe(no_mangle)]
pub extern "C" fn uctrs_peer_connect(
    worker: Option<&uctrs_worker>,
    peer: uctrs_peer,
) -> uctrs_status {
    run_worker_call(worker, |worker| Ok(worker.connect(Peer::from_bits(peer))?))
}

/// Like uctrs_peer_connect(), with a `request` that completes when the connection is established.
#[unsafe(no_mangle)]
pub extern "C" fn uctrs_peer_connect_start(
    worker: Option<&uctrs_worker>,
    peer: uctrs_peer,
    request: Option<&mut MaybeUninit<uctrs_request>>,
) -> uctrs_status {
    post_operation(worker, request, |worker| Ok(worker.start_connect(Peer::from_bits(peer))))
}

/// Gets the next peer whose connection has ended, and returns the status with which its operations fail.
/// uctrs_last_cause() then tells a peer that closed from one that died. Returns UCTRS_AGAIN if there is no such peer.
#[unsafe(no_mangle)]
pub extern "C" fn uctrs_peer_next_ended(
    worker: Option<&uctrs_worker>,
    peer: Option<&mut MaybeUninit<uctrs_peer>>,
) -> uctrs_status {
    run_worker_call(worker, |worker| {
        require!(peer);
        let (ended_peer, failure) = worker.next_ended().ok_or(AGAIN)?;
        peer.write(ended_peer.to_bits());
        Err(failure.into())
    })
}

/// The traffic between a worker and one peer.
#[repr(C)]
pub struct uctrs_counters {
    /// The caller sets this field to `sizeof(uctrs_counters)`.
    pub size: usize,
    /// The number of sends, puts, gets, batches, atomics and signals that were accepted.
    pub operations: u64,
    /// The total length of the accepted operations, in bytes.
    pub bytes: u64,
    /// The number of messages that have arrived, including rendezvous messages whose data has not been fetched.
    pub messages_received: u64,
    /// The total length of the messages that have arrived, in bytes.
    pub bytes_received: u64,
    /// The number of operations that had to wait for the connection, for queue space or for credits.
    pub stalls: u64,
    /// The number of operations that failed after they were accepted.
    pub errors: u64,
    /// The number of bytes of puts, gets, atomics and signals that were emulated with messages.
    pub emulated_bytes: u64,
    /// The number of bytes of GPU memory that were copied through bounce buffers.
    pub staged_bytes: u64,
}

unsafe impl Extensible for uctrs_counters {}

/// Gets the traffic counters of `peer`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uctrs_peer_counters(
    worker: Option<&uctrs_worker>,
    peer: uctrs_peer,
    counters: *mut uctrs_counters,
) -> uctrs_status {
    run_worker_call(worker, |worker| {
        let counters = unsafe { CallerStruct::new("counters", counters) }?;
        require!(counters);
        let current = worker.counters(Peer::from_bits(peer));
        let current =
            current.ok_or_else(|| reject_argument("peer", format_args!("unknown: {peer:#x}")))?;
        counters.write(uctrs_counters {
            size: 0,
            operations: current.operations,
            bytes: current.bytes,
            messages_received: current.messages_received,
            bytes_received: current.bytes_received,
            stalls: current.stalls,
            errors: current.errors,
            emulated_bytes: current.emulated_bytes,
            staged_bytes: current.staged_bytes,
        });
        Ok(())
    })
}

/// Writes a report into `buffer`: the transport that is selected for the peer's host memory, or with `gpu` for its GPU
/// memory, and one line for each rejected transport with the reason. The optional `len` gets the capacity that the text
/// needs, including its terminator.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uctrs_peer_choice(
    worker: Option<&uctrs_worker>,
    peer: uctrs_peer,
    gpu: bool,
    buffer: *mut c_char,
    capacity: usize,
    len: Option<&mut MaybeUninit<usize>>,
) -> uctrs_status {
    run_worker_call(worker, |worker| {
        let memory = if gpu { MemoryType::Gpu } else { MemoryType::Host };
        let peer = Peer::from_bits(peer);
        let choice =
            worker.choice(peer, memory).map_err(|error| explain_error(worker, peer, error))?;
        let report = to_c_string(choice);
        unsafe { write_bytes(report.as_bytes_with_nul(), buffer.cast(), capacity, len) }
    })
}

/// Ends the connection to `peer` at once, and fails its operations. Messages that have arrived can still be received.
#[unsafe(no_mangle)]
pub extern "C" fn uctrs_peer_abort(
    worker: Option<&uctrs_worker>,
    peer: uctrs_peer,
) -> uctrs_status {
    run_worker_call(worker, |worker| {
        worker.abort(Peer::from_bits(peer));
        Ok(())
    })
}

/// Removes `peer` and discards its unreceived messages. It returns at once; earlier sends are delivered in the
/// background, as the worker makes progress.
#[unsafe(no_mangle)]
pub extern "C" fn uctrs_peer_remove(
    worker: Option<&uctrs_worker>,
    peer: uctrs_peer,
) -> uctrs_status {
    run_worker_call(worker, |worker| {
        worker.remove_peer(Peer::from_bits(peer));
        Ok(())
    })
}
