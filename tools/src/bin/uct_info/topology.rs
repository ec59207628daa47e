//! Formats the PCI and NUMA locations of the NICs, the GPUs and this process, and the selected NIC.

use std::fmt;
use std::path::Path;

use serde::Serialize;
use ucs::Result;
use ucs::topology::{Location, Topology};
use uct::transport::{Features, Registry, Resource};

#[derive(Serialize)]
pub struct TopologyReport {
    process: NamedLocation,
    /// In the order of preference that their provider gives for this process.
    nics: Vec<Nic>,
    gpus: Vec<Gpu>,
}

#[derive(Serialize)]
struct NamedLocation {
    name: String,
    pci_path: Vec<String>,
    numa_node: Option<u32>,
}

#[derive(Serialize)]
struct Nic {
    #[serde(flatten)]
    location: NamedLocation,
    /// The distance from this process.
    distance: String,
    chosen: bool,
}

#[derive(Serialize)]
struct Gpu {
    #[serde(flatten)]
    location: NamedLocation,
    nearest_nic: Option<String>,
    distance: Option<String>,
}

impl TopologyReport {
    pub fn new(registry: &Registry) -> Result<Self> {
        let topology = Topology::read();
        let rank = topology.current_rank(registry.settings())?;
        let (names, nics) = list_nics(registry, &topology);
        let gpus: Vec<_> = registry.accelerator().map_or(Vec::new(), |gpu| {
            let identities = (0..).map_while(|ordinal| gpu.identity(ordinal).ok());
            identities.map(|identity| topology.locate_pci(&identity.pci_address)).collect()
        });
        let assigned = topology.assign_balanced(&gpus, &nics).unwrap_or_default();
        let nic = |(index, location): (usize, _)| Nic {
            location: NamedLocation::new(names[index], location),
            distance: topology.distance(&rank.location, location).to_string(),
            chosen: index == 0,
        };
        let gpu = |(ordinal, location): (usize, _)| Gpu {
            location: NamedLocation::new(&format!("GPU {ordinal}"), location),
            nearest_nic: assigned.get(ordinal).map(|choice| names[choice.index].into()),
            distance: assigned.get(ordinal).map(|choice| choice.distance.to_string()),
        };
        Ok(Self {
            process: NamedLocation::new("this process", &rank.location),
            nics: nics.iter().enumerate().map(nic).collect(),
            gpus: gpus.iter().enumerate().map(gpu).collect(),
        })
    }
}

/// Returns the usable RDMA ports or, if there are none, the network interfaces that have a physical device.
fn list_nics<'a>(registry: &'a Registry, topology: &Topology) -> (Vec<&'a str>, Vec<Location>) {
    let is_rdma = |resource: &Resource| resource.capabilities.has(Features::NEEDS_REGISTRATION);
    let network = || registry.usable().filter(|resource| resource.network);
    let (rdma, mut names, mut locations) = (network().any(is_rdma), Vec::new(), Vec::new());
    for resource in network().filter(|resource| is_rdma(resource) == rdma) {
        let sysfs_path = if rdma {
            Path::new("/sys/class/infiniband").join(&resource.domain)
        } else {
            Path::new("/sys/class/net").join(&resource.name)
        };
        if (rdma || sysfs_path.join("device").exists()) && !names.contains(&&*resource.name) {
            names.push(&*resource.name);
            locations.push(topology.locate_device(&sysfs_path));
        }
    }
    (names, locations)
}

impl NamedLocation {
    fn new(name: &str, Location { pci_path, numa_node }: &Location) -> Self {
        Self { name: name.into(), pci_path: pci_path.clone(), numa_node: *numa_node }
    }
}

impl fmt::Display for NamedLocation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let location = Location { pci_path: self.pci_path.clone(), numa_node: self.numa_node };
        write!(f, "{:<14} {location}", self.name)
    }
}

impl fmt::Display for TopologyReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}", self.process)?;
        if self.nics.is_empty() {
            writeln!(f, "no usable NIC")?;
        }
        for Nic { location, distance, chosen } in &self.nics {
            writeln!(f, "{location}; {distance}{}", if *chosen { "; first choice" } else { "" })?;
        }
        self.gpus.iter().try_for_each(|gpu| match (&gpu.nearest_nic, &gpu.distance) {
            (Some(nic), Some(distance)) => {
                writeln!(f, "{}; nearest NIC {nic} ({distance})", gpu.location)
            }
            _ => writeln!(f, "{}", gpu.location),
        })
    }
}
