//! Executes stream commands on the calling thread, for a [`Stream`](super::Stream) that has no GPU.
//!
//! The commands are those that a GPU stream would execute. An `IndirectCopy` reads its addresses and length from a
//! descriptor when it runs, and a `CopyPlan` is a prepared list of strided copies.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use ucs::Result;
use uct_core::provider::{Accelerator, CopyDescriptor, RmaDescriptor, StreamCommand};

use super::polling::poll_until;

/// How often a blocked command calls the interrupt check.
const INTERRUPT_CHECK_INTERVAL: Duration = Duration::from_millis(50);

/// What ends a host-side wait early.
#[derive(Clone, Copy, Default)]
pub struct WaitLimits {
    pub timeout: Option<Duration>,
    /// Returns `true` to end the wait as if it had timed out.
    pub is_interrupted: Option<fn() -> bool>,
}

/// Executes `command`. Returns `false` if it is a wait that `limits` ended early. The handle of a
/// [`StreamCommand::CopyPlan`] is the address of a `Vec<RmaDescriptor>` that describes host memory.
///
/// # Safety
/// Every address in `command` is valid for the access that the command makes. Without `accelerator`, all of them are
/// host addresses.
pub unsafe fn execute_command(
    command: StreamCommand,
    accelerator: Option<&dyn Accelerator>,
    limits: WaitLimits,
) -> Result<bool> {
    // SAFETY: the addresses in `command` are valid, and its words are aligned, as this function requires.
    unsafe {
        let copy = |to: usize, from: usize, len| match accelerator {
            _ if len == 0 => Ok(()),
            Some(accelerator) => accelerator.copy(to, from, len),
            None => {
                ucs::copy(from as *const u8, to as *mut u8, len);
                Ok(())
            }
        };
        match command {
            StreamCommand::Copy { to, from, len } => copy(to, from, len)?,
            StreamCommand::IndirectCopy { descriptor, .. } => {
                let CopyDescriptor { to, from, len } = (descriptor as *const CopyDescriptor).read();
                copy(to as usize, from as usize, len as usize)?;
            }
            StreamCommand::CopyPlan(plan) => {
                for descriptor in &*(plan as *const Vec<RmaDescriptor>) {
                    copy_rows(descriptor);
                }
            }
            StreamCommand::WriteValue { address, value } => {
                // Pairs with the acquire load in `wait_for_value`, and with the proxy's load of a doorbell.
                AtomicU64::from_ptr(address as *mut u64).store(value, Ordering::Release);
            }
            StreamCommand::WaitValue { address, value } => {
                return Ok(wait_for_value(AtomicU64::from_ptr(address as *mut u64), value, limits));
            }
            StreamCommand::RecordEvent(_) | StreamCommand::WaitEvent(_) => {
                unreachable!("the recorder emits no event commands")
            }
        }
    }
    Ok(true)
}

/// Waits until `word` is at least `value`. Returns `false` if `limits` end the wait first.
fn wait_for_value(word: &AtomicU64, value: u64, limits: WaitLimits) -> bool {
    // Pairs with the writer's release store.
    let poll = || (word.load(Ordering::Acquire) >= value).then_some(());
    let Some(is_interrupted) = limits.is_interrupted else {
        return poll_until(limits.timeout, poll).is_some();
    };
    let mut remaining = limits.timeout.unwrap_or(Duration::MAX);
    loop {
        let interval = remaining.min(INTERRUPT_CHECK_INTERVAL);
        if poll_until(Some(interval), poll).is_some() {
            return true;
        }
        remaining -= interval;
        if remaining.is_zero() || is_interrupted() {
            return false;
        }
    }
}

/// Copies each row of `descriptor` from its local address to its remote address.
///
/// # Safety
/// Both sides of every row are valid host memory.
unsafe fn copy_rows(descriptor: &RmaDescriptor) {
    for row in 0..u64::from(descriptor.count) {
        let from = descriptor.local + row * descriptor.local_stride;
        let to = descriptor.remote + row * descriptor.remote_stride;
        // SAFETY: `from` and `to` are valid for `descriptor.len` bytes, as this function requires.
        unsafe { ucs::copy(from as *const u8, to as *mut u8, descriptor.len as usize) };
    }
}
