//! Selects the transport resources on which a worker opens interfaces. This module does no I/O.
//!
//! A resource is one transport on one device, like UCX's `uct_tl_resource_desc_t`. The registry has already applied
//! `UCT_TLS` and `UCT_NET_DEVICES`, and has set [`Resource::rejected`] on the resources that they exclude.

use ucs::settings::{NameFilter, Settings};
use uct_core::settings::{NET_DEVICES, TLS};
use uct_core::{Features, Resource};

/// What a worker uses a resource for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ResourceRole {
    /// The resource's interface can become a lane of a connection.
    Data,
    /// The resource is excluded from data transfers for the given reason, but is opened to carry the wireup messages of
    /// another transport. UCX calls this an auxiliary transport, such as `ud` or `tcp` for `rc`.
    Auxiliary(String),
    /// The resource is not opened, for the given reason.
    Unused(String),
}

/// Returns the role of each of `resources`, which providers list in priority order.
pub fn assign_roles(resources: &[Resource], settings: &Settings) -> Vec<ResourceRole> {
    let (transports, devices) = (settings.name_filter(&TLS), settings.name_filter(&NET_DEVICES));
    let mut roles = select_data_resources(resources, &devices);
    if needs_auxiliary_transport(resources, &roles) {
        select_auxiliary_resources(resources, &mut roles, &transports, &devices);
    }
    roles
}

/// Returns `Data` or `Unused` for each of `resources`.
///
/// Each open RDMA device pins memory for its queues, and every region is registered with it. A transport therefore uses
/// only its first such device, and any others that the filter `devices` names explicitly.
fn select_data_resources(resources: &[Resource], devices: &NameFilter) -> Vec<ResourceRole> {
    let mut roles = Vec::new();
    for resource in resources {
        let is_additional_rdma_device = resource.network
            && resource.capabilities.has(Features::NEEDS_REGISTRATION)
            && !devices.includes_explicitly(&resource.name)
            && filter_data_resources(resources, &roles)
                .any(|other| other.transport == resource.transport);
        roles.push(match resource.rejected.clone() {
            Some(reason) => ResourceRole::Unused(reason),
            None if is_additional_rdma_device => ResourceRole::Unused(
                "a better device is used; UCT_NET_DEVICES can name this one".into(),
            ),
            None => ResourceRole::Data,
        });
    }
    roles
}

/// Returns whether a data resource connects endpoint to endpoint (`Features::OFFERS`, UCX's `CONNECT_TO_EP`), and no data
/// resource can carry its endpoint addresses to another host.
fn needs_auxiliary_transport(resources: &[Resource], roles: &[ResourceRole]) -> bool {
    filter_data_resources(resources, roles)
        .any(|resource| resource.capabilities.has(Features::OFFERS))
        && !filter_data_resources(resources, roles).any(supports_inter_node_wireup)
}

/// Changes the role of each unused resource that can carry wireup messages between hosts to `Auxiliary`.
///
/// The filter `transports` matters only for a transport that must be named to be used. The filter `devices` applies
/// unless it excludes all of those resources, as it does when it names only RDMA devices.
fn select_auxiliary_resources(
    resources: &[Resource],
    roles: &mut [ResourceRole],
    transports: &NameFilter,
    devices: &NameFilter,
) {
    let is_eligible = |resource: &Resource| {
        supports_inter_node_wireup(resource)
            && (!resource.explicit_only || transports.includes_explicitly(&resource.transport))
    };
    let applies_device_filter =
        resources.iter().any(|resource| is_eligible(resource) && devices.allows(&resource.name));
    for (resource, role) in std::iter::zip(resources, roles) {
        if let ResourceRole::Unused(reason) = role
            && is_eligible(resource)
            && (!applies_device_filter || devices.allows(&resource.name))
        {
            *role = ResourceRole::Auxiliary(std::mem::take(reason));
        }
    }
}

/// Returns the resources whose entry in `roles` is `Data`.
fn filter_data_resources<'a>(
    resources: &'a [Resource],
    roles: &[ResourceRole],
) -> impl Iterator<Item = &'a Resource> {
    std::iter::zip(resources, roles)
        .filter(|(_, role)| **role == ResourceRole::Data)
        .map(|(resource, _)| resource)
}

/// Returns whether `resource` can carry another transport's wireup messages. That needs active messages, and endpoints
/// that connect to an interface address alone (UCX's `CONNECT_TO_IFACE`).
pub fn supports_wireup(resource: &Resource) -> bool {
    let capabilities = &resource.capabilities;
    resource.unusable.is_none()
        && capabilities.has(Features::MESSAGES)
        && !capabilities.has(Features::OFFERS)
}

fn supports_inter_node_wireup(resource: &Resource) -> bool {
    resource.network && supports_wireup(resource)
}
