//! The CUDA implementation of the vendor-neutral [`Accelerator`] trait.
//!
//! An `IndirectCopy` is a kernel that reads its addresses and length from a descriptor in memory when it runs.

use std::os::fd::{FromRawFd, OwnedFd};
use std::sync::{Arc, OnceLock};

use cudarc::driver::sys::CUdevice_attribute::*;
use cudarc::driver::sys::CUstreamBatchMemOpType_enum::*;
use cudarc::driver::sys::*;
use ucs::{Context, Error, Result};
use uct_core::MemoryType;
use uct_core::provider::{
    Accelerator, Direction, DmaBuf, Fabric, GpuIdentity, GpuResource, PointerAttributes,
    ResourceRequest, RmaDescriptor, Stream, StreamCommand, StreamState,
};

use crate::discovery::{self, GpuId};
use crate::driver::{Driver, is_complete, read_output};
use crate::gpu::Gpu;
use crate::kernel::Kernels;
use crate::memory::pinned::{HostRegistration, PinnedBuffer};
use crate::memory::pointer::{AllocationKind, PointerInfo};
use crate::memory::vmm::BounceMemory;
use crate::partition::{CopyPartitioner, StridedCopy, WorkItem};
use crate::settings::Config;
use crate::stream::{MemOpBatch, OwnedEvent, OwnedStream};

pub struct CudaAccelerator {
    config: Config,
    driver: Arc<Driver>,
    /// Created on first use, because it initializes CUDA.
    devices: OnceLock<Result<Vec<DeviceState>>>,
}

/// The accelerator's state for one GPU.
struct DeviceState {
    gpu: Arc<Gpu>,
    /// The flags of every wait-value operation.
    wait_flags: u32,
    /// The stream of [`Accelerator::copy`].
    copy_stream: OnceLock<Result<OwnedStream>>,
    kernels: OnceLock<Result<Arc<Kernels>>>,
}

impl DeviceState {
    fn new(gpu: Arc<Gpu>) -> Self {
        // If the GPU can reorder a NIC's writes, a wait must flush the writes that preceded the awaited one.
        let can_flush = gpu.has_feature(CU_DEVICE_ATTRIBUTE_CAN_FLUSH_REMOTE_WRITES);
        let wait_flags =
            if can_flush { CUstreamWaitValue_flags::CU_STREAM_WAIT_VALUE_FLUSH as u32 } else { 0 };
        Self { gpu, wait_flags, copy_stream: OnceLock::new(), kernels: OnceLock::new() }
    }

    fn load_kernels(&self) -> Result<&Arc<Kernels>> {
        self.kernels.get_or_init(|| Kernels::get_or_load(&self.gpu)).as_ref().map_err(Error::clone)
    }
}

/// Work items in pinned memory that can be launched any number of times.
struct CopyPlan {
    kernels: Arc<Kernels>,
    items: PinnedBuffer,
    item_count: u32,
}

impl CopyPlan {
    fn new(device: &DeviceState, descriptors: &[RmaDescriptor]) -> Result<Self> {
        let kernels = device.load_kernels()?.clone();
        let (partitioner, mut items) = (CopyPartitioner::new(descriptors), Vec::new());
        for descriptor in descriptors.iter().filter(|descriptor| descriptor.len > 0) {
            partitioner
                .split_copy(&StridedCopy::new(descriptor, Direction::Put), |item| items.push(item));
        }
        let item_count = u32::try_from(items.len())
            .context(format_args!("copy plan with item_count={}", items.len()))?;
        let buffer = PinnedBuffer::allocate(&device.gpu, size_of_val(&items[..]))?;
        // SAFETY: the new buffer is aligned for work items, and has space for all of them.
        unsafe {
            (buffer.address() as *mut WorkItem)
                .copy_from_nonoverlapping(items.as_ptr(), items.len())
        };
        Ok(Self { kernels, items: buffer, item_count })
    }
}

fn wrap_resource<T: Send + Sync + 'static>(
    owner: T,
    get_handle: impl FnOnce(&T) -> usize,
) -> GpuResource {
    let owner = Box::new(owner);
    GpuResource { handle: get_handle(&owner), owner }
}

fn find_by_ordinal<T>(gpus: &[T], ordinal: u32) -> Result<&T> {
    gpus.get(ordinal as usize).ok_or_else(|| {
        Error::invalid(
            format_args!("GPU {ordinal}"),
            format_args!("no such GPU: visible_count={}", gpus.len()),
        )
    })
}

impl CudaAccelerator {
    pub fn open(config: Config) -> Result<Self> {
        Ok(Self { driver: config.load_driver()?, config, devices: OnceLock::new() })
    }

    /// Initializes CUDA if necessary, and returns the state of a GPU.
    fn open_device(&self, ordinal: u32) -> Result<&DeviceState> {
        let open_all =
            || Ok(Gpu::open_all(&self.driver)?.into_iter().map(DeviceState::new).collect());
        find_by_ordinal(self.devices.get_or_init(open_all).as_ref().map_err(Error::clone)?, ordinal)
    }

    /// Identifies a GPU without initializing CUDA.
    fn find_gpu_id(&self, ordinal: u32) -> Result<GpuId> {
        Ok(find_by_ordinal(&discovery::list_gpus(&self.driver, &self.config)?, ordinal)?.id.clone())
    }
}

// SAFETY: every address and length that this reports comes from the driver.
unsafe impl Accelerator for CudaAccelerator {
    fn query_pointer(&self, address: usize) -> PointerAttributes {
        let host = PointerAttributes::default();
        match PointerInfo::query(&self.driver, address as u64) {
            Err(_) | Ok(PointerInfo { kind: AllocationKind::Unknown, .. }) => host,
            Ok(PointerInfo { kind: AllocationKind::Pinned, ordinal, .. }) => {
                PointerAttributes { pinned: true, device: ordinal as u32, ..host }
            }
            Ok(pointer) => PointerAttributes {
                memory: MemoryType::Gpu,
                device: pointer.ordinal as u32,
                pinned: false,
                shareable: pointer.is_shareable(),
            },
        }
    }

    fn current_device(&self) -> Option<u32> {
        // SAFETY: the only argument is the output.
        unsafe { read_output(|device| self.driver.cuCtxGetDevice(device)) }
            .ok()
            .map(|device| device as u32)
    }

    fn identity(&self, device: u32) -> Result<GpuIdentity> {
        let GpuId { uuid, pci_address } = self.find_gpu_id(device)?;
        Ok(GpuIdentity { uuid, pci_address })
    }

    fn fabric(&self, device: u32) -> Result<Fabric> {
        let id = self.find_gpu_id(device)?;
        self.config.open_nvml()?.query_fabric(&id)
    }

    unsafe fn copy(&self, target: usize, source: usize, len: usize) -> Result<()> {
        let mut operands = [target, source].into_iter().map(|address| self.query_pointer(address));
        let Some(gpu_operand) = operands.find(|operand| operand.memory == MemoryType::Gpu) else {
            // SAFETY: both ranges are host memory, and are valid for `len` bytes as `Accelerator::copy` requires.
            unsafe { ucs::copy(source as *const u8, target as *mut u8, len) };
            return Ok(());
        };
        let DeviceState { gpu, copy_stream, .. } = self.open_device(gpu_operand.device)?;
        let stream = copy_stream
            .get_or_init(|| Ok(OwnedStream::new(gpu)?))
            .as_ref()
            .map_err(Error::clone)?;
        let cuda = gpu.push_context()?;
        // SAFETY: both ranges are valid until this call returns, which is after the copy has finished.
        unsafe {
            cuda.cuMemcpyAsync(target as u64, source as u64, len, stream.handle())?;
            Ok(cuda.cuStreamSynchronize(stream.handle())?)
        }
    }

    fn export_dmabuf(&self, address: usize, len: usize) -> Result<DmaBuf> {
        let gpu = &self.open_device(self.query_pointer(address).device)?.gpu;
        if !gpu.has_feature(CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED) {
            return Err(Error::unsupported(
                gpu.name(),
                "the driver does not support dma-buf export",
            )
            .with_hint("use NVIDIA's open kernel modules"));
        }
        let page_size = rustix::param::page_size();
        let offset = address % page_size;
        let aligned_address = (address - offset) as u64;
        let aligned_len = offset.saturating_add(len).div_ceil(page_size).saturating_mul(page_size);
        let cuda = gpu.push_context()?;
        let handle_type = CUmemRangeHandleType::CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD;
        // SAFETY: the driver validates the range, and stores a new file descriptor that the caller owns.
        let fd = unsafe {
            OwnedFd::from_raw_fd(read_output(|fd: *mut i32| {
                cuda.cuMemGetHandleForAddressRange(
                    fd.cast(),
                    aligned_address,
                    aligned_len,
                    handle_type,
                    0,
                )
            })?)
        };
        rustix::io::fcntl_setfd(&fd, rustix::io::FdFlags::CLOEXEC)
            .context("setting FD_CLOEXEC on a dma-buf")?;
        Ok(DmaBuf { fd, offset: offset as u64 })
    }

    unsafe fn create_resource(
        &self,
        device: u32,
        request: ResourceRequest<'_>,
    ) -> Result<GpuResource> {
        let device = self.open_device(device)?;
        let gpu = &device.gpu;
        Ok(match request {
            ResourceRequest::Memory(len) => {
                wrap_resource(BounceMemory::allocate(gpu, len)?, BounceMemory::address)
            }
            ResourceRequest::PinnedMemory(len) => {
                wrap_resource(PinnedBuffer::allocate(gpu, len)?, PinnedBuffer::address)
            }
            ResourceRequest::Pin { address, len } => {
                // SAFETY: the memory outlives the result, as `create_resource` requires.
                wrap_resource(unsafe { HostRegistration::new(gpu, address, len) }?, |_| address)
            }
            ResourceRequest::Stream => {
                wrap_resource(OwnedStream::new(gpu)?, |stream| stream.handle() as usize)
            }
            ResourceRequest::Event => wrap_resource(OwnedEvent::new(gpu)?, |event| event.handle),
            ResourceRequest::CopyPlan(descriptors) => {
                // SAFETY: the descriptors are readable during this call, as `create_resource` requires.
                let plan = CopyPlan::new(device, unsafe { descriptors.get() })?;
                wrap_resource(Arc::new(plan), |plan| Arc::as_ptr(plan) as usize)
            }
        })
    }

    unsafe fn enqueue(&self, stream: Stream, commands: &[StreamCommand]) -> Result<()> {
        let device = self.open_device(stream.device)?;
        let (cuda, stream) = (device.gpu.push_context()?, stream.handle as CUstream);
        let (mut mem_ops, limit) =
            (MemOpBatch::new(&cuda, stream), self.config.multiprocessor_limit);
        for &command in commands {
            if !matches!(
                command,
                StreamCommand::WriteValue { .. } | StreamCommand::WaitValue { .. }
            ) {
                mem_ops.submit()?;
            }
            // SAFETY: the stream is live, and everything that a command names stays valid until it has run, as
            // `enqueue` requires. The handle of a copy plan is the address of its `CopyPlan`.
            unsafe {
                match command {
                    StreamCommand::Copy { to, from, len } => {
                        cuda.cuMemcpyAsync(to as u64, from as u64, len, stream)
                    }
                    StreamCommand::CopyPlan(plan) => match &*(plan as *const CopyPlan) {
                        CopyPlan { item_count: 0, .. } => Ok(()),
                        CopyPlan { kernels, items, item_count } => kernels.launch_copy(
                            &cuda,
                            stream,
                            items.address() as _,
                            *item_count,
                            limit,
                        ),
                    },
                    // An empty copy only loads the kernels.
                    StreamCommand::IndirectCopy { descriptor, max_len } => {
                        match device.load_kernels()? {
                            _ if max_len == 0 => Ok(()),
                            kernels => kernels
                                .launch_indirect_copy(&cuda, stream, descriptor, max_len, limit),
                        }
                    }
                    StreamCommand::WriteValue { address, value } => {
                        mem_ops.push(CU_STREAM_MEM_OP_WRITE_VALUE_64, address, value, 0)
                    }
                    StreamCommand::WaitValue { address, value } => mem_ops.push(
                        CU_STREAM_MEM_OP_WAIT_VALUE_64,
                        address,
                        value,
                        device.wait_flags,
                    ),
                    StreamCommand::RecordEvent(event) => {
                        cuda.cuEventRecord(event as CUevent, stream)
                    }
                    StreamCommand::WaitEvent(event) => {
                        cuda.cuStreamWaitEvent(stream, event as CUevent, 0)
                    }
                }
            }?;
        }
        Ok(mem_ops.submit()?)
    }

    unsafe fn query_stream(&self, stream: Stream) -> Result<StreamState> {
        // SAFETY: the stream is live, as `query_stream` requires.
        unsafe {
            // `cuStreamQuery` would invalidate a capture.
            if self.is_capturing(stream)? {
                return Ok(StreamState::Capturing);
            }
            let cuda = self.open_device(stream.device)?.gpu.push_context()?;
            let is_idle = is_complete(cuda.cuStreamQuery(stream.handle as CUstream))?;
            Ok(if is_idle { StreamState::Idle } else { StreamState::Busy })
        }
    }

    unsafe fn is_capturing(&self, stream: Stream) -> Result<bool> {
        let cuda = self.open_device(stream.device)?.gpu.push_context()?;
        // SAFETY: the stream is live. The status is read as an integer, since a newer driver may add values.
        let status = unsafe {
            read_output(|status: *mut u32| {
                cuda.cuStreamIsCapturing(stream.handle as CUstream, status.cast())
            })
        }?;
        Ok(status != 0)
    }

    unsafe fn query_event(&self, device: u32, event: usize) -> Result<bool> {
        let cuda = self.open_device(device)?.gpu.push_context()?;
        // SAFETY: the event is live, as `query_event` requires.
        Ok(is_complete(unsafe { cuda.cuEventQuery(event as CUevent) })?)
    }

    fn release_idle_memory(&self) {
        crate::memory::release_idle_memory();
    }
}
