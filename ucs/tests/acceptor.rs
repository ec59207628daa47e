//! Tests of the acceptor, on Unix sockets with the [`FirstPacket`] handshake.

use std::os::fd::{AsFd, AsRawFd};
use std::time::{Duration, Instant};

use rustix::io::Errno;
use ucs::Reactor;
use ucs::net::Acceptor;
use ucs::net::unix::{FirstPacket, Listener, Socket};

const TEST_TIMEOUT: Duration = Duration::from_secs(30);

struct Server {
    name: String,
    reactor: Reactor,
    acceptor: Acceptor<FirstPacket>,
}

impl Server {
    fn new(handshake_timeout: Duration) -> Self {
        let name = format!("ucs-test-{:x}", u128::from_ne_bytes(ucs::random()));
        let reactor = Reactor::new().unwrap();
        let mut acceptor = Acceptor::new(FirstPacket, handshake_timeout);
        acceptor.add_listener(Listener::bind(&name).unwrap(), &reactor).unwrap();
        Self { name, reactor, acceptor }
    }

    /// Waits for events and handles them. Returns a client's first packet, if one has arrived.
    fn handle_events(&mut self) -> Option<Vec<u8>> {
        let mut events = Vec::new();
        assert!(ucs::wait_readable(&self.reactor, Some(TEST_TIMEOUT)));
        self.reactor.poll(&mut events);
        for event in events {
            assert!(self.acceptor.handles_token(event.token));
            self.acceptor.handle_event(event.token, &mut self.reactor);
        }
        self.acceptor.pop_connection().map(|(_socket, packet)| packet)
    }
}

fn is_closed(client: &Socket) -> bool {
    !matches!(client.receive(&mut [0]), Err(Errno::AGAIN))
}

#[test]
fn oldest_unauthenticated_connections_are_evicted_at_the_limit() {
    let mut server = Server::new(Duration::from_secs(3600));
    let idle_clients: Vec<_> = (0..70).map(|_| Socket::connect(&server.name).unwrap()).collect();
    let client = Socket::connect(&server.name).unwrap();
    client.send(b"hello", &[]).unwrap();
    let packet = std::iter::repeat_with(|| server.handle_events()).flatten().next();
    assert_eq!(packet.unwrap(), b"hello");
    assert!(idle_clients.iter().map(is_closed).eq((0..70).map(|index| index < 6)));
}

#[test]
fn unauthenticated_connection_times_out() {
    let timeout = Duration::from_millis(50);
    let (mut server, start) = (Server::new(timeout), Instant::now());
    let client = Socket::connect(&server.name).unwrap();
    while !is_closed(&client) {
        assert_eq!(server.handle_events(), None);
    }
    assert!(start.elapsed() >= timeout);
}

#[test]
fn packet_that_arrives_while_the_server_is_busy_is_not_lost() {
    let timeout = Duration::from_millis(20);
    let mut server = Server::new(timeout);
    let client = Socket::connect(&server.name).unwrap();
    assert_eq!(server.handle_events(), None);
    std::thread::sleep(2 * timeout);
    client.send(b"hello", &[]).unwrap();
    assert_eq!(server.handle_events().unwrap(), b"hello");
}

/// Returns the number of descriptors in the epoll set of `reactor`.
fn count_polled_descriptors(reactor: &Reactor) -> usize {
    let path = format!("/proc/self/fdinfo/{}", reactor.as_fd().as_raw_fd());
    std::fs::read_to_string(path).unwrap().matches("tfd:").count()
}

#[test]
fn timerfd_is_closed_when_the_last_handshake_ends() {
    let mut server = Server::new(Duration::from_secs(3600));
    let client = Socket::connect(&server.name).unwrap();
    assert_eq!(server.handle_events(), None);
    assert_eq!(count_polled_descriptors(&server.reactor), 3, "listener, connection and timerfd");
    client.send(b"hello", &[]).unwrap();
    assert_eq!(server.handle_events().unwrap(), b"hello");
    assert_eq!(count_polled_descriptors(&server.reactor), 1);
}

#[test]
fn deadline_of_the_owner_outlasts_a_handshake_and_then_closes_its_timerfd() {
    let mut server = Server::new(Duration::from_secs(3600));
    let client = Socket::connect(&server.name).unwrap();
    assert_eq!(server.handle_events(), None);
    server.reactor.wake_within(Duration::from_secs(7200));
    client.send(b"hello", &[]).unwrap();
    assert_eq!(server.handle_events().unwrap(), b"hello");
    assert_eq!(count_polled_descriptors(&server.reactor), 2, "listener and timerfd");
    server.reactor.wake_within(Duration::ZERO);
    assert_eq!(server.handle_events(), None);
    server.reactor.poll(&mut Vec::new());
    assert_eq!(count_polled_descriptors(&server.reactor), 1);
}
