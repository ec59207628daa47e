//! Reads the transports, devices and settings under test from the environment variables.

use uct_core::Settings;

/// A value for the `module_dir` setting that contains no module, so that only linked-in providers are used.
pub const NO_MODULE_DIR: &str = "/proc";

/// Pairs of a setting's name, such as `ib_sl`, and its value.
pub type Overrides<'a> = &'a [(&'a str, &'a str)];

/// Returns settings that contain only `overrides`. `Settings::over_env` adds the process's variables.
pub fn make_settings(overrides: Overrides<'_>) -> Settings {
    overrides.iter().fold(Settings::default(), |settings, (name, value)| settings.with(name, value))
}

/// Returns the transports in `UCT_TEST_TLS`, by default `shm` and `tcp`.
pub fn get_transports() -> Vec<String> {
    let names = std::env::var("UCT_TEST_TLS").unwrap_or("shm,tcp".into());
    names.split(',').map(String::from).collect()
}

/// Returns the first of [`get_transports`] that is not `shm`, or `tcp` if there is none.
pub fn get_network_transport() -> String {
    get_transports().into_iter().find(|name| name != "shm").unwrap_or("tcp".into())
}

/// Returns the value for the `net_devices` setting: `UCT_TEST_DEVICES`, by default `lo`.
pub fn get_devices() -> String {
    std::env::var("UCT_TEST_DEVICES").unwrap_or("lo".into())
}
