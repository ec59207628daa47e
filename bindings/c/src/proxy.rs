//! Stream proxies, inboxes and outboxes

// The C API of the proxy, a host thread that performs transfers on behalf of CUDA streams, and of the two ends of a
// put-with-signal. A signal is a counter that the initiator increments after each put.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ptr::null_mut;
use std::sync::Arc;

use uct::{Inbox, MemoryType, Outbox, Peer, Proxy, StreamOrder};

use crate::argument::{
    destroy_object, export_object, read_bytes, read_duration, read_timeout, reject_argument,
    require, write_optional,
};
use crate::region::uctrs_region;
use crate::status::{run_call, uctrs_status};
use crate::types::uctrs_peer;
use crate::worker::{WorkerShared, uctrs_worker};

/// A worker that serves streams from its own thread. Its peers are the workers of other proxies, or its own worker. Any
/// thread can use a proxy.
pub struct uctrs_proxy(pub Proxy, Arc<WorkerShared>);

/// The target of a put-with-signal: a signal that one peer increments, and optionally a region that it puts into.
pub struct uctrs_inbox(pub Inbox);

/// The initiator's end of a peer's inbox. One stream uses it at a time.
pub struct uctrs_outbox(pub Outbox);

/// Who moves the data of a stream operation.
#[repr(C)]
pub enum uctrs_order {
    /// The stream writes the peer's mapped memory directly.
    UCTRS_ORDER_NATIVE,
    /// The proxy thread moves the data through host memory.
    UCTRS_ORDER_PROXY,
    /// Stream operations are not possible.
    UCTRS_ORDER_UNSUPPORTED,
}

impl From<StreamOrder> for uctrs_order {
    fn from(order: StreamOrder) -> Self {
        match order {
            StreamOrder::Native => Self::UCTRS_ORDER_NATIVE,
            StreamOrder::Proxy => Self::UCTRS_ORDER_PROXY,
            StreamOrder::Unsupported => Self::UCTRS_ORDER_UNSUPPORTED,
        }
    }
}

/// Takes over a worker that was created with no flags, starts the proxy thread, and sets `*worker` to null. The
/// worker's peers stay valid, and so do the bytes of its address. If the thread cannot start, the worker is destroyed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uctrs_proxy_start(
    worker: Option<&mut *mut uctrs_worker>,
    proxy: Option<&mut MaybeUninit<*mut uctrs_proxy>>,
) -> uctrs_status {
    run_call(|| {
        require!(worker, proxy);
        if !unsafe { worker.as_ref() }.is_some_and(uctrs_worker::is_exclusive) {
            return Err(reject_argument("worker", "null, or was created with flags"));
        }
        let (worker, shared) =
            unsafe { Box::from_raw(std::mem::replace(worker, null_mut())) }.into_worker();
        export_object(proxy, uctrs_proxy(Proxy::start(worker)?, shared))
    })
}

/// Like uctrs_peer_add(), for the proxy's worker.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uctrs_proxy_peer_add(
    proxy: Option<&uctrs_proxy>,
    address: *const c_void,
    len: usize,
    peer: Option<&mut MaybeUninit<uctrs_peer>>,
) -> uctrs_status {
    run_call(|| {
        require!(proxy, peer);
        let address = unsafe { read_bytes("address", address, len) }?;
        peer.write(proxy.0.with_worker(|worker| worker.add_peer(address))?.to_bits());
        Ok(())
    })
}

/// Gets who moves the data when a stream puts into host memory, or with `gpu` into GPU memory, that `peer` has
/// allocated.
#[unsafe(no_mangle)]
pub extern "C" fn uctrs_proxy_order(
    proxy: Option<&uctrs_proxy>,
    peer: uctrs_peer,
    gpu: bool,
    order: Option<&mut MaybeUninit<uctrs_order>>,
) -> uctrs_status {
    run_call(|| {
        require!(proxy, order);
        let memory = if gpu { MemoryType::Gpu } else { MemoryType::Host };
        order.write(proxy.0.order(Peer::from_bits(peer), memory)?.into());
        Ok(())
    })
}

/// Ends the connection to `peer` at once, which unblocks the streams that wait for it, with an error.
#[unsafe(no_mangle)]
pub extern "C" fn uctrs_proxy_abort(proxy: Option<&uctrs_proxy>, peer: uctrs_peer) -> uctrs_status {
    run_call(|| {
        require!(proxy);
        proxy.0.abort(Peer::from_bits(peer));
        Ok(())
    })
}

/// Removes `peer`, discards its unreceived stream messages, and unmaps its GPU memory. Unmapping can wait for queued
/// GPU work.
#[unsafe(no_mangle)]
pub extern "C" fn uctrs_proxy_peer_remove(
    proxy: Option<&uctrs_proxy>,
    peer: uctrs_peer,
) -> uctrs_status {
    run_call(|| {
        require!(proxy);
        proxy.0.remove_peer(Peer::from_bits(peer));
        Ok(())
    })
}

/// Waits until the work queued on all of the proxy's streams is done, and then closes its connections as
/// uctrs_worker_close() does. After `timeout` the connections end anyway, which unblocks the streams.
#[unsafe(no_mangle)]
pub extern "C" fn uctrs_proxy_close(proxy: Option<&uctrs_proxy>, timeout: i64) -> uctrs_status {
    run_call(|| {
        require!(proxy);
        Ok(proxy.0.close(read_duration(timeout))?)
    })
}

/// Destroys a proxy. Its thread stops once its streams, inboxes, outboxes and exchanges are destroyed too. Queued work
/// then gets UCT_CLOSE_TIMEOUT to finish.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uctrs_proxy_destroy(proxy: *mut uctrs_proxy) {
    unsafe { destroy_object(proxy, drop) }
}

/// Creates a signal for `peer` to increment, after a put into the optional `region`.
#[unsafe(no_mangle)]
pub extern "C" fn uctrs_inbox_create(
    proxy: Option<&uctrs_proxy>,
    peer: uctrs_peer,
    region: Option<&uctrs_region>,
    inbox: Option<&mut MaybeUninit<*mut uctrs_inbox>>,
) -> uctrs_status {
    run_call(|| {
        require!(proxy, inbox);
        let region = region.map(|region| &region.0);
        export_object(inbox, uctrs_inbox(proxy.0.inbox(Peer::from_bits(peer), region)?))
    })
}

/// Gets the packed key that the peer passes to uctrs_outbox_open(). The bytes are valid for as long as the inbox.
#[unsafe(no_mangle)]
pub extern "C" fn uctrs_inbox_key(
    inbox: Option<&uctrs_inbox>,
    key: Option<&mut MaybeUninit<*const c_void>>,
    len: Option<&mut MaybeUninit<usize>>,
) -> uctrs_status {
    run_call(|| {
        require!(inbox, key, len);
        key.write(inbox.0.key().as_ptr().cast());
        len.write(inbox.0.key().len());
        Ok(())
    })
}

/// Gets the state of an inbox. Both outputs are optional: `count` gets the signal's value, and `staged` whether puts
/// are staged through host memory, in which case they arrive only when a stream waits for them.
#[unsafe(no_mangle)]
pub extern "C" fn uctrs_inbox_describe(
    inbox: Option<&uctrs_inbox>,
    count: Option<&mut MaybeUninit<u64>>,
    staged: Option<&mut MaybeUninit<bool>>,
) -> uctrs_status {
    run_call(|| {
        require!(inbox);
        write_optional(count, inbox.0.count());
        write_optional(staged, inbox.0.is_staged());
        Ok(())
    })
}

/// Gets the address of the signal, for a kernel on GPU `gpu` to poll. The following 64-bit word has the same value, but
/// jumps to 2^62 if the connection ends: a kernel that waits on that word, and then reads the signal, never hangs.
/// Fails for a staged inbox.
#[unsafe(no_mangle)]
pub extern "C" fn uctrs_inbox_address(
    inbox: Option<&uctrs_inbox>,
    gpu: u32,
    address: Option<&mut MaybeUninit<*const u64>>,
) -> uctrs_status {
    run_call(|| {
        require!(inbox, address);
        address.write(inbox.0.address(gpu)?);
        Ok(())
    })
}

/// Destroys an inbox. Operations that are queued on it continue.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uctrs_inbox_destroy(inbox: *mut uctrs_inbox) {
    unsafe { destroy_object(inbox, drop) }
}

/// Opens the key of an inbox that `peer` has created for this proxy, on this thread's current GPU. Open each inbox at
/// most once. The optional `order` gets who moves the data of its puts.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uctrs_outbox_open(
    proxy: Option<&uctrs_proxy>,
    peer: uctrs_peer,
    key: *const c_void,
    len: usize,
    timeout: i64,
    order: Option<&mut MaybeUninit<uctrs_order>>,
    outbox: Option<&mut MaybeUninit<*mut uctrs_outbox>>,
) -> uctrs_status {
    run_call(|| {
        require!(proxy, outbox);
        let (peer, key) = (Peer::from_bits(peer), unsafe { read_bytes("key", key, len) }?);
        let opened = proxy.0.outbox(peer, key, read_timeout(timeout))?;
        write_optional(order, opened.order().into());
        export_object(outbox, uctrs_outbox(opened))
    })
}

/// Destroys an outbox. Operations that are queued on it continue.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uctrs_outbox_destroy(outbox: *mut uctrs_outbox) {
    unsafe { destroy_object(outbox, drop) }
}
