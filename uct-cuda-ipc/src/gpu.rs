//! The GPUs of an initialized driver, and their primary contexts.

use std::marker::PhantomData;
use std::ops::Deref;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, OnceLock};

use cudarc::driver::sys::CUdevice_attribute::*;
use cudarc::driver::sys::*;
use ucs::ForkGeneration;

use crate::discovery::{GpuId, GpuInfo, format_device_name};
use crate::driver::{Driver, DriverResult, read_output, read_string};

/// The features that the transport needs, with their names in error messages.
const REQUIRED_FEATURES: [(CUdevice_attribute, &str); 2] = [
    (CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING, "unified addressing"),
    (CU_DEVICE_ATTRIBUTE_CAN_USE_64_BIT_STREAM_MEM_OPS, "64-bit stream memory operations"),
];

/// The fork generation in which this crate initialized the driver, or 0. No other memory is published through it.
static INITIALIZED_GENERATION: AtomicU32 = AtomicU32::new(0);

/// Returns whether this process, and not just its parent, has opened a [`Gpu`].
pub fn is_opened_in_this_process() -> bool {
    INITIALIZED_GENERATION.load(Ordering::Relaxed) == ForkGeneration::current().to_bits()
}

/// One GPU. Its primary context is retained on first use.
pub struct Gpu {
    pub driver: Arc<Driver>,
    pub ordinal: CUdevice,
    pub info: GpuInfo,
    /// The shareable handle types of new allocations, once a trial allocation has determined them.
    pub handle_types: OnceLock<u32>,
    context: OnceLock<usize>,
}

impl Gpu {
    /// Initializes the driver, and returns every visible GPU by ordinal.
    pub fn open_all(driver: &Arc<Driver>) -> ucs::Result<Vec<Arc<Self>>> {
        driver.initialize()?;
        INITIALIZED_GENERATION.store(ForkGeneration::current().to_bits(), Ordering::Relaxed);
        // SAFETY: the only argument is the output.
        let count = unsafe { read_output(|count| driver.cuDeviceGetCount(count)) }?;
        (0..count).map(|ordinal| Ok(Arc::new(Self::open(driver, ordinal)?))).collect()
    }

    fn open(driver: &Arc<Driver>, ordinal: i32) -> DriverResult<Self> {
        // SAFETY: each pointer is an output, and each string buffer has the capacity that is passed with it.
        let (ordinal, uuid, pci_address, model) = unsafe {
            let ordinal = read_output(|device| driver.cuDeviceGet(device, ordinal))?;
            (
                ordinal,
                read_output(|uuid| driver.cuDeviceGetUuid_v2(uuid, ordinal))?,
                read_string(|buffer, len| driver.cuDeviceGetPCIBusId(buffer, len.into(), ordinal))?,
                read_string(|buffer, len| driver.cuDeviceGetName(buffer, len.into(), ordinal))?,
            )
        };
        let id = GpuId {
            uuid: uuid.bytes.map(|byte| byte.to_ne_bytes()[0]),
            pci_address: pci_address.to_ascii_lowercase(),
        };
        let mut gpu = Self {
            driver: driver.clone(),
            ordinal,
            info: GpuInfo { id, model, is_id_certain: true, missing_feature: None },
            handle_types: OnceLock::new(),
            context: OnceLock::new(),
        };
        let missing = REQUIRED_FEATURES.into_iter().find(|&(feature, _)| !gpu.has_feature(feature));
        gpu.info.missing_feature = missing.map(|(_, name)| name);
        Ok(gpu)
    }

    /// The device name in `uct_info` and in settings.
    pub fn name(&self) -> String {
        format_device_name(self.ordinal as usize)
    }

    /// Returns whether a boolean attribute is set. An attribute that the driver does not know counts as unset.
    pub fn has_feature(&self, feature: CUdevice_attribute) -> bool {
        // SAFETY: the pointer is the output.
        unsafe {
            read_output(|value| self.driver.cuDeviceGetAttribute(value, feature, self.ordinal))
        }
        .is_ok_and(|value| value != 0)
    }

    /// Returns whether this GPU can map the memory of `peer`.
    pub fn can_access_peer(&self, peer: &Self) -> bool {
        // SAFETY: the pointer is the output.
        unsafe {
            read_output(|value| {
                self.driver.cuDeviceCanAccessPeer(value, self.ordinal, peer.ordinal)
            })
        }
        .is_ok_and(|value| value != 0)
    }

    /// This GPU as a location in the VMM and memory pool calls.
    pub fn location(&self) -> CUmemLocation {
        CUmemLocation { type_: CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE, id: self.ordinal }
    }

    /// The descriptor that grants this GPU read and write access.
    pub fn read_write_access(&self) -> CUmemAccessDesc {
        let flags = CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
        CUmemAccessDesc { location: self.location(), flags }
    }

    /// Returns whether any code in this process has created the primary context.
    pub fn has_primary_context(&self) -> DriverResult<bool> {
        // SAFETY: both pointers are outputs.
        unsafe {
            read_output(|is_active| {
                self.driver.cuDevicePrimaryCtxGetState(self.ordinal, &mut 0, is_active)
            })
        }
        .map(|is_active| is_active != 0)
    }

    /// Returns the primary context, which the CUDA runtime also uses. The first call retains it.
    pub fn primary_context(&self) -> DriverResult<CUcontext> {
        if let Some(&context) = self.context.get() {
            return Ok(context as CUcontext);
        }
        // SAFETY: the reference taken here is released on drop, or at once if another thread stored one first.
        unsafe {
            let context =
                read_output(|context| self.driver.cuDevicePrimaryCtxRetain(context, self.ordinal))?;
            if self.context.set(context as usize).is_err() {
                self.driver.cuDevicePrimaryCtxRelease_v2(self.ordinal)?;
            }
            Ok(context)
        }
    }

    /// Makes the primary context current on this thread until the guard is dropped.
    pub fn push_context(&self) -> DriverResult<ContextGuard<'_>> {
        let mut capture_mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the context is retained, and dropping the guard reverses both calls.
        unsafe {
            self.driver.cuCtxPushCurrent_v2(self.primary_context()?)?;
            // In the default mode, an allocation or a wait would invalidate a graph capture on any thread.
            let _ = self.driver.cuThreadExchangeStreamCaptureMode(&mut capture_mode);
        }
        Ok(ContextGuard { driver: &self.driver, capture_mode, not_send: PhantomData })
    }

    /// Runs the calls that release a resource. They fail only if the context is gone, and the resource with it.
    pub fn release_resource(&self, calls: impl FnOnce(&Driver) -> DriverResult) {
        if let Err(error) = self.push_context().and_then(|cuda| calls(&cuda)) {
            tracing::debug!(%error, "cannot release a CUDA resource");
        }
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        if self.context.get().is_some() {
            // SAFETY: `primary_context` took this reference.
            let _ = unsafe { self.driver.cuDevicePrimaryCtxRelease_v2(self.ordinal) };
        }
    }
}

/// The driver, with a context current. Dropping the guard restores the thread's context and capture mode.
pub struct ContextGuard<'a> {
    driver: &'a Driver,
    /// The thread's previous mode.
    capture_mode: CUstreamCaptureMode,
    not_send: PhantomData<*const ()>,
}

impl Deref for ContextGuard<'_> {
    type Target = Driver;

    fn deref(&self) -> &Driver {
        self.driver
    }
}

impl Drop for ContextGuard<'_> {
    fn drop(&mut self) {
        // SAFETY: this thread pushed the context in `push_context`, since the guard is not `Send`.
        unsafe {
            let _ = self.driver.cuThreadExchangeStreamCaptureMode(&mut self.capture_mode);
            let _ = self.driver.cuCtxPopCurrent_v2(&mut std::ptr::null_mut());
        }
    }
}
