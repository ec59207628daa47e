//! Copies of block tables in GPU memory, so that an indexed transfer needs no lookup on the host for each block.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use cudarc::driver::sys::CUstream;
use uct_core::provider::Block;

use super::queue::LaunchSequence;
use crate::gpu::Gpu;
use crate::memory::vmm::VmmMapping;

/// The GPU memory that one interface may use for tables.
const MAX_TOTAL_BYTES: usize = 64 << 20;
/// The allocation granularity. Every table occupies a multiple of it.
const GRANULARITY: usize = 2 << 20;
/// The provider is not told when a table is dropped, so one that is unused for this long can be replaced.
const STALE_AFTER: Duration = Duration::from_secs(2);

/// The resident tables, by table id. Freeing GPU memory can synchronize the device, so a new table reuses the
/// memory of a stale one, and nothing is freed until the interface closes.
#[derive(Default)]
pub struct TableCache(HashMap<u64, ResidentTable>);

/// The copy of one block table in GPU memory.
struct ResidentTable {
    memory: VmmMapping,
    capacity: usize,
    last_use: Instant,
    /// The latest launch that reads the table.
    last_sequence: LaunchSequence,
}

/// The launch that is about to read a table.
pub struct LaunchContext<'a> {
    pub gpu: &'a Arc<Gpu>,
    pub stream: CUstream,
    /// The latest launch that has completed.
    pub completed_sequence: LaunchSequence,
    /// The sequence number of this launch.
    pub sequence: LaunchSequence,
}

impl TableCache {
    /// Returns the GPU address of a table, and enqueues its upload if necessary. Returns `None` if it does not fit.
    pub fn make_resident(
        &mut self,
        table_id: u64,
        blocks: &[Block],
        launch: &LaunchContext<'_>,
    ) -> Option<u64> {
        let now = Instant::now();
        if !self.0.contains_key(&table_id) {
            let table = self.acquire_memory(size_of_val(blocks), now, launch)?;
            // SAFETY: the memory has space for the blocks, and the core keeps them until their operation completes.
            let upload = launch.gpu.push_context().and_then(|cuda| unsafe {
                cuda.cuMemcpyAsync(
                    table.memory.base(),
                    blocks.as_ptr() as u64,
                    size_of_val(blocks),
                    launch.stream,
                )
            });
            upload.inspect_err(log_host_fallback).ok()?;
            self.0.insert(table_id, table);
        }
        let table = self.0.get_mut(&table_id)?;
        (table.last_use, table.last_sequence) = (now, launch.sequence);
        Some(table.memory.base())
    }

    /// Takes the smallest stale table that has `len` bytes, or allocates a new one within the limit.
    fn acquire_memory(
        &mut self,
        len: usize,
        now: Instant,
        launch: &LaunchContext<'_>,
    ) -> Option<ResidentTable> {
        let reusable = self.0.iter().filter(|(_, table)| {
            table.capacity >= len
                && table.last_sequence <= launch.completed_sequence
                && now - table.last_use >= STALE_AFTER
        });
        if let Some((&table_id, _)) = reusable.min_by_key(|(_, table)| table.capacity) {
            return self.0.remove(&table_id);
        }
        let capacity = len.next_multiple_of(GRANULARITY);
        if self.0.values().map(|table| table.capacity).sum::<usize>() + capacity > MAX_TOTAL_BYTES {
            return None;
        }
        let memory =
            VmmMapping::allocate(launch.gpu, capacity).inspect_err(log_host_fallback).ok()?;
        Some(ResidentTable { memory, capacity, last_use: now, last_sequence: 0 })
    }
}

fn log_host_fallback(error: &impl std::fmt::Display) {
    tracing::info!(
        "block indices are resolved on the host, because the table cannot be uploaded: {error}"
    );
}
