//! The shared fixtures, and helpers for tests that drive several workers from one thread.

use uct::{Done, Failure, Filter, Peer, Request, Settings, Target, Worker};
pub use uct_test_support::worker::*;
pub use uct_test_support::{MIB, assert_bytes, assert_contains, get_transports, pattern};

/// A length that every transport sends by rendezvous.
pub const RENDEZVOUS_LEN: usize = 200_000;

/// Connects two workers, and returns each one's peer for the other.
pub fn connect(a: &mut Worker, b: &mut Worker) -> (Peer, Peer) {
    let (to_b, to_a) = (a.add_peer(b.address()).unwrap(), b.add_peer(a.address()).unwrap());
    a.connect(to_b).unwrap();
    progress_until(&mut [a, b], |workers| {
        workers[0].is_connected(to_b) && workers[1].is_connected(to_a)
    });
    (to_b, to_a)
}

/// Progresses `workers` until a request of the first one is done, and returns its result.
#[track_caller]
pub fn wait_on_first(workers: &mut [&mut Worker], request: Request) -> Result<Done, Failure> {
    progress_until(workers, |workers| workers[0].is_done(&request));
    workers[0].wait(request)
}

/// Returns the settings for `transport`, with a close timeout that only a hang reaches.
pub fn create_settings(transport: &str) -> Settings {
    host_settings(transport).with("close_timeout", "60s")
}

/// Two connected workers that one thread drives.
pub struct Pair {
    pub sender: Worker,
    pub receiver: Worker,
    pub to_receiver: Peer,
    pub to_sender: Peer,
}

impl Pair {
    pub fn new(settings: &Settings) -> Self {
        let [mut sender, mut receiver] = [(); 2].map(|()| create_worker(settings.clone()));
        let (to_receiver, to_sender) = connect(&mut sender, &mut receiver);
        Self { sender, receiver, to_receiver, to_sender }
    }

    /// Creates a pair on each transport under test.
    pub fn create_all() -> impl Iterator<Item = Self> {
        get_transports().into_iter().map(|transport| {
            println!("on {transport}");
            Self::new(&host_settings(&transport))
        })
    }

    /// As [`create_all`](Self::create_all), without cross-memory attach, so that a long message needs its sender's progress.
    pub fn create_all_without_attach() -> impl Iterator<Item = Self> {
        get_transports().into_iter().map(|transport| {
            println!("on {transport}");
            Self::new(&host_settings(&transport).with("shm_cma", "no"))
        })
    }

    /// Progresses both workers until `condition` holds for the sender and the receiver.
    #[track_caller]
    pub fn progress_until(&mut self, mut condition: impl FnMut(&mut Worker, &mut Worker) -> bool) {
        progress_until(&mut [&mut self.sender, &mut self.receiver], |workers| {
            let [sender, receiver] = workers else { unreachable!() };
            condition(sender, receiver)
        });
    }

    /// Progresses both workers for `SHORT_TIMEOUT`, to confirm that an event does not happen.
    pub fn progress_briefly(&mut self) {
        let start = std::time::Instant::now();
        self.progress_until(|_, _| Some(start.elapsed()) > SHORT_TIMEOUT);
    }

    #[track_caller]
    pub fn wait_sender(&mut self, request: Request) -> Result<Done, Failure> {
        wait_on_first(&mut [&mut self.sender, &mut self.receiver], request)
    }

    #[track_caller]
    pub fn wait_receiver(&mut self, request: Request) -> Result<Done, Failure> {
        wait_on_first(&mut [&mut self.receiver, &mut self.sender], request)
    }

    /// Posts a send of a copy of `bytes`, and releases its request.
    #[track_caller]
    pub fn post_send(&mut self, tag: u64, bytes: &[u8]) {
        let send = self.sender.send(self.to_receiver, tag, bytes).unwrap();
        self.sender.release(send);
    }

    /// Waits until the receiver has an unexpected message with `tag`.
    #[track_caller]
    pub fn wait_for_message(&mut self, tag: u64) {
        self.progress_until(|_, receiver| receiver.probe(Filter::tag(tag)).unwrap().is_some());
    }

    #[track_caller]
    pub fn receive_into<'a>(
        &mut self,
        filter: Filter,
        target: impl Into<Target<'a>>,
    ) -> Result<Done, Failure> {
        let receive = self.receiver.receive(filter, target)?;
        self.wait_receiver(receive)
    }

    /// Receives a message of any length with `tag`.
    #[track_caller]
    pub fn receive(&mut self, tag: u64) -> Vec<u8> {
        self.receive_into(Filter::tag(tag), Target::any_size()).unwrap().buffer
    }
}
