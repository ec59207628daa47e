//! Collects the messages of an exchange, allocates its receive slots, and sends each neighbor a setup message.
//!
//! An *exchange* is a persistent set of sends and receives, such as a halo exchange. In each *round*, a rank packs its
//! messages for a *neighbor* (a peer) into a *slot*, one half of that neighbor's double receive buffer, and then
//! increments the neighbor's *signal*, a counter. The *proxy* is the host thread that performs the transfers that a GPU
//! stream cannot perform through a mapping.

use std::collections::BTreeMap;
use std::sync::Arc;

use ucs::{Error, Result};
use uct_core::{Access, OpError};

use super::connect::{Neighbor, PendingExchange, SetupMessage};
use super::part::RowSet;
use super::{Exchange, Part, State, format_error_subject};
use crate::stream::SignalCounter;
use crate::{Failure, Peer, Proxy, Region};

/// The maximum number of messages to or from one peer, which keeps a setup message within its size limit.
const MAX_MESSAGES: usize = 1024;
/// The exclusive limit of a message's length, which keeps the sum over all messages from overflowing.
const MAX_MESSAGE_LEN: usize = 1 << 40;
/// The alignment of messages in a slot, so that the copy kernel can use vector loads.
const ALIGNMENT: usize = 64;

/// Collects the sends and receives of an [`Exchange`]. A send and a receive match by tag, and those with the same tag
/// match in the order in which they were added.
#[doc(alias = "builder")]
pub struct ExchangePlan {
    id: u32,
    gpu: Option<u32>,
    neighbors: BTreeMap<Peer, NeighborMessages>,
    proxy: Proxy,
}

/// The messages between this rank and one neighbor, each list sorted by tag.
#[derive(Default)]
pub(super) struct NeighborMessages {
    pub sends: Vec<Message>,
    pub receives: Vec<Message>,
}

/// One send or receive of `len` bytes, which `row_sets` locate in `region`.
pub(super) struct Message {
    tag: u32,
    pub len: usize,
    pub region: Region,
    pub row_sets: Vec<RowSet>,
}

impl Message {
    /// Returns how many bytes the message occupies in a slot.
    pub fn padded_len(&self) -> usize {
        self.len.next_multiple_of(ALIGNMENT)
    }
}

/// Returns the length of a slot that holds `messages`.
pub(super) fn get_slot_len(messages: &[Message]) -> usize {
    messages.iter().map(Message::padded_len).sum()
}

/// Returns the tag and the length of each message.
pub(super) fn list_signatures(messages: &[Message]) -> Vec<(u32, usize)> {
    messages.iter().map(|message| (message.tag, message.len)).collect()
}

impl ExchangePlan {
    pub(crate) fn new(proxy: &Proxy, id: u32) -> Self {
        Self { id, gpu: None, neighbors: BTreeMap::new(), proxy: proxy.clone() }
    }

    /// Adds a message to `peer`, which may be this rank.
    pub fn send(&mut self, peer: Peer, tag: u32, source: impl Into<Part>) -> Result<&mut Self> {
        self.add_message(peer, tag, source.into(), false)
    }

    /// Adds a message from `peer`.
    pub fn receive(&mut self, peer: Peer, tag: u32, target: impl Into<Part>) -> Result<&mut Self> {
        self.add_message(peer, tag, target.into(), true)
    }

    /// Makes the exchange run on streams of GPU `gpu`, as any message in that GPU's memory does. Messages in host memory
    /// are then pinned. Otherwise the exchange runs on the host stream.
    pub fn on_gpu(&mut self, gpu: u32) -> Result<&mut Self> {
        let current_gpu = *self.gpu.get_or_insert(gpu);
        if current_gpu != gpu {
            let reason = format_args!("it cannot be on both GPU {current_gpu} and GPU {gpu}");
            return Err(Error::invalid(format_error_subject(self.id), reason));
        }
        Ok(self)
    }

    fn add_message(
        &mut self,
        peer: Peer,
        tag: u32,
        part: Part,
        is_receive: bool,
    ) -> Result<&mut Self> {
        let (id, Part { region, row_sets }) = (self.id, part);
        let make_failure = |cause: Failure| {
            Failure::new(
                cause.code(),
                format_args!("{}, tag {tag}: {cause}", format_error_subject(id)),
            )
        };
        let row_sets = row_sets.map_err(make_failure)?;
        let len = row_sets
            .iter()
            .try_fold(0_usize, |len, rows| len.checked_add(rows.total_len()))
            .filter(|&len| len < MAX_MESSAGE_LEN)
            .ok_or_else(|| {
                make_failure(
                    OpError::TooLarge
                        .record_arguments(format_args!(
                            "a message must be shorter than {MAX_MESSAGE_LEN} bytes"
                        ))
                        .into(),
                )
            })?;
        region.slice(..0).check(is_receive).map_err(|code| make_failure(code.into()))?;
        if let Some(gpu) = region.gpu() {
            self.on_gpu(gpu)?;
        }
        let NeighborMessages { sends, receives } = self.neighbors.entry(peer).or_default();
        let messages = if is_receive { receives } else { sends };
        if messages.len() == MAX_MESSAGES {
            let reason =
                format_args!("more than {MAX_MESSAGES} messages in one direction with {peer:?}");
            return Err(Error::invalid(format_error_subject(id), reason));
        }
        let index = messages.partition_point(|message| message.tag <= tag);
        messages.insert(index, Message { tag, len, region, row_sets });
        Ok(self)
    }

    /// Allocates the receive buffers and sends the setup messages, without waiting for the neighbors.
    pub fn build(self) -> Result<Exchange> {
        let (id, proxy) = (self.id, self.proxy.clone());
        let pending =
            self.send_setup().map_err(|error| error.with_context(format_error_subject(id)))?;
        let state = State::Connecting(Box::new(pending));
        Ok(Exchange { id, state, round: 0, is_round_active: false, proxy })
    }

    fn send_setup(self) -> Result<PendingExchange> {
        let (all_slots, Self { id, gpu, neighbors: messages_by_peer, proxy }) =
            (self.allocate_slots()?, self);
        let signal_len = messages_by_peer.len() * SignalCounter::LEN;
        let signal_region = proxy.context().allocate(signal_len, Access::REMOTE_ATOMIC)?;
        let mut neighbors = Vec::new();
        for ((peer, messages), slots) in std::iter::zip(messages_by_peer, all_slots) {
            let signal_offset = neighbors.len() * SignalCounter::LEN;
            let peer_name = proxy.get_peer_name(peer);
            let counter =
                Arc::new(SignalCounter::new(&signal_region, signal_offset, peer, peer_name));
            proxy.register_counter(&counter);
            let setup = SetupMessage {
                sends: list_signatures(&messages.sends),
                receives: list_signatures(&messages.receives),
                signal: (signal_region.key().into(), signal_offset as u64),
                slots: slots.as_ref().map(|(region, offset)| (region.key().into(), *offset as u64)),
            };
            let setup_receive = Some(proxy.send_exchange_setup(peer, id, &setup)?);
            neighbors.push(Neighbor {
                peer,
                messages,
                counter,
                slots,
                setup_receive,
                remote_setup: None,
            });
        }
        Ok(PendingExchange { gpu, neighbors })
    }

    /// Allocates two receive slots for each neighbor that sends data: on the GPU if that neighbor can map GPU memory,
    /// and else in host memory. Returns the region and the offset of each neighbor's slots.
    fn allocate_slots(&self) -> Result<Vec<Option<(Region, usize)>>> {
        let (mut host_len, mut gpu_len, mut locations) = (0, 0, Vec::new());
        for (&peer, messages) in &self.neighbors {
            let is_on_gpu = self.gpu.is_some() && self.proxy.can_map_gpu_memory(peer)?;
            let total_len = if is_on_gpu { &mut gpu_len } else { &mut host_len };
            let len = 2 * get_slot_len(&messages.receives);
            locations.push((len > 0).then_some((is_on_gpu, *total_len)));
            *total_len += len;
        }
        let pool = self.proxy.get_bounce_pool();
        let host_region = (host_len > 0)
            .then(|| pool.allocate_exported(None, host_len, Access::REMOTE_WRITE))
            .transpose()?;
        // Remote read access is needed because a NIC flushes its writes to GPU memory with a read.
        let gpu_access = Access::REMOTE_WRITE | Access::REMOTE_READ;
        let gpu = self.gpu.filter(|_| gpu_len > 0);
        let gpu_region =
            gpu.map(|gpu| pool.allocate_exported(Some(gpu), gpu_len, gpu_access)).transpose()?;
        let resolve = |(is_on_gpu, offset)| {
            Some((if is_on_gpu { gpu_region.clone() } else { host_region.clone() }?, offset))
        };
        Ok(locations.into_iter().map(|location| location.and_then(resolve)).collect())
    }
}

impl std::fmt::Debug for ExchangePlan {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "ExchangePlan({}, {} neighbors)", self.id, self.neighbors.len())
    }
}
