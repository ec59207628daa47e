//! The traits that a transport provider implements. `docs/providers.md` is the guide.
//!
//! The core validates every call before it reaches a provider: endpoint ids are live and connected, lengths are within
//! the provider's limits, ranges lie inside their regions, access rights and alignment are correct, and the memory
//! type is one that the provider supports. The provider must validate everything that comes from a peer: addresses,
//! keys, connection offers and wire data.
//!
//! - [`Provider`] lists [`Device`]s and opens memory domains.
//! - `domain`: [`Domain`] registers and allocates memory, and opens interfaces.
//! - `interface`: [`Interface`] connects endpoints and posts operations.
//! - `descriptors`: the addresses, keys and scatter/gather entries that those operations take.
//! - `events`: the array that an interface fills during progress.
//! - `accelerator`: the optional [`Accelerator`] extension, a vendor-neutral GPU runtime.

mod accelerator;
mod descriptors;
mod domain;
mod events;
mod interface;

pub use accelerator::{
    Accelerator, CopyDescriptor, DmaBuf, Fabric, GpuIdentity, GpuResource, PointerAttributes,
    ResourceRequest, Stream, StreamCommand, StreamState,
};
pub use descriptors::{
    AcceptedTransfer, Block, Direction, EndpointId, Import, IndexedTransfer, KeyToImport,
    PeerProcess, RmaDescriptor, Route, Segment, Target, Token,
};
pub use domain::{Domain, InterfaceOptions, Registered, Registration};
pub use events::{EventKind, Events, RawEvent};
pub use interface::{ArmStatus, DrainStatus, Interface, pack_parts};
use ucs::settings::{Setting, Settings};
use ucs::{Error, Result};

use crate::Capabilities;
pub use crate::abi::OpenInterface;

/// A family of transports, like a UCT component. A provider is stateless: all state belongs to its memory domains.
#[doc(alias = "component")]
pub trait Provider: 'static {
    /// The provider's name, as it appears in `libuctrs_<name>.so` and in `UCT_MODULES`.
    const NAME: &'static str;

    /// The settings that the provider adds to the schema.
    const SETTINGS: &'static [Setting] = &[];

    /// Lists every (transport, device) pair, best first, and leaves no device open. The core applies `UCT_TLS` and
    /// `UCT_NET_DEVICES` to the result. An error explains why the provider is unavailable on this host.
    fn devices(settings: &Settings) -> Result<Vec<Device>>;

    /// Opens the memory domain `name`, which is the [`Device::domain`] of a listed device.
    fn open_domain(name: &str, settings: &Settings) -> Result<Box<dyn Domain>>;

    /// Opens the provider's accelerator extension without creating a context on any GPU.
    fn open_accelerator(_settings: &Settings) -> Result<Box<dyn Accelerator>> {
        Err(Error::unsupported(Self::NAME, "the provider has no accelerator extension"))
    }
}

/// Describes one transport on one device.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Device {
    /// The transport's name, such as `rc_verbs`.
    pub transport: String,
    /// The device's name, such as `mlx5_0:1`.
    pub name: String,
    /// The name of the device's memory domain, such as `mlx5_0`. Several devices may share a domain.
    pub domain: String,
    /// The capabilities that an interface on this device has with the current settings.
    pub capabilities: Capabilities,
    /// Whether the device reaches other hosts. `UCT_NET_DEVICES` filters only such devices.
    pub network: bool,
    /// Whether the transport is selected only if `UCT_TLS` or the program names it.
    pub explicit_only: bool,
    /// The reason why the device cannot be used, or `None` if it can.
    pub unusable: Option<String>,
    /// Diagnostic text with one property on each line, in the form `name: value (reason)`.
    pub notes: String,
}
