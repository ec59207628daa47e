//! Benchmarks of tagged and active messages: the time per message of a one-way flow ("stream") through each send,
//! receive and completion API, the latency of active messages, and many-to-one and all-to-all traffic. `c/calls.h` and
//! `perftest.py` run the same benchmarks in C and Python.
//!
//! Every rank is a process that calls the same `time_*` function. `Rank::time_rounds` repeats a closure with an
//! iteration count, and returns the nanoseconds per iteration. `Rank::peers` lists the other ranks in cyclic order,
//! starting with the next one: `peers[i]` is rank `(index + 1 + i) % rank_count`.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use clap::ValueEnum;
use ucs::Result;
use uct::{
    Failure, Filter, MemoryType, Peer, Request, Segment, SendOptions, Source, Target, Worker,
};

use crate::ranks::Rank;

/// The maximum number of outstanding sends or receives.
const WINDOW: usize = 64;
const TAG: u64 = 0;
const HANDLER_ID: u16 = 1;
const MAX_STRIDED_BLOCK_LEN: usize = 1024;

/// The way in which a message is sent, received or completed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
#[value(rename_all = "snake_case")]
pub enum Call {
    /// Tagged send and receive, each completed by a wait for the oldest request
    Plain,
    /// Requests complete through the worker's completion queue
    CompletionQueue,
    /// Requests complete through a wait for any request of the window
    WaitAny,
    /// A matched probe precedes each receive, as with MPI_Mprobe and MPI_Mrecv
    Claim,
    /// The library allocates each receive buffer
    AnySize,
    /// The receive buffer is one byte too short, and the message is truncated
    Truncate,
    /// A send completes only when a receive has matched it, as with MPI_Ssend
    Synchronous,
    /// Each message carries immediate data
    Immediate,
    /// Messages match in tag context 1 instead of the default context
    Context,
    /// Each buffer is a scatter-gather list of two segments
    Vector,
    /// Each buffer consists of equally spaced blocks
    Strided,
    /// Active messages, which a handler counts
    Active,
}

/// Heap memory for messages of `size` bytes, which only the library accesses. It is never freed, so it outlives every
/// request. It has twice that length, for the gaps between segments.
#[derive(Clone, Copy)]
pub struct Buffer {
    address: *mut u8,
    size: usize,
}

impl Buffer {
    pub fn allocate(size: usize) -> Self {
        Self { address: vec![1; 2 * size].leak().as_mut_ptr(), size }
    }

    #[inline(always)]
    pub fn to_source(self) -> Source<'static> {
        // SAFETY: the range is host memory that is never freed.
        unsafe { Source::host(self.address, self.size, None) }
    }

    #[inline(always)]
    pub fn to_target(self) -> Target<'static> {
        // SAFETY: the range is host memory that is never freed, and that this program does not access.
        unsafe { Target::host(self.address, self.size, None) }
    }

    /// Returns two separate halves for [`Call::Vector`], and otherwise blocks at twice their length apart.
    fn create_segments(self, call: Call) -> Vec<Segment> {
        let Self { address, size } = self;
        if call == Call::Vector {
            let create_half = |address| Segment { address, len: size / 2, count: 1, stride: 0 };
            return vec![create_half(address), create_half(address.wrapping_add(size))];
        }
        let len = (size / 2).clamp(1, MAX_STRIDED_BLOCK_LEN);
        vec![Segment { address, len, count: size / len, stride: 2 * len as isize }]
    }
}

/// The outstanding requests, oldest first.
#[derive(Default)]
struct Window(VecDeque<Request>);

impl Window {
    /// Waits for the oldest requests until at most `max_len` are left.
    #[inline(always)]
    fn wait_until_len(&mut self, worker: &mut Worker, max_len: usize) -> Result<(), Failure> {
        while self.0.len() > max_len
            && let Some(oldest) = self.0.pop_front()
        {
            worker.wait(oldest)?;
        }
        Ok(())
    }

    #[inline(always)]
    fn push(&mut self, worker: &mut Worker, request: Request) -> Result<(), Failure> {
        self.0.push_back(request);
        self.wait_until_len(worker, WINDOW - 1)
    }
}

/// Posts `count` operations with at most [`WINDOW`] outstanding, and completes them as `call` specifies.
#[inline(always)]
fn run_stream(
    worker: &mut Worker,
    call: Call,
    count: u64,
    mut post: impl FnMut(&mut Worker) -> Result<Request, Failure>,
) -> Result<()> {
    let mut window = Window::default();
    match call {
        Call::CompletionQueue => {
            let window_len = count.min(WINDOW as u64);
            for index in 0..count + window_len {
                if index >= window_len {
                    worker.wait_completion(None).expect("no timeout and no waker").result?;
                }
                if index < count {
                    let request = post(worker)?;
                    worker.track(request, index);
                }
            }
        }
        Call::WaitAny => {
            let mut requests = Vec::new();
            for _ in 0..count {
                if requests.len() < WINDOW {
                    requests.push(post(worker)?);
                } else {
                    let index = worker.wait_any(&requests, None).expect("no timeout");
                    let completed = std::mem::replace(&mut requests[index], post(worker)?);
                    worker.wait(completed)?;
                }
            }
            window.0 = requests.into();
        }
        _ => {
            for _ in 0..count {
                let request = post(worker)?;
                window.push(worker, request)?;
            }
        }
    }
    Ok(window.wait_until_len(worker, 0)?)
}

fn send_stream(
    worker: &mut Worker,
    peer: Peer,
    call: Call,
    buffer: Buffer,
    count: u64,
) -> Result<()> {
    let options = SendOptions {
        context: (call == Call::Context).into(),
        immediate: (call == Call::Immediate).into(),
        synchronous: call == Call::Synchronous,
    };
    let segments = buffer.create_segments(call);
    match call {
        Call::Context | Call::Immediate | Call::Synchronous => {
            run_stream(worker, call, count, |worker| {
                worker.send_with(peer, TAG, buffer.to_source(), options)
            })
        }
        Call::Vector | Call::Strided => run_stream(worker, call, count, |worker| {
            // SAFETY: the segments lie within `buffer`, which is never freed.
            let source = unsafe {
                Source::segments(worker.context(), &segments, Some(MemoryType::Host), None)
            };
            worker.send(peer, TAG, source)
        }),
        Call::Active => run_stream(worker, call, count, |worker| {
            worker.send_active(peer, HANDLER_ID, 0, buffer.to_source())
        }),
        _ => run_stream(worker, call, count, |worker| worker.send(peer, TAG, buffer.to_source())),
    }
}

fn receive_stream(
    worker: &mut Worker,
    filter: Filter,
    call: Call,
    buffer: Buffer,
    count: u64,
) -> Result<()> {
    let (filter, buffer) = match call {
        Call::Context => (filter.context(1), buffer),
        Call::Truncate => {
            (filter.truncate(), Buffer { size: buffer.size.saturating_sub(1), ..buffer })
        }
        _ => (filter, buffer),
    };
    let segments = buffer.create_segments(call);
    match call {
        Call::Claim => run_stream(worker, call, count, |worker| {
            let message = worker.wait_until(None, |worker| worker.claim(filter).transpose());
            worker.receive_claimed(message.expect("no timeout")?, buffer.to_target())
        }),
        Call::AnySize => {
            run_stream(worker, call, count, |worker| worker.receive(filter, Target::any_size()))
        }
        Call::Vector | Call::Strided => run_stream(worker, call, count, |worker| {
            // SAFETY: the segments lie within `buffer`, which is never freed, and which this program does not access.
            let target = unsafe {
                Target::segments(worker.context(), &segments, Some(MemoryType::Host), None)
            };
            worker.receive(filter, target)
        }),
        _ => run_stream(worker, call, count, |worker| worker.receive(filter, buffer.to_target())),
    }
}

/// Sets a handler that counts active messages, and returns a function that waits for a number of further ones.
fn set_counting_handler(worker: &mut Worker) -> impl FnMut(&mut Worker, u64) + use<> {
    let (handled_count, mut expected_count) = (Arc::new(AtomicU64::new(0)), 0);
    let counter = handled_count.clone();
    // Only the worker's thread runs the handler, so the increment need not be atomic.
    worker.set_handler(HANDLER_ID, move |_, _| counter.store(counter.load(Relaxed) + 1, Relaxed));
    move |worker, count| {
        expected_count += count;
        worker.wait_until(None, |_| (handled_count.load(Relaxed) >= expected_count).then_some(()));
    }
}

/// Returns the nanoseconds per message of a stream from rank 0 to rank 1.
pub fn time_stream(rank: &mut Rank, call: Call, size: usize) -> Result<f64> {
    let (peer, buffer) = (rank.peers[0], Buffer::allocate(size));
    let mut wait_handled = (call == Call::Active).then(|| set_counting_handler(&mut rank.worker));
    rank.time_rounds(|Rank { index, worker, .. }, count| match &mut wait_handled {
        _ if *index == 0 => send_stream(worker, peer, call, buffer, count),
        Some(wait_handled) => {
            wait_handled(worker, count);
            Ok(())
        }
        None => receive_stream(worker, (peer, TAG).into(), call, buffer, count),
    })
}

/// Returns the nanoseconds of half a round trip of active messages.
pub fn time_active_latency(rank: &mut Rank, size: usize) -> Result<f64> {
    let (peer, buffer) = (rank.peers[0], Buffer::allocate(size));
    let mut wait_handled = set_counting_handler(&mut rank.worker);
    let round_trip_ns = rank.time_rounds(|Rank { index, worker, .. }, count| {
        for step in 0..2 * count {
            if step % 2 == *index as u64 {
                let request = worker.send_active(peer, HANDLER_ID, 0, buffer.to_source())?;
                worker.wait(request)?;
            } else {
                wait_handled(worker, 1);
            }
        }
        Ok(())
    })?;
    Ok(round_trip_ns / 2.0)
}

/// Returns the nanoseconds per message while all other ranks send to rank 0, which receives from any peer.
pub fn time_many_to_one(rank: &mut Rank, size: usize) -> Result<f64> {
    let (sender_count, buffer) = (rank.peers.len(), Buffer::allocate(size));
    let iteration_ns = rank.time_rounds(|Rank { index, worker, peers, .. }, count| {
        if *index == 0 {
            receive_stream(
                worker,
                Filter::tag(TAG),
                Call::Plain,
                buffer,
                count * sender_count as u64,
            )
        } else {
            // This element of `peers` is rank 0.
            send_stream(worker, peers[sender_count - *index], Call::Plain, buffer, count)
        }
    })?;
    Ok(iteration_ns / sender_count as f64)
}

/// Returns the nanoseconds per message, over all ranks, while every rank sends to every other one.
pub fn time_all_to_all(rank: &mut Rank, size: usize) -> Result<f64> {
    let (source, target) = (Buffer::allocate(size), Buffer::allocate(size));
    let iteration_ns = rank.time_rounds(|Rank { worker, peers, .. }, count| {
        let (mut sends, mut receives) = (Window::default(), Window::default());
        for _ in 0..count {
            // Step `k` sends to the rank `k` ahead and receives from the rank `k` behind, which sends to this rank
            // then.
            for (&destination, &origin) in peers.iter().zip(peers.iter().rev()) {
                let receive = worker.receive((origin, TAG), target.to_target())?;
                let send = worker.send(destination, TAG, source.to_source())?;
                receives.push(worker, receive)?;
                sends.push(worker, send)?;
            }
        }
        receives.wait_until_len(worker, 0)?;
        Ok(sends.wait_until_len(worker, 0)?)
    })?;
    Ok(iteration_ns / (rank.peers.len() * (rank.peers.len() + 1)) as f64)
}
