//! Tests of batch planning: the descriptors that reach the provider must cover exactly the requested bytes.

use proptest::prelude::*;

use super::*;
use crate::test_provider::{Fixture, MAX_TRANSFER_BYTES, get_proptest_config};

const REGION_LEN: usize = 4096;

impl Fixture {
    /// Sends `message` without the checks of the core, which reserve the emulation's handler ids.
    pub fn send_unchecked(&mut self, id: u8, message: &[u8]) {
        self.interface.engine.provider.send_short(self.endpoint.id(), id, message).unwrap();
    }
}

/// A batch of puts between two regions of the test provider.
struct BatchFixture {
    fixture: Fixture,
    local: Region,
    remote: Region,
    key: RemoteKey,
    batch: Batch,
}

impl BatchFixture {
    fn open(device: &str) -> Self {
        let mut fixture = Fixture::open(device);
        let (local, _) = fixture.allocate(REGION_LEN, Access::LOCAL_WRITE);
        let (remote, key) = fixture.allocate(REGION_LEN, Access::REMOTE_WRITE);
        let batch = fixture.interface.batch(fixture.endpoint, Direction::Put);
        Self { fixture, local, remote, key, batch }
    }

    fn push(&mut self, local_offset: u64, remote_offset: u64, len: u64) -> Result<(), OpError> {
        let range = local_offset as usize..(local_offset + len) as usize;
        self.batch.push(self.local.slice(range), self.key.at(remote_offset))
    }

    /// Selects `index_pairs` from a local and a remote table that both consist of the (offset, length) pairs `blocks`.
    fn select(&mut self, blocks: &[(u64, u64)], index_pairs: &[(u32, u32)]) -> Result<(), OpError> {
        let blocks = || blocks.iter().map(|&(offset, len)| (0, offset, len));
        let local = BlockTable::local(vec![self.local.clone()], blocks())?;
        let remote = BlockTable::remote(vec![self.key.clone()], blocks())?;
        let (local_indices, remote_indices): (Vec<_>, Vec<_>) = index_pairs.iter().copied().unzip();
        self.batch.select(&local, &local_indices, &remote, &remote_indices)
    }

    /// Posts the batch, and returns the provider's descriptors with offsets in place of addresses.
    fn post(&mut self) -> Vec<RmaDescriptor> {
        self.fixture.interface.post(&self.batch, 1).unwrap();
        assert_eq!(self.fixture.drain(), [(1, Ok(0))]);
        let mut descriptors = self.fixture.take_posted_descriptors();
        for descriptor in &mut descriptors {
            assert!((1..=MAX_TRANSFER_BYTES).contains(&descriptor.len), "{descriptor:?}");
            descriptor.local = descriptor.local.wrapping_sub(self.local.as_ptr() as u64);
            descriptor.remote -= self.remote.as_ptr() as u64;
        }
        descriptors
    }

    /// Posts the batch, and returns the (local offset, remote offset, length) of every block.
    fn post_blocks(&mut self) -> Vec<(u64, u64, u64)> {
        let expand_strides = |descriptor: RmaDescriptor| {
            let RmaDescriptor { local, remote, len, count, local_stride, remote_stride, .. } =
                descriptor;
            (0..count.into()).map(move |index| {
                (local + index * local_stride, remote + index * remote_stride, len)
            })
        };
        self.post().into_iter().flat_map(expand_strides).collect()
    }
}

/// Returns the sorted (local offset, remote offset) of every byte of `blocks`.
fn list_bytes(blocks: impl IntoIterator<Item = (u64, u64, u64)>) -> Vec<(u64, u64)> {
    let expand_block =
        |(local, remote, len)| (0..len).map(move |offset| (local + offset, remote + offset));
    let mut bytes: Vec<_> = blocks.into_iter().flat_map(expand_block).collect();
    bytes.sort_unstable();
    bytes
}

#[test]
fn adjacent_blocks_merge_up_to_the_transfer_limit() {
    let mut fixture = BatchFixture::open("native");
    for offset in [0, 40, 80] {
        fixture.push(offset, 1000 + offset, 40).unwrap();
    }
    fixture.push(120, 2000, 250).unwrap();
    let expected =
        [(0, 1000, 80), (80, 1080, 40), (120, 2000, 100), (220, 2100, 100), (320, 2200, 50)];
    assert_eq!(fixture.post_blocks(), expected);
}

#[test]
fn strides_are_expanded_only_for_a_transport_without_them() {
    for (device, expected_counts) in [("native", &[1, 1, 1][..]), ("strided", &[3])] {
        let mut fixture = BatchFixture::open(device);
        let strides = Strides { count: 3, local: 16, remote: 32 };
        fixture.batch.push_strided(fixture.local.slice(..8), fixture.key.at(0), strides).unwrap();
        assert_eq!(
            Vec::from_iter(fixture.post().iter().map(|descriptor| descriptor.count)),
            expected_counts
        );
    }
}

#[test]
fn small_blocks_for_a_contiguous_range_are_packed_into_one_native_transfer() {
    let pushes: [fn(&mut BatchFixture); 3] = [
        |fixture| (0..10).for_each(|index| fixture.push(64 * (10 - index), 8 * index, 8).unwrap()),
        |fixture| {
            let strides = Strides { count: 10, local: 64, remote: 8 };
            fixture
                .batch
                .push_strided(fixture.local.slice(..8), fixture.key.at(0), strides)
                .unwrap()
        },
        |fixture| {
            let blocks = Vec::from_iter((0..10).map(|index| (8 * index, 8)));
            fixture
                .select(&blocks, &Vec::from_iter((0..10).map(|index| (9 - index, index))))
                .unwrap()
        },
    ];
    for push_blocks in pushes {
        let mut fixture = BatchFixture::open("native");
        push_blocks(&mut fixture);
        assert!(matches!(fixture.post_blocks()[..], [(_, 0, 80)]));
    }
}

#[test]
fn a_rejected_call_leaves_the_batch_unchanged() {
    let mut fixture = BatchFixture::open("native");
    fixture.push(0, 0, 8).unwrap();
    let blocks = [(8, 8), (16, 4)];
    assert_eq!(fixture.select(&blocks, &[(0, 0), (0, 1)]), Err(OpError::Invalid));
    assert_eq!(fixture.select(&blocks, &[(0, 0), (2, 0)]), Err(OpError::OutOfBounds));
    assert_eq!(fixture.select(&blocks[..1], &[(0, 0), (0, 1)]), Err(OpError::OutOfBounds));
    assert_eq!(fixture.push(8, REGION_LEN as u64 - 7, 8), Err(OpError::OutOfBounds));
    let strides = Strides { count: 2, local: u64::MAX, remote: 8 };
    let result = fixture.batch.push_strided(fixture.local.slice(..8), fixture.key.at(0), strides);
    assert_eq!(result, Err(OpError::OutOfBounds));
    assert_eq!((fixture.batch.bytes(), fixture.post_blocks()), (8, vec![(0, 0, 8)]));
}

#[test]
fn a_selection_of_several_chunks_is_posted_completely() {
    let mut fixture = BatchFixture::open("native");
    fixture.select(&[(0, 4), (64, 4)], &[(0, 1); 10_000]).unwrap();
    assert_eq!(fixture.post_blocks(), [(0, 64, 4); 10_000]);
}

proptest! {
    #![proptest_config(get_proptest_config())]

    #[test]
    fn pushed_blocks_are_posted_byte_for_byte(
        device in prop::sample::select(&["native", "strided"]),
        // Multiples of 60 make blocks adjacent often, and lengths of 120 or more are split.
        blocks in prop::collection::vec((0..4_u64, 0..4_u64, 0..4_u64, 0..4_u32), 0..12),
    ) {
        let (mut fixture, mut expected) = (BatchFixture::open(device), Vec::new());
        for (local, remote, len, count) in blocks {
            let (local, remote, len) = (60 * local, 60 * remote, 60 * len);
            if count == 1 {
                fixture.push(local, remote, len).unwrap();
            } else {
                let slice = fixture.local.slice(local as usize..(local + len) as usize);
                let strides = Strides { count, local: 300, remote: 500 };
                fixture.batch.push_strided(slice, fixture.key.at(remote), strides).unwrap();
            }
            expected.extend((0..count.into()).map(|index: u64| (local + 300 * index, remote + 500 * index, len)));
        }
        let expected = list_bytes(expected);
        prop_assert_eq!(fixture.batch.bytes(), expected.len() as u64);
        prop_assert_eq!(list_bytes(fixture.post_blocks()), expected);
    }

    #[test]
    fn selected_blocks_are_posted_byte_for_byte(
        // The even and the odd blocks each have one length. A length of 150 exceeds the transfer limit.
        lens in [prop::sample::select(&[0, 30, 150_u64]), prop::sample::select(&[30, 45_u64])],
        index_pairs in prop::collection::vec((0..6_u32, 0..3_u32), 0..12),
    ) {
        let get_block = |index: u32| {
            let (pair_index, parity) = (u64::from(index / 2), u64::from(index % 2));
            (pair_index * (lens[0] + lens[1]) + parity * lens[0], lens[parity as usize])
        };
        let index_pairs: Vec<_> = index_pairs.into_iter().map(|(local, remote)| (local, 2 * remote + local % 2)).collect();
        let mut fixture = BatchFixture::open("native");
        fixture.select(&Vec::from_iter((0..6).map(get_block)), &index_pairs).unwrap();
        let expected = list_bytes(index_pairs.iter().map(|&(local, remote)| {
            (get_block(local).0, get_block(remote).0, get_block(local).1)
        }));
        prop_assert_eq!(fixture.batch.bytes(), expected.len() as u64);
        prop_assert_eq!(list_bytes(fixture.post_blocks()), expected);
    }
}
