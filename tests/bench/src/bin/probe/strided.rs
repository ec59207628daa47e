//! Benchmarks small strided blocks into a peer's registered heap memory, as a batch and packed by hand. `c/strided.h`
//! does the same work in C.

use clap::ValueEnum;
use ucs::Result;
use uct::{Access, Batch, Direction, Strides};

use crate::ranks::Rank;

const BLOCK_COUNT: usize = 1024;
const BLOCK_LEN: usize = size_of::<u64>();
const PACKED_LEN: usize = BLOCK_COUNT * BLOCK_LEN;
/// The distance between strided blocks, in bytes.
const STRIDE: usize = 64;
const TAG: u64 = 0;

/// The source is always strided. Each iteration ends when the sender knows that the blocks are at their destination.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
#[value(rename_all = "snake_case")]
pub enum Test {
    /// A batch into a contiguous range
    Gather,
    /// Packing, and one put
    GatherByHand,
    /// A batch into strided blocks
    Scatter,
    /// Packing, a message, unpacking and an acknowledgement
    ScatterByHand,
}

/// Copies [`BLOCK_COUNT`] blocks.
///
/// # Safety
/// Both pointers are valid for that many blocks at their strides, and no transfer accesses the blocks.
unsafe fn copy_blocks(
    source: *const u8,
    source_stride: usize,
    target: *mut u8,
    target_stride: usize,
) {
    for index in 0..BLOCK_COUNT {
        // SAFETY: the caller guarantees that both blocks are valid.
        unsafe {
            let block = source.add(index * source_stride).cast::<u64>().read_unaligned();
            target.add(index * target_stride).cast::<u64>().write_unaligned(block);
        }
    }
}

/// Returns the nanoseconds per transfer of all blocks from rank 0 to rank 1.
pub fn time_test(rank: &mut Rank, test: Test) -> Result<f64> {
    let (peer, context) = (rank.peers[0], rank.worker.context().clone());
    let strided = context.share(vec![1; BLOCK_COUNT * STRIDE], Access::all())?;
    let packed = context.share(vec![1; PACKED_LEN], Access::all())?;
    let key = rank.exchange_keys(&strided)?;
    let remote_stride = if test == Test::Scatter { STRIDE } else { BLOCK_LEN };
    let strides =
        Strides { count: BLOCK_COUNT as _, local: STRIDE as _, remote: remote_stride as _ };
    let mut batch = Batch::new(peer, Direction::Put);
    batch
        .push_strided(strided.slice(..BLOCK_LEN), key.at(0), strides)
        .map_err(uct::Failure::from)?;
    // SAFETY: both regions hold all blocks, and the previous transfer has completed whenever this closure is called.
    let pack = || unsafe { copy_blocks(strided.as_ptr(), STRIDE, packed.as_ptr(), BLOCK_LEN) };
    // SAFETY: both regions hold all blocks, and the receive has completed whenever this closure is called.
    let unpack = || unsafe { copy_blocks(packed.as_ptr(), BLOCK_LEN, strided.as_ptr(), STRIDE) };
    rank.time_rounds(|Rank { index, worker, .. }, count| {
        for _ in 0..count {
            let requests = match (*index, test) {
                (0, Test::Gather | Test::Scatter) => {
                    [worker.post(&batch)?, worker.flush_rma(peer)?]
                }
                (0, Test::GatherByHand) => {
                    pack();
                    [worker.put(packed.slice(..), key.at(0))?, worker.flush_rma(peer)?]
                }
                (0, Test::ScatterByHand) => {
                    pack();
                    [
                        worker.send(peer, TAG, packed.slice(..))?,
                        worker.receive((peer, TAG), Vec::new())?,
                    ]
                }
                (_, Test::ScatterByHand) => {
                    let receive = worker.receive((peer, TAG), packed.slice(..))?;
                    worker.wait(receive)?;
                    unpack();
                    worker.send_and_wait(peer, TAG, &[], None)?;
                    continue;
                }
                // The barrier that ends the round serves the puts.
                _ => break,
            };
            for request in requests {
                worker.wait(request)?;
            }
        }
        Ok(())
    })
}
