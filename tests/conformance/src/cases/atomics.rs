//! Tests of remote atomic operations: their results, and their atomicity under contention.

use uct_core::{Atomic, AtomicKind, OpError, Width};
use uct_test_support::{Random, read_region};

use crate::buffers::{FULL_ACCESS, MEMORY_KINDS, RmaBuffers};
use crate::side::Side;

cases! {
    [Memory, Atomics] => [
        every_operation_and_width,
        no_update_is_lost_under_contention,
        misaligned_address_is_rejected,
    ],
}

/// Returns the value that `atomic` leaves in a word that held `old`. It is independent of the library's implementation.
fn apply_atomic(atomic: Atomic, old: u64) -> u64 {
    let truncate =
        |value: u64| if atomic.width == Width::U32 { value & 0xffff_ffff } else { value };
    truncate(match atomic.kind {
        AtomicKind::Add => old.wrapping_add(atomic.operand),
        AtomicKind::And => old & atomic.operand,
        AtomicKind::Or => old | atomic.operand,
        AtomicKind::Xor => old ^ atomic.operand,
        AtomicKind::CompareSwap if truncate(atomic.compare) != old => old,
        AtomicKind::Swap | AtomicKind::CompareSwap => atomic.operand,
    })
}

/// Reads the word of `width` at `offset` in `bytes`.
fn read_word(bytes: &[u8], offset: usize, width: Width) -> u64 {
    match width {
        Width::U32 => u32::from_ne_bytes(bytes[offset..][..4].try_into().unwrap()).into(),
        Width::U64 => u64::from_ne_bytes(bytes[offset..][..8].try_into().unwrap()),
    }
}

fn every_operation_and_width(side: &mut Side) {
    let (endpoint, mut random) = (side.endpoint, Random(7));
    for memory_kind in MEMORY_KINDS {
        let mut buffers = RmaBuffers::new(side, memory_kind, 4096);
        let initial_target = read_region(&buffers.target);
        let mut word_offsets = (0..).step_by(16);
        let mut fetches = Vec::new();
        side.barrier();
        for kind in AtomicKind::ALL {
            for (width, shift) in [(Width::U32, 0), (Width::U32, 4), (Width::U64, 8)] {
                for variant in 0..8 {
                    let (is_fetch, compare_matches) = (variant & 1 == 0, variant & 2 == 0);
                    let operand = if variant & 4 == 0 { random.next_u64() } else { u64::MAX };
                    let offset = word_offsets.next().unwrap() + shift;
                    let make_atomic = |old: u64| Atomic {
                        operand,
                        compare: old ^ u64::from(!compare_matches),
                        kind,
                        width,
                    };
                    let old = read_word(&buffers.peer_target_data, offset, width);
                    let (address, atomic) = (buffers.key.at(offset as u64), make_atomic(old));
                    if is_fetch {
                        fetches.push((
                            side.post(endpoint, |poster, token| {
                                poster.fetch(address, atomic, token)
                            }),
                            old,
                            atomic,
                        ));
                    } else {
                        side.post_untracked(endpoint, |poster| poster.atomic(address, atomic));
                    }
                    let old = read_word(&initial_target, offset, width);
                    match (apply_atomic(make_atomic(old), old), width) {
                        (new, Width::U32) => {
                            buffers.expect_target_bytes(offset, &(new as u32).to_ne_bytes())
                        }
                        (new, Width::U64) => {
                            buffers.expect_target_bytes(offset, &new.to_ne_bytes())
                        }
                    }
                }
            }
        }
        for (token, old, atomic) in fetches {
            assert_eq!(
                side.wait_success(token).result,
                Ok(old),
                "{atomic:?} on {memory_kind:?} memory"
            );
        }
        buffers.verify(side);
    }
}

/// Both sides update the initiator's words. The initiator uses an endpoint to itself.
fn no_update_is_lost_under_contention(side: &mut Side) {
    let rounds = side.scale_count(1000) as u64;
    let endpoint = if side.is_initiator { side.connect_interfaces(0, 0).0 } else { side.endpoint };
    for memory_kind in MEMORY_KINDS {
        let region = side.create_region(memory_kind, FULL_ACCESS, &[0; 24]);
        let peer_key = side.exchange_control(&region.key());
        let packed_key = if side.is_initiator { region.key() } else { peer_key };
        let key = side.unpack(endpoint, &packed_key);
        side.barrier();
        let add = |width, operand| Atomic::new(AtomicKind::Add, width, operand);
        let mut tokens = Vec::new();
        for _ in 0..rounds {
            tokens.push(side.post(endpoint, |poster, token| {
                poster.fetch(key.at(0), add(Width::U64, 1), token)
            }));
            side.post_untracked(endpoint, |poster| poster.atomic(key.at(8), add(Width::U32, 1)));
            side.post_untracked(endpoint, |poster| poster.atomic(key.at(12), add(Width::U32, 2)));
            // A NIC may lack XOR. Its emulation must be atomic with respect to a native add on the same word.
            let flip = Atomic::new(AtomicKind::Xor, Width::U64, 1 << 63);
            side.post_untracked(endpoint, |poster| poster.atomic(key.at(16), flip));
            side.post_untracked(endpoint, |poster| poster.atomic(key.at(16), add(Width::U64, 3)));
        }
        let old_values = tokens.into_iter().map(|token| side.wait_success(token).result.unwrap());
        let local_values: Vec<_> = old_values.flat_map(u64::to_ne_bytes).collect();
        side.flush(endpoint);
        let all_bytes = [side.exchange_control(&local_values), local_values].concat();
        let mut fetched_values: Vec<_> = (0..all_bytes.len())
            .step_by(8)
            .map(|offset| read_word(&all_bytes, offset, Width::U64))
            .collect();
        fetched_values.sort_unstable();
        assert!(
            fetched_values.into_iter().eq(0..2 * rounds),
            "two fetch-and-adds returned the same value"
        );
        if side.is_initiator {
            let bytes = read_region(&region);
            let words = [(0, Width::U64), (8, Width::U32), (12, Width::U32), (16, Width::U64)];
            assert_eq!(
                words.map(|(offset, width)| read_word(&bytes, offset, width)),
                [2, 2, 4, 6].map(|n| n * rounds)
            );
        }
    }
}

fn misaligned_address_is_rejected(side: &mut Side) {
    let endpoint = side.endpoint;
    for memory_kind in MEMORY_KINDS {
        let buffers = RmaBuffers::new(side, memory_kind, 64);
        let cases = [(1, Width::U32), (2, Width::U32), (4, Width::U64), (63 - 8, Width::U64)];
        for (offset, width) in cases {
            let (address, atomic) =
                (buffers.key.at(offset), Atomic::new(AtomicKind::Add, width, 1));
            assert_eq!(side.poster(endpoint).atomic(address, atomic), Err(OpError::Misaligned));
            assert_eq!(side.poster(endpoint).fetch(address, atomic, 0), Err(OpError::Misaligned));
        }
        buffers.verify(side);
    }
}
