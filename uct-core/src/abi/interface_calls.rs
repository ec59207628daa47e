//! The core's calls through a provider's interface table. Each data-path method is one indirect call.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Mutex;

use ucs::{Error, Result, Secret};

use super::sized_table::SizedTable;
use super::value::{call_setup, collect_bytes};
use super::{
    InterfaceTable, OpenInterface, Owned, RawAttachment, RawImport, RawRemoteKey, SetupStatus,
    Span, Status,
};
use crate::provider::{
    AcceptedTransfer, ArmStatus, Direction, DrainStatus, EndpointId, IndexedTransfer, KeyToImport,
    RawEvent, RmaDescriptor, Segment, Target, Token,
};
use crate::{Atomic, Capabilities, Features, OpError};

/// The smallest `max_message` that a provider with active messages may have. The emulation's headers need this much.
const MIN_MAX_MESSAGE: usize = 512;

const UNSUPPORTED: SetupStatus = ucs::ErrorKind::Unsupported as SetupStatus;

/// The core's handle to a provider's interface. Each method has the contract of the
/// [`Interface`](crate::provider::Interface) method with the same name: callers pass only live endpoint ids, and
/// lengths within the provider's limits.
pub(crate) struct ProviderInterface {
    /// A full-size copy of the provider's table, so that a call needs neither a size check nor an extra load.
    table: InterfaceTable,
    state: Owned,
    fd: c_int,
    /// Serializes `check_reachable`, the only call that takes `&self`, because providers expect one thread at a time.
    reachability_lock: Mutex<()>,
    pub capabilities: Capabilities,
    pub address: Vec<u8>,
    pub notes: String,
}

/// Calls a table entry with the state as its first argument. If the entry is null, the first form evaluates to
/// `$default`, and the second form to `Err(OpError::Unsupported)`.
macro_rules! call_entry {
    ($interface:ident.$entry:ident($($argument:expr),*) else $default:expr) => {
        match $interface.table.$entry {
            // SAFETY: the state belongs to this table. The entry has the same preconditions as the method that calls it,
            // and every argument outlives the call.
            Some(function) => unsafe { function($interface.state.state, $($argument),*) },
            None => $default,
        }
    };
    ($interface:ident.$entry:ident($($argument:expr),*)) => {
        OpError::from_status(call_entry!($interface.$entry($($argument),*) else OpError::Unsupported as Status))
    };
}

impl ProviderInterface {
    /// Copies the interface's table, and checks that it has every required entry.
    ///
    /// # Safety
    /// A provider must have filled `interface` in a successful `open_interface` call.
    pub(super) unsafe fn new(interface: OpenInterface) -> Result<Self> {
        let OpenInterface { state, table } = interface;
        // SAFETY: the ABI requires `table` to be null or a valid interface table.
        let table = unsafe { InterfaceTable::read_from(table) }?;
        let describe = InterfaceTable::require(table.describe, "describe")?;
        InterfaceTable::require(table.connect, "connect")?;
        InterfaceTable::require(table.close, "close")?;
        InterfaceTable::require(table.progress, "progress")?;
        InterfaceTable::require(table.arm, "arm")?;

        let (mut capabilities, mut fd) = (Capabilities::default(), -1);
        let (((), address), notes) = collect_bytes(|notes| {
            // SAFETY: the state belongs to this table, and every argument outlives the call.
            collect_bytes(|address| unsafe {
                describe(state.state, &mut capabilities, &mut fd, address, notes)
            })
        });
        if fd < 0 {
            let cause = format_args!("`describe` returned no wake-up file descriptor: fd={fd}");
            return Err(Error::unsupported("provider", cause));
        }
        if capabilities.has(Features::MESSAGES) {
            InterfaceTable::require(table.send_short, "send_short")?;
            InterfaceTable::require(table.send, "send")?;
            InterfaceTable::require(table.send_packed, "send_packed")?;
            let max_message = capabilities.max_message;
            if max_message < MIN_MAX_MESSAGE {
                let cause = format_args!(
                    "max_message={max_message}, but the core requires messages of {MIN_MAX_MESSAGE} bytes"
                );
                return Err(Error::unsupported("provider", cause));
            }
        }
        let notes = String::from_utf8_lossy(&notes).into_owned();
        let reachability_lock = Mutex::default();
        Ok(Self { table, state, fd, reachability_lock, capabilities, address, notes })
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the provider keeps the descriptor open until `self.state` is released.
        unsafe { BorrowedFd::borrow_raw(self.fd) }
    }

    pub fn check_reachable(&self, address: &[u8]) -> Result<()> {
        let _guard = self.reachability_lock.lock();
        call_setup(|error| call_entry!(self.check_reachable(Span::new(address), error) else 0))
    }

    pub fn connect(&mut self, address: &[u8], secret: Secret) -> Result<(EndpointId, Vec<u8>)> {
        let (address, mut endpoint) = (Span::new(address), EndpointId(0));
        let (result, offer) = collect_bytes(|offer| {
            call_setup(
                |error| call_entry!(self.connect(address, &secret.0, &mut endpoint, offer, error) else UNSUPPORTED),
            )
        });
        result.map(|()| (endpoint, offer))
    }

    pub fn accept(&mut self, offer: &[u8]) -> Result<(EndpointId, Vec<u8>)> {
        let (offer, mut endpoint) = (Span::new(offer), EndpointId(0));
        let (result, answer) = collect_bytes(|answer| {
            call_setup(
                |error| call_entry!(self.accept(offer, &mut endpoint, answer, error) else UNSUPPORTED),
            )
        });
        result.map(|()| (endpoint, answer))
    }

    pub fn finish(&mut self, endpoint: EndpointId, answer: &[u8]) -> Result<()> {
        let answer = Span::new(answer);
        call_setup(|error| call_entry!(self.finish(endpoint, answer, error) else UNSUPPORTED))
    }

    pub fn close(&mut self, endpoint: EndpointId) -> DrainStatus {
        call_entry!(self.close(endpoint) else DrainStatus::Unknown)
    }

    /// Returns `None` while the import is in progress.
    pub fn import(
        &mut self,
        endpoint: EndpointId,
        key: &KeyToImport<'_>,
    ) -> Result<Option<RawImport>> {
        let KeyToImport { packed, len, memory, access } = *key;
        let key = RawRemoteKey { packed: Span::new(packed), len, memory, access };
        let mut import = RawImport::EMULATED;
        call_setup(
            |error| call_entry!(self.import_key(endpoint, &key, &mut import, error) else 0),
        )?;
        Ok(import.ready.then_some(import))
    }

    pub fn attach(&mut self, endpoint: EndpointId) -> Option<RawAttachment> {
        let (local_block, remote_block) = (std::ptr::null_mut(), std::ptr::null_mut());
        let mut out = RawAttachment { owner: Owned::NONE, local_block, remote_block, peer_pid: 0 };
        call_entry!(self.attach(endpoint, &mut out) else ());
        (!out.local_block.is_null() && !out.remote_block.is_null()).then_some(out)
    }

    /// Returns the number of entries of `events` that the provider has initialized, or `None` after a fatal error.
    #[inline]
    pub fn progress(&mut self, events: &mut [MaybeUninit<RawEvent>]) -> Option<usize> {
        Some(call_entry!(self.progress(events.as_mut_ptr().cast(), events.len()) else 0))
            .filter(|count| *count <= events.len())
    }

    pub fn arm(&mut self) -> ArmStatus {
        call_entry!(self.arm() else ArmStatus::Busy)
    }

    #[inline]
    pub fn send_short(
        &mut self,
        endpoint: EndpointId,
        id: u8,
        bytes: &[u8],
    ) -> Result<(), OpError> {
        call_entry!(self.send_short(endpoint, id, bytes.as_ptr(), bytes.len()))
    }

    #[inline]
    pub fn send(
        &mut self,
        endpoint: EndpointId,
        id: u8,
        header: &[u8],
        payload: &[u8],
    ) -> Result<(), OpError> {
        let (header_len, payload_len) = (header.len(), payload.len());
        let (header, payload) = (header.as_ptr(), payload.as_ptr());
        call_entry!(self.send(endpoint, id, header, header_len, payload, payload_len))
    }

    /// If `pack` panics, nothing is sent, and the panic resumes after the provider has returned.
    #[inline]
    pub fn send_packed<F: FnOnce(&mut [u8]) -> usize>(
        &mut self,
        endpoint: EndpointId,
        id: u8,
        capacity: usize,
        pack: F,
    ) -> Result<(), OpError> {
        struct PackContext<F> {
            pack: Option<F>,
            result: std::thread::Result<usize>,
        }

        unsafe extern "C" fn call_pack<F: FnOnce(&mut [u8]) -> usize>(
            context: *mut c_void,
            buffer: *mut u8,
            capacity: usize,
        ) -> usize {
            // SAFETY: `context` is the `PackContext` that `send_packed` passed to the provider.
            let context = unsafe { &mut *context.cast::<PackContext<F>>() };
            // SAFETY: the ABI requires `buffer` to hold `capacity` initialized bytes that nothing else accesses.
            let buffer = unsafe { std::slice::from_raw_parts_mut(buffer, capacity) };
            context.result = catch_unwind(AssertUnwindSafe(|| {
                context.pack.take().map_or(usize::MAX, |pack| pack(buffer))
            }));
            *context.result.as_ref().unwrap_or(&usize::MAX)
        }

        let mut context = PackContext { pack: Some(pack), result: Ok(0) };
        let context_ptr = (&raw mut context).cast();
        let result =
            call_entry!(self.send_packed(endpoint, id, capacity, call_pack::<F>, context_ptr));
        match context.result {
            Ok(len) if len <= capacity => result,
            Ok(_) => Err(OpError::TooLarge),
            Err(panic) => resume_unwind(panic),
        }
    }

    /// # Safety
    /// The memory of `segments` must stay valid until the completion with `token`.
    pub unsafe fn send_gather(
        &mut self,
        endpoint: EndpointId,
        id: u8,
        header: &[u8],
        segments: &[Segment],
        token: Token,
    ) -> Result<(), OpError> {
        call_entry!(self.send_gather(endpoint, id, Span::new(header), Span::new(segments), token))
    }

    pub fn begin_bulk(
        &mut self,
        endpoint: EndpointId,
        id: u8,
        message: &[u8],
        len: u64,
    ) -> Result<(), OpError> {
        call_entry!(self.begin_bulk(endpoint, id, Span::new(message), len))
    }

    pub fn write_bulk(&mut self, endpoint: EndpointId, bytes: &[u8]) -> Result<usize, OpError> {
        let mut written_len = 0;
        call_entry!(self.write_bulk(endpoint, Span::new(bytes), &mut written_len))?;
        Ok(written_len)
    }

    /// # Safety
    /// `buffer` must be valid for writes of `capacity` bytes.
    pub unsafe fn read_bulk(
        &mut self,
        endpoint: EndpointId,
        buffer: *mut u8,
        capacity: usize,
    ) -> Result<usize, OpError> {
        let mut read_len = 0;
        call_entry!(self.read_bulk(endpoint, buffer, capacity, &mut read_len))?;
        Ok(read_len)
    }

    /// # Safety
    /// `bytes.len()` bytes at `target` must lie in a live import of `endpoint`.
    #[inline]
    pub unsafe fn put_inline(
        &mut self,
        endpoint: EndpointId,
        target: Target,
        bytes: &[u8],
    ) -> Result<(), OpError> {
        call_entry!(self.put_inline(endpoint, target, bytes.as_ptr(), bytes.len()))
    }

    /// # Safety
    /// The memory and the imports that `descriptors` refer to must stay valid until the completion with `token`.
    #[inline]
    pub unsafe fn transfer(
        &mut self,
        endpoint: EndpointId,
        direction: Direction,
        descriptors: &[RmaDescriptor],
        token: Token,
    ) -> Result<AcceptedTransfer, OpError> {
        let (descriptors, mut accepted) = (Span::new(descriptors), AcceptedTransfer::default());
        call_entry!(self.transfer(endpoint, direction, descriptors, token, &mut accepted))?;
        Ok(accepted)
    }

    /// # Safety
    /// Both block tables, and the memory and imports that they refer to, must stay valid until the completion.
    pub unsafe fn transfer_indexed(
        &mut self,
        endpoint: EndpointId,
        direction: Direction,
        transfer: &IndexedTransfer<'_>,
        token: Token,
    ) -> Result<(), OpError> {
        call_entry!(self.transfer_indexed(endpoint, direction, transfer, token))
    }

    /// # Safety
    /// The word at `target` must lie in a live import of `endpoint`.
    #[inline]
    pub unsafe fn atomic(
        &mut self,
        endpoint: EndpointId,
        target: Target,
        atomic: &Atomic,
        token: Option<Token>,
    ) -> Result<(), OpError> {
        call_entry!(self.atomic(endpoint, target, atomic, token.map_or(0, |token| token.0.get())))
    }

    /// # Safety
    /// The word at `counter` must lie in a live import of `endpoint`.
    #[inline]
    pub unsafe fn signal(&mut self, endpoint: EndpointId, counter: Target) -> Result<(), OpError> {
        call_entry!(self.signal(endpoint, counter))
    }

    #[inline]
    pub fn fence(&mut self, endpoint: EndpointId) -> Result<(), OpError> {
        OpError::from_status(call_entry!(self.fence(endpoint) else 0))
    }

    /// Returns whether a completion with `token` follows.
    pub fn flush(&mut self, endpoint: EndpointId, token: Token) -> Result<bool, OpError> {
        let mut pending = false;
        call_entry!(self.flush(endpoint, token, &mut pending))?;
        Ok(pending)
    }

    #[inline]
    pub fn cork(&mut self) {
        call_entry!(self.cork() else ())
    }

    #[inline]
    pub fn uncork(&mut self) {
        call_entry!(self.uncork() else ())
    }

    #[inline]
    pub fn is_sent(&mut self, endpoint: EndpointId) -> bool {
        call_entry!(self.is_sent(endpoint) else true)
    }
}
