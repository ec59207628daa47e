//! Joins of more ranks than the server has descriptors. The server is a child process, and one thread drives all other ranks.

use std::time::{Duration, Instant};

use rustix::process::{Resource, Rlimit, setrlimit};
use uct::bootstrap::{Bootstrap, UniqueId};
use uct::{Context, Result, Settings, World};
use uct_test_support::{ChildProcess, TIMEOUT, assert_error, run_isolated, wait_until};

use crate::fixture::{EXPIRING_TIMEOUT, create_worker, loopback_settings};

const DESCRIPTOR_LIMIT: u64 = 40;
const SIZE: usize = 60;

fn create_settings() -> Settings {
    loopback_settings().with("tls", "tcp")
}

/// Runs `body` in a child process that has [`DESCRIPTOR_LIMIT`].
fn fork_limited(body: impl FnOnce(uct_test_support::ControlChannel)) -> ChildProcess {
    // SAFETY: the only other thread is the test harness, which is waiting for this one.
    unsafe {
        ChildProcess::fork(|control| {
            setrlimit(
                Resource::Nofile,
                Rlimit { current: Some(DESCRIPTOR_LIMIT), maximum: Some(DESCRIPTOR_LIMIT) },
            )
            .unwrap();
            body(control);
        })
    }
}

/// Returns a process that serves a created id, and the settings that name the id.
fn start_standalone_server() -> (ChildProcess, Settings) {
    let server = fork_limited(|control| {
        control.send(UniqueId::create(&create_settings()).unwrap().to_string().as_bytes());
        control.recv_or_eof();
    });
    let id = String::from_utf8(server.control().recv()).unwrap();
    (server, create_settings().with("bootstrap_id", id))
}

struct JoiningRank {
    worker: uct::Worker,
    join: uct::bootstrap::PendingJoin,
    result: Option<Result<World>>,
}

fn start_ranks(
    settings: &Settings,
    ranks: impl IntoIterator<Item = usize>,
    timeout: Duration,
) -> Vec<JoiningRank> {
    let context = Context::new(settings.clone()).unwrap();
    let start_rank = |rank| {
        let mut worker = context.worker().unwrap();
        let join = Bootstrap::new().rank(rank, SIZE).timeout(timeout).start(&mut worker).unwrap();
        JoiningRank { worker, join, result: None }
    };
    ranks.into_iter().map(start_rank).collect()
}

/// Polls every rank once, and returns how many have finished.
fn poll_ranks(ranks: &mut [JoiningRank]) -> usize {
    for rank in ranks.iter_mut().filter(|rank| rank.result.is_none()) {
        rank.result = rank.join.wait_for(&mut rank.worker, Duration::ZERO).transpose();
    }
    std::thread::sleep(Duration::from_millis(1));
    ranks.iter().filter(|rank| rank.result.is_some()).count()
}

fn poll_incomplete_world(ranks: &mut [JoiningRank], duration: Duration) {
    let start_time = Instant::now();
    while start_time.elapsed() < duration {
        assert_eq!(poll_ranks(ranks), 0);
    }
}

fn finish_ranks(mut ranks: Vec<JoiningRank>) -> impl Iterator<Item = Result<World>> {
    wait_until("the join", || poll_ranks(&mut ranks) == ranks.len());
    ranks.into_iter().map(|rank| rank.result.unwrap())
}

#[test]
fn rank_0_serves_more_ranks_than_it_has_descriptors() {
    run_isolated(|| {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("job").display().to_string();
        for (name, value) in [("bootstrap_file", &*path), ("bootstrap_id", "secret@127.0.0.1:5000")]
        {
            let settings = create_settings().with(name, value);
            let server = fork_limited(|_| {
                Bootstrap::new().rank(0, SIZE).join(&mut create_worker(settings.clone())).unwrap();
            });
            for world in finish_ranks(start_ranks(&settings, 1..SIZE, TIMEOUT)) {
                assert_eq!(world.unwrap().size(), SIZE);
            }
            server.join();
        }
    });
}

#[test]
fn polling_rank_that_has_withdrawn_does_not_count_and_can_restart() {
    run_isolated(|| {
        let (_server, settings) = start_standalone_server();
        let mut ranks = start_ranks(&settings, 3..SIZE, TIMEOUT);
        poll_incomplete_world(&mut ranks, Duration::from_secs(2));
        // The server has no descriptor left for these ranks. Rank 1 restarts at once, and rank 2 after its lease.
        poll_incomplete_world(&mut start_ranks(&settings, [1, 2], TIMEOUT), Duration::from_secs(1));
        ranks.extend(start_ranks(&settings, [1], TIMEOUT));
        poll_incomplete_world(&mut ranks, Duration::from_secs(6));
        ranks.extend(start_ranks(&settings, [0], TIMEOUT));
        poll_incomplete_world(&mut ranks, Duration::from_secs(1));
        ranks.extend(start_ranks(&settings, [2], TIMEOUT));
        finish_ranks(ranks).for_each(|world| assert_eq!(world.unwrap().size(), SIZE));
    });
}

#[test]
fn polling_ranks_are_told_of_a_duplicate_rank() {
    run_isolated(|| {
        let (_server, settings) = start_standalone_server();
        let mut ranks = start_ranks(&settings, 2..SIZE, TIMEOUT);
        poll_incomplete_world(&mut ranks, Duration::from_secs(2));
        ranks.extend(start_ranks(&settings, [1, 1], TIMEOUT));
        finish_ranks(ranks).for_each(|world| assert_error(world, &["duplicate rank 1"]));
    });
}

#[test]
fn polling_ranks_are_told_which_rank_is_missing() {
    run_isolated(|| {
        let (_server, settings) = start_standalone_server();
        for world in finish_ranks(start_ranks(
            &settings,
            (0..SIZE).filter(|rank| *rank != 7),
            EXPIRING_TIMEOUT,
        )) {
            assert_error(world, &["timed out: rank 7 did not join"]);
        }
    });
}
