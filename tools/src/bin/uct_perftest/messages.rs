//! The `msg_lat` and `msg_bw` benchmarks of `uct_perftest`: the latency and bandwidth of tagged messages between two
//! workers. They wait with the worker's own calls.
//!
//! A *job* is one measurement: a test with its transport, size and options. The target region has one *segment* for
//! each sender. A *round* is a number of operations that are timed together.

use std::collections::VecDeque;
use std::time::Duration;

use ucs::{Error, ErrorKind, Result};
use uct::transport::MemoryType;
use uct::{Context, Done, Failure, Filter, Peer, Region, Request, Settings, Verdict, Worker};

use crate::control::ControlChannel;
use crate::job::{Job, Layout};
use crate::memory::TestMemory;
use crate::rounds::TestSide;
use crate::stopwatch::Stopwatch;
use crate::wait::{IdleEngine, ProgressEngine};
use crate::wireup::Role;

/// The tags of a timed message, and of the acknowledgement that all messages of a round have arrived.
const DATA: u64 = 0;
const ACK: u64 = 1;

/// One process's side of a tagged-message job.
pub struct MessageTest<'a> {
    job: &'a Job,
    worker: Worker,
    /// The peer of each segment of the target region.
    peers: Vec<Peer>,
    timeout: Option<Duration>,
    memory: TestMemory<'a>,
    initiator_region: Region,
    target_region: Region,
    /// The outstanding operations, oldest first. A receive is paired with its offset in the target region.
    sends: VecDeque<Request>,
    receives: VecDeque<(Request, usize)>,
    /// The free list of `Vec`s into which short messages are received.
    free_buffers: Vec<Vec<u8>>,
    completed_count: u64,
}

impl<'a> MessageTest<'a> {
    pub fn connect(
        job: &'a Job,
        settings: Settings,
        timeout: Duration,
        control: &mut ControlChannel,
    ) -> Result<Self> {
        let (context, mut regions) = (Context::new(settings)?, Vec::new());
        let memory = TestMemory::allocate(job, control, |len, memory, access| {
            // With read access to the source, the receiver can use get-based rendezvous.
            let access = access | uct::Access::REMOTE_READ;
            let region = match memory {
                MemoryType::Host => context.share(vec![0; len], access)?,
                MemoryType::Gpu => context.allocate_on_gpu(0, len, access)?,
            };
            regions.push(region.clone());
            Ok((*region).clone())
        })?;
        let [initiator_region, target_region] =
            regions.try_into().expect("two regions were allocated");
        let (mut worker, mut peers) = (context.worker()?, Vec::new());
        control.barrier(&mut IdleEngine)?;
        for socket in control.sockets() {
            let address = socket.exchange(worker.address(), || false)?;
            peers.push(worker.add_peer(&address)?);
        }

        let timeout = Some(timeout);
        let mut test = Self {
            job,
            worker,
            peers,
            timeout,
            memory,
            initiator_region,
            target_region,
            sends: VecDeque::new(),
            receives: VecDeque::new(),
            free_buffers: Vec::new(),
            completed_count: 0,
        };
        // Connecting happens on first use, and must not be timed.
        test.exchange_acks(control.role == Role::Client, control.role == Role::Server)?;
        control.barrier(&mut test.worker).map(|()| test)
    }

    /// Returns the transport that the library has selected.
    pub fn selected_transport(&self) -> Result<Verdict> {
        let choice = self.worker.choice(self.peers[0], self.job.memory[1])?;
        choice.chosen.clone().ok_or_else(|| Error::unavailable("peer", choice))
    }

    fn exchange_acks(&mut self, sends: bool, receives: bool) -> Result<()> {
        for &peer in self.peers.iter().filter(|_| sends) {
            self.worker.send_and_wait(peer, ACK, &[], self.timeout)?;
        }
        for &peer in self.peers.iter().filter(|_| receives) {
            self.worker.receive_and_wait((peer, ACK), &mut [], self.timeout)?;
        }
        Ok(())
    }

    #[inline(always)]
    fn wait_request(&mut self, request: Request) -> Result<Done> {
        if !self.worker.is_done(&request) && !self.worker.wait_for(&request, self.timeout) {
            return Err(Error::new(
                ErrorKind::TimedOut,
                "waiting for a message",
                format_args!("--timeout={:?} expired", self.timeout.unwrap_or_default()),
            ));
        }
        Ok(self.worker.wait(request)?)
    }

    /// Sends message `index` of the round, after waiting for a free entry in the window.
    #[inline(always)]
    fn send(&mut self, index: u64) -> Result<()> {
        if self.sends.len() as u64 == self.job.window {
            self.finish_send()?;
        }
        let (peer, start) = (self.peers[0], self.memory.buffer_layout.initiator_offset(index));
        let range = start..start + self.job.size;
        let request = match self.job.layout {
            Layout::Zcopy => self.worker.send(peer, DATA, self.initiator_region.slice(range))?,
            _ => self.worker.send(peer, DATA, &self.memory.host_copy[range])?,
        };
        if self.worker.is_done(&request) {
            self.worker.wait(request)?;
        } else {
            self.sends.push_back(request);
        }
        Ok(())
    }

    fn finish_send(&mut self) -> Result<()> {
        self.sends.pop_front().map_or(Ok(()), |oldest| self.wait_request(oldest).map(drop))
    }

    /// Posts the receive for message `index` of `segment`, after waiting for a free entry in the window.
    #[inline(always)]
    fn receive(&mut self, segment: usize, index: u64) -> Result<()> {
        let (Job { size, window, verify, senders, layout, .. }, buffer_layout) =
            (self.job, self.memory.buffer_layout);
        let reused_buffer =
            if self.receives.len() as u64 == *window { self.finish_receive()? } else { None };
        let offset = buffer_layout.target_offset(segment) + index as usize * buffer_layout.stride;
        // A server receives from any client, unless `--verify` gives each message its own slot.
        let any_peer = Filter::tag(DATA);
        let filter =
            if *senders > 1 && !verify { any_peer } else { any_peer.peer(self.peers[segment]) };
        let request: Result<_, Failure> = match layout {
            Layout::Zcopy => {
                self.worker.receive(filter, self.target_region.slice(offset..offset + size))
            }
            _ => {
                let buffer = reused_buffer
                    .or_else(|| self.free_buffers.pop())
                    .unwrap_or_else(|| vec![0; *size]);
                self.worker.receive(filter, buffer)
            }
        };
        self.receives.push_back((request?, offset));
        Ok(())
    }

    /// Waits for the oldest receive, and returns its `Vec`.
    #[inline(always)]
    fn finish_receive(&mut self) -> Result<Option<Vec<u8>>> {
        let Some((oldest, offset)) = self.receives.pop_front() else { return Ok(None) };
        let received = self.wait_request(oldest)?;
        if self.job.verify {
            crate::memory::check_length(received.len, self.job.size)?;
            self.target_region.write(offset, received.bytes())?;
        }
        Ok(Some(received.buffer))
    }

    fn finish_receives(&mut self) -> Result<()> {
        while let Some(buffer) = self.finish_receive()? {
            self.free_buffers.extend(Some(buffer).filter(|buffer| !buffer.is_empty()));
        }
        Ok(())
    }

    fn run_ping_pong(
        &mut self,
        count: u64,
        is_responder: bool,
        stopwatch: &mut Stopwatch,
    ) -> Result<()> {
        if is_responder {
            self.receive(0, 0)?;
        }
        for index in 0..count {
            if is_responder {
                self.finish_receives()?;
            }
            self.send(index)?;
            // The next receive is posted, and the clock is read, while the message is in flight.
            if !is_responder || index + 1 < count {
                self.receive(0, index + u64::from(is_responder))?;
            }
            self.finish_send()?;
            if !is_responder {
                if index > 0 {
                    stopwatch.record_lap(1);
                }
                self.finish_receives()?;
            }
        }
        stopwatch.record_lap(1);
        Ok(())
    }

    fn run_stream(&mut self, count: u64, stopwatch: &mut Stopwatch) -> Result<()> {
        let TestMemory { is_initiator, segment_count, .. } = self.memory;
        match (is_initiator, segment_count) {
            (true, 0) => stopwatch.time_operations(count, |index| self.send(index)),
            (false, 1) => stopwatch.time_operations(count, |index| self.receive(0, index)),
            _ => stopwatch.time_operations(count, |index| {
                (0..segment_count).try_for_each(|segment| self.receive(segment, index))?;
                if is_initiator { self.send(index) } else { Ok(()) }
            }),
        }?;
        self.finish_receives()?;
        while !self.sends.is_empty() {
            self.finish_send()?;
        }
        self.exchange_acks(segment_count > 0, is_initiator)
    }
}

impl ProgressEngine for Worker {
    fn poll(&mut self) -> Result<bool> {
        Ok(self.progress())
    }

    fn sleep(&mut self, at_most: Duration) {
        Worker::sleep(self, Some(at_most));
    }
}

impl TestSide for MessageTest<'_> {
    type ProgressEngine = Worker;

    fn engine(&mut self) -> &mut Worker {
        &mut self.worker
    }

    fn max_round_size(&self) -> u64 {
        self.memory.max_round_size()
    }

    fn prepare(&mut self, count: u64) -> Result<()> {
        self.memory.prepare(self.completed_count, count)
    }

    fn run_round(
        &mut self,
        count: u64,
        control: &mut ControlChannel,
        stopwatch: &mut Stopwatch,
    ) -> Result<()> {
        if self.job.test.is_ping_pong() {
            self.run_ping_pong(count, control.role == Role::Server, stopwatch)
        } else {
            self.run_stream(count, stopwatch)
        }
    }

    fn verify_round(&mut self, count: u64) -> Result<()> {
        self.memory.verify_round(self.completed_count, count)?;
        self.completed_count += count;
        Ok(())
    }
}
