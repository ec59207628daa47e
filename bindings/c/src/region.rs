//! Memory regions
//!
//! A region is registered memory, which a NIC can access and which peers can access with its key.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use uct::{Access, Region};

use crate::argument::{destroy_object, export_object, read_gpu, reject_argument, require};
use crate::context::uctrs_context;
use crate::status::{CallResult, run_call, uctrs_status};

/// Host or GPU memory that is registered with every transport in use. Any thread can use a region.
pub struct uctrs_region(pub Region);

/// Lets local operations write the region. They can always read it.
pub const UCTRS_LOCAL_WRITE: u32 = 1;
/// Lets peers get from the region.
pub const UCTRS_REMOTE_READ: u32 = 2;
/// Lets peers put into the region. It includes UCTRS_LOCAL_WRITE.
pub const UCTRS_REMOTE_WRITE: u32 = 5;
/// Allows every access, including remote atomics and signals.
pub const UCTRS_REMOTE_ALL: u32 = 15;

const _: () = assert!(
    Access::LOCAL_WRITE.bits() == UCTRS_LOCAL_WRITE
        && Access::REMOTE_READ.bits() == UCTRS_REMOTE_READ
        && Access::REMOTE_WRITE.bits() == UCTRS_REMOTE_WRITE
        && Access::REMOTE_ATOMIC.bits() == UCTRS_REMOTE_ALL
);

/// Converts `bits`, which must be a union of complete access flags.
fn read_access(bits: u32) -> CallResult<Access> {
    let flags = Access::all().iter_names().map(|(_, flag)| flag);
    let access: Access = flags.filter(|flag| flag.bits() & !bits == 0).collect();
    if access.bits() != bits {
        return Err(reject_argument(
            "access",
            format_args!("{bits}, which is no combination of access flags"),
        ));
    }
    Ok(access)
}

/// Allocates `len` zeroed bytes that peers can access by the fastest path, on GPU `gpu` or with UCTRS_HOST in host
/// memory. `address` gets their address.
#[unsafe(no_mangle)]
pub extern "C" fn uctrs_region_allocate(
    context: Option<&uctrs_context>,
    gpu: i32,
    len: usize,
    access: u32,
    address: Option<&mut MaybeUninit<*mut c_void>>,
    region: Option<&mut MaybeUninit<*mut uctrs_region>>,
) -> uctrs_status {
    run_call(|| {
        require!(context, address, region);
        let allocated = match read_gpu(gpu)? {
            None => context.0.allocate(len, read_access(access)?),
            Some(gpu) => context.0.allocate_on_gpu(gpu, len, read_access(access)?),
        }?;
        address.write(allocated.as_ptr().cast());
        export_object(region, uctrs_region(allocated))
    })
}

/// Registers the program's own host or GPU memory. The memory must stay valid until the region is destroyed, its
/// operations are complete, the batches and tables that refer to it are destroyed, and peers have stopped using its key.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uctrs_region_register(
    context: Option<&uctrs_context>,
    address: *mut c_void,
    len: usize,
    access: u32,
    region: Option<&mut MaybeUninit<*mut uctrs_region>>,
) -> uctrs_status {
    run_call(|| {
        require!(context, region);
        let registered =
            unsafe { context.0.register(address.cast(), len, read_access(access)?, None) }?;
        export_object(region, uctrs_region(registered))
    })
}

/// Gets the packed remote key that a peer passes to uctrs_key_unpack(). The bytes are valid for as long as the region,
/// and their length differs between regions.
#[unsafe(no_mangle)]
pub extern "C" fn uctrs_region_key(
    region: Option<&uctrs_region>,
    key: Option<&mut MaybeUninit<*const c_void>>,
    len: Option<&mut MaybeUninit<usize>>,
) -> uctrs_status {
    run_call(|| {
        require!(region, key, len);
        key.write(region.0.key().as_ptr().cast());
        len.write(region.0.key().len());
        Ok(())
    })
}

/// Destroys a region. It is deregistered after its last operation. Like cudaFree(), this can wait for queued GPU work.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uctrs_region_destroy(region: *mut uctrs_region) {
    unsafe { destroy_object(region, |region| region.0.close()) }
}
