//! Two interfaces on loopback, driven as the core drives them, with seeded random posts and schedules.

use std::sync::LazyLock;
use std::time::{Duration, Instant};

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use ucs::settings::Settings;
use uct_core::provider::{EventKind, RawEvent};

use super::*;
use crate::frame::MAX_MESSAGE_LEN;

const SECRET: Secret = Secret([7; 16]);
const TEST_TIMEOUT: Duration = Duration::from_secs(30);

/// The lengths of a message and of its bulk stream.
type Post = (usize, usize);

fn get_pattern(len: usize) -> &'static [u8] {
    static BYTES: LazyLock<Vec<u8>> = LazyLock::new(|| uct_test_support::pattern(1, 8 << 20));
    &BYTES[len % 251..][..len]
}

/// One end of the connection. It sends `posts`, and expects the same from its peer.
struct Side<'a> {
    interface: TcpInterface,
    endpoint: Option<EndpointId>,
    posts: &'a [Post],
    sent_count: usize,
    unwritten: &'static [u8],
    is_blocked: bool,
    received_count: usize,
    unread: &'static [u8],
    pending_flush_count: usize,
}

impl<'a> Side<'a> {
    fn new(posts: &'a [Post]) -> Self {
        let settings = &Settings::default();
        let options = InterfaceOptions {
            transport: "tcp",
            device: "lo",
            settings,
            identity: 1,
            secret: SECRET,
        };
        let interface = TcpInterface::open(&options).unwrap();
        Self {
            interface,
            endpoint: None,
            posts,
            sent_count: 0,
            unwritten: &[],
            is_blocked: false,
            received_count: 0,
            unread: &[],
            pending_flush_count: 0,
        }
    }

    fn can_post(&self) -> bool {
        self.endpoint.is_some()
            && !self.is_blocked
            && (self.sent_count < self.posts.len() || !self.unwritten.is_empty())
    }

    fn is_done(&self) -> bool {
        self.received_count == self.posts.len()
            && self.unread.is_empty()
            && self.pending_flush_count == 0
    }

    fn post_next(&mut self, fragment_len: usize) {
        let (endpoint, id) = (self.endpoint.unwrap(), self.sent_count as u8);
        let result = if self.unwritten.is_empty() {
            let (message, stream) = self.posts[self.sent_count];
            match stream {
                0 => self.interface.send(endpoint, id, &[], get_pattern(message)),
                _ => self.interface.begin_bulk(endpoint, id, get_pattern(message), stream as u64),
            }
            .map(|()| {
                (self.sent_count, self.unwritten) = (self.sent_count + 1, get_pattern(stream))
            })
        } else {
            let bytes = &self.unwritten[..fragment_len.min(self.unwritten.len())];
            self.interface
                .write_bulk(endpoint, bytes)
                .map(|len| self.unwritten = &self.unwritten[len..])
        };
        assert!(matches!(result, Ok(()) | Err(OpError::WouldBlock)), "{result:?}");
        self.is_blocked = result.is_err();
        if !self.is_blocked && self.unwritten.is_empty() && self.sent_count.is_multiple_of(3) {
            match self.interface.flush(endpoint, Token(std::num::NonZero::<u32>::MIN)) {
                Ok(is_pending) => self.pending_flush_count += usize::from(is_pending),
                Err(error) => assert_eq!(error, OpError::WouldBlock),
            }
        }
    }

    fn progress(&mut self, fragment_len: usize) {
        let mut slots = [MaybeUninit::uninit(); 64];
        let mut events = Events::new(&mut slots);
        self.interface.progress(&mut events);
        // SAFETY: no progress call follows while the bytes are in use.
        let bytes = |event: &RawEvent| unsafe {
            std::slice::from_raw_parts(event.value as *const u8, event.len as usize)
        };
        let first = self.received_count;
        for event in events.as_slice() {
            match event.kind {
                EventKind::Connected | EventKind::Accepted => self.endpoint = Some(event.endpoint),
                EventKind::Writable => self.is_blocked = false,
                EventKind::Message => {
                    assert!(self.unread.is_empty() && event.code == self.received_count as u8);
                    self.unread = get_pattern(self.posts[self.received_count].1);
                    self.received_count += 1;
                }
                EventKind::Completed => self.pending_flush_count -= 1,
                EventKind::Bulk => self.read_stream(event.endpoint, fragment_len),
                _ => panic!("{event:?}"),
            }
        }
        // Checked last, since reading a stream must leave the messages before it as they are.
        let messages = events.as_slice().iter().filter(|event| event.kind == EventKind::Message);
        for (event, post) in messages.zip(&self.posts[first..]) {
            assert!(bytes(event) == get_pattern(post.0));
        }
    }

    fn read_stream(&mut self, endpoint: EndpointId, fragment_len: usize) {
        let mut destination = Vec::<u8>::with_capacity(fragment_len.min(self.unread.len()));
        for _ in 0..3 {
            let max_len = fragment_len.min(self.unread.len());
            let destination = &mut destination.spare_capacity_mut()[..max_len];
            let len = self.interface.read_bulk(endpoint, destination).unwrap();
            // SAFETY: `read_bulk` initialised the first `len` bytes.
            assert!(unsafe { destination[..len].assume_init_ref() } == &self.unread[..len]);
            self.unread = &self.unread[len..];
        }
    }
}

fn generate_posts() -> impl Strategy<Value = Vec<Post>> {
    let message =
        prop_oneof![8 => 0..20_usize, 1 => 0..=MAX_MESSAGE_LEN, 1 => Just(MAX_MESSAGE_LEN)];
    let stream = prop_oneof![120 => Just(0), 20 => 1..70_000_usize, 1 => 1..6_000_000_usize];
    vec((message, stream), 1..300)
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 48,
        max_shrink_iters: 0,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    /// With `only_when_woken`, a lost wake-up makes the test time out. Flushes are interleaved with the
    /// posts, so their frames fall between the messages and streams of both directions.
    #[test]
    fn every_byte_arrives_in_order_under_any_schedule(
        posts in generate_posts(),
        schedule in vec((1..200_usize, prop_oneof![500..40_000_usize, Just(usize::MAX)]), 1..6),
        only_when_woken: bool,
    ) {
        let mut sides = [Side::new(&posts), Side::new(&posts)];
        let address = sides[1].interface.address();
        sides[0].interface.connect(&address, SECRET).unwrap();
        let started = Instant::now();
        for (step, &(burst_len, fragment_len)) in schedule.iter().cycle().enumerate() {
            let side = &mut sides[step % 2];
            for _ in 0..burst_len {
                if side.can_post() {
                    side.post_next(fragment_len);
                }
            }
            if !only_when_woken || side.interface.arm() == ArmStatus::Busy || ucs::wait_readable(side.interface.fd(), Some(Duration::ZERO)) {
                side.progress(fragment_len);
            }
            if sides.iter().all(Side::is_done) {
                break;
            }
            prop_assert!(started.elapsed() < TEST_TIMEOUT, "timed out");
        }
    }
}
