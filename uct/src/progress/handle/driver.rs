//! What a blocking call needs of a worker, whether that is shared or not.

use std::time::{Duration, Instant};

use uct_core::OpError;

use super::{Handle, block_on};
use crate::connection::close;
use crate::progress::wait;
use crate::{Done, Failure, Peer, Request, Worker};

/// A [`Worker`] or a [`Handle`], for calls that wait in several steps.
///
/// A handle is locked only for each step, so other threads keep using it. An embedder's own driver can end waits
/// early, as for Ctrl-C; they then count as timed out.
pub trait Driver {
    /// Makes a call that does not wait.
    fn with<T>(&mut self, call: impl FnOnce(&mut Worker) -> T) -> T;

    /// As [`Worker::wait_until`].
    fn wait_until<T>(
        &mut self,
        timeout: Option<Duration>,
        ready: impl FnMut(&mut Worker) -> Option<T>,
    ) -> Option<T>;

    /// As [`Worker::wait_for`].
    fn wait_for(&mut self, request: &Request, timeout: Option<Duration>) -> bool {
        self.wait_until(timeout, |worker| worker.is_done(request).then_some(())).is_some()
    }

    /// Waits for a send or a receive as the blocking calls do: after `timeout` it is [withdrawn](Worker::withdraw), and
    /// fails with [`OpError::TimedOut`]. Returns the result, and the request of a send that then continues.
    #[inline]
    fn wait_or_withdraw(
        &mut self,
        request: Request,
        timeout: Option<Duration>,
    ) -> (Result<Done, Failure>, Option<Request>) {
        self.wait_for(&request, timeout);
        self.with(|worker| {
            if worker.is_done(&request) {
                return (worker.wait(request), None);
            }
            let (failure, pending) = wait::withdraw_timed_out(worker, request, timeout);
            (Err(failure), pending)
        })
    }

    /// Calls `post` once, as soon as [`Worker::has_room`] holds for `peer`, and subtracts the wait from `timeout`.
    #[inline]
    fn post_when_writable<T>(
        &mut self,
        peer: Peer,
        timeout: &mut Option<Duration>,
        mut post: impl FnMut(&mut Worker) -> T,
    ) -> Result<T, Failure> {
        let mut try_post = |worker: &mut Worker| worker.has_room(peer).then(|| post(worker));
        if let Some(posted) = self.with(&mut try_post) {
            return Ok(posted);
        }
        let start = Instant::now();
        let posted = self.wait_until(*timeout, try_post).ok_or_else(|| {
            let (name, code) = (self.with(|worker| worker.get_peer_name(peer)), OpError::TimedOut);
            Failure::new(
                code,
                format_args!("{name}: {code}: UCT_MAX_PENDING operations are waiting"),
            )
        });
        *timeout = timeout.map(|timeout| timeout.saturating_sub(start.elapsed()));
        posted
    }

    /// As [`Worker::close`], but the worker can be used again.
    fn close_peers(&mut self, timeout: Duration) -> ucs::Result<()> {
        let request = self.with(|worker| worker.start_close(timeout));
        let is_interrupted = !self.wait_for(&request, None);
        let (result, context) = self.with(|worker| {
            if is_interrupted {
                close::expire_worker_close(&mut worker.engine.state);
            }
            (worker.wait(request), worker.context().clone())
        });
        context.release_idle_memory();
        Ok(result.map(drop)?)
    }
}

impl Driver for Handle {
    fn with<T>(&mut self, call: impl FnOnce(&mut Worker) -> T) -> T {
        call(&mut self.lock())
    }

    fn wait_until<T>(
        &mut self,
        timeout: Option<Duration>,
        ready: impl FnMut(&mut Worker) -> Option<T>,
    ) -> Option<T> {
        block_on(Handle::wait_until(self, ready), timeout)
    }
}
