//! Keeps the resources of queued operations alive until the stream has passed them, and checks their signal waits.
//!
//! Every resource that a proxy task uses is also on this list, so the proxy thread never drops a last reference. That
//! could call the GPU driver, which can block on a stream that is waiting for the proxy.
//!
//! The *proxy* is a host thread that performs transfers on behalf of GPU streams. A stream reports how far it has run
//! by writing a sequence number to its *doorbell*, a word in pinned host memory. It has *passed* an operation once it
//! has written a later doorbell, and the proxy has completed the operation's tasks. The *release thread* drops
//! resources in the background, if the program makes no further call on the stream.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use super::proxy_queue::{ProxyQueue, StreamPosition};
use super::{SignalCounter, lock};
use crate::deferred_free::{NonBlockingScope, StreamWaitGuard};
use crate::{Failure, Region};

/// A resource that queued work uses.
#[allow(dead_code, reason = "the first two variants are held only to delay their destructors")]
pub enum Resource {
    /// Local memory that the work accesses.
    Region(Region),
    /// Any other object that the work needs, such as a pin or a remote key.
    Shared(Arc<dyn Send + Sync>),
    /// A wait until `counter` reaches `count`, which is 0 once the wait's outcome has been reported.
    SignalWait { counter: Arc<SignalCounter>, count: u64 },
}

/// The resources of one stream's queued operations.
#[derive(Default)]
pub struct InFlightList {
    state: Mutex<State>,
    /// Held by the release thread while it drops resources.
    background_release: Mutex<()>,
}

#[derive(Default)]
struct State {
    /// Each resource with the position that ends its use, in stream order.
    resources: VecDeque<(StreamPosition, Resource)>,
    /// The doorbell that follows the stream's last wait on a GPU.
    last_wait: Option<(u64, StreamWaitGuard)>,
    /// The position up to which the release thread is responsible for the resources.
    background_end: Option<StreamPosition>,
}

impl InFlightList {
    /// Adds the resources of one call, which are in use until `end`. `has_gpu_wait` says that the call makes a GPU
    /// stream wait.
    pub fn append(
        &self,
        resources: impl Iterator<Item = Resource>,
        end: StreamPosition,
        has_gpu_wait: bool,
    ) {
        let mut state = lock(&self.state);
        state.resources.extend(resources.map(|resource| (end, resource)));
        if has_gpu_wait {
            state.last_wait.get_or_insert_with(|| (0, StreamWaitGuard::new())).0 = end.doorbell;
        }
    }

    /// Returns the position that ends the use of the newest resource, or `None` if the list is empty.
    pub fn get_end_position(&self) -> Option<StreamPosition> {
        lock(&self.state).resources.back().map(|(end, _)| *end)
    }

    /// Makes the release thread responsible for everything on the list. Returns whether there is anything.
    pub fn request_background_release(&self) -> bool {
        let mut state = lock(&self.state);
        state.background_end = state.resources.back().map(|(end, _)| *end);
        state.background_end.is_some()
    }

    /// Drops the resources that the stream has passed, and records the failures of their waits in `queue`. It defers
    /// the library's destructors that would wait for the GPU.
    pub fn release_passed(&self, queue: &ProxyQueue) {
        let mut state = lock(&self.state);
        state
            .last_wait
            .take_if(|&mut (doorbell, _)| queue.has_passed(StreamPosition { doorbell, batch: 0 }));
        state.background_end.take_if(|end| queue.has_passed(*end));
        let passed_count =
            state.resources.iter().take_while(|(end, _)| queue.has_passed(*end)).count();
        if passed_count == 0 {
            return;
        }
        let passed: Vec<_> = state.resources.drain(..passed_count).collect();
        for (_, resource) in &passed {
            if let Resource::SignalWait { counter, count } = resource
                && let Err(error) = counter.check_wait(*count)
            {
                queue.record_peer_failure(error);
            }
        }
        // An owner's destructor is the program's code, and may call this library.
        drop(state);
        let _scope = NonBlockingScope::enter();
        drop(passed);
    }

    /// The release thread's [`release_passed`](Self::release_passed). Returns whether that thread must call it again.
    pub fn release_in_background(&self, queue: &ProxyQueue) -> bool {
        if lock(&self.state).background_end.is_none() {
            return false;
        }
        let _guard = lock(&self.background_release);
        self.release_passed(queue);
        lock(&self.state).background_end.is_some()
    }

    /// Waits until the release thread has dropped the resources that it has taken off the list.
    pub fn wait_for_background_release(&self) {
        drop(lock(&self.background_release));
    }

    /// Records in `queue` the failures of the waits that are still on the list, each only once. `are_complete` says
    /// that all of these waits have returned to the program, so that a successful one can no longer fail.
    pub fn check_waits(&self, queue: &ProxyQueue, are_complete: bool) {
        let mut failed_peers = Vec::new();
        // Newest first: a failed wait also reports the earlier waits for its peer, which could otherwise fail later,
        // when that peer invalidates its signals.
        let mut first_error = None;
        for (_, resource) in lock(&self.state).resources.iter_mut().rev() {
            let Resource::SignalWait { counter, count } = resource else { continue };
            if let Err(error) = counter.check_wait(*count) {
                first_error = Some(error);
                if !failed_peers.contains(&counter.peer) {
                    failed_peers.push(counter.peer);
                }
            }
            if are_complete || failed_peers.contains(&counter.peer) {
                *count = 0;
            }
        }
        if let Some(error) = first_error {
            queue.record_peer_failure(error);
        }
    }

    /// Unblocks every wait on the list with `failure`.
    pub fn terminate_waits(&self, failure: &Failure) {
        let mut state = lock(&self.state);
        state.last_wait = None;
        for (_, resource) in &state.resources {
            if let Resource::SignalWait { counter, .. } = resource {
                counter.terminate(failure);
            }
        }
    }
}
