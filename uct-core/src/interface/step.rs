//! The steps that an operation consists of, and their execution on the mapped, native and emulated routes.
//!
//! The *mapped* route is CPU access to the peer's shared memory, the *native* route is the transport's own operation,
//! and the *emulated* route uses active messages, which the peer's progress call handles.

use std::borrow::Cow;
use std::sync::atomic::{AtomicU64, Ordering, fence};

use super::batch::BatchTransfer;
use super::operations::OperationTable;
use super::route::can_emulate;
use crate::abi::ProviderInterface;
use crate::emulation::Emulation;
use crate::memory::ResolvedRemote;
use crate::provider::{EndpointId, RmaDescriptor, Target, Token};
use crate::{Atomic, AtomicKind, Direction, Domain, Features, OpError, Route, Width};

/// One endpoint, with the borrowed interface state that executing a step on that endpoint needs.
pub(crate) struct EndpointContext<'a> {
    pub endpoint: EndpointId,
    pub provider: &'a mut ProviderInterface,
    pub operations: &'a mut OperationTable,
    pub domain: &'a Domain,
    pub emulation: &'a mut Emulation,
}

/// One validated unit of work, whose memory and keys its operation keeps valid. A step borrows its arguments, and copies
/// them only if it has to be queued.
pub(super) enum Step<'a> {
    /// Posts `descriptors[posted_count..]`. On the emulated route, a remote address is an offset and a key is a region id.
    Transfer {
        direction: Direction,
        route: Route,
        descriptors: Cow<'a, [RmaDescriptor]>,
        posted_count: usize,
    },
    /// Posts blocks that are selected by index from two block tables.
    Batch(BatchTransfer<'a>),
    /// Sends `bytes` as an active message to the handler `id`.
    Message {
        id: u8,
        bytes: Cow<'a, [u8]>,
    },
    /// Sends a large message, whose payload is `len` bytes at `address`.
    LargeMessage {
        id: u8,
        header: Cow<'a, [u8]>,
        address: u64,
        len: u64,
    },
    Atomic {
        target: ResolvedRemote,
        atomic: Atomic,
        fetch: bool,
    },
    /// Implements `atomic` with native compare-and-swaps of the 64-bit `word`, in which its target starts at bit `shift`.
    /// `expected` is the compare value of the previous attempt.
    CompareSwapLoop {
        word: Target,
        shift: u32,
        atomic: Atomic,
        fetch: bool,
        expected: Option<u64>,
    },
    /// Increments the remote counter at this address.
    Signal(ResolvedRemote),
    /// Orders all later steps after all earlier ones.
    Fence,
    /// Orders the next message after all earlier steps, which is cheaper than a full fence.
    MessageFence,
    /// Flushes the mapped and native operations.
    FlushNative,
    /// Flushes the emulated operations, and the messages of a provider that has no native flush.
    FlushEmulated,
}

impl Step<'_> {
    pub fn into_owned(self) -> Step<'static> {
        match self {
            Self::Transfer { direction, route, descriptors, posted_count } => {
                let descriptors = descriptors[posted_count..].to_vec().into();
                Step::Transfer { direction, route, descriptors, posted_count: 0 }
            }
            Self::Batch(transfer) => Step::Batch(transfer.into_owned()),
            Self::Message { id, bytes } => Step::Message { id, bytes: bytes.into_owned().into() },
            Self::LargeMessage { id, header, address, len } => {
                Step::LargeMessage { id, header: header.into_owned().into(), address, len }
            }
            Self::Atomic { target, atomic, fetch } => Step::Atomic { target, atomic, fetch },
            Self::CompareSwapLoop { word, shift, atomic, fetch, expected } => {
                Step::CompareSwapLoop { word, shift, atomic, fetch, expected }
            }
            Self::Signal(counter) => Step::Signal(counter),
            Self::Fence => Step::Fence,
            Self::MessageFence => Step::MessageFence,
            Self::FlushNative => Step::FlushNative,
            Self::FlushEmulated => Step::FlushEmulated,
        }
    }
}

impl EndpointContext<'_> {
    /// Executes as much of `step` as possible. After `WouldBlock`, the step must be executed again later. The caller must
    /// hold a pending count of `op`.
    #[inline]
    pub(super) fn execute_step(&mut self, step: &mut Step<'_>, op: Token) -> Result<(), OpError> {
        self.finish_outbound()?;
        match *step {
            Step::Transfer { direction, route, ref descriptors, ref mut posted_count } => {
                self.post_all_descriptors(direction, route, descriptors, posted_count, op)?
            }
            Step::Batch(ref mut transfer) => transfer.execute(self, op)?,
            Step::Message { id, ref bytes } => {
                self.provider.send_short(self.endpoint, id, bytes)?
            }
            Step::LargeMessage { id, ref header, address, len } => {
                self.emulate_large_message(id, header, address, len, op)?
            }
            Step::Atomic { target, ref atomic, fetch } => {
                self.post_atomic(target, atomic, fetch.then_some(op))?
            }
            Step::CompareSwapLoop { word, shift, ref atomic, fetch, ref mut expected } => {
                let old_value =
                    self.advance_compare_swap_loop(word, shift, atomic, expected, op)?;
                self.operations[op].result = Ok(if fetch { old_value } else { 0 });
            }
            Step::Signal(counter) => self.post_signal(counter)?,
            Step::Fence => {
                // A native transfer could overtake an emulated put, whereas emulated operations stay in order.
                if self.provider.capabilities.has(Features::TRANSFER) {
                    self.flush_emulated()?;
                } else {
                    self.emulation.check_no_pending_replies()?;
                }
                // Orders this thread's loads and stores of mapped memory. Pairs with the peer's fence or acquire load.
                fence(Ordering::SeqCst);
                self.provider.fence(self.endpoint)?;
            }
            Step::MessageFence => {
                self.emulation.check_no_pending_replies()?;
                self.provider.fence(self.endpoint)?;
            }
            Step::FlushNative => {
                // Makes this thread's stores to mapped memory visible. Pairs with the peer's fence or acquire load.
                fence(Ordering::SeqCst);
                if self.provider.capabilities.has(Features::FLUSH)
                    && self.provider.flush(self.endpoint, op)?
                {
                    self.operations.add_pending(op);
                }
            }
            Step::FlushEmulated => {
                let features = self.provider.capabilities.features;
                if self.emulation.has_unflushed_operations()
                    || features.contains(Features::MESSAGES) && !features.contains(Features::FLUSH)
                {
                    self.send_ping(Some(op))?;
                }
            }
        }
        self.operations[op].started = true;
        Ok(())
    }

    /// Posts `descriptors[*posted_count..]`, and advances `posted_count` past each descriptor that has been posted.
    #[inline(always)]
    pub(super) fn post_all_descriptors(
        &mut self,
        direction: Direction,
        route: Route,
        descriptors: &[RmaDescriptor],
        posted_count: &mut usize,
        op: Token,
    ) -> Result<(), OpError> {
        while *posted_count < descriptors.len() {
            *posted_count +=
                self.post_descriptors(direction, route, &descriptors[*posted_count..], op)?;
            self.operations[op].started = true;
        }
        Ok(())
    }

    /// Posts a non-empty prefix of `descriptors`, and returns its length.
    #[inline]
    fn post_descriptors(
        &mut self,
        direction: Direction,
        route: Route,
        descriptors: &[RmaDescriptor],
        op: Token,
    ) -> Result<usize, OpError> {
        match route {
            Route::Mapped => {
                for descriptor in descriptors {
                    // SAFETY: the descriptor was validated against host memory and a mapping that `op` keeps alive.
                    unsafe { copy_mapped(direction, descriptor) };
                }
                Ok(descriptors.len())
            }
            Route::Native => {
                // SAFETY: `op` keeps the memory and the imports alive while its pending count is not 0.
                let accepted =
                    unsafe { self.provider.transfer(self.endpoint, direction, descriptors, op) }?;
                if accepted.pending {
                    self.operations.add_pending(op);
                }
                if (1..=descriptors.len()).contains(&accepted.count) {
                    Ok(accepted.count)
                } else {
                    Err(OpError::Device)
                }
            }
            Route::Emulated => {
                let RmaDescriptor { local, remote, len, remote_key, .. } = descriptors[0];
                let target = Target { address: remote, key: remote_key };
                match direction {
                    Direction::Put => self.emulate_put(target, local, len, op).map(|()| 1),
                    Direction::Get => self.emulate_get(target, local, len, op).map(|()| 1),
                }
            }
        }
    }

    /// Posts `atomic`. If `fetch_op` is given, that operation receives the previous value as its result.
    #[inline]
    pub(super) fn post_atomic(
        &mut self,
        target: ResolvedRemote,
        atomic: &Atomic,
        fetch_op: Option<Token>,
    ) -> Result<(), OpError> {
        match target.route {
            Route::Mapped => {
                // SAFETY: `target` is an aligned word of the atomic's width in a live, writable mapping.
                let old_value = unsafe { atomic.apply(target.native.address as *mut u8) };
                if let Some(op) = fetch_op {
                    self.operations[op].result = Ok(old_value);
                }
                Ok(())
            }
            Route::Native => {
                // SAFETY: `target` was bounds-checked against a live import of this endpoint.
                match unsafe {
                    self.provider.atomic(self.endpoint, target.native, atomic, fetch_op)
                } {
                    Err(OpError::Unsupported)
                        if can_emulate(&self.provider.capabilities, target.memory) =>
                    {
                        self.emulate_atomic(target.emulated, atomic, fetch_op)
                    }
                    result => {
                        if let (Ok(()), Some(op)) = (result, fetch_op) {
                            self.operations.add_pending(op);
                        }
                        result
                    }
                }
            }
            Route::Emulated => self.emulate_atomic(target.emulated, atomic, fetch_op),
        }
    }

    /// Returns the previous value of the atomic's target if the last compare-and-swap has succeeded. Otherwise posts the
    /// next attempt, and returns `WouldBlock`.
    ///
    /// A NIC's atomics are not atomic with respect to the target's CPU. An operation that the NIC lacks must therefore be
    /// built from the NIC's compare-and-swap, and not be emulated with messages.
    fn advance_compare_swap_loop(
        &mut self,
        word: Target,
        shift: u32,
        atomic: &Atomic,
        expected: &mut Option<u64>,
        op: Token,
    ) -> Result<u64, OpError> {
        let is_attempt_in_flight = self.operations[op].pending_count > 1 && expected.is_some();
        if is_attempt_in_flight {
            return Err(OpError::WouldBlock);
        }
        // The result is 0 before the first attempt, which therefore guesses 0, and at worst fetches the actual value.
        let observed_word = self.operations[op].result?;
        let mask = atomic.width.bit_mask();
        let old_value = observed_word >> shift & mask;
        let new_value = atomic.result(old_value);
        if expected.is_some_and(|expected| expected == observed_word || new_value == old_value) {
            return Ok(old_value);
        }
        let new_word = observed_word & !(mask << shift) | new_value << shift;
        let attempt = Atomic::compare_swap(Width::U64, observed_word, new_word);
        // SAFETY: `word` was bounds-checked against an import that `op` keeps alive.
        unsafe { self.provider.atomic(self.endpoint, word, &attempt, Some(op)) }?;
        self.operations.add_pending(op);
        (*expected, self.operations[op].started) = (Some(observed_word), true);
        Err(OpError::WouldBlock)
    }

    /// Increments `counter` after the data of all earlier puts on the endpoint has been written.
    #[inline]
    pub(super) fn post_signal(&mut self, counter: ResolvedRemote) -> Result<(), OpError> {
        match counter.route {
            Route::Mapped => {
                self.flush_emulated()?;
                // SAFETY: `counter` is an aligned 64-bit word in a live, writable mapping.
                let counter = unsafe { AtomicU64::from_ptr(counter.native.address as *mut u64) };
                // A locked add would stall until the data is written, and a counter with one writer needs only a store.
                // Release pairs with the acquire load in `Region::signal`.
                counter.store(counter.load(Ordering::Relaxed).wrapping_add(1), Ordering::Release);
                Ok(())
            }
            Route::Native => {
                self.flush_emulated()?;
                // SAFETY: `counter` was bounds-checked against a live import of this endpoint.
                unsafe { self.provider.signal(self.endpoint, counter.native) }
            }
            Route::Emulated => {
                self.provider.fence(self.endpoint)?;
                let increment = Atomic::new(AtomicKind::Add, Width::U64, 1);
                self.emulate_atomic(counter.emulated, &increment, None)
            }
        }
    }
}

/// Copies the blocks of `descriptor` with the CPU.
///
/// # Safety
/// Both sides of `descriptor` must be valid host memory, and the side that `direction` writes must be writable.
#[inline]
unsafe fn copy_mapped(direction: Direction, descriptor: &RmaDescriptor) {
    for index in 0..u64::from(descriptor.count) {
        let local = descriptor.local + index * descriptor.local_stride;
        let remote = descriptor.remote + index * descriptor.remote_stride;
        let (source, destination) =
            if direction == Direction::Put { (local, remote) } else { (remote, local) };
        // SAFETY: both blocks are valid and `destination` is writable. `ucs::copy` allows them to overlap, which they can
        // within one process.
        unsafe { ucs::copy(source as *const u8, destination as *mut u8, descriptor.len as usize) };
    }
}
