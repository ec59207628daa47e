//! Tests of gathered puts and gets, on the test provider's emulated route.

use proptest::prelude::*;

use super::*;
use crate::test_provider::{Fixture, get_proptest_config};
use crate::{Batch, Event, Region, Strides};

const REGION_LEN: usize = 1 << 15;

fn read_region(region: &Region) -> Vec<u8> {
    let mut bytes = vec![0; region.len()];
    region.read(0, &mut bytes).unwrap();
    bytes
}

/// Posts `batch`, checks that it succeeds, and returns the number of progress calls that handled events.
fn post_and_count_rounds(fixture: &mut Fixture, batch: &Batch) -> usize {
    fixture.interface.post(batch, 1).unwrap();
    let (mut round_count, mut results) = (0, Vec::new());
    let mut record_result = |event: Event<'_>| {
        if let Event::Completed(completion) = event {
            results.push(completion.result);
        }
    };
    while fixture.interface.progress(|_, event| record_result(event)) > 0 {
        round_count += 1;
    }
    assert_eq!(results, [Ok(0)]);
    round_count
}

#[test]
fn small_blocks_share_messages() {
    for (direction, is_regular) in
        [Direction::Put, Direction::Get].into_iter().flat_map(|d| [(d, true), (d, false)])
    {
        let mut fixture = Fixture::open("messages");
        let (region, key) = fixture.allocate(REGION_LEN, Access::all());
        let mut batch = fixture.interface.batch(fixture.endpoint, direction);
        // A message of the test provider holds 58 blocks of one run, or 20 runs of one block.
        let block_count = if is_regular { 58 } else { 20 };
        for index in 0..block_count {
            let offset = if is_regular { 16 * index } else { 16 * (block_count - index) };
            batch
                .push(region.slice(8 * index..8 * index + 8), key.at(1024 + offset as u64))
                .unwrap();
        }
        let round_count = post_and_count_rounds(&mut fixture, &batch);
        assert!(round_count <= 2, "direction={direction:?}, round_count={round_count}");
    }
}

/// Sends a request with `runs` of (offset, stride, length, count) for a 64-byte region with the rights `access`. Returns
/// the error that closes the endpoint, if any, and whether the region has changed.
fn send_request(
    opcode: Opcode,
    access: Access,
    runs: &[(u64, u64, u64, u32)],
    data_len: usize,
) -> (Option<OpError>, bool) {
    let mut fixture = Fixture::open("messages");
    let (region, key) = fixture.allocate(64, access);
    let target = key.at(0).resolve(0, Access::empty()).unwrap().emulated;
    let mut message =
        Header::new(opcode, 0, data_len as u64).with_target(target).as_bytes().to_vec();
    for &(remote, remote_stride, len, count) in runs {
        message.extend(BlockRun::encode(&RmaDescriptor {
            remote,
            remote_stride,
            len,
            count,
            ..Default::default()
        }));
    }
    if opcode == Opcode::PutBlocks {
        message.extend(vec![1; data_len]);
    }
    fixture.send_unchecked(HEADER_AM_ID, &message);
    let mut close_error = None;
    let mut record_error = |event: Event<'_>| {
        if let Event::Closed { error, .. } = event {
            close_error = Some(error);
        }
    };
    while fixture.interface.progress(|_, event| record_error(event)) > 0 {}
    (close_error, read_region(&region) != [0; 64])
}

#[test]
fn the_target_rejects_a_whole_request_with_any_invalid_block() {
    let valid_run = (0, 8, 4, 2);
    assert_eq!(
        send_request(Opcode::PutBlocks, Access::REMOTE_WRITE, &[valid_run, (44, 16, 4, 2)], 16),
        (None, true)
    );
    for (opcode, access) in
        [(Opcode::PutBlocks, Access::REMOTE_WRITE), (Opcode::GetBlocks, Access::REMOTE_READ)]
    {
        // The endpoint is its own peer, so it reports the rejection from the target's side.
        let rejected = (Some(OpError::AccessDenied), false);
        for invalid_run in [(45, 16, 4, 2), (0, u32::MAX.into(), 4, 2), (u64::MAX - 3, 4, 4, 2)] {
            assert_eq!(send_request(opcode, access, &[valid_run, invalid_run], 16), rejected);
        }
        assert_eq!(send_request(opcode, Access::all() - access, &[valid_run], 8), rejected);

        let malformed = (Some(OpError::Protocol), false);
        assert_eq!(send_request(opcode, access, &[valid_run], 7), malformed);
        assert_eq!(send_request(opcode, access, &[valid_run, (u64::MAX, 8, 4, 0)], 8), malformed);
    }
    let oversized = send_request(Opcode::GetBlocks, Access::REMOTE_READ, &[(0, 0, 64, 8)], 512);
    assert_eq!(oversized, (Some(OpError::Protocol), false));
}

proptest! {
    #![proptest_config(get_proptest_config())]

    #[test]
    fn gathered_blocks_are_transferred_byte_for_byte(
        direction in prop::sample::select(&[Direction::Put, Direction::Get]),
        // Each entry is a block length, a count, a gap on each side, a region index, and whether to push singly.
        shapes in prop::collection::vec(
            (prop::sample::select(&[1, 4, 8, 16, 33, 464, 465_usize]), 0..150_usize, [0..3_usize, 0..3], 0..2_usize, any::<bool>()),
            0..6,
        ),
    ) {
        let mut fixture = Fixture::open("messages");
        let [local, first, second] = [(); 3].map(|()| fixture.allocate(REGION_LEN, Access::all()));
        let (local, remotes) = (local.0, [first, second]);
        let regions = [&remotes[0].0, &remotes[1].0, &local];
        for (region, modulus) in std::iter::zip(regions, [241, 239, 251]) {
            region.write(0, &Vec::from_iter((0..REGION_LEN).map(|offset| (offset % modulus) as u8))).unwrap();
        }
        let mut expected = regions.map(read_region);
        let mut batch = fixture.interface.batch(fixture.endpoint, direction);
        let (mut local_offset, mut remote_offset) = (0, 0);
        for (len, count, gaps, region_index, is_pushed_singly) in shapes {
            let (count, [local_stride, remote_stride]) = (count.min(5000 / (len + 2)), gaps.map(|gap| len + gap));
            let key = &remotes[region_index].1;
            if !is_pushed_singly {
                let strides = Strides { count: count as u32, local: local_stride as u64, remote: remote_stride as u64 };
                batch.push_strided(local.slice(local_offset..local_offset + len), key.at(remote_offset as u64), strides).unwrap();
            }
            for _ in 0..count {
                let (local_range, remote_range) = (local_offset..local_offset + len, remote_offset..remote_offset + len);
                if is_pushed_singly {
                    batch.push(local.slice(local_range.clone()), key.at(remote_offset as u64)).unwrap();
                }
                let [local_bytes, remote_bytes] = expected.get_disjoint_mut([2, region_index]).unwrap();
                match direction {
                    Direction::Put => remote_bytes[remote_range].copy_from_slice(&local_bytes[local_range]),
                    Direction::Get => local_bytes[local_range].copy_from_slice(&remote_bytes[remote_range]),
                }
                (local_offset, remote_offset) = (local_offset + local_stride, remote_offset + remote_stride);
            }
        }
        post_and_count_rounds(&mut fixture, &batch);
        prop_assert!(regions.map(read_region) == expected);
        prop_assert_eq!(fixture.interface.emulated_bytes(fixture.endpoint), batch.bytes());
    }
}
