//! The request pool: one entry for each accepted operation, internal operation and unexpected message.

use std::collections::VecDeque;
use std::mem;

use super::{Done, Mailbox, Request, RequestId};
use crate::deferred_free::NonBlockingScope;
use crate::memory::{Backing, LocalBuffer, buffer_cache};
use crate::proto::wire::RemoteTransfer;
use crate::tag::{Tags, UnexpectedMessage};
use crate::{Envelope, Failure, Peer};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Phase {
    #[default]
    Free,
    /// The operation waits in its connection's send queue, and can be cancelled.
    Queued,
    /// The operation is a receive that no message has matched.
    Posted,
    Active,
    Done,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Kind {
    #[default]
    Other,
    /// A send of the program. Closing the worker reports its loss.
    Send,
    Receive,
    /// An unexpected message.
    Message,
}

/// What happens when an operation completes.
#[derive(Default)]
pub enum Action {
    /// The entry keeps its result until its owner takes it.
    #[default]
    Hold,
    /// As `Hold`, and the task that waits for the request is woken.
    Wake,
    /// The result goes to the completion queue with this user word.
    Report(u64),
    /// Nobody waits for the operation, so the entry is freed.
    Release,
    /// The entry is an incoming message, which is handed to this receive.
    Forward(PendingToken),
    /// The entry is a stalled incoming message, which becomes visible to wildcard receives again.
    Unstall,
    /// The operation is a part of another one, which completes with it.
    Child(PendingToken, ChildKind),
    /// The operation has served a peer's staged get, or the staged put with this transfer id.
    Served(Option<u32>),
    /// The operation is the last flush of a closing connection.
    CloseFlush,
}

#[derive(Clone, Copy)]
pub enum ChildKind {
    /// Only the result matters.
    Plain,
    /// The child is outside the order of the message lane, so signals, fences and flushes wait for it.
    Unordered,
    /// The child is the get of a rendezvous receive.
    RendezvousGet(RemoteTransfer),
}

/// The protocol state of an entry. It is `None` in a free entry.
#[derive(Default)]
pub enum Protocol {
    #[default]
    None,
    /// A send whose RTS has left. `is_offered` means that the peer has a key to the source.
    RendezvousSend {
        sequence: u64,
        is_offered: bool,
    },
    /// A receive whose RTR has left, with the index of its transfer.
    RendezvousReceive {
        transfer: u32,
    },
    /// A receive whose data the child operation with this id reads from the sender.
    RendezvousGet {
        child: RequestId,
    },
    /// A receive that waits for the incoming message with this index.
    Forwarded {
        message: u32,
    },
    Unexpected(UnexpectedMessage),
}

/// One unit of an entry's pending count. It cannot be cloned, so each unit is completed exactly once.
#[must_use = "the operation never completes unless the token is passed to `RequestPool::complete`"]
pub struct PendingToken(u32);

impl PendingToken {
    #[inline(always)]
    pub fn index(&self) -> u32 {
        self.0
    }

    /// Converts the token to the index under which a transport or a posted queue holds it.
    #[inline(always)]
    pub fn into_raw(self) -> u32 {
        self.0
    }

    /// Reverses one call of [`into_raw`](Self::into_raw).
    #[inline(always)]
    pub fn from_raw(index: u32) -> Self {
        Self(index)
    }
}

#[derive(Default)]
pub struct Entry {
    pub phase: Phase,
    pub kind: Kind,
    /// The number of outstanding [`PendingToken`]s.
    pending_count: u32,
    pub action: Action,
    pub protocol: Protocol,
    /// The connection that the operation uses. For a posted receive it is the named peer, or the default for any peer.
    pub connection: Peer,
    pub buffer: LocalBuffer<'static>,
    /// The sender of the message, or the default if the entry has none.
    pub sender: Peer,
    /// The tags that a posted receive accepts, or the tag of the message.
    pub tags: Tags,
    /// The length of the message or transfer.
    pub len: usize,
    /// The position among the posted receives, among the sender's messages, or in the send queue.
    pub sequence: u64,
    /// The immediate data of the message, or the result of a fetching atomic.
    pub value: u64,
    pub failure: Option<Failure>,
    /// The next entry in the free list or in a match queue.
    pub next: u32,
    /// Counts the reuses of the entry, so that a stale [`RequestId`] is rejected.
    generation: u32,
    /// Whether the request has been converted to an integer.
    is_exported: bool,
}

impl Entry {
    pub fn pending_count(&self) -> u32 {
        self.pending_count
    }

    /// Completes an entry whose only token is `_token`, and that has no action and no protocol state.
    #[inline(always)]
    pub fn complete_single(&mut self, _token: PendingToken) {
        (self.pending_count, self.phase) = (0, Phase::Done);
    }

    /// Completes the posted receive `index`, whose only token its queue holds.
    #[inline(always)]
    pub fn complete_posted(&mut self, index: u32, notifier: &mut Notifier) {
        self.complete_single(PendingToken::from_raw(index));
        if !matches!(self.action, Action::Hold) {
            notifier.dispatch_action(index, &self.action);
        }
    }

    /// Records `failure`, unless the entry has failed before. Quarantined memory is leaked.
    #[cold]
    pub fn fail(&mut self, failure: Failure) {
        let is_quarantined = failure.is_quarantined();
        let first_failure = self.failure.get_or_insert(failure);
        if is_quarantined {
            first_failure.mark_quarantined();
            mem::forget(mem::take(&mut self.buffer.backing));
        }
    }

    /// Records that the operation can no longer be cancelled.
    pub fn mark_started(&mut self) {
        if self.phase == Phase::Queued {
            self.phase = Phase::Active;
        }
    }

    /// Returns whether the entry is a message that no receive waits for.
    pub fn is_unexpected_message(&self) -> bool {
        self.kind == Kind::Message && !matches!(self.action, Action::Forward(_))
    }

    /// Returns the envelope of the entry's message.
    pub fn envelope(&self) -> Envelope {
        Envelope { peer: self.sender, tag: self.tags.tag, len: self.len, immediate: self.value }
    }

    /// Drops what keeps the memory of this entry, which has `index`, valid, except the caller's vector. Returns the
    /// number of bytes written.
    #[inline(never)]
    fn release_backing(&mut self, index: u32, mailbox: &Mailbox, cache: &mut VecCache) -> usize {
        let len = self.len.min(self.buffer.capacity());
        if let Backing::Copy(copy) = &mut self.buffer.backing {
            cache.recycle(mem::take(copy));
            return len;
        }
        mailbox.clear_target(index);
        let _scope = NonBlockingScope::enter();
        match mem::take(&mut self.buffer.backing) {
            Backing::Region(region) => drop(region),
            Backing::Scatter(target) => {
                if let backing @ Backing::Vec(_) = target.into_backing() {
                    self.buffer.backing = backing;
                }
            }
            backing => drop(backing),
        }
        len
    }

    #[cold]
    fn take_failure(&mut self) -> Failure {
        let envelope = (self.sender != Peer::default()).then(|| self.envelope());
        let failure = self.failure.take().expect("the caller has checked for a failure");
        let _scope = NonBlockingScope::enter();
        mem::take(&mut self.buffer).into_failure(failure.with_envelope(envelope))
    }
}

/// A rendezvous send that has completed.
pub struct FinishedSend {
    pub connection: Peer,
    pub sequence: u64,
    pub failure: Option<Failure>,
}

/// The lists through which completed entries are found without a scan.
pub struct Notifier {
    /// The entries whose [`Action`] the progress call still has to run.
    pub finished: VecDeque<u32>,
    pub finished_sends: Vec<FinishedSend>,
    /// The completion queue: each user word, with its entry unless the operation completed in the posting call.
    pub completions: VecDeque<(u64, Option<u32>)>,
    /// The entries for which a task waits.
    pub woken: Vec<u32>,
    pub mailbox: Mailbox,
}

impl Notifier {
    #[inline]
    pub fn dispatch_action(&mut self, index: u32, action: &Action) {
        match *action {
            Action::Hold => {}
            Action::Wake => self.woken.push(index),
            Action::Report(user_data) => self.completions.push_back((user_data, Some(index))),
            _ => self.finished.push_back(index),
        }
    }

    #[inline]
    pub fn has_work(&self) -> bool {
        !self.finished.is_empty() || !self.finished_sends.is_empty()
    }
}

/// Replaces the contents of `vector` with `bytes`, with no function call for a short copy.
#[inline(always)]
pub fn assign_bytes(vector: &mut Vec<u8>, bytes: &[u8]) {
    vector.clear();
    vector.reserve(bytes.len());
    // SAFETY: `vector` has capacity for `bytes`, and is a different allocation.
    unsafe {
        ucs::copy(bytes.as_ptr(), vector.as_mut_ptr(), bytes.len());
        vector.set_len(bytes.len());
    }
}

/// A free list of short vectors, which saves an allocation when a short message is copied. Long vectors go to the
/// [`buffer_cache`].
#[derive(Default)]
pub struct VecCache(Vec<Vec<u8>>);

impl VecCache {
    const MAX_COUNT: usize = 1024;
    const MAX_CAPACITY: usize = 256;

    #[inline(always)]
    pub fn copy_bytes(&mut self, bytes: &[u8]) -> Vec<u8> {
        let Some(mut copy) = self.0.pop_if(|cached| cached.capacity() >= bytes.len()) else {
            return buffer_cache::copy_bytes(bytes);
        };
        assign_bytes(&mut copy, bytes);
        copy
    }

    #[inline(always)]
    fn recycle(&mut self, buffer: Vec<u8>) {
        if buffer.capacity() <= Self::MAX_CAPACITY && self.0.len() < Self::MAX_COUNT {
            self.0.push(buffer);
        } else {
            buffer_cache::recycle(buffer);
        }
    }
}

impl Drop for VecCache {
    fn drop(&mut self) {
        // This may be the last worker, whose timer would have freed the long vectors.
        buffer_cache::free_idle(std::time::Duration::ZERO);
    }
}

pub struct RequestPool {
    /// Declared first: its mailbox lets other threads read the buffers of `entries` until it is dropped.
    pub notifier: Notifier,
    pub entries: Vec<Entry>,
    /// The head of the free list. It equals `entries.len()` if the list is empty.
    first_free: u32,
    vec_cache: VecCache,
    /// Whether requests are converted to integers, which have no destructor.
    has_exported: bool,
}

impl RequestPool {
    pub fn new(mailbox: Mailbox) -> Self {
        let notifier = Notifier {
            finished: VecDeque::new(),
            finished_sends: Vec::new(),
            completions: VecDeque::new(),
            woken: Vec::new(),
            mailbox,
        };
        Self {
            notifier,
            entries: Vec::new(),
            first_free: 0,
            vec_cache: VecCache::default(),
            has_exported: false,
        }
    }

    /// Takes a free entry, with one pending token. Borrowed bytes are copied.
    #[inline(always)]
    pub fn acquire(
        &mut self,
        (phase, kind): (Phase, Kind),
        connection: Peer,
        buffer: LocalBuffer<'_>,
    ) -> (PendingToken, &mut Entry) {
        // With no destructor to run on a panic, the descriptor stays in registers.
        let buffer =
            mem::ManuallyDrop::new(buffer.into_owned(|bytes| self.vec_cache.copy_bytes(bytes)));
        let index = self.first_free;
        let entry = if (index as usize) < self.entries.len() {
            &mut self.entries[index as usize]
        } else {
            Self::grow(&mut self.entries, &mut self.notifier.mailbox)
        };
        self.first_free = entry.next;
        (entry.phase, entry.kind, entry.pending_count) = (phase, kind, 1);
        (entry.action, entry.connection, entry.sender) =
            (Action::Hold, connection, Peer::default());
        // A receive gets these fields from its message.
        if kind != Kind::Receive {
            (entry.tags.tag, entry.len, entry.value) = (0, 0, 0);
        }
        // A free entry owns no memory, so the old descriptor needs no drop.
        mem::forget(mem::replace(&mut entry.buffer, mem::ManuallyDrop::into_inner(buffer)));
        (PendingToken(index), entry)
    }

    /// Starts an operation that no [`Request`] refers to.
    pub fn start_internal(
        &mut self,
        action: Action,
        connection: Peer,
        buffer: LocalBuffer<'_>,
    ) -> PendingToken {
        let (token, entry) = self.acquire((Phase::Active, Kind::Other), connection, buffer);
        (entry.action, entry.len) = (action, entry.buffer.len);
        token
    }

    /// Creates an entry that is done with `failure`, and returns its index.
    #[cold]
    pub fn create_failed(&mut self, failure: Failure) -> u32 {
        let token = self.start_internal(Action::Hold, Peer::default(), LocalBuffer::default());
        let index = token.index();
        self.complete(token, Err(failure));
        index
    }

    /// Starts an operation that the entry `parent` waits for.
    pub fn start_child(
        &mut self,
        (parent, kind): (u32, ChildKind),
        connection: Peer,
        buffer: LocalBuffer<'_>,
    ) -> PendingToken {
        let action = Action::Child(self.retain(parent), kind);
        self.start_internal(action, connection, buffer)
    }

    /// Makes `parent` wait for `child` if the transport has accepted the child's post, and frees the child if not. The
    /// transport's completion returns the child's token.
    pub fn attach_posted_child(
        &mut self,
        child: PendingToken,
        (parent, kind): (u32, ChildKind),
        posted: Result<(), uct_core::OpError>,
    ) -> Result<RequestId, uct_core::OpError> {
        let index = child.into_raw();
        posted.inspect_err(|_| self.free(index))?;
        self[index].action = Action::Child(self.retain(parent), kind);
        Ok(self.get_id(index))
    }

    /// Appends a free entry, when the free list is empty.
    #[cold]
    fn grow<'a>(entries: &'a mut Vec<Entry>, mailbox: &mut Mailbox) -> &'a mut Entry {
        // Each worker's generations start far from those of the others, so that foreign ids are rejected too.
        let generation = mailbox.worker_id().wrapping_mul(0x9e37_79b9);
        let entry_count = entries.len() + 1;
        mailbox.reserve_targets(entry_count);
        entries.push_mut(Entry { generation, next: entry_count as u32, ..Entry::default() })
    }

    /// Adds a pending token to an entry. An unexpected message that was complete becomes active.
    #[inline]
    pub fn retain(&mut self, index: u32) -> PendingToken {
        let entry = &mut self[index];
        entry.pending_count += 1;
        if entry.phase == Phase::Done {
            entry.phase = Phase::Active;
        }
        PendingToken(index)
    }

    /// Returns a token to its entry, which completes when it has none outstanding. The first failure is kept.
    #[inline(always)]
    pub fn complete(&mut self, token: PendingToken, result: Result<(), Failure>) {
        let entry = &mut self.entries[token.0 as usize];
        if let Err(failure) = result {
            entry.fail(failure);
        }
        entry.pending_count -= 1;
        if entry.pending_count == 0 {
            entry.phase = Phase::Done;
            if !matches!(entry.protocol, Protocol::None)
                || matches!(entry.buffer.backing, Backing::Scatter(_))
            {
                self.finish_protocol(token.0);
            }
            self.notifier.dispatch_action(token.0, &self.entries[token.0 as usize].action);
        }
    }

    #[inline(never)]
    fn finish_protocol(&mut self, index: u32) {
        let entry = &mut self.entries[index as usize];
        if let (Backing::Scatter(target), None) = (&mut entry.buffer.backing, &entry.failure) {
            // SAFETY: the entry has completed without a failure, so its whole message has arrived.
            entry.failure = unsafe { target.unpack(entry.buffer.len) }.err();
        }
        match entry.protocol {
            Protocol::Unexpected(_) => return,
            Protocol::RendezvousSend { sequence, .. } => {
                let (connection, failure) = (entry.connection, entry.failure.clone());
                self.notifier.finished_sends.push(FinishedSend { connection, sequence, failure });
            }
            _ => {}
        }
        entry.protocol = Protocol::None;
    }

    /// Sets what happens on completion. If the entry is done, that happens now.
    pub fn set_action(&mut self, index: u32, action: Action) {
        let entry = &mut self.entries[index as usize];
        entry.action = action;
        if entry.phase == Phase::Done {
            self.notifier.dispatch_action(index, &entry.action);
        }
    }

    /// Frees an entry that is done, and returns its result.
    #[inline(always)]
    pub fn take_result(&mut self, index: u32) -> Result<Done, Failure> {
        let entry = &mut self.entries[index as usize];
        (entry.phase, entry.generation) = (Phase::Free, entry.generation.wrapping_add(1));
        entry.next = mem::replace(&mut self.first_free, index);
        if entry.failure.is_some() {
            self.notifier.mailbox.clear_target(index);
            return Err(entry.take_failure());
        }
        let len = match entry.buffer.backing {
            Backing::Vec(_) | Backing::Caller => entry.len,
            _ => entry.release_backing(index, &self.notifier.mailbox, &mut self.vec_cache),
        };
        let Entry { sender: peer, tags: Tags { tag, .. }, len: message_len, value, kind, .. } =
            *entry;
        // A vector that a call returned would pass through the stack, where copying it stalls store forwarding.
        let buffer = match &mut entry.buffer.backing {
            Backing::Vec(buffer) => mem::take(buffer),
            _ => Vec::new(),
        };
        let (immediate, value) = if kind == Kind::Receive { (value, 0) } else { (0, value) };
        Ok(Done { peer, tag, len, message_len, immediate, value, buffer })
    }

    /// Frees an entry that has no outstanding token, and discards its result.
    #[inline(always)]
    pub fn free(&mut self, index: u32) {
        self[index].protocol = Protocol::None;
        drop(self.take_result(index));
    }

    /// Returns whether safe code can drop the entry `index` as a receive and reuse its target, all without a call on the worker.
    pub fn is_droppable_without_worker(&self, index: u32) -> bool {
        let Entry { kind, action, buffer, .. } = &self[index];
        matches!((kind, action, &buffer.backing), (Kind::Receive, Action::Hold, Backing::Region(_)))
            && !self.has_exported
            && !self.notifier.mailbox.has_delivery_hook()
    }

    /// Creates the caller's handle to an entry.
    #[inline(always)]
    pub fn create_request(&self, index: u32, is_receive: bool) -> Request {
        Request::new(self.notifier.mailbox.worker_id(), index, is_receive)
    }

    /// Returns the entry of `request`, if that belongs to this worker.
    #[inline(always)]
    pub fn get(&self, request: &Request) -> Option<&Entry> {
        let is_local = request.worker_id() == self.notifier.mailbox.worker_id();
        self.entries.get(request.index() as usize).filter(|_| is_local)
    }

    #[inline]
    pub fn get_id(&self, index: u32) -> RequestId {
        RequestId::new(self[index].generation, index)
    }

    /// Returns the index of the entry that `id` names, unless that has been freed.
    #[inline]
    pub fn resolve_id(&self, id: RequestId) -> Option<u32> {
        let (generation, index) = id.split();
        let entry = self.entries.get(index as usize)?;
        (entry.generation == generation && entry.phase != Phase::Free).then_some(index)
    }

    /// Converts a request to an integer, which is 0 if the request needs no wait.
    #[inline]
    pub fn export(&mut self, request: Request) -> u64 {
        if request.is_immediate() {
            return request.into_index().into();
        } else if self.get(&request).is_none() {
            return 0;
        }
        let index = request.into_index();
        (self[index].is_exported, self.has_exported) = (true, true);
        self.get_id(index).to_bits()
    }

    /// Reverses one call of [`export`](Self::export), if the entry is a message exactly when `is_message` says so.
    #[inline]
    pub fn import(&mut self, bits: u64, is_message: bool) -> Option<Request> {
        let (generation, index) = RequestId::from_bits(bits).split();
        match self.entries.get_mut(index as usize).filter(|_| index < Request::INDEX_LIMIT) {
            Some(entry)
                if entry.is_exported
                    && entry.generation == generation
                    && (entry.kind == Kind::Message) == is_message =>
            {
                entry.is_exported = false;
                let is_receive = entry.kind == Kind::Receive;
                Some(self.create_request(index, is_receive))
            }
            _ => (bits == 0 && !is_message).then_some(Request::DONE),
        }
    }
}

impl std::ops::Index<u32> for RequestPool {
    type Output = Entry;

    #[inline(always)]
    fn index(&self, index: u32) -> &Entry {
        &self.entries[index as usize]
    }
}

impl std::ops::IndexMut<u32> for RequestPool {
    #[inline(always)]
    fn index_mut(&mut self, index: u32) -> &mut Entry {
        &mut self.entries[index as usize]
    }
}
