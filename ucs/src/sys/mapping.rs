//! [`Mapping`], an `mmap` of anonymous or shared memory that is unmapped on drop.

use std::os::fd::{AsFd, OwnedFd};
use std::ptr::{NonNull, null_mut};

use rustix::fs::{
    MemfdFlags, SealFlags, fcntl_add_seals, fcntl_get_seals, fstat, ftruncate, memfd_create,
};
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap, mmap_anonymous, munmap};
use rustix::process::{Resource, getrlimit};

use crate::{Context, Error, Result};

/// Page-aligned, readable and writable memory that is zero-initialised and unmapped on drop.
#[derive(Debug)]
pub struct Mapping {
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: a mapping exposes only a raw pointer, and can be unmapped from any thread.
unsafe impl Send for Mapping {}
// SAFETY: shared references give access only to the immutable pointer and length.
unsafe impl Sync for Mapping {}

const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);
const HUGE_PAGE_SIZE: usize = 2 << 20;

impl Mapping {
    /// Maps `len` bytes of private memory.
    pub fn anonymous(len: usize) -> Result<Self> {
        // SAFETY: without `MAP_FIXED`, the kernel picks an unused address range.
        Self::from_mmap_result(
            unsafe { mmap_anonymous(null_mut(), len.max(1), READ_WRITE, MapFlags::PRIVATE) },
            len,
        )
    }

    /// Creates and maps a memfd of `len` bytes, which other processes can map through the returned
    /// descriptor. Its size is sealed, so no peer can cause a SIGBUS by truncating it.
    pub fn shared(name: &str, len: usize) -> Result<(Self, OwnedFd)> {
        let system = rustix::system::sysinfo();
        let total = (u128::from(system.totalram) + u128::from(system.totalswap))
            * u128::from(system.mem_unit);
        if len as u128 > total {
            return Err(Error::invalid(
                format_args!("{len} bytes of shared memory"),
                format_args!("exceeds the {total} bytes of RAM and swap"),
            ));
        }
        // Above `RLIMIT_FSIZE`, the kernel would kill the process with SIGXFSZ.
        if let Some(limit) = getrlimit(Resource::Fsize).current
            && len.max(1) as u64 > limit
        {
            let subject = format_args!("{len} bytes of shared memory");
            return Err(Error::failed(
                subject,
                format_args!("exceeds the file size limit of {limit} bytes"),
            )
            .with_hint("raise the limit (`ulimit -f`)"));
        }
        let create = || {
            let file = memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
            ftruncate(&file, len.max(1) as u64)?;
            fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)
                .map(|()| file)
        };
        let file = create().context(format_args!("creating {len} bytes of shared memory"))?;
        Ok((Self::from_fd(&file, len)?, file))
    }

    /// Maps the first `len` bytes of a memfd that a peer created with [`shared`](Self::shared).
    pub fn from_fd(file: impl AsFd, len: usize) -> Result<Self> {
        let sealed = fcntl_get_seals(&file).is_ok_and(|seals| seals.contains(SealFlags::SHRINK));
        if !sealed || (fstat(&file).context("shared memory")?.st_size as u64) < len.max(1) as u64 {
            return Err(Error::invalid(
                "a peer's shared memory",
                format_args!("shorter than {len} bytes, or not sealed against shrinking"),
            ));
        }
        // SAFETY: without `MAP_FIXED`, the kernel picks an unused address range.
        Self::from_mmap_result(
            unsafe { mmap(null_mut(), len.max(1), READ_WRITE, MapFlags::SHARED, file, 0) },
            len,
        )
    }

    fn from_mmap_result(
        mapped: rustix::io::Result<*mut std::ffi::c_void>,
        len: usize,
    ) -> Result<Self> {
        let start =
            mapped.context(format_args!("mapping {len} bytes")).map_err(
                |error| match getrlimit(Resource::As).current {
                    Some(_) => error.with_hint("raise the limit on address space (`ulimit -v`)"),
                    None => error,
                },
            )?;
        if len >= HUGE_PAGE_SIZE {
            // SAFETY: the range was just mapped, and this advice does not change its contents.
            let _ = unsafe { madvise(start, len, Advice::LinuxHugepage) };
        }
        Ok(Self { start: NonNull::new(start.cast()).expect("mmap never returns null"), len })
    }

    /// Returns the address of the first byte.
    #[inline]
    pub fn as_ptr(&self) -> *mut u8 {
        self.start.as_ptr()
    }

    /// Returns the requested length, which is not rounded up to a page.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Returns whether the length is zero.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the range that was mapped, and pointers into it are valid only while `self` lives.
        let _ = unsafe { munmap(self.as_ptr().cast(), self.len.max(1)) };
    }
}
