//! Tests that invalid interface addresses, endpoint addresses (connection offers), remote keys and ranges are rejected.

use ucs::blob::Format;
use uct_core::{
    Access, Atomic, AtomicKind, ErrorKind, Features, MemoryType, OpError, Route, Width,
};
use uct_test_support::{assert_bytes, pattern, read_region};

use crate::buffers::{FULL_ACCESS, MEMORY_KINDS, MemoryKind, RmaBuffers};
use crate::options::is_host_local;
use crate::side::Side;

cases! {
    [] => [corrupt_address_is_rejected],
    [Messages] => [address_with_wrong_secret_is_rejected],
    [Feature(Features::OFFERS)] => [corrupt_or_foreign_offer_and_answer_are_rejected],
    [Memory] => [
        corrupt_or_foreign_key_is_rejected,
        out_of_bounds_range_is_rejected,
        missing_access_right_is_rejected,
        stale_key_reaches_no_live_region,
        key_with_forged_length_is_rejected,
    ],
}

/// Returns every truncation of `blob`, a copy with a flipped bit for each byte, and two copies with trailing bytes.
fn corrupt_blob(blob: &[u8]) -> impl Iterator<Item = Vec<u8>> {
    let truncated = (0..blob.len()).map(|len| blob[..len].to_vec());
    let flipped = (0..blob.len()).map(|index| {
        let mut bytes = blob.to_vec();
        bytes[index] ^= 1 << (index % 8);
        bytes
    });
    truncated.chain(flipped).chain([[blob, &[0]].concat(), blob.repeat(70_000 / blob.len())])
}

#[track_caller]
fn assert_invalid<T>(result: uct_core::Result<T>) {
    assert_eq!(result.err().map(|error| error.kind()), Some(ErrorKind::Invalid));
}

fn corrupt_address_is_rejected(side: &mut Side) {
    let (address, endpoint) = (side.peer_address.clone(), side.endpoint);
    let mut invalid_addresses: Vec<_> = corrupt_blob(&address).collect();
    let local = side.registry.usable().filter(|resource| is_host_local(resource));
    let foreign = local.filter(|resource| resource.transport != side.domain.resource().transport);
    invalid_addresses.extend(foreign.map(|resource| resource.open().unwrap().address()));
    for bytes in invalid_addresses {
        assert_invalid(side.worker[0].check_reachable(&bytes));
        assert_invalid(side.worker[0].connect(&bytes));
    }
    assert_invalid(side.worker[0].accept(&address));
    assert_invalid(side.worker[0].unpack(endpoint, &address));
    side.flush(endpoint);
}

fn address_with_wrong_secret_is_rejected(side: &mut Side) {
    const ADDRESS: Format = Format { name: "address", tag: *b"adr", version: 2 };
    let other = side.add_interface();
    let address = side.worker[other].address();
    let mut fields: (&str, u64, [u8; 16], &[u8]) = ADDRESS.decode(&address).unwrap();
    fields.2[15] ^= 1;
    match side.start_connect(0, &ADDRESS.encode(&fields)).unwrap() {
        (_, Some(offer)) => assert_invalid(side.worker[other].accept(&offer)),
        (endpoint, None) => {
            side.wait_closed(endpoint);
            assert!(!side.log.connected.contains(&endpoint) && side.log.accepted.is_empty());
        }
    }
    side.connect_interfaces(0, other);
}

/// A key with a valid checksum and a forged length is rejected, either by `unpack` or by the operation that uses it.
fn key_with_forged_length_is_rejected(side: &mut Side) {
    const KEY: Format = Format { name: "key", tag: *b"key", version: 1 };
    type Fields<'a> = (u64, u64, u64, u8, MemoryType, Access, Option<&'a [u8]>);
    side.allow_close();
    for memory_kind in MEMORY_KINDS {
        let endpoint = side.add_endpoint();
        let region = side.create_region(memory_kind, FULL_ACCESS, &pattern(1, 4096));
        let peer_key = side.exchange_control(&region.key());
        let mut fields: Fields<'_> = KEY.decode(&peer_key).unwrap();
        fields.2 = 1 << 40;
        if side.is_initiator
            && let Ok(key) = side.try_unpack(endpoint, &KEY.encode(&fields))
        {
            let put = side.post(endpoint, |poster, token| {
                poster.put_from(region.slice(..), key.at(8), token)
            });
            assert!(
                wait_remote_result(side, endpoint, put).is_err(),
                "an out-of-bounds put succeeded"
            );
        }
        side.barrier();
        assert_bytes(&read_region(&region), &pattern(1, 4096), "the region");
    }
}

/// Waits for the operation with `token` and for a flush after it, and returns the first error of the two.
fn wait_remote_result(
    side: &mut Side,
    endpoint: uct_core::Endpoint,
    token: u64,
) -> Result<u64, OpError> {
    let flush = side.try_post(endpoint, |poster, token| poster.flush(endpoint, None, token));
    side.wait_completion(token)
        .result
        .and(flush.and_then(|token| side.wait_completion(token).result))
}

fn corrupt_or_foreign_offer_and_answer_are_rejected(side: &mut Side) {
    let other = side.add_interface();
    let address = side.worker[other].address();
    let (active, offer) = side.start_connect(0, &address).unwrap();
    let offer = offer.unwrap();
    corrupt_blob(&offer).for_each(|bytes| assert_invalid(side.worker[other].accept(&bytes)));
    assert_invalid(side.worker[0].accept(&offer));
    let (passive, answer) = side.accept_offer(other, &offer).unwrap();
    corrupt_blob(&answer).for_each(|bytes| assert_invalid(side.worker[0].finish(active, &bytes)));
    side.worker[0].finish(active, &answer).unwrap();
    assert_invalid(side.worker[0].finish(active, &answer));
    side.wait_connected(passive);
    side.flush(active);
}

fn corrupt_or_foreign_key_is_rejected(side: &mut Side) {
    let endpoint = side.endpoint;
    let buffers = RmaBuffers::new(side, MemoryKind::Allocated, 64);
    let peer_key = side.exchange_control(&buffers.target.key());
    let other_domain = side.domain.resource().open_domain().unwrap();
    let other_domain_key = side
        .exchange_control(&other_domain.allocate(64, side.memory_type, FULL_ACCESS).unwrap().key());
    for bytes in corrupt_blob(&peer_key).chain([buffers.target.key(), other_domain_key]) {
        assert_invalid(side.poster(endpoint).unpack(endpoint, &bytes));
    }
    let second = side.add_endpoint();
    let mut batch = side.poster(second).batch(second, uct_core::Direction::Put);
    assert_eq!(batch.push(buffers.local.slice(..), buffers.key.at(0)), Err(OpError::Invalid));
    let other = side.add_interface();
    assert!(side.worker[other].put_from(buffers.local.slice(..), buffers.key.at(0), 0).is_err());
    buffers.verify(side);
}

fn out_of_bounds_range_is_rejected(side: &mut Side) {
    let endpoint = side.endpoint;
    for memory_kind in MEMORY_KINDS {
        let buffers = RmaBuffers::new(side, memory_kind, 1000);
        let (poster, add) = (side.poster(endpoint), Atomic::new(AtomicKind::Add, Width::U64, 1));
        for (offset, len) in
            [(1000, 1), (999, 2), (1, 1000), (1001, 0), (u64::MAX, 1), (u64::MAX - 7, 8)]
        {
            let (local, remote) = (buffers.local.slice(..len), buffers.key.at(offset));
            let results = [
                poster.put(&vec![0; len], remote),
                poster.put_packed(remote, len, |destination| destination.len()),
                poster.get(remote, len, 0),
                poster.put_from(local, remote, 0).map_err(Into::into),
                poster.get_into(local, remote, 0).map_err(Into::into),
            ];
            assert_eq!(results, [Err(OpError::OutOfBounds); 5], "offset={offset}, length={len}");
        }
        for offset in [1000, u64::MAX - 7] {
            assert_eq!(poster.atomic(buffers.key.at(offset), add), Err(OpError::OutOfBounds));
        }
        #[expect(clippy::reversed_empty_ranges)]
        for range in [999..1001, 1001..1001, 5..4, usize::MAX - 1..usize::MAX] {
            let rejected = poster.get_into(buffers.local.slice(range), buffers.key.at(0), 0);
            assert_eq!(rejected.unwrap_err().error, OpError::OutOfBounds);
        }
        assert!(
            buffers.local.write(999, &[0; 2]).is_err()
                && buffers.local.read(usize::MAX, &mut [0]).is_err()
        );
        buffers.verify(side);
    }
}

fn missing_access_right_is_rejected(side: &mut Side) {
    let endpoint = side.endpoint;
    let local = side.create_region(MemoryKind::Allocated, Access::LOCAL_WRITE, &pattern(1, 64));
    let rights = [Access::LOCAL_WRITE, Access::REMOTE_READ, Access::REMOTE_WRITE];
    for (memory_kind, access) in
        MEMORY_KINDS.into_iter().flat_map(|memory_kind| rights.map(|access| (memory_kind, access)))
    {
        // A NIC cannot register GPU memory with remote write access but no remote read access.
        let is_nic = side.has_features(Features::NEEDS_REGISTRATION);
        if is_nic && side.memory_type == MemoryType::Gpu && access == Access::REMOTE_WRITE {
            continue;
        }
        let region = side.create_region(memory_kind, access, &pattern(1, 64));
        let key = side.exchange_keys(&region);
        let expected_result =
            |right| if access.contains(right) { Ok(()) } else { Err(OpError::AccessDenied) };
        let put = side.try_post(endpoint, |poster, token| {
            poster.put_from(local.slice(..32), key.at(0), token)
        });
        assert_eq!(put.map(drop), expected_result(Access::REMOTE_WRITE));
        let get = side.try_post(endpoint, |poster, token| {
            poster.get_into(local.slice(32..), key.at(32), token)
        });
        assert_eq!(get.map(drop), expected_result(Access::REMOTE_READ));
        let add = Atomic::new(AtomicKind::Add, Width::U64, 1);
        assert_eq!(side.poster(endpoint).atomic(key.at(0), add), Err(OpError::AccessDenied));
        side.wait_all();
        side.flush(endpoint);
        side.barrier();
        assert_bytes(&read_region(&region), &pattern(1, 64), "the region");
        assert_bytes(&read_region(&local), &pattern(1, 64), "the local region");
    }
}

/// An access with a stale key fails on a transport that enforces keys. On any transport, it reaches no live region.
fn stale_key_reaches_no_live_region(side: &mut Side) {
    side.allow_close();
    let local = side.create_region(MemoryKind::Allocated, Access::LOCAL_WRITE, &pattern(1, 5000));
    for is_put in [true, false] {
        let endpoint = side.add_endpoint();
        side.endpoint = endpoint;
        let region = side.create_region(MemoryKind::Allocated, FULL_ACCESS, &pattern(2, 5000));
        let key = side.exchange_keys(&region);
        drop(region);
        let new_region = side.create_region(MemoryKind::Allocated, FULL_ACCESS, &pattern(3, 5000));
        side.barrier();
        if side.is_initiator {
            let token = side.post(endpoint, |poster, token| {
                if is_put {
                    poster.put_from(local.slice(..), key.at(0), token)
                } else {
                    poster.get_into(local.slice(..), key.at(0), token)
                }
            });
            let result = wait_remote_result(side, endpoint, token);
            if side.has_features(Features::ENFORCES_KEYS) || key.route() == Route::Emulated {
                assert_eq!(result, Err(OpError::AccessDenied));
            }
            assert!(
                read_region(&local) != pattern(3, 5000),
                "a get with the stale key read the new region"
            );
        }
        side.barrier();
        assert_bytes(&read_region(&new_region), &pattern(3, 5000), "the new region");
    }
}
