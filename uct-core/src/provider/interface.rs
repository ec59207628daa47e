//! The provider's side of an interface: connection establishment, progress and the data path.

use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;

use ucs::{Error, Result, Secret};

use super::{
    AcceptedTransfer, Direction, EndpointId, Events, Import, IndexedTransfer, KeyToImport,
    PeerProcess, RmaDescriptor, Segment, Target, Token,
};
use crate::{Atomic, Capabilities, OpError};

/// The result of arming an interface's wake-up file descriptor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum ArmStatus {
    /// Events may be pending, so the caller must make progress instead of sleeping.
    Busy,
    /// The file descriptor becomes readable at the next event, so the caller can sleep.
    Armed,
}

/// The state of a closed endpoint's outstanding operations.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum DrainStatus {
    /// Neither the provider nor a device will access the operations' local memory again.
    Drained,
    /// A device might still access the operations' local memory, so the core never frees or reuses that memory.
    Unknown,
}

/// One transport on one device. No method may block on a peer.
///
/// A method that returns `WouldBlock` must have had no effect, and the provider must later report a
/// [`writable`](Events::writable) event, which also wakes a sleeping caller. Any other error rejects only that
/// operation; report an endpoint failure from [`progress`](Self::progress). The optional operations return
/// `Unsupported` by default, and the core calls them only if the [`Capabilities`] include them.
///
/// # Safety
/// The core's safe API relies on these guarantees:
/// - The bytes of an event stay valid as [`RawEvent`](super::RawEvent) describes.
/// - An operation does not access its local memory after it has completed or its endpoint has been drained.
/// - A successful [`import`](Self::import) covers the whole length that its key claims.
/// - The blocks that [`attach`](Self::attach) returns are as [`PeerProcess`] describes.
#[allow(unused_variables)]
#[doc(alias = "iface")]
pub unsafe trait Interface: Send + 'static {
    /// Returns the interface's capabilities, which must not change.
    fn capabilities(&self) -> Capabilities;

    /// Returns the address for a peer's [`connect`](Self::connect). The core adds a format version, the transport's
    /// name, the domain's incarnation id and the secret.
    fn address(&self) -> Vec<u8>;

    /// Describes the parameters that the interface was opened with, in the format of
    /// [`Device::notes`](super::Device::notes).
    fn notes(&self) -> String {
        String::new()
    }

    /// Checks, without connecting, whether `address` appears reachable. An error gives the reason why it is not.
    fn check_reachable(&self, address: &[u8]) -> Result<()>;

    /// Starts a connection to `address`. A `connected` or `failed` event follows. Returns the new endpoint and the
    /// connection offer, which is empty without `Features::OFFERS`.
    ///
    /// Endpoints are bidirectional. Any number of endpoints may connect to the same peer, or to this interface itself.
    fn connect(&mut self, address: &[u8], secret: Secret) -> Result<(EndpointId, Vec<u8>)>;

    /// Creates the passive endpoint for a peer's `offer`, and returns it with the answer. A `connected` or `failed`
    /// event follows.
    fn accept(&mut self, offer: &[u8]) -> Result<(EndpointId, Vec<u8>)> {
        Err(Error::unsupported("accepting a connection offer", NO_OFFERS))
    }

    /// Completes the connection of `endpoint` with the peer's `answer`. After a success, the core does not call this
    /// method again for that endpoint.
    fn finish(&mut self, endpoint: EndpointId, answer: &[u8]) -> Result<()> {
        Err(Error::unsupported("applying a connection answer", NO_OFFERS))
    }

    /// Closes `endpoint` in bounded time, in any state, and reports no further event for it. Flushed operations must
    /// still arrive, and the peer gets a `failed` event. The core closes every endpoint before dropping the interface.
    fn close(&mut self, endpoint: EndpointId) -> DrainStatus;

    /// Imports a remote key of the peer of `endpoint`. `None` means that the import is in progress, and requires a later
    /// `writable` event, as `WouldBlock` does.
    fn import(&mut self, endpoint: EndpointId, key: &KeyToImport<'_>) -> Result<Option<Import>> {
        Ok(Some(Import::emulated()))
    }

    /// Returns the peer process of the open `endpoint`. The core calls this method only with `Features::ATTACH`.
    fn attach(&mut self, endpoint: EndpointId) -> Option<PeerProcess> {
        None
    }

    /// Submits coalesced operations, reclaims the buffers of the previous call's events, and reports new events.
    fn progress(&mut self, events: &mut Events<'_>);

    /// Returns the wake-up file descriptor, which must not change. After [`arm`](Self::arm), the descriptor becomes
    /// readable when there is work, including the expiry of the provider's own timers.
    fn fd(&self) -> BorrowedFd<'_>;

    /// Submits coalesced operations, and arms the wake-up file descriptor for the next event. Once the descriptor is
    /// readable, the next [`progress`](Self::progress) call must handle the cause.
    fn arm(&mut self) -> ArmStatus;

    /// Sends an active message that `pack` writes into an initialized buffer of `capacity` bytes. `pack` returns the
    /// message length, or `None` to send nothing. Call `pack` only if the message can be sent.
    #[doc(alias = "am_bcopy")]
    fn send_packed(
        &mut self,
        endpoint: EndpointId,
        id: u8,
        capacity: usize,
        pack: impl FnOnce(&mut [u8]) -> Option<usize>,
    ) -> Result<(), OpError> {
        Err(OpError::Unsupported)
    }

    /// Sends `header` followed by `payload` as one active message.
    #[inline]
    #[doc(alias = "am_short")]
    fn send(
        &mut self,
        endpoint: EndpointId,
        id: u8,
        header: &[u8],
        payload: &[u8],
    ) -> Result<(), OpError> {
        let len = header.len() + payload.len();
        self.send_packed(endpoint, id, len, |buffer| Some(pack_parts(buffer, header, payload)))
    }

    /// Sends `header` (at most 64 bytes) and one to four `segments` as one zero-copy active message. A completion with
    /// `token` follows.
    ///
    /// # Safety
    /// The memory of `segments` must stay valid until the completion.
    #[doc(alias = "am_zcopy")]
    unsafe fn send_gather(
        &mut self,
        endpoint: EndpointId,
        id: u8,
        header: &[u8],
        segments: &[Segment],
        token: Token,
    ) -> Result<(), OpError> {
        Err(OpError::Unsupported)
    }

    /// Sends `message`, which a bulk stream of `len` bytes (at least 1) follows. The core sends nothing else on the
    /// endpoint until it has written the whole stream, and the peer reads the whole stream before its next message.
    fn begin_bulk(
        &mut self,
        endpoint: EndpointId,
        id: u8,
        message: &[u8],
        len: u64,
    ) -> Result<(), OpError> {
        Err(OpError::Unsupported)
    }

    /// Writes a non-empty prefix of `bytes` to the current bulk stream, and returns the length of that prefix.
    fn write_bulk(&mut self, endpoint: EndpointId, bytes: &[u8]) -> Result<usize, OpError> {
        Err(OpError::Unsupported)
    }

    /// Reads from the current bulk stream into `buffer`, and returns the number of bytes read, or 0 if no data is
    /// available. `buffer` is never longer than the rest of the stream. It may be uninitialized, so do not read it.
    fn read_bulk(
        &mut self,
        endpoint: EndpointId,
        buffer: &mut [MaybeUninit<u8>],
    ) -> Result<usize, OpError> {
        Err(OpError::Unsupported)
    }

    /// Puts 1 to `max_inline_put` bytes, which the provider copies before returning.
    ///
    /// # Safety
    /// `bytes.len()` bytes at `target` must lie in a live import of `endpoint`.
    #[doc(alias = "put_short")]
    unsafe fn put_inline(
        &mut self,
        endpoint: EndpointId,
        target: Target,
        bytes: &[u8],
    ) -> Result<(), OpError> {
        Err(OpError::Unsupported)
    }

    /// Posts zero-copy puts or gets for as many leading `descriptors` as the send queue can take. A put completes when
    /// its source buffer can be reused.
    ///
    /// # Safety
    /// The memory and the imports that `descriptors` refer to must stay valid until the completion. The slice itself
    /// only has to be valid during the call.
    #[doc(alias = "put_zcopy", alias = "get_zcopy")]
    unsafe fn transfer(
        &mut self,
        endpoint: EndpointId,
        direction: Direction,
        descriptors: &[RmaDescriptor],
        token: Token,
    ) -> Result<AcceptedTransfer, OpError> {
        Err(OpError::Unsupported)
    }

    /// Posts all blocks of `transfer`, after which one completion follows. This is an optional fast path, with
    /// `Features::BATCH`, for a transport that needs no keys and whose cost would be dominated by building descriptors.
    /// If it returns `Unsupported`, the core passes the blocks to [`transfer`](Self::transfer).
    ///
    /// # Safety
    /// Both block tables, and the memory and imports that they refer to, must stay valid until the completion. The index
    /// pairs only have to be valid during the call.
    unsafe fn transfer_indexed(
        &mut self,
        endpoint: EndpointId,
        direction: Direction,
        transfer: &IndexedTransfer<'_>,
        token: Token,
    ) -> Result<(), OpError> {
        Err(OpError::Unsupported)
    }

    /// Posts an atomic operation. With a `token`, a completion delivers the previous value. If this method returns
    /// `Unsupported`, the core emulates the operation.
    ///
    /// # Safety
    /// The word at `target` must lie in a live import of `endpoint`.
    unsafe fn atomic(
        &mut self,
        endpoint: EndpointId,
        target: Target,
        atomic: &Atomic,
        token: Option<Token>,
    ) -> Result<(), OpError> {
        Err(OpError::Unsupported)
    }

    /// Increments a remote 64-bit counter after the data of all earlier puts on `endpoint` has been written. No other
    /// endpoint writes the counter. The core calls this method only for an import with [`Import::signals`].
    ///
    /// # Safety
    /// The word at `counter` must lie in a live import of `endpoint`.
    unsafe fn signal(&mut self, endpoint: EndpointId, counter: Target) -> Result<(), OpError> {
        Err(OpError::Unsupported)
    }

    /// Orders `endpoint`: later operations, including messages, take effect at the target only after all earlier
    /// operations have written or read their data.
    fn fence(&mut self, endpoint: EndpointId) -> Result<(), OpError> {
        Ok(())
    }

    /// Starts a flush, which completes when all earlier operations on `endpoint` have taken effect and its messages
    /// will arrive even if this process exits. Returns `true` if a completion with `token` follows, or `false` if the
    /// endpoint is already flushed.
    fn flush(&mut self, endpoint: EndpointId, token: Token) -> Result<bool, OpError> {
        Err(OpError::Unsupported)
    }

    /// Allows the operations that are posted before the next `uncork`, `progress` or `arm` call to share one doorbell or
    /// system call.
    fn cork(&mut self) {}

    /// Submits the coalesced operations to the device or the kernel, as far as their queues have capacity.
    fn uncork(&mut self) {}

    /// Returns whether every operation posted on `endpoint` has left user space. The core calls this method only with
    /// `Features::COALESCES`. After returning `false`, report a `writable` event once the operations have left.
    fn is_sent(&mut self, endpoint: EndpointId) -> bool {
        true
    }
}

const NO_OFFERS: &str =
    "this transport connects to interface addresses and has no offer/answer exchange";

/// Copies `header` followed by `payload` to the start of `buffer`, and returns their total length.
///
/// # Panics
/// Panics if `buffer` is shorter than that total.
#[inline(always)]
pub fn pack_parts(buffer: &mut [u8], header: &[u8], payload: &[u8]) -> usize {
    let len = header.len() + payload.len();
    let destination = buffer[..len].as_mut_ptr();
    // SAFETY: `destination` points to `len` exclusively borrowed bytes, which is the total length of both sources.
    unsafe {
        ucs::copy(header.as_ptr(), destination, header.len());
        ucs::copy(payload.as_ptr(), destination.add(header.len()), payload.len());
    }
    len
}
