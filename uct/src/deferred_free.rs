//! Defers the destructors that synchronize the GPU.
//!
//! Unpinning host memory, freeing GPU memory and closing an IPC mapping all wait for every stream of the process, and
//! block other threads' kernel launches meanwhile. If one of those streams waits for something that the program has yet
//! to do, such as a posted NCCL receive, the process deadlocks. So these destructors never run inside a wait, a stream
//! call or a library thread. They go on one process-wide list, which the program's explicit calls empty.

use std::cell::Cell;
use std::marker::PhantomData;
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

use ucs::{ForkGeneration, Result};

use crate::Context;

/// With more deferred bytes than this, an explicit call frees them even while one of the library's streams waits.
const MAX_DEFERRED_BYTES: usize = 1 << 30;

/// A value whose destructor is deferred, and the number of bytes that the destructor frees or unpins.
struct Entry {
    len: usize,
    /// Whether it pins memory that the program may free once it has synchronized its stream.
    is_borrowed: bool,
    _value: Box<dyn Send>,
}

static ENTRIES: Mutex<Vec<Entry>> = Mutex::new(Vec::new());
/// The [`ForkGeneration`] that filled [`ENTRIES`], or 0 if the list is empty. It changes only under the lock. A forked
/// child reads it to leave its parent's entries, and a lock that may have been held during the fork, alone.
static ENTRIES_GENERATION: AtomicU32 = AtomicU32::new(0);
/// The sum of the lengths in [`ENTRIES`]. It changes only under the lock.
static DEFERRED_BYTES: AtomicUsize = AtomicUsize::new(0);
/// The number of live [`StreamWaitGuard`]s. It is a hint and publishes no data.
static WAITING_STREAM_COUNT: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    static IS_IN_SCOPE: Cell<bool> = const { Cell::new(false) };
    static IS_RELEASE_REQUESTED: Cell<bool> = const { Cell::new(false) };
}

/// While this guard lives, the current thread defers every destructor that synchronizes the GPU. Scopes can nest.
pub struct NonBlockingScope {
    was_in_scope: bool,
    _not_send: PhantomData<*const ()>,
}

impl NonBlockingScope {
    pub fn enter() -> Self {
        Self { was_in_scope: IS_IN_SCOPE.replace(true), _not_send: PhantomData }
    }

    /// Leaves the scope. Returns whether it suppressed a call to [`release`], which the caller should now repeat.
    pub fn exit(self) -> bool {
        IS_RELEASE_REQUESTED.get()
    }
}

impl Drop for NonBlockingScope {
    fn drop(&mut self) {
        IS_IN_SCOPE.set(self.was_in_scope);
        if !self.was_in_scope {
            IS_RELEASE_REQUESTED.set(false);
        }
    }
}

/// Marks a GPU stream that has a wait queued by this library, and is not yet known to have passed it.
pub struct StreamWaitGuard(());

impl StreamWaitGuard {
    pub fn new() -> Self {
        WAITING_STREAM_COUNT.fetch_add(1, Ordering::Relaxed);
        Self(())
    }
}

impl Drop for StreamWaitGuard {
    fn drop(&mut self) {
        WAITING_STREAM_COUNT.fetch_sub(1, Ordering::Relaxed);
    }
}

/// Adds `value`, whose destructor frees or unpins `len` bytes, to the list.
pub fn defer(len: usize, value: impl Send + 'static) {
    push_entry(Entry { len, is_borrowed: false, _value: Box::new(value) });
}

/// Drops `value` and all deferred values if this thread may block now. Otherwise [defers](defer) `value`.
pub fn drop_or_defer(len: usize, value: impl Send + 'static) {
    defer(len, value);
    if may_block() {
        release_all();
    }
}

/// Drops `value`, which pins memory that nothing keeps alive. The program may free that memory as soon as its own drop
/// returns, so `value` is deferred only inside a [`NonBlockingScope`], until [`release_borrowed`].
pub fn drop_borrowed(value: impl Send + 'static) {
    if IS_IN_SCOPE.get() {
        push_entry(Entry { len: 0, is_borrowed: true, _value: Box::new(value) });
    }
}

/// Drops the deferred values and closes idle IPC mappings, unless one of the library's streams waits. Only calls with
/// which the program explicitly frees something use this.
pub fn release(context: &Context) {
    if IS_IN_SCOPE.get() {
        IS_RELEASE_REQUESTED.set(true);
    } else if may_block() {
        release_all();
        if let Some(accelerator) = context.accelerator() {
            accelerator.release_idle_memory();
        }
    }
}

/// Drops the deferred values that cannot outlast a new region: all of them if they exceed [`MAX_DEFERRED_BYTES`], and
/// otherwise the borrowed ones, whose pinned addresses the program may have freed and allocated again.
pub fn release_before_new_region() {
    if !IS_IN_SCOPE.get() {
        let is_over_limit = is_over_limit();
        drop(take_entries(|entry| is_over_limit || entry.is_borrowed));
    }
}

/// Drops the values that [`drop_borrowed`] has deferred, even if that blocks.
pub fn release_borrowed() {
    drop(take_entries(|entry| entry.is_borrowed));
}

/// Drops all deferred values, even if that blocks. Returns whether there were any. This runs the destructors of the
/// program's owner objects, so the caller must hold no lock.
pub fn release_all() -> bool {
    !take_entries(|_| true).is_empty()
}

/// Runs `acquire`. If it fails outside a [`NonBlockingScope`], drops the deferred values, which may hold the memory that
/// it needs, and runs it again.
pub fn retry_after_release<T>(acquire: impl Fn() -> Result<T>) -> Result<T> {
    acquire()
        .or_else(|error| if !IS_IN_SCOPE.get() && release_all() { acquire() } else { Err(error) })
}

fn is_over_limit() -> bool {
    DEFERRED_BYTES.load(Ordering::Relaxed) > MAX_DEFERRED_BYTES
}

fn may_block() -> bool {
    !IS_IN_SCOPE.get() && (WAITING_STREAM_COUNT.load(Ordering::Relaxed) == 0 || is_over_limit())
}

fn lock_entries() -> MutexGuard<'static, Vec<Entry>> {
    ENTRIES.lock().unwrap_or_else(PoisonError::into_inner)
}

fn push_entry(entry: Entry) {
    let generation = ForkGeneration::current().to_bits();
    if ![0, generation].contains(&ENTRIES_GENERATION.load(Ordering::Relaxed)) {
        // The list is the parent process's. A forked child cannot use the GPU, so its destructors do not block.
        return;
    }
    let mut entries = lock_entries();
    DEFERRED_BYTES.fetch_add(entry.len, Ordering::Relaxed);
    ENTRIES_GENERATION.store(generation, Ordering::Relaxed);
    entries.push(entry);
}

fn take_entries(is_selected: impl Fn(&Entry) -> bool) -> Vec<Entry> {
    if ENTRIES_GENERATION.load(Ordering::Relaxed) != ForkGeneration::current().to_bits() {
        return Vec::new();
    }
    let mut entries = lock_entries();
    let taken: Vec<_> = entries.extract_if(.., |entry| is_selected(entry)).collect();
    DEFERRED_BYTES.fetch_sub(taken.iter().map(|entry| entry.len).sum(), Ordering::Relaxed);
    if entries.is_empty() {
        ENTRIES_GENERATION.store(0, Ordering::Relaxed);
    }
    taken
}
