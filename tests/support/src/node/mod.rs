//! The fixture for tests at the level of `uct-core`: interfaces with blocking calls.
//!
//! This file opens a [`Node`] and waits for its events. `connect` establishes endpoints, `post` posts operations and
//! waits for their completions, and `log` records and validates every event.

mod connect;
mod log;
mod post;

use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, poll};
use uct_core::{
    Access, ArmStatus, Capabilities, Domain, Endpoint, Event, Features, Interface, MemoryType,
    Poster, Region, Registry, Result, Settings, Worker,
};

pub use self::connect::connect_nodes;
pub use self::log::{ClosedEndpoint, Completion, EventLog, Message};
use crate::wait::POLL_INTERVAL;
use crate::{ControlChannel, NetworkNamespace, TIMEOUT};

/// A callback that sees each event before the log does. Returning `true` consumes the event.
pub type EventHandler = Box<dyn FnMut(&mut Poster, &Event<'_>, &mut EventLog) -> bool>;

/// One side of a test: one or more interfaces of a transport, and the log of their events.
///
/// Its blocking calls sleep on the worker's descriptor, so a lost wake-up fails any test that uses them.
pub struct Node {
    /// Owns the interfaces. Index 0 is the interface that the node was created with.
    pub worker: Worker,
    /// The events so far.
    pub log: EventLog,
    /// Intercepts events.
    pub handler: Option<EventHandler>,
    /// The capabilities of interface 0.
    pub capabilities: Capabilities,
    /// The memory domain of interface 0.
    pub domain: Domain,
    /// How long each wait may take. The default is [`TIMEOUT`].
    pub timeout: Duration,
    /// The network namespace that the thread enters before it connects or progresses this node.
    pub namespace: Option<NetworkNamespace>,
}

impl Node {
    /// Opens `transport` on `device`, or on its best device. Only `settings` apply, not the environment.
    pub fn open(settings: Settings, transport: &str, device: Option<&str>) -> Result<Self> {
        Self::new(Registry::load(settings, &[])?.find(transport, device)?.open()?)
    }

    /// Wraps an open interface.
    pub fn new(interface: Interface) -> Result<Self> {
        let (capabilities, domain) = (*interface.capabilities(), interface.domain().clone());
        let mut worker = Worker::new()?;
        worker.add(interface)?;
        Ok(Self {
            worker,
            log: EventLog::default(),
            handler: None,
            capabilities,
            domain,
            timeout: TIMEOUT,
            namespace: None,
        })
    }

    /// Adds an interface on the same device in a new memory domain, and returns its index.
    pub fn add_interface(&mut self) -> usize {
        self.worker.add(self.domain.resource().open().unwrap()).unwrap()
    }

    /// Returns interface 0.
    pub fn interface(&mut self) -> &mut Interface {
        &mut self.worker[0]
    }

    /// Returns the address of interface 0.
    pub fn address(&self) -> Vec<u8> {
        self.worker[0].address()
    }

    /// Returns the notes of interface 0, which describe its configuration.
    pub fn notes(&self) -> &str {
        self.worker[0].notes()
    }

    /// Returns the poster of the interface that owns `endpoint`.
    pub fn poster(&mut self, endpoint: Endpoint) -> &mut Poster {
        &mut self.worker[self.log.interface_indices.get(&endpoint).copied().unwrap_or(0)]
    }

    /// Returns whether the transport has all of `features`.
    pub fn has_features(&self, features: Features) -> bool {
        self.capabilities.has(features)
    }

    /// Allocates `len` zeroed bytes of host memory with all access rights.
    pub fn allocate(&self, len: usize) -> Result<Region> {
        self.domain.allocate(len, MemoryType::Host, Access::all())
    }

    /// Progresses every interface once, and returns 0 if there was no work.
    pub fn progress(&mut self) -> usize {
        self.enter_namespace();
        let Self { worker, log, handler, .. } = self;
        worker.progress(|interface_index, poster, event| {
            if !handler.as_mut().is_some_and(|handler| handler(poster, &event, log)) {
                log.record(interface_index, poster, event);
            }
        })
    }

    /// Progresses until `condition` holds, and sleeps while idle. An event must make the condition true.
    #[track_caller]
    pub fn wait_until(&mut self, subject: &str, condition: impl FnMut(&mut Self) -> bool) {
        self.wait(subject, None, self.timeout, condition);
    }

    /// Progresses until `condition` holds, for conditions that cause no wake-up, such as a signal counter's value.
    #[track_caller]
    pub fn poll_until(&mut self, subject: &str, condition: impl FnMut(&mut Self) -> bool) {
        self.wait(subject, None, POLL_INTERVAL, condition);
    }

    /// Alternates `Interface::sleep` on interface 0 with one progress call, sleep first, until `condition` holds.
    ///
    /// Unlike [`Self::wait_until`], this checks that arming notices events that arrived before the call.
    #[track_caller]
    pub fn sleep_until(&mut self, subject: &str, mut condition: impl FnMut(&mut Self) -> bool) {
        let (start, timeout) = (Instant::now(), self.timeout);
        while !condition(self) {
            self.interface().sleep(Some(timeout));
            if start.elapsed() >= timeout {
                self.report_timeout(subject, condition);
            }
            self.progress();
        }
    }

    /// Progresses for `duration`.
    pub fn progress_for(&mut self, duration: Duration) {
        let start = Instant::now();
        self.poll_until("the end of the duration", |_| start.elapsed() >= duration);
    }

    /// Progresses until a message arrives on `control`, and returns the message.
    #[track_caller]
    pub fn recv_control_from(&mut self, control: &ControlChannel) -> Vec<u8> {
        self.wait("a control message", Some(control.as_fd()), self.timeout, |_| {
            control.is_readable()
        });
        control.recv()
    }

    /// Progresses until `condition` holds. Each sleep ends after `max_sleep`, or when `extra_fd` is readable.
    #[track_caller]
    fn wait(
        &mut self,
        subject: &str,
        extra_fd: Option<BorrowedFd<'_>>,
        max_sleep: Duration,
        mut condition: impl FnMut(&mut Self) -> bool,
    ) {
        let deadline = Instant::now() + self.timeout;
        while !condition(self) {
            if Instant::now() >= deadline {
                self.report_timeout(subject, condition);
            }
            // Three idle calls, because a transport may change its polling mode after the first.
            if (0..3).all(|_| self.progress() == 0) && self.worker.arm(None) == ArmStatus::Armed {
                let fds = [self.worker.as_fd()].into_iter().chain(extra_fd);
                let mut fds: Vec<_> =
                    fds.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
                let _ = poll(&mut fds, Some(&max_sleep.try_into().unwrap()));
            }
        }
    }

    /// Panics with a diagnosis: if polling makes `condition` true, the transport failed to wake the sleeping thread.
    #[track_caller]
    fn report_timeout(&mut self, subject: &str, mut condition: impl FnMut(&mut Self) -> bool) -> ! {
        let was_ready = (0..1000).any(|_| self.progress() > 0 && condition(self));
        panic!(
            "{} while waiting for {subject}: timeout={:?}, pending_count={}, closed={:?}",
            if was_ready { "lost wake-up" } else { "hang" },
            self.timeout,
            self.log.pending.len(),
            self.log.closed,
        );
    }

    fn enter_namespace(&self) {
        if let Some(namespace) = &self.namespace {
            namespace.enter();
        }
    }
}

/// Progresses all of `nodes` from this thread until `condition`, which may post operations, returns `true`.
#[track_caller]
pub fn progress_until<const N: usize>(
    mut nodes: [&mut Node; N],
    mut condition: impl FnMut(&mut [&mut Node; N]) -> bool,
) {
    let start = Instant::now();
    while !condition(&mut nodes) {
        assert!(
            start.elapsed() < TIMEOUT,
            "timed out after {TIMEOUT:?}: closed={:?}",
            nodes.map(|node| &node.log.closed)
        );
        if nodes.iter_mut().map(|node| node.progress()).sum::<usize>() == 0 {
            std::thread::sleep(POLL_INTERVAL);
        }
    }
}

/// Progresses all of `nodes` from this thread for `duration`.
pub fn progress_for<const N: usize>(nodes: [&mut Node; N], duration: Duration) {
    let start = Instant::now();
    progress_until(nodes, |_| start.elapsed() >= duration);
}
