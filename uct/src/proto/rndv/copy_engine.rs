//! The GPU copies between an operation's buffer and the staging memory of its pipeline fragments.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, VecDeque};

use ucs::{Error, Result};
use uct_core::Direction;
use uct_core::provider::{Accelerator, GpuResource, ResourceRequest, Stream, StreamCommand};

use super::pipeline;
use crate::Region;
use crate::engine::State;
use crate::memory::Backing;

struct Event {
    gpu: u32,
    resource: GpuResource,
}

struct RunningCopy {
    fragment: u32,
    event: Event,
    /// Keeps a region that a peer has named registered during the copy.
    _region: Option<Region>,
}

#[derive(Default)]
pub struct CopyEngine {
    /// Oldest first.
    running: VecDeque<RunningCopy>,
    free_events: Vec<Event>,
    /// One stream per GPU and [`Direction`].
    streams: HashMap<(u32, usize), GpuResource>,
}

impl CopyEngine {
    #[inline]
    pub fn is_running(&self) -> bool {
        !self.running.is_empty()
    }

    fn acquire_event(&mut self, accelerator: &dyn Accelerator, gpu: u32) -> Result<Event> {
        Ok(match self.free_events.iter().rposition(|event| event.gpu == gpu) {
            Some(position) => self.free_events.swap_remove(position),
            None => Event {
                gpu,
                // SAFETY: an event request refers to no memory.
                resource: unsafe { accelerator.create_resource(gpu, ResourceRequest::Event) }?,
            },
        })
    }

    fn get_stream(
        &mut self,
        accelerator: &dyn Accelerator,
        gpu: u32,
        direction: Direction,
    ) -> Result<Stream> {
        let stream = match self.streams.entry((gpu, direction as usize)) {
            Entry::Occupied(stream) => stream.into_mut(),
            Entry::Vacant(slot) => {
                // SAFETY: a stream request refers to no memory.
                slot.insert(unsafe { accelerator.create_resource(gpu, ResourceRequest::Stream) }?)
            }
        };
        Ok(Stream { device: gpu, handle: stream.handle })
    }
}

/// Queues the copy of a fragment. If that fails, the fragment fails.
pub(super) fn start_copy(state: &mut State, fragment: u32) {
    if let Err(error) = enqueue_copy(state, fragment) {
        pipeline::handle_copied(state, fragment, Err(error));
    }
}

fn enqueue_copy(state: &mut State, index: u32) -> Result<()> {
    let (accelerator, engine) =
        (state.context.require_accelerator()?, &mut state.fragments.copy_engine);
    let fragment = &mut state.fragments.table[index as usize];
    let stream = engine.get_stream(accelerator, fragment.gpu, fragment.direction)?;
    let buffer = &state.requests[fragment.job.token.index()].buffer;
    let deregistered =
        || Error::invalid("the region", "it was deregistered during a peer's put or get");
    let _region = match &buffer.backing {
        Backing::Exposed(region) => Some(region.upgrade().ok_or_else(deregistered)?),
        _ => None,
    };
    let (local, staging) =
        (buffer.address + fragment.job.range.start, fragment.get_staging_address(buffer));
    let (from, to) =
        if fragment.direction == Direction::Put { (local, staging) } else { (staging, local) };
    let event = engine.acquire_event(accelerator, fragment.gpu)?;
    let copy = StreamCommand::Copy { to, from, len: fragment.job.range.len() };
    // SAFETY: the fragment keeps its staging memory and its operation, and so both ranges, until the event completes.
    unsafe {
        accelerator.enqueue(stream, &[copy, StreamCommand::RecordEvent(event.resource.handle)])
    }?;
    fragment.is_busy = true;
    engine.running.push_back(RunningCopy { fragment: index, event, _region });
    Ok(())
}

/// Continues the fragments whose copies have ended. Returns whether there were any.
pub fn poll_copies(state: &mut State) -> bool {
    let mut has_progressed = false;
    while let Some(RunningCopy { event: Event { gpu, resource }, .. }) =
        state.fragments.copy_engine.running.front()
    {
        // SAFETY: the running copy keeps its event.
        let query = |accelerator: &dyn Accelerator| unsafe {
            accelerator.query_event(*gpu, resource.handle)
        };
        let (is_done, engine) =
            (state.context.require_accelerator().and_then(query), &mut state.fragments.copy_engine);
        let Some(RunningCopy { fragment, event, .. }) =
            engine.running.pop_front_if(|_| is_done != Ok(false))
        else {
            break;
        };
        engine.free_events.push(event);
        pipeline::handle_copied(state, fragment, is_done.map(drop));
        has_progressed = true;
    }
    has_progressed
}

/// Returns whether a copy is running for an operation whose index `filter` accepts.
pub fn is_copying(state: &State, filter: impl Fn(u32) -> bool) -> bool {
    let mut running = state.fragments.copy_engine.running.iter();
    running.any(|copy| filter(state.fragments.table[copy.fragment as usize].job.token.index()))
}

/// Waits for the running copies of the operation `index`. Returns whether there were any.
pub fn wait_for_request(state: &mut State, index: u32) -> bool {
    let had_copies = is_copying(state, |other| other == index);
    while is_copying(state, |other| other == index) {
        poll_copies(state);
        std::thread::yield_now();
    }
    had_copies
}

/// Waits for all running copies, which access memory that is about to be freed.
pub fn wait_for_all(state: &mut State) {
    while state.fragments.has_running_copies() {
        poll_copies(state);
        std::thread::yield_now();
    }
}
