//! Tests of the parsing, precedence and validation of settings.

use std::time::Duration;

use ucs::ErrorKind;
use ucs::settings::{Kind, NameFilter, Origin, Setting, Settings, Switch};

const fn define_setting(name: &'static str, kind: Kind, default: &'static str) -> Setting {
    Setting { name, kind, default, doc: "" }
}
const LEVEL: Setting = define_setting("UCT_X_LEVEL", Kind::Integer(0, 15), "auto");
const SIZE: Setting = define_setting("UCT_X_SIZE", Kind::Size(1, 1 << 20), "4k");
const WAIT: Setting = define_setting("UCT_X_WAIT", Kind::Duration, "1s");
const FAST: Setting = define_setting("UCT_X_FAST", Kind::Choice("yes|no|try"), "try");
const LIST: Setting = define_setting("UCT_X_LIST", Kind::Names, "");
const SCHEMA: [Setting; 5] = [LEVEL, SIZE, WAIT, FAST, LIST];

fn load_file(bytes: &[u8]) -> ucs::Result<Settings> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    Settings::default().with("config_file", file.path().display()).merge_env()
}

#[test]
fn code_overrides_environment_overrides_file_and_zero_is_a_value() {
    let mut settings = Settings::default();
    assert_eq!(settings.number::<u8>(&LEVEL), Ok(None));
    settings.insert("UCT_X_LEVEL", "2", Origin::Environment);
    settings.insert("x_level", "1", Origin::File);
    assert_eq!(settings.number(&LEVEL), Ok(Some(2)));
    settings.set("x_level", 0);
    settings.insert("UCT_X_LEVEL", "3", Origin::Environment);
    assert_eq!(settings.raw(&LEVEL), ("0", Origin::Code));
}

#[test]
fn an_empty_value_is_unset() {
    assert_eq!(Settings::default().with("x_size", " ").number(&SIZE), Ok(Some(4096)));
}

#[test]
fn files_read_the_same_however_they_are_saved() {
    let files: [&[u8]; 3] = [
        b"UCT_X_SIZE = 8192\nUCT_X_FAST = 'yes'\nUCT_X_WAIT = '1500ms'\nUCT_X_LIST = 'a,b'\n",
        b"\xef\xbb\xbf[X]\r\nSize = '8 KB'\r\nfast = true\r\nwait = 1.5\r\nlist = ['A', 'b']\r\n",
        b"x-size = ' 8k '\nx.fast = 'ON'\nuct_x_wait = '1S 500MS'\nx_list = 'a; b,'",
    ];
    for file in files {
        let settings = load_file(file).unwrap();
        assert_eq!(settings.number(&SIZE), Ok(Some(8192)));
        assert_eq!(settings.switch(&FAST), Ok(Switch::Yes));
        assert_eq!(settings.duration(&WAIT), Ok(Some(Duration::from_millis(1500))));
        let list = settings.name_filter(&LIST);
        assert!(list.allows("a") && list.allows("b") && !list.allows("c"));
    }
}

#[test]
fn invalid_file_is_named_in_the_error() {
    for (file, cause) in [
        (&b"x_size = 8k"[..], "line 1"),
        (b"x_size = 1\nX_SIZE = 2", "twice"),
        (b"\xff\xfex", "UTF-8"),
        (&[b' '; (1 << 20) + 1], "limit of 1 MiB"),
    ] {
        let error = load_file(file).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Setting);
        assert!(
            error.to_string().starts_with("UCT_CONFIG_FILE") && error.to_string().contains(cause),
            "{error}"
        );
    }
}

#[test]
fn invalid_value_names_its_setting() {
    for (name, value) in [
        ("X_LEVEL", "16"),
        ("X_LEVEL", "two"),
        ("X_SIZE", "auto"),
        ("X_FAST", "auto"),
        ("X_WAIT", "-1"),
        ("X_LIST", "a,^b"),
    ] {
        let error =
            Settings::default().with(name, value).validate(&SCHEMA).unwrap_err().to_string();
        assert!(error.contains(name) && error.contains(value), "{error}");
    }
}

#[test]
fn an_unknown_name_gets_the_nearest_spelling() {
    let warnings = Settings::default().with("UCT_X_SZIE", 1).validate(&SCHEMA).unwrap();
    assert_eq!(
        warnings,
        ["UCT_X_SZIE (from code) is not a known setting; did you mean UCT_X_SIZE?"]
    );
    assert_eq!(ucs::settings::suggest_name("SHMM", ["tcp", "shm"]), "; did you mean shm?");
    assert_eq!(ucs::settings::suggest_name("rc", ["tcp", "shm"]), "");
}

#[test]
fn a_caret_makes_a_deny_list() {
    let filter = NameFilter::parse(" ^mlx5_0, eth1");
    assert!(!filter.allows("mlx5_0:1") && !filter.allows("eth1") && filter.allows("mlx5_1:1"));
    assert!(
        !filter.includes_explicitly("eth1")
            && NameFilter::parse("ETH1").includes_explicitly("eth1")
    );
    assert!(
        NameFilter::parse("all").allows("x") && !NameFilter::parse("all").includes_explicitly("x")
    );
    assert!(!NameFilter::parse("^all").allows("x"));
}
