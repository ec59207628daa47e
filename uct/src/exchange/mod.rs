//! Persistent exchanges: sends and receives that are described once, and then queued on a stream repeatedly.
//! `docs/streams.md` is the manual.
//!
//! ```no_run
//! # fn main() -> uct::Result<()> {
//! # let mut worker = uct::Context::from_env()?.worker()?;
//! # let world = uct::World::from_env(&mut worker)?;
//! # let (left, right) = (world.peer(0), world.peer(0));
//! let field = worker.context().allocate(8 * 102, uct::Access::LOCAL_WRITE)?;
//! let proxy = uct::Proxy::start(worker)?;
//! let mut plan = proxy.exchange(0);
//! plan.send(right, 0, field.slice(800..808))?.receive(left, 0, field.slice(..8))?;
//! plan.send(left, 1, field.slice(8..16))?.receive(right, 1, field.slice(808..))?;
//! let (mut halo, mut stream) = (plan.build()?, proxy.host_stream()?);
//! for _ in 0..100 {
//!     halo.schedule_exchange(&mut stream)?;
//!     halo.schedule_wait(&mut stream)?;
//! }
//! stream.synchronize(None)
//! # }
//! ```
//!
//! All messages from one rank to another are packed into one slot of the receiver's double buffer, and one signal says
//! that round *n* has arrived. Even and odd rounds use different slots. A sender may fill a slot once the receiver has
//! unpacked it. The receiver's own message of the round in between implies that; a receiver that sends nothing
//! acknowledges with a signal instead.
//!
//! | Module | Responsibility |
//! |---|---|
//! | `part` | the memory layout of one message |
//! | `plan` | collects the messages, allocates the slots and sends the setup messages |
//! | `connect` | validates the neighbors' setup messages and unpacks their keys |
//! | `schedule` | the copies and signals of a round |

mod connect;
mod part;
mod plan;
mod schedule;

use std::sync::Arc;
use std::time::Duration;

use connect::PendingExchange;
pub use part::Part;
pub use plan::ExchangePlan;
use schedule::{ExchangeSchedule, Phase};
use ucs::{Error, ErrorKind, Result};

use crate::{Proxy, Stream};

/// Sends and receives that are queued together, once per iteration. Each round is a
/// [`schedule_exchange`](Self::schedule_exchange) followed by a [`schedule_wait`](Self::schedule_wait), on one stream or
/// on streams that the caller orders.
#[doc(alias = "halo exchange", alias = "persistent request")]
pub struct Exchange {
    id: u32,
    state: State,
    /// How many rounds have been started.
    round: u64,
    /// Whether the last round has been started but not waited for.
    is_round_active: bool,
    proxy: Proxy,
}

/// The progress of an exchange's setup.
enum State {
    /// The setup messages have been sent, and the neighbors' have not all been validated.
    Connecting(Box<PendingExchange>),
    /// Rounds can be queued.
    Connected(Arc<ExchangeSchedule>),
    /// Connecting has failed, and every later attempt returns this error.
    Failed(Error),
}

impl Exchange {
    /// Waits until every neighbor has built its plan, checks that sends and receives match, and maps the neighbors' buffers on
    /// this thread's current GPU. Without this call, the first round connects, and blocks the host.
    pub fn connect(&mut self, timeout: Option<Duration>) -> Result<()> {
        if let State::Connecting(pending) = &mut self.state {
            let result = pending.connect(&self.proxy, timeout);
            self.state =
                match result.map_err(|error| error.with_context(format_error_subject(self.id))) {
                    Ok(schedule) => State::Connected(Arc::new(schedule)),
                    Err(error) if error.kind() == ErrorKind::TimedOut => return Err(error),
                    Err(error) => State::Failed(error),
                };
        }
        if let State::Failed(error) = &self.state { Err(error.clone()) } else { Ok(()) }
    }

    /// Queues the sends of the next round. Later work on the stream can overwrite their source data.
    pub fn schedule_exchange(&mut self, stream: &mut Stream) -> Result<()> {
        Self::schedule_exchanges(&mut [self], stream)
    }

    /// Queues the receives of the active round. They write their targets in stream order after this call.
    pub fn schedule_wait(&mut self, stream: &mut Stream) -> Result<()> {
        Self::schedule_waits(&mut [self], stream)
    }

    /// [`schedule_exchange`](Self::schedule_exchange) for a group, which shares one driver call for its signals and
    /// one doorbell. If one exchange fails validation, none is queued.
    pub fn schedule_exchanges(group: &mut [&mut Self], stream: &mut Stream) -> Result<()> {
        let _scope = stream.begin_call()?;
        for exchange in &mut *group {
            exchange.connect(stream.timeout())?;
            exchange.check_round(stream, false)?.check_receivers(&exchange.proxy)?;
        }
        for exchange in &mut *group {
            exchange.round += 1;
            exchange.is_round_active = true;
        }
        Self::submit_phases(group, stream, ExchangeSchedule::SEND_PHASES)
    }

    /// [`schedule_wait`](Self::schedule_wait) for a group.
    pub fn schedule_waits(group: &mut [&mut Self], stream: &mut Stream) -> Result<()> {
        let _scope = stream.begin_call()?;
        for exchange in &*group {
            exchange.check_round(stream, true)?;
        }
        for exchange in &mut *group {
            exchange.is_round_active = false;
        }
        Self::submit_phases(group, stream, ExchangeSchedule::RECEIVE_PHASES)
    }

    /// Returns how many bytes of GPU memory each round stages through host memory, or 0 before it is connected.
    pub fn staged_bytes(&self) -> usize {
        self.get_schedule().map_or(0, |schedule| schedule.staged_bytes())
    }

    fn get_schedule(&self) -> Option<&Arc<ExchangeSchedule>> {
        if let State::Connected(schedule) = &self.state { Some(schedule) } else { None }
    }

    /// Returns the schedule if `stream` can run it, and a round is active if and only if `expects_active_round`.
    fn check_round(
        &self,
        stream: &Stream,
        expects_active_round: bool,
    ) -> Result<&ExchangeSchedule> {
        stream.check_same_proxy(&self.proxy)?;
        let make_error = |reason: &str| Error::invalid(format_error_subject(self.id), reason);
        if self.is_round_active && !expects_active_round {
            return Err(make_error(&format!("round {} has not been waited for", self.round)));
        }
        let Some(schedule) =
            self.get_schedule().filter(|_| self.is_round_active == expects_active_round)
        else {
            return Err(make_error("no round has been started"));
        };
        match schedule.gpu {
            gpu if gpu == stream.gpu() => Ok(schedule),
            Some(gpu) => Err(make_error(&format!("it needs a stream on GPU {gpu}"))),
            None => {
                Err(make_error("it needs the host stream").with_hint("or build it with `on_gpu`"))
            }
        }
    }

    /// Records each phase for all exchanges of `group`, and submits the result.
    fn submit_phases(group: &[&mut Self], stream: &mut Stream, phases: [Phase; 3]) -> Result<()> {
        let schedules =
            || group.iter().filter_map(|exchange| Some((exchange.get_schedule()?, exchange.round)));
        let recorder = stream.recorder();
        for phase in phases {
            for (schedule, round) in schedules() {
                phase(schedule, recorder, round);
            }
        }
        for (schedule, _) in schedules() {
            recorder.retain(schedule.clone());
        }
        stream.submit_call()
    }
}

/// Returns how error messages refer to the exchange `id`.
fn format_error_subject(id: u32) -> String {
    format!("exchange {id}")
}

impl std::fmt::Debug for Exchange {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Exchange({}, round {})", self.id, self.round)
    }
}
