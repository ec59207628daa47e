//! The layout of the interface table, and of the structs that only its functions use.

use std::ffi::{c_int, c_void};

use super::sized_table::SizedTable;
use super::{ByteSink, Bytes, Owned, SetupStatus, Span};
use crate::provider::{
    AcceptedTransfer, ArmStatus, Direction, DrainStatus, EndpointId, IndexedTransfer, RawEvent,
    RmaDescriptor, Route, Segment, Target, Token,
};
use crate::{Access, Atomic, Capabilities, MemoryType};

/// The result of a data-path call: 0 for success, or an `OpError`.
pub type Status = u8;

/// Writes a message into `buffer`, which must hold `capacity` initialized bytes, and returns the message length. A
/// result above `capacity` means that nothing must be sent.
pub type PackCallback =
    unsafe extern "C" fn(context: *mut c_void, buffer: *mut u8, capacity: usize) -> usize;

/// A peer's remote key, as passed to `import_key`.
#[repr(C)]
pub struct RawRemoteKey<'a> {
    /// The peer's provider pushed these bytes when it registered the region.
    pub packed: Bytes<'a>,
    /// The key claims this region length in bytes. After a successful import, the core's bounds checks trust the length.
    pub len: u64,
    /// The region has this memory type.
    pub memory: MemoryType,
    /// The key claims these access rights.
    pub access: Access,
}

/// The result of `import_key`. The core initializes the struct to a ready import with the `Emulated` route.
#[derive(Debug)]
#[repr(C)]
pub struct RawImport {
    /// Releasing this state releases the import, which can happen after the interface has been released.
    pub owner: Owned,
    /// Operations use this address for offset 0 of the region.
    pub base: u64,
    /// The core passes this opaque value back as the remote key of every operation on the region.
    pub handle: u64,
    /// Operations reach the region by this path.
    pub route: Route,
    /// This flag is true if `base` is a pointer that the application's code or GPU kernels can dereference.
    pub direct: bool,
    /// This flag is true if the table's `signal` function can increment a counter in the region.
    pub signals: bool,
    /// The provider clears this flag if the import is still in progress, and must then report a `Writable` event later.
    pub ready: bool,
}

impl RawImport {
    /// A ready import that makes the core emulate every access.
    pub(crate) const EMULATED: Self = Self {
        owner: Owned::NONE,
        base: 0,
        handle: 0,
        route: Route::Emulated,
        direct: false,
        signals: false,
        ready: true,
    };
}

/// The result of `attach`.
#[derive(Debug)]
#[repr(C)]
pub struct RawAttachment {
    /// This state keeps both blocks mapped. It can be released after the interface has been released.
    pub owner: Owned,
    /// This side's control block has 1,024 bytes of shared memory, which are aligned to 64 and hold zeros at first.
    pub local_block: *mut u8,
    /// This block is the peer's `local_block`.
    pub remote_block: *mut u8,
    /// The peer has this process id. It is 0 if cross-memory attach must not be used.
    pub peer_pid: i32,
}

/// The functions of an interface. Only one thread at a time calls them, and none may block on a peer.
///
/// The entries from `describe` to `arm` are required. The three entries that follow are required with the `MESSAGES`
/// feature. Every other entry may be null, and then returns `Unsupported` unless its documentation says otherwise.
///
/// A function that returns `WouldBlock` must have had no effect, and a `Writable` event must follow.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct InterfaceTable {
    /// The table has this size in bytes. The core treats entries beyond this size as null.
    pub size: u32,
    /// Stores the interface's capabilities and wake-up file descriptor, and pushes its address and diagnostic notes. The
    /// core calls this function once, and the descriptor must stay open until the interface is released.
    pub describe: Option<
        unsafe extern "C" fn(
            state: *mut c_void,
            capabilities: &mut Capabilities,
            fd: &mut c_int,
            address: &ByteSink<'_>,
            notes: &ByteSink<'_>,
        ),
    >,
    /// Starts a connection to `address` that authenticates with `secret`, and stores the new endpoint in `out`. With the
    /// `OFFERS` feature, the function also pushes the connection offer. A `Connected` or `Failed` event follows.
    pub connect: Option<
        unsafe extern "C" fn(
            state: *mut c_void,
            address: Bytes<'_>,
            secret: &[u8; 16],
            out: &mut EndpointId,
            offer: &ByteSink<'_>,
            error: &ByteSink<'_>,
        ) -> SetupStatus,
    >,
    /// Closes `endpoint` in bounded time. The provider must report no further event for the endpoint.
    pub close:
        Option<unsafe extern "C" fn(state: *mut c_void, endpoint: EndpointId) -> DrainStatus>,
    /// Stores up to `capacity` events, and returns their count. `capacity` is at least 64. A result above `capacity`
    /// reports a fatal error, and the core then fails every endpoint.
    pub progress: Option<
        unsafe extern "C" fn(state: *mut c_void, events: *mut RawEvent, capacity: usize) -> usize,
    >,
    /// Submits coalesced operations, and arms the wake-up file descriptor for the next event.
    pub arm: Option<unsafe extern "C" fn(state: *mut c_void) -> ArmStatus>,
    /// Sends `len` bytes as an active message to the handler `id`. This entry is `send` without a header, so that all
    /// arguments fit in registers.
    pub send_short: Option<
        unsafe extern "C" fn(
            state: *mut c_void,
            endpoint: EndpointId,
            id: u8,
            bytes: *const u8,
            len: usize,
        ) -> Status,
    >,
    /// Sends `header` followed by `payload` as one active message to the handler `id`.
    pub send: Option<
        unsafe extern "C" fn(
            state: *mut c_void,
            endpoint: EndpointId,
            id: u8,
            header: *const u8,
            header_len: usize,
            payload: *const u8,
            payload_len: usize,
        ) -> Status,
    >,
    /// Sends an active message that `pack` writes into a buffer of `capacity` bytes. The function must call `pack` only if
    /// the message can be sent.
    pub send_packed: Option<
        unsafe extern "C" fn(
            state: *mut c_void,
            endpoint: EndpointId,
            id: u8,
            capacity: usize,
            pack: PackCallback,
            context: *mut c_void,
        ) -> Status,
    >,
    /// Puts 1 to `max_inline_put` bytes, which the provider copies before returning.
    pub put_inline: Option<
        unsafe extern "C" fn(
            state: *mut c_void,
            endpoint: EndpointId,
            target: Target,
            bytes: *const u8,
            len: usize,
        ) -> Status,
    >,
    /// Posts zero-copy puts or gets for as many leading `descriptors` as possible, and reports their count in `accepted`.
    pub transfer: Option<
        unsafe extern "C" fn(
            state: *mut c_void,
            endpoint: EndpointId,
            direction: Direction,
            descriptors: Span<'_, RmaDescriptor>,
            token: Token,
            accepted: &mut AcceptedTransfer,
        ) -> Status,
    >,
    /// Posts all blocks of `transfer`, after which one completion follows. After `Unsupported`, the core passes the blocks
    /// to the `transfer` entry.
    pub transfer_indexed: Option<
        unsafe extern "C" fn(
            state: *mut c_void,
            endpoint: EndpointId,
            direction: Direction,
            transfer: &IndexedTransfer<'_>,
            token: Token,
        ) -> Status,
    >,
    /// Posts an atomic operation. Unless `token` is 0, a completion delivers the previous value.
    pub atomic: Option<
        unsafe extern "C" fn(
            state: *mut c_void,
            endpoint: EndpointId,
            target: Target,
            atomic: &Atomic,
            token: u32,
        ) -> Status,
    >,
    /// Increments the remote 64-bit `counter` after the data of all earlier puts on `endpoint` has been written.
    pub signal: Option<
        unsafe extern "C" fn(state: *mut c_void, endpoint: EndpointId, counter: Target) -> Status,
    >,
    /// Sends `header` and one to four `segments` as one zero-copy active message, after which a completion follows.
    pub send_gather: Option<
        unsafe extern "C" fn(
            state: *mut c_void,
            endpoint: EndpointId,
            id: u8,
            header: Bytes<'_>,
            segments: Span<'_, Segment>,
            token: Token,
        ) -> Status,
    >,
    /// Sends `message`, which a bulk stream of `len` bytes follows.
    pub begin_bulk: Option<
        unsafe extern "C" fn(
            state: *mut c_void,
            endpoint: EndpointId,
            id: u8,
            message: Bytes<'_>,
            len: u64,
        ) -> Status,
    >,
    /// Writes a non-empty prefix of `bytes` to the current bulk stream, and stores its length in `written_len`.
    pub write_bulk: Option<
        unsafe extern "C" fn(
            state: *mut c_void,
            endpoint: EndpointId,
            bytes: Bytes<'_>,
            written_len: &mut usize,
        ) -> Status,
    >,
    /// Reads up to `capacity` bytes of the current bulk stream into `buffer`, and stores their count in `read_len`.
    pub read_bulk: Option<
        unsafe extern "C" fn(
            state: *mut c_void,
            endpoint: EndpointId,
            buffer: *mut u8,
            capacity: usize,
            read_len: &mut usize,
        ) -> Status,
    >,
    /// Orders later operations on `endpoint` after earlier ones. A null entry means that operations are always ordered.
    pub fence: Option<unsafe extern "C" fn(state: *mut c_void, endpoint: EndpointId) -> Status>,
    /// Starts to flush `endpoint`. The function sets `pending` if a completion with `token` follows, and clears `pending`
    /// if the endpoint is already flushed.
    pub flush: Option<
        unsafe extern "C" fn(
            state: *mut c_void,
            endpoint: EndpointId,
            token: Token,
            pending: &mut bool,
        ) -> Status,
    >,
    /// Allows the operations that are posted before the next `uncork`, `progress` or `arm` call to share one doorbell or
    /// system call. A null entry does nothing.
    pub cork: Option<unsafe extern "C" fn(state: *mut c_void)>,
    /// Submits the coalesced operations to the device or the kernel. A null entry does nothing.
    pub uncork: Option<unsafe extern "C" fn(state: *mut c_void)>,
    /// Returns whether every operation posted on `endpoint` has left user space. After a false result, a `Writable` event
    /// must follow once the operations have left. A null entry returns true.
    pub is_sent: Option<unsafe extern "C" fn(state: *mut c_void, endpoint: EndpointId) -> bool>,
    /// Checks, without connecting, whether `address` appears reachable. A null entry accepts every address.
    pub check_reachable: Option<
        unsafe extern "C" fn(
            state: *mut c_void,
            address: Bytes<'_>,
            error: &ByteSink<'_>,
        ) -> SetupStatus,
    >,
    /// Creates the passive endpoint for a peer's `offer`, stores the endpoint in `out`, and pushes the answer.
    pub accept: Option<
        unsafe extern "C" fn(
            state: *mut c_void,
            offer: Bytes<'_>,
            out: &mut EndpointId,
            answer: &ByteSink<'_>,
            error: &ByteSink<'_>,
        ) -> SetupStatus,
    >,
    /// Completes the connection of `endpoint` with the peer's `answer` to its offer.
    pub finish: Option<
        unsafe extern "C" fn(
            state: *mut c_void,
            endpoint: EndpointId,
            answer: Bytes<'_>,
            error: &ByteSink<'_>,
        ) -> SetupStatus,
    >,
    /// Imports a remote key of the peer of `endpoint`. With a null entry, the core emulates every remote access.
    pub import_key: Option<
        unsafe extern "C" fn(
            state: *mut c_void,
            endpoint: EndpointId,
            key: &RawRemoteKey<'_>,
            out: &mut RawImport,
            error: &ByteSink<'_>,
        ) -> SetupStatus,
    >,
    /// Stores the peer process of the open `endpoint` in `out`, or leaves `out` unchanged if there is none. The core calls
    /// this function only with the `ATTACH` feature.
    pub attach: Option<
        unsafe extern "C" fn(state: *mut c_void, endpoint: EndpointId, out: &mut RawAttachment),
    >,
}

// SAFETY: `size` is the first field, and every entry is an `Option` of a function pointer.
unsafe impl SizedTable for InterfaceTable {
    const NAME: &str = "interface table";
}

/// An open interface.
#[repr(C)]
pub struct OpenInterface {
    /// The core passes this state as the first argument of the table's functions. The core releases the state when it has
    /// closed every endpoint, or if `open_interface` fails.
    pub state: Owned,
    /// This table must stay valid until the process exits.
    pub table: *const InterfaceTable,
}

impl OpenInterface {
    pub(super) const NONE: Self = Self { state: Owned::NONE, table: std::ptr::null() };
}
