//! Access to another process: cross-memory attach (CMA), and the scheduling state of its threads.

use std::fs;

use rustix::io::Errno;
use rustix::process::{Pid, test_kill_process};

/// The direction of [`copy_process_memory`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProcessAccess {
    /// `process_vm_readv`.
    Read,
    /// `process_vm_writev`.
    Write,
}

/// Describes `len` bytes at `address`, in this process or in another.
#[inline]
pub fn make_iovec(address: u64, len: u64) -> libc::iovec {
    libc::iovec { iov_base: address as *mut _, iov_len: len as usize }
}

/// Copies between the `local` ranges and the `remote` ranges of the process `pid`, in order. A partial copy fails with
/// `EFAULT`. The kernel reads `remote` once, at the start of the system call.
///
/// # Safety
/// `remote` is readable. Each range in `local` is valid, and is writable for a read.
pub unsafe fn copy_process_memory(
    pid: i32,
    access: ProcessAccess,
    local: &[libc::iovec],
    remote: *const [libc::iovec],
) -> Result<(), Errno> {
    let system_call = match access {
        ProcessAccess::Read => libc::process_vm_readv,
        ProcessAccess::Write => libc::process_vm_writev,
    };
    let (local_count, remote_count) = (local.len() as _, remote.len() as _);
    // SAFETY: the `local` ranges are valid for `access`, and the kernel checks the `remote` ones.
    match unsafe { system_call(pid, local.as_ptr(), local_count, remote.cast(), remote_count, 0) } {
        -1 => Err(Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::IO)),
        copied_len if copied_len as usize != local.iter().map(|iovec| iovec.iov_len).sum() => {
            Err(Errno::FAULT)
        }
        _ => Ok(()),
    }
}

/// Returns whether `/proc` shows the threads of the process `pid` under the ids that those threads have for themselves.
pub fn can_observe_threads(pid: i32) -> bool {
    let read_link = |path: &str| fs::read_link(path).ok();
    let local_namespace = read_link("/proc/self/ns/pid");
    read_link("/proc/self") == Some(std::process::id().to_string().into())
        && local_namespace.is_some()
        && local_namespace == read_link(&format!("/proc/{pid}/ns/pid"))
        && fs::read(format!("/proc/{pid}/task/{pid}/stat")).is_ok()
}

/// Returns `true` only if the thread `tid` of the process `pid` was outside `process_vm_writev` at some time during this
/// call. That can be shown for a thread that has exited, is stopped or frozen, or sleeps elsewhere, but not for a
/// runnable one. It requires [`can_observe_threads`].
///
/// The kernel stops and freezes a thread only on its way to or from user space, and never within that system call.
pub fn is_outside_process_write(pid: i32, tid: i32) -> bool {
    let read_file = |name: &str| {
        let bytes = fs::read(format!("/proc/{pid}/task/{tid}/{name}"))?;
        std::io::Result::Ok(String::from_utf8_lossy(&bytes).into_owned())
    };
    // The state follows the thread's name, which is in parentheses and can contain any character.
    let is_halted = match read_file("stat") {
        Ok(stat) => {
            stat.rsplit_once(") ").is_some_and(|(_, rest)| rest.starts_with(['T', 't', 'Z', 'X']))
        }
        // A process that has run out of descriptors can still find out that the other one is gone.
        Err(error) => {
            matches!(Errno::from_io_error(&error), Some(Errno::NOENT | Errno::SRCH))
                || Pid::from_raw(pid).is_some_and(|pid| test_kill_process(pid) == Err(Errno::SRCH))
        }
    };
    // The file holds `running`, or the number of the system call of a blocked thread, which is -1 for none.
    let sleeps_elsewhere = |text: String| {
        let number = text.split(' ').next().and_then(|word| word.parse::<libc::c_long>().ok());
        number.is_some_and(|number| number != libc::SYS_process_vm_writev)
    };
    // A frozen thread looks like a sleeping one, and still shows the system call that it has just finished.
    let is_frozen = |function: String| {
        ["do_freezer_trap", "__refrigerator", "get_signal"].contains(&function.as_str())
    };
    is_halted
        || read_file("syscall").is_ok_and(sleeps_elsewhere)
        || read_file("wchan").is_ok_and(is_frozen)
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    #[test]
    fn a_partial_copy_fails() {
        let (source, mut target) = ([7_u8; 8], [0_u8; 8]);
        let local = [make_iovec(target.as_mut_ptr() as u64, 8)];
        let read = |len| {
            let remote = [make_iovec(source.as_ptr() as u64, len)];
            // SAFETY: `local` describes `target`.
            unsafe {
                copy_process_memory(
                    std::process::id() as _,
                    ProcessAccess::Read,
                    &local,
                    &remote[..],
                )
            }
        };
        assert_eq!((read(4), read(8)), (Err(Errno::FAULT), Ok(())));
        assert_eq!(target, source);
    }

    #[test]
    fn only_a_thread_that_is_not_running_is_known_to_be_outside_a_write() {
        let (pid, tid) = (std::process::id() as i32, rustix::thread::gettid().as_raw_pid());
        assert!(can_observe_threads(pid));
        let mut child = Command::new("sh").args(["-c", "while :; do :; done"]).spawn().unwrap();
        let child_pid = child.id() as i32;
        let wait_for_result = |expected| {
            (0..1_000_000).any(|_| is_outside_process_write(child_pid, child_pid) == expected)
        };
        let is_unknown_while_running = wait_for_result(false);
        // SAFETY: the signal goes to this test's own child.
        unsafe { libc::kill(child_pid, libc::SIGSTOP) };
        let is_known_while_stopped = wait_for_result(true);
        child.kill().unwrap();
        child.wait().unwrap();
        assert!(is_unknown_while_running && is_known_while_stopped);
        assert!(is_outside_process_write(child_pid, tid), "the process has exited");
    }
}
