//! A sender process that halts while it holds a claim on a fragment of the receiver's buffer.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use uct::{Filter, OpError};
use uct_test_support::{ChildProcess, ControlChannel, get_role, test_command};

use crate::CANARY;
use crate::fixture::*;
use crate::interpose::set_hook;

/// Several rounds long, so that a receive can time out after the first.
const LEN: usize = 40 * MIB;

/// Sends one message, and halts at its first write in the way that the role names.
#[test]
#[ignore = "the other tests of this module run it in a child process"]
fn run_halting_sender() {
    let Some(role) = get_role() else { return };
    let control = Rc::new(ControlChannel::from_stdin());
    let mut worker = create_worker(create_settings("shm"));
    let peer = worker.add_peer(&control.recv()).unwrap();
    worker.send_and_wait(peer, 0, b"connected", TIMEOUT).unwrap();
    let send = worker.send(peer, 1, pattern(1, LEN)).unwrap();
    let (parent, mut has_halted) = (control.clone(), false);
    set_hook(move |call| {
        if std::mem::replace(&mut has_halted, true) {
            return call.execute();
        }
        let early_result = (role == "stop after").then(|| call.execute());
        parent.send(b"claimed");
        if role == "sleep before" {
            parent.recv();
        } else {
            // SAFETY: `raise` has no preconditions.
            unsafe { libc::raise(libc::SIGSTOP) };
        }
        let result = early_result.unwrap_or_else(|| call.execute());
        parent.send(result.to_string().as_bytes());
        result
    });
    // The receiver takes the message over first, because this side does not answer.
    control.recv();
    worker.wait(send).unwrap();
}

/// Lets a receive time out while its sender is halted as `role` says, and then lets the sender continue. Returns the
/// number of bytes that the sender's write has reported, unless the sender is killed instead.
fn time_out_during_claim(role: &str, kills_sender: bool) -> Option<usize> {
    let sender = Rc::new(ChildProcess::spawn(test_command("revocation::run_halting_sender", role)));
    let mut worker = create_worker(host_settings("shm"));
    sender.control().send(worker.address());
    worker.receive_and_wait(Filter::tag(0), &mut [0; 16], TIMEOUT).unwrap();
    worker.wait_until(TIMEOUT, |worker| worker.probe(Filter::tag(1)).unwrap()).unwrap();
    let has_claim = Rc::new(Cell::new(false));
    let (child, flag) = (sender.clone(), has_claim.clone());
    set_hook(move |call| {
        if !flag.replace(true) {
            child.control().send(b"continue");
            assert_eq!(child.control().recv(), b"claimed");
            if kills_sender {
                child.kill();
            }
        }
        call.execute()
    });
    let mut buffer = vec![0; LEN];
    // SAFETY: `buffer` is not accessed until the receive has been withdrawn.
    let target = unsafe { uct::Target::host(buffer.as_mut_ptr(), LEN, None) };
    let receive = worker.receive(Filter::tag(1), target).unwrap();
    while !has_claim.get() {
        assert!(!worker.wait_for(&receive, Some(Duration::ZERO)));
    }
    if kills_sender {
        assert_eq!(worker.wait(receive).unwrap_err().code(), OpError::PeerLost);
        return None;
    }
    // This is what a blocking receive does when it times out.
    assert!(worker.withdraw(receive).is_none());
    buffer.fill(CANARY);
    if role == "sleep before" {
        sender.control().send(b"continue");
    } else {
        sender.resume();
    }
    let written_len = String::from_utf8(sender.control().recv()).unwrap().parse().unwrap();
    let receive = worker.receive(Filter::tag(1), vec![0; LEN]).unwrap();
    assert_bytes(&worker.wait(receive).unwrap().buffer, &pattern(1, LEN), "the message");
    assert_bytes(&buffer, &vec![CANARY; LEN], "the canary");
    set_hook(|call| call.execute());
    Rc::into_inner(sender).unwrap().join();
    Some(written_len)
}

#[test]
fn sender_that_is_stopped_between_its_claim_and_its_write_writes_nothing() {
    assert_eq!(time_out_during_claim("stop before", false), Some(0));
}

#[test]
fn sender_that_sleeps_between_its_claim_and_its_write_writes_nothing() {
    assert_eq!(time_out_during_claim("sleep before", false), Some(0));
}

#[test]
fn sender_that_is_stopped_before_it_releases_its_claim_holds_nothing_up() {
    assert!(time_out_during_claim("stop after", false) > Some(0));
}

#[test]
fn sender_that_is_killed_with_a_claim_fails_the_receive() {
    assert_eq!(time_out_during_claim("stop before", true), None);
}
