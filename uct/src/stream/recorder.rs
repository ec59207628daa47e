//! Collects what one call queues: commands for the stream, and batches of tasks for the proxy. Recording cannot fail.
//!
//! The *proxy* is a host thread that performs transfers on behalf of GPU streams. A stream reports how far it has run
//! by writing a sequence number to its *doorbell*, a word in pinned host memory. The proxy then starts the batch with
//! that number, and stores the number in the *completion counter* when it has finished. A stream's *in-flight list*
//! retains the memory of queued operations until the stream has *passed*, that is executed, them. A region's *owner* is
//! the program's object that keeps its memory valid. A signal is *direct* if the stream writes the peer's counter
//! through a mapping.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use uct_core::provider::StreamCommand;

use super::in_flight::Resource;
use super::proxy::Task;
use super::proxy_queue::{ProxyQueue, StreamPosition, TaskBatch};
use super::signal::{RemoteSignal, SignalCounter, WAIT_WORD_OFFSET};
use crate::{Peer, Region};

/// The doorbell is written at least once for this many retained resources, so that they can be released.
const MAX_RESOURCES_PER_DOORBELL: usize = 64;
/// A stream that is more than this many doorbells ahead of the proxy waits for the proxy.
const MAX_DOORBELL_LEAD: u64 = 4096;

/// The commands, tasks and resources of one stream's current call, and the stream's sequence numbers.
pub struct Recorder {
    pub(super) queue: Arc<ProxyQueue>,
    pub(super) commands: Vec<StreamCommand>,
    pub(super) batches: Vec<TaskBatch>,
    /// The peers that the recorded commands wait for.
    pub(super) awaited_peers: Vec<Peer>,
    /// The tasks of the next batch.
    tasks: Vec<Task>,
    /// The resources of the current call.
    resources: Vec<Resource>,
    /// Whether one of `resources` is a region with an owner, which is to be released as early as possible.
    has_owned_region: bool,
    resources_since_doorbell: usize,
    /// The last doorbell and the last batch that have been recorded.
    position: StreamPosition,
}

impl Recorder {
    pub(super) fn new(queue: Arc<ProxyQueue>) -> Self {
        Self {
            queue,
            commands: Vec::new(),
            batches: Vec::new(),
            awaited_peers: Vec::new(),
            tasks: Vec::new(),
            resources: Vec::new(),
            has_owned_region: false,
            resources_since_doorbell: 0,
            position: StreamPosition::default(),
        }
    }

    pub fn add_command(&mut self, command: StreamCommand) {
        self.commands.push(command);
    }

    /// Adds a copy of at most `max_len` bytes, which reads its addresses and length from the descriptor with this index
    /// when it runs. The proxy writes that descriptor beforehand.
    pub(super) fn add_indirect_copy(&mut self, descriptor_index: usize, max_len: usize) {
        let descriptor = self.queue.get_descriptor_address(descriptor_index);
        self.add_command(StreamCommand::IndirectCopy { descriptor, max_len });
    }

    /// Adds a task to the next batch.
    pub fn add_task(&mut self, task: Task) {
        self.tasks.push(task);
    }

    /// Keeps `resource` alive until the stream has passed the current call.
    pub fn retain(&mut self, resource: Arc<dyn Send + Sync>) {
        self.resources.push(Resource::Shared(resource));
    }

    /// Keeps `region` alive until the stream has passed the current call.
    pub fn retain_region(&mut self, region: &Region) {
        self.has_owned_region |= region.has_owner();
        self.resources.push(Resource::Region(region.clone()));
    }

    pub fn add_staged_bytes(&self, len: usize) {
        self.queue.add_staged_bytes(len);
    }

    /// Increments `signal` after the commands and tasks so far. A direct signal must be accessible to the stream.
    pub fn increment_signal(&mut self, signal: &RemoteSignal) {
        let value = signal.queued_count.fetch_add(1, Ordering::Relaxed) + 1;
        if let Some(count_address) = signal.get_direct_address() {
            for address in [count_address, count_address + WAIT_WORD_OFFSET] {
                self.add_command(StreamCommand::WriteValue { address, value });
            }
        } else {
            self.add_task(Task::Signal { key: signal.key.clone(), offset: signal.offset });
        }
    }

    /// Makes the stream wait until `counter` reaches `count`. The counter must be accessible to the stream.
    pub fn wait_signal(&mut self, counter: &Arc<SignalCounter>, count: u64) {
        let address = counter.address() + WAIT_WORD_OFFSET;
        self.add_command(StreamCommand::WaitValue { address, value: count });
        self.resources.push(Resource::SignalWait { counter: counter.clone(), count });
        self.awaited_peers.push(counter.peer);
    }

    /// Ends the current batch, if it has tasks. The proxy starts them when the stream reaches this point. With
    /// `should_wait`, the stream then waits until they complete.
    pub fn end_batch(&mut self, should_wait: bool) {
        if self.tasks.is_empty() {
            return;
        }
        let completion_counter = self.queue.completion_counter();
        let lead =
            self.position.doorbell.saturating_sub(completion_counter.load(Ordering::Relaxed));
        let address = completion_counter.as_ptr() as usize;
        let (sequence, tasks) = (self.ring_doorbell(), std::mem::take(&mut self.tasks));
        if should_wait || lead > MAX_DOORBELL_LEAD {
            self.add_command(StreamCommand::WaitValue { address, value: sequence });
            self.awaited_peers.extend(tasks.iter().map(Task::peer));
        }
        self.batches.push(TaskBatch { sequence, tasks });
        self.position.batch = sequence;
    }

    /// Adds a write of the next sequence number to the doorbell, and returns that number.
    pub(super) fn ring_doorbell(&mut self) -> u64 {
        self.position.doorbell += 1;
        self.resources_since_doorbell = 0;
        let (address, value) = (self.queue.doorbell().as_ptr() as usize, self.position.doorbell);
        self.add_command(StreamCommand::WriteValue { address, value });
        value
    }

    /// Ends the call and moves its resources to the in-flight list. Returns whether they include a region with an
    /// owner, in which case a doorbell follows the call.
    pub(super) fn end_call(&mut self, is_on_gpu: bool) -> bool {
        self.end_batch(false);
        self.resources_since_doorbell += self.resources.len();
        let end = StreamPosition { doorbell: self.position.doorbell + 1, ..self.position };
        let has_gpu_wait = is_on_gpu && !self.awaited_peers.is_empty();
        self.queue.in_flight.append(self.resources.drain(..), end, has_gpu_wait);
        let has_owned_region = std::mem::take(&mut self.has_owned_region);
        if has_owned_region || self.resources_since_doorbell >= MAX_RESOURCES_PER_DOORBELL {
            self.ring_doorbell();
        }
        has_owned_region
    }

    /// Returns whether all work before the last doorbell has completed.
    pub(super) fn has_passed_last_doorbell(&self) -> bool {
        self.queue.has_passed(self.position)
    }

    /// Returns whether work has been queued since the last doorbell, so that its completion cannot be observed yet.
    pub(super) fn needs_doorbell(&self) -> bool {
        let end = self.queue.in_flight.get_end_position();
        end.is_some_and(|end| end.doorbell > self.position.doorbell)
    }
}
