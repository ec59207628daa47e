//! The control channel of `uct_perftest`, which synchronizes its processes outside the transport under test. The server
//! has a socket to each client, and each client has one to the server. A *job* is one measurement: a test with its
//! transport, size and options.

use std::collections::VecDeque;
use std::os::fd::OwnedFd;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use ucs::blob::Format;
use ucs::{Error, Result};

use crate::job::{Job, WaitMode};
use crate::stopwatch::Percentiles;
use crate::wait::{ProgressEngine, WaitStrategy};
use crate::wireup::{ControlSocket, Role};

const FORMAT: Format = Format { name: "uct_perftest message", tag: *b"prf", version: 1 };

/// A message between a benchmark client and the server.
#[derive(Debug, Serialize, Deserialize)]
enum ControlMessage {
    /// The first message. The server's carries the index of the client.
    Hello(usize),
    /// The next job, or `None` after the last.
    Job(Option<Job>),
    /// A client's elapsed time, or the server's reply with the maximum over all processes.
    ElapsedNs(u64),
    /// A client's latency percentiles, or the server's reply with those of the first client.
    Percentiles(Percentiles),
    /// The sender has failed with this error.
    Failed(String),
}

struct Connection {
    socket: ControlSocket,
    /// The messages that were read while checking for a failure.
    buffered_messages: VecDeque<ControlMessage>,
}

pub struct ControlChannel {
    pub role: Role,
    /// The index of this client at the server.
    pub client_index: usize,
    connections: Vec<Connection>,
    wait_strategy: WaitStrategy,
    /// Whether a peer has reported an error.
    has_peer_failed: bool,
}

impl ControlChannel {
    /// Exchanges `Hello` on each socket. `is_oversubscribed` means that there are more processes than CPUs.
    pub fn connect(
        sockets: Vec<OwnedFd>,
        role: Role,
        timeout: Duration,
        is_oversubscribed: bool,
    ) -> Result<Self> {
        let connection = |socket: OwnedFd| Connection {
            socket: ControlSocket::new(socket, timeout),
            buffered_messages: VecDeque::new(),
        };
        let connections = sockets.into_iter().map(connection).collect();
        let mut channel = Self {
            role,
            client_index: 0,
            connections,
            wait_strategy: WaitStrategy::new(timeout, is_oversubscribed),
            has_peer_failed: false,
        };
        for index in 0..channel.connections.len() {
            channel.connections[index]
                .socket
                .send(&FORMAT.encode(&ControlMessage::Hello(index)))?;
            match channel.receive_message(index)? {
                ControlMessage::Hello(client_index) if role == Role::Client => {
                    channel.client_index = client_index
                }
                ControlMessage::Hello(_) => {}
                message => return Err(create_unexpected_error(&message)),
            }
        }
        Ok(channel)
    }

    pub fn sockets(&mut self) -> impl ExactSizeIterator<Item = &mut ControlSocket> {
        self.connections.iter_mut().map(|connection| &mut connection.socket)
    }

    pub fn send_job(&mut self, job: Option<&Job>) -> Result<()> {
        self.wait_strategy.mode = job.map_or(WaitMode::Poll, |job| job.wait);
        self.send_to_all(&ControlMessage::Job(job.cloned()))
    }

    /// Receives the next job, which is the same from every client.
    pub fn receive_job(&mut self) -> Result<Option<Job>> {
        let mut next = None;
        for index in 0..self.connections.len() {
            match self.receive_message(index)? {
                ControlMessage::Job(job) => next = job,
                message => return Err(create_unexpected_error(&message)),
            }
        }
        self.wait_strategy.mode = next.as_ref().map_or(WaitMode::Poll, |job| job.wait);
        Ok(next)
    }

    /// A barrier that makes progress on `engine`, and returns the maximum `local_time` of all processes. The server
    /// evaluates its own after it has received those of all clients.
    pub fn all_reduce_max(
        &mut self,
        engine: &mut impl ProgressEngine,
        local_time: impl FnOnce() -> Duration,
    ) -> Result<Duration> {
        let mut local_time = Some(local_time);
        let mut nanoseconds =
            || local_time.take().map_or(0, |local_time| local_time().as_nanos() as u64);
        if self.role == Role::Client {
            self.send_to_all(&ControlMessage::ElapsedNs(nanoseconds()))?;
        }
        let mut max_time = 0;
        for index in 0..self.connections.len() {
            self.wait_strategy.restart();
            while !self.connections[index].has_message() {
                self.progress_until_idle(engine)?;
            }
            match self.receive_message(index)? {
                ControlMessage::ElapsedNs(remote_time) => max_time = max_time.max(remote_time),
                message => return Err(create_unexpected_error(&message)),
            }
        }
        if self.role == Role::Server {
            max_time = max_time.max(nanoseconds());
            self.send_to_all(&ControlMessage::ElapsedNs(max_time))?;
        }
        Ok(Duration::from_nanos(max_time))
    }

    pub fn barrier(&mut self, engine: &mut impl ProgressEngine) -> Result<()> {
        self.all_reduce_max(engine, Duration::default).map(drop)
    }

    /// Returns the first client's percentiles in every process. It is also a barrier that makes no progress, so that
    /// no process sees a peer close its endpoint.
    pub fn share_percentiles(&mut self, mut percentiles: Percentiles) -> Result<Percentiles> {
        if self.role == Role::Client {
            self.send_to_all(&ControlMessage::Percentiles(percentiles))?;
        }
        for index in (0..self.connections.len()).rev() {
            match self.receive_message(index)? {
                ControlMessage::Percentiles(received) => percentiles = received,
                message => return Err(create_unexpected_error(&message)),
            }
        }
        if self.role == Role::Server {
            self.send_to_all(&ControlMessage::Percentiles(percentiles))?;
        }
        Ok(percentiles)
    }

    /// Makes progress on `engine` until `is_done` returns `true`.
    #[inline]
    pub fn wait_until<E: ProgressEngine>(
        &mut self,
        engine: &mut E,
        mut is_done: impl FnMut(&mut E) -> Result<bool>,
    ) -> Result<()> {
        self.wait_strategy.restart();
        while !is_done(engine)? {
            if engine.poll()? {
                self.wait_strategy.restart();
            } else if self.wait_strategy.count_idle_poll()
                && self.wait_strategy.back_off(engine, false)?
            {
                self.check_for_failure()?;
            }
        }
        Ok(())
    }

    /// Makes progress on `engine` until it has been idle for one polling period.
    fn progress_until_idle(&mut self, engine: &mut impl ProgressEngine) -> Result<()> {
        loop {
            if engine.poll()? {
                self.wait_strategy.restart();
            } else if self.wait_strategy.count_idle_poll() {
                return self.wait_strategy.back_off(engine, true).map(drop);
            }
        }
    }

    #[cold]
    fn check_for_failure(&mut self) -> Result<()> {
        for index in 0..self.connections.len() {
            if self.connections[index].socket.is_readable() {
                let message = self.read_message(index)?;
                self.connections[index].buffered_messages.push_back(message);
            }
        }
        Ok(())
    }

    /// Sends `error` to the peers, and returns it with a peer's own error appended, which may be the cause.
    pub fn propagate_error(&mut self, error: Error) -> Error {
        if self.has_peer_failed && self.connections.len() == 1 {
            return error;
        }
        let (local_error, mut remote_error) = (error.to_string(), None);
        // The error is sent twice, because a peer that is in wire-up consumes the first message as an address or a key.
        for _ in 0..2 {
            self.send_to_all(&ControlMessage::Failed(local_error.clone())).ok();
        }
        for Connection { socket, .. } in &mut self.connections {
            let mut messages = std::iter::from_fn(|| {
                std::thread::sleep(ERROR_WAIT_TIME);
                socket.is_readable().then(|| socket.receive(|| false).ok())?
            });
            remote_error = remote_error.or_else(|| {
                messages.find_map(|bytes| match FORMAT.decode(&bytes) {
                    Ok(ControlMessage::Failed(reason)) => {
                        Some(reason).filter(|reason| *reason != local_error)
                    }
                    _ => None,
                })
            });
        }
        match remote_error {
            Some(reason) if !self.has_peer_failed => {
                error.with_hint(format_args!("the peer reports: {reason}"))
            }
            _ => error,
        }
    }

    fn send_to_all(&mut self, message: &ControlMessage) -> Result<()> {
        let bytes = FORMAT.encode(message);
        self.sockets().map(|socket| socket.send(&bytes)).fold(Ok(()), Result::and)
    }

    fn receive_message(&mut self, index: usize) -> Result<ControlMessage> {
        self.connections[index]
            .buffered_messages
            .pop_front()
            .map_or_else(|| self.read_message(index), Ok)
    }

    fn read_message(&mut self, index: usize) -> Result<ControlMessage> {
        match FORMAT.decode(&self.connections[index].socket.receive(|| false)?)? {
            ControlMessage::Failed(reason) => {
                self.has_peer_failed = true;
                Err(Error::failed("peer", reason))
            }
            message => Ok(message),
        }
    }
}

/// How long a process that fails waits for the error messages of its peers.
const ERROR_WAIT_TIME: Duration = Duration::from_millis(50);

impl Connection {
    fn has_message(&self) -> bool {
        !self.buffered_messages.is_empty() || self.socket.is_readable()
    }
}

fn create_unexpected_error(message: &ControlMessage) -> Error {
    Error::invalid("unexpected control message", format_args!("{message:?}"))
}
