//! The registry: the providers that are available to this process, and the resources that they have on this host.
//!
//! - `loader`: discovering linked-in providers, and loading modules.
//! - `resource`: one (transport, device) pair, and the rules that exclude it from automatic selection.
//! - `diagnostics`: explaining why a transport, device or provider that the user named is unavailable.
//! - [`settings`]: the core's settings.

mod diagnostics;
mod loader;
mod resource;
pub mod settings;

use std::path::PathBuf;
use std::sync::Arc;

use diagnostics::{Inventory, describe_unusable};
use loader::{DiscoveredProvider, LoadStatus, discover_providers};
use resource::Environment;
pub use resource::Resource;
use ucs::settings::{NameFilter, Setting, Settings};
use ucs::{Error, ErrorKind, Result};

use crate::abi::ProviderTable;
use crate::provider::Accelerator;

/// Describes a provider that the registry has found.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ProviderInfo {
    /// The provider's name, such as `ib`.
    pub name: String,
    /// The module's file, or `None` for a linked-in provider.
    pub path: Option<PathBuf>,
    /// The reason why the provider has no usable device on this host, or `None` if it has one.
    pub unavailable: Option<String>,
}

/// The linked-in and loaded providers, with their devices and settings.
pub struct Registry {
    providers: Vec<ProviderInfo>,
    resources: Vec<Resource>,
    environment: Arc<Environment>,
    warnings: Vec<String>,
}

impl Registry {
    /// [Loads](Self::load) the providers with the settings from the environment.
    pub fn from_env() -> Result<Self> {
        Self::load(Settings::from_env()?, &[])
    }

    /// Loads the providers and lists their devices. `extra_schema` declares the caller's own settings. Only an invalid
    /// setting is an error: a provider that fails is recorded with its reason.
    pub fn load(mut settings: Settings, extra_schema: &[Setting]) -> Result<Self> {
        let providers = discover_providers(&settings)?;
        let tables: Vec<_> = (providers.iter())
            .filter_map(|provider| match &provider.status {
                LoadStatus::Loaded(table) => Some(table),
                LoadStatus::Excluded | LoadStatus::Failed(_) => None,
            })
            .collect();
        let schema = merge_schemas(extra_schema, &tables);
        let warnings = settings.validate(&schema)?;
        let accelerator = open_first_accelerator(&tables, &settings, &schema);
        if let Some(accelerator) = &accelerator {
            default_near_to_current_gpu(&mut settings, &**accelerator)?;
        }
        let logged_warnings = Arc::default();
        let environment = Arc::new(Environment { settings, schema, accelerator, logged_warnings });
        let mut registry =
            Self { providers: Vec::new(), resources: Vec::new(), environment, warnings };
        for provider in providers {
            registry.add_provider(provider)?;
        }
        let list_warnings = registry.get_inventory().check_name_lists(registry.settings());
        registry.warnings.extend(list_warnings);
        for warning in &registry.warnings {
            tracing::warn!("{warning}");
        }
        Ok(registry)
    }

    /// Returns every provider that was found, including the unavailable ones.
    pub fn providers(&self) -> &[ProviderInfo] {
        &self.providers
    }

    /// Returns every (transport, device) pair, including the rejected ones.
    pub fn resources(&self) -> &[Resource] {
        &self.resources
    }

    /// Iterates over the resources that automatic selection may use.
    pub fn usable(&self) -> impl Iterator<Item = &Resource> {
        self.resources.iter().filter(|resource| resource.rejected.is_none())
    }

    /// Returns the best resource of `transport`, on `device` if that is given. `transport` overrides `UCT_TLS`, and
    /// `device` overrides `UCT_NET_DEVICES`.
    pub fn find(&self, transport: &str, device: Option<&str>) -> Result<&Resource> {
        let (device_filter, filter_description) = match device {
            Some(device) => (NameFilter::parse(device), format!("the requested device `{device}`")),
            None => (
                self.settings().name_filter(&settings::NET_DEVICES),
                format!(
                    "allowed by UCT_NET_DEVICES={}",
                    self.settings().raw(&settings::NET_DEVICES).0
                ),
            ),
        };
        let transport = transport.trim();
        let mut reasons = Vec::new();
        for resource in &self.resources {
            if !resource.transport.eq_ignore_ascii_case(transport) {
                continue;
            }
            let name = &resource.name;
            if (resource.network || device.is_some()) && !device_filter.allows(name) {
                reasons.push(format!("{name} is not {filter_description}"));
            } else if let Some(reason) = &resource.unusable {
                reasons.push(format!("{name}: {reason}"));
            } else {
                return Ok(resource);
            }
        }
        if reasons.is_empty() {
            reasons.push(self.get_inventory().describe_absent_transport(transport));
        }
        Err(Error::unavailable(format_args!("transport {transport}"), reasons.join("; ")))
    }

    /// Returns the GPU runtime, if a provider has the accelerator extension.
    pub fn accelerator(&self) -> Option<Arc<dyn Accelerator>> {
        self.environment.accelerator.clone()
    }

    /// Returns the setting values that were given explicitly.
    pub fn settings(&self) -> &Settings {
        &self.environment.settings
    }

    /// Returns the declarations of all settings of the core, the caller and the providers.
    pub fn schema(&self) -> &[Setting] {
        &self.environment.schema
    }

    /// Returns the warnings that [`load`](Self::load) has logged: unknown settings, modules that failed to load, and
    /// unknown or unavailable names in `UCT_TLS`, `UCT_NET_DEVICES` and `UCT_MODULES`.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    fn add_provider(&mut self, provider: DiscoveredProvider) -> Result<()> {
        let DiscoveredProvider { name, path, status } = provider;
        let unavailable = match status {
            LoadStatus::Loaded(table) => self.add_resources(&name, table)?,
            LoadStatus::Excluded => Some("excluded by UCT_MODULES".into()),
            LoadStatus::Failed(error) => {
                self.warnings.push(format!("the module of provider {name} is ignored: {error}"));
                Some(error.to_string())
            }
        };
        tracing::debug!(provider = name, ?path, ?unavailable, "discovered a provider");
        self.providers.push(ProviderInfo { name, path, unavailable });
        Ok(())
    }

    /// Adds a resource for each device of a provider. Returns the reason if the provider has no usable device.
    fn add_resources(&mut self, provider: &str, table: ProviderTable) -> Result<Option<String>> {
        let environment = &self.environment;
        let devices = match table.list_devices(&environment.settings, &environment.schema) {
            Ok(devices) => devices,
            Err(error) if error.kind() == ErrorKind::Setting => return Err(error),
            Err(error) => return Ok(Some(error.to_string())),
        };
        let unavailable = describe_unusable(&devices);
        let create_resource = |device| Resource::new(provider, device, table, environment.clone());
        self.resources.extend(devices.into_iter().map(create_resource));
        Ok(unavailable)
    }

    fn get_inventory(&self) -> Inventory<'_> {
        let devices = self.resources.iter().map(|resource| &**resource).collect();
        Inventory { providers: &self.providers, devices }
    }
}

/// Concatenates the settings of the core, the caller and the providers. The first declaration of a name wins.
fn merge_schemas(extra_schema: &[Setting], tables: &[&ProviderTable]) -> Vec<Setting> {
    let provider_settings = tables.iter().flat_map(|table| table.get_schema());
    let mut schema = Vec::<Setting>::new();
    for setting in settings::ALL.iter().chain(extra_schema).copied().chain(provider_settings) {
        if schema.iter().all(|declared| declared.name != setting.name) {
            schema.push(setting);
        }
    }
    schema
}

fn open_first_accelerator(
    tables: &[&ProviderTable],
    settings: &Settings,
    schema: &[Setting],
) -> Option<Arc<dyn Accelerator>> {
    let accelerator = tables.iter().find_map(|table| {
        // A host without a GPU driver is normal, and the provider's `unavailable` reason reports the same cause.
        table.open_accelerator(settings, schema).unwrap_or_else(|error| {
            tracing::debug!(provider = table.get_name(), "cannot open the accelerator: {error}");
            None
        })
    })?;
    Some(Arc::new(accelerator))
}

/// Sets `UCT_NEAR` to the PCI address of the calling thread's current GPU, unless the user has set it.
fn default_near_to_current_gpu(
    settings: &mut Settings,
    accelerator: &dyn Accelerator,
) -> Result<()> {
    if settings.text(&settings::NEAR)?.is_none()
        && let Some(device) = accelerator.current_device()
        && let Ok(gpu) = accelerator.identity(device)
    {
        let origin = settings.raw(&settings::NEAR).1;
        settings.insert(settings::NEAR.name, &gpu.pci_address, origin);
    }
    Ok(())
}
