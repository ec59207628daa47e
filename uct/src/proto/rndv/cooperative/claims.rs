//! A copy by cross-memory attach (CMA), in fragments that either side claims.
//!
//! The receiver publishes a *round*: a list of fragments of one message, with their target addresses. It claims
//! fragments from the front and reads them, while the sender claims fragments from the back and writes them. A round ends
//! before the receiver's call returns, so no write is ever in progress while the receiver's program runs.
//!
//! A claim can be revoked, because the remote `iovec` of the sender's system call is in shared memory. The receiver sets
//! its length to zero, and then waits until the sender has either released the claim or been seen outside that system
//! call. A call that starts later writes nothing.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering, fence};
use std::time::{Duration, Instant};

use rustix::io::Errno;
use ucs::{ForkGeneration, ProcessAccess, copy_process_memory, make_iovec};
use uct_core::{Attachment, CONTROL_BLOCK_LEN};

/// The most fragments in a round.
pub const MAX_FRAGMENT_COUNT: usize = 16;

/// How long the receiver polls for the release of a claim before it yields.
const SPIN_TIME: Duration = Duration::from_micros(20);
/// How long the receiver waits for the release of a claim before it revokes the claim.
const CLAIM_TIMEOUT: Duration = Duration::from_millis(1);
/// How often the receiver then looks at the sender's thread.
const OBSERVE_INTERVAL: Duration = Duration::from_micros(50);
/// For how long a check that the peer still has its pid holds. No pid is reused that quickly.
const IDENTITY_CHECK_INTERVAL: Duration = Duration::from_millis(1);

/// The shared state of the messages that one side sends. Each part has a cache line of its own.
#[repr(C)]
struct ControlBlock {
    owner: OwnerWords,
    round: RoundWords,
    write: WriteWords,
    /// The streams of the jobs whose ids are below this have been finished by the sender or cancelled by the receiver. The
    /// side that raises it past a job's id decides which. Only the word's own modification order matters.
    first_open_stream: AtomicU64,
}

const _: () = assert!(size_of::<ControlBlock>() <= CONTROL_BLOCK_LEN);

#[repr(C, align(64))]
struct OwnerWords {
    /// Starts at a random value, and changes before the sender gives up a source that it has offered.
    epoch: AtomicU64,
    /// The address of `epoch` in the sender. Reading it there also shows that the pid still belongs to the sender.
    epoch_address: AtomicU64,
}

#[repr(C, align(64))]
struct RoundWords {
    /// The bits of [`Claims`]. `fragments` is valid for as long as its round number is current.
    claims: AtomicU64,
    /// The last fragment comes first, so that the sender's first claim reads one cache line.
    fragments: [FragmentWords; MAX_FRAGMENT_COUNT],
}

/// What the sender needs of a [`Fragment`].
#[repr(C)]
struct FragmentWords {
    transfer: AtomicU64,
    offset: AtomicUsize,
    len: AtomicUsize,
    target_address: AtomicUsize,
}

/// The sender's current write. The first two words have the layout of an `iovec`.
#[repr(C, align(64))]
struct WriteWords {
    address: AtomicUsize,
    len: AtomicUsize,
    thread_id: AtomicU64,
}

/// The fragments `front..back` of a round are unclaimed. The sender's latest claim is the fragment `back`.
#[derive(Clone, Copy)]
struct Claims {
    round_number: u64,
    fragment_count: u8,
    front: u8,
    back: u8,
    is_writing: bool,
    /// Whether the sender could not write its latest claim.
    has_write_failed: bool,
}

impl Claims {
    fn from_bits(bits: u64) -> Self {
        Self {
            round_number: bits >> 26,
            fragment_count: (bits >> 18) as u8,
            front: bits as u8,
            back: (bits >> 8) as u8,
            is_writing: bits & 1 << 16 != 0,
            has_write_failed: bits & 1 << 17 != 0,
        }
    }

    fn to_bits(self) -> u64 {
        let flags = u64::from(self.is_writing) | u64::from(self.has_write_failed) << 1;
        self.round_number << 26
            | u64::from(self.fragment_count) << 18
            | flags << 16
            | u64::from(self.back) << 8
            | u64::from(self.front)
    }
}

/// A range of one of the sender's messages, and the receiver's address for its first byte.
#[derive(Clone, Copy)]
pub struct Fragment {
    /// The sender's index of the transfer.
    pub transfer: u32,
    pub source: RemoteSource,
    pub offset: usize,
    pub len: usize,
    pub target_address: usize,
}

/// The address of a message in its sender, which holds the message for as long as the sender's epoch is `epoch`.
#[derive(Clone, Copy, Debug, serde::Serialize, serde::Deserialize)]
pub struct RemoteSource {
    address: usize,
    epoch: u64,
}

/// One connection's access to its peer's memory, in both roles.
pub struct PeerMemory {
    attachment: Attachment,
    fork_generation: ForkGeneration,
    round_number: u64,
    /// Whether this side can read the peer, once that has been tried.
    can_read: Option<bool>,
    /// Whether this side can revoke the peer's claims, once that has been checked.
    can_revoke: Option<bool>,
    identity_checked_at: Option<Instant>,
}

impl PeerMemory {
    pub fn new(attachment: Attachment) -> Self {
        let memory = Self {
            attachment,
            fork_generation: ForkGeneration::current(),
            round_number: 0,
            can_read: None,
            can_revoke: None,
            identity_checked_at: None,
        };
        // The peer reads these words only after a message that this side sends later.
        let OwnerWords { epoch, epoch_address } = &memory.outbound().owner;
        epoch.store(u64::from_ne_bytes(ucs::random()), Ordering::Relaxed);
        epoch_address.store(epoch.as_ptr() as u64, Ordering::Relaxed);
        memory
    }

    fn outbound(&self) -> &ControlBlock {
        // SAFETY: the attachment keeps the block mapped. It is long enough and aligned, and consists of atomics.
        unsafe { self.attachment.local_block().cast().as_ref() }
    }

    fn inbound(&self) -> &ControlBlock {
        // SAFETY: the attachment keeps the block mapped. It is long enough and aligned, and consists of atomics.
        unsafe { self.attachment.remote_block().cast().as_ref() }
    }

    /// Lets the peer read the message at `address`, until [`revoke_sources`](Self::revoke_sources).
    pub fn offer_source(&self, address: usize) -> RemoteSource {
        RemoteSource { address, epoch: self.outbound().owner.epoch.load(Ordering::Relaxed) }
    }

    /// Makes the peer discard whatever it reads from now on of the sources that have been offered.
    pub fn revoke_sources(&self) {
        self.outbound().owner.epoch.fetch_add(1, Ordering::Relaxed);
        // Pairs with the fence in `confirm_read`: a read that sees a later store to a source also sees the new epoch.
        fence(Ordering::SeqCst);
    }

    /// Returns `false` if the peer is known to have revoked `source`.
    pub fn is_source_valid(&self, source: RemoteSource) -> bool {
        self.inbound().owner.epoch.load(Ordering::Relaxed) == source.epoch
    }

    /// Returns whether the bytes that have been read from `source` are those of its message.
    pub fn confirm_read(&self, source: RemoteSource) -> bool {
        // Pairs with the fence in `revoke_sources`.
        fence(Ordering::SeqCst);
        self.is_source_valid(source)
    }

    /// Cancels the peer's streams up to that of `job_id`. Returns the first id that was neither finished nor cancelled.
    pub fn cancel_streams(&self, job_id: u64) -> u64 {
        self.inbound().first_open_stream.fetch_max(job_id + 1, Ordering::Relaxed)
    }

    /// Marks this side's stream for `job_id` as sent. Returns `false` if the peer has cancelled it, and so sends an ATS.
    pub fn finish_stream(&self, job_id: u64) -> bool {
        let next_id = job_id.wrapping_add(1);
        self.outbound().first_open_stream.fetch_max(next_id, Ordering::Relaxed) <= job_id
    }

    pub fn is_stream_cancelled(&self, job_id: u64) -> bool {
        job_id < self.outbound().first_open_stream.load(Ordering::Relaxed)
    }

    /// Returns whether this side can read the peer's memory. The peer must have offered a source.
    pub fn can_read(&mut self) -> bool {
        if self.can_read.is_none() {
            self.can_read = match self.check_identity() {
                Ok(()) => Some(true),
                // The peer has changed its epoch during the check.
                Err(Errno::STALE) => None,
                Err(errno) => {
                    tracing::info!(
                        "long messages move only during their sender's calls, as cross-memory attach failed: {errno}"
                    );
                    Some(false)
                }
            };
        }
        self.can_read == Some(true)
    }

    /// Checks that the peer's pid can be read, and has not been reused by another process.
    fn check_identity(&self) -> Result<(), Errno> {
        let pid = self.attachment.peer_pid().ok_or(Errno::NOTSUP)?;
        let OwnerWords { epoch, epoch_address } = &self.inbound().owner;
        let (expected, mut actual) = (epoch.load(Ordering::Relaxed), 0_u64);
        let local = [make_iovec(&raw mut actual as u64, 8)];
        let remote = [make_iovec(epoch_address.load(Ordering::Relaxed), 8)];
        // SAFETY: `local` describes `actual`.
        unsafe { copy_process_memory(pid, ProcessAccess::Read, &local, &remote[..]) }?;
        if actual == expected { Ok(()) } else { Err(Errno::STALE) }
    }

    /// Returns whether this side can revoke a claim of the peer, and so may let the peer write.
    pub fn can_revoke(&mut self) -> bool {
        let pid = self.attachment.peer_pid();
        *self.can_revoke.get_or_insert_with(|| pid.is_some_and(ucs::can_observe_threads))
    }

    /// Reads `fragment` with one system call. Its source must then be [confirmed](Self::confirm_read).
    ///
    /// # Safety
    /// The target of each fragment is writable during the call.
    pub unsafe fn read_alone(&mut self, fragment: Fragment) -> Option<()> {
        // SAFETY: the caller keeps the targets writable.
        unsafe { read_fragment(self.attachment.peer_pid()?, fragment) }?;
        self.get_checked_pid().map(drop)
    }

    /// As [`read_alone`](Self::read_alone), but the sender may write fragments once `invite_sender` has been called. Returns
    /// whether it has claimed any.
    ///
    /// # Safety
    /// As for `read_alone`. There are at least two fragments, and [`can_revoke`](Self::can_revoke) has returned `true`.
    pub unsafe fn read_with_sender(
        &mut self,
        fragments: &[Fragment],
        invite_sender: impl FnOnce(),
    ) -> Option<bool> {
        let pid = self.attachment.peer_pid()?;
        // SAFETY: the caller keeps the targets writable.
        let read = |index: usize| unsafe { read_fragment(pid, *fragments.get(index)?) };
        self.publish_round(fragments);
        invite_sender();
        let (mut result, mut read_count) = (read(0), 1);
        // After a failure the remaining fragments are still claimed, which ends the sender's part.
        while read_count < fragments.len() && self.claim_front() {
            result = result.and_then(|()| read(read_count));
            read_count += 1;
        }
        if let Some(index) = self.wait_for_sender(pid) {
            result = result.and_then(|()| read(index.into()));
        }
        result.and(self.get_checked_pid()).map(|_| read_count < fragments.len())
    }

    /// Opens a round of `fragments` to the sender, with the first one claimed.
    fn publish_round(&mut self, fragments: &[Fragment]) {
        self.round_number += 1;
        let round = &self.inbound().round;
        // A sender that sees one of these stores during an earlier round also sees that round's end, so its claim fails.
        for (words, fragment) in round.fragments.iter().zip(fragments[1..].iter().rev()) {
            words.transfer.store(fragment.transfer.into(), Ordering::Release);
            words.offset.store(fragment.offset, Ordering::Release);
            words.len.store(fragment.len, Ordering::Release);
            words.target_address.store(fragment.target_address, Ordering::Release);
        }
        let claims = Claims {
            round_number: self.round_number,
            fragment_count: fragments.len() as u8,
            front: 1,
            back: fragments.len() as u8,
            is_writing: false,
            has_write_failed: false,
        };
        // Pairs with the load in `write_fragments`.
        round.claims.store(claims.to_bits(), Ordering::Release);
    }

    /// Claims the first unclaimed fragment. Returns `false` if there is none.
    fn claim_front(&self) -> bool {
        let claim = |bits| {
            let claims = Claims::from_bits(bits);
            (claims.front < claims.back)
                .then(|| Claims { front: claims.front + 1, ..claims }.to_bits())
        };
        self.inbound().round.claims.try_update(Ordering::Relaxed, Ordering::Relaxed, claim).is_ok()
    }

    /// Waits until the sender can no longer write the target of a round that has no unclaimed fragment. Returns the index
    /// of a fragment that the sender has claimed and may not have written.
    fn wait_for_sender(&self, pid: i32) -> Option<u8> {
        let (block, mut start) = (self.inbound(), None);
        loop {
            // Pairs with the release of a claim in `write_fragments`, and with the claim itself for `block.write`.
            let claims = Claims::from_bits(block.round.claims.load(Ordering::Acquire));
            if !claims.is_writing {
                return claims.has_write_failed.then_some(claims.back);
            }
            match start.get_or_insert_with(Instant::now).elapsed() {
                elapsed if elapsed < SPIN_TIME => std::hint::spin_loop(),
                elapsed if elapsed < CLAIM_TIMEOUT => std::thread::yield_now(),
                _ => {
                    block.write.len.store(0, Ordering::Relaxed);
                    // Pairs with the kernel's barrier when it next schedules a thread that is seen to be blocked below.
                    fence(Ordering::SeqCst);
                    let thread_id = block.write.thread_id.load(Ordering::Relaxed) as i32;
                    if ucs::is_outside_process_write(pid, thread_id) {
                        return Some(claims.back);
                    }
                    std::thread::sleep(OBSERVE_INTERVAL);
                }
            }
        }
    }

    /// Claims and writes fragments of the peer's current round, until none is left. `get_message` returns the bytes of
    /// this side's transfer with the given index.
    pub fn write_fragments<'a>(&mut self, get_message: impl Fn(u32) -> Option<&'a [u8]>) {
        // Pairs with the store in `publish_round`.
        let load_claims = |memory: &Self| {
            let claims = Claims::from_bits(memory.outbound().round.claims.load(Ordering::Acquire));
            (claims.front < claims.back && !claims.has_write_failed).then_some(claims)
        };
        let mut first_round_number = None;
        while let Some(claims) = load_claims(self)
            && *first_round_number.get_or_insert(claims.round_number) == claims.round_number
            && let Some(pid) = self.get_checked_pid()
        {
            let ControlBlock { round: words, write, .. } = self.outbound();
            let position = claims.fragment_count.wrapping_sub(claims.back);
            let Some(fragment) = words.fragments.get(usize::from(position)) else { return };
            let transfer = fragment.transfer.load(Ordering::Acquire) as u32;
            let [offset, len, target_address] =
                [&fragment.offset, &fragment.len, &fragment.target_address]
                    .map(|word| word.load(Ordering::Acquire));
            let Some(bytes) =
                get_message(transfer).and_then(|bytes| bytes.get(offset..)?.get(..len))
            else {
                return;
            };
            // The `iovec` is written before the claim, so that a revocation of the claim comes after it.
            write.address.store(target_address, Ordering::Relaxed);
            write.len.store(bytes.len(), Ordering::Relaxed);
            write.thread_id.store(rustix::thread::gettid().as_raw_pid() as u64, Ordering::Relaxed);
            let claimed = Claims { back: claims.back - 1, is_writing: true, ..claims }.to_bits();
            // Pairs with the load in `wait_for_sender`.
            let (success, failure) = (Ordering::AcqRel, Ordering::Relaxed);
            if words.claims.compare_exchange(claims.to_bits(), claimed, success, failure).is_err() {
                continue;
            }
            let local = [make_iovec(bytes.as_ptr() as u64, bytes.len() as u64)];
            let remote = std::ptr::slice_from_raw_parts(std::ptr::from_ref(write).cast(), 1);
            // SAFETY: `local` describes `bytes`, and `write` starts with an `iovec`.
            let result = unsafe { copy_process_memory(pid, ProcessAccess::Write, &local, remote) };
            let release = |bits| {
                let (current, has_write_failed) = (Claims::from_bits(bits), result.is_err());
                (current.round_number == claims.round_number)
                    .then(|| Claims { is_writing: false, has_write_failed, ..current }.to_bits())
            };
            // Pairs with the load in `wait_for_sender`. It fails if the receiver has begun another round.
            _ = words.claims.try_update(Ordering::Release, Ordering::Relaxed, release);
        }
    }

    /// Returns the peer's pid, if that is known to be the peer's still.
    fn get_checked_pid(&mut self) -> Option<i32> {
        let now = Instant::now();
        if self.identity_checked_at.is_none_or(|time| now - time > IDENTITY_CHECK_INTERVAL) {
            self.check_identity().ok()?;
            self.identity_checked_at = Some(now);
        }
        self.attachment.peer_pid()
    }
}

/// Reads `fragment` from the process `pid`.
///
/// # Safety
/// The target of `fragment` is writable.
unsafe fn read_fragment(pid: i32, fragment: Fragment) -> Option<()> {
    let Fragment { source, offset, len, target_address, .. } = fragment;
    let local = [make_iovec(target_address as u64, len as u64)];
    let remote = [make_iovec(source.address.wrapping_add(offset) as u64, len as u64)];
    // SAFETY: the caller keeps the `local` range writable.
    unsafe { copy_process_memory(pid, ProcessAccess::Read, &local, &remote[..]) }.ok()
}

impl Drop for PeerMemory {
    fn drop(&mut self) {
        // A forked child shares the control block, but not the sources.
        if self.fork_generation.is_current() {
            self.revoke_sources();
        }
    }
}
