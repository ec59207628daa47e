//! The copies and signals that make up one round of a connected exchange.
//!
//! An *exchange* is a persistent set of sends and receives, such as a halo exchange. In each *round*, a rank packs its
//! messages for a *neighbor* (a peer) into a *slot*, one half of that neighbor's double receive buffer, and then
//! increments the neighbor's *signal*, a counter. The *proxy* is the host thread that performs the transfers that a GPU
//! stream cannot perform through a mapping.

use std::sync::Arc;

use ucs::Result;
use uct_core::MemoryType;
use uct_core::abi::Span;
use uct_core::provider::{GpuResource, ResourceRequest, RmaDescriptor, StreamCommand};

use super::connect::Neighbor;
use super::plan::Message;
use crate::memory::BounceBuffer;
use crate::stream::{OwnedSlice, PeerCheckCache, Recorder, RemoteSignal, SignalCounter, Task};
use crate::{Context, Proxy, Region, RemoteKey, deferred_free};

/// Records one phase of a round. Rounds are numbered from 1.
pub type Phase = fn(&ExchangeSchedule, &mut Recorder, u64);

/// The prepared copies and the channels of a connected exchange, which every round reuses.
pub struct ExchangeSchedule {
    pub gpu: Option<u32>,
    channels: Vec<Channel>,
    /// The copies that pack the sends, for even and for odd rounds.
    pack_plans: [CopyPlan; 2],
    /// The copies that unpack the receives, for even and for odd rounds.
    unpack_plans: [CopyPlan; 2],
    /// The bytes of GPU memory that a round sends through host memory.
    staged_send_bytes: usize,
    /// The bytes of GPU memory that a round receives through host memory.
    staged_receive_bytes: usize,
    /// Keeps the messages' regions and the local slots alive for the copy plans.
    _regions: Vec<Region>,
}

/// The connection to one neighbor.
pub(super) struct Channel {
    pub counter: Arc<SignalCounter>,
    /// `None` if the neighbor only sends, and has ended.
    pub remote_signal: Option<Arc<RemoteSignal>>,
    pub has_sends: bool,
    pub has_receives: bool,
    /// The length of one slot of messages to the neighbor.
    pub slot_len: usize,
    /// The key and the offset of the neighbor's two slots.
    pub remote_slots: Option<(RemoteKey, u64)>,
    /// Two slots in local host memory, if the packing copies cannot write the neighbor's slots directly.
    pub staging_slots: Option<BounceBuffer>,
    pub peer_check: PeerCheckCache,
}

impl Channel {
    /// Returns the address of the two slots that the packing copies write, and their memory type.
    fn get_pack_target(&self) -> Option<(usize, MemoryType)> {
        let (key, offset) = self.remote_slots.as_ref()?;
        match &self.staging_slots {
            Some(region) => Some((region.as_ptr() as usize, MemoryType::Host)),
            None => Some((key.direct()?.as_ptr() as usize + *offset as usize, key.memory())),
        }
    }

    /// Pins the host memory that streams on `gpu` access for this channel.
    fn pin_host_memory(&self, context: &Context, gpu: u32) -> Result<()> {
        self.counter.region().pin(gpu)?;
        if let Some(signal) = self.remote_signal.as_ref().filter(|signal| signal.is_direct) {
            signal.key.pin(context, gpu)?;
        }
        match (&self.staging_slots, &self.remote_slots) {
            (Some(region), _) => region.pin(gpu),
            (None, Some((key, _))) if key.memory() == MemoryType::Host => key.pin(context, gpu),
            _ => Ok(()),
        }
    }

    fn increment_signal(&self, recorder: &mut Recorder) {
        if let Some(signal) = &self.remote_signal {
            recorder.increment_signal(signal);
        }
    }
}

/// The list of copies that a [`StreamCommand::CopyPlan`] runs.
enum CopyPlan {
    /// The copies of an exchange without a GPU, which the calling thread runs.
    Host(Vec<RmaDescriptor>),
    /// The driver's plan, which is `None` only during `drop`, and the size of its descriptors.
    Gpu(Option<GpuResource>, usize),
}

impl CopyPlan {
    fn new(context: &Context, gpu: Option<u32>, descriptors: Vec<RmaDescriptor>) -> Result<Self> {
        let Some(gpu) = gpu else { return Ok(Self::Host(descriptors)) };
        let request = ResourceRequest::CopyPlan(Span::new(&descriptors));
        // SAFETY: `descriptors` is readable for the duration of the call.
        let plan = unsafe { context.require_accelerator()?.create_resource(gpu, request) }?;
        Ok(Self::Gpu(Some(plan), size_of_val(&descriptors[..])))
    }

    /// Returns the command that runs the plan. `self` must not move until the command has run.
    fn to_command(&self) -> StreamCommand {
        StreamCommand::CopyPlan(match self {
            Self::Host(descriptors) => std::ptr::from_ref(descriptors) as usize,
            Self::Gpu(plan, _) => plan.as_ref().expect("only `drop` takes the plan").handle,
        })
    }
}

impl Drop for CopyPlan {
    fn drop(&mut self) {
        // A GPU plan is pinned memory, and freeing that can wait for all GPU work.
        if let Self::Gpu(plan, len) = self {
            deferred_free::drop_or_defer(*len, plan.take());
        }
    }
}

/// Appends to each parity's list the copies that pack `messages` into that parity's slot. The two slots are adjacent,
/// starting at `slots_address`.
fn append_pack_copies(
    messages: &[Message],
    slots_address: usize,
    copies: &mut [Vec<RmaDescriptor>; 2],
) {
    let mut message_address = slots_address;
    for descriptors in copies {
        for message in messages {
            let mut packed_address = message_address;
            for rows in &message.row_sets {
                descriptors.push(
                    rows.to_pack_descriptor(message.region.as_ptr() as usize, packed_address),
                );
                packed_address += rows.total_len();
            }
            message_address += message.padded_len();
        }
    }
}

/// Turns a packing copy into the corresponding unpacking copy.
fn reverse_copy(descriptor: &mut RmaDescriptor) {
    std::mem::swap(&mut descriptor.local, &mut descriptor.remote);
    std::mem::swap(&mut descriptor.local_stride, &mut descriptor.remote_stride);
}

fn count_gpu_bytes(messages: &[Message]) -> usize {
    let on_gpu = messages.iter().filter(|message| message.region.gpu().is_some());
    on_gpu.map(|message| message.len).sum()
}

impl ExchangeSchedule {
    pub const SEND_PHASES: [Phase; 3] =
        [Self::wait_for_free_slots, Self::pack_sends, Self::send_slots];
    pub const RECEIVE_PHASES: [Phase; 3] =
        [Self::wait_for_arrivals, Self::unpack_receives, Self::acknowledge_slots];

    /// Builds the copy plans for `neighbors`, whose channels are in the same order, and pins the host memory in them.
    pub(super) fn new(
        context: &Context,
        gpu: Option<u32>,
        neighbors: &[Neighbor],
        channels: Vec<Channel>,
    ) -> Result<Self> {
        let (mut pack_copies, mut unpack_copies) =
            ([Vec::new(), Vec::new()], [Vec::new(), Vec::new()]);
        let (mut staged_send_bytes, mut staged_receive_bytes, mut regions) = (0, 0, Vec::new());
        for (Neighbor { messages, slots, .. }, channel) in std::iter::zip(neighbors, &channels) {
            if let Some((address, memory)) = channel.get_pack_target() {
                append_pack_copies(&messages.sends, address, &mut pack_copies);
                if memory == MemoryType::Host {
                    staged_send_bytes += count_gpu_bytes(&messages.sends);
                }
            }
            if let Some((region, offset)) = slots {
                append_pack_copies(
                    &messages.receives,
                    region.as_ptr() as usize + offset,
                    &mut unpack_copies,
                );
                if region.gpu().is_none() {
                    staged_receive_bytes += count_gpu_bytes(&messages.receives);
                }
                regions.push(region.clone());
            }
            let all_messages = messages.sends.iter().chain(&messages.receives);
            regions.extend(all_messages.map(|message| message.region.clone()));
        }
        unpack_copies.iter_mut().flatten().for_each(reverse_copy);
        if staged_send_bytes + staged_receive_bytes > 0 {
            context.require_staging()?;
        }
        if let Some(gpu) = gpu {
            for channel in &channels {
                channel.pin_host_memory(context, gpu)?;
            }
            for region in regions.iter().filter(|region| region.gpu().is_none()) {
                region.pin(gpu)?;
            }
        }
        let create_plans = |[even, odd]: [Vec<RmaDescriptor>; 2]| -> Result<_> {
            Ok([CopyPlan::new(context, gpu, even)?, CopyPlan::new(context, gpu, odd)?])
        };
        Ok(Self {
            gpu,
            channels,
            pack_plans: create_plans(pack_copies)?,
            unpack_plans: create_plans(unpack_copies)?,
            staged_send_bytes,
            staged_receive_bytes,
            _regions: regions,
        })
    }

    pub fn staged_bytes(&self) -> usize {
        self.staged_send_bytes + self.staged_receive_bytes
    }

    /// Fails if a neighbor that this rank sends to has ended.
    pub fn check_receivers(&self, proxy: &Proxy) -> Result<()> {
        let mut receivers = self.channels.iter().filter(|channel| channel.has_sends);
        receivers
            .try_for_each(|channel| proxy.check_peer(channel.counter.peer, &channel.peer_check))
    }

    /// Waits until each neighbor that only receives has acknowledged the round that last used this round's slot.
    fn wait_for_free_slots(&self, recorder: &mut Recorder, round: u64) {
        for channel in self.channels.iter().filter(|channel| !channel.has_receives) {
            channel.counter.set_expected_count(round);
            if round > 2 {
                recorder.wait_signal(&channel.counter, round - 2);
            }
        }
    }

    fn pack_sends(&self, recorder: &mut Recorder, round: u64) {
        recorder.add_command(self.pack_plans[round as usize % 2].to_command());
        recorder.add_staged_bytes(self.staged_send_bytes);
    }

    /// Forwards the staged slots to their neighbors, and signals each neighbor that this rank sends to.
    fn send_slots(&self, recorder: &mut Recorder, round: u64) {
        for channel in self.channels.iter().filter(|channel| channel.has_sends) {
            if let (Some(region), Some((key, slots_offset))) =
                (&channel.staging_slots, &channel.remote_slots)
            {
                let len = channel.slot_len;
                let source = OwnedSlice {
                    region: Region::clone(region),
                    start: round as usize % 2 * len,
                    len,
                };
                let offset = slots_offset + source.start as u64;
                if let Some(base) = key.direct() {
                    let to = base.as_ptr() as usize + offset as usize;
                    recorder.add_command(StreamCommand::Copy { to, from: source.address(), len });
                } else {
                    recorder.add_task(Task::Put { source, key: key.clone(), offset });
                }
            }
            channel.increment_signal(recorder);
        }
    }

    fn wait_for_arrivals(&self, recorder: &mut Recorder, round: u64) {
        for channel in self.channels.iter().filter(|channel| channel.has_receives) {
            recorder.wait_signal(&channel.counter, round);
        }
    }

    fn unpack_receives(&self, recorder: &mut Recorder, round: u64) {
        recorder.add_command(self.unpack_plans[round as usize % 2].to_command());
        recorder.add_staged_bytes(self.staged_receive_bytes);
    }

    /// Tells each neighbor that gets no message from this rank that its slot is free again.
    fn acknowledge_slots(&self, recorder: &mut Recorder, _round: u64) {
        for channel in self.channels.iter().filter(|channel| !channel.has_sends) {
            channel.increment_signal(recorder);
        }
    }
}
