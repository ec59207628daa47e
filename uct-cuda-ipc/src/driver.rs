//! The CUDA driver API, loaded at run time.
//!
//! The types, constants and signatures come from `cudarc`. The calls go through this module's own function table,
//! because `cudarc` panics on a missing library or symbol, prefers the toolkit's stub to the driver, and transmutes
//! every status to a Rust enum.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::fmt;
use std::mem::{ManuallyDrop, MaybeUninit};

use cudarc::driver::sys::{self, *};
use libloading::Library;
use ucs::{Context, Error, ErrorKind, Result};

/// The oldest driver version that has every function below and accepts the embedded PTX.
const MIN_DRIVER_VERSION: c_int = 12_000;

/// The hint for a driver that reports no usable GPU.
pub const NO_GPU_HINT: &str = "check `nvidia-smi` and CUDA_VISIBLE_DEVICES";

/// A failed driver call.
#[derive(Clone, Copy, Debug)]
pub struct DriverError {
    function: &'static str,
    code: u32,
    description: &'static CStr,
}

impl DriverError {
    /// Returns whether the driver returned `code`.
    pub fn has_code(&self, code: CUresult) -> bool {
        self.code == code as u32
    }
}

impl fmt::Display for DriverError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let description = self.description.to_string_lossy();
        write!(f, "{}: {description} (CUDA error {})", self.function, self.code)
    }
}

impl std::error::Error for DriverError {}

impl From<DriverError> for Error {
    fn from(error: DriverError) -> Self {
        Self::from_message(ErrorKind::Failed, error.to_string())
    }
}

/// The result of one or more driver calls.
pub type DriverResult<T = ()> = std::result::Result<T, DriverError>;

/// Converts the result of `cuStreamQuery` or `cuEventQuery` to whether the work is complete.
pub fn is_complete(query_result: DriverResult) -> DriverResult<bool> {
    match query_result {
        Err(error) if error.has_code(CUresult::CUDA_ERROR_NOT_READY) => Ok(false),
        result => result.map(|()| true),
    }
}

/// Makes a driver call that has one output parameter, and returns that output.
///
/// # Safety
/// Whenever `call` succeeds, it has written a valid `T` through its pointer.
pub unsafe fn read_output<T>(call: impl FnOnce(*mut T) -> DriverResult) -> DriverResult<T> {
    let mut value = MaybeUninit::uninit();
    call(value.as_mut_ptr())?;
    // SAFETY: `call` succeeded, so it has initialized `value`.
    Ok(unsafe { value.assume_init() })
}

/// Makes a call that writes a C string into a buffer of the given capacity, and returns that string.
pub fn read_string<E>(
    call: impl FnOnce(*mut c_char, u16) -> std::result::Result<(), E>,
) -> std::result::Result<String, E> {
    let mut buffer = [0_u8; 256];
    call(buffer.as_mut_ptr().cast(), buffer.len() as u16 - 1)?;
    Ok(CStr::from_bytes_until_nul(&buffer).unwrap_or_default().to_string_lossy().into_owned())
}

macro_rules! declare_driver_api {
    ($($name:ident($($argument:ident: $type:ty),*);)*) => {
        /// The driver's entry points. The library is never unloaded.
        #[allow(non_snake_case)]
        pub struct Driver {
            cuGetErrorString: unsafe extern "C" fn(u32, *mut *const c_char) -> u32,
            $($name: unsafe extern "C" fn($($type),*) -> u32,)*
        }

        #[allow(non_snake_case, clippy::too_many_arguments)]
        impl Driver {
            fn resolve_symbols(library: &Library) -> Result<Self> {
                $(const _: unsafe fn($($type),*) -> CUresult = sys::$name;)*
                // SAFETY: the constants above check each signature against the one generated from `cuda.h`.
                unsafe {
                    Ok(Self {
                        cuGetErrorString: find_symbol(library, "cuGetErrorString")?,
                        $($name: find_symbol(library, stringify!($name))?,)*
                    })
                }
            }

            $(pub unsafe fn $name(&self, $($argument: $type),*) -> DriverResult {
                // SAFETY: this method has the preconditions that `cuda.h` documents for the function.
                match unsafe { (self.$name)($($argument),*) } {
                    0 => Ok(()),
                    code => Err(self.describe_error(stringify!($name), code)),
                }
            })*
        }
    };
}

declare_driver_api! {
    cuInit(flags: c_uint);
    cuDriverGetVersion(version: *mut c_int);
    cuDeviceGetCount(count: *mut c_int);
    cuDeviceGet(device: *mut CUdevice, ordinal: c_int);
    cuDeviceGetName(name: *mut c_char, len: c_int, device: CUdevice);
    cuDeviceGetPCIBusId(bus_id: *mut c_char, len: c_int, device: CUdevice);
    cuDeviceGetUuid_v2(uuid: *mut CUuuid, device: CUdevice);
    cuDeviceGetAttribute(value: *mut c_int, attribute: CUdevice_attribute, device: CUdevice);
    cuDeviceCanAccessPeer(can_access: *mut c_int, device: CUdevice, peer: CUdevice);

    cuDevicePrimaryCtxRetain(context: *mut CUcontext, device: CUdevice);
    cuDevicePrimaryCtxRelease_v2(device: CUdevice);
    cuDevicePrimaryCtxGetState(device: CUdevice, flags: *mut c_uint, is_active: *mut c_int);
    cuCtxPushCurrent_v2(context: CUcontext);
    cuCtxPopCurrent_v2(context: *mut CUcontext);
    cuCtxGetDevice(device: *mut CUdevice);
    cuCtxEnablePeerAccess(peer: CUcontext, flags: c_uint);
    cuCtxGetStreamPriorityRange(least: *mut c_int, greatest: *mut c_int);
    cuThreadExchangeStreamCaptureMode(mode: *mut CUstreamCaptureMode);

    cuPointerGetAttributes(count: c_uint, attributes: *mut CUpointer_attribute, values: *mut *mut c_void, address: CUdeviceptr);
    cuPointerSetAttribute(value: *const c_void, attribute: CUpointer_attribute, address: CUdeviceptr);
    cuMemGetAddressRange_v2(base: *mut CUdeviceptr, len: *mut usize, address: CUdeviceptr);
    cuMemGetHandleForAddressRange(handle: *mut c_void, address: CUdeviceptr, len: usize, handle_type: CUmemRangeHandleType, flags: u64);
    cuMemFree_v2(base: CUdeviceptr);
    cuMemHostAlloc(base: *mut *mut c_void, len: usize, flags: c_uint);
    cuMemFreeHost(base: *mut c_void);
    cuMemHostRegister_v2(base: *mut c_void, len: usize, flags: c_uint);
    cuMemHostUnregister(base: *mut c_void);

    cuIpcGetMemHandle(handle: *mut CUipcMemHandle, base: CUdeviceptr);
    cuIpcOpenMemHandle_v2(base: *mut CUdeviceptr, handle: CUipcMemHandle, flags: c_uint);
    cuIpcCloseMemHandle(base: CUdeviceptr);

    cuMemGetAllocationGranularity(granularity: *mut usize, properties: *const CUmemAllocationProp, option: CUmemAllocationGranularity_flags);
    cuMemCreate(handle: *mut CUmemGenericAllocationHandle, len: usize, properties: *const CUmemAllocationProp, flags: u64);
    cuMemRetainAllocationHandle(handle: *mut CUmemGenericAllocationHandle, address: *mut c_void);
    cuMemRelease(handle: CUmemGenericAllocationHandle);
    cuMemAddressReserve(base: *mut CUdeviceptr, len: usize, alignment: usize, hint: CUdeviceptr, flags: u64);
    cuMemAddressFree(base: CUdeviceptr, len: usize);
    cuMemMap(address: CUdeviceptr, len: usize, offset: usize, handle: CUmemGenericAllocationHandle, flags: u64);
    cuMemUnmap(address: CUdeviceptr, len: usize);
    cuMemSetAccess(address: CUdeviceptr, len: usize, access: *const CUmemAccessDesc, count: usize);
    cuMemExportToShareableHandle(shareable: *mut c_void, handle: CUmemGenericAllocationHandle, handle_type: CUmemAllocationHandleType, flags: u64);
    cuMemImportFromShareableHandle(handle: *mut CUmemGenericAllocationHandle, shareable: *mut c_void, handle_type: CUmemAllocationHandleType);

    cuMemPoolExportToShareableHandle(shareable: *mut c_void, pool: CUmemoryPool, handle_type: CUmemAllocationHandleType, flags: u64);
    cuMemPoolImportFromShareableHandle(pool: *mut CUmemoryPool, shareable: *mut c_void, handle_type: CUmemAllocationHandleType, flags: u64);
    cuMemPoolExportPointer(export_data: *mut CUmemPoolPtrExportData, base: CUdeviceptr);
    cuMemPoolImportPointer(base: *mut CUdeviceptr, pool: CUmemoryPool, export_data: *mut CUmemPoolPtrExportData);
    cuMemPoolSetAccess(pool: CUmemoryPool, access: *const CUmemAccessDesc, count: usize);
    cuMemPoolDestroy(pool: CUmemoryPool);

    cuStreamCreateWithPriority(stream: *mut CUstream, flags: c_uint, priority: c_int);
    cuStreamDestroy_v2(stream: CUstream);
    cuStreamQuery(stream: CUstream);
    cuStreamSynchronize(stream: CUstream);
    cuStreamIsCapturing(stream: CUstream, status: *mut CUstreamCaptureStatus);
    cuStreamWriteValue64_v2(stream: CUstream, address: CUdeviceptr, value: u64, flags: c_uint);
    cuStreamBatchMemOp_v2(stream: CUstream, count: c_uint, operations: *mut CUstreamBatchMemOpParams, flags: c_uint);
    cuMemcpyAsync(target: CUdeviceptr, source: CUdeviceptr, len: usize, stream: CUstream);
    cuMemsetD8Async(target: CUdeviceptr, byte: u8, len: usize, stream: CUstream);

    cuEventCreate(event: *mut CUevent, flags: c_uint);
    cuEventDestroy_v2(event: CUevent);
    cuEventRecord(event: CUevent, stream: CUstream);
    cuEventQuery(event: CUevent);
    cuStreamWaitEvent(stream: CUstream, event: CUevent, flags: c_uint);

    cuModuleLoadData(module: *mut CUmodule, image: *const c_void);
    cuModuleUnload(module: CUmodule);
    cuModuleGetFunction(function: *mut CUfunction, module: CUmodule, name: *const c_char);
    cuLaunchKernel(
        function: CUfunction, grid_x: c_uint, grid_y: c_uint, grid_z: c_uint, block_x: c_uint, block_y: c_uint,
        block_z: c_uint, shared_bytes: c_uint, stream: CUstream, arguments: *mut *mut c_void, extra: *mut *mut c_void
    );
}

/// # Safety
/// `F` is the type of the function called `name`.
unsafe fn find_symbol<F: Copy>(library: &Library, name: &str) -> Result<F> {
    // SAFETY: `F` is the symbol's type, as this function requires.
    unsafe { library.get::<F>(name) }.map(|symbol| *symbol).map_err(|_| {
        Error::from_message(ErrorKind::Unavailable, format!("missing symbol {name}"))
            .with_hint("install an NVIDIA driver for CUDA 12 or later")
    })
}

impl Driver {
    /// Loads the library at `path`. This does not initialize the driver.
    pub fn load(path: &str) -> Result<Self> {
        // SAFETY: loading runs the driver's static initializers, as in every CUDA program.
        let library = unsafe { Library::new(path) }.context("no CUDA driver").map_err(|error| {
            error.with_kind(ErrorKind::Unavailable).with_hint(
                "on a machine with an NVIDIA GPU, install the driver or set UCT_CUDA_LIB",
            )
        })?;
        Self::resolve_symbols(&ManuallyDrop::new(library)).map_err(|error| error.with_context(path))
    }

    /// Fails if the library is too old, or is the toolkit's stub. This does not initialize the driver.
    pub fn check_version(&self) -> Result<()> {
        // SAFETY: the only argument is the output.
        match unsafe { read_output(|version| self.cuDriverGetVersion(version)) } {
            Ok(version @ ..MIN_DRIVER_VERSION) => {
                let cause = format!("version={version}, minimum={MIN_DRIVER_VERSION}");
                Err(Error::unavailable("CUDA driver", cause)
                    .with_hint("install an NVIDIA driver for CUDA 12 or later"))
            }
            Err(error) if error.has_code(CUresult::CUDA_ERROR_STUB_LIBRARY) => {
                Err(Error::unavailable("CUDA driver", "the loaded library is the toolkit's stub")
                    .with_hint("remove the `stubs` directory from LD_LIBRARY_PATH"))
            }
            // `cuInit` reports any other problem.
            _ => Ok(()),
        }
    }

    /// Returns whether any code in this process has called `cuInit` successfully.
    pub fn is_initialized(&self) -> bool {
        // SAFETY: the only argument is the output.
        unsafe { self.cuDeviceGetCount(&mut 0) }.is_ok()
    }

    /// Calls `cuInit`. This creates no context, but children that are forked afterwards cannot use CUDA.
    pub fn initialize(&self) -> Result<()> {
        self.check_version()?;
        // SAFETY: the flags are 0, as `cuInit` requires.
        unsafe { self.cuInit(0) }.map_err(|error| {
            let hint = if error.has_code(CUresult::CUDA_ERROR_NOT_INITIALIZED) {
                "if this process was forked after its parent initialized CUDA, start it with spawn or exec"
            } else {
                NO_GPU_HINT
            };
            Error::unavailable("CUDA driver", error).with_hint(hint)
        })
    }

    #[cold]
    fn describe_error(&self, function: &'static str, code: u32) -> DriverError {
        let mut text = std::ptr::null();
        // SAFETY: the driver stores null or a string that lives as long as the library, which is never unloaded.
        let description = unsafe {
            (self.cuGetErrorString)(code, &mut text);
            if text.is_null() { c"unknown error" } else { CStr::from_ptr(text) }
        };
        DriverError { function, code, description }
    }
}
