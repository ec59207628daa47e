//! Replaces the C library's cross-memory attach calls in this program, so that a test can act around each one.

use std::cell::RefCell;

use libc::{c_long, c_ulong, iovec, pid_t, ssize_t};

/// A call that moves message data. Shorter calls only check the peer's identity, and are not intercepted.
pub struct Call<'a> {
    pub is_write: bool,
    system_call: &'a dyn Fn() -> ssize_t,
}

impl Call<'_> {
    /// Makes the system call, and returns its result.
    pub fn execute(&self) -> ssize_t {
        (self.system_call)()
    }

    /// Returns the result of a call that the kernel denies.
    pub fn deny(&self) -> ssize_t {
        // SAFETY: the pointer is to this thread's `errno`.
        unsafe { *libc::__errno_location() = libc::EPERM };
        -1
    }
}

type Hook = Box<dyn FnMut(Call<'_>) -> ssize_t>;

thread_local! {
    static HOOK: RefCell<Option<Hook>> = const { RefCell::new(None) };
}

/// Makes `hook` handle the calls of this thread.
pub fn set_hook(hook: impl FnMut(Call<'_>) -> ssize_t + 'static) {
    HOOK.set(Some(Box::new(hook)));
}

macro_rules! define_call {
    ($name:ident, $number:ident, $is_write:literal) => {
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name(
            pid: pid_t,
            local: *const iovec,
            local_count: c_ulong,
            remote: *const iovec,
            remote_count: c_ulong,
            flags: c_ulong,
        ) -> ssize_t {
            // SAFETY: the arguments are the caller's, for the system call that this function stands for.
            let system_call = &|| unsafe {
                let pid = c_long::from(pid);
                libc::syscall(libc::$number, pid, local, local_count, remote, remote_count, flags)
                    as ssize_t
            };
            // SAFETY: every caller passes at least one local range.
            let has_data = unsafe { (*local).iov_len } > 64;
            HOOK.with_borrow_mut(|hook| match hook {
                Some(hook) if has_data => hook(Call { is_write: $is_write, system_call }),
                _ => system_call(),
            })
        }
    };
}

define_call!(process_vm_readv, SYS_process_vm_readv, false);
define_call!(process_vm_writev, SYS_process_vm_writev, true);
