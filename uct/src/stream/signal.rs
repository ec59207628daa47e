//! The two ends of a signal counter that streams can wait on.
//!
//! A peer increments the signal after each put: its GPU stream writes the words through a mapping, or else its *proxy*,
//! the host thread that performs transfers on behalf of streams, posts the increments.
//!
//! A signal is three 64-bit words of host memory:
//!
//! - The **count** is the signal's value. It never exceeds the number of puts whose data has arrived.
//! - The **wait word** is what streams wait on. The writer keeps it equal to the count, but when the writer's connection
//!   ends, the local proxy forces it to [`UNBLOCKED`] so that no stream waits forever.
//! - The **invalid flag** is set by the writer when its own connection has ended. Its streams are then unblocked, and
//!   may overwrite data that this side has not read yet, so pending waits must fail.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};

use ucs::{Error, Result};
use uct_core::{Access, MemoryType, OpError, Width};

use crate::{Failure, Path, Peer, Region, RemoteKey};

/// The value that satisfies every wait. It is above every count, and within 2^63 of each, because a GPU compares
/// cyclically.
pub const UNBLOCKED: u64 = 1 << 62;

const COUNT_OFFSET: usize = 0;
pub const WAIT_WORD_OFFSET: usize = 8;
const INVALID_FLAG_OFFSET: usize = 16;

/// The waiting end of a signal.
pub struct SignalCounter {
    region: Region,
    offset: usize,
    /// The peer that increments the signal.
    pub peer: Peer,
    peer_name: String,
    /// Set when the wait word is forced to [`UNBLOCKED`].
    termination: OnceLock<Termination>,
    /// The count that the peer will reach even if no stream waits for it.
    expected_count: AtomicU64,
}

/// Why a signal will not be incremented any more.
struct Termination {
    error: Error,
    /// Whether this side ended the connection.
    is_local: bool,
    final_count: u64,
}

impl SignalCounter {
    /// The size of one signal. It is a whole cache line, because each signal has a different writer.
    pub const LEN: usize = 64;

    /// Creates the signal at `offset` of `region`, which is zeroed host memory.
    pub fn new(region: &Region, offset: usize, peer: Peer, peer_name: String) -> Self {
        Self {
            region: region.clone(),
            offset,
            peer,
            peer_name,
            termination: OnceLock::new(),
            expected_count: AtomicU64::new(0),
        }
    }

    /// Returns the region that holds the signal's words.
    pub fn region(&self) -> &Region {
        &self.region
    }

    fn get_word(&self, word_offset: usize) -> &AtomicU64 {
        let word = self.region.atomic_u64(self.offset + word_offset);
        word.expect("a signal is aligned and inside its region")
    }

    /// Returns the address of the count word.
    pub fn address(&self) -> usize {
        self.get_word(COUNT_OFFSET).as_ptr() as usize
    }

    pub fn count(&self) -> u64 {
        // Pairs with the writer's release store, so the data of the counted puts is visible.
        self.get_word(COUNT_OFFSET).load(Ordering::Acquire)
    }

    /// Raises the signal to `count` on the peer's behalf, unless it has been terminated.
    pub fn advance_to(&self, count: u64) {
        if self.termination.get().is_none() {
            for word_offset in [COUNT_OFFSET, WAIT_WORD_OFFSET] {
                // Pairs with the waiter's acquire load.
                self.get_word(word_offset).fetch_max(count, Ordering::Release);
            }
        }
    }

    /// Unblocks every wait, because the connection has ended with `failure`. Calling it again undoes a late write by
    /// the peer's GPU, and keeps the first failure.
    pub fn terminate(&self, failure: &Failure) {
        self.termination.get_or_init(|| Termination {
            error: failure.clone().into(),
            is_local: failure.code() == OpError::Aborted,
            final_count: self.count(),
        });
        // Pairs with the waiter's acquire load, after which `termination` is visible.
        self.get_word(WAIT_WORD_OFFSET).store(UNBLOCKED, Ordering::Release);
    }

    /// Records that the peer will raise the signal to `count`. The memory must stay registered until then, because a
    /// signal to a freed region would end the connection.
    pub fn set_expected_count(&self, count: u64) {
        self.expected_count.store(count, Ordering::Relaxed);
    }

    /// Returns whether the [expected count](Self::set_expected_count) has not been reached.
    pub fn is_expecting_signals(&self) -> bool {
        self.get_word(WAIT_WORD_OFFSET).load(Ordering::Relaxed)
            < self.expected_count.load(Ordering::Relaxed)
    }

    /// Fails if a wait for `count` is unblocked without being satisfied, or if the data that it covers is invalid.
    pub fn check_wait(&self, count: u64) -> Result<()> {
        // Pairs with the store in `RemoteSignal::invalidate`. After a local abort the peer sets the flag in reaction,
        // so the abort is the reason to report.
        let is_invalid =
            count > 0 && self.get_word(INVALID_FLAG_OFFSET).load(Ordering::Acquire) != 0;
        match self.termination.get() {
            Some(end) if end.final_count < count || is_invalid && end.is_local => {
                Err(end.error.clone())
            }
            _ if is_invalid => Err(Error::unavailable(
                &self.peer_name,
                format_args!("the connection has ended, so the data of signal {count} is invalid"),
            )),
            _ => Ok(()),
        }
    }
}

/// The incrementing end of a signal.
pub struct RemoteSignal {
    pub key: RemoteKey,
    pub offset: u64,
    /// Whether streams write the mapped words directly, rather than through the proxy. It never changes, because
    /// writes by the two routes could overtake each other.
    pub is_direct: bool,
    /// How many increments have been queued.
    pub queued_count: AtomicU64,
}

impl RemoteSignal {
    /// Validates the signal at `offset` of `key`. `is_data_proxied` says that the proxy puts the data that the signal
    /// covers, in which case the proxy must also write the signal.
    pub fn new(key: &RemoteKey, offset: u64, is_data_proxied: bool) -> Result<Self> {
        let is_valid_word = |word_offset: usize| {
            let word = key.at(offset.saturating_add(word_offset as u64));
            word.check_word(Width::U64, Access::REMOTE_ATOMIC).is_ok()
        };
        if key.memory() != MemoryType::Host
            || !is_valid_word(COUNT_OFFSET)
            || !is_valid_word(INVALID_FLAG_OFFSET)
        {
            return Err(Error::invalid(
                format_args!("signal at offset {offset} of {key:?}"),
                "expected three aligned 64-bit words of host memory with atomic access",
            ));
        }
        let is_direct = key.path() == Path::Mapped && !is_data_proxied;
        Ok(Self { key: key.clone(), offset, is_direct, queued_count: AtomicU64::new(0) })
    }

    /// Returns the local address of the count word if streams write it directly.
    pub fn get_direct_address(&self) -> Option<usize> {
        let base = self.key.direct().filter(|_| self.is_direct)?;
        Some(base.as_ptr() as usize + self.offset as usize)
    }

    /// Makes the peer's waits fail. Only a direct signal needs this, since streams can increment it with no connection.
    pub fn invalidate(&self) {
        if let Some(address) = self.get_direct_address() {
            // SAFETY: `new` checked that the flag is an aligned, writable word of host memory, which `self.key` maps.
            let flag = unsafe { AtomicU64::from_ptr((address + INVALID_FLAG_OFFSET) as *mut u64) };
            // Ordered before the stores that unblock the local streams, and so before anything that those then write.
            flag.store(1, Ordering::SeqCst);
        }
    }
}
