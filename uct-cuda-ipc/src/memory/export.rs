//! Creates the remote key of GPU memory from any allocator.

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex};

use cudarc::driver::sys::*;
use ucs::{Error, Result};

use super::handle_server::{ExportGuard, HandleServer};
use super::key::{AllocationId, HandleSources, IpcHandleKind, PROCESS_ID, PackedKey};
use super::pointer::{Allocation, AllocationKind};
use super::shareable::{HandleType, OpaqueHandle, ShareableHandle};
use super::vmm::Chunk;
use crate::driver::{Driver, DriverResult, read_output};
use crate::gpu::Gpu;
use crate::lock;

/// The number of fabric handles that fit in a key.
const MAX_FABRIC_HANDLES_PER_KEY: usize = 768;

/// An object that has a shareable handle.
pub enum Exportable {
    /// The physical VMM allocation that is mapped at this address range.
    Chunk { address: u64, len: u64 },
    /// A stream-ordered memory pool, by its `CUmemoryPool` handle.
    Pool(usize),
}

impl Exportable {
    /// The length of a chunk, or 0 for a pool.
    pub fn len(&self) -> u64 {
        match *self {
            Self::Chunk { len, .. } => len,
            Self::Pool(_) => 0,
        }
    }

    pub fn export(&self, cuda: &Driver, handle_type: HandleType) -> DriverResult<ShareableHandle> {
        match *self {
            Self::Chunk { address, .. } => Chunk::retain(cuda, address)?.export(handle_type),
            // SAFETY: a pool outlives its registered allocations, and the call stores a handle of the requested type.
            Self::Pool(pool) => unsafe {
                ShareableHandle::from_export(handle_type, |output, raw_type| {
                    cuda.cuMemPoolExportToShareableHandle(output, pool as _, raw_type, 0)
                })
            },
        }
    }
}

/// Exports the memory of one GPU.
pub struct Exporter {
    gpu: Arc<Gpu>,
    /// Started by the first region that needs it.
    server: Mutex<Option<Arc<HandleServer>>>,
    /// The bits of the handle types with which an export has succeeded. No other memory is published through it.
    verified_types: AtomicU32,
}

impl Exporter {
    pub fn new(gpu: Arc<Gpu>) -> Self {
        Self { gpu, server: Mutex::default(), verified_types: AtomicU32::new(0) }
    }

    /// Checks that the copy kernel can access `len` bytes at `address`, and returns their allocation.
    pub fn validate_range(&self, address: u64, len: u64) -> Result<Allocation> {
        let cuda = self.gpu.push_context()?;
        let allocation = Allocation::find(&cuda, address, len)?;
        let pointer = &allocation.pointer;
        let make_error =
            |cause: &str| Error::unsupported(format_args!("GPU memory at {address:#x}"), cause);
        if pointer.kind != AllocationKind::Managed {
            if pointer.ordinal != self.gpu.ordinal {
                return Err(make_error(&format!("the allocation is not on {}", self.gpu.name()))
                    .with_hint(format_args!("register it with cuda{}", pointer.ordinal)));
            }
            if !pointer.context.is_null() && pointer.context != self.gpu.primary_context()? {
                return Err(make_error("the allocation belongs to a context from cuCtxCreate")
                    .with_hint("allocate it in the primary context"));
            }
            if !pointer.is_accessible {
                return Err(make_error("the GPU lacks read and write access to part of the range")
                    .with_hint("call cuMemSetAccess"));
            }
        }
        // Without this attribute, `cudaMemcpy` can return before a peer sees its data. VMM memory rejects it.
        let attribute = CUpointer_attribute::CU_POINTER_ATTRIBUTE_SYNC_MEMOPS;
        // SAFETY: the value is a 32-bit flag, as the attribute requires.
        let _ = unsafe {
            cuda.cuPointerSetAttribute(std::ptr::from_ref(&1_u32).cast(), attribute, address)
        };
        Ok(allocation)
    }

    /// Returns the key of the region at `address`. If there is a guard, the key is valid until the guard is dropped.
    pub fn export(
        &self,
        allocation: &Allocation,
        address: u64,
    ) -> Result<(PackedKey, Option<ExportGuard>)> {
        let cuda = self.gpu.push_context()?;
        let (range, pointer) = (allocation.range(), &allocation.pointer);
        let mark_unshareable = |reason: &str| (IpcHandleKind::Unshareable(reason.into()), None);
        let (handle, guard) = match pointer.kind {
            AllocationKind::Device { has_legacy_handle: true } => {
                // SAFETY: the pointer is the output.
                match unsafe { read_output(|handle| cuda.cuIpcGetMemHandle(handle, range.start)) } {
                    Ok(handle) => {
                        let bytes = handle.reserved.map(|byte| byte.to_ne_bytes()[0]);
                        (IpcHandleKind::Legacy(OpaqueHandle::from_bytes(bytes)), None)
                    }
                    Err(error) => mark_unshareable(&error.to_string()),
                }
            }
            AllocationKind::Vmm if pointer.handle_types != 0 => {
                let chunks = allocation.chunks.iter().map(|chunk| Exportable::Chunk {
                    address: chunk.start,
                    len: chunk.end - chunk.start,
                });
                let (sources, guard) =
                    self.publish_handles(&cuda, pointer.handle_types, chunks.collect())?;
                (IpcHandleKind::Vmm(sources), guard)
            }
            AllocationKind::Pool(pool) if pointer.handle_types != 0 => {
                let (sources, guard) = self.publish_handles(
                    &cuda,
                    pointer.handle_types,
                    vec![Exportable::Pool(pool)],
                )?;
                // SAFETY: the pointer is the output.
                let export_data =
                    unsafe { read_output(|data| cuda.cuMemPoolExportPointer(data, range.start)) }?;
                (
                    IpcHandleKind::Pool(sources, OpaqueHandle::from_bytes(export_data.reserved)),
                    guard,
                )
            }
            AllocationKind::Vmm => {
                mark_unshareable("the VMM allocation has no shareable handle type")
            }
            AllocationKind::Pool(_) => mark_unshareable(
                "the memory pool has no shareable handle type (the default pool has none)",
            ),
            AllocationKind::Managed => mark_unshareable("managed memory has no IPC handle"),
            AllocationKind::Device { .. } | AllocationKind::Pinned | AllocationKind::Unknown => {
                mark_unshareable("the driver provides no IPC handle for the allocation")
            }
        };
        let id = AllocationId {
            process: *PROCESS_ID,
            base: range.start,
            len: range.end - range.start,
            fingerprint: allocation.fingerprint,
        };
        Ok((PackedKey { allocation: id, offset: address - range.start, handle }, guard))
    }

    /// Makes the handles of `objects` available to peers: in the key, through the handle server, or both.
    fn publish_handles(
        &self,
        cuda: &Driver,
        handle_types: u32,
        objects: Vec<Exportable>,
    ) -> Result<(HandleSources, Option<ExportGuard>)> {
        let supports = |handle_type: HandleType| handle_types & handle_type.bit() != 0;
        let mut sources = HandleSources { token: None, fabric_handles: Vec::new() };
        if supports(HandleType::Fabric) && objects.len() <= MAX_FABRIC_HANDLES_PER_KEY {
            for object in &objects {
                if let ShareableHandle::Fabric(handle) = object.export(cuda, HandleType::Fabric)? {
                    sources.fabric_handles.push((object.len(), handle));
                }
            }
            if !supports(HandleType::FileDescriptor) {
                return Ok((sources, None));
            }
        }
        let handle_type = if supports(HandleType::FileDescriptor) {
            HandleType::FileDescriptor
        } else {
            HandleType::Fabric
        };
        // A trial export reports a failure to the owner instead of to a peer. It takes over a millisecond, so it is
        // made once for each handle type. A pool is always exported, because `cuMemPoolExportPointer` requires that.
        if matches!(objects[0], Exportable::Pool(_))
            || self.verified_types.load(Ordering::Relaxed) & handle_type.bit() == 0
        {
            objects[0].export(cuda, handle_type)?;
            self.verified_types.fetch_or(handle_type.bit(), Ordering::Relaxed);
        }
        let (token, guard) = self.get_or_start_server()?.publish(handle_type, objects);
        sources.token = Some(token);
        Ok((sources, Some(guard)))
    }

    fn get_or_start_server(&self) -> Result<Arc<HandleServer>> {
        Ok(match &mut *lock(&self.server) {
            Some(server) => server.clone(),
            empty => empty.insert(Arc::new(HandleServer::start(self.gpu.clone())?)).clone(),
        })
    }
}
