//! Opens a worker's interfaces, as `ucp_worker_create` opens a `uct_iface_h` on each selected resource, and packs the
//! worker address from them.
//!
//! [`Worker::add_peer_with`](crate::Worker::add_peer_with) can override settings for one connection, such as its
//! transport, device or GID index. That may open further interfaces, which later connections with the same overrides
//! share. Those interfaces only connect outwards: the worker address does not list them.
//!
//! A *resource index* refers to the context's list of transport and device pairs (UCX's `rsc_index`). An *interface
//! index* refers to the worker's [`PollSet`]. They differ, because a resource can have no interface, or several.

use std::collections::HashMap;
use std::sync::Arc;

use ucs::settings::Settings;
use ucs::{Error, ErrorKind, Result};
use uct_core::{Features, Resource};

use super::address::{ADDRESS_FORMAT, InterfaceAddress, WorkerAddress};
use super::handshake::UnconfirmedDisconnects;
use super::resources::{ResourceRole, assign_roles};
use super::routes::estimate_cost;
use crate::Context;
use crate::progress::PollSet;
use crate::settings::Policy;

/// The (name, value) pairs of the settings that a connection overrides.
type Overrides = Vec<(String, String)>;

/// The local interfaces among which lane selection chooses for a connection.
#[derive(Default)]
#[doc(alias = "tl_bitmap")]
pub struct Candidates {
    /// The indices of the interfaces that can become lanes.
    pub data: Vec<usize>,
    /// The indices of the interfaces that only carry the wireup messages of other transports.
    pub auxiliary: Vec<usize>,
    /// The index of each resource that cannot become a lane, and the reason that error messages and reports give.
    pub unused_resources: Vec<(usize, String)>,
}

/// The parameters that an interface was opened with. Connections that need the same parameters share the interface.
#[derive(PartialEq, Eq)]
struct InterfaceKey {
    resource_index: usize,
    /// Only the overrides that the resource's provider reads.
    provider_overrides: Overrides,
}

/// The wireup state that all connections of a worker share.
#[derive(Default)]
pub struct LocalConfig {
    /// The worker's random id (UCX's `uuid`).
    pub worker_id: u64,
    /// The packed [`WorkerAddress`].
    pub address: Vec<u8>,
    /// The candidates of a connection that overrides no setting.
    pub candidates: Arc<Candidates>,
    pub(super) unconfirmed_disconnects: UnconfirmedDisconnects,
    /// Indexed by interface index.
    interface_keys: Vec<InterfaceKey>,
    /// The result of each earlier call to [`apply_overrides`](Self::apply_overrides).
    override_cache: HashMap<Overrides, (Policy, Arc<Candidates>)>,
}

impl LocalConfig {
    /// Opens the interfaces that the settings of `context` select, adds them to `interfaces`, and packs the worker address.
    pub fn open(context: &Context, interfaces: &mut PollSet) -> Result<Self> {
        let mut config = Self { worker_id: u64::from_ne_bytes(ucs::random()), ..Self::default() };
        let selection = (context.resources(), &context.0.roles[..]);
        let candidates = config.open_candidates(
            context,
            interfaces,
            selection,
            &Settings::default(),
            context.0.policy,
        )?;
        let describe_interface = |index: usize| InterfaceAddress {
            transport: interfaces[index].resource().transport.clone(),
            device: interfaces[index].resource().name.clone(),
            domain: context.domain_index(config.get_resource_index(index)),
            cost: estimate_cost(interfaces[index].capabilities()),
            is_auxiliary: candidates.auxiliary.contains(&index),
            address: interfaces[index].address(),
        };
        let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
        config.address = ADDRESS_FORMAT.encode(&WorkerAddress {
            worker_id: config.worker_id,
            context_id: context.0.id,
            name: format!("{host}/{}", std::process::id()),
            max_pending: context.0.policy.max_pending,
            interfaces: (0..interfaces.len()).map(describe_interface).collect(),
        });
        config.candidates = Arc::new(candidates);
        Ok(config)
    }

    /// Converts the interface index `interface` to the index of its resource.
    pub fn get_resource_index(&self, interface: usize) -> usize {
        self.interface_keys[interface].resource_index
    }

    /// Returns the protocol settings and the candidate interfaces of a connection that overrides the context's settings
    /// with `settings`. Opens any of those interfaces that is not open yet.
    pub fn apply_overrides(
        &mut self,
        context: &Context,
        interfaces: &mut PollSet,
        settings: &Settings,
    ) -> Result<(Policy, Arc<Candidates>)> {
        let overrides: Overrides = settings
            .explicit_values()
            .map(|(name, value, _)| (name.into(), value.into()))
            .collect();
        if let Some(cached) = self.override_cache.get(&overrides) {
            return Ok(cached.clone());
        }
        let mut merged = context.registry().settings().clone();
        for (name, value) in &overrides {
            merged.set(name, value);
        }
        let resources = context
            .resources()
            .iter()
            .map(|resource| resource.with_overrides(settings))
            .collect::<Result<Vec<_>>>()?;
        let (mut policy, roles) =
            (Policy::from_settings(&merged)?, assign_roles(&resources, &merged));
        // Peers enforce the `max_pending` that the worker's address states.
        policy.max_pending = policy.max_pending.min(context.0.policy.max_pending);
        let candidates =
            self.open_candidates(context, interfaces, (&resources, &roles), settings, policy)?;
        Ok(self.override_cache.entry(overrides).or_insert((policy, Arc::new(candidates))).clone())
    }

    /// Opens an interface on each of `resources` whose entry in `roles` is not `Unused`. With `UCT_FALLBACK=yes`, a
    /// resource that fails to open is skipped with a warning. Fails if no data interface supports active messages.
    fn open_candidates(
        &mut self,
        context: &Context,
        interfaces: &mut PollSet,
        (resources, roles): (&[Resource], &[ResourceRole]),
        settings: &Settings,
        policy: Policy,
    ) -> Result<Candidates> {
        let mut candidates = Candidates::default();
        for (index, role) in roles.iter().enumerate() {
            if let ResourceRole::Unused(reason) | ResourceRole::Auxiliary(reason) = role {
                candidates.unused_resources.push((index, reason.clone()));
            }
            if matches!(role, ResourceRole::Unused(_)) {
                continue;
            }
            match self.open_interface(context, interfaces, (index, &resources[index]), settings) {
                Ok(interface) if *role == ResourceRole::Data => candidates.data.push(interface),
                Ok(interface) => candidates.auxiliary.push(interface),
                Err(error) if policy.fallback && error.kind() != ErrorKind::Setting => {
                    tracing::warn!("a transport failed to open, and is not used: {error}");
                    candidates.unused_resources.push((index, error.to_string()));
                }
                Err(error) => return Err(error),
            }
        }
        if candidates
            .data
            .iter()
            .any(|&index| interfaces[index].capabilities().has(Features::MESSAGES))
        {
            return Ok(candidates);
        }
        let reasons = candidates
            .unused_resources
            .iter()
            .map(|(index, reason)| format!("; {}: {reason}", context.resources()[*index]));
        let cause = format_args!(
            "no data interface supports active messages{}",
            reasons.collect::<String>()
        );
        Err(Error::unavailable("opening transports", cause))
    }

    /// Returns the index of the interface on `resource` with the overrides `settings`, and opens it if it is not open.
    fn open_interface(
        &mut self,
        context: &Context,
        interfaces: &mut PollSet,
        (resource_index, resource): (usize, &Resource),
        settings: &Settings,
    ) -> Result<usize> {
        // Providers with the same name prefix, such as `ib` and `ib_mlx5`, share the `UCT_<PREFIX>_*` settings.
        let settings_prefix =
            resource.provider.split('_').next().unwrap_or_default().to_uppercase();
        let overrides = settings
            .explicit_values()
            .filter(|(name, ..)| name.split('_').nth(1) == Some(&settings_prefix));
        let provider_overrides =
            overrides.map(|(name, value, _)| (name.into(), value.into())).collect();
        let key = InterfaceKey { resource_index, provider_overrides };
        if let Some(interface) = self.interface_keys.iter().position(|other| *other == key) {
            return Ok(interface);
        }
        let interface = interfaces.add(
            context.open_domain(resource_index, resource)?.open_interface(resource, settings)?,
        )?;
        self.interface_keys.push(key);
        Ok(interface)
    }
}
