//! The control socket between two processes, and the wire-up of their interfaces over it.
//!
//! An *offer* and its *answer* are the endpoint addresses that a transport such as RC must exchange to connect.

use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use ucs::net::FramedStream;
use ucs::{Error, ErrorKind, Result, blob};
use uct::transport::{Endpoint, Event, Features, Interface, RemoteKey};

/// The longest time without a progress call while this process waits on the socket.
const POLL_INTERVAL: Duration = Duration::from_micros(200);

/// The side of a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Client,
    Server,
}

/// A connected stream socket that carries messages of up to 64 KiB. Every wait fails after `timeout`.
pub struct ControlSocket {
    stream: FramedStream<OwnedFd>,
    timeout: Duration,
}

impl ControlSocket {
    pub fn new(socket: OwnedFd, timeout: Duration) -> Self {
        // The cap keeps deadlines representable.
        let timeout = timeout.min(Duration::from_secs(u32::MAX.into()));
        Self { stream: FramedStream::new(socket, "control socket", blob::MAX_LEN), timeout }
    }

    pub fn send(&mut self, message: &[u8]) -> Result<()> {
        self.stream.send(message, Instant::now() + self.timeout)
    }

    /// Returns whether a message has begun to arrive, or the peer has closed the socket.
    pub fn is_readable(&self) -> bool {
        ucs::wait_readable(&self.stream, Some(Duration::ZERO))
    }

    /// Receives one message. While it waits it calls `progress`, which returns whether it found work.
    pub fn receive(&mut self, mut progress: impl FnMut() -> bool) -> Result<Vec<u8>> {
        let start_time = Instant::now();
        loop {
            let timeout = if progress() { Duration::ZERO } else { POLL_INTERVAL };
            ucs::wait_readable(&self.stream, Some(timeout));
            if let Some(message) = self.stream.try_receive()? {
                return Ok(message);
            }
            self.check_timeout(start_time, "waiting for a control message")?;
        }
    }

    /// Sends `message`, and receives the peer's.
    pub fn exchange(&mut self, message: &[u8], progress: impl FnMut() -> bool) -> Result<Vec<u8>> {
        self.send(message)?;
        self.receive(progress)
    }

    /// Creates one endpoint on each side, in the way that the transport requires. Other events are discarded.
    pub fn connect(&mut self, interface: &mut Interface, role: Role) -> Result<Endpoint> {
        let address = self.exchange(&interface.address(), || false)?;
        let features = interface.capabilities().features;
        // Without active messages, only the side that creates an endpoint can use it.
        let is_unidirectional = !features.intersects(Features::MESSAGES | Features::OFFERS);
        let local_endpoint = if role == Role::Client || is_unidirectional {
            let (endpoint, offer) = interface.connect(&address)?;
            if let Some(offer) = offer {
                interface.finish(endpoint, &self.exchange(&offer, || false)?)?;
            }
            Some(endpoint)
        } else if features.contains(Features::OFFERS) {
            let (endpoint, answer) = interface.accept(&self.receive(|| false)?)?;
            self.send(&answer)?;
            Some(endpoint)
        } else {
            None
        };
        let endpoint = self.wait_connected(interface, local_endpoint)?;
        self.barrier(interface).map(|()| endpoint)
    }

    /// Sends `key`, and unpacks the peer's key on `endpoint`. Other events are discarded.
    pub fn exchange_keys(
        &mut self,
        interface: &mut Interface,
        endpoint: Endpoint,
        key: &[u8],
    ) -> Result<RemoteKey> {
        let packed_key = self.exchange(key, || interface.progress(|_, _| {}) > 0)?;
        let start_time = Instant::now();
        loop {
            if let Some(key) = interface.unpack(endpoint, &packed_key)? {
                return self.barrier(interface).map(|()| key);
            }
            self.check_timeout(start_time, "unpacking the peer's key")?;
            interface.sleep(Some(POLL_INTERVAL));
            interface.progress(|_, _| {});
        }
    }

    /// Waits until `local_endpoint` is connected or, for `None`, until an endpoint is accepted.
    fn wait_connected(
        &self,
        interface: &mut Interface,
        local_endpoint: Option<Endpoint>,
    ) -> Result<Endpoint> {
        let (start_time, mut result) = (Instant::now(), None);
        loop {
            interface.sleep(Some(POLL_INTERVAL));
            interface.progress(|poster, event| match event {
                Event::Connected(endpoint) if local_endpoint == Some(endpoint) => {
                    result = Some(Ok(endpoint))
                }
                Event::Accepted(endpoint) if local_endpoint.is_none() => {
                    result = Some(Ok(endpoint))
                }
                Event::Closed { endpoint, error, reason } if local_endpoint == Some(endpoint) => {
                    result = Some(Err(Error::unavailable(
                        poster.resource(),
                        format_args!("{error}: {reason}"),
                    )));
                }
                _ => {}
            });
            if let Some(result) = result {
                return result;
            }
            self.check_timeout(start_time, "connecting the endpoint")?;
        }
    }

    /// Makes progress until the peer arrives. The second exchange keeps either side from returning, and posting, while
    /// the other still discards events.
    fn barrier(&mut self, interface: &mut Interface) -> Result<()> {
        self.exchange(&[], || interface.progress(|_, _| {}) > 0)?;
        self.exchange(&[], || false).map(drop)
    }

    fn check_timeout(&self, start_time: Instant, action: &str) -> Result<()> {
        if start_time.elapsed() < self.timeout {
            return Ok(());
        }
        Err(Error::new(
            ErrorKind::TimedOut,
            action,
            format_args!("timed out after {:?} (--timeout)", self.timeout),
        ))
    }
}
