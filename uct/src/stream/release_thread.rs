//! The thread that releases the program's memory when a stream has passed it, without another call on that stream.
//!
//! It starts when a GPU stream first uses a region that has an owner, or is dropped with work in flight. The proxy
//! thread cannot do this job, because an owner's destructor may call the GPU driver.
//!
//! A stream has *passed* memory when it has executed the operations that use it. A region's *owner* is the program's
//! object, such as a tensor, that keeps the memory valid. The *proxy* thread performs transfers on behalf of streams,
//! and each stream's `ProxyQueue` lists the memory that is still *in flight*.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use super::proxy_queue::ProxyQueue;
use super::{lock, polling};

const MIN_POLL_INTERVAL: Duration = Duration::from_millis(1);
/// How long the thread keeps polling when it has nothing to release, so that a busy stream's calls need not wake it.
const LINGER_TIME: Duration = Duration::from_millis(20);

/// The handle of the thread, which starts on the first request.
#[derive(Default)]
pub struct ReleaseThread {
    shared: Arc<Shared>,
    /// `None` inside if the thread could not be started.
    thread: OnceLock<Option<JoinHandle<()>>>,
}

/// The state that the thread shares with its handle.
#[derive(Default)]
struct Shared {
    queues: Mutex<Vec<Arc<ProxyQueue>>>,
    /// Set by a new request, to reset the backoff. It is a hint and publishes no data.
    has_new_request: AtomicBool,
    should_stop: AtomicBool,
}

impl ReleaseThread {
    pub fn add_queue(&self, queue: &Arc<ProxyQueue>) {
        lock(&self.shared.queues).push(queue.clone());
    }

    /// Returns the queue of every stream of the proxy, whether it is live or dropped.
    pub fn get_queues(&self) -> Vec<Arc<ProxyQueue>> {
        lock(&self.shared.queues).clone()
    }

    /// Has the thread release everything that is now in flight on `queue`, once the stream has passed it.
    pub fn request_release(&self, queue: &ProxyQueue) {
        if !queue.in_flight.request_background_release() {
            return;
        }
        self.shared.has_new_request.store(true, Ordering::Relaxed);
        if let Some(thread) = self.thread.get_or_init(|| self.spawn_thread()) {
            thread.thread().unpark();
        }
    }

    fn spawn_thread(&self) -> Option<JoinHandle<()>> {
        let shared = self.shared.clone();
        let thread = std::thread::Builder::new().name("uct-release".into());
        let warn = |error: &std::io::Error| {
            tracing::warn!(
                "cannot start the release thread, so a stream releases memory only in its next call: {error}"
            );
        };
        thread.spawn(move || shared.run_release_loop()).inspect_err(warn).ok()
    }

    /// Stops the thread and waits for it, unless it is the calling thread.
    pub fn stop(&mut self) {
        // `unpark` orders this store before the thread's next load.
        self.shared.should_stop.store(true, Ordering::Relaxed);
        if let Some(thread) = self.thread.take().flatten() {
            thread.thread().unpark();
            if thread.thread().id() != std::thread::current().id() {
                _ = thread.join();
            }
        }
    }
}

impl Shared {
    fn run_release_loop(&self) {
        let mut last_request = Instant::now();
        while !self.should_stop.load(Ordering::Relaxed) {
            if self.has_new_request.swap(false, Ordering::Relaxed) {
                last_request = Instant::now();
            }
            let queues = lock(&self.queues).clone();
            let mut has_pending = false;
            for queue in queues {
                has_pending |= queue.in_flight.release_in_background(&queue);
            }
            let elapsed = last_request.elapsed();
            if has_pending || elapsed < LINGER_TIME {
                let backoff = polling::get_sleep_time(elapsed).unwrap_or_default();
                std::thread::sleep(backoff.max(MIN_POLL_INTERVAL));
            } else if !self.has_new_request.load(Ordering::Relaxed) {
                std::thread::park();
            }
        }
    }
}
