//! The receiver's mappings of the regions from which its peer sends.
//!
//! A mapping keeps the sender's pages allocated, so it is dropped once it has been idle for a while.

use std::collections::HashMap;
use std::time::Duration;

use crate::engine::Engine;
use crate::progress::Timer;
use crate::wireup::keys;
use crate::{Peer, RemoteKey};

/// How many of one peer's regions are mapped at most.
const MAX_MAPPINGS: usize = 64;
/// A mapping that is not used during one whole interval is dropped.
const EXPIRY_INTERVAL: Duration = Duration::from_millis(250);

enum Import {
    /// The sender has yet to hand the region's descriptor over.
    Pending,
    Mapped(RemoteKey),
    Unmappable,
}

struct CachedImport {
    import: Import,
    is_recently_used: bool,
}

/// The imports by packed key.
#[derive(Default)]
pub struct Mappings(HashMap<Vec<u8>, CachedImport>);

fn import_region(engine: &mut Engine, peer: Peer, packed_key: &[u8]) -> Import {
    match keys::open_rendezvous_key(engine, peer, packed_key, None, false) {
        Ok(None) => Import::Pending,
        Ok(Some(key)) if key.direct().is_some() => Import::Mapped(key),
        _ => Import::Unmappable,
    }
}

fn get_mappings(engine: &mut Engine, peer: Peer) -> Option<&mut HashMap<Vec<u8>, CachedImport>> {
    Some(&mut engine.state.connections.get_open(peer)?.rendezvous.cooperative.as_mut()?.mappings.0)
}

/// Returns a key with a direct pointer to the region of `packed_key`, if that can be had without the peer.
pub fn map_region(engine: &mut Engine, peer: Peer, packed_key: &[u8]) -> Option<RemoteKey> {
    let mappings = get_mappings(engine, peer)?;
    let (was_empty, is_full) = (mappings.is_empty(), mappings.len() >= MAX_MAPPINGS);
    let cached = match mappings.get_mut(packed_key) {
        None if is_full => return None,
        None | Some(CachedImport { import: Import::Pending, .. }) => {
            if was_empty {
                engine.state.timers.schedule_after(EXPIRY_INTERVAL, Timer::MappingExpiry(peer));
            }
            let import = import_region(engine, peer, packed_key);
            let entry = get_mappings(engine, peer)?.entry(packed_key.into());
            entry.insert_entry(CachedImport { import, is_recently_used: true }).into_mut()
        }
        Some(cached) => cached,
    };
    cached.is_recently_used = true;
    if let Import::Mapped(key) = &cached.import { Some(key.clone()) } else { None }
}

/// Drops the mappings of the connection `peer` that have not been used since the last call.
pub fn expire_mappings(engine: &mut Engine, peer: Peer) {
    let Some(mut mappings) = get_mappings(engine, peer).map(std::mem::take) else { return };
    mappings.retain(|packed_key, cached| {
        // The transport keeps a descriptor that has been handed over until an import takes it.
        if let Import::Pending = cached.import {
            cached.import = import_region(engine, peer, packed_key);
        }
        std::mem::take(&mut cached.is_recently_used) || matches!(cached.import, Import::Pending)
    });
    if !mappings.is_empty()
        && let Some(remaining) = get_mappings(engine, peer)
    {
        *remaining = mappings;
        engine.state.timers.schedule_after(EXPIRY_INTERVAL, Timer::MappingExpiry(peer));
    }
}
