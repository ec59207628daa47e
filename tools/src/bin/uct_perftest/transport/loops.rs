//! The timed loops of `uct_perftest`'s single-transport benchmarks. A *round* is a number of operations that are timed
//! together. The operation is selected once per round, so that each loop is compiled around a single call.

use ucs::Result;
use uct::transport::{Atomic, Endpoint, OpError, Poster, Route, Width};

use super::progress::{ACK, DATA, InterfaceDriver};
use super::{BatchTables, TransportTest};
use crate::control::ControlChannel;
use crate::job::{Job, Layout, Test};
use crate::memory::TestMemory;
use crate::stopwatch::Stopwatch;
use crate::wireup::Role;

/// One process's side of one round.
struct Round<'a> {
    job: &'a Job,
    memory: &'a TestMemory<'a>,
    driver: &'a mut InterfaceDriver,
    control: &'a mut ControlChannel,
    stopwatch: &'a mut Stopwatch,
    endpoint: Endpoint,
    /// Whether this process is the one that replies in a ping-pong.
    is_responder: bool,
    completed_count: u64,
    count: u64,
}

/// Whether an operation generates a completion event.
#[derive(Clone, Copy, PartialEq)]
enum Completes {
    No,
    Yes,
}

impl TransportTest<'_> {
    pub(super) fn run_operations(
        &mut self,
        count: u64,
        control: &mut ControlChannel,
        stopwatch: &mut Stopwatch,
    ) -> Result<()> {
        use {Completes::*, Layout::*};
        let Self { job, ref mut driver, ref memory, ref key, ref mut blocks, completed_count } =
            *self;
        let (endpoint, buffer_layout, size) = (key.endpoint(), memory.buffer_layout, job.size);
        let fits_in_message = size <= driver.interface.capabilities().max_message;
        let is_responder = control.role == Role::Server;
        let round = Round {
            job,
            memory,
            driver,
            control,
            stopwatch,
            endpoint,
            is_responder,
            completed_count,
            count,
        };
        if !memory.is_initiator {
            return round.finish(0);
        }
        let (host_copy, target_offset) =
            (&memory.host_copy[..], buffer_layout.target_offset(memory.segment));
        let bytes = move |index| &host_copy[buffer_layout.initiator_offset(index)..][..size];
        let pack = move |index, buffer: &mut [u8]| {
            buffer[..size].copy_from_slice(bytes(index));
            size
        };
        let local = move |index| {
            memory.initiator_region.slice(
                buffer_layout.initiator_offset(index)..buffer_layout.initiator_offset(index) + size,
            )
        };
        let remote =
            move |index| key.at((target_offset + index as usize * buffer_layout.stride) as u64);
        let counter = key.at(buffer_layout.counter_offset(memory.segment) as u64);
        let width = if size == 4 { Width::U32 } else { Width::U64 };
        if let Some(BatchTables { batch, local_table, remote_table }) = blocks {
            return round.run(Yes, |poster, _| {
                batch.clear();
                batch.select(
                    local_table,
                    &memory.block_indices[0],
                    remote_table,
                    &memory.block_indices[1],
                )?;
                poster.post(batch, 0)
            });
        }
        match (job.test, job.test.atomic_kind(), job.layout) {
            (Test::AddMr, Some(add), _) => {
                round.run(No, move |poster, _| poster.atomic(counter, Atomic::new(add, width, 1)))
            }
            (test, Some(kind), _) => {
                let atomic = move |index| {
                    let operand = if test == Test::Fadd { 1 } else { completed_count + index + 1 };
                    Atomic { operand, compare: completed_count + index, kind, width }
                };
                match key.route() {
                    Route::Mapped => round.run_synchronous_atomics(move |poster, index| {
                        poster.fetch_mapped(counter, atomic(index))
                    }),
                    _ => {
                        round.run(Yes, move |poster, index| poster.fetch(counter, atomic(index), 0))
                    }
                }
            }
            (Test::AmLat | Test::AmBw, _, layout) => match layout {
                Short => {
                    round.run(No, move |poster, index| poster.send(endpoint, DATA, bytes(index)))
                }
                Bcopy => round.run(No, move |poster, index| {
                    poster.send_packed(endpoint, DATA, size, |buffer| pack(index, buffer))
                }),
                Zcopy if fits_in_message => round.run(Yes, move |poster, index| {
                    poster.send_gather(endpoint, DATA, &[], &[local(index)], 0)
                }),
                Zcopy => round.run(Yes, move |poster, index| {
                    Ok(poster.send_large(endpoint, DATA, &[], local(index), 0)?)
                }),
            },
            (Test::Get | Test::GetBw, _, Zcopy) => round.run(Yes, move |poster, index| {
                Ok(poster.get_into(local(index), remote(index), 0)?)
            }),
            (Test::Get | Test::GetBw, ..) => round.run(Yes, move |poster, index| {
                poster.get(remote(index), size, buffer_layout.initiator_offset(index) as u64)
            }),
            (Test::SignalLat, _, Zcopy) => round.run(Yes, move |poster, index| {
                Ok(poster.put_signal_from(local(index), remote(index), counter, 0)?)
            }),
            (Test::SignalLat, ..) => round.run(No, move |poster, index| {
                poster.put_signal(bytes(index), remote(index), counter)
            }),
            (.., Short) => {
                round.run(No, move |poster, index| poster.put(bytes(index), remote(index)))
            }
            (.., Bcopy) => round.run(No, move |poster, index| {
                poster.put_packed(remote(index), size, |buffer| pack(index, buffer))
            }),
            (.., Zcopy) => round.run(Yes, move |poster, index| {
                Ok(poster.put_from(local(index), remote(index), 0)?)
            }),
        }
    }
}

impl Round<'_> {
    /// Runs the round. `post` posts the operation with the given index.
    fn run(
        mut self,
        completes: Completes,
        mut post: impl FnMut(&mut Poster, u64) -> Result<(), OpError>,
    ) -> Result<()> {
        let Self { job, memory, completed_count, count, .. } = self;
        let (driver, control) = (&mut *self.driver, &mut *self.control);
        if job.test.is_ping_pong() {
            self.run_ping_pong(post)?;
        } else if completes == Completes::No {
            self.stopwatch.time_operations(count, move |index| {
                driver.post(control, |poster| post(poster, index))
            })?;
        } else {
            let (window, verifies_word) =
                (job.window, job.verify && job.test.atomic_kind().is_some());
            self.stopwatch.time_operations(count, move |index| {
                driver.post(control, |poster| post(poster, index))?;
                // `index + 1` operations are posted, and the next post needs at most `window - 1` to be outstanding.
                driver.wait_for_completions(control, (index + 2).saturating_sub(window))?;
                if verifies_word {
                    memory.verify_word(driver.events.fetched, completed_count + index)
                } else {
                    Ok(())
                }
            })?;
        }
        self.finish(if completes == Completes::Yes { count } else { 0 })
    }

    /// Runs a round of fetching atomics that return the old value synchronously.
    fn run_synchronous_atomics(
        self,
        mut post: impl FnMut(&mut Poster, u64) -> Result<u64, OpError>,
    ) -> Result<()> {
        let Self { job, memory, completed_count, count, .. } = self;
        self.stopwatch.time_operations(count, |index| {
            let old_value = self.driver.post(self.control, |poster| post(poster, index))?;
            if job.verify { memory.verify_word(old_value, completed_count + index) } else { Ok(()) }
        })?;
        self.finish(0)
    }

    fn run_ping_pong(
        &mut self,
        mut post: impl FnMut(&mut Poster, u64) -> Result<(), OpError>,
    ) -> Result<()> {
        for index in 0..self.count {
            if self.is_responder {
                self.wait_for_peer(index)?;
            }
            self.driver.post(self.control, |poster| post(poster, index))?;
            if !self.is_responder {
                // The clock is read while the transfer is in flight.
                if index > 0 {
                    self.stopwatch.record_lap(1);
                }
                self.wait_for_peer(index)?;
            }
        }
        self.stopwatch.record_lap(1);
        Ok(())
    }

    /// Waits for the peer's transfer `index`.
    #[inline]
    fn wait_for_peer(&mut self, index: u64) -> Result<()> {
        let Self { job, memory, completed_count, .. } = *self;
        match job.test {
            Test::PutLat => self.control.wait_until(self.driver, |_| memory.has_arrived(index)),
            Test::SignalLat => {
                let counter = memory.buffer_layout.counter_offset(0);
                self.control.wait_until(self.driver, |_| {
                    Ok(memory.target_region.signal(counter)? > completed_count + index)
                })?;
                if job.verify { memory.verify_transfers(completed_count, index, 1) } else { Ok(()) }
            }
            _ => self.driver.wait_for_messages(self.control, index + 1),
        }
    }

    /// Waits for `completions` completion events, and until the last byte of the round has arrived.
    fn finish(self, completions: u64) -> Result<()> {
        let Self { job, memory, driver, control, endpoint, count, .. } = self;
        if job.test == Test::AmBw {
            driver.wait_for_messages(control, count * memory.segment_count as u64)?;
            for segment in 0..memory.segment_count {
                let sender = driver.events.endpoints[segment];
                driver.post(control, |poster| poster.send(sender, ACK, &[]))?;
            }
            control
                .wait_until(driver, |driver| Ok(driver.events.has_ack || !memory.is_initiator))?;
        }
        // In a ping-pong, the replies prove delivery, except that `put_lat` sees only the last byte of each put.
        let needs_flush = match job.test {
            Test::PutLat => job.verify,
            test => {
                memory.is_initiator && matches!(test, Test::PutBw | Test::PutBatch | Test::AddMr)
            }
        };
        if needs_flush {
            driver.post(control, |poster| poster.flush(endpoint, None, 0))?;
        }
        driver.wait_for_completions(control, completions + u64::from(needs_flush))
    }
}
