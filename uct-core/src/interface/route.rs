//! Validates the arguments of a put, get, atomic or signal (a remote counter increment), and selects its route: CPU
//! access to mapped memory, the transport's native operation, or emulation with active messages.
//!
//! An *incarnation* is the random id of one opened memory domain. Comparing it shows whether local memory is registered
//! with the interface's domain.

use super::step::Step;
use crate::memory::{ResolvedLocal, ResolvedRemote};
use crate::provider::RmaDescriptor;
use crate::{
    Access, Atomic, Atomics, Capabilities, Direction, Endpoint, Features, MemoryType, OpError,
    Operation, Remote, Route, Support, Width,
};

/// Returns whether active messages can emulate an operation on remote memory of the type `memory`.
#[inline]
pub(super) fn can_emulate(capabilities: &Capabilities, memory: MemoryType) -> bool {
    memory == MemoryType::Host && capabilities.has(Features::MESSAGES)
}

/// Returns the route and the descriptor for a transfer of one block between `local` and `remote`. `incarnation`
/// identifies the domain of the interface that posts the transfer.
#[inline(always)]
pub(super) fn plan_transfer(
    capabilities: &Capabilities,
    incarnation: u64,
    direction: Direction,
    local: ResolvedLocal,
    remote: Remote<'_>,
) -> Result<(Route, RmaDescriptor), OpError> {
    let required_access = match direction {
        Direction::Put => Access::REMOTE_WRITE,
        Direction::Get => local.check_writable().map(|_| Access::REMOTE_READ)?,
    };
    let remote = remote.resolve(local.len, required_access)?;
    let is_registered = local.incarnation == incarnation;
    let supports_local = capabilities.supports_local_memory(local.memory)
        && (is_registered || !capabilities.has(Features::NEEDS_REGISTRATION));
    let (route, target) = match remote.route {
        Route::Mapped if local.memory == MemoryType::Host => (Route::Mapped, remote.native),
        Route::Native if supports_local => (Route::Native, remote.native),
        _ if local.len == 0
            || local.memory == MemoryType::Host && can_emulate(capabilities, remote.memory) =>
        {
            (Route::Emulated, remote.emulated)
        }
        _ => return Err(reject_transfer(local.memory, is_registered, remote.memory)),
    };
    let descriptor = RmaDescriptor {
        local: local.address,
        remote: target.address,
        len: local.len,
        remote_key: target.key,
        local_key: if is_registered { local.local_key } else { 0 },
        count: 1,
        ..RmaDescriptor::default()
    };
    Ok((route, descriptor))
}

/// Returns the step that applies `atomic` at `remote`. `fetch` is whether the caller needs the previous value.
#[inline]
pub(super) fn plan_atomic(
    capabilities: &Capabilities,
    remote: Remote<'_>,
    atomic: Atomic,
    fetch: bool,
) -> Result<Step<'static>, OpError> {
    let target = remote.resolve_atomic(atomic.width)?;
    let route = match target.route {
        Route::Mapped => Route::Mapped,
        Route::Native
            if capabilities.support(Operation::Atomic(atomic.kind, atomic.width))
                == Support::Native =>
        {
            Route::Native
        }
        Route::Native
            if capabilities.atomics64.contains(Atomics::COMPARE_SWAP)
                && let Some(word) = remote.resolve_enclosing_word() =>
        {
            let byte_shift = if cfg!(target_endian = "big") {
                8 - remote.offset_in_word() - atomic.width as u64
            } else {
                remote.offset_in_word()
            };
            let (word, shift) = (word.native, 8 * byte_shift as u32);
            return Ok(Step::CompareSwapLoop { word, shift, atomic, fetch, expected: None });
        }
        _ if can_emulate(capabilities, target.memory) => Route::Emulated,
        _ => return Err(reject_target("atomic", target.memory)),
    };
    Ok(Step::Atomic { target: ResolvedRemote { route, ..target }, atomic, fetch })
}

/// Checks that `endpoint` can increment the signal `counter`, and resolves the counter with the route for doing so.
#[inline]
pub(super) fn plan_signal(
    capabilities: &Capabilities,
    endpoint: Endpoint,
    counter: Remote<'_>,
) -> Result<ResolvedRemote, OpError> {
    let target = counter.resolve_atomic(Width::U64)?;
    match target.route {
        _ if counter.key.endpoint() != endpoint => {
            Err(reject_counter(endpoint, counter.key.endpoint()))
        }
        Route::Mapped => Ok(target),
        Route::Native if capabilities.has(Features::SIGNAL) && counter.key.has_native_signals() => {
            Ok(target)
        }
        _ if can_emulate(capabilities, target.memory) => {
            Ok(ResolvedRemote { route: Route::Emulated, ..target })
        }
        _ => Err(reject_target("signal", target.memory)),
    }
}

#[cold]
#[inline(never)]
fn reject_transfer(local: MemoryType, is_registered: bool, remote: MemoryType) -> OpError {
    OpError::Unsupported.record_arguments(format_args!(
        "local_memory={local:?}, registered={is_registered}, remote_memory={remote:?}"
    ))
}

#[cold]
#[inline(never)]
fn reject_target(operation: &str, memory: MemoryType) -> OpError {
    OpError::Unsupported.record_arguments(format_args!("{operation}: remote_memory={memory:?}"))
}

#[cold]
#[inline(never)]
fn reject_counter(endpoint: Endpoint, counter_endpoint: Endpoint) -> OpError {
    OpError::Invalid.record_arguments(format_args!(
        "the counter's key belongs to another endpoint: endpoint={}, counter_endpoint={}",
        endpoint.index(),
        counter_endpoint.index()
    ))
}

/// Returns the maximum block length of one descriptor on `route`.
#[inline]
pub(super) fn get_max_block_len(capabilities: &Capabilities, route: Route) -> u64 {
    if route == Route::Native { capabilities.max_transfer.max(1) as u64 } else { u64::MAX }
}

/// Splits `descriptor` into descriptors whose blocks have at most `max_block_len` bytes. An empty block yields none.
pub(super) fn split_descriptor(
    descriptor: RmaDescriptor,
    max_block_len: u64,
) -> impl Iterator<Item = RmaDescriptor> {
    (0..descriptor.len.div_ceil(max_block_len)).map(move |index| {
        let offset = index * max_block_len;
        RmaDescriptor {
            local: descriptor.local + offset,
            remote: descriptor.remote + offset,
            len: max_block_len.min(descriptor.len - offset),
            ..descriptor
        }
    })
}
