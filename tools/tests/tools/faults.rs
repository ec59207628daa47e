//! Tests of `uct_perftest` when data is corrupted, or a process is killed or stopped.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::process::{Child, Command};

use rustix::process::{Pid, Signal, kill_process};

use crate::{ToolOutput, perftest_command, run_tool, spawn_server};

/// The stream offset of the corrupted byte, which is inside the first transfer of 60,000 bytes.
const CORRUPTED_OFFSET: usize = 20_000;

/// Copies a stream, and flips one bit of it.
fn copy_with_bit_flip(mut source: &TcpStream, mut destination: &TcpStream) {
    let (mut buffer, mut stream_offset) = ([0; 4096], 0);
    while let Ok(len @ 1..) = source.read(&mut buffer) {
        if let Some(byte) = CORRUPTED_OFFSET
            .checked_sub(stream_offset)
            .and_then(|index| buffer[..len].get_mut(index))
        {
            *byte ^= 1;
        }
        stream_offset += len;
        destination.write_all(&buffer[..len]).ok();
    }
    destination.shutdown(Shutdown::Write).ok();
}

/// Returns a `uct_perftest` command whose TCP interface is reached through a proxy that corrupts data.
fn perftest_behind_proxy(arguments: &str) -> Command {
    // The kernel picks a port that is free on 127.0.0.1, where the interface will listen.
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let proxy = TcpListener::bind(("127.0.0.2", port)).unwrap();
    std::thread::spawn(move || {
        let client = proxy.accept().unwrap().0;
        let server = TcpStream::connect(("127.0.0.1", port)).unwrap();
        std::thread::scope(|scope| {
            scope.spawn(|| copy_with_bit_flip(&client, &server));
            copy_with_bit_flip(&server, &client);
        });
    });
    let mut process = perftest_command(arguments);
    process
        .env("UCT_TCP_PORT_RANGE", port.to_string())
        .env("UCT_TCP_ADVERTISE_ADDRESS", "127.0.0.2");
    process
}

fn run_through_corrupting_proxy(arguments: &str) -> [ToolOutput; 2] {
    let (server, port) = spawn_server(&mut perftest_behind_proxy(""));
    let client = format!("127.0.0.1:{port} -x tcp -s 60000 -n 2 --blocks 1 {arguments}");
    let client = run_tool(&mut perftest_behind_proxy(&client));
    [client, ToolOutput::wait_for(server)]
}

#[test]
fn verify_detects_one_flipped_bit() {
    let tests =
        "am_lat am_bw put_lat put_bw get get_bw signal_lat put_batch get_batch msg_lat msg_bw";
    for test in tests.split(' ') {
        for process in run_through_corrupting_proxy(&format!("-t {test} --verify")) {
            process.assert_exit(1, "of transfer 0 is");
            assert_eq!(process.stdout, "");
        }
    }
    let [unverified, _] = run_through_corrupting_proxy("-t put_bw");
    assert!(!unverified.expect_success().contains("verified"));
}

/// Returns a client that has reported its first measurement and has a minute of them left, and its server.
fn start_long_run(arguments: &str) -> [Child; 2] {
    let (server, port) = spawn_server(&mut perftest_command(""));
    let sizes = ["8"; 1200].join(",");
    let arguments = format!("127.0.0.1:{port} --json --time 50ms -s {sizes} {arguments}");
    let mut client = perftest_command(&arguments).spawn().unwrap();
    BufReader::new(client.stdout.as_mut().unwrap()).read_line(&mut String::new()).unwrap();
    [client, server]
}

#[test]
fn killed_server_is_a_failure() {
    for arguments in ["-x shm -t put_lat", "-x tcp -t am_bw", "-t msg_lat"] {
        let [client, mut server] = start_long_run(arguments);
        server.kill().and_then(|()| server.wait()).unwrap();
        ToolOutput::wait_for(client).assert_exit(1, "uct_perftest: ");
    }
}

#[test]
fn stopped_server_is_a_timeout() {
    let [client, mut server] = start_long_run("-x shm -t am_lat --timeout 2s");
    kill_process(Pid::from_child(&server), Signal::STOP).unwrap();
    let client = ToolOutput::wait_for(client);
    server.kill().and_then(|()| server.wait()).unwrap();
    client.assert_exit(1, "2s");
}

#[test]
fn children_exit_with_their_parent() {
    let mut parent = perftest_command("-t am_lat,am_bw -s 1:1k --time 5s -w 1").spawn().unwrap();
    let children = format!("/proc/{0}/task/{0}/children", parent.id());
    while std::fs::read_to_string(&children).is_ok_and(|ids| ids.split_whitespace().count() < 2) {
        std::thread::sleep(std::time::Duration::from_millis(5));
    }
    parent.kill().unwrap();
    // The pipes close only when both children have exited too.
    assert_eq!(ToolOutput::wait_for(parent).stdout, "");
}
