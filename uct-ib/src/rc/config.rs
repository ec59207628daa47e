//! The queue sizes and modes of an interface, derived from the settings and the device's limits.

use std::fmt::Display;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use ucs::settings::{Origin, Setting, Settings};
use ucs::{Error, Result};
use uct_core::{Atomics, Capabilities, Features, MemoryTypes};

use crate::fabric::{DeviceInfo, LocalPort, PortOverrides};
use crate::registration::Registrar;
use crate::settings::{self, RX_QUEUE_LEN, SEG_SIZE, SIGNAL_MODE, TX_QUEUE_LEN};
use crate::verbs::RetryPolicy;

/// The scatter/gather entries of a zero-copy message: a header and up to four segments.
pub const MAX_SGE: usize = 5;
/// The maximum length of one RDMA operation. Every known NIC supports it, and longer is no faster.
const MAX_TRANSFER: u32 = 8 << 20;
/// The number of full send queues that the CQ is sized for.
const FULL_SEND_QUEUES_PER_CQ: u32 = 32;

/// The implementation of signals on a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum SignalMode {
    /// An atomic fetch-and-add, which the target's NIC executes.
    Atomic,
    /// Immediate data that identifies the counter, which the target's CPU increments during progress.
    Immediate,
}

impl SignalMode {
    /// Returns the mode that the settings or the device require, or `None` if both modes work.
    pub fn read_required(settings: &Settings, device: &DeviceInfo) -> Result<Option<Self>> {
        match settings.text(&SIGNAL_MODE)?.as_deref() {
            Some("atomic") if !device.has_atomics => Err(settings
                .reject(&SIGNAL_MODE, format_args!("{} has no atomics", device.name))
                .with_hint("use auto")),
            Some("atomic") => Ok(Some(Self::Atomic)),
            None if device.has_atomics => Ok(None),
            _ => Ok(Some(Self::Immediate)),
        }
    }

    /// Returns the mode of a connection whose ends require `local` and `remote`.
    pub fn negotiate(local: Option<Self>, remote: Option<Self>) -> Result<Self> {
        match (local, remote) {
            (Some(local), Some(remote)) if local != remote => {
                let cause = format_args!("mismatch: local={local:?}, remote={remote:?}");
                Err(Error::unavailable("the signal mode", cause)
                    .with_hint("set UCT_IB_SIGNAL_MODE to auto"))
            }
            _ => Ok(local.or(remote).unwrap_or(Self::Atomic)),
        }
    }
}

/// The parameters that are determined when an interface is opened.
#[derive(Clone, Debug)]
pub struct InterfaceConfig {
    /// The local port, which is queried again before a new connection if its attributes have changed.
    pub port: LocalPort,
    /// The port attributes that the user has set, and the selected port number.
    pub overrides: PortOverrides,
    /// The ACK timeout and retry count of each QP.
    pub retry_policy: RetryPolicy,
    /// The interval between keepalive probes, if they are enabled.
    pub keepalive_interval: Option<Duration>,
    /// The signal mode that this end requires, if any.
    pub required_signal_mode: Option<SignalMode>,
    /// Whether the device supports 64-bit fetch-and-add and compare-and-swap.
    pub has_atomics: bool,
    /// Whether the backend supports every atomic operation, in 32 and 64 bits.
    pub has_masked_atomics: bool,
    /// Whether RDMA reads and writes may execute out of order, as under adaptive routing.
    pub may_reorder: bool,
    /// Whether the device's fence flag is usable; if not, a fence waits in software. Soft-RoCE
    /// deadlocks when it retransmits a fenced request, which then waits for reads posted after it.
    pub has_hardware_fence: bool,
    /// Whether the interface reports [`Features::ORDERED`].
    pub has_ordered_puts: bool,
    /// [`Backend::SEND_HEADER_LEN`](super::Backend::SEND_HEADER_LEN), which is non-zero only for DC.
    pub send_header_len: u32,
    /// The maximum number of outstanding work requests on one QP.
    pub tx_queue_len: u32,
    /// The maximum number of outstanding work requests on all QPs together.
    pub tx_cq_len: u32,
    /// The maximum number of scatter/gather entries in a work request.
    pub max_sge: u32,
    /// The number of buffers in the SRQ.
    pub rx_queue_len: u32,
    /// The payload capacity of each send and receive buffer.
    pub seg_size: u32,
    /// Each selected value with its reason, one per line, as `uct_info` prints them.
    pub notes: String,
    has_gpu_direct: bool,
}

impl InterfaceConfig {
    /// Configures an interface on port `port_num` of `device`, unless `UCT_IB_PORT` names another.
    pub fn new(
        device: &DeviceInfo,
        port_num: Option<u8>,
        registrar: &Registrar,
        settings: &Settings,
    ) -> Result<Self> {
        let mut config = Self::from_device_info(device, port_num, settings)?;
        config.has_gpu_direct = registrar.gpu_direct().enabled;
        config.add_note("relaxed ordering", registrar.relaxed_ordering());
        config.add_note("GPUDirect RDMA", registrar.gpu_direct());
        let device = registrar.pd().context().device();
        if device.is_software() {
            (config.has_hardware_fence, config.may_reorder) = (false, false);
        }
        config.add_note("library", device.library().path().display());
        Ok(config)
    }

    fn from_device_info(
        device: &DeviceInfo,
        port_num: Option<u8>,
        settings: &Settings,
    ) -> Result<Self> {
        let overrides = settings::read_port_overrides(settings)?;
        let port_num = overrides.port_num.or(port_num);
        let port = LocalPort::select(device, &PortOverrides { port_num, ..overrides })?;
        let limits = device.limits;
        let max_rd_atom = limits.max_qp_rd_atom.min(limits.max_qp_init_rd_atom);
        if limits.max_srq_wr == 0 || max_rd_atom == 0 {
            let cause = format_args!(
                "shared receive queues and RDMA read are required: max_srq_wr={}, \
                 max_qp_rd_atom={max_rd_atom}",
                limits.max_srq_wr
            );
            return Err(
                Error::unsupported(&device.name, cause).with_hint("use another device, or tcp")
            );
        }
        // A default value is clamped to the device's limit, and an explicit value is an error.
        let read_size = |setting: &Setting, limit: u32| match settings.number(setting)?.unwrap_or(0)
        {
            size if size <= limit => Ok(size),
            _ if settings.raw(setting).1 == Origin::Default => Ok(limit),
            size => Err(settings.reject(
                setting,
                format_args!("{size} exceeds the limit of {limit} on {}", device.name),
            )),
        };
        let rx_queue_len = read_size(&RX_QUEUE_LEN, limits.max_srq_wr.min(limits.max_cqe / 2))?;
        let max_tx_cq_len = limits.max_cqe - rx_queue_len;
        let tx_queue_len = read_size(&TX_QUEUE_LEN, limits.max_qp_wr.min(max_tx_cq_len))?;
        let port_notes = port.describe_selection(&overrides);
        let mut config = Self {
            overrides: PortOverrides { port_num: Some(port.port_num), ..overrides },
            retry_policy: settings::read_retry_policy(settings)?,
            keepalive_interval: settings::read_keepalive_interval(settings)?,
            required_signal_mode: SignalMode::read_required(settings, device)?,
            has_atomics: device.has_atomics,
            has_masked_atomics: false,
            may_reorder: device.may_reorder(),
            has_hardware_fence: true,
            has_ordered_puts: false,
            send_header_len: 0,
            tx_queue_len,
            tx_cq_len: (tx_queue_len * FULL_SEND_QUEUES_PER_CQ).min(max_tx_cq_len),
            max_sge: if limits.max_sge >= MAX_SGE as u32 { MAX_SGE as u32 } else { 1 },
            rx_queue_len,
            seg_size: read_size(&SEG_SIZE, port.max_message_size)?,
            notes: String::new(),
            has_gpu_direct: false,
            port,
        };
        for (label, description) in port_notes {
            config.add_note(label, description);
        }
        config.add_note(
            "signals",
            match config.required_signal_mode {
                None => "atomic (immediate if the peer requires it)",
                Some(SignalMode::Atomic) => "atomic (set explicitly)",
                Some(SignalMode::Immediate) if device.has_atomics => "immediate (set explicitly)",
                Some(SignalMode::Immediate) => "immediate (the device has no atomics)",
            },
        );
        let buffer_kib = config.total_buffer_bytes() >> 10;
        config.add_note("locked memory", format_args!("{buffer_kib} KiB of buffers per interface"));
        Ok(config)
    }

    /// Appends the line `label: description` to the notes.
    pub fn add_note(&mut self, label: &str, description: impl Display) {
        self.notes += &format!("{label}: {description}\n");
    }

    /// Removes the lines that start with `label` from the notes.
    pub fn remove_note(&mut self, label: &str) {
        let lines = self.notes.split_inclusive('\n');
        self.notes = lines.filter(|line| !line.starts_with(label)).collect();
    }

    /// Restricts the interface to the port's best GID, also after the port is queried again.
    pub fn restrict_to_best_gid(&mut self) {
        self.port.gids.truncate(1);
        self.overrides.gid_index = Some(self.port.gids[0].index);
        self.remove_note("GIDs for other peers");
    }

    /// Returns the size of the CQ. A failed QP generates a CQE even for unsignaled requests.
    pub fn cq_len(&self) -> u32 {
        self.tx_cq_len + self.rx_queue_len
    }

    /// Returns the number of send buffers, which hold payloads that are too long to be inline.
    pub(super) fn send_buffer_count(&self) -> u32 {
        (self.rx_queue_len / 4).max(4)
    }

    /// Returns the distance between buffers. Whole cache lines also align the results of atomics.
    pub(super) fn buffer_stride(&self) -> usize {
        ((self.send_header_len + self.seg_size) as usize).next_multiple_of(64)
    }

    pub(super) fn total_buffer_bytes(&self) -> usize {
        (self.rx_queue_len + self.send_buffer_count()) as usize * self.buffer_stride()
    }

    /// Returns the number of credits that each peer starts with, so that one peer cannot fill the SRQ.
    pub(super) fn credit_window(&self) -> u16 {
        (self.rx_queue_len / 4) as u16
    }

    /// Returns the capabilities of an interface with this configuration.
    pub fn capabilities(&self) -> Capabilities {
        let mut features = Features::MESSAGES
            | Features::TRANSFER
            | Features::BATCH
            | Features::SIGNAL
            | Features::FLUSH
            | Features::NEEDS_REGISTRATION
            | Features::ENFORCES_KEYS;
        features.set(Features::OFFERS, self.send_header_len == 0);
        features.set(Features::ORDERED, self.has_ordered_puts);
        features.set(Features::GATHER, self.max_sge > 1);
        features.set(Features::DMABUF, self.has_gpu_direct);
        // Unless this end requires atomic signals, any peer may negotiate immediate signals.
        let may_use_immediate = self.required_signal_mode != Some(SignalMode::Atomic);
        features.set(Features::SIGNALS_NEED_PROGRESS, may_use_immediate);
        Capabilities {
            features,
            memory: if self.has_gpu_direct { MemoryTypes::all() } else { MemoryTypes::HOST },
            atomics32: if self.has_masked_atomics { Atomics::all() } else { Atomics::empty() },
            atomics64: if !self.has_atomics {
                Atomics::empty()
            } else if self.has_masked_atomics {
                Atomics::all()
            } else {
                Atomics::ADD | Atomics::COMPARE_SWAP
            },
            max_message: self.seg_size as usize,
            max_inline_put: self.seg_size as usize,
            max_transfer: self.port.max_message_size.min(MAX_TRANSFER) as usize,
            latency_ns: 1500,
            bytes_per_s: self.port.megabits_per_second * 125_000,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::SignalMode::{Atomic, Immediate};
    use super::*;
    use crate::fabric::tests::{make_device, make_ib_port};

    fn make_config(device: &DeviceInfo, settings: Settings) -> Result<InterfaceConfig> {
        InterfaceConfig::from_device_info(device, None, &settings)
    }

    #[test]
    fn device_without_atomics_uses_immediate_signals() {
        let device = DeviceInfo { has_atomics: false, ..make_device([make_ib_port(1, "fe80::1")]) };
        let config = make_config(&device, Settings::default()).unwrap();
        assert_eq!(config.required_signal_mode, Some(Immediate));
        assert!(config.capabilities().has(Features::SIGNAL | Features::SIGNALS_NEED_PROGRESS));
        assert!(config.capabilities().atomics64.is_empty());
        let settings = Settings::default().with("ib_signal_mode", "atomic");
        let error = make_config(&device, settings).unwrap_err();
        assert!(error.to_string().contains("nic0 has no atomics"), "{error}");
    }

    #[test]
    fn signals_need_progress_unless_atomic_mode_is_required() {
        let device = make_device([make_ib_port(1, "fe80::1")]);
        for (mode, expected) in [("auto", true), ("immediate", true), ("atomic", false)] {
            let settings = Settings::default().with("ib_signal_mode", mode);
            let capabilities = make_config(&device, settings).unwrap().capabilities();
            assert_eq!(capabilities.has(Features::SIGNALS_NEED_PROGRESS), expected, "{mode}");
        }
    }

    #[test]
    fn signal_mode_negotiation_is_symmetric() {
        for (a, b, expected) in [
            (None, None, Some(Atomic)),
            (None, Some(Immediate), Some(Immediate)),
            (Some(Atomic), None, Some(Atomic)),
            (Some(Atomic), Some(Immediate), None),
        ] {
            assert_eq!(SignalMode::negotiate(a, b).ok(), expected);
            assert_eq!(SignalMode::negotiate(b, a).ok(), expected);
        }
    }

    #[test]
    fn queue_sizes_respect_the_device_limits() {
        let mut device = make_device([make_ib_port(1, "fe80::1")]);
        (device.limits.max_cqe, device.limits.max_srq_wr) = (2048, 100);
        let config = make_config(&device, Settings::default()).unwrap();
        assert_eq!((config.cq_len(), config.rx_queue_len), (2048, 100));
        let settings = Settings::default().with("ib_rx_queue_len", 4096);
        let error = make_config(&device, settings).unwrap_err().to_string();
        assert!(error.contains("UCT_IB_RX_QUEUE_LEN (from code): 4096 exceeds"), "{error}");
    }
}
