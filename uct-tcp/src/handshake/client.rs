//! The client side of the handshake.
//!
//! The routes to a peer are tried concurrently with staggered starts, as in Happy Eyeballs, and the
//! first on which the server identifies itself wins. A route on which the host is unreachable is
//! retried until `UCT_TCP_TIMEOUT` has passed, so a shorter outage does not fail the connection.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use ucs::{Interest, Reactor, Secret};

use super::{HandshakeError, HandshakeReader, Packet, PacketKind, Tokens, VERSION};
use crate::frame::ControlFrame;
use crate::route::Route;
use crate::socket::{Liveness, TcpSocket, describe_errno, to_errno};
use crate::timeouts::{CHECKS_PER_TIMEOUT, RECOVERY_TIME};

/// The head start of one route over the next.
const STAGGER_DELAY: Duration = Duration::from_millis(100);
/// The delay before a route is retried after an unreachable error.
const RETRY_DELAY: Duration = Duration::from_millis(200);
/// The minimum time that an attempt waits for its SYN-ACK.
const MIN_SYN_TIMEOUT: Duration = Duration::from_secs(1);
/// The maximum number of reconnects after the server has evicted this client.
const MAX_EVICTIONS: u32 = 16;

/// The state of a [`ClientHandshake`].
pub enum ClientStatus {
    Pending,
    Connected(TcpSocket),
    /// Every route has failed. The string gives the reason for each.
    Failed(String),
}

#[derive(Debug, PartialEq, Eq)]
enum AttemptState {
    /// The TCP handshake is in progress, and is abandoned at `expiry`. A new attempt then replaces
    /// it, because the kernel's SYN retransmissions back off exponentially.
    Connecting {
        expiry: Instant,
    },
    HelloSent,
    RequestSent,
}

/// One socket that is connecting over one route.
#[derive(Debug)]
struct Attempt {
    route: Route,
    socket: TcpSocket,
    reader: HandshakeReader,
    state: AttemptState,
    start_time: Instant,
}

/// The reason why an attempt has ended without a connection.
enum AttemptError {
    /// The TCP handshake failed or timed out.
    Connect(Errno),
    /// The server evicted the connection before `ClientHello` arrived.
    Evicted,
    /// The server has no descriptor for the connection.
    DescriptorLimit,
    /// A server of this protocol rejected the connection.
    Rejected(&'static str),
    Other(String),
}

/// Connects to one peer.
#[derive(Debug)]
pub struct ClientHandshake {
    /// The reactor token of all its sockets.
    poll_token: u64,
    tokens: Tokens,
    identity: u64,
    secret: Secret,
    timeout: Duration,
    /// An attempt that starts at or after this time is the last on its route.
    deadline: Instant,
    /// The routes that have no attempt now, each with the earliest time for the next.
    waiting_routes: VecDeque<(Route, Instant)>,
    attempts: Vec<Attempt>,
    failure_reasons: Vec<String>,
    eviction_count: u32,
    /// Whether a route has failed for a reason other than an unreachable host. Unreachable routes
    /// are then no longer retried, so that a dead peer is reported promptly.
    has_definite_failure: bool,
    was_rejected: bool,
    was_overloaded: bool,
}

impl ClientHandshake {
    /// Prepares to connect over `routes`. The first [`advance`](Self::advance) opens a socket.
    pub fn new(
        poll_token: u64,
        routes: Vec<Route>,
        (tokens, secret): (Tokens, Secret),
        identity: u64,
        timeout: Duration,
    ) -> Self {
        let now = Instant::now();
        Self {
            poll_token,
            tokens,
            identity,
            secret,
            timeout,
            deadline: now + timeout + RECOVERY_TIME,
            waiting_routes: routes.into_iter().map(|route| (route, now)).collect(),
            attempts: Vec::new(),
            failure_reasons: Vec::new(),
            eviction_count: 0,
            has_definite_failure: false,
            was_rejected: false,
            was_overloaded: false,
        }
    }

    /// Advances every attempt, starts those that are due, and sets the timer for the next deadline.
    pub fn advance(&mut self, reactor: &mut Reactor) -> ClientStatus {
        let mut index = 0;
        while index < self.attempts.len() || self.start_next_attempt(reactor) {
            let result = self.advance_attempt(index, reactor);
            if let Ok(false) = result {
                index += 1;
                continue;
            }
            let Attempt { route, socket, start_time, .. } = self.attempts.remove(index);
            reactor.poller().remove(&socket);
            match result {
                Ok(_) => {
                    self.abort(reactor);
                    return ClientStatus::Connected(socket);
                }
                Err(error) => self.handle_failure(route, start_time, error),
            }
        }
        if self.attempts.is_empty() && self.waiting_routes.is_empty() {
            ClientStatus::Failed(self.failure_reasons.join("; "))
        } else {
            ClientStatus::Pending
        }
    }

    /// Returns whether a server of this protocol has rejected an attempt.
    pub fn was_rejected(&self) -> bool {
        self.was_rejected
    }

    /// Returns whether a server has lacked the resources for an attempt, so that a later one may succeed.
    pub fn was_overloaded(&self) -> bool {
        self.was_overloaded
    }

    /// Closes the sockets of all attempts.
    pub fn abort(&mut self, reactor: &Reactor) {
        for attempt in self.attempts.drain(..) {
            // The server will accept this connection, and should see an orderly close.
            if attempt.state == AttemptState::RequestSent {
                let _ = attempt.socket.send(&ControlFrame::Disconnect.encode(), &[]);
            }
            reactor.poller().remove(&attempt.socket);
        }
    }

    /// At most one attempt sends `ConnectRequest`, so that the server accepts only one endpoint.
    fn has_sent_request(&self) -> bool {
        self.attempts.iter().any(|attempt| attempt.state == AttemptState::RequestSent)
    }

    /// Starts an attempt on the first waiting route that is due. Returns `false` if there is none.
    fn start_next_attempt(&mut self, reactor: &mut Reactor) -> bool {
        while let Some(&(route, retry_time)) = self.waiting_routes.front()
            && !self.has_sent_request()
        {
            let staggered_time = self.attempts.last().map(|last| last.start_time + STAGGER_DELAY);
            let (due_time, now) =
                (staggered_time.unwrap_or(retry_time).max(retry_time), Instant::now());
            if now < due_time {
                reactor.wake_within(due_time - now);
                break;
            }
            self.waiting_routes.pop_front();
            match self.open_attempt(route, now, reactor) {
                Ok(attempt) => {
                    self.attempts.push(attempt);
                    return true;
                }
                Err(error) => self.handle_failure(route, now, error),
            }
        }
        false
    }

    fn open_attempt(
        &self,
        route: Route,
        start_time: Instant,
        reactor: &Reactor,
    ) -> Result<Attempt, AttemptError> {
        let socket = TcpSocket::connect(route, self.timeout)
            .map_err(|error| AttemptError::Connect(to_errno(&error)))?;
        reactor
            .poller()
            .add(&socket, self.poll_token, Interest::ReadWrite)
            .map_err(|error| AttemptError::Other(error.to_string()))?;
        let expiry = (start_time + self.timeout / CHECKS_PER_TIMEOUT)
            .min(self.deadline)
            .max(start_time + MIN_SYN_TIMEOUT);
        let (reader, state) = (HandshakeReader::default(), AttemptState::Connecting { expiry });
        Ok(Attempt { route, socket, reader, state, start_time })
    }

    /// Queues `route` for a retry, or records its final failure.
    fn handle_failure(&mut self, route: Route, start_time: Instant, error: AttemptError) {
        let (now, may_retry) = (Instant::now(), start_time < self.deadline);
        let reason = match error {
            AttemptError::Connect(Errno::TIMEDOUT) if may_retry => {
                return self.waiting_routes.push_back((route, now));
            }
            AttemptError::Connect(errno) if is_unreachable(errno) => {
                if may_retry && !self.has_definite_failure {
                    return self.waiting_routes.push_back((route, now + RETRY_DELAY));
                }
                let reason = describe_errno(errno);
                return self
                    .failure_reasons
                    .push(format!("connecting to {}: {reason}", route.destination));
            }
            AttemptError::Evicted if self.eviction_count < MAX_EVICTIONS => {
                self.eviction_count += 1;
                return self.waiting_routes.push_front((route, now));
            }
            AttemptError::Evicted => {
                self.was_overloaded = true;
                "the peer is flooded with unauthenticated connections".into()
            }
            AttemptError::DescriptorLimit => {
                self.was_overloaded = true;
                "the peer is out of descriptors; raise its limit (`ulimit -n`)".into()
            }
            AttemptError::Rejected(reason) => {
                self.was_rejected = true;
                reason.into()
            }
            AttemptError::Connect(errno) => describe_errno(errno),
            AttemptError::Other(reason) => reason,
        };
        self.has_definite_failure = true;
        self.failure_reasons.push(format!("connecting to {}: {reason}", route.destination));
    }

    /// Advances the attempt at `index`. Returns whether the server has accepted it.
    fn advance_attempt(
        &mut self,
        index: usize,
        reactor: &mut Reactor,
    ) -> Result<bool, AttemptError> {
        let is_peer_found = self.has_sent_request();
        let Attempt { socket, reader, state, .. } = &mut self.attempts[index];
        let is_connecting = matches!(state, AttemptState::Connecting { .. });
        let socket_error = |errno| {
            if is_connecting {
                AttemptError::Connect(errno)
            } else {
                AttemptError::Other(describe_errno(errno))
            }
        };
        let packet = reader.read_packet(socket).map_err(|error| match error {
            HandshakeError::Socket(errno) => socket_error(errno),
            HandshakeError::WrongProtocol => {
                AttemptError::Other("another program is listening on that port".into())
            }
            HandshakeError::WrongVersion(version) => AttemptError::Other(format!(
                "the peer uses protocol {version}, expected {VERSION}; run the same release on both sides"
            )),
        })?;
        match (&*state, packet) {
            (&AttemptState::Connecting { expiry }, None) => {
                let hello = Packet::new(PacketKind::ClientHello, self.tokens.client_token);
                if !hello.try_send(socket).map_err(socket_error)? {
                    let remaining = expiry.checked_duration_since(Instant::now());
                    reactor.wake_within(remaining.ok_or(AttemptError::Connect(Errno::TIMEDOUT))?);
                    return Ok(false);
                }
                reactor
                    .poller()
                    .modify(&*socket, self.poll_token, Interest::Read)
                    .map_err(|error| AttemptError::Other(error.to_string()))?;
                *state = AttemptState::HelloSent;
            }
            // Once the remote kernel has accepted the connection, only a dead host times out. The
            // peer process may be busy for any length of time.
            (_, None) if socket.query_liveness() == Liveness::TimedOut => {
                return Err(socket_error(Errno::TIMEDOUT));
            }
            (_, None) => {}
            (AttemptState::HelloSent, Some(hello))
                if hello.has_kind(PacketKind::ServerHello)
                    && hello.value == self.tokens.server_token =>
            {
                if is_peer_found {
                    return Err(AttemptError::Other("another address answered first".into()));
                }
                let request = Packet::connect_request(self.identity, self.secret);
                if !request.try_send(socket).map_err(socket_error)? {
                    return Err(socket_error(Errno::NOBUFS));
                }
                *state = AttemptState::RequestSent;
            }
            (AttemptState::RequestSent, Some(reply))
                if reply.has_kind(PacketKind::ConnectAccept) =>
            {
                return Ok(true);
            }
            (_, Some(reply)) => return Err(decode_rejection(&reply)),
        }
        reactor.wake_within(self.timeout / CHECKS_PER_TIMEOUT);
        Ok(false)
    }
}

/// Returns whether a failed connect may succeed once a link, an address or a route is back.
fn is_unreachable(errno: Errno) -> bool {
    matches!(
        errno,
        Errno::HOSTUNREACH
            | Errno::NETUNREACH
            | Errno::HOSTDOWN
            | Errno::NETDOWN
            | Errno::ADDRNOTAVAIL
    )
}

fn decode_rejection(reply: &Packet) -> AttemptError {
    if reply.has_kind(PacketKind::RejectEvicted) {
        AttemptError::Evicted
    } else if reply.has_kind(PacketKind::RejectSecret) {
        AttemptError::Rejected("the peer refused the secret")
    } else if reply.has_kind(PacketKind::RejectDescriptorLimit) {
        AttemptError::DescriptorLimit
    } else {
        AttemptError::Rejected(
            "the listener has another identity or secret: the given secret is wrong, the peer has \
             restarted, or another host has its IP address",
        )
    }
}
