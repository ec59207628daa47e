//! Accepts connections on listening sockets, and runs each client's authentication handshake
//! without blocking. Unauthenticated clients are limited in number and in time.

use std::collections::{BTreeMap, VecDeque};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::net::Shutdown;

use super::reserve_fd::ReserveFd;
use crate::{CloseOnFork, Context, ForkGeneration, Interest, Reactor, Result, wait_readable};

/// The maximum number of unauthenticated connections. One more evicts the oldest.
const MAX_UNAUTHENTICATED: usize = 64;
/// The maximum number of `accept` calls for one event, so that a flood cannot starve the owner.
const MAX_ACCEPTS_PER_EVENT: usize = 32;
/// How long the listeners stay out of the epoll set after `accept` fails for lack of resources.
const PAUSE_DURATION: Duration = Duration::from_millis(100);

/// A listener's token is this value plus its index.
const FIRST_LISTENER_TOKEN: u64 = 1 << 63;
/// Pending connections take tokens from this value upwards, in order of arrival.
const FIRST_CONNECTION_TOKEN: u64 = 3 << 62;

/// The server side of a protocol's handshake, which an [`Acceptor`] drives.
pub trait Handshake {
    /// A non-blocking listening socket.
    type Listener: AsFd;
    /// An accepted non-blocking socket, with any state of its handshake.
    type Connection: AsFd;
    /// The result of a complete handshake, such as the client's identity.
    type Output;

    /// Accepts one connection from the backlog of `listener`. Fails with `AGAIN` if there is none.
    fn accept(&self, listener: &Self::Listener) -> Result<Self::Connection, Errno>;

    /// Reads the input that is available on `connection`, and replies to it.
    fn advance(&self, connection: &mut Self::Connection) -> HandshakeStatus<Self::Output>;

    /// Tells the client why the acceptor is about to close `connection`, if the protocol can.
    fn reject(&self, _connection: &Self::Connection, _reason: Rejection) {}
}

/// The state of a handshake after [`Handshake::advance`].
#[derive(Debug)]
pub enum HandshakeStatus<T> {
    /// The handshake needs more input.
    Pending,
    /// The handshake needs more input, but the client has proved that it has the server's address.
    /// From now on the connection is neither evicted nor timed out, because a real peer may be
    /// busy for any length of time.
    Identified,
    /// The handshake has succeeded.
    Complete(T),
    /// The handshake has failed, and the connection is to be closed.
    Failed,
}

/// The reason for which an [`Acceptor`] closes a connection whose handshake has not failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rejection {
    /// The connection stayed unauthenticated for the timeout, or was the oldest when the acceptor
    /// reached its limit. The client may connect again.
    Evicted,
    /// The process has reached its descriptor limit.
    DescriptorLimit,
}

struct PendingConnection<C> {
    connection: C,
    deadline: Instant,
}

/// Listening sockets, and their connections whose handshake is in progress.
///
/// At most 64 unauthenticated connections are held, each for at most the timeout. The acceptor
/// registers its sockets with the owner's [`Reactor`], under tokens that have the top bit set. The
/// owner passes those events and the timer's to [`handle_event`](Self::handle_event), and then
/// collects the results with [`pop_connection`](Self::pop_connection).
pub struct Acceptor<H: Handshake> {
    handshake: H,
    timeout: Duration,
    listeners: Vec<CloseOnFork<H::Listener>>,
    /// Whether the listeners are out of the epoll set until the timer expires.
    is_paused: bool,
    /// Whether a lack of resources has been logged, which happens only once.
    has_warned: bool,
    /// Keyed by token, so the first entry is the oldest.
    unauthenticated: BTreeMap<u64, PendingConnection<H::Connection>>,
    identified: BTreeMap<u64, PendingConnection<H::Connection>>,
    completed: VecDeque<(H::Connection, H::Output)>,
    next_token: u64,
    reserve_fd: ReserveFd,
    generation: ForkGeneration,
}

impl<H: Handshake> Acceptor<H> {
    /// Creates an acceptor with no listener. `timeout` bounds the life of an unauthenticated
    /// connection.
    pub fn new(handshake: H, timeout: Duration) -> Self {
        Self {
            handshake,
            timeout,
            listeners: Vec::new(),
            is_paused: false,
            has_warned: false,
            unauthenticated: BTreeMap::new(),
            identified: BTreeMap::new(),
            completed: VecDeque::new(),
            next_token: FIRST_CONNECTION_TOKEN,
            reserve_fd: ReserveFd::acquire(),
            generation: ForkGeneration::current(),
        }
    }

    /// Starts to accept connections from `listener`.
    pub fn add_listener(&mut self, listener: H::Listener, reactor: &Reactor) -> Result<()> {
        let token = FIRST_LISTENER_TOKEN + self.listeners.len() as u64;
        reactor.poller().add(&listener, token, Interest::Read)?;
        self.listeners.push(CloseOnFork::new(listener));
        Ok(())
    }

    /// Returns whether an event with `token` is for [`handle_event`](Self::handle_event). That
    /// includes [`Reactor::TIMER_TOKEN`].
    #[inline]
    pub fn handles_token(&self, token: u64) -> bool {
        token >= FIRST_LISTENER_TOKEN
    }

    /// Returns whether an [identified](HandshakeStatus::Identified) client has yet to finish its
    /// handshake.
    #[inline]
    pub fn has_identified_clients(&self) -> bool {
        !self.identified.is_empty()
    }

    /// Returns whether the acceptor is waiting for the reactor's timer.
    pub fn needs_timer(&self) -> bool {
        self.is_paused || !self.unauthenticated.is_empty()
    }

    /// Handles an event of a listener, a pending connection or the timer. A timer event clears the
    /// reactor's timer, so the owner sets its own deadlines again after this call.
    pub fn handle_event(&mut self, token: u64, reactor: &mut Reactor) {
        match token {
            Reactor::TIMER_TOKEN => self.handle_timer(reactor),
            FIRST_CONNECTION_TOKEN.. => self.advance_handshake(token, reactor),
            FIRST_LISTENER_TOKEN.. => {
                self.accept_connections((token - FIRST_LISTENER_TOKEN) as usize, reactor);
            }
            _ => {}
        }
        let oldest = self.unauthenticated.values().next();
        reactor.set_handshake_deadline(oldest.map(|oldest| oldest.deadline));
    }

    /// Removes and returns a connection whose handshake is complete. The connection is no longer
    /// registered with the reactor.
    pub fn pop_connection(&mut self) -> Option<(H::Connection, H::Output)> {
        self.completed.pop_front()
    }

    fn accept_connections(&mut self, listener_index: usize, reactor: &mut Reactor) {
        self.reserve_fd.reopen();
        for _ in 0..MAX_ACCEPTS_PER_EVENT {
            let listener = &*self.listeners[listener_index];
            match self.handshake.accept(listener) {
                Ok(connection) => self.add_connection(connection, reactor),
                Err(Errno::AGAIN) => return,
                // `accept` checks the descriptor limit before it checks the backlog.
                Err(Errno::MFILE) if !wait_readable(listener, Some(Duration::ZERO)) => return,
                Err(Errno::MFILE) if self.evict_oldest(reactor) => {}
                Err(errno @ (Errno::MFILE | Errno::NFILE | Errno::NOBUFS | Errno::NOMEM)) => {
                    if !std::mem::replace(&mut self.has_warned, true)
                        && let Err(error) =
                            Err::<(), _>(errno).context("cannot accept a connection from a peer")
                    {
                        tracing::warn!("{error}");
                    }
                    if errno != Errno::MFILE || !self.reject_next(listener_index) {
                        return self.pause_listeners(reactor);
                    }
                }
                // Any other error concerns only the connection that was being accepted.
                Err(_) => {}
            }
        }
    }

    fn add_connection(&mut self, connection: H::Connection, reactor: &Reactor) {
        let token = self.next_token;
        self.next_token += 1;
        if reactor.poller().add(&connection, token, Interest::Read).is_err() {
            return;
        }
        let deadline = Instant::now() + self.timeout;
        self.unauthenticated.insert(token, PendingConnection { connection, deadline });
        self.advance_handshake(token, reactor);
        if self.unauthenticated.len() > MAX_UNAUTHENTICATED {
            self.evict_oldest(reactor);
        }
    }

    fn advance_handshake(&mut self, token: u64, reactor: &Reactor) {
        let is_identified = self.identified.contains_key(&token);
        let table = if is_identified { &mut self.identified } else { &mut self.unauthenticated };
        let Some(mut pending) = table.remove(&token) else { return };
        match self.handshake.advance(&mut pending.connection) {
            HandshakeStatus::Pending => _ = table.insert(token, pending),
            HandshakeStatus::Identified => _ = self.identified.insert(token, pending),
            HandshakeStatus::Complete(output) => {
                reactor.poller().remove(&pending.connection);
                self.completed.push_back((pending.connection, output));
            }
            HandshakeStatus::Failed => reactor.poller().remove(&pending.connection),
        }
    }

    /// Closes the oldest unauthenticated connection. Returns `false` if there is none.
    fn evict_oldest(&mut self, reactor: &Reactor) -> bool {
        let Some((_, oldest)) = self.unauthenticated.pop_first() else { return false };
        self.handshake.reject(&oldest.connection, Rejection::Evicted);
        reactor.poller().remove(&oldest.connection);
        true
    }

    /// Accepts one connection in place of the reserve descriptor, only to reject it. Returns
    /// `false` if even that `accept` fails.
    fn reject_next(&self, listener_index: usize) -> bool {
        self.reserve_fd.close();
        let result = self
            .handshake
            .accept(&self.listeners[listener_index])
            .map(|connection| self.handshake.reject(&connection, Rejection::DescriptorLimit));
        self.reserve_fd.reopen();
        result.is_ok()
    }

    /// A listener with a backlog stays readable, which would keep the owner from blocking.
    fn pause_listeners(&mut self, reactor: &mut Reactor) {
        self.listeners.iter().for_each(|listener| reactor.poller().remove(listener));
        self.is_paused = true;
        reactor.wake_within(PAUSE_DURATION);
    }

    fn handle_timer(&mut self, reactor: &mut Reactor) {
        reactor.clear_timer();
        let now = Instant::now();
        while let Some((&token, oldest)) = self.unauthenticated.first_key_value()
            && oldest.deadline <= now
        {
            // The client's input may have arrived in time, while the owner was not polling.
            self.advance_handshake(token, reactor);
            if self.unauthenticated.contains_key(&token) {
                self.evict_oldest(reactor);
            }
        }
        if std::mem::take(&mut self.is_paused) {
            let mut listeners = (FIRST_LISTENER_TOKEN..).zip(&self.listeners);
            let poller = reactor.poller();
            if listeners
                .any(|(token, listener)| poller.add(listener, token, Interest::Read).is_err())
            {
                self.pause_listeners(reactor);
            }
        }
    }
}

impl<H: Handshake> Drop for Acceptor<H> {
    /// A child that has yet to call `exec` holds duplicates of the listeners. Without a shutdown,
    /// clients would wait in a backlog that nobody reads.
    fn drop(&mut self) {
        for listener in self.listeners.iter().filter(|_| self.generation.is_current()) {
            let _ = rustix::net::shutdown(listener, Shutdown::Both);
            // A Unix socket keeps its backlog after a shutdown.
            while self.handshake.accept(listener).is_ok() {}
        }
    }
}
