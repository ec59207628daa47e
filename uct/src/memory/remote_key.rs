//! Remote keys, through which a worker accesses its peers' regions.

use std::ptr::NonNull;
use std::sync::{Arc, Weak};

use serde::{Deserialize, Serialize};
use ucs::blob::Format;
use uct_core::{Access, Direction, Domain, MemoryType, OpError, Route, Width};

use super::Region;
use super::buffer::format_range;
use super::pin::Pin;
use crate::{Context, Failure, Peer, deferred_free};

pub(crate) const KEY_FORMAT: Format = Format { name: "region key", tag: *b"rgn", version: 1 };

const FOREIGN_COUNTER: &str = "the counter's key belongs to another peer than the data's key";

/// The serialized form of a remote key.
#[derive(Serialize, Deserialize)]
pub(crate) struct PackedKey {
    pub context_id: u64,
    /// The id by which staged puts and gets name the region.
    pub region_id: u64,
    /// Whether the region is host memory for which its owner serves staged puts and gets.
    pub serves_host_staging: bool,
    pub len: u64,
    /// The region's address modulo 8.
    pub misalignment: u8,
    pub memory: MemoryType,
    pub access: Access,
    /// The index of each of the owner's memory domains, with the transport's key in that domain.
    pub domain_keys: Vec<(usize, Vec<u8>)>,
}

/// How a peer's region is accessed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Path {
    /// The region is host memory that is mapped into this process.
    Mapped,
    /// The transport has native puts and gets for the region.
    Native,
    /// Active messages emulate the access, while the peer makes progress.
    Emulated,
    /// The region is GPU memory that the peer copies through bounce buffers, while it makes progress.
    Staged,
}

/// Gives the worker that [unpacked](crate::Worker::unpack) it access to one region of one peer. Clones share it.
#[derive(Clone)]
#[doc(alias = "rkey")]
pub struct RemoteKey(Arc<KeyState>);

pub(crate) struct WeakRemoteKey(Weak<KeyState>);

struct KeyState {
    peer: Peer,
    description: PackedKey,
    /// Declared first, so that it is dropped before the mapping that it pins.
    pin: Pin,
    /// The error is the reason why no transport reaches the region.
    imported: Result<ImportedKey, String>,
    context: Context,
}

impl Drop for KeyState {
    fn drop(&mut self) {
        if let (Ok(imported), Some(pin)) = (&self.imported, self.pin.take()) {
            deferred_free::drop_or_defer(
                self.description.len as usize,
                (pin, imported.key.clone()),
            );
        }
    }
}

/// A remote key as the transport that reaches the region has imported it.
pub(crate) struct ImportedKey {
    pub key: uct_core::RemoteKey,
    /// The index of the connection's lane that the key belongs to.
    pub lane: usize,
    /// The local GPU on which the region is mapped, for a GPU lane.
    pub gpu: Option<u32>,
    /// The index of the lane's interface.
    pub interface: usize,
    pub context_id: u64,
    pub domain: Domain,
    pub domain_index: usize,
    /// An empty batch of the lane for each [`Direction`].
    pub empty_batches: [uct_core::Batch; 2],
}

impl ImportedKey {
    /// Returns the registration of the local `region` in this key's memory domain.
    #[inline]
    pub fn get_registration<'r>(&self, region: &'r Region) -> Option<&'r uct_core::Region> {
        let is_same_context = region.context().0.id == self.context_id;
        is_same_context.then(|| region.get_registration(&self.domain, self.domain_index))?
    }
}

impl RemoteKey {
    pub(crate) fn new(
        context: &Context,
        peer: Peer,
        packed: PackedKey,
        imported: Result<ImportedKey, String>,
    ) -> Self {
        let (description, context) =
            (PackedKey { domain_keys: Vec::new(), ..packed }, context.clone());
        Self(Arc::new(KeyState { peer, description, pin: Pin::default(), imported, context }))
    }

    /// Returns the remote address at `offset` in the region. The operation checks the offset.
    #[inline]
    pub fn at(&self, offset: u64) -> Remote<'_> {
        Remote { key: self, offset }
    }

    /// Returns the peer that owns the region.
    #[inline]
    pub fn peer(&self) -> Peer {
        self.0.peer
    }

    /// Returns the region's length in bytes.
    #[inline]
    pub fn len(&self) -> u64 {
        self.0.description.len
    }

    /// Returns whether the region's length is zero.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Returns the type of the region's memory.
    #[inline]
    pub fn memory(&self) -> MemoryType {
        self.0.description.memory
    }

    /// Returns the access rights that the key grants.
    pub fn access(&self) -> Access {
        self.0.description.access
    }

    /// Returns how the region is accessed.
    pub fn path(&self) -> Path {
        self.imported().map_or(Path::Staged, |imported| match imported.key.route() {
            Route::Mapped => Path::Mapped,
            Route::Native => Path::Native,
            Route::Emulated => Path::Emulated,
        })
    }

    /// Returns the reason why no transport reaches the region, if its path is [`Path::Staged`].
    pub fn why_staged(&self) -> Option<&str> {
        self.0.imported.as_ref().err().map(String::as_str)
    }

    /// Returns the address at which the region is mapped in this process, for the caller's own loads, stores and
    /// kernels. The address is valid while the key lives.
    #[doc(alias = "rkey_ptr")]
    pub fn direct(&self) -> Option<NonNull<u8>> {
        self.imported()?.key.direct()
    }

    /// Drops this clone, and unmaps at once the peers' GPU memory that no key uses any more. The call can wait for
    /// queued GPU work.
    pub fn close(self) {
        let context = self.0.context.clone();
        drop(self);
        context.release_idle_memory();
    }

    #[inline]
    pub(crate) fn imported(&self) -> Option<&ImportedKey> {
        self.0.imported.as_ref().ok()
    }

    pub(crate) fn region_id(&self) -> u64 {
        self.0.description.region_id
    }

    pub(crate) fn context(&self) -> &Context {
        &self.0.context
    }

    pub(crate) fn downgrade(&self) -> WeakRemoteKey {
        WeakRemoteKey(Arc::downgrade(&self.0))
    }

    /// Returns whether the region is host memory that only its owner can access, and that the owner can stage.
    pub(crate) fn is_served_by_owner(&self) -> bool {
        self.0.description.serves_host_staging && self.path() == Path::Emulated
    }

    /// Returns the address at which the copy engines of `gpu` reach the region. This pins mapped host memory.
    pub(crate) fn get_copy_engine_address(&self, gpu: u32) -> Option<usize> {
        let is_reachable = match self.memory() {
            MemoryType::Host => self.pin(&self.0.context, gpu).is_ok(),
            MemoryType::Gpu => self.imported()?.gpu == Some(gpu),
        };
        self.direct().filter(|_| is_reachable).map(|start| start.as_ptr() as usize)
    }

    /// Lets GPUs access mapped host memory at its [`direct`](Self::direct) address.
    #[inline]
    pub(crate) fn pin(&self, context: &Context, gpu: u32) -> ucs::Result<()> {
        let start =
            self.direct().filter(|_| self.path() == Path::Mapped).ok_or(OpError::Unsupported)?;
        // SAFETY: the range is always the whole mapping, and `pin` is dropped before the mapping.
        unsafe {
            self.0.pin.ensure_pinned(context, gpu, start.as_ptr() as usize, self.len() as usize)
        }
    }
}

impl WeakRemoteKey {
    pub fn upgrade(&self) -> Option<RemoteKey> {
        self.0.upgrade().map(RemoteKey)
    }

    pub fn is_live(&self) -> bool {
        self.0.strong_count() > 0
    }
}

impl std::fmt::Debug for RemoteKey {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let (len, memory, peer, path) = (self.len(), self.memory(), self.peer(), self.path());
        write!(f, "RemoteKey({len} bytes of {memory:?} memory of {peer:?}, {path:?})")
    }
}

/// A remote address: a key and an offset in its region.
#[derive(Clone, Copy, Debug)]
pub struct Remote<'a> {
    pub(crate) key: &'a RemoteKey,
    pub(crate) offset: u64,
}

impl Remote<'_> {
    /// Checks the bounds and the access right for a put or get of `len` bytes.
    #[inline]
    pub(crate) fn check(&self, direction: Direction, len: u64) -> Result<(), OpError> {
        match direction {
            Direction::Put => self.check_range(len, Access::REMOTE_WRITE),
            Direction::Get => self.check_range(len, Access::REMOTE_READ),
        }
    }

    /// Checks the bounds, `access` and the alignment of a word of `width`.
    #[inline]
    pub(crate) fn check_word(&self, width: Width, access: Access) -> Result<(), OpError> {
        self.check_range(width as u64, access)?;
        let address = self.offset.wrapping_add(self.key.0.description.misalignment.into());
        if address.is_multiple_of(width as u64) {
            return Ok(());
        }
        Err(self.reject(OpError::Misaligned, width as u64))
    }

    /// Checks that the address is a signal counter of `peer`.
    pub(crate) fn check_signal(&self, peer: Peer) -> Result<(), OpError> {
        if self.key.peer() != peer {
            let offset = self.offset;
            return Err(OpError::Invalid
                .record_arguments(format_args!("{FOREIGN_COUNTER}: offset={offset}")));
        }
        self.check_word(Width::U64, Access::REMOTE_ATOMIC)
    }

    /// Describes why `operation` on `len` bytes at this address has failed a check.
    #[cold]
    pub(crate) fn describe_error(&self, operation: &str, len: usize, code: OpError) -> Failure {
        let arguments = self.format_arguments(code, len as u64);
        match code {
            // Only `check_signal` returns this code.
            OpError::Invalid => {
                Failure::new(code, format_args!("{operation}: {FOREIGN_COUNTER}: {arguments}"))
            }
            _ => Failure::new(code, format_args!("{operation}: {code}: {arguments}")),
        }
    }

    /// Records this address and `len` as the arguments of `code`, for the callers that return only the code.
    #[cold]
    #[inline(never)]
    fn reject(self, code: OpError, len: u64) -> OpError {
        code.record_arguments(format_args!("remote memory: {}", self.format_arguments(code, len)))
    }

    fn format_arguments(&self, code: OpError, len: u64) -> String {
        format_range(code, self.offset, len, self.key.len(), self.key.access())
    }

    #[inline]
    fn check_range(&self, len: u64, access: Access) -> Result<(), OpError> {
        match self.offset.checked_add(len) {
            Some(end) if end <= self.key.len() && self.key.access().contains(access) => Ok(()),
            Some(end) if end <= self.key.len() => Err(self.reject(OpError::AccessDenied, len)),
            _ => Err(self.reject(OpError::OutOfBounds, len)),
        }
    }

    pub(crate) fn to_owned(self) -> (RemoteKey, u64) {
        (self.key.clone(), self.offset)
    }
}
