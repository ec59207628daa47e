//! Which transport reaches a peer best, and why the others do not.
//!
//! A *route* is a pair of a local and a remote interface of one transport. An *offer* and its *answer* are the endpoint
//! addresses that a transport such as RC must exchange to connect.

use std::fmt;

use uct_core::{Capabilities, Features, MemoryType, MemoryTypes};

use super::resources::supports_wireup;
use crate::Peer;
use crate::connection::Connection;
use crate::engine::Engine;

/// The length of the transfer by whose estimated time transports are ranked.
const TYPICAL_TRANSFER_LEN: u64 = 64 << 10;

/// A local interface, and the index of the peer's interface that it reaches.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route {
    pub local: usize,
    pub remote: usize,
}

/// What a route is selected for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    /// Carrying the connection's active messages.
    Messages,
    /// Carrying the connection offer of another transport.
    Offers,
    /// Reaching GPU memory from `local_gpu`, in one of the peer's memory domains or in any.
    Gpu { local_gpu: u32, remote_domain: Option<usize> },
}

/// The result of a route search.
#[derive(Default)]
pub struct Routes {
    /// The usable routes, cheapest first.
    pub usable: Vec<Route>,
    /// The interfaces that serve the purpose and have no route, with the reasons.
    pub rejected: Vec<(usize, String)>,
}

/// One transport on one local device, and why it was chosen or rejected.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Verdict {
    /// The transport's name, such as `rc_verbs`.
    pub transport: String,
    /// The device's name, such as `mlx5_0:1`.
    pub device: String,
    /// Why the transport was chosen or rejected.
    pub reason: String,
}

/// The transport that is, or would be, used for a peer. It prints as one line per transport.
#[derive(Clone, Debug, PartialEq, Eq)]
#[doc(alias = "lane_selection")]
pub struct Choice {
    /// The chosen transport, or `None` if none reaches the peer.
    pub chosen: Option<Verdict>,
    /// Whether the memory is copied through host bounce buffers in order to use that transport.
    pub staged: bool,
    /// All other transports.
    pub rejected: Vec<Verdict>,
}

/// Returns the estimated time of a typical transfer, in nanoseconds.
pub fn estimate_cost(capabilities: &Capabilities) -> u32 {
    let transfer_ns = TYPICAL_TRANSFER_LEN * 1_000_000_000 / capabilities.bytes_per_s.max(1);
    capabilities.latency_ns.saturating_add(transfer_ns).try_into().unwrap_or(u32::MAX)
}

/// Finds the routes to the peer of `connection` that serve `purpose`.
pub fn find_routes(engine: &Engine, connection: &Connection, purpose: Purpose) -> Routes {
    let (wireup, state) = (&connection.wireup, &engine.state);
    let auxiliary = wireup.candidates.auxiliary.iter().filter(|_| purpose == Purpose::Offers);
    let (mut usable, mut rejected) = (Vec::new(), Vec::new());
    for &local in wireup.candidates.data.iter().chain(auxiliary) {
        let interface = &engine.interfaces[local];
        let (resource, capabilities) = (interface.resource(), interface.capabilities());
        let serves_purpose = match purpose {
            Purpose::Messages => capabilities.has(Features::MESSAGES),
            Purpose::Offers => supports_wireup(resource),
            Purpose::Gpu { .. } => capabilities.memory == MemoryTypes::GPU,
        };
        if !serves_purpose {
            continue;
        }
        let failure = wireup.failed_interfaces.iter().rfind(|(failed, _)| *failed == local);
        if let Some(failure) = failure.filter(|_| purpose != Purpose::Offers) {
            rejected.push(failure.clone());
            continue;
        }
        if let Purpose::Gpu { local_gpu, .. } = purpose
            && state.context.gpu_resource(local_gpu) != Ok(state.config.get_resource_index(local))
        {
            rejected.push((local, "another GPU is selected".into()));
            continue;
        }
        let (previous_count, mut reasons) = (usable.len(), Vec::new());
        for (remote, address) in wireup.address.interfaces.iter().enumerate() {
            let is_eligible = match purpose {
                Purpose::Gpu { remote_domain: Some(domain), .. } => address.domain == domain,
                _ => purpose == Purpose::Offers || !address.is_auxiliary,
            };
            if is_eligible && address.transport == resource.transport {
                let cost = u64::from(estimate_cost(capabilities)) + u64::from(address.cost);
                match interface.check_reachable(&address.address) {
                    Ok(()) => usable.push((cost, Route { local, remote })),
                    Err(error) => reasons.push(format!("its {}: {error}", address.device)),
                }
            }
        }
        if usable.len() == previous_count {
            rejected.push((
                local,
                if reasons.is_empty() {
                    "the peer does not offer it".into()
                } else {
                    reasons.join("; ")
                },
            ));
        }
    }
    usable.sort_by_key(|(cost, _)| *cost);
    Routes { usable: usable.into_iter().map(|(_, route)| route).collect(), rejected }
}

/// Returns whether a transport is likely to let `peer` and the local `gpu` map each other's memory.
pub fn has_gpu_route(engine: &mut Engine, peer: Peer, gpu: u32) -> bool {
    let connection = &engine.state.connections[peer];
    let has_route = match connection.wireup.gpu_route {
        Some((known_gpu, has_route)) if known_gpu == gpu => has_route,
        _ => !find_routes(engine, connection, Purpose::Gpu { local_gpu: gpu, remote_domain: None })
            .usable
            .is_empty(),
    };
    engine.state.connections[peer].wireup.gpu_route = Some((gpu, has_route));
    has_route
}

/// Joins the reasons in `rejected`, and those of the connection's unused resources, into one line.
pub fn format_rejections(
    engine: &Engine,
    connection: &Connection,
    rejected: &[(usize, String)],
) -> String {
    let tried = rejected
        .iter()
        .map(|(interface, reason)| (engine.state.config.get_resource_index(*interface), reason));
    let unused = connection
        .wireup
        .candidates
        .unused_resources
        .iter()
        .map(|(resource, reason)| (*resource, reason));
    let resources = engine.state.context.resources();
    Vec::from_iter(
        tried.chain(unused).map(|(resource, reason)| format!("{}: {reason}", resources[resource])),
    )
    .join("; ")
}

/// Reports the transport for the peer's memory of type `memory`.
pub fn describe_choice(engine: &Engine, connection: &Connection, memory: MemoryType) -> Choice {
    let Routes { usable: mut routes, mut rejected } =
        find_routes(engine, connection, Purpose::Messages);
    let connected = connection.lanes.try_message_endpoint().map(|lane| lane.interface);
    let mut chosen = connected.or(routes.first().map(|route| route.local));
    if memory == MemoryType::Gpu {
        let purpose =
            Purpose::Gpu { local_gpu: engine.state.context.current_gpu(), remote_domain: None };
        let gpu_routes = find_routes(engine, connection, purpose);
        chosen = gpu_routes.usable.first().map(|route| route.local).or(chosen);
        routes.extend(gpu_routes.usable);
        rejected.extend(gpu_routes.rejected);
    }
    let get_cost = |interface: usize| estimate_cost(engine.interfaces[interface].capabilities());
    for Route { local, .. } in &routes {
        if rejected.iter().all(|(other, _)| other != local) {
            rejected.push((
                *local,
                format!("another is preferred; this takes {} ns for 64 KiB", get_cost(*local)),
            ));
        }
    }
    let create_verdict = |resource: usize, reason: String| {
        let resource = &engine.state.context.resources()[resource];
        Verdict { transport: resource.transport.clone(), device: resource.name.clone(), reason }
    };
    let get_resource = |interface| engine.state.config.get_resource_index(interface);
    let rejected = rejected.into_iter().filter(|(interface, _)| Some(*interface) != chosen);
    let rejected = rejected.map(|(interface, reason)| (get_resource(interface), reason));
    let rejected = rejected.chain(connection.wireup.candidates.unused_resources.iter().cloned());
    let describe_chosen = |interface| {
        let reason = if routes.iter().any(|route| route.local == interface) {
            format!(
                "the best that reaches the peer; it takes {} ns for 64 KiB",
                get_cost(interface)
            )
        } else {
            "the peer has connected over it".into()
        };
        create_verdict(get_resource(interface), reason)
    };
    Choice {
        chosen: chosen.map(describe_chosen),
        staged: chosen.is_some_and(|interface| {
            !engine.interfaces[interface].capabilities().memory.has(memory)
        }),
        rejected: rejected.map(|(resource, reason)| create_verdict(resource, reason)).collect(),
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} on {}: {}", self.transport, self.device, self.reason)
    }
}

impl fmt::Display for Choice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.chosen {
            Some(chosen) if self.staged => write!(f, "chosen    {chosen}; staged through the host"),
            Some(chosen) => write!(f, "chosen    {chosen}"),
            None => write!(f, "no transport reaches the peer"),
        }?;
        self.rejected.iter().try_for_each(|verdict| write!(f, "\nrejected  {verdict}"))
    }
}
