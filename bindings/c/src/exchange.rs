//! Persistent exchanges

// The C API of sends and receives that are described once, like MPI's persistent requests, and then queued on a CUDA
// stream in each iteration (round). The *proxy* is a host thread that performs transfers on behalf of GPU streams.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use uct::{Exchange, Part, Peer, Stream};

use crate::argument::{
    Extensible, destroy_object, export_object, read_array, read_gpu, read_object,
    read_struct_array, read_timeout, reject_argument, require, write_optional,
};
use crate::buffer::make_slice;
use crate::proxy::uctrs_proxy;
use crate::region::uctrs_region;
use crate::status::{CallResult, run_call, uctrs_status};
use crate::stream::uctrs_stream;
use crate::types::uctrs_peer;

/// Sends and receives that are queued together, round after round, such as a halo exchange. One thread uses it at a
/// time.
pub struct uctrs_exchange(Exchange);

/// One dimension of a strided message.
#[repr(C)]
pub struct uctrs_dimension {
    /// The number of repetitions along the dimension.
    pub count: usize,
    /// The distance between two repetitions, in bytes.
    pub stride: usize,
}

/// One message of an exchange. It is either strided, with `buffer` and `dimensions`, or indexed, with `indices`. A send
/// and a receive match by tag, and need only have the same total length.
#[repr(C)]
pub struct uctrs_part {
    /// The caller sets this field to `sizeof(uctrs_part)`.
    pub size: usize,
    /// This field is true for a receive, and false for a send.
    pub receive: bool,
    /// The tag of the message.
    pub tag: u32,
    /// The neighbor that sends or receives the message, which may be this process.
    pub peer: uctrs_peer,
    /// The region that holds the data of the message.
    pub region: *const uctrs_region,
    /// The length of one row of a strided message, or of one element of an indexed message, in bytes.
    pub len: usize,
    /// The address of the first row of a strided message. It is null for an indexed message.
    pub buffer: *const c_void,
    /// The dimensions along which the row is repeated, innermost first.
    pub dimensions: *const uctrs_dimension,
    /// The number of elements in `dimensions`. It is 0 for a contiguous message.
    pub dimension_count: usize,
    /// The indices of an indexed message's elements, in the region viewed as an array of `len`-byte elements.
    pub indices: *const usize,
    /// The number of elements in `indices`.
    pub index_count: usize,
}

unsafe impl Extensible for uctrs_part {}

unsafe fn read_part(part: &uctrs_part) -> CallResult<Part> {
    let region = unsafe { read_object("region", part.region) }?;
    let dimensions = unsafe { read_array("dimensions", part.dimensions, part.dimension_count) }?;
    let indices = unsafe { read_array("indices", part.indices, part.index_count) }?;
    match (part.buffer.is_null(), dimensions, indices) {
        (true, [], _) => Ok(Part::indexed(&region.0, part.len, indices.iter().copied())),
        (false, _, []) => {
            let dimensions = dimensions.iter().map(|dimension| (dimension.count, dimension.stride));
            Ok(Part::strided(
                make_slice(region, part.buffer, part.len),
                &Vec::from_iter(dimensions),
            ))
        }
        _ => Err(reject_argument(
            "buffer",
            "required with `dimensions`, and must be null with `indices`",
        )),
    }
}

/// Builds an exchange of `count` messages, without waiting for the neighbors, which build theirs under the same `id`.
/// It runs on streams of GPU `gpu`. With UCTRS_HOST it runs on the GPU that holds any of its memory, or else on the
/// host stream.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uctrs_exchange_create(
    proxy: Option<&uctrs_proxy>,
    id: u32,
    gpu: i32,
    parts: *const uctrs_part,
    count: usize,
    exchange: Option<&mut MaybeUninit<*mut uctrs_exchange>>,
) -> uctrs_status {
    run_call(|| {
        require!(proxy, exchange);
        let mut plan = proxy.0.exchange(id);
        if let Some(gpu) = read_gpu(gpu)? {
            plan.on_gpu(gpu)?;
        }
        for part in unsafe { read_struct_array("parts", parts, count) }? {
            let (peer, layout) = (Peer::from_bits(part.peer), unsafe { read_part(&part) }?);
            if part.receive {
                plan.receive(peer, part.tag, layout)?;
            } else {
                plan.send(peer, part.tag, layout)?;
            }
        }
        export_object(exchange, uctrs_exchange(plan.build()?))
    })
}

/// Waits until every neighbor has built its side, and checks that the sides agree. Otherwise the first round does this.
/// The optional `staged_bytes` gets how many bytes of GPU memory each round stages through host memory.
#[unsafe(no_mangle)]
pub extern "C" fn uctrs_exchange_connect(
    exchange: Option<&mut uctrs_exchange>,
    timeout: i64,
    staged_bytes: Option<&mut MaybeUninit<usize>>,
) -> uctrs_status {
    run_call(|| {
        require!(exchange);
        exchange.0.connect(read_timeout(timeout))?;
        write_optional(staged_bytes, exchange.0.staged_bytes());
        Ok(())
    })
}

unsafe fn schedule_group(
    exchanges: *const *mut uctrs_exchange,
    count: usize,
    stream: Option<&mut uctrs_stream>,
    schedule: fn(&mut [&mut Exchange], &mut Stream) -> uct::Result<()>,
) -> uctrs_status {
    run_call(|| {
        require!(stream);
        let pointers = unsafe { read_array("exchanges", exchanges, count) }?;
        let is_invalid = |&index: &usize| {
            pointers[index].is_null() || pointers[..index].contains(&pointers[index])
        };
        if let Some(index) = (0..pointers.len()).find(is_invalid) {
            return Err(reject_argument(&format!("exchanges[{index}]"), "null, or listed twice"));
        }
        let group = pointers.iter().map(|&pointer| unsafe { &mut (*pointer).0 });
        Ok(schedule(&mut Vec::from_iter(group), &mut stream.0)?)
    })
}

/// Queues the sends of the next round of `count` exchanges. Later work on the stream can overwrite their source data.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uctrs_schedule_exchange(
    exchanges: *const *mut uctrs_exchange,
    count: usize,
    stream: Option<&mut uctrs_stream>,
) -> uctrs_status {
    unsafe { schedule_group(exchanges, count, stream, Exchange::schedule_exchanges) }
}

/// Queues the receives of the open round. They write their targets only from this point of the stream on.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uctrs_schedule_wait(
    exchanges: *const *mut uctrs_exchange,
    count: usize,
    stream: Option<&mut uctrs_stream>,
) -> uctrs_status {
    unsafe { schedule_group(exchanges, count, stream, Exchange::schedule_waits) }
}

/// Destroys an exchange. Its queued rounds continue.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uctrs_exchange_destroy(exchange: *mut uctrs_exchange) {
    unsafe { destroy_object(exchange, drop) }
}
