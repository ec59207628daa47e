//! The memory domain of one GPU.
//!
//! The *notes* of a GPU are the human-readable lines that `uct_info` prints for it.

use std::sync::{Arc, OnceLock};

use ucs::{Error, Result};
use uct_core::provider::{
    Device, Domain, InterfaceOptions, OpenInterface, Provider, Registered, Registration,
};
use uct_core::{Access, MemoryType};

use crate::CudaIpc;
use crate::discovery::{self, GpuInfo, format_device_name};
use crate::driver::Driver;
use crate::gpu::Gpu;
use crate::kernel::Kernels;
use crate::memory::export::Exporter;
use crate::memory::pinned::HostRegistration;
use crate::memory::vmm::{BounceMemory, VmmMapping};
use crate::memory::{self, key};
use crate::settings::Config;
use crate::transport::{CAPABILITIES, GpuInterface};

/// The local key of a region in host memory.
pub const HOST_LOCAL_KEY: u32 = 2;
const GPU_LOCAL_KEY: u32 = 1;

/// Describes the transport on the GPU with this ordinal.
pub fn describe_device(ordinal: usize, gpu: &GpuInfo) -> Device {
    let mut notes =
        format!("model: {}\nUUID: {}\nPCI address: {}", gpu.model, gpu.id, gpu.id.pci_address);
    if !gpu.is_id_certain {
        notes += "\nordinal: estimated (CUDA is not initialized, and may order or partition the GPUs differently)";
    }
    Device {
        transport: CudaIpc::NAME.into(),
        name: format_device_name(ordinal),
        domain: format_device_name(ordinal),
        capabilities: CAPABILITIES,
        unusable: explain_missing_feature(gpu),
        notes,
        ..Device::default()
    }
}

fn explain_missing_feature(gpu: &GpuInfo) -> Option<String> {
    gpu.missing_feature.map(|feature| format!("the {} does not support {feature}", gpu.model))
}

/// The state that a domain shares with its interfaces. It initializes CUDA on first use.
pub struct DomainState {
    pub driver: Arc<Driver>,
    pub ordinal: usize,
    /// The GPU as it was listed when the domain was opened.
    pub info: GpuInfo,
    active: OnceLock<Result<Arc<ActiveGpu>>>,
}

/// The part of a domain that needs an initialized driver.
pub struct ActiveGpu {
    pub gpu: Arc<Gpu>,
    /// Every GPU that is visible to this process.
    pub visible_gpus: Vec<Arc<Gpu>>,
    exporter: Exporter,
    kernels: OnceLock<Result<Arc<Kernels>>>,
}

impl DomainState {
    /// The device name in `uct_info` and in settings.
    pub fn name(&self) -> String {
        format_device_name(self.ordinal)
    }

    /// Initializes CUDA if necessary, and returns the domain's GPU. This creates no context.
    pub fn activate(&self) -> Result<&Arc<ActiveGpu>> {
        let open_gpu = || {
            let visible_gpus = Gpu::open_all(&self.driver)?;
            let gpu = visible_gpus.get(self.ordinal).cloned();
            let gpu =
                gpu.ok_or_else(|| make_no_such_gpu_error(&self.name(), visible_gpus.len()))?;
            if let Some(cause) = explain_missing_feature(&gpu.info) {
                return Err(Error::unavailable(self.name(), cause));
            }
            let exporter = Exporter::new(gpu.clone());
            Ok(Arc::new(ActiveGpu { gpu, visible_gpus, exporter, kernels: OnceLock::new() }))
        };
        self.active.get_or_init(open_gpu).as_ref().map_err(Error::clone)
    }
}

fn make_no_such_gpu_error(name: &str, visible_count: usize) -> Error {
    Error::unavailable(name, format_args!("no such GPU: visible_count={visible_count}"))
}

impl ActiveGpu {
    /// Loads the kernels unless that has been tried. Loading waits for all running kernels.
    pub fn load_kernels(&self) -> &Result<Arc<Kernels>> {
        self.kernels.get_or_init(|| {
            Kernels::get_or_load(&self.gpu).inspect_err(|error| {
                tracing::warn!("cuda_ipc is slower or unavailable on {}: {error}", self.gpu.name());
            })
        })
    }

    /// Returns the result of [`load_kernels`](Self::load_kernels) if that needs no loading.
    pub fn find_loaded_kernels(&self) -> Option<&Result<Arc<Kernels>>> {
        if self.kernels.get().is_none() {
            _ = self.kernels.set(Ok(Kernels::find_loaded(&self.gpu)?));
        }
        self.kernels.get()
    }

    /// Registers GPU memory. `backing` owns that memory if the domain allocated it.
    fn register_memory(
        &self,
        address: usize,
        len: usize,
        access: Access,
        backing: Option<VmmMapping>,
    ) -> Result<Registered> {
        let allocation = self.exporter.validate_range(address as u64, len as u64)?;
        // By the first transfer, a kernel of the program may be waiting for that transfer, so the module is loaded
        // now. Bounce buffers are the exception, because they are registered inside progress calls.
        if !BounceMemory::is_allocated_at(allocation.range().start) {
            self.load_kernels();
        }
        let (packed, export_guard) = if access.is_remote() {
            let (key, export_guard) = self.exporter.export(&allocation, address as u64)?;
            (key::FORMAT.encode(&key), export_guard)
        } else {
            (Vec::new(), None)
        };
        // The tuple's order withdraws the export before the memory is freed.
        let owner = Box::new((export_guard, backing));
        Ok(Registered { address, local_key: GPU_LOCAL_KEY, packed, owner })
    }
}

/// Opening a domain or an interface does not initialize CUDA. The first region or endpoint does.
pub struct GpuDomain {
    state: Arc<DomainState>,
}

impl GpuDomain {
    pub fn open(name: &str, config: &Config) -> Result<Self> {
        let driver = config.load_driver()?;
        let mut gpus = discovery::list_gpus(&driver, config)?;
        let ordinal = (0..gpus.len()).find(|&ordinal| format_device_name(ordinal) == name);
        let ordinal = ordinal.ok_or_else(|| make_no_such_gpu_error(name, gpus.len()))?;
        let info = gpus.swap_remove(ordinal);
        Ok(Self { state: Arc::new(DomainState { driver, ordinal, info, active: OnceLock::new() }) })
    }
}

// SAFETY: the result of `allocate` owns its memory, and the driver keeps that memory while any peer maps it.
unsafe impl Domain for GpuDomain {
    fn open_interface(&self, options: &InterfaceOptions<'_>) -> Result<OpenInterface> {
        let config = Config::read(options.settings)?;
        Ok(OpenInterface::new(GpuInterface::open(self.state.clone(), config, options.secret)?))
    }

    unsafe fn register(&self, registration: &Registration<'_>) -> Result<Registered> {
        let &Registration { address, len, access, .. } = registration;
        let active = self.state.activate()?;
        match registration.memory {
            MemoryType::Gpu => active.register_memory(address, len, access, None),
            MemoryType::Host => {
                // SAFETY: the memory stays valid until the result is dropped, as `Domain::register` requires.
                let owner = Box::new(unsafe { HostRegistration::new(&active.gpu, address, len) }?);
                Ok(Registered { address, local_key: HOST_LOCAL_KEY, packed: Vec::new(), owner })
            }
        }
    }

    fn allocate(&self, len: usize, memory: MemoryType, access: Access) -> Result<Registered> {
        if memory != MemoryType::Gpu {
            return Err(Error::unsupported(self.state.name(), "cannot allocate host memory"));
        }
        let active = self.state.activate()?;
        // Idle mappings may hold the missing memory. Closing them waits for all GPU work, so it is the last resort.
        let backing = VmmMapping::allocate(&active.gpu, len).or_else(|_| {
            memory::release_idle_memory();
            VmmMapping::allocate(&active.gpu, len)
        })?;
        active.register_memory(backing.base() as usize, len, access, Some(backing))
    }
}

impl Drop for GpuDomain {
    fn drop(&mut self) {
        if self.state.active.get().is_some() {
            memory::release_idle_memory();
        }
    }
}
