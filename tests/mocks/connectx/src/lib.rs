//! A mock ConnectX HCA: a software model, for tests only. This library exports the functions of
//! libibverbs and libmlx5, and `tests/with-model` preloads it instead of those libraries.
//!
//! In each process one thread emulates the hardware: it polls doorbells, decodes WQEs, validates
//! mkeys, exchanges requests with other processes over Unix sockets, and writes CQEs. A violation
//! of the hardware interface terminates the process with an error message.
//!
//! The mock shares no code with the providers, so a wrong field offset cannot be wrong on both
//! sides and pass. Its layouts are validated by running unmodified UCX on it.
//!
//! - [`switches`]: the `CONNECTX` variable, which sets HCA capabilities and injects faults
//! - [`report`]: violation reports, and the trace of firmware commands and WQEs
//! - [`hca`]: the hardware: queues, mkeys, the requester and the responder
//! - [`devx`]: the firmware commands, and the libmlx5 functions that submit them
//! - [`verbs`]: libibverbs and direct verbs, implemented as a driver of the mock HCA
//! - [`device_files`]: libc interposers that emulate `/dev/infiniband` and sysfs

#[macro_use]
mod report;

mod device_files;
mod devx;
mod hca;
mod switches;
mod verbs;

/// Sets `errno` and returns `failure_value`, the C function's return value on failure.
fn fail_with<T>(errno: i32, failure_value: T) -> T {
    // SAFETY: `__errno_location` returns a valid pointer to the calling thread's `errno`.
    unsafe { *libc::__errno_location() = errno };
    failure_value
}

/// Sets `errno` and returns it, for the C functions whose return value is an error number.
fn return_errno(errno: i32) -> i32 {
    fail_with(errno, errno)
}
