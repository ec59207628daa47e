//! Stream-ordered operations

// The C API of communication that is queued on a CUDA stream. The *proxy* is a host thread that performs transfers on
// behalf of GPU streams. An *inbox* is the target of a put-with-signal: a counter (the signal) and an optional region.
// An *outbox* is the initiator's handle to an inbox.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use uct::{Peer, Receipt, Stream, StreamOp};

use crate::argument::{
    Extensible, destroy_object, export_object, read_gpu, read_object, read_struct_array,
    read_timeout, reject_argument, require,
};
use crate::buffer::make_slice;
use crate::proxy::{uctrs_inbox, uctrs_outbox, uctrs_proxy};
use crate::region::uctrs_region;
use crate::status::{AGAIN, CallResult, run_call, uctrs_status};
use crate::types::uctrs_peer;

/// The operation that puts `buffer` at `offset` of the region of `outbox`, and then increments its signal.
pub const UCTRS_OP_PUT_SIGNAL: u32 = 1;
/// The operation that increments the signal of `outbox`.
pub const UCTRS_OP_SIGNAL: u32 = 2;
/// The operation that blocks the stream until the signal of `inbox` reaches `count`.
pub const UCTRS_OP_WAIT_SIGNAL: u32 = 3;
/// The operation that sends `buffer` with `tag` to a stream of `peer`. It may block the stream until the peer receives
/// the message.
pub const UCTRS_OP_SEND: u32 = 4;
/// The operation that blocks the stream until a message from `peer` with `tag` is in `buffer`.
pub const UCTRS_OP_RECEIVE: u32 = 5;

/// An ordered queue of operations: a GPU stream, on which each call only queues work, or the calling thread. One thread
/// uses it at a time.
pub struct uctrs_stream(pub Stream);

/// Reports the length of one message that a stream has received.
pub struct uctrs_receipt(Receipt);

/// One operation on a stream. Fields that its kind does not use are ignored.
#[repr(C)]
pub struct uctrs_op {
    /// The caller sets this field to `sizeof(uctrs_op)`.
    pub size: usize,
    /// The kind of the operation, which is one of `UCTRS_OP_*`.
    pub kind: u32,
    /// The tag of a send or a receive.
    pub tag: u32,
    /// The receiver of a send, or the sender of a receive.
    pub peer: uctrs_peer,
    /// The local host or GPU memory of a put, a send or a receive.
    pub buffer: *const c_void,
    /// The length of `buffer`, in bytes.
    pub len: usize,
    /// The region that holds `buffer`.
    pub region: *const uctrs_region,
    /// The outbox of a put or a signal.
    pub outbox: *const uctrs_outbox,
    /// The byte offset of a put in the region of the peer's inbox.
    pub offset: u64,
    /// The inbox whose signal UCTRS_OP_WAIT_SIGNAL waits for.
    pub inbox: *const uctrs_inbox,
    /// The signal value that UCTRS_OP_WAIT_SIGNAL waits for.
    pub count: u64,
    /// An optional, unused receipt that gets the length of a receive's message.
    pub receipt: *const uctrs_receipt,
}

unsafe impl Extensible for uctrs_op {}

unsafe fn read_op(op: &uctrs_op) -> CallResult<StreamOp<'_>> {
    let (peer, tag, offset) = (Peer::from_bits(op.peer), op.tag, op.offset);
    let get_slice = || {
        unsafe { read_object("region", op.region) }
            .map(|region| make_slice(region, op.buffer, op.len))
    };
    let get_outbox = || unsafe { read_object("outbox", op.outbox) }.map(|outbox| &outbox.0);
    Ok(match op.kind {
        UCTRS_OP_PUT_SIGNAL => {
            StreamOp::PutSignal { source: get_slice()?, outbox: get_outbox()?, offset }
        }
        UCTRS_OP_SIGNAL => StreamOp::Signal(get_outbox()?),
        UCTRS_OP_WAIT_SIGNAL => {
            StreamOp::WaitSignal(&unsafe { read_object("inbox", op.inbox) }?.0, op.count)
        }
        UCTRS_OP_SEND => StreamOp::Send { peer, tag, source: get_slice()? },
        UCTRS_OP_RECEIVE => {
            let receipt = unsafe { op.receipt.as_ref() }.map(|receipt| &receipt.0);
            StreamOp::Receive { peer, tag, target: get_slice()?, receipt }
        }
        kind => return Err(reject_argument("kind", format_args!("{kind}, expected UCTRS_OP_*"))),
    })
}

/// Wraps the program's `cudaStream_t` `handle` on GPU `gpu`, which must outlive the result. A null `handle` is the
/// default stream. With UCTRS_HOST and a null `handle`, operations run on the calling thread. `timeout` limits each
/// host-side wait of later calls; on the host stream, a call that times out aborts the peers that it was waiting for.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uctrs_stream_create(
    proxy: Option<&uctrs_proxy>,
    gpu: i32,
    handle: *mut c_void,
    timeout: i64,
    stream: Option<&mut MaybeUninit<*mut uctrs_stream>>,
) -> uctrs_status {
    run_call(|| {
        require!(proxy, stream);
        let mut created = match read_gpu(gpu)? {
            Some(gpu) => unsafe { proxy.0.stream(gpu, handle as usize) },
            None if handle.is_null() => proxy.0.host_stream(),
            None => {
                return Err(reject_argument(
                    "handle",
                    format_args!("{handle:p} rather than null, though `gpu` is UCTRS_HOST"),
                ));
            }
        }?;
        created.set_timeout(read_timeout(timeout));
        export_object(stream, uctrs_stream(created))
    })
}

/// Queues `count` operations. All of them start before any of them waits, so their order cannot deadlock. If one is
/// invalid, none is queued. On a GPU stream, a later check reports their failure. A stream that is capturing a graph
/// gives UCTRS_UNSUPPORTED.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uctrs_stream_queue(
    stream: Option<&mut uctrs_stream>,
    ops: *const uctrs_op,
    count: usize,
) -> uctrs_status {
    run_call(|| {
        require!(stream);
        let ops = unsafe { read_struct_array("ops", ops, count) }?;
        let group = ops.iter().map(|op| unsafe { read_op(op) }).collect::<CallResult<Vec<_>>>()?;
        Ok(stream.0.queue(&group)?)
    })
}

/// Returns the first failure since the last report, and clears it. It does not wait.
#[unsafe(no_mangle)]
pub extern "C" fn uctrs_stream_check(stream: Option<&mut uctrs_stream>) -> uctrs_status {
    run_call(|| {
        require!(stream);
        Ok(stream.0.check()?)
    })
}

/// Waits until all queued work is done, and then checks for a failure. After UCTRS_TIMED_OUT the work continues.
#[unsafe(no_mangle)]
pub extern "C" fn uctrs_stream_synchronize(
    stream: Option<&mut uctrs_stream>,
    timeout: i64,
) -> uctrs_status {
    run_call(|| {
        require!(stream);
        Ok(stream.0.synchronize(read_timeout(timeout))?)
    })
}

/// Gets how many bytes of GPU memory the stream has staged through host memory, including queued copies.
#[unsafe(no_mangle)]
pub extern "C" fn uctrs_stream_staged_bytes(
    stream: Option<&uctrs_stream>,
    bytes: Option<&mut MaybeUninit<u64>>,
) -> uctrs_status {
    run_call(|| {
        require!(stream, bytes);
        bytes.write(stream.0.staged_bytes());
        Ok(())
    })
}

/// Destroys a stream. Its queued work continues, so synchronize it before you free registered memory.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uctrs_stream_destroy(stream: *mut uctrs_stream) {
    unsafe { destroy_object(stream, drop) }
}

/// Creates a receipt for one receive.
#[unsafe(no_mangle)]
pub extern "C" fn uctrs_receipt_create(
    receipt: Option<&mut MaybeUninit<*mut uctrs_receipt>>,
) -> uctrs_status {
    run_call(|| {
        require!(receipt);
        export_object(receipt, uctrs_receipt(Receipt::default()))
    })
}

/// Gets the length of the message. Returns UCTRS_AGAIN if it has not been received.
#[unsafe(no_mangle)]
pub extern "C" fn uctrs_receipt_length(
    receipt: Option<&uctrs_receipt>,
    len: Option<&mut MaybeUninit<usize>>,
) -> uctrs_status {
    run_call(|| {
        require!(receipt, len);
        len.write(receipt.0.length().ok_or(AGAIN)?);
        Ok(())
    })
}

/// Destroys a receipt. Its receive continues.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uctrs_receipt_destroy(receipt: *mut uctrs_receipt) {
    unsafe { destroy_object(receipt, drop) }
}
