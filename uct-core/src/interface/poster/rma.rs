//! Posting puts, gets, batches, atomics and signals. Each operation uses the endpoint of its remote key.
//!
//! An *incarnation* is the random id of one opened memory domain. Comparing it shows whether local memory is registered
//! with the interface's domain.

use std::borrow::Cow;

use crate::interface::operations::CompletionMode;
use crate::interface::route::{
    can_emulate, get_max_block_len, plan_atomic, plan_signal, plan_transfer, split_descriptor,
};
use crate::interface::step::Step;
use crate::memory::{ResolvedLocal, ResolvedRemote};
use crate::provider::{Token, pack_parts};
use crate::{
    Access, Atomic, Batch, Direction, Endpoint, MAX_COPY, Memory, OpError, PostError, Poster,
    Remote, RemoteKey, Route,
};

impl Poster {
    /// Puts up to [`MAX_COPY`] bytes, which are copied before this call returns. A [`flush`](Self::flush) waits until
    /// they have been written at the target.
    #[inline(always)]
    #[doc(alias = "put_short")]
    pub fn put(&mut self, bytes: &[u8], to: Remote<'_>) -> Result<(), OpError> {
        let (endpoint, target) =
            (to.key.endpoint(), to.resolve(bytes.len() as u64, Access::REMOTE_WRITE)?);
        if bytes.len() > MAX_COPY {
            return Err(reject_copy_len(bytes.len()));
        }
        let engine = &mut *self.engine;
        match target.route {
            _ if !engine.is_ready(endpoint) => {
                Err(engine.reject_post(endpoint, OpError::WouldBlock))
            }
            _ if bytes.is_empty() => Ok(()),
            Route::Native if bytes.len() <= engine.provider.capabilities.max_inline_put => {
                // SAFETY: `target` was bounds-checked against the import that `to.key` keeps alive.
                let result =
                    unsafe { engine.provider.put_inline(endpoint.id(), target.native, bytes) };
                result.map_err(|error| engine.reject_post(endpoint, error))
            }
            Route::Mapped => {
                // SAFETY: `target` lies in a live, writable mapping, which no `&[u8]` may cover.
                unsafe { ucs::copy(bytes.as_ptr(), target.native.address as *mut u8, bytes.len()) };
                Ok(())
            }
            _ => self.put_slow_path(bytes, to),
        }
    }

    /// Puts `bytes` in one emulation message if they fit, and through a bounce buffer otherwise.
    #[inline(never)]
    fn put_slow_path(&mut self, bytes: &[u8], to: Remote<'_>) -> Result<(), OpError> {
        let (endpoint, target) =
            (to.key.endpoint(), to.resolve(bytes.len() as u64, Access::REMOTE_WRITE)?);
        if self.is_emulated(&target)
            && self.engine.post_immediately(endpoint, |engine| {
                engine.get_context(endpoint).try_emulate_short_put(target.emulated, bytes)
            })?
        {
            return Ok(());
        }
        self.put_packed(to, bytes.len(), |buffer| pack_parts(buffer, &[], bytes))
    }

    /// Puts the data that `pack` writes into a buffer of `capacity` bytes, at most [`MAX_COPY`], whose initial contents
    /// are arbitrary. `pack` returns the length of the data, and is called only if the put can be posted.
    #[doc(alias = "put_bcopy")]
    pub fn put_packed(
        &mut self,
        to: Remote<'_>,
        capacity: usize,
        pack: impl FnOnce(&mut [u8]) -> usize,
    ) -> Result<(), OpError> {
        self.engine.post_immediately(to.key.endpoint(), |_| Ok(()))?;
        self.post_bounced_transfer(Direction::Put, to, capacity, CompletionMode::Silent, pack)
    }

    /// Gets up to [`MAX_COPY`] bytes, which the completion delivers in [`bytes`](crate::Completion::bytes).
    #[doc(alias = "get_bcopy")]
    pub fn get(&mut self, from: Remote<'_>, len: usize, token: u64) -> Result<(), OpError> {
        let mode = CompletionMode::ReportWithBytes(token);
        self.post_bounced_transfer(Direction::Get, from, len, mode, |buffer| buffer.len())
    }

    /// Puts `memory` with zero copy. The operation completes when `memory` can be reused.
    #[inline]
    #[doc(alias = "put_zcopy")]
    pub fn put_from<'a>(
        &mut self,
        memory: impl Into<Memory<'a>>,
        to: Remote<'_>,
        token: u64,
    ) -> Result<(), PostError> {
        self.post_with_memory(memory.into(), Some([to.key, to.key]), |poster, local| {
            poster.start_transfer(Direction::Put, local, to, CompletionMode::Report(token))
        })
    }

    /// Fills `memory` with a zero-copy get. The operation completes when the data has arrived.
    #[inline]
    #[doc(alias = "get_zcopy")]
    pub fn get_into<'a>(
        &mut self,
        memory: impl Into<Memory<'a>>,
        from: Remote<'_>,
        token: u64,
    ) -> Result<(), PostError> {
        self.post_with_memory(memory.into(), Some([from.key, from.key]), |poster, local| {
            poster.start_transfer(Direction::Get, local, from, CompletionMode::Report(token))
        })
    }

    /// Creates an empty batch of puts or gets on `endpoint`.
    pub fn batch(&self, endpoint: Endpoint, direction: Direction) -> Batch {
        Batch::new(endpoint, direction, *self.capabilities(), self.domain().incarnation())
    }

    /// Posts `batch`. The operation completes when the sources of its puts can be reused, or its gets have arrived.
    pub fn post(&mut self, batch: &Batch, token: u64) -> Result<(), OpError> {
        batch.submit(&mut self.engine, token)
    }

    /// Returns the local address of `len` bytes of [mapped](Route::Mapped) remote memory, after checking for the rights
    /// `access`. A copy that the caller makes immediately is ordered like an operation posted now. Returns
    /// [`OpError::Unsupported`] for any other route.
    #[inline]
    pub fn resolve_mapped(
        &mut self,
        at: Remote<'_>,
        len: usize,
        access: Access,
    ) -> Result<*mut u8, OpError> {
        match at.resolve(len as u64, access)? {
            ResolvedRemote { route: Route::Mapped, native, .. } => {
                self.engine.post_immediately(at.key.endpoint(), |_| Ok(native.address as *mut u8))
            }
            _ => Err(OpError::Unsupported),
        }
    }

    /// Applies `atomic` to [mapped](Route::Mapped) memory, and returns the previous value with no completion event.
    #[inline]
    pub fn fetch_mapped(&mut self, at: Remote<'_>, atomic: Atomic) -> Result<u64, OpError> {
        at.resolve_atomic(atomic.width)?;
        let word = self.resolve_mapped(at, atomic.width as usize, Access::REMOTE_ATOMIC)?;
        // SAFETY: `word` is an aligned word of the atomic's width in a live, writable mapping.
        Ok(unsafe { atomic.apply(word) })
    }

    /// Posts `atomic` with no completion. The update is atomic with respect to all other atomics through the target's
    /// memory domain.
    #[inline]
    pub fn atomic(&mut self, at: Remote<'_>, atomic: Atomic) -> Result<(), OpError> {
        let endpoint = at.key.endpoint();
        if at.key.route() == Route::Mapped {
            return self.fetch_mapped(at, atomic).map(drop);
        }
        match plan_atomic(self.capabilities(), at, atomic, false)? {
            Step::Atomic { target, .. } => self.engine.post_immediately(endpoint, |engine| {
                engine.get_context(endpoint).post_atomic(target, &atomic, None)
            }),
            step => self.post_single_step(at.key, CompletionMode::Silent, step),
        }
    }

    /// Posts `atomic`, whose completion delivers the previous value. On mapped memory,
    /// [`fetch_mapped`](Self::fetch_mapped) is faster.
    #[inline]
    pub fn fetch(&mut self, at: Remote<'_>, atomic: Atomic, token: u64) -> Result<(), OpError> {
        let (endpoint, mode) = (at.key.endpoint(), CompletionMode::Report(token));
        if at.key.route() != Route::Mapped || !self.engine.is_ready(endpoint) {
            let step = plan_atomic(self.capabilities(), at, atomic, true)?;
            return self.post_single_step(at.key, mode, step);
        }
        let word = at.resolve_atomic(atomic.width)?.native.address as *mut u8;
        // The operation is reserved first, because a rejected post must leave the word unchanged.
        let op = self.engine.start_operation(endpoint, mode)?;
        // SAFETY: `word` is an aligned word of the atomic's width in a live, writable mapping.
        self.engine.operations.finish_pending_with(op, Ok(unsafe { atomic.apply(word) }));
        Ok(())
    }

    /// Increments the [signal](crate::Region::signal) `counter` after the data of all earlier puts on the endpoint has
    /// been written. The counter is an aligned 64-bit word that no other endpoint writes.
    #[inline]
    pub fn signal(&mut self, counter: Remote<'_>) -> Result<(), OpError> {
        self.put_signal(&[], counter, counter)
    }

    /// Posts a [`put`](Self::put) and a [`signal`](Self::signal). Either both are accepted, or neither is.
    #[inline]
    pub fn put_signal(
        &mut self,
        bytes: &[u8],
        to: Remote<'_>,
        counter: Remote<'_>,
    ) -> Result<(), OpError> {
        let endpoint = to.key.endpoint();
        let signal = plan_signal(self.capabilities(), endpoint, counter)?;
        if signal.route == Route::Emulated && self.try_emulate_put_signal(bytes, to, signal)? {
            return Ok(());
        }
        self.put(bytes, to)?;
        let engine = &mut *self.engine;
        // The put has been accepted, so a signal that cannot be posted now must be queued.
        if !engine.is_ready(endpoint) || engine.get_context(endpoint).post_signal(signal).is_err() {
            let op = engine.force_start_operation(endpoint, CompletionMode::Silent);
            engine.submit_step(endpoint, op, Step::Signal(signal));
            engine.commit_operation(op, None, |keep_alives| {
                keep_alives.push(counter.key.keep_alive())
            });
        }
        Ok(())
    }

    /// Sends the put and the signal in one message, if the put is also emulated and fits. Returns whether it did so.
    fn try_emulate_put_signal(
        &mut self,
        bytes: &[u8],
        to: Remote<'_>,
        counter: ResolvedRemote,
    ) -> Result<bool, OpError> {
        let (endpoint, target) =
            (to.key.endpoint(), to.resolve(bytes.len() as u64, Access::REMOTE_WRITE)?);
        if !self.is_emulated(&target) || !(1..=MAX_COPY).contains(&bytes.len()) {
            return Ok(false);
        }
        self.engine.post_immediately(endpoint, |engine| {
            engine.get_context(endpoint).try_emulate_short_put_signal(
                target.emulated,
                bytes,
                counter.emulated,
            )
        })
    }

    /// Posts a [`put_from`](Self::put_from) and a [`signal`](Self::signal). Either both are accepted, or neither is.
    #[inline]
    pub fn put_signal_from<'a>(
        &mut self,
        memory: impl Into<Memory<'a>>,
        to: Remote<'_>,
        counter: Remote<'_>,
        token: u64,
    ) -> Result<(), PostError> {
        self.post_with_memory(memory.into(), Some([to.key, counter.key]), |poster, local| {
            let signal = plan_signal(poster.capabilities(), to.key.endpoint(), counter)?;
            let op =
                poster.start_transfer(Direction::Put, local, to, CompletionMode::Report(token))?;
            poster.engine.submit_step(to.key.endpoint(), op, Step::Signal(signal));
            Ok(op)
        })
    }

    /// Calls `start` to start an operation on `memory`, and commits that operation so that it keeps `memory` and `keys`
    /// alive. If `start` fails, the error returns the buffer of `memory`.
    #[inline]
    pub(super) fn post_with_memory(
        &mut self,
        mut memory: Memory<'_>,
        keys: Option<[&RemoteKey; 2]>,
        start: impl FnOnce(&mut Self, ResolvedLocal) -> Result<Token, OpError>,
    ) -> Result<(), PostError> {
        let op = match memory.resolve().and_then(|local| start(self, local)) {
            Ok(op) => op,
            Err(error) => return Err(PostError { error, buffer: memory.into_buffer() }),
        };
        let slice = if let Memory::Shared(slice) = memory { Some(slice) } else { None };
        self.engine.commit_operation(op, memory.into_buffer(), |keep_alives| {
            keep_alives.extend(slice.and_then(|slice| slice.keep_alive()));
            if let Some([first_key, second_key]) = keys {
                keep_alives.push(first_key.keep_alive());
                if first_key.instance_id() != second_key.instance_id() {
                    keep_alives.push(second_key.keep_alive());
                }
            }
        });
        Ok(())
    }

    /// Starts a zero-copy put or get, and returns the uncommitted operation.
    #[inline]
    fn start_transfer(
        &mut self,
        direction: Direction,
        local: ResolvedLocal,
        remote: Remote<'_>,
        mode: CompletionMode,
    ) -> Result<Token, OpError> {
        let (route, descriptor) = plan_transfer(
            self.capabilities(),
            self.domain().incarnation(),
            direction,
            local,
            remote,
        )?;
        let (endpoint, max_block_len) =
            (remote.key.endpoint(), get_max_block_len(self.capabilities(), route));
        let op = self.engine.start_operation(endpoint, mode)?;
        let descriptors = if (1..=max_block_len).contains(&descriptor.len) {
            Cow::Borrowed(std::slice::from_ref(&descriptor))
        } else {
            split_descriptor(descriptor, max_block_len).collect()
        };
        let step = Step::Transfer { direction, route, descriptors, posted_count: 0 };
        self.engine.submit_step(endpoint, op, step);
        Ok(op)
    }

    /// Posts a transfer through a bounce buffer. `prepare` receives `capacity` bytes, and returns the length to transfer.
    fn post_bounced_transfer(
        &mut self,
        direction: Direction,
        remote: Remote<'_>,
        capacity: usize,
        mode: CompletionMode,
        prepare: impl FnOnce(&mut [u8]) -> usize,
    ) -> Result<(), OpError> {
        let endpoint = remote.key.endpoint();
        if capacity > MAX_COPY {
            return Err(reject_copy_len(capacity));
        }
        let mut buffer = self.engine.acquire_bounce_buffer(endpoint)?;
        buffer.select(..capacity)?;
        let len = prepare(&mut buffer);
        let result = if len <= capacity {
            buffer.select(..len)?;
            self.post_with_memory(buffer.into(), Some([remote.key, remote.key]), |poster, local| {
                poster.start_transfer(direction, local, remote, mode)
            })
        } else {
            let error = OpError::TooLarge
                .record_arguments(format_args!("packed_length={len}, capacity={capacity}"));
            Err(PostError { error, buffer: Some(buffer) })
        };
        if let Err(PostError { error, buffer }) = result {
            if let Some(buffer) = buffer {
                self.engine.release_uncounted_bounce_buffer(buffer);
            }
            return Err(error);
        }
        self.engine.count_bounce_buffer(endpoint);
        Ok(())
    }

    /// Posts an operation that consists of `step` alone, and that keeps `key` alive.
    #[inline]
    fn post_single_step(
        &mut self,
        key: &RemoteKey,
        mode: CompletionMode,
        step: Step<'_>,
    ) -> Result<(), OpError> {
        let op = self.engine.start_operation(key.endpoint(), mode)?;
        self.engine.submit_step(key.endpoint(), op, step);
        self.engine.commit_operation(op, None, |keep_alives| keep_alives.push(key.keep_alive()));
        Ok(())
    }

    /// Returns whether puts to `target` are emulated with active messages.
    #[inline]
    fn is_emulated(&self, target: &ResolvedRemote) -> bool {
        target.route == Route::Emulated && can_emulate(self.capabilities(), target.memory)
    }
}

#[cold]
#[inline(never)]
fn reject_copy_len(len: usize) -> OpError {
    OpError::TooLarge.record_arguments(format_args!("length={len}, MAX_COPY={MAX_COPY}"))
}
