//! Interposers of libc functions that emulate the device files that UCX examines.
//!
//! UCX skips an HCA unless `/dev/infiniband/uverbsN` is an accessible character device. UCX never
//! opens that file, so `access` and `__xstat` substitute `/dev/null`. UCX also reads each GID's
//! type from sysfs, which `open` emulates.

use std::ffi::{CStr, c_char, c_int};
use std::io::Write;
use std::os::fd::IntoRawFd;

use crate::hca::addressing::{GID_TYPE_ROCE_V2, HcaId};

/// Returns `/dev/null` if `path` names a uverbs device file, and otherwise `path`.
///
/// # Safety
/// `path` is null or a NUL-terminated string.
unsafe fn redirect_uverbs_path(path: *const c_char) -> *const c_char {
    // SAFETY: `path` is not null at this point, so it is a NUL-terminated string.
    let is_uverbs = !path.is_null()
        && unsafe { CStr::from_ptr(path) }.to_bytes().starts_with(b"/dev/infiniband/uverbs");
    if is_uverbs { c"/dev/null".as_ptr() } else { path }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn access(path: *const c_char, mode: c_int) -> c_int {
    // SAFETY: `path` is a NUL-terminated string, as access(2) requires.
    unsafe { libc::faccessat(libc::AT_FDCWD, redirect_uverbs_path(path), mode, 0) }
}

/// The symbol that `stat` compiles to against glibc before 2.33.
#[unsafe(no_mangle)]
unsafe extern "C" fn __xstat(_version: c_int, path: *const c_char, stat: *mut libc::stat) -> c_int {
    // SAFETY: `path` is a NUL-terminated string and `stat` is writable, as stat(2) requires.
    unsafe { libc::fstatat(libc::AT_FDCWD, redirect_uverbs_path(path), stat, 0) }
}

/// If `path` is the sysfs file of a mock GID's type, returns a pipe with that file's contents.
fn open_gid_type_file(path: &str) -> Option<c_int> {
    let (device_name, gid_index) =
        path.strip_prefix("/sys/class/infiniband/")?.split_once("/ports/1/gid_attrs/types/")?;
    let hca_id = HcaId::list_all().find(|hca_id| hca_id.device_name() == device_name)?;
    let (_, gid_type) = hca_id.query_gid(gid_index.parse().ok()?)?;
    let (reader, mut writer) = std::io::pipe().ok()?;
    let type_name = if gid_type == GID_TYPE_ROCE_V2 { "RoCE v2" } else { "IB/RoCE v1" };
    writeln!(writer, "{type_name}").ok()?;
    Some(reader.into_raw_fd())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn open(path: *const c_char, flags: c_int, mut varargs: ...) -> c_int {
    // SAFETY: as open(2) requires, `path` is a NUL-terminated string, and a mode argument follows
    // `flags` if they contain `O_CREAT` or `O_TMPFILE`.
    unsafe {
        let has_mode = flags & libc::O_CREAT != 0 || flags & libc::O_TMPFILE == libc::O_TMPFILE;
        let mode: libc::mode_t = if has_mode { varargs.next_arg() } else { 0 };
        let emulated_fd = CStr::from_ptr(path).to_str().ok().and_then(open_gid_type_file);
        emulated_fd.unwrap_or_else(|| libc::openat(libc::AT_FDCWD, path, flags, mode))
    }
}
