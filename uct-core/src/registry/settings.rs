//! Declares the settings that select providers, transports and devices, and those of the settings file and the log.

pub use ucs::settings::CONFIG_FILE;
use ucs::settings::{Kind, Setting};
pub use ucs::topology::{LOCAL_RANK, NEAR};

/// The allow or deny list of transports.
pub const TLS: Setting = Setting {
    name: "UCT_TLS",
    kind: Kind::Names,
    default: "all",
    doc: "The transports that may be selected, such as `shm,rc_verbs`. After a leading `^`, the transports to exclude.",
};

/// The allow or deny list of network devices.
pub const NET_DEVICES: Setting = Setting {
    name: "UCT_NET_DEVICES",
    kind: Kind::Names,
    default: "all",
    doc: "The network devices that may be selected, such as `eth0,mlx5_0:1`. After a leading `^`, the devices to exclude.",
};

/// The allow or deny list of providers.
pub const MODULES: Setting = Setting {
    name: "UCT_MODULES",
    kind: Kind::Names,
    default: "all",
    doc: "The providers to load, such as `shm,ib`. After a leading `^`, the providers not to load.",
};

/// The directory from which provider modules are loaded.
pub const MODULE_DIR: Setting = Setting {
    name: "UCT_MODULE_DIR",
    kind: Kind::Text,
    default: "",
    doc: "The directory of the `libuctrs_<name>.so` modules. By default, the directory of the library or the program, and `../lib/uctrs` relative to that directory.",
};

/// The log level of the tools and the C library.
pub const LOG_LEVEL: Setting = Setting {
    name: "UCT_LOG_LEVEL",
    kind: Kind::Choice("off|error|warn|info|debug|trace"),
    default: "warn",
    doc: "The most verbose level that the tools and the C library log to standard error. Python programs configure `logging`, and Rust programs their own `tracing` subscriber.",
};

pub(super) const ALL: [Setting; 8] =
    [TLS, NET_DEVICES, NEAR, LOCAL_RANK, MODULES, MODULE_DIR, CONFIG_FILE, LOG_LEVEL];
