//! Implements the interface table with a Rust [`Interface`]. Each entry is monomorphized for one provider, so the
//! trait method is inlined and a post costs one indirect call.

use std::ffi::{c_int, c_void};
use std::num::NonZeroU32;
use std::os::fd::AsRawFd;
use std::slice::{from_raw_parts, from_raw_parts_mut};

use ucs::Secret;

use super::panic_guard::{guard_call, guard_post, guard_setup};
use super::{
    ByteSink, Bytes, InterfaceTable, OpenInterface, Owned, PackCallback, RawAttachment, RawImport,
    RawRemoteKey, SetupStatus, Span, Status,
};
use crate::provider::{
    AcceptedTransfer, ArmStatus, Direction, DrainStatus, EndpointId, Events, Import,
    IndexedTransfer, Interface, KeyToImport, PeerProcess, RawEvent, RmaDescriptor, Segment, Target,
    Token,
};
use crate::{Atomic, Capabilities};

/// Defines one `extern "C"` function for each table entry, and `OpenInterface::new`, which builds the table from those
/// functions. In each body, `$interface` is the provider's `&mut impl Interface`.
macro_rules! define_interface_table {
    ($interface:ident; $(fn $entry:ident($($parameter:ident: $type:ty),*) $(-> $result:ty)? $body:block)*) => {
        $(
            unsafe extern "C" fn $entry<I: Interface>(state: *mut c_void, $($parameter: $type),*) $(-> $result)? {
                // SAFETY: `state` is the `I` that `OpenInterface::new` boxed, and only one thread at a time calls the
                // table. The core keeps the arguments valid during this call, and meets the trait method's preconditions.
                unsafe {
                    let $interface = &mut *state.cast::<I>();
                    $body
                }
            }
        )*

        impl OpenInterface {
            /// Exports a Rust interface through the plugin ABI.
            pub fn new<I: Interface>(interface: I) -> Self {
                let table: &'static InterfaceTable = &const {
                    InterfaceTable { size: size_of::<InterfaceTable>() as u32, $($entry: Some($entry::<I>)),* }
                };
                Self { state: Owned::new(interface), table }
            }
        }
    };
}

define_interface_table! {
    interface;

    fn describe(capabilities: &mut Capabilities, fd: &mut c_int, address: &ByteSink<'_>, notes: &ByteSink<'_>) {
        guard_call((), || {
            address.push_bytes(interface.address());
            notes.push_bytes(interface.notes());
            (*capabilities, *fd) = (interface.capabilities(), interface.fd().as_raw_fd());
        })
    }

    fn connect(
        address: Bytes<'_>, secret: &[u8; 16], out: &mut EndpointId, offer: &ByteSink<'_>, error: &ByteSink<'_>
    ) -> SetupStatus {
        guard_setup(error, || {
            let (endpoint, offer_bytes) = interface.connect(address.get(), Secret(*secret))?;
            *out = endpoint;
            offer.push_bytes(offer_bytes);
            Ok(())
        })
    }

    fn close(endpoint: EndpointId) -> DrainStatus {
        guard_call(DrainStatus::Unknown, || interface.close(endpoint))
    }

    fn progress(events: *mut RawEvent, capacity: usize) -> usize {
        guard_call(usize::MAX, || {
            let mut events = Events::new(from_raw_parts_mut(events.cast(), capacity));
            interface.progress(&mut events);
            capacity - events.remaining()
        })
    }

    fn arm() -> ArmStatus {
        guard_call(ArmStatus::Busy, || interface.arm())
    }

    fn send_short(endpoint: EndpointId, id: u8, bytes: *const u8, len: usize) -> Status {
        guard_post(|| interface.send(endpoint, id, &[], from_raw_parts(bytes, len)))
    }

    fn send(
        endpoint: EndpointId, id: u8, header: *const u8, header_len: usize, payload: *const u8, payload_len: usize
    ) -> Status {
        guard_post(|| {
            interface.send(endpoint, id, from_raw_parts(header, header_len), from_raw_parts(payload, payload_len))
        })
    }

    fn send_packed(endpoint: EndpointId, id: u8, capacity: usize, pack: PackCallback, context: *mut c_void) -> Status {
        let pack = |buffer: &mut [u8]| {
            Some(pack(context, buffer[..capacity].as_mut_ptr(), capacity)).filter(|len| *len <= capacity)
        };
        guard_post(|| interface.send_packed(endpoint, id, capacity, pack))
    }

    fn put_inline(endpoint: EndpointId, target: Target, bytes: *const u8, len: usize) -> Status {
        guard_post(|| interface.put_inline(endpoint, target, from_raw_parts(bytes, len)))
    }

    fn transfer(
        endpoint: EndpointId, direction: Direction, descriptors: Span<'_, RmaDescriptor>, token: Token,
        out: &mut AcceptedTransfer
    ) -> Status {
        guard_post(|| interface.transfer(endpoint, direction, descriptors.get(), token).map(|accepted| *out = accepted))
    }

    fn transfer_indexed(
        endpoint: EndpointId, direction: Direction, transfer: &IndexedTransfer<'_>, token: Token
    ) -> Status {
        guard_post(|| interface.transfer_indexed(endpoint, direction, transfer, token))
    }

    fn atomic(endpoint: EndpointId, target: Target, atomic: &Atomic, token: u32) -> Status {
        guard_post(|| interface.atomic(endpoint, target, atomic, NonZeroU32::new(token).map(Token)))
    }

    fn signal(endpoint: EndpointId, counter: Target) -> Status {
        guard_post(|| interface.signal(endpoint, counter))
    }

    fn send_gather(
        endpoint: EndpointId, id: u8, header: Bytes<'_>, segments: Span<'_, Segment>, token: Token
    ) -> Status {
        guard_post(|| interface.send_gather(endpoint, id, header.get(), segments.get(), token))
    }

    fn begin_bulk(endpoint: EndpointId, id: u8, message: Bytes<'_>, len: u64) -> Status {
        guard_post(|| interface.begin_bulk(endpoint, id, message.get(), len))
    }

    fn write_bulk(endpoint: EndpointId, bytes: Bytes<'_>, out: &mut usize) -> Status {
        guard_post(|| interface.write_bulk(endpoint, bytes.get()).map(|written_len| *out = written_len))
    }

    fn read_bulk(endpoint: EndpointId, buffer: *mut u8, capacity: usize, out: &mut usize) -> Status {
        guard_post(|| {
            interface.read_bulk(endpoint, from_raw_parts_mut(buffer.cast(), capacity)).map(|read_len| *out = read_len)
        })
    }

    fn fence(endpoint: EndpointId) -> Status {
        guard_post(|| interface.fence(endpoint))
    }

    fn flush(endpoint: EndpointId, token: Token, out: &mut bool) -> Status {
        guard_post(|| interface.flush(endpoint, token).map(|pending| *out = pending))
    }

    fn cork() {
        guard_call((), || interface.cork())
    }

    fn uncork() {
        guard_call((), || interface.uncork())
    }

    fn is_sent(endpoint: EndpointId) -> bool {
        guard_call(false, || interface.is_sent(endpoint))
    }

    fn check_reachable(address: Bytes<'_>, error: &ByteSink<'_>) -> SetupStatus {
        guard_setup(error, || interface.check_reachable(address.get()))
    }

    fn accept(offer: Bytes<'_>, out: &mut EndpointId, answer: &ByteSink<'_>, error: &ByteSink<'_>) -> SetupStatus {
        guard_setup(error, || {
            let (endpoint, answer_bytes) = interface.accept(offer.get())?;
            *out = endpoint;
            answer.push_bytes(answer_bytes);
            Ok(())
        })
    }

    fn finish(endpoint: EndpointId, answer: Bytes<'_>, error: &ByteSink<'_>) -> SetupStatus {
        guard_setup(error, || interface.finish(endpoint, answer.get()))
    }

    fn attach(endpoint: EndpointId, out: &mut RawAttachment) {
        guard_call((), || {
            if let Some(PeerProcess { pid, local_block, remote_block, owner }) = interface.attach(endpoint) {
                *out = RawAttachment { owner: Owned::new(owner), local_block, remote_block, peer_pid: pid.unwrap_or(0) };
            }
        })
    }

    fn import_key(
        endpoint: EndpointId, key: &RawRemoteKey<'_>, out: &mut RawImport, error: &ByteSink<'_>
    ) -> SetupStatus {
        let key = KeyToImport { packed: key.packed.get(), len: key.len, memory: key.memory, access: key.access };
        guard_setup(error, || {
            match interface.import(endpoint, &key)? {
                Some(Import { route, base, handle, direct, signals, owner }) => {
                    *out = RawImport { owner: Owned::new(owner), base, handle, route, direct, signals, ready: true };
                }
                None => out.ready = false,
            }
            Ok(())
        })
    }
}
