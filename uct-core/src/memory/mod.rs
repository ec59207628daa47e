//! Memory domains, and the memory that operations use.
//!
//! An operation takes local memory in one of three forms. A borrowed `&[u8]` is copied before the call returns. An owned
//! [`Buffer`] moves into the operation, and is returned in the completion. A [`Slice`] refers to a registered
//! [`Region`], which peers can also access through a [`RemoteKey`].
//!
//! - `domain`: allocation and registration; `region`: registered memory and its accessors; `access`: access rights.
//! - `local`: the local side of a zero-copy operation; `key`: remote keys and the remote side.
//! - `exposed`: the table against which a peer's emulated accesses are validated; `range`: bounds checks.

mod access;
mod attachment;
mod domain;
mod exposed;
mod key;
mod local;
mod range;
mod region;

use std::sync::Arc;

pub use access::Access;
pub use attachment::{Attachment, CONTROL_BLOCK_LEN};
pub use domain::Domain;
pub(crate) use key::{PackedKey, ResolvedRemote};
pub use key::{Remote, RemoteKey};
pub(crate) use local::ResolvedLocal;
pub use local::{Buffer, Memory, Slice};
pub(crate) use range::check_bounds;
pub use region::Region;

/// A reference that keeps a region, remote key or block table alive while an operation uses it.
pub(crate) type KeepAlive = Arc<dyn Send + Sync>;
