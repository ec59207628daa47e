//! `LocalTable` and `RemoteTable`: block descriptors that batches select by index.
//!
//! An *origin* records the library, such as PyTorch, that some memory comes from, and so which CUDA stream an operation
//! on it must wait for.
//!
//! `RunDeferredOnDrop` releases the Python buffers that the library has dropped without the GIL.

use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::buffer::OriginSet;
use crate::closable::{Closable, Ref};
use crate::deferred::RunDeferredOnDrop;
use crate::error::{create_invalid_error, to_exception};
use crate::indices::convert_to_list;
use crate::region::Region;
use crate::remote::RemoteRegion;

/// The most blocks into which a block size may divide the regions. Each block takes about 50 bytes.
const MAX_BLOCKS: u64 = 1 << 27;

/// Numbered blocks in local regions. `blocks` is a block size, which divides each region in turn, or has one row for
/// each block: the index into `regions`, the offset and the size.
#[pyclass(frozen, module = "uctrs")]
pub struct LocalTable {
    table: Closable<(uct::LocalTable, OriginSet)>,
    block_count: usize,
    _deferred: RunDeferredOnDrop,
}

impl LocalTable {
    pub fn borrow<'a>(&'a self, py: Python<'a>) -> PyResult<Ref<'a, (uct::LocalTable, OriginSet)>> {
        self.table.borrow(py).ok_or_else(|| create_invalid_error("the local table is closed"))
    }
}

#[pymethods]
impl LocalTable {
    #[new]
    fn new(regions: Vec<Bound<'_, Region>>, blocks: &Bound<'_, PyAny>) -> PyResult<Self> {
        let registrations = regions.iter().map(Region::borrow).collect::<PyResult<Vec<_>>>()?;
        let origins =
            registrations.iter().flat_map(|entry| entry.origins.iter().cloned()).collect();
        let regions: Vec<_> = registrations.iter().map(|entry| entry.region.clone()).collect();
        let rows =
            parse_blocks(blocks, regions.iter().map(|region| region.len() as u64).collect())?;
        let block_count = rows.len();
        let table = blocks.py().detach(|| uct::LocalTable::new(regions, rows));
        let table = Closable::new((table.map_err(|code| to_exception(code, "blocks"))?, origins));
        Ok(Self { table, block_count, _deferred: RunDeferredOnDrop })
    }

    pub fn __len__(&self) -> usize {
        self.block_count
    }

    /// Releases the table's references to its regions. Batches that have selected from it keep their own.
    fn close(&self, py: Python<'_>) {
        self.table.close_with(py, |(table, _)| table.close());
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, py: Python<'_>, _exception: &Bound<'_, PyTuple>) {
        self.close(py);
    }
}

/// Numbered blocks in a peer's regions. `blocks` is as for `LocalTable`.
#[pyclass(frozen, module = "uctrs")]
pub struct RemoteTable {
    table: Arc<Closable<uct::RemoteTable>>,
    has_gpu_memory: bool,
    block_count: usize,
}

impl RemoteTable {
    pub fn borrow<'a>(&'a self, py: Python<'a>) -> PyResult<Ref<'a, uct::RemoteTable>> {
        let message = "the remote table is closed, or its peer has been removed";
        self.table.borrow(py).ok_or_else(|| create_invalid_error(message))
    }
}

impl Drop for RemoteTable {
    fn drop(&mut self) {
        // As for a `RemoteRegion`, only closing unmaps GPU memory.
        if self.has_gpu_memory {
            Python::try_attach(|py| self.close(py));
        }
    }
}

#[pymethods]
impl RemoteTable {
    #[new]
    fn new(regions: Vec<Bound<'_, RemoteRegion>>, blocks: &Bound<'_, PyAny>) -> PyResult<Self> {
        let py = blocks.py();
        let keys = regions.iter().map(|region| Ok(region.get().borrow_key(py)?.clone()));
        let keys = keys.collect::<PyResult<Vec<_>>>()?;
        let rows = parse_blocks(blocks, keys.iter().map(uct::RemoteKey::len).collect())?;
        let block_count = rows.len();
        let table = py.detach(|| uct::RemoteTable::new(keys, rows));
        let table = Arc::new(Closable::new(table.map_err(|code| to_exception(code, "blocks"))?));
        let mut peers: Vec<_> = regions.iter().map(|region| &region.get().peer).collect();
        peers.dedup();
        for peer in peers {
            peer.shared.add_peer_resource(peer.id, &table);
        }
        let has_gpu_memory = regions.iter().any(|region| region.get().on_gpu);
        Ok(Self { table, has_gpu_memory, block_count })
    }

    pub fn __len__(&self) -> usize {
        self.block_count
    }

    /// Releases the table's references to its remote regions. Batches that have selected from it keep their own.
    fn close(&self, py: Python<'_>) {
        self.table.close_with(py, uct::RemoteTable::close);
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, py: Python<'_>, _exception: &Bound<'_, PyTuple>) {
        self.close(py);
    }
}

/// Returns the region index, offset and size of each block.
fn parse_blocks(
    blocks: &Bound<'_, PyAny>,
    region_sizes: Vec<u64>,
) -> PyResult<Vec<(usize, u64, u64)>> {
    let blocks = convert_to_list(blocks)?;
    let Ok(block_size) = blocks.extract::<i128>() else {
        let rows = blocks.extract::<Vec<[u64; 3]>>().map_err(|cause| {
            create_invalid_error(format_args!(
                "blocks is neither a size nor rows of region index, offset and size: {cause}"
            ))
        })?;
        return Ok(rows
            .into_iter()
            .map(|[index, offset, size]| (index as usize, offset, size))
            .collect());
    };
    let divides_all = |size: &u64| *size > 0 && region_sizes.iter().all(|len| len % size == 0);
    let block_size = u64::try_from(block_size).ok().filter(divides_all).ok_or_else(|| {
        create_invalid_error(format_args!(
            "blocks={block_size} does not divide the size of every region"
        ))
    })?;
    let count = region_sizes.iter().fold(0, |count, len| (len / block_size).saturating_add(count));
    if count > MAX_BLOCKS {
        return Err(create_invalid_error(format_args!(
            "blocks={block_size} gives {count} blocks, and the limit is {MAX_BLOCKS}"
        )));
    }
    let split_region = |(index, len)| {
        (0..len / block_size).map(move |block| (index, block * block_size, block_size))
    };
    Ok(region_sizes.iter().copied().enumerate().flat_map(split_region).collect())
}
