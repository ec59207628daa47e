//! A resource: one transport on one device, from which a memory domain and interfaces are opened.

use std::collections::BTreeSet;
use std::ops::Deref;
use std::sync::{Arc, Mutex, PoisonError};

use ucs::settings::{Setting, Settings};
use ucs::{Error, Result};

use super::settings::{NET_DEVICES, TLS};
use crate::abi::ProviderTable;
use crate::provider::{Accelerator, Device};
use crate::{Domain, Interface};

/// The settings and the accelerator that a registry's resources share.
#[derive(Clone)]
pub(crate) struct Environment {
    pub settings: Settings,
    pub schema: Vec<Setting>,
    pub accelerator: Option<Arc<dyn Accelerator>>,
    /// The warnings about overrides that have been logged, because one set of overrides is applied to every resource.
    pub(super) logged_warnings: Arc<Mutex<BTreeSet<String>>>,
}

impl Environment {
    /// Validates `overrides`, and returns the settings with those values applied at the highest precedence.
    pub fn apply_overrides(&self, overrides: &Settings) -> Result<Settings> {
        for warning in overrides.validate(&self.schema)? {
            let is_new = (self.logged_warnings.lock().unwrap_or_else(PoisonError::into_inner))
                .insert(warning.clone());
            if is_new {
                tracing::warn!("{warning}");
            }
        }
        let mut settings = self.settings.clone();
        for (name, value, _) in overrides.explicit_values() {
            settings.set(name, value);
        }
        Ok(settings)
    }
}

/// One transport on one device. It dereferences to the provider's [`Device`] description.
#[derive(Clone)]
pub struct Resource {
    /// The provider's name.
    pub provider: String,
    /// The reason why automatic selection skips this resource, or `None` if it does not. A resource is skipped if it is
    /// unusable, or if a setting excludes it.
    pub rejected: Option<String>,
    device: Device,
    pub(crate) table: ProviderTable,
    pub(crate) environment: Arc<Environment>,
}

impl Resource {
    pub(super) fn new(
        provider: &str,
        device: Device,
        table: ProviderTable,
        environment: Arc<Environment>,
    ) -> Self {
        let rejected = get_rejection_reason(&device, &environment.settings);
        Self { provider: provider.into(), rejected, device, table, environment }
    }

    /// Returns this resource as the registry would have listed it with `overrides` applied. Overrides can make an
    /// unusable resource usable or move it to another port of its domain, and they apply to the domains that it opens.
    pub fn with_overrides(&self, overrides: &Settings) -> Result<Self> {
        let settings = self.environment.apply_overrides(overrides)?;
        let device = (self.table.list_devices(&settings, &self.environment.schema)?.into_iter())
            .filter(|device| device.transport == self.transport && device.domain == self.domain)
            .min_by_key(|device| device.name != self.name)
            .ok_or_else(|| {
                let values: Vec<_> = overrides
                    .explicit_values()
                    .map(|(name, value, _)| format!("{name}={value}"))
                    .collect();
                let cause = format_args!(
                    "the provider does not list the device with {}",
                    values.join(", ")
                );
                Error::unavailable(self, cause)
            })?;
        let environment = Environment { settings, ..Environment::clone(&self.environment) };
        Ok(Self::new(&self.provider, device, self.table, Arc::new(environment)))
    }

    /// Opens the resource's memory domain.
    pub fn open_domain(&self) -> Result<Domain> {
        self.check_usable()?;
        Domain::open(self).map_err(|error| error.with_context(self))
    }

    /// Opens a new memory domain, and an interface in that domain.
    pub fn open(&self) -> Result<Interface> {
        self.open_domain()?.open_interface(self, &Settings::default())
    }

    /// Returns whether interfaces on `self` and on `other` can share one memory domain.
    pub fn shares_domain(&self, other: &Self) -> bool {
        self.provider == other.provider && self.domain == other.domain
    }

    pub(crate) fn check_usable(&self) -> Result<()> {
        self.unusable.as_ref().map_or(Ok(()), |reason| Err(Error::unavailable(self, reason)))
    }
}

/// Returns the reason why automatic selection must skip `device`, or `None` if it can be selected.
fn get_rejection_reason(device: &Device, settings: &Settings) -> Option<String> {
    let transports = settings.name_filter(&TLS);
    if device.unusable.is_some() {
        device.unusable.clone()
    } else if !transports.allows(&device.transport) {
        Some(settings.describe_exclusion(&TLS))
    } else if device.network && !settings.name_filter(&NET_DEVICES).allows(&device.name) {
        Some(settings.describe_exclusion(&NET_DEVICES))
    } else if device.explicit_only && !transports.includes_explicitly(&device.transport) {
        Some("used only when named in UCT_TLS or in code".into())
    } else {
        None
    }
}

impl Deref for Resource {
    type Target = Device;

    fn deref(&self) -> &Device {
        &self.device
    }
}

impl std::fmt::Display for Resource {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} on {}", self.transport, self.name)
    }
}

impl std::fmt::Debug for Resource {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.device.fmt(f)
    }
}
