//! Local and remote memory.
//!
//! - `region`: registered memory; `remote_key`: a peer's region; `pin`: GPU access to the host memory of either.
//! - `buffer`: the local buffer of one operation; `segments`: packing and unpacking non-contiguous buffers.
//! - `temporary`: the library's buffers for incoming messages; `buffer_cache`: recycling long vectors.
//! - `bounce`: the pool of intermediate buffers for GPU transfers, streams and exchanges.

mod bounce;
mod buffer;
pub(crate) mod buffer_cache;
mod pin;
mod region;
mod remote_key;
mod segments;
mod temporary;

pub(crate) use bounce::{BounceBuffer, BouncePool};
pub(crate) use buffer::{Backing, LocalBuffer, Location};
pub use buffer::{Slice, Source, Target};
pub use region::Region;
pub(crate) use region::WeakRegion;
pub(crate) use remote_key::{ImportedKey, KEY_FORMAT, PackedKey, WeakRemoteKey};
pub use remote_key::{Path, Remote, RemoteKey};
pub(crate) use segments::ScatterTarget;
pub use segments::Segment;
