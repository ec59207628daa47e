//! Protection domains and memory regions.

use std::ffi::c_int;

use super::device::IbvContext;
use crate::hca::lock_hca;
use crate::hca::memory::{
    ACCESS_LOCAL_WRITE, ACCESS_REMOTE_ATOMIC, ACCESS_REMOTE_WRITE, DmaRange, Mkey, Translation,
};
use crate::switches::get_switches;
use crate::{fail_with, return_errno};

/// `struct ibv_pd`.
#[repr(C)]
pub struct IbvPd {
    pub context: &'static IbvContext,
    /// The C field `handle`.
    pub pdn: u32,
}

#[unsafe(no_mangle)]
extern "C" fn ibv_alloc_pd(context: &'static IbvContext) -> Box<IbvPd> {
    Box::new(IbvPd { context, pdn: lock_hca().add_object(|hca| &mut hca.pds, context.hca_id) })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_dealloc_pd(pd: Box<IbvPd>) -> c_int {
    let mut hca = lock_hca();
    let is_in_use = hca.mkeys.objects.values().any(|mkey| mkey.pdn == pd.pdn)
        || hca.qps.objects.values().any(|qp| qp.pdn == pd.pdn)
        || hca.rqs.objects.values().any(|rq| rq.pdn == pd.pdn);
    if is_in_use {
        Box::leak(pd);
        return return_errno(libc::EBUSY);
    }
    hca.pds.objects.remove(&pd.pdn);
    0
}

/// `struct ibv_mr`, followed by the mock's state.
#[repr(C)]
struct IbvMr {
    context: &'static IbvContext,
    pd: &'static IbvPd,
    address: usize,
    len: usize,
    handle: u32,
    lkey: u32,
    rkey: u32,
    /// The mock's mapping of a registered dma-buf, which `ibv_dereg_mr` unmaps.
    dmabuf_mapping: Option<DmaRange>,
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_reg_mr_iova2(
    pd: &'static IbvPd,
    address: usize,
    len: usize,
    iova: u64,
    access_flags: u32,
) -> Option<Box<IbvMr>> {
    const ACCESS_ON_DEMAND: u32 = 1 << 6;
    if access_flags & ACCESS_ON_DEMAND != 0 {
        return fail_with(libc::EOPNOTSUPP, None);
    }
    let needs_local_write = access_flags & (ACCESS_REMOTE_WRITE | ACCESS_REMOTE_ATOMIC) != 0;
    if len == 0 || needs_local_write && access_flags & ACCESS_LOCAL_WRITE == 0 {
        return fail_with(libc::EINVAL, None);
    }
    // SAFETY: the program under test keeps the range mapped until `ibv_dereg_mr`.
    let range = unsafe { DmaRange::from_mapped(address, len) };
    let translation = Translation::Direct(range.or_else(|| fail_with(libc::EFAULT, None))?);
    let tag = 0x5a;
    let mkey =
        Mkey { tag, pdn: pd.pdn, access_flags, start_address: iova, len: len as u64, translation };
    let lkey = lock_hca().add_object(|hca| &mut hca.mkeys, mkey) << 8 | u32::from(tag);
    Some(Box::new(IbvMr {
        context: pd.context,
        pd,
        address,
        len,
        handle: 0,
        lkey,
        rkey: lkey,
        dmabuf_mapping: None,
    }))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_reg_mr(
    pd: &'static IbvPd,
    address: usize,
    len: usize,
    access_flags: u32,
) -> Option<Box<IbvMr>> {
    // SAFETY: the program under test keeps the range mapped until `ibv_dereg_mr`.
    unsafe { ibv_reg_mr_iova2(pd, address, len, address as u64, access_flags) }
}

/// Accepts any mappable file as a dma-buf. The dma-buf starts at the current file position of `fd`.
#[unsafe(no_mangle)]
extern "C" fn ibv_reg_dmabuf_mr(
    pd: &'static IbvPd,
    offset: usize,
    len: usize,
    iova: u64,
    fd: c_int,
    access_flags: u32,
) -> Option<Box<IbvMr>> {
    if !get_switches().dmabuf {
        return fail_with(libc::EOPNOTSUPP, None);
    }
    require!(
        iova as usize % 4096 == offset % 4096,
        "ibv_reg_dmabuf_mr has different page offsets in offset={offset:#x} and iova={iova:#x}"
    );
    let (mapping_len, protection) = (offset + len, libc::PROT_READ | libc::PROT_WRITE);
    // SAFETY: the kernel validates `fd` and selects an unused address. The registered range lies
    // within the new mapping, which stays mapped until `ibv_dereg_mr`.
    unsafe {
        let position = libc::lseek(fd, 0, libc::SEEK_CUR);
        let mapping = libc::mmap(
            std::ptr::null_mut(),
            mapping_len,
            protection,
            libc::MAP_SHARED,
            fd,
            position,
        );
        if mapping == libc::MAP_FAILED {
            return fail_with(libc::EBADF, None);
        }
        let mut mr = ibv_reg_mr_iova2(pd, mapping as usize + offset, len, iova, access_flags)?;
        mr.dmabuf_mapping = Some(DmaRange { address: mapping as usize, len: mapping_len });
        Some(mr)
    }
}

#[unsafe(no_mangle)]
extern "C" fn ibv_dereg_mr(mr: Box<IbvMr>) -> c_int {
    lock_hca().mkeys.objects.remove(&(mr.lkey >> 8));
    if let Some(DmaRange { address, len }) = mr.dmabuf_mapping {
        // SAFETY: `mr` owns the mapping, and only the mkey that was just removed referred to it.
        unsafe { libc::munmap(address as _, len) };
    }
    0
}
