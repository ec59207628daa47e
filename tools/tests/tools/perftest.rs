//! Tests of the results of `uct_perftest`, and of its errors for invalid usage.

use std::io::Write;
use std::net::TcpStream;

use serde_json::Value;

use crate::{ToolOutput, perftest_command, run_tool, spawn_server};

/// Runs with `--verify`, and returns the value of `key` in each report.
#[track_caller]
fn run_verified(arguments: &str, key: &str) -> Vec<Value> {
    let reports =
        run_tool(&mut perftest_command(&format!("--verify --json -n 5 {arguments}"))).parse_json();
    assert!(reports.iter().all(|report| report["verified"] == true && report["iterations"] == 5));
    reports.iter().map(|report| report[key].clone()).collect()
}

#[test]
fn every_test_verifies_on_every_transport() {
    let all_tests = "am_lat am_bw put_lat put_bw get get_bw fadd swap cswap add_mr signal_lat put_batch get_batch \
               msg_lat msg_bw";
    let all_tests: Vec<_> = all_tests.split(' ').collect();
    assert_eq!(run_verified("-s 4 --blocks 9", "test"), all_tests.repeat(2));
}

#[test]
fn every_layout_verifies_at_odd_sizes_and_offsets() {
    for transport in ["shm", "tcp"] {
        for (layout, tests, sizes) in [
            ("short", "am_lat,put_lat,signal_lat,msg_bw", "1,8191"),
            ("bcopy", "am_bw,put_bw,get_bw", "0,8191"),
            ("zcopy", "am_bw,put_lat,get,signal_lat,put_batch,msg_lat,msg_bw", "1,70001"),
        ] {
            let arguments =
                format!("-x {transport} -D {layout} -t {tests} -s {sizes} --offset 3 --blocks 3");
            assert_eq!(
                run_verified(&arguments, "layout"),
                vec![layout; 2 * tests.split(',').count()]
            );
        }
    }
}

#[test]
fn bidirectional_and_many_to_one_runs_verify() {
    for transport in ["shm", "tcp"] {
        let tests = format!("-x {transport} -t am_bw,put_bw,get_bw,msg_bw -s 9,70001");
        assert_eq!(run_verified(&format!("{tests} --both"), "streams"), [2; 8]);
        assert_eq!(run_verified(&format!("{tests} --senders 3"), "streams"), [3; 8]);
    }
}

#[test]
fn default_tests_run_without_options() {
    let table = run_tool(&mut perftest_command("-n 2 -w 0 --blocks 2")).expect_success();
    let substrings = ["shm on memory", "am_lat", "tcp on lo", "msg_bw"];
    assert!(substrings.iter().all(|substring| table.contains(substring)), "{table}");
}

#[test]
fn reported_metrics_are_consistent() {
    for report in
        run_tool(&mut perftest_command("-t am_lat,put_bw,msg_bw -s 1k --time 10ms --json"))
            .parse_json()
    {
        let get_metric = |path| report.pointer(path).and_then(Value::as_f64).expect(path);
        let (mean, rate) = (get_metric("/latency_ns/mean"), get_metric("/messages_per_s"));
        assert!((mean * rate / 1e9 - 1.0).abs() < 1e-6, "{report}");
        assert!((get_metric("/bytes_per_s") / rate - 1024.0).abs() < 1e-6, "{report}");
        assert!(get_metric("/latency_ns/p50") <= get_metric("/latency_ns/p99"), "{report}");
        let transfers_per_iteration = if report["test"] == "am_lat" { 2.0 } else { 1.0 };
        assert!(mean * transfers_per_iteration * get_metric("/iterations") >= 8.9e6, "{report}");
        assert!(report["transport"] == "shm" && report["verified"] == false, "{report}");
    }
}

#[test]
fn size_sweep_doubles_and_is_plotted() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let arguments = format!("-t put_bw,get -s 0:5,1k --svg {}", file.path().display());
    assert_eq!(run_verified(&arguments, "size"), [0, 1, 2, 4, 5, 1024].repeat(2));
    let svg = std::fs::read_to_string(file).unwrap();
    let substrings = ["<svg", "<polyline", "put_bw over shm", "get over shm", "1 KiB"];
    assert!(substrings.iter().all(|substring| svg.contains(substring)), "{svg}");
}

#[test]
fn server_ignores_an_invalid_connection_and_serves_the_client() {
    let (server, port) = spawn_server(&mut perftest_command("--json"));
    TcpStream::connect(("127.0.0.1", port)).unwrap().write_all(b"GET / HTTP/1.0\r\n\r\n").unwrap();
    let reports = run_verified(&format!("127.0.0.1 -p {port} -x tcp -t get,msg_lat"), "latency_ns");
    let server = ToolOutput::wait_for(server);
    server.assert_exit(0, "ignoring");
    let server_reports =
        server.stdout.lines().map(|line| line.parse::<Value>().unwrap()["latency_ns"].take());
    assert_eq!(server_reports.collect::<Vec<_>>(), reports);
}

#[test]
fn invalid_usage_exits_with_2_and_names_the_cause() {
    for (arguments, expected) in [
        ("-t am_late", "am_lat"),
        ("-s 8q", "not a size"),
        ("-s 1m:8", "starts above its end"),
        ("-s 2t", "1 TiB"),
        ("-n 0", "at least 1"),
        ("-O 0", "--window"),
        ("-m disk", "neither host nor cuda"),
        ("-c 0,9999", "CPU 9999"),
        ("-t fadd -s 3", "4 or 8 bytes"),
        ("-t get -D short", "zcopy, bcopy"),
        ("-t put_bw -D short -s 1m", "use zcopy"),
        ("-t am_lat --both", "ping-pong"),
        ("localhost --listen", "--listen"),
    ] {
        let output = run_tool(&mut perftest_command(arguments));
        output.assert_exit(2, expected);
        assert_eq!(output.stdout, "");
    }
    let output = run_tool(perftest_command("").env("UCT_TCP_TIMEOUT", "soon"));
    output.assert_exit(2, "UCT_TCP_TIMEOUT");
    assert_eq!(output.stderr.lines().count(), 1, "{output:#?}");
}

#[test]
fn unavailable_resource_exits_with_1() {
    run_tool(&mut perftest_command("-x rc_verbs")).assert_exit(1, "available transports: shm, tcp");
    run_tool(&mut perftest_command("-d nowhere0")).assert_exit(1, "device nowhere0");
    run_tool(&mut perftest_command("-x shm -t put_bw -m cuda")).assert_exit(1, "memory type");
    run_tool(&mut perftest_command("-t get --svg /dev/null/sweep.svg")).assert_exit(1, "sweep.svg");
}
