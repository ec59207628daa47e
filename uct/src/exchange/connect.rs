//! Connects an exchange: receives each neighbor's setup message, validates it, and opens the keys in it.
//!
//! An *exchange* is a persistent set of sends and receives, such as a halo exchange. In each *round*, a rank packs its
//! messages for a *neighbor* (a peer) into a *slot*, one half of that neighbor's double receive buffer, and then
//! increments the neighbor's *signal*, a counter. The *proxy* is the host thread that performs the transfers that a GPU
//! stream cannot perform through a mapping.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use ucs::{Error, Result};
use uct_core::{Direction, MemoryType};

use super::plan::{NeighborMessages, get_slot_len, list_signatures};
use super::schedule::{Channel, ExchangeSchedule};
use crate::memory::BounceBuffer;
use crate::stream::{PeerCheckCache, ProxyTag, SignalCounter};
use crate::{Peer, Proxy, Region, RemoteKey, Request};

/// What a rank sends to each neighbor when it builds an exchange.
#[derive(Serialize, Deserialize)]
pub(super) struct SetupMessage {
    /// The tag and the length of each message to the neighbor.
    pub sends: Vec<(u32, usize)>,
    /// The tag and the length of each message from the neighbor.
    pub receives: Vec<(u32, usize)>,
    /// The packed key and the offset of the signal that the neighbor increments.
    pub signal: (Vec<u8>, u64),
    /// The packed key and the offset of the two slots that the neighbor fills.
    pub slots: Option<(Vec<u8>, u64)>,
}

/// An exchange that has sent its setup messages.
pub(super) struct PendingExchange {
    pub gpu: Option<u32>,
    pub neighbors: Vec<Neighbor>,
}

/// The local side of an exchange with one peer, until it is connected.
pub(super) struct Neighbor {
    pub peer: Peer,
    pub messages: NeighborMessages,
    /// Counts the neighbor's rounds that have arrived. If it sends nothing, counts the rounds that it has unpacked.
    pub counter: Arc<SignalCounter>,
    /// The region and the offset of the two local slots that the neighbor fills.
    pub slots: Option<(Region, usize)>,
    /// The posted receive of the neighbor's setup message, until it completes.
    pub setup_receive: Option<Request>,
    pub remote_setup: Option<SetupMessage>,
}

impl PendingExchange {
    /// Waits for all neighbors and builds the schedule. It can be called again after a timeout.
    pub fn connect(
        &mut self,
        proxy: &Proxy,
        timeout: Option<Duration>,
    ) -> Result<ExchangeSchedule> {
        let open_channel =
            |neighbor: &mut Neighbor| neighbor.open_channel(proxy, self.gpu, timeout);
        let channels = self.neighbors.iter_mut().map(open_channel).collect::<Result<_>>()?;
        ExchangeSchedule::new(proxy.context(), self.gpu, &self.neighbors, channels)
    }
}

impl Neighbor {
    /// Waits for the neighbor's setup message, and checks that its messages match the local ones.
    fn receive_setup(&mut self, proxy: &Proxy, timeout: Option<Duration>) -> Result<&SetupMessage> {
        if self.remote_setup.is_none() {
            let done =
                proxy.wait_for_peer(self.peer, "it to build its side", timeout, |worker| {
                    let request = self.setup_receive.take_if(|request| worker.is_done(request));
                    Ok(request.map(|request| worker.wait(request)).transpose()?)
                })?;
            self.remote_setup = Some(ProxyTag::decode_value(done.bytes())?);
        }
        let remote = self.remote_setup.as_ref().expect("the setup message has been received");
        let NeighborMessages { sends, receives } = &self.messages;
        for (direction, sends, receives) in [
            ("to", &list_signatures(sends), &remote.receives),
            ("from", &remote.sends, &list_signatures(receives)),
        ] {
            if let Some(mismatch) = find_mismatch(sends, receives) {
                let subject =
                    format_args!("the messages {direction} {}", proxy.get_peer_name(self.peer));
                return Err(Error::invalid(subject, mismatch));
            }
        }
        Ok(remote)
    }

    fn open_channel(
        &mut self,
        proxy: &Proxy,
        gpu: Option<u32>,
        timeout: Option<Duration>,
    ) -> Result<Channel> {
        let (peer, slots_len) = (self.peer, 2 * get_slot_len(&self.messages.sends));
        let has_sends = !self.messages.sends.is_empty();
        let SetupMessage { signal: (signal_key, signal_offset), slots, .. } =
            self.receive_setup(proxy, timeout)?;
        let remote_slots = (slots_len > 0)
            .then(|| open_slots(proxy, peer, slots.as_ref(), slots_len, timeout))
            .transpose()?;
        let slots_key = remote_slots.as_ref().map(|(key, _)| key);
        let is_data_proxied = slots_key.is_some_and(|key| key.direct().is_none());
        let remote_signal = match proxy.unpack_key(peer, signal_key, timeout) {
            // A neighbor that only sends may have sent its rounds and exited already.
            Err(_) if !has_sends && proxy.with_worker(|worker| worker.check(peer)).is_err() => None,
            key => Some(proxy.open_remote_signal(&key?, *signal_offset, is_data_proxied)?),
        };
        let are_slots_on_gpu = slots_key.is_some_and(|key| key.memory() == MemoryType::Gpu);
        let current_gpu = proxy.context().current_gpu();
        if let Some(gpu) = gpu.filter(|&gpu| are_slots_on_gpu && gpu != current_gpu) {
            let reason = format_args!("this thread's current GPU is {current_gpu}");
            return Err(Error::invalid(format_args!("connecting on GPU {gpu}"), reason));
        }
        let needs_staging = is_data_proxied || are_slots_on_gpu && gpu.is_none();
        Ok(Channel {
            counter: self.counter.clone(),
            remote_signal,
            has_sends,
            has_receives: !self.messages.receives.is_empty(),
            slot_len: slots_len / 2,
            remote_slots,
            staging_slots: needs_staging
                .then(|| acquire_staging_slots(proxy, slots_len))
                .transpose()?,
            peer_check: PeerCheckCache::default(),
        })
    }
}

/// Returns a host buffer whose first `len` bytes are zero, because a slot is sent with the padding between its messages.
fn acquire_staging_slots(proxy: &Proxy, len: usize) -> Result<BounceBuffer> {
    let buffer = proxy.get_bounce_pool().acquire_host(len, false)?;
    // SAFETY: `buffer` is writable host memory of at least `len` bytes, which nothing else accesses yet.
    unsafe { buffer.as_ptr().write_bytes(0, len) };
    Ok(buffer)
}

/// Unpacks the key of a neighbor's slots, and checks that `len` bytes can be put at their offset.
fn open_slots(
    proxy: &Proxy,
    peer: Peer,
    slots: Option<&(Vec<u8>, u64)>,
    len: usize,
    timeout: Option<Duration>,
) -> Result<(RemoteKey, u64)> {
    if let Some((packed_key, offset)) = slots {
        let key = proxy.unpack_key(peer, packed_key, timeout)?;
        if key.at(*offset).check(Direction::Put, len as u64).is_ok() {
            return Ok((key, *offset));
        }
    }
    let subject = format_args!("receive slots of {}", proxy.get_peer_name(peer));
    Err(Error::invalid(subject, format_args!("expected {len} writable bytes")))
}

/// Describes the first difference between two lists of tags and lengths, which are sorted by tag.
fn find_mismatch(sends: &[(u32, usize)], receives: &[(u32, usize)]) -> Option<String> {
    let index = (0..sends.len().max(receives.len()))
        .find(|&index| sends.get(index) != receives.get(index))?;
    Some(match (sends.get(index), receives.get(index)) {
        (Some((tag, send_len)), Some((receive_tag, receive_len))) if tag == receive_tag => {
            format!("tag {tag} is sent with {send_len} bytes and received with {receive_len}")
        }
        (Some((tag, _)), receive) if receive.is_none_or(|(receive_tag, _)| tag < receive_tag) => {
            format!("tag {tag} is sent and not received")
        }
        _ => format!("tag {} is received and not sent", receives[index].0),
    })
}
