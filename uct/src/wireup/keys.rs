//! Imports a peer's remote keys, each on the lane that reaches its region.
//!
//! A *lane* is one transport endpoint of a connection, as in UCP. The *message lane* carries active messages, and
//! further lanes map GPU memory. GPU memory that no lane reaches is *staged* through host bounce buffers.

use std::collections::HashMap;

use ucs::{Error, Result};
use uct_core::{Direction, MemoryType};

use super::handshake;
use super::routes::{Purpose, find_routes, format_rejections};
use crate::connection::{Lane, MESSAGE_LANE};
use crate::engine::Engine;
use crate::memory::{ImportedKey, KEY_FORMAT, PackedKey, WeakRemoteKey};
use crate::{Peer, RemoteKey};

/// How many of a peer's bounce buffers stay mapped.
const MAX_BOUNCE_BUFFER_KEYS: usize = 64;

/// The keys to a peer's GPU memory that the rendezvous protocols reuse, by region id and local GPU.
#[derive(Default)]
pub struct KeyCache {
    /// The keys that the program has unpacked, and so keeps mapped.
    unpacked: HashMap<(u64, u32), WeakRemoteKey>,
    bounce_buffers: HashMap<(u64, u32), RemoteKey>,
}

/// Unpacks a key for the program. Returns `None` if the peer has yet to connect, or to hand something over.
pub fn try_unpack(engine: &mut Engine, peer: Peer, packed_key: &[u8]) -> Result<Option<RemoteKey>> {
    handshake::connect(engine, peer)?;
    let packed = decode_key(engine, peer, packed_key)?;
    let gpu = (packed.memory == MemoryType::Gpu).then(|| engine.state.context.current_gpu());
    let Some(key) = open_key(engine, peer, packed, gpu)? else { return Ok(None) };
    let connection = &mut engine.state.connections[peer];
    if let Some(reason) = key.why_staged().filter(|_| !connection.policy.staging) {
        return Err(Error::unavailable("the peer's GPU memory", reason)
            .with_hint("UCT_STAGING=yes stages it"));
    }
    if let Some(gpu) = key.imported().and_then(|imported| imported.gpu) {
        engine.state.context.record_gpu_use(gpu);
        let unpacked = &mut connection.keys.unpacked;
        if unpacked.len() == unpacked.capacity() {
            unpacked.retain(|_, key| key.is_live());
            unpacked.reserve(unpacked.len());
        }
        let entry = unpacked.entry((key.region_id(), gpu)).or_insert_with(|| key.downgrade());
        if !entry.is_live() {
            *entry = key.downgrade();
        }
    }
    Ok(Some(key))
}

/// Opens the key in an RTS, for a get into memory of `target_gpu` or of the host.
///
/// A mapping of the sender's GPU memory can be closed only by an explicit call of the program, and keeps the sender's
/// allocation alive until then. Unless `must_map`, a get therefore uses only a NIC, or a key that the program holds.
pub fn open_rendezvous_key(
    engine: &mut Engine,
    peer: Peer,
    packed_key: &[u8],
    target_gpu: Option<u32>,
    must_map: bool,
) -> Result<Option<RemoteKey>> {
    let packed = decode_key(engine, peer, packed_key)?;
    if packed.memory == MemoryType::Host {
        return open_key(engine, peer, packed, None);
    }
    let gpu = target_gpu.unwrap_or_else(|| engine.state.context.current_gpu());
    let unpacked = engine.state.connections[peer].keys.unpacked.get(&(packed.region_id, gpu));
    match unpacked.and_then(WeakRemoteKey::upgrade) {
        None => open_key(engine, peer, packed, must_map.then_some(gpu)),
        key => Ok(key),
    }
}

/// Maps one of the peer's bounce buffers on `gpu`.
pub fn open_bounce_buffer_key(
    engine: &mut Engine,
    peer: Peer,
    packed_key: &[u8],
    gpu: u32,
) -> Result<Option<RemoteKey>> {
    let packed = decode_key(engine, peer, packed_key)?;
    let id = (packed.region_id, gpu);
    if let Some(key) = engine.state.connections[peer].keys.bounce_buffers.get(&id) {
        return Ok(Some(key.clone()));
    }
    let key = open_key(engine, peer, packed, Some(gpu))?;
    let cache = &mut engine.state.connections[peer].keys.bounce_buffers;
    if let Some(key) = key.as_ref().filter(|_| cache.len() < MAX_BOUNCE_BUFFER_KEYS) {
        cache.insert(id, key.clone());
    }
    Ok(key)
}

fn decode_key(engine: &Engine, peer: Peer, packed_key: &[u8]) -> Result<PackedKey> {
    let (key, connection) =
        (KEY_FORMAT.decode::<PackedKey>(packed_key)?, &engine.state.connections[peer]);
    if key.context_id != connection.wireup.address.context_id {
        let cause = format_args!(
            "it does not belong to {}, or belongs to an earlier incarnation of it",
            connection.name
        );
        return Err(Error::invalid(KEY_FORMAT.name, cause));
    }
    Ok(key)
}

/// Imports a key. GPU memory is mapped on `gpu` if that is given, and otherwise reached only by the message lane.
fn open_key(
    engine: &mut Engine,
    peer: Peer,
    packed: PackedKey,
    gpu: Option<u32>,
) -> Result<Option<RemoteKey>> {
    if !engine.state.connections[peer].is_open() {
        return Ok(None);
    }
    let imported = match (packed.memory, gpu) {
        (MemoryType::Gpu, Some(gpu)) => get_gpu_lane(engine, peer, gpu, &packed)
            .and_then(|lane| import_key(engine, peer, lane, &packed))
            .map(|imported| imported.map(|imported| ImportedKey { gpu: Some(gpu), ..imported }))
            .or_else(|error| {
                import_key(engine, peer, MESSAGE_LANE, &packed).map_err(|_| error.to_string())
            }),
        _ => Ok(import_key(engine, peer, MESSAGE_LANE, &packed)?),
    };
    Ok(imported
        .transpose()
        .map(|imported| RemoteKey::new(&engine.state.context, peer, packed, imported)))
}

fn import_key(
    Engine { interfaces, state }: &mut Engine,
    peer: Peer,
    lane: usize,
    packed: &PackedKey,
) -> Result<Option<ImportedKey>> {
    let Lane { endpoint, remote_domain, has_keys, .. } = &mut state.connections[peer].lanes[lane];
    let interface = &mut interfaces[endpoint.interface];
    let Some((_, transport_key)) =
        packed.domain_keys.iter().find(|(domain, _)| domain == remote_domain)
    else {
        return Err(Error::unavailable(
            interface.resource(),
            "the region is not registered with it",
        ));
    };
    let Some(key) = interface.unpack(endpoint.endpoint, transport_key)? else { return Ok(None) };
    if (packed.len, packed.memory, packed.access) != (key.len(), key.memory(), key.access()) {
        return Err(Error::invalid(
            KEY_FORMAT.name,
            format_args!(
                "its transport key describes a different region: length={}, memory={:?}, expected length={}, memory={:?}",
                key.len(),
                key.memory(),
                packed.len,
                packed.memory
            ),
        ));
    }
    *has_keys = true;
    Ok(Some(ImportedKey {
        key,
        lane,
        gpu: None,
        interface: endpoint.interface,
        context_id: state.context.0.id,
        domain: interface.domain().clone(),
        domain_index: state
            .context
            .domain_index(state.config.get_resource_index(endpoint.interface)),
        empty_batches: [Direction::Put, Direction::Get]
            .map(|direction| interface.batch(endpoint.endpoint, direction)),
    }))
}

/// Returns the lane from `gpu` to the GPU of a key's region, and opens it if there is none yet.
fn get_gpu_lane(engine: &mut Engine, peer: Peer, gpu: u32, packed: &PackedKey) -> Result<usize> {
    let (connection, resource) =
        (&engine.state.connections[peer], engine.state.context.gpu_resource(gpu));
    let reaches_region = |Lane { endpoint, remote_domain, .. }: &Lane| {
        resource == Ok(engine.state.config.get_resource_index(endpoint.interface))
            && packed.domain_keys.iter().any(|(domain, _)| domain == remote_domain)
            && connection
                .wireup
                .failed_interfaces
                .iter()
                .all(|(failed, _)| *failed != endpoint.interface)
    };
    if let Some(lane) = connection.lanes.iter().position(reaches_region) {
        return Ok(lane);
    }
    let mut rejected = Vec::new();
    for &(domain, _) in &packed.domain_keys {
        let routes = find_routes(
            engine,
            connection,
            Purpose::Gpu { local_gpu: gpu, remote_domain: Some(domain) },
        );
        if let Some(&route) = routes.usable.first() {
            let (endpoint, _) = handshake::open_endpoint(engine, peer, route)?;
            return Ok(engine.state.connections[peer].lanes.add(endpoint, domain));
        }
        rejected.extend(routes.rejected);
    }
    let cause = if packed.domain_keys.is_empty() {
        "its owner cannot export it".into()
    } else {
        format_rejections(engine, connection, &rejected)
    };
    Err(Error::unavailable("no transport reaches it", cause))
}
