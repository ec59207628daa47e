//! Maps the allocation that a key names, without blocking on its exporter.
//!
//! `DeferredDrop` postpones the unmapping, which can synchronize the device, until the program releases memory
//! explicitly.

use std::fmt::Display;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use cudarc::driver::sys::*;
use ucs::{Error, Result};

use super::deferred::DeferredDrop;
use super::handle_server::HandleRequest;
use super::key::{AllocationId, HandleSources, IpcHandleKind, PROCESS_ID, PackedKey};
use super::pointer::{Allocation, AllocationKind, PointerInfo};
use super::shareable::{OpaqueHandle, ShareableHandle};
use super::vmm::{Chunk, VmmMapping};
use crate::driver::{Driver, read_output};
use crate::gpu::Gpu;

const SUBJECT: &str = "importing a peer's GPU memory";

/// A peer's allocation, mapped into this process. Dropping it never synchronizes the device.
pub enum ImportedMapping {
    /// The allocation belongs to this process, and is used at this address.
    Local(u64),
    /// `cuMemAlloc` memory, opened with `cuIpcOpenMemHandle`.
    Legacy(DeferredDrop<LegacyMapping>),
    /// `cuMemCreate` chunks, mapped with `cuMemMap`.
    Vmm(DeferredDrop<VmmMapping>),
    /// Memory of a stream-ordered pool, imported with `cuMemPoolImportPointer`.
    Pool(PoolMapping),
}

/// A mapping from `cuIpcOpenMemHandle`.
pub struct LegacyMapping {
    gpu: Arc<Gpu>,
    base: u64,
}

impl Drop for LegacyMapping {
    fn drop(&mut self) {
        // SAFETY: `self` opened the mapping, and its last user has no GPU work left on it.
        self.gpu.release_resource(|cuda| unsafe { cuda.cuIpcCloseMemHandle(self.base) });
    }
}

/// An imported pool, and one allocation from it. `cuda.h` guarantees that freeing both does not synchronize.
pub struct PoolMapping {
    gpu: Arc<Gpu>,
    pool: usize,
    base: u64,
}

impl Drop for PoolMapping {
    fn drop(&mut self) {
        // SAFETY: `self` imported the pool and the pointer, and its last user has no GPU work left on them.
        self.gpu.release_resource(|cuda| unsafe {
            cuda.cuMemFree_v2(self.base).and(cuda.cuMemPoolDestroy(self.pool as _))
        });
    }
}

impl ImportedMapping {
    /// The allocation's address in this process.
    pub fn base(&self) -> u64 {
        match self {
            Self::Local(base) => *base,
            Self::Legacy(mapping) => mapping.base,
            Self::Vmm(mapping) => mapping.base(),
            Self::Pool(mapping) => mapping.base,
        }
    }

    /// Returns whether the cache may keep the mapping after its last key. CUDA requires importers of pool memory to
    /// free it before the exporter does, and a local address must be validated for each new key.
    pub fn can_outlive_keys(&self) -> bool {
        matches!(self, Self::Legacy(_) | Self::Vmm(_))
    }

    fn open_legacy(gpu: &Arc<Gpu>, cuda: &Driver, len: u64, handle: OpaqueHandle) -> Result<Self> {
        let handle = CUipcMemHandle { reserved: handle.to_bytes().map(|byte| byte as _) };
        let flags = CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32;
        // SAFETY: the driver validates the handle, and selects an unused address.
        let base = unsafe { read_output(|base| cuda.cuIpcOpenMemHandle_v2(base, handle, flags)) }
            .map_err(|error| {
            Error::unavailable(SUBJECT, error)
                .with_hint("the peer may have freed the memory or exited")
        })?;
        let mapping = Self::Legacy(DeferredDrop::new(LegacyMapping { gpu: gpu.clone(), base }));
        Allocation::find(cuda, base, len)?;
        Ok(mapping)
    }

    fn open_pool(
        gpu: &Arc<Gpu>,
        cuda: &Driver,
        len: u64,
        pool_handle: &ShareableHandle,
        export_data: OpaqueHandle,
    ) -> Result<Self> {
        let (shareable, handle_type) = pool_handle.as_import_arguments();
        let mut export_data = CUmemPoolPtrExportData { reserved: export_data.to_bytes() };
        // SAFETY: `shareable` is a handle of `handle_type`, the driver validates `export_data`, and the other
        // pointers are outputs.
        let mapping = unsafe {
            let pool = read_output(|pool| {
                cuda.cuMemPoolImportFromShareableHandle(pool, shareable, handle_type, 0)
            })?;
            let mut mapping = PoolMapping { gpu: gpu.clone(), pool: pool as usize, base: 0 };
            cuda.cuMemPoolSetAccess(pool, &gpu.read_write_access(), 1)?;
            mapping.base =
                read_output(|base| cuda.cuMemPoolImportPointer(base, pool, &mut export_data))?;
            mapping
        };
        let actual_len =
            PointerInfo::query(cuda, mapping.base)?.range_end.saturating_sub(mapping.base);
        if actual_len < len {
            let cause = format_args!(
                "the allocation is shorter than its key: length={actual_len}, key_length={len}"
            );
            return Err(Error::invalid(SUBJECT, cause));
        }
        Ok(Self::Pool(mapping))
    }

    /// Imports memory of this same process, whose IPC handles the driver refuses to open.
    fn open_local(gpu: &Arc<Gpu>, cuda: &Driver, id: &AllocationId) -> Result<Self> {
        let find_allocation = || {
            Allocation::find(cuda, id.base, id.len)
                .ok()
                .filter(|allocation| allocation.fingerprint == id.fingerprint)
                .ok_or_else(|| {
                    Error::unavailable(
                        SUBJECT,
                        format_args!("the allocation at {:#x} has been freed", id.base),
                    )
                })
        };
        let Allocation { pointer, chunks, .. } = find_allocation()?;
        if pointer.kind != AllocationKind::Vmm {
            enable_peer_access(gpu, cuda, &pointer)?;
            return Ok(Self::Local(id.base));
        }
        // A second mapping keeps the chunks alive if the region is dropped before the key.
        let mut mapping = DeferredDrop::new(VmmMapping::reserve(gpu, cuda, id.len as usize)?);
        for chunk in chunks {
            append_checked(
                &mut mapping,
                &Chunk::retain(cuda, chunk.start)?,
                chunk.end - chunk.start,
            )?;
        }
        // Another thread may have replaced the chunks meanwhile.
        find_allocation().map(|_| Self::Vmm(mapping))
    }
}

/// Lets `gpu` access local `memory` that is on another GPU.
fn enable_peer_access(gpu: &Gpu, cuda: &Driver, memory: &PointerInfo) -> Result<()> {
    // SAFETY: the pool and the context belong to memory that is still allocated.
    let result = unsafe {
        match memory.kind {
            _ if memory.ordinal == gpu.ordinal => Ok(()),
            AllocationKind::Pool(pool) => {
                cuda.cuMemPoolSetAccess(pool as _, &gpu.read_write_access(), 1)
            }
            AllocationKind::Device { .. } => cuda.cuCtxEnablePeerAccess(memory.context, 0),
            _ => Ok(()),
        }
    };
    match result {
        Err(error) if !error.has_code(CUresult::CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED) => {
            Err(error.into())
        }
        _ => Ok(()),
    }
}

/// Appends a chunk whose length comes from a peer.
fn append_checked(mapping: &mut VmmMapping, chunk: &Chunk<'_>, len: u64) -> Result<()> {
    let unmapped_len = mapping.unmapped_len();
    if len > unmapped_len as u64 {
        let cause = format_args!(
            "the chunks are longer than their key: chunk_length={len}, remaining={unmapped_len}"
        );
        return Err(Error::invalid(SUBJECT, cause));
    }
    Ok(mapping.append_chunk(chunk, len as usize)?)
}

/// The result of [`advance_import`].
pub enum ImportStatus {
    Complete(ImportedMapping),
    /// The import waits for the exporter to send file descriptors.
    Pending(PendingImport),
}

/// An import that waits for the exporter's handle server. Its descriptor becomes readable when the reply arrives.
pub struct PendingImport {
    request: HandleRequest,
    /// The chunks from earlier replies.
    partial_mapping: Option<DeferredDrop<VmmMapping>>,
}

impl AsFd for PendingImport {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.request.as_fd()
    }
}

/// Starts to import the allocation of `key`, or continues the `pending` import of that allocation.
pub fn advance_import(
    gpu: &Arc<Gpu>,
    key: &PackedKey,
    is_same_host: bool,
    pending: Option<PendingImport>,
) -> Result<ImportStatus> {
    let (cuda, id) = (gpu.push_context()?, &key.allocation);
    let HandleSources { token, fabric_handles } = match &key.handle {
        _ if id.process == *PROCESS_ID => {
            return ImportedMapping::open_local(gpu, &cuda, id).map(ImportStatus::Complete);
        }
        IpcHandleKind::Unshareable(reason) => return Err(make_unmappable_error(reason)),
        IpcHandleKind::Legacy(_) if !is_same_host => {
            return Err(make_unmappable_error(
                "cudaMalloc memory can be shared only within its host",
            ));
        }
        IpcHandleKind::Legacy(handle) => {
            return ImportedMapping::open_legacy(gpu, &cuda, id.len, *handle)
                .map(ImportStatus::Complete);
        }
        IpcHandleKind::Vmm(sources) | IpcHandleKind::Pool(sources, _) => sources,
    };
    let token = token.as_ref().filter(|_| is_same_host);
    let request_handles = |token, partial_mapping: Option<DeferredDrop<VmmMapping>>| {
        let first_index = partial_mapping.as_deref().map_or(0, VmmMapping::chunk_count);
        let request = HandleRequest::send(token, first_index)?;
        Ok(ImportStatus::Pending(PendingImport { request, partial_mapping }))
    };

    let (handles, partial_mapping) = match (pending, token) {
        (Some(pending), _) => match pending.request.try_receive()? {
            Some(handles) => (handles, pending.partial_mapping),
            None => return Ok(ImportStatus::Pending(pending)),
        },
        (None, Some(token)) => return request_handles(token, None),
        (None, None) => {
            let handles =
                fabric_handles.iter().map(|&(len, handle)| (len, ShareableHandle::Fabric(handle)));
            (handles.collect(), None)
        }
    };
    let Some((_, first_handle)) = handles.first() else {
        return Err(make_unmappable_error(
            "the key has no fabric handles, which another host needs",
        ));
    };
    if let IpcHandleKind::Pool(_, export_data) = key.handle {
        return ImportedMapping::open_pool(gpu, &cuda, id.len, first_handle, export_data)
            .map(ImportStatus::Complete);
    }

    let mut mapping = match partial_mapping {
        Some(mapping) => mapping,
        None => DeferredDrop::new(VmmMapping::reserve(gpu, &cuda, id.len as usize)?),
    };
    for (len, handle) in &handles {
        append_checked(&mut mapping, &Chunk::import(&cuda, handle)?, *len)?;
    }
    match (mapping.unmapped_len(), token) {
        (0, _) => Ok(ImportStatus::Complete(ImportedMapping::Vmm(mapping))),
        (_, Some(token)) => request_handles(token, Some(mapping)),
        (missing_len, None) => Err(Error::invalid(
            SUBJECT,
            format_args!(
                "the chunks are shorter than their key: key_length={}, missing={missing_len}",
                id.len
            ),
        )),
    }
}

/// Returns the error on which the caller falls back to staging.
fn make_unmappable_error(reason: impl Display) -> Error {
    Error::unsupported(SUBJECT, format_args!("the memory cannot be mapped: {reason}"))
}
