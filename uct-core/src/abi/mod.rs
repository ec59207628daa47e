//! The plugin ABI: `repr(C)` function tables behind one entry symbol. Linked-in and loaded providers use the same
//! tables, and `uctrs_provider.h` is generated from this module.
//!
//! Each table entry has the contract of the corresponding trait method in [`crate::provider`].
//!
//! # Compatibility
//!
//! Every table starts with its size in bytes. The core treats entries beyond a provider's size as null, and ignores
//! entries beyond its own. These additions therefore keep [`VERSION`] and existing providers unchanged:
//!
//! - an optional entry at the end of a table;
//! - an extension, which is a separate table that [`ProviderTable::query_extension`] returns by name;
//! - a bit of [`Features`](crate::Features).
//!
//! Every other struct and enum is fixed within a version.
//!
//! # Modules
//!
//! - `sized_table`: reading a table of any size; `value` and `settings`: the types that the tables share.
//! - `provider`, `domain`, `accelerator`: one table each, the core's calls through that table, and the functions that
//!   implement the table with a Rust trait.
//! - `interface`, `interface_calls`, `interface_export`: the same three parts for the interface table.
//! - `log`: forwarding a module's log events to the host; `panic_guard`: stopping panics at the ABI boundary.

mod accelerator;
mod domain;
mod interface;
mod interface_calls;
mod interface_export;
mod log;
mod panic_guard;
mod provider;
mod settings;
mod sized_table;
mod value;

pub use accelerator::{ACCELERATOR_EXTENSION, AcceleratorTable};
pub(crate) use domain::ProviderDomain;
pub use domain::{
    DomainTable, MemoryFunction, OpenDomain, RawInterfaceOptions, RawRegistered, RawRegistration,
};
pub use interface::{
    InterfaceTable, OpenInterface, PackCallback, RawAttachment, RawImport, RawRemoteKey, Status,
};
pub(crate) use interface_calls::ProviderInterface;
pub(crate) use log::HOST;
pub use log::{Host, forward_logs};
pub use provider::{OpenExtension, ProviderTable, RawDevice};
pub use settings::{RawSetting, SettingKind, SettingValue, SettingValues};
pub use value::{ByteSink, Bytes, Owned, SetupStatus, Sink, Span};

/// The version of the plugin ABI. Only an incompatible change increments the version.
pub const VERSION: u32 = 2;

/// The name of the one symbol that a module exports. The symbol has the type [`Entry`].
pub const ENTRY_SYMBOL: &str = "uctrs_provider_entry";

/// A module's entry point, which returns a provider table that stays valid until the process exits. If `host_version`
/// differs from the provider's ABI version, the provider must not use `host`, but must still return its table so that
/// the core can report the mismatch.
pub type Entry = unsafe extern "C" fn(host_version: u32, host: *const Host) -> *const ProviderTable;

/// The registration record of a provider that is linked into the program.
#[doc(hidden)]
pub struct BuiltIn(pub &'static ProviderTable);
inventory::collect!(BuiltIn);

#[doc(hidden)]
pub use inventory;

/// Makes a [`Provider`](crate::provider::Provider) available to the registry.
///
/// - `provide!(built_in Shm)` registers the provider with the program that contains the invocation.
/// - `provide!(module Shm)` exports the provider from a `cdylib` named `uctrs_<name>`.
#[macro_export]
macro_rules! provide {
    (built_in $provider:ty) => {
        $crate::abi::inventory::submit!($crate::abi::BuiltIn(
            &const { $crate::abi::ProviderTable::new::<$provider>() }
        ));
    };
    (module $provider:ty) => {
        /// The entry point of the plugin ABI.
        ///
        /// # Safety
        /// `host` must point to a host table of ABI version `host_version`.
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn uctrs_provider_entry(
            host_version: u32,
            host: *const $crate::abi::Host,
        ) -> *const $crate::abi::ProviderTable {
            if host_version == $crate::abi::VERSION {
                // SAFETY: `host` points to a host table of `host_version`, which equals this module's version.
                unsafe { $crate::abi::forward_logs(host) };
            }
            &const { $crate::abi::ProviderTable::new::<$provider>() }
        }
    };
}
