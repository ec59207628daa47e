//! Posting puts, gets, batches and atomics. An operation goes directly to the transport if nothing is queued,
//! and otherwise joins the connection's send queue.

use std::mem::ManuallyDrop;
use std::sync::Arc;

use uct_core::{Access, Atomic, Direction, Interface, MAX_COPY, OpError, Route};

use crate::connection::{BatchStep, MESSAGE_LANE, Operation, scheduler};
use crate::engine::Engine;
use crate::memory::{Backing, ImportedKey, LocalBuffer};
use crate::request::{Kind, Phase};
use crate::{Batch, Failure, Remote, Request};

/// Posts a put or a get. If both sides are host memory that is mapped in this process, it is one `memcpy`.
#[inline(always)]
pub fn post_transfer(
    engine: &mut Engine,
    direction: Direction,
    local: LocalBuffer<'_>,
    remote: Remote<'_>,
) -> Result<Request, Failure> {
    // With no destructor to run on a panic, the descriptor stays in registers.
    let local = ManuallyDrop::new(local);
    let is_copied = try_copy_mapped(engine, direction, &local, remote);
    let local = ManuallyDrop::into_inner(local);
    match direction {
        _ if is_copied => Ok(scheduler::complete_immediately(
            &mut engine.state,
            remote.key.peer(),
            Kind::Other,
            local,
            false,
        )),
        Direction::Put => post_put(engine, local, remote, None),
        Direction::Get => submit_transfer(engine, direction, local, remote, None),
    }
}

#[inline(always)]
fn try_copy_mapped(
    engine: &mut Engine,
    direction: Direction,
    local: &LocalBuffer<'_>,
    remote: Remote<'_>,
) -> bool {
    let (address, len) = (local.address as *mut u8, local.len);
    let copy = |interface: &mut Interface, imported: &ImportedKey| {
        let remote = imported.key.at(remote.offset);
        let (from, to) = match direction {
            Direction::Put => {
                (address, interface.resolve_mapped(remote, len, Access::REMOTE_WRITE)?)
            }
            Direction::Get => {
                (interface.resolve_mapped(remote, len, Access::REMOTE_READ)?, address)
            }
        };
        // SAFETY: both ranges are valid for `len` bytes, and the destination is writable. They do not overlap,
        // because each key has a separate mapping.
        unsafe { ucs::copy(from, to, len) };
        Ok(())
    };
    len > 0
        && local.gpu().is_none()
        && try_post_fast_path(engine, remote, len, false, copy).is_some()
}

/// Posts a put, and the signal that follows it if there is a `counter`.
#[inline(always)]
pub fn post_put(
    engine: &mut Engine,
    source: LocalBuffer<'_>,
    remote: Remote<'_>,
    counter: Option<Remote<'_>>,
) -> Result<Request, Failure> {
    let source = ManuallyDrop::new(source);
    if let Some(bytes) = source.host_bytes().filter(|bytes| bytes.len() <= MAX_COPY)
        && let Some(is_buffered) = try_post_fast_path(
            engine,
            remote,
            bytes.len(),
            counter.is_some(),
            |interface, imported| {
                // DMA from registered memory is faster than a CPU copy.
                let should_copy = imported.key.route() != Route::Native
                    || bytes.len() <= interface.capabilities().max_inline_put
                    || source.region().is_none();
                let target = imported.key.at(remote.offset);
                match counter.map(|counter| (counter.key.imported(), counter.offset)) {
                    None if should_copy => interface.put(bytes, target),
                    Some((Some(counter), offset)) if should_copy => {
                        interface.put_signal(bytes, target, counter.key.at(offset))
                    }
                    _ => Err(OpError::Unsupported),
                }
            },
        )
    {
        let source = ManuallyDrop::into_inner(source);
        return Ok(scheduler::complete_immediately(
            &mut engine.state,
            remote.key.peer(),
            Kind::Other,
            source,
            is_buffered,
        ));
    }
    submit_transfer(engine, Direction::Put, ManuallyDrop::into_inner(source), remote, counter)
}

#[inline(never)]
fn submit_transfer(
    engine: &mut Engine,
    direction: Direction,
    local: LocalBuffer<'_>,
    remote: Remote<'_>,
    counter: Option<Remote<'_>>,
) -> Result<Request, Failure> {
    let (peer, name) = (remote.key.peer(), if direction == Direction::Put { "put" } else { "get" });
    let checked = match local.backing {
        Backing::Unsized => Err(reject_get_target("has no fixed length")),
        Backing::Scatter(_) => Err(reject_get_target("has several segments")),
        _ => remote
            .check(direction, local.len as u64)
            .map_err(|code| remote.describe_error(name, local.len, code)),
    };
    let check_counter = |counter: Remote<'_>| {
        counter.check_signal(peer).map_err(|code| counter.describe_error("signal", 8, code))
    };
    if let Err(failure) = checked.and_then(|()| counter.map_or(Ok(()), check_counter)) {
        return Err(local.into_failure(failure));
    }
    let operation = Operation::Transfer {
        direction,
        remote: remote.to_owned(),
        signal: counter.map(Remote::to_owned),
    };
    scheduler::submit(engine, peer, (Kind::Other, local.len), local, operation)
}

#[cold]
fn reject_get_target(problem: &str) -> Failure {
    Failure::new(
        OpError::Invalid,
        format_args!("get: `target` {problem}, expected one contiguous buffer"),
    )
}

/// Posts an atomic that returns no value.
#[inline]
pub fn post_atomic(
    engine: &mut Engine,
    remote: Remote<'_>,
    atomic: Atomic,
) -> Result<Request, Failure> {
    let post = |interface: &mut Interface, imported: &ImportedKey| {
        interface.atomic(imported.key.at(remote.offset), atomic)
    };
    match try_post_fast_path(engine, remote, atomic.width as usize, false, post) {
        Some(is_buffered) => Ok(scheduler::complete_immediately(
            &mut engine.state,
            remote.key.peer(),
            Kind::Other,
            LocalBuffer::default(),
            is_buffered,
        )),
        None => submit_atomic(engine, remote, atomic, false),
    }
}

/// Posts an atomic that returns the previous value.
#[inline]
pub fn post_fetch(
    engine: &mut Engine,
    remote: Remote<'_>,
    atomic: Atomic,
) -> Result<Request, Failure> {
    let mut previous = 0;
    let applied =
        try_post_fast_path(engine, remote, atomic.width as usize, false, |interface, imported| {
            interface
                .fetch_mapped(imported.key.at(remote.offset), atomic)
                .map(|value| previous = value)
        });
    if applied.is_none() {
        return submit_atomic(engine, remote, atomic, true);
    }
    let requests = &mut engine.state.requests;
    let (token, entry) =
        requests.acquire((Phase::Active, Kind::Other), remote.key.peer(), LocalBuffer::default());
    entry.value = previous;
    let index = token.index();
    entry.complete_single(token);
    Ok(requests.create_request(index, false))
}

fn submit_atomic(
    engine: &mut Engine,
    remote: Remote<'_>,
    atomic: Atomic,
    is_fetching: bool,
) -> Result<Request, Failure> {
    let len = atomic.width as usize;
    remote
        .check_word(atomic.width, Access::REMOTE_ATOMIC)
        .map_err(|code| remote.describe_error("atomic", len, code))?;
    let operation = Operation::Atomic { remote: remote.to_owned(), atomic, is_fetching };
    scheduler::submit(
        engine,
        remote.key.peer(),
        (Kind::Other, len),
        LocalBuffer::default(),
        operation,
    )
}

pub fn post_batch(engine: &mut Engine, batch: &Batch) -> Result<Request, Failure> {
    // The request keeps the batch alive, and its buffer is the payload of the notification.
    let payload = batch.0.notification.as_ref().map_or(&[][..], |(_, payload)| payload);
    let buffer = LocalBuffer::on_host(
        payload.as_ptr() as usize,
        payload.len(),
        Backing::Foreign(Arc::clone(&batch.0) as _),
    );
    let operation = Operation::Batch { batch: batch.clone(), step: BatchStep::Transfers(0) };
    scheduler::submit(
        engine,
        batch.0.peer,
        (Kind::Other, batch.0.bytes as usize),
        buffer,
        operation,
    )
}

/// Calls `post` to issue an operation that has no completion, if nothing is queued and its key is on the message lane. An
/// operation that `is_ordered` after earlier puts also needs the other lanes to be idle. Returns whether the transport
/// has buffered the operation, or `None` if it has not been posted.
#[inline(always)]
fn try_post_fast_path(
    engine: &mut Engine,
    remote: Remote<'_>,
    len: usize,
    is_ordered: bool,
    post: impl FnOnce(&mut Interface, &ImportedKey) -> Result<(), OpError>,
) -> Option<bool> {
    let (lane, connection) = engine.state.connections.get_ready(remote.key.peer())?;
    let imported = remote.key.imported().filter(|imported| imported.lane == MESSAGE_LANE)?;
    if is_ordered
        && (connection.flush.unordered_count > 0
            || connection.lanes.needs_flush_besides(MESSAGE_LANE))
    {
        return None;
    }
    post(&mut engine.interfaces[lane.interface], imported).ok()?;
    connection.lanes[MESSAGE_LANE].needs_flush = true;
    connection.count_operation(len);
    Some(!engine.interfaces[lane.interface].is_sent(lane.endpoint))
}
