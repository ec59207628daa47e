//! Cross-memory attach (CMA): access to another process's memory by `process_vm_readv` and
//! `process_vm_writev`.

use std::sync::atomic::{AtomicU64, Ordering};

use rustix::io::Errno;
use ucs::settings::{Settings, Switch};
use ucs::{ProcessAccess, Result, make_iovec};
use uct_core::provider::RmaDescriptor;
use uct_core::{Direction, OpError};

/// The maximum number of bytes in one system call. The kernel's own limit is just below 2 GiB.
pub const MAX_TRANSFER_LEN: usize = 1 << 30;
const MAX_IOVECS: usize = 256;

/// A record in the owner's memory that exists for as long as a registration does. A peer reads it
/// before each transfer, which rejects a stale key and a process that has reused the pid. A transfer in
/// progress cannot be stopped, so a get also reads the record afterwards.
#[repr(C)]
pub struct RegistrationRecord {
    token: AtomicU64,
    address: u64,
    len: u64,
    /// A word that a peer writes to test whether `process_vm_writev` is permitted.
    scratch: AtomicU64,
}

impl RegistrationRecord {
    pub fn new(token: u64, address: u64, len: u64) -> Box<Self> {
        Box::new(Self { token: token.into(), address, len, scratch: 0.into() })
    }
}

impl Drop for RegistrationRecord {
    fn drop(&mut self) {
        // SAFETY: `token` is a field of `self`. The write is volatile, because only other processes read it.
        unsafe { self.token.as_ptr().write_volatile(0) };
        std::sync::atomic::fence(Ordering::SeqCst);
    }
}

/// A peer's registered memory, which this process accesses by CMA.
pub struct RemoteRegistration {
    pid: i32,
    record_address: u64,
    /// The token, address and length that the peer's record holds while the registration exists.
    expected: [u64; 3],
}

impl RemoteRegistration {
    /// Checks that the record of process `pid` is readable and matches the key, and that it is
    /// writable if `is_writable` is set. A read-only key is not tested with a write, because its
    /// owner may free the record at any moment.
    pub fn probe(
        pid: i32,
        record_address: u64,
        expected: [u64; 3],
        is_writable: bool,
    ) -> Result<Self, Errno> {
        let (registration, token) = (Self { pid, record_address, expected }, expected[0]);
        registration.validate_record()?;
        if !is_writable {
            return Ok(registration);
        }
        let scratch = record_address + std::mem::offset_of!(RegistrationRecord, scratch) as u64;
        // SAFETY: the source is eight readable bytes.
        unsafe {
            registration.copy_iovecs(
                Direction::Put,
                &[make_iovec((&raw const token) as u64, 8)],
                &[make_iovec(scratch, 8)],
            )
        }
        .map(|()| registration)
    }

    /// Transfers the leading `descriptors` that use this registration, as many as fit into one system
    /// call, and returns their number.
    ///
    /// # Safety
    /// The local range of each descriptor is valid, and is writable for a get.
    pub unsafe fn transfer(
        &self,
        direction: Direction,
        descriptors: &[RmaDescriptor],
    ) -> Result<usize, OpError> {
        let (mut local, mut remote) =
            ([make_iovec(0, 0); MAX_IOVECS], [make_iovec(0, 0); MAX_IOVECS]);
        let (mut count, mut total_len) = (0, 0);
        for descriptor in descriptors
            .iter()
            .take(MAX_IOVECS)
            .take_while(|descriptor| descriptor.remote_key == descriptors[0].remote_key)
        {
            total_len += descriptor.len;
            if total_len > MAX_TRANSFER_LEN as u64 {
                break;
            }
            (local[count], remote[count]) = (
                make_iovec(descriptor.local, descriptor.len),
                make_iovec(descriptor.remote, descriptor.len),
            );
            count += 1;
        }
        match self
            .validate_record()
            // SAFETY: `local` holds the descriptors' local ranges, which this function requires to be valid.
            .and_then(|()| unsafe {
                self.copy_iovecs(direction, &local[..count], &remote[..count])
            })
            .and_then(
                |()| if direction == Direction::Get { self.validate_record() } else { Ok(()) },
            ) {
            Ok(()) => Ok(count),
            Err(Errno::SRCH) => Err(OpError::PeerLost),
            Err(Errno::FAULT | Errno::PERM) => Err(OpError::AccessDenied),
            Err(_) => Err(OpError::Device),
        }
    }

    fn validate_record(&self) -> Result<(), Errno> {
        let mut actual = [0_u64; 3];
        // SAFETY: the destination is 24 writable bytes.
        unsafe {
            self.copy_iovecs(
                Direction::Get,
                &[make_iovec(actual.as_mut_ptr() as u64, 24)],
                &[make_iovec(self.record_address, 24)],
            )
        }?;
        if actual == self.expected && actual[0] != 0 { Ok(()) } else { Err(Errno::FAULT) }
    }

    /// # Safety
    /// Each range in `local` is valid, and is writable for a get.
    unsafe fn copy_iovecs(
        &self,
        direction: Direction,
        local: &[libc::iovec],
        remote: &[libc::iovec],
    ) -> Result<(), Errno> {
        let access = match direction {
            Direction::Put => ProcessAccess::Write,
            Direction::Get => ProcessAccess::Read,
        };
        // SAFETY: the `local` ranges are valid for the direction, and `remote` is a slice.
        unsafe { ucs::copy_process_memory(self.pid, access, local, remote) }
    }
}

/// Returns a line for `uct_info` that says how registered memory is likely to be accessed.
pub fn describe_mode(settings: &Settings) -> Result<String> {
    let scope = std::fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").unwrap_or_default();
    let mode = match settings.switch(&crate::CMA)? {
        Switch::No => "copied through messages (UCT_SHM_CMA=no)",
        _ if matches!(scope.trim(), "" | "0") => {
            "cross-memory attach (tried for each key; copied through messages where denied)"
        }
        _ => {
            "probably copied through messages (kernel.yama.ptrace_scope restricts cross-memory attach)"
        }
    };
    Ok(format!("registered memory: {mode}"))
}
