//! Benchmarks of the async API: `uct_perftest`'s tests through the futures of a [`Handle`], with one task on each side.

use std::collections::VecDeque;

use clap::ValueEnum;
use ucs::Result;
use uct::{Access, Atomic, AtomicKind, Context, Handle, Peer, Request, Width, Worker, block_on};

use crate::Options;

const WINDOW: usize = 64;
const MAX_SHORT_LEN: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
#[value(rename_all = "snake_case")]
pub enum Test {
    /// Tagged message ping-pong
    MsgLat,
    /// A stream of tagged messages
    MsgBw,
    /// A stream of puts
    PutBw,
    /// Gets, one at a time
    Get,
    /// Atomic fetch-and-add, one at a time
    Fadd,
}

struct TestSide {
    handle: Handle,
    peer: Peer,
    is_server: bool,
    buffer: uct::Region,
    key: uct::RemoteKey,
}

type PostResult = Result<Request, uct::Failure>;

impl TestSide {
    /// Posts `count` operations, `window` at a time. `post` gets the vector that the last completed one has returned.
    async fn post_windowed(
        &self,
        count: u64,
        window: usize,
        post: impl Fn(&mut Worker, Vec<u8>) -> PostResult,
    ) -> Result<()> {
        let (mut pending, mut returned) = (VecDeque::new(), Vec::new());
        for remaining in (0..count).rev() {
            pending.push_back(post(&mut self.handle.lock(), std::mem::take(&mut returned))?);
            while (remaining == 0 || pending.len() == window)
                && let Some(oldest) = pending.pop_front()
            {
                returned = self.handle.wait(oldest).await?.buffer;
            }
        }
        Ok(())
    }

    async fn run_round(&self, test: Test, count: u64) -> Result<()> {
        let (Self { handle, peer, is_server, key, .. }, buffer) = (self, self.buffer.slice(..));
        match (test, *is_server) {
            (Test::MsgLat, _) => {
                for step in 0..2 * count {
                    if step % 2 == u64::from(*is_server) {
                        handle.send(*peer, 0, buffer).await?
                    } else {
                        handle.receive((*peer, 0), buffer).await?
                    };
                }
            }
            // As in `uct_perftest`, short messages are received into reused vectors.
            (Test::MsgBw, true) if self.buffer.len() <= MAX_SHORT_LEN => {
                let post = |worker: &mut Worker, vector: Vec<u8>| {
                    let target =
                        if vector.is_empty() { vec![0; self.buffer.len()] } else { vector };
                    worker.receive((*peer, 0), target)
                };
                self.post_windowed(count, WINDOW, post).await?
            }
            (Test::MsgBw, true) => {
                self.post_windowed(count, WINDOW, |worker, _| worker.receive((*peer, 0), buffer))
                    .await?
            }
            (Test::MsgBw, false) => {
                self.post_windowed(count, WINDOW, |worker, _| worker.send(*peer, 0, buffer)).await?
            }
            (_, true) => {}
            (Test::PutBw, _) => {
                self.post_windowed(count, WINDOW, |worker, _| worker.put(buffer, key.at(0))).await?
            }
            (Test::Get, _) => {
                self.post_windowed(count, 1, |worker, _| worker.get(buffer, key.at(0))).await?
            }
            (Test::Fadd, _) => {
                let add = Atomic::new(AtomicKind::Add, Width::U64, 1);
                self.post_windowed(count, 1, |worker, _| worker.fetch(key.at(0), add)).await?
            }
        }
        // A round ends when both sides have finished.
        self.post_windowed(1, 1, |worker, _| worker.flush(*peer)).await?;
        handle.send(*peer, 1, b"").await?;
        Ok(handle.receive((*peer, 1), Vec::new()).await.map(drop)?)
    }
}

/// Returns the nanoseconds per operation, or per half round trip.
pub fn time_test(options: &Options, test: Test, size: usize) -> Result<f64> {
    let context = Context::from_env()?;
    let exposed = context.allocate(size, Access::all())?;
    let mut workers = [context.worker()?, context.worker()?];
    let peers = [1, 0].map(|remote| workers[remote].address().to_vec());
    let peers = [workers[0].add_peer(&peers[0])?, workers[1].add_peer(&peers[1])?];
    let mut keys = [None, None];
    while keys.iter().any(Option::is_none) {
        for index in 0..2 {
            keys[index] = workers[index].try_unpack(peers[index], exposed.key())?;
            workers[index].progress();
        }
    }
    let mut sides = Vec::new();
    for ((worker, peer), key) in workers.into_iter().zip(peers).zip(keys.into_iter().flatten()) {
        let (handle, buffer) =
            (Handle::new(worker), context.share(vec![1; size], Access::LOCAL_WRITE)?);
        sides.push(TestSide { handle, peer, is_server: !sides.is_empty(), buffer, key });
    }
    let create_runner = |index: usize| {
        let side = &sides[index];
        move |count| block_on(side.run_round(test, count), None).unwrap().unwrap()
    };
    let operation_ns = options.time_threads(create_runner(0), create_runner(1));
    sides.iter().for_each(|side| side.handle.lock().abort(side.peer));
    Ok(if test == Test::MsgLat { operation_ns / 2.0 } else { operation_ns })
}
