//! Batches and block tables
//!
//! A batch posts many puts or gets with one completion. A table lists blocks that batches select by index.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use uct::{Batch, Direction, LocalTable, Peer, RemoteTable, Strides};

use crate::argument::{
    destroy_object, export_object, read_array, read_bytes, reject_argument, require,
};
use crate::buffer::make_slice;
use crate::key::uctrs_key;
use crate::region::uctrs_region;
use crate::request::post_operation;
use crate::status::{CallResult, run_call, uctrs_status};
use crate::types::{uctrs_peer, uctrs_request};
use crate::worker::uctrs_worker;

/// A list of puts or gets to one peer, with one completion. It can be posted any number of times, and can be modified
/// while a post is in progress.
pub struct uctrs_batch(Batch);

/// Indexed blocks of local regions.
pub struct uctrs_local_table(LocalTable);

/// Indexed blocks of one peer's regions.
pub struct uctrs_remote_table(RemoteTable);

/// One block of a table.
#[repr(C)]
pub struct uctrs_block {
    /// The index of the block's region or key in the array that the table is created from.
    pub source: usize,
    /// The offset of the block in its region, in bytes.
    pub offset: u64,
    /// The length of the block in bytes, which must be below 4 GiB.
    pub len: u64,
}

/// Creates an empty batch of gets if `gets` is true, and otherwise of puts.
#[unsafe(no_mangle)]
pub extern "C" fn uctrs_batch_create(
    peer: uctrs_peer,
    gets: bool,
    batch: Option<&mut MaybeUninit<*mut uctrs_batch>>,
) -> uctrs_status {
    run_call(|| {
        require!(batch);
        let direction = if gets { Direction::Get } else { Direction::Put };
        export_object(batch, uctrs_batch(Batch::new(Peer::from_bits(peer), direction)))
    })
}

/// Adds `count` blocks of `len` bytes. The local blocks start at `buffer` in `region`, `local_stride` bytes apart. The
/// remote blocks start at `offset` of `key`, `remote_stride` bytes apart.
#[unsafe(no_mangle)]
pub extern "C" fn uctrs_batch_push(
    batch: Option<&mut uctrs_batch>,
    buffer: *const c_void,
    len: usize,
    region: Option<&uctrs_region>,
    key: Option<&uctrs_key>,
    offset: u64,
    count: u32,
    local_stride: u64,
    remote_stride: u64,
) -> uctrs_status {
    run_call(|| {
        require!(batch, region, key);
        let strides = Strides { count, local: local_stride, remote: remote_stride };
        Ok(batch.0.push_strided(make_slice(region, buffer, len), key.0.at(offset), strides)?)
    })
}

/// Adds `count` transfers. Transfer i is between the blocks `local_indices[i]` and `remote_indices[i]`, which must have
/// the same length.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uctrs_batch_select(
    batch: Option<&mut uctrs_batch>,
    local: Option<&uctrs_local_table>,
    local_indices: *const u32,
    remote: Option<&uctrs_remote_table>,
    remote_indices: *const u32,
    count: usize,
) -> uctrs_status {
    run_call(|| {
        require!(batch, local, remote);
        let local_indices = unsafe { read_array("local_indices", local_indices, count) }?;
        let remote_indices = unsafe { read_array("remote_indices", remote_indices, count) }?;
        Ok(batch.0.select(&local.0, local_indices, &remote.0, remote_indices)?)
    })
}

/// Makes the batch increment the signal at `offset` of `counter`, after its data has been written or read.
#[unsafe(no_mangle)]
pub extern "C" fn uctrs_batch_signal(
    batch: Option<&mut uctrs_batch>,
    counter: Option<&uctrs_key>,
    offset: u64,
) -> uctrs_status {
    run_call(|| {
        require!(batch, counter);
        Ok(batch.0.signal(counter.0.at(offset))?)
    })
}

/// Makes the batch send a copy of a tagged message, which arrives after its data has been written or read.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uctrs_batch_notify(
    batch: Option<&mut uctrs_batch>,
    tag: u64,
    message: *const c_void,
    len: usize,
) -> uctrs_status {
    run_call(|| {
        require!(batch);
        batch.0.notify(tag, unsafe { read_bytes("message", message, len) }?);
        Ok(())
    })
}

/// Posts a batch. It completes when the sources of its puts can be reused, or when the data of its gets has arrived.
#[unsafe(no_mangle)]
pub extern "C" fn uctrs_batch_post(
    worker: Option<&uctrs_worker>,
    batch: Option<&uctrs_batch>,
    request: Option<&mut MaybeUninit<uctrs_request>>,
) -> uctrs_status {
    post_operation(worker, request, |worker| {
        require!(batch);
        Ok(worker.post(&batch.0))
    })
}

/// Removes everything from a batch.
#[unsafe(no_mangle)]
pub extern "C" fn uctrs_batch_clear(batch: Option<&mut uctrs_batch>) -> uctrs_status {
    run_call(|| {
        require!(batch);
        batch.0.clear();
        Ok(())
    })
}

/// Destroys a batch. Its posted operations continue.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uctrs_batch_destroy(batch: *mut uctrs_batch) {
    unsafe { destroy_object(batch, drop) }
}

/// Applies `convert` to each element of an array of object pointers.
unsafe fn map_objects<T, U>(
    name: &str,
    objects: *const *mut T,
    count: usize,
    convert: impl Fn(&T) -> U,
) -> CallResult<Vec<U>> {
    let objects = unsafe { read_array(name, objects, count) }?.iter();
    let convert_object = |(index, object): (usize, &*mut T)| {
        let converted = unsafe { object.as_ref() }.map(&convert);
        converted.ok_or_else(|| reject_argument(&format!("{name}[{index}]"), "null"))
    };
    objects.enumerate().map(convert_object).collect()
}

unsafe fn read_blocks(
    blocks: *const uctrs_block,
    count: usize,
) -> CallResult<impl Iterator<Item = (usize, u64, u64)>> {
    Ok(unsafe { read_array("blocks", blocks, count) }?
        .iter()
        .map(|block| (block.source, block.offset, block.len)))
}

/// Creates a table of blocks in local regions. The blocks are validated once, so that batches can select them by index.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uctrs_local_table_create(
    regions: *const *mut uctrs_region,
    region_count: usize,
    blocks: *const uctrs_block,
    block_count: usize,
    table: Option<&mut MaybeUninit<*mut uctrs_local_table>>,
) -> uctrs_status {
    run_call(|| {
        require!(table);
        let regions =
            unsafe { map_objects("regions", regions, region_count, |region| region.0.clone()) }?;
        let blocks = unsafe { read_blocks(blocks, block_count) }?;
        export_object(table, uctrs_local_table(LocalTable::new(regions, blocks)?))
    })
}

/// Creates a table of blocks in one peer's regions.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uctrs_remote_table_create(
    keys: *const *mut uctrs_key,
    key_count: usize,
    blocks: *const uctrs_block,
    block_count: usize,
    table: Option<&mut MaybeUninit<*mut uctrs_remote_table>>,
) -> uctrs_status {
    run_call(|| {
        require!(table);
        let keys = unsafe { map_objects("keys", keys, key_count, |key| key.0.clone()) }?;
        let blocks = unsafe { read_blocks(blocks, block_count) }?;
        export_object(table, uctrs_remote_table(RemoteTable::new(keys, blocks)?))
    })
}

/// Destroys a local table. As with uctrs_region_destroy(), this can wait for queued GPU work.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uctrs_local_table_destroy(table: *mut uctrs_local_table) {
    unsafe { destroy_object(table, |table| table.0.close()) }
}

/// Destroys a remote table. As with uctrs_key_destroy(), this can wait for queued GPU work.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uctrs_remote_table_destroy(table: *mut uctrs_remote_table) {
    unsafe { destroy_object(table, |table| table.0.close()) }
}
