//! The client side of one request and response over an authenticated TCP connection, and the backoff between attempts.

use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use ucs::settings::Settings;
use uct_tcp::bootstrap::{ConnectStatus, Connection, Connector};

use super::UniqueId;

const MIN_RETRY_INTERVAL: Duration = Duration::from_millis(2);
const MAX_RETRY_INTERVAL: Duration = Duration::from_millis(250);

/// Why an [`RpcAttempt`] got no response. Each variant holds a description.
#[derive(Debug)]
pub enum RpcError {
    /// The host name does not resolve, or nothing listens on its addresses.
    Unreachable(String),
    /// A server has rejected the handshake, for example for a wrong secret.
    Refused(String),
    /// The server closed the connection before it responded, or had no capacity for it.
    Disconnected(String),
}

/// One attempt to connect to the server of a [`UniqueId`], send a request and receive the response.
#[derive(Debug)]
pub struct RpcAttempt {
    pub id: UniqueId,
    pub start_time: Instant,
    state: State,
}

#[derive(Debug)]
enum State {
    Connecting(Box<Connector>),
    AwaitingResponse(Connection),
}

impl RpcAttempt {
    pub fn start(id: UniqueId, settings: &Settings) -> ucs::Result<Result<Self, RpcError>> {
        let addresses = match id.resolve_addresses() {
            Ok(addresses) => addresses,
            // A pod's name resolves only once the pod exists.
            Err(error) => return Ok(Err(RpcError::Unreachable(error.to_string()))),
        };
        let state = State::Connecting(Box::new(Connector::new(&addresses, id.secret(), settings)?));
        Ok(Ok(Self { id, start_time: Instant::now(), state }))
    }

    pub fn is_connected(&self) -> bool {
        matches!(self.state, State::AwaitingResponse(_))
    }

    /// Advances without blocking, and returns the response. `create_request` is called once the server is connected.
    pub fn poll(
        &mut self,
        create_request: impl FnOnce() -> Vec<u8>,
    ) -> Result<Option<Vec<u8>>, RpcError> {
        let disconnected = |error: ucs::Error| RpcError::Disconnected(error.to_string());
        if let State::Connecting(connector) = &mut self.state {
            match connector.wait(Instant::now()) {
                ConnectStatus::Pending => {}
                ConnectStatus::Unreachable(reason) => return Err(RpcError::Unreachable(reason)),
                ConnectStatus::Overloaded(reason) => return Err(RpcError::Disconnected(reason)),
                ConnectStatus::Refused(reason) => return Err(RpcError::Refused(reason)),
                ConnectStatus::Connected(mut connection) => {
                    connection.enqueue(&create_request()).map_err(disconnected)?;
                    self.state = State::AwaitingResponse(connection);
                }
            }
        }
        let State::AwaitingResponse(connection) = &mut self.state else { return Ok(None) };
        connection.try_flush().and_then(|_| connection.try_receive()).map_err(disconnected)
    }

    /// Sleeps until [`poll`](Self::poll) may have work, or until `deadline`.
    pub fn sleep_until(&self, deadline: Instant) {
        let fd = match &self.state {
            State::Connecting(connector) => connector.as_fd(),
            State::AwaitingResponse(connection) => connection.as_fd(),
        };
        // Only readability is watched, so the limit lets a partly sent request continue.
        let timeout = deadline.saturating_duration_since(Instant::now()).min(MAX_RETRY_INTERVAL);
        ucs::wait_readable(fd, Some(timeout));
    }
}

/// An exponential backoff between attempts, with jitter.
#[derive(Debug)]
pub struct RetryTimer {
    next_time: Instant,
    interval: Duration,
}

impl RetryTimer {
    /// Returns a timer that has already expired.
    pub fn new() -> Self {
        Self { next_time: Instant::now(), interval: MIN_RETRY_INTERVAL }
    }

    /// Returns whether the timer has expired, and if so restarts it with twice the interval.
    pub fn poll_expired(&mut self) -> bool {
        let now = Instant::now();
        let has_expired = now >= self.next_time;
        if has_expired {
            // Without jitter, the same clients of an overloaded server would be rejected in every round.
            let jitter = f64::from(u16::from_ne_bytes(ucs::random())) / f64::from(u16::MAX);
            self.next_time = now + self.interval.mul_f64(0.5 + 0.5 * jitter);
            self.interval = MAX_RETRY_INTERVAL.min(self.interval * 2);
        }
        has_expired
    }

    /// Sleeps until `attempt` may have work or, without one, until the timer expires. Returns by `deadline`.
    pub fn sleep_until(&self, attempt: Option<&RpcAttempt>, deadline: Instant) {
        match attempt {
            Some(attempt) => attempt.sleep_until(deadline),
            None => std::thread::sleep(
                self.next_time.min(deadline).saturating_duration_since(Instant::now()),
            ),
        }
    }
}
