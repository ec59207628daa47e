//! Remote keys
//!
//! A worker unpacks the key (rkey) of a peer's region before it puts to that region or gets from it.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ptr::{NonNull, null_mut};

use uct::{Path, Peer, RemoteKey, Worker};

use crate::argument::{
    destroy_object, export_object, read_bytes, read_timeout, require, write_optional,
};
use crate::peer::explain_error;
use crate::status::{AGAIN, CallResult, UCTRS_TIMED_OUT, record_error, run_call, uctrs_status};
use crate::types::uctrs_peer;
use crate::worker::{run_worker_call, uctrs_worker};

/// An unpacked remote key (rkey). It gives the worker that unpacked it access to one region of one peer.
pub struct uctrs_key(pub RemoteKey);

fn try_unpack(
    worker: &mut Worker,
    peer: uctrs_peer,
    packed: &[u8],
) -> CallResult<Option<RemoteKey>> {
    let peer = Peer::from_bits(peer);
    worker.try_unpack(peer, packed).map_err(|error| explain_error(worker, peer, error))
}

/// Unpacks the key of one of the regions of `peer`. It blocks until the peer is connected and has provided what the
/// transport needs, for which both sides must make progress.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uctrs_key_unpack(
    worker: Option<&uctrs_worker>,
    peer: uctrs_peer,
    packed: *const c_void,
    len: usize,
    timeout: i64,
    key: Option<&mut MaybeUninit<*mut uctrs_key>>,
) -> uctrs_status {
    run_call(|| {
        require!(worker, key);
        let (packed, timeout) =
            (unsafe { read_bytes("packed", packed, len) }?, read_timeout(timeout));
        let unpacked =
            worker.wait_until(timeout, |worker| try_unpack(worker, peer, packed).transpose());
        let unpacked = unpacked.ok_or_else(|| {
            let timeout = timeout.unwrap_or_default();
            record_error(
                UCTRS_TIMED_OUT,
                format_args!("unpacking a key: peer {peer:#x} made no progress in {timeout:?}"),
            )
        })??;
        export_object(key, uctrs_key(unpacked))
    })
}

/// Like uctrs_key_unpack(), but does not block. After UCTRS_AGAIN, make progress and call it again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uctrs_key_try_unpack(
    worker: Option<&uctrs_worker>,
    peer: uctrs_peer,
    packed: *const c_void,
    len: usize,
    key: Option<&mut MaybeUninit<*mut uctrs_key>>,
) -> uctrs_status {
    run_worker_call(worker, |worker| {
        require!(key);
        let packed = unsafe { read_bytes("packed", packed, len) }?;
        export_object(key, uctrs_key(try_unpack(worker, peer, packed)?.ok_or(AGAIN)?))
    })
}

/// How a peer's region is accessed.
#[repr(C)]
pub enum uctrs_path {
    /// The region is host memory that is mapped into this process.
    UCTRS_PATH_MAPPED,
    /// The transport's own RMA operations access the region.
    UCTRS_PATH_NATIVE,
    /// Messages emulate RMA, which needs the peer to make progress.
    UCTRS_PATH_EMULATED,
    /// The region is GPU memory that the peer copies through bounce buffers, which needs the peer to make progress.
    UCTRS_PATH_STAGED,
}

/// Gets the properties of a key. All three outputs are optional: `len` gets the region's length, `path` how it is
/// accessed, and `direct` the address at which it is mapped, or null.
#[unsafe(no_mangle)]
pub extern "C" fn uctrs_key_describe(
    key: Option<&uctrs_key>,
    len: Option<&mut MaybeUninit<u64>>,
    path: Option<&mut MaybeUninit<uctrs_path>>,
    direct: Option<&mut MaybeUninit<*mut c_void>>,
) -> uctrs_status {
    run_call(|| {
        require!(key);
        write_optional(len, key.0.len());
        write_optional(direct, key.0.direct().map_or(null_mut(), NonNull::as_ptr).cast());
        let key_path = match key.0.path() {
            Path::Mapped => uctrs_path::UCTRS_PATH_MAPPED,
            Path::Native => uctrs_path::UCTRS_PATH_NATIVE,
            Path::Emulated => uctrs_path::UCTRS_PATH_EMULATED,
            Path::Staged => uctrs_path::UCTRS_PATH_STAGED,
        };
        write_optional(path, key_path);
        Ok(())
    })
}

/// Destroys a key. Its operations continue. Unmapping the peer's GPU memory can wait for queued GPU work.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uctrs_key_destroy(key: *mut uctrs_key) {
    unsafe { destroy_object(key, |key| key.0.close()) }
}
