//! The command line of `uct-conformance`, and the transports and devices that the options select.

use std::path::PathBuf;
use std::time::Duration;

use uct_core::{Error, Registry, Resource, Result, Settings, settings};
use uct_test_support::NO_MODULE_DIR;

/// Runs every case on a transport, between two processes. `UCT_*` settings apply as usual.
#[derive(Clone, Debug, clap::Parser)]
#[command(name = "uct-conformance")]
pub struct Options {
    /// The transports, which must be usable [default: all that are local to this host]
    #[arg(short = 'x', long, value_delimiter = ',')]
    transport: Vec<String>,
    /// The device [default: `lo` if the transport has it, else its best device]
    #[arg(short, long, requires = "transport")]
    device: Option<String>,
    /// Load the providers from this directory [default: `UCT_MODULE_DIR`, else those linked in]
    #[arg(long)]
    modules: Option<PathBuf>,
    /// Run a tenth of the iterations and no transfer much above 1 MiB, for emulators
    #[arg(long)]
    pub quick: bool,
    /// Run the two sides of each case as threads of one process
    #[arg(long)]
    pub same_process: bool,
    /// The timeout of each wait
    #[arg(long, value_name = "SECONDS", default_value_t = 60)]
    timeout: u64,
    #[command(flatten)]
    pub harness: libtest_mimic::Arguments,
}

impl Options {
    pub fn timeout(&self) -> Duration {
        Duration::from_secs(self.timeout)
    }

    pub fn load_registry(&self) -> Result<Registry> {
        let mut values = Settings::from_env()?;
        if let Some(directory) = &self.modules {
            values.set(settings::MODULE_DIR.name, directory.to_string_lossy());
        } else if values.text(&settings::MODULE_DIR)?.is_none() {
            // Otherwise a module in the program's directory would replace the linked-in provider.
            values.set(settings::MODULE_DIR.name, NO_MODULE_DIR);
        }
        Registry::load(values, &[])
    }

    pub fn list_transports(&self, registry: &Registry) -> Vec<String> {
        let mut transports = self.transport.clone();
        if transports.is_empty() {
            let local = registry.usable().filter(|resource| is_host_local(resource));
            transports.extend(local.map(|resource| resource.transport.clone()));
            transports.dedup();
        }
        transports
    }

    pub fn find_resource(&self, registry: &Registry, transport: &str) -> Result<Resource> {
        let resource = match &self.device {
            Some(device) => registry.find(transport, Some(device)),
            None => registry.find(transport, Some("lo")).or(registry.find(transport, None)),
        }?;
        if self.modules.is_some() && !is_loaded_module(registry, resource) {
            let providers = registry.providers();
            return Err(Error::unavailable(resource, format!("no module loaded: {providers:?}")));
        }
        Ok(resource.clone())
    }
}

/// Returns whether the provider of `resource` comes from a module file rather than being linked in.
pub fn is_loaded_module(registry: &Registry, resource: &Resource) -> bool {
    let mut usable = registry.providers().iter().filter(|provider| provider.unavailable.is_none());
    usable.any(|provider| provider.name == resource.provider && provider.path.is_some())
}

/// Returns whether traffic on `resource` stays on this host.
pub fn is_host_local(resource: &Resource) -> bool {
    !resource.network || resource.name == "lo"
}
