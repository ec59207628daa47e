//! Tests of the output and exit status of `uct_info`.

use serde_json::Value;

use crate::{info_command, run_tool};

#[track_caller]
fn find_by_name<'a>(list: &'a Value, name: &str) -> &'a Value {
    list.as_array().unwrap().iter().find(|entry| entry["name"] == name).expect(name)
}

#[test]
fn summary_is_short_and_options_add_details() {
    let summary = run_tool(&mut info_command("")).expect_success();
    assert!(
        summary.contains("shm: usable (built-in)") && !summary.contains("emulated"),
        "{summary}"
    );
    let tcp = run_tool(&mut info_command("-d -t TCP")).expect_success();
    assert!(tcp.contains("tcp on lo") && !tcp.contains("shm on"), "{tcp}");
    assert!(tcp.lines().any(|line| line.contains("emulated") && line.contains(" put ")), "{tcp}");
    assert!(run_tool(&mut info_command("-v")).expect_success().contains(env!("CARGO_PKG_VERSION")));
    assert!(run_tool(&mut info_command("-T")).expect_success().contains("this process"));
}

#[test]
fn json_has_providers_transports_and_each_rejection() {
    let report = &run_tool(info_command("--json").env("UCT_TLS", "^tcp")).parse_json()[0];
    let provider = find_by_name(&report["providers"], "shm");
    assert!(provider["origin"] == "built-in" && provider["available"] == true, "{provider}");
    let shm = find_by_name(&report["transports"], "shm");
    assert!(shm["provider"] == "shm" && shm["device"] == "memory", "{shm}");
    assert_eq!(shm["operations"]["put"], "native");
    assert_eq!(report["transports"].as_array().unwrap().len(), 1);
    assert_eq!(find_by_name(&report["rejected"], "tcp")["reason"], "excluded by UCT_TLS=^tcp");
}

#[test]
fn invalid_module_is_reported_and_other_providers_load() {
    let directory = tempfile::tempdir().unwrap();
    std::fs::write(directory.path().join("libuctrs_odd\"name.so"), "no library").unwrap();
    let mut command = info_command("--json --require shm");
    let output =
        run_tool(command.env("UCT_MODULE_DIR", directory.path()).env_remove("UCT_MODULES"));
    output.assert_exit(0, "libuctrs_odd\"name.so");
    assert_eq!(output.stderr.lines().count(), 1, "{output:#?}");
    let report: Value = output.stdout.parse().unwrap();
    let broken = find_by_name(&report["providers"], "odd\"name");
    assert!(broken["available"] == false && broken["reason"].is_string(), "{broken}");
}

#[test]
fn require_sets_the_exit_status() {
    assert_eq!(run_tool(&mut info_command("--require shm --require tcp")).expect_success(), "");
    run_tool(&mut info_command("--require rc_verbs")).assert_exit(1, "transport rc_verbs");
    run_tool(info_command("--require shm").env("UCT_TLS", "tcp"))
        .assert_exit(1, "excluded by UCT_TLS=tcp");
}

#[test]
fn settings_show_their_value_and_origin() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "tcp_timeout = '9s'\ntls = 'tcp'").unwrap();
    let text =
        run_tool(info_command("-c").env("UCT_CONFIG_FILE", file.path()).env("UCT_TLS", "shm"))
            .expect_success();
    let lines: Vec<_> =
        text.lines().map(|line| line.split_whitespace().collect::<String>()).collect();
    for line in ["UCT_TLS=shm#environment", "UCT_TCP_TIMEOUT=9s#file", "UCT_FALLBACK=yes#default"] {
        assert!(lines.contains(&line.into()), "{line} in {text}");
    }
    assert!(
        run_tool(&mut info_command("-f"))
            .expect_success()
            .contains("# The transports that may be selected")
    );
}

#[test]
fn invalid_usage_exits_with_2_and_unknown_setting_warns() {
    run_tool(&mut info_command("--nonsense")).assert_exit(2, "--nonsense");
    run_tool(info_command("").env("UCT_LOG_LEVEL", "loud")).assert_exit(2, "UCT_LOG_LEVEL");
    run_tool(info_command("").env("UCT_TCP_TIMEOUT", "soon")).assert_exit(2, "UCT_TCP_TIMEOUT");
    run_tool(info_command("").env("UCT_TSL", "shm")).assert_exit(0, "did you mean UCT_TLS");
}

#[test]
fn peer_option_shows_the_selection_and_the_rejections() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let query_peer = |remote_transports: &str, local_transports: &str| {
        run_tool(info_command("--address").arg(file.path()).env("UCT_TLS", remote_transports))
            .expect_success();
        run_tool(info_command("--json --peer").arg(file.path()).env("UCT_TLS", local_transports))
    };
    assert_eq!(
        query_peer("all", "all").parse_json()[0]["peer"]["host"]["chosen"]["transport"],
        "shm"
    );
    let choice = &query_peer("tcp", "all").parse_json()[0]["peer"]["host"];
    assert_eq!(choice["chosen"]["transport"], "tcp");
    assert_eq!(choice["rejected"][0]["reason"], "the peer does not offer it");
    query_peer("tcp", "shm").assert_exit(1, "no transport reaches the peer");
    run_tool(&mut info_command("--peer /dev/zero")).assert_exit(1, "worker address");
}

#[test]
fn protocols_option_lists_the_eager_and_rendezvous_ranges() {
    let text = run_tool(&mut info_command("-p -t tcp")).expect_success();
    assert!(text.starts_with("Protocols over tcp:") && !text.contains("shm"), "{text}");
    assert!(text.contains("active-message rendezvous"), "{text}");
    let report = &run_tool(&mut info_command("--json --protocols -t shm")).parse_json()[0];
    let [eager, rendezvous] = [0, 1].map(|index| &report["protocols"][index]);
    assert!(eager["protocol"] == "eager" && eager["min_length"] == 0, "{eager}");
    assert_eq!(rendezvous["min_length"], eager["max_length"].as_u64().unwrap() + 1);
    assert!(
        rendezvous["protocol"] == "cooperative rendezvous" && rendezvous["max_length"].is_null()
    );
}
