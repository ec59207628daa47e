//! The way by which other threads, and destructors, reach a worker that they do not hold.
//!
//! A [`Request`](super::Request) finds its mailbox through a table of all workers. A counted reference in each request
//! would cost every operation two locked instructions, which stall on the stores to a peer's ring.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};

use ucs::ForkGeneration;

use super::RequestId;
use crate::Context;
use crate::memory::{Backing, LocalBuffer};
use crate::sync::lock;

/// The mailboxes of one process's workers, by worker id.
struct MailboxTable {
    fork_generation: ForkGeneration,
    mailboxes: Mutex<BTreeMap<u32, Arc<SharedMailbox>>>,
    /// A forked child has its own table, because a thread of the parent may have held `mailboxes` during the fork.
    child_table: OnceLock<Box<MailboxTable>>,
}

fn lock_mailboxes() -> MutexGuard<'static, BTreeMap<u32, Arc<SharedMailbox>>> {
    static FIRST_TABLE: OnceLock<Box<MailboxTable>> = OnceLock::new();
    let create_table = || {
        Box::new(MailboxTable {
            fork_generation: ForkGeneration::current(),
            mailboxes: Mutex::default(),
            child_table: OnceLock::new(),
        })
    };
    let mut table = FIRST_TABLE.get_or_init(create_table);
    while !table.fork_generation.is_current() {
        table = table.child_table.get_or_init(create_table);
    }
    lock(&table.mailboxes)
}

/// What has been left for a worker.
#[derive(Default)]
pub struct Mail {
    /// The index of each dropped request, with the snapshot of its target if one was taken.
    pub dropped: Vec<(u32, Option<Snapshot>)>,
    pub cancelled: Vec<RequestId>,
}

/// The contents of a receive's target at the time when its request was dropped.
///
/// The program may overwrite its region as soon as it has dropped the request, but the worker withdraws the receive
/// only in its next call. The message is then restored from the snapshot.
pub struct Snapshot {
    pub bytes: Vec<u8>,
    /// The worker's activity count before the copy.
    activity: u64,
}

impl Snapshot {
    /// Returns whether no poll can have written the target since the copy, when the activity count is `activity`.
    pub fn is_current(&self, activity: u64) -> bool {
        self.activity as u32 == activity as u32
    }
}

/// The address and message length of a matched receive into a region. The length is 0 for any other entry.
#[derive(Default)]
struct TargetRecord {
    address: AtomicUsize,
    len: AtomicUsize,
}

struct SharedMailbox {
    /// A hint to lock `contents`, which orders everything else.
    has_mail: AtomicBool,
    is_woken: AtomicBool,
    /// The low 32 bits count the polls that have found work, and the high bits count the changes that write no receive's
    /// target. Only the worker writes it.
    activity: AtomicU64,
    waker: uct_core::Waker,
    fork_generation: ForkGeneration,
    /// Locks the worker and delivers its mail, if a [`Handle`](crate::Handle) owns it.
    deliver_now: OnceLock<Box<dyn Fn() + Send + Sync>>,
    /// `None` once the worker has been dropped.
    contents: Mutex<Option<MailboxContents>>,
}

struct MailboxContents {
    mail: Mail,
    targets: Arc<[TargetRecord]>,
    context: Context,
}

impl SharedMailbox {
    fn post(&self, update: impl FnOnce(&mut MailboxContents)) {
        if let Some(contents) = &mut *lock(&self.contents) {
            update(contents);
            self.has_mail.store(true, Ordering::Relaxed);
        }
        self.waker.wake();
    }

    fn take_snapshot(&self, contents: &MailboxContents, index: u32) -> Option<Snapshot> {
        // Pairs with the store in `Mailbox::record_activity`: the copy sees the bytes of every counted poll.
        let activity = self.activity.load(Ordering::Acquire);
        let record = contents.targets.get(index as usize)?;
        // Pairs with the store in `Mailbox::record_target`.
        let len = Some(record.len.load(Ordering::Acquire)).filter(|&len| len > 0)?;
        let address = record.address.load(Ordering::Relaxed);
        let location = contents.context.locate_pointer(address);
        // The entry keeps the region alive until the worker has read this mail, which needs the lock that is held.
        let target = LocalBuffer { address, len, location, backing: Backing::Caller };
        Some(Snapshot { bytes: target.read_prefix(&contents.context, len).ok()?, activity })
    }
}

/// Tells a worker that the request with `index` has been dropped.
#[cold]
pub(super) fn report_drop(worker_id: u32, index: u32, is_receive: bool) {
    let Some(shared) = lock_mailboxes().get(&worker_id).cloned() else { return };
    shared.post(|contents| {
        let snapshot = if is_receive { shared.take_snapshot(contents, index) } else { None };
        contents.mail.dropped.push((index, snapshot));
    });
    // A progress thread could otherwise write the target after the drop has returned.
    if is_receive && let Some(deliver_now) = shared.deliver_now.get() {
        deliver_now();
    }
}

/// A worker's end of its mailbox.
pub struct Mailbox {
    worker_id: u32,
    shared: Arc<SharedMailbox>,
    /// The same table as in the shared contents, indexed by pool entry.
    targets: Arc<[TargetRecord]>,
}

impl Mailbox {
    pub fn new(context: &Context, waker: uct_core::Waker) -> Self {
        static NEXT_WORKER_ID: AtomicU32 = AtomicU32::new(1);
        let (worker_id, targets) = (NEXT_WORKER_ID.fetch_add(1, Ordering::Relaxed), Arc::default());
        let contents = MailboxContents {
            mail: Mail::default(),
            targets: Arc::clone(&targets),
            context: context.clone(),
        };
        let shared = Arc::new(SharedMailbox {
            has_mail: AtomicBool::new(false),
            is_woken: AtomicBool::new(false),
            activity: AtomicU64::new(0),
            waker,
            fork_generation: ForkGeneration::current(),
            deliver_now: OnceLock::new(),
            contents: Mutex::new(Some(contents)),
        });
        lock_mailboxes().insert(worker_id, shared.clone());
        Self { worker_id, shared, targets }
    }

    #[inline(always)]
    pub fn worker_id(&self) -> u32 {
        self.worker_id
    }

    /// Returns `false` in a forked child, which must leave its parent's connections alone.
    pub fn is_in_owner_process(&self) -> bool {
        self.shared.fork_generation.is_current()
    }

    #[inline(always)]
    pub fn has_mail(&self) -> bool {
        self.shared.has_mail.load(Ordering::Relaxed)
    }

    pub fn take_mail(&self) -> Mail {
        let mut contents = lock(&self.shared.contents);
        self.shared.has_mail.store(false, Ordering::Relaxed);
        contents.as_mut().map(|contents| std::mem::take(&mut contents.mail)).unwrap_or_default()
    }

    /// Returns whether a [`Waker`] has been used since the last call.
    pub fn take_wakeup(&self) -> bool {
        // Pairs with the store in `Waker::wake`.
        self.shared.is_woken.load(Ordering::Relaxed)
            && self.shared.is_woken.swap(false, Ordering::Acquire)
    }

    /// Returns a counter that changes whenever the worker has done something.
    #[inline(always)]
    pub fn activity(&self) -> u64 {
        self.shared.activity.load(Ordering::Relaxed)
    }

    #[inline(always)]
    pub fn record_activity(&self) {
        // Pairs with the load in `take_snapshot`.
        self.shared.activity.store(self.activity().wrapping_add(1), Ordering::Release);
    }

    /// As [`record_activity`](Self::record_activity), for a change that leaves the snapshots of targets valid.
    #[inline(always)]
    pub fn record_change(&self) {
        self.shared.activity.store(self.activity().wrapping_add(1 << 32), Ordering::Release);
    }

    /// Makes the target table hold at least `entry_count` records.
    pub fn reserve_targets(&mut self, entry_count: usize) {
        if entry_count <= self.targets.len() {
            return;
        }
        let copy_record = |index: usize| {
            let load = |word: &AtomicUsize| AtomicUsize::new(word.load(Ordering::Relaxed));
            let record = self.targets.get(index);
            record.map_or_else(TargetRecord::default, |record| TargetRecord {
                address: load(&record.address),
                len: load(&record.len),
            })
        };
        self.targets = (0..2 * entry_count).map(copy_record).collect();
        if let Some(contents) = &mut *lock(&self.shared.contents) {
            contents.targets = self.targets.clone();
        }
    }

    /// Records that the receive `index` has matched a message of `len` bytes, if its `target` is part of a region.
    #[inline(always)]
    pub fn record_target(&self, index: u32, target: &LocalBuffer<'_>, len: usize) {
        if let Backing::Region(_) = target.backing {
            let record = &self.targets[index as usize];
            record.address.store(target.address, Ordering::Relaxed);
            // Pairs with the load in `take_snapshot`.
            record.len.store(len, Ordering::Release);
        }
    }

    #[inline]
    pub fn clear_target(&self, index: u32) {
        self.targets[index as usize].len.store(0, Ordering::Relaxed);
    }

    /// Installs the function by which a dropped receive is withdrawn before its destructor returns.
    pub fn set_delivery_hook(&self, deliver_now: impl Fn() + Send + Sync + 'static) {
        self.shared.deliver_now.get_or_init(|| Box::new(deliver_now));
    }

    pub fn has_delivery_hook(&self) -> bool {
        self.shared.deliver_now.get().is_some()
    }

    pub fn create_waker(&self) -> Waker {
        Waker(self.shared.clone())
    }

    pub fn create_canceller(&self) -> Canceller {
        Canceller(self.shared.clone())
    }
}

impl Drop for Mailbox {
    fn drop(&mut self) {
        // In a forked child, a thread of the parent may have held the locks.
        if self.is_in_owner_process() {
            lock_mailboxes().remove(&self.worker_id);
            let _contents = lock(&self.shared.contents).take();
        }
    }
}

/// Ends a worker's current or next sleep, from any thread.
#[derive(Clone)]
pub struct Waker(Arc<SharedMailbox>);

impl Waker {
    /// Wakes the worker, which then sees everything that this thread did before the call.
    pub fn wake(&self) {
        // Pairs with the swap in `Mailbox::take_wakeup`.
        self.0.is_woken.store(true, Ordering::Release);
        self.0.post(|_| {});
    }
}

/// Cancels a worker's operations from any thread, without holding the worker.
#[derive(Clone)]
pub struct Canceller(Arc<SharedMailbox>);

impl Canceller {
    /// Wakes the worker, which tries to [cancel](crate::Worker::cancel) the operation in its next progress call. The
    /// operation's result shows whether that succeeded.
    pub fn cancel(&self, id: RequestId) {
        self.0.post(|contents| contents.mail.cancelled.push(id));
    }
}

impl std::fmt::Debug for Waker {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Waker").finish_non_exhaustive()
    }
}

impl std::fmt::Debug for Canceller {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Canceller").finish_non_exhaustive()
    }
}
