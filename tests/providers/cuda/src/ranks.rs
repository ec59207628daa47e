//! A fixture that runs a test as a job of several processes (ranks). Each has a GPU stream and a *proxy*, the host
//! thread that performs transfers on behalf of that stream.
//!
//! An *inbox* is the target of a put-with-signal: a counter (the signal) and an optional region. An *outbox* is the
//! initiator's handle to it.

use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering};

use uct::bootstrap::Bootstrap;
use uct::{Access, Context, Inbox, Outbox, Peer, Proxy, Region, Settings, Stream, Worker, World};
use uct_core::provider::{self, StreamCommand};
use uct_test_support::worker::TIMEOUT;
use uct_test_support::{
    ChildProcess, get_devices, get_network_transport, get_role, pattern, self_command,
};

/// The transports of a job, and whether it uses a GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct JobConfig {
    /// The value of `UCT_TLS`. `tcp` stands for the network transport under test.
    pub transports: &'static str,
    /// If `false`, the context has no accelerator at all.
    pub has_gpu: bool,
}

impl JobConfig {
    /// Peers map both GPU memory and signal counters.
    pub const MAPPED: Self = Self { transports: "shm,cuda_ipc", has_gpu: true };
    /// Peers map nothing.
    pub const NETWORK: Self = Self { transports: "tcp", has_gpu: true };
    /// Shared memory, and no GPU.
    pub const HOST_SHM: Self = Self { transports: "shm", has_gpu: false };
    /// The network, and no GPU.
    pub const HOST_NETWORK: Self = Self { transports: "tcp", has_gpu: false };
    /// Every path by which a stream can reach a peer.
    pub const ALL: [Self; 6] = [
        Self::MAPPED,
        Self::NETWORK,
        Self { transports: "tcp,cuda_ipc", has_gpu: true },
        Self { transports: "shm", has_gpu: true },
        Self::HOST_SHM,
        Self::HOST_NETWORK,
    ];

    /// Returns whether peers map each other's GPU memory.
    pub fn maps_gpu_memory(self) -> bool {
        self.transports.contains("cuda_ipc")
    }

    /// Creates a context with only these transports.
    pub fn create_context(self) -> Context {
        let mut settings = Settings::default()
            .with("tls", self.transports.replace("tcp", &get_network_transport()))
            .with("net_devices", get_devices());
        if !self.has_gpu {
            settings.set("modules", "^cuda_ipc");
        }
        Context::new(settings).unwrap()
    }
}

/// The role of a rank other than 0: the index of its job in this program, its rank, and the bootstrap file.
type RankRole = (usize, usize, PathBuf);

/// Runs `body` as a job of `rank_count` ranks, once for each of `configs`. This process is rank 0.
///
/// The other ranks run this program again with the same arguments, up to this call. They must succeed or be killed.
pub fn run_ranks(rank_count: usize, configs: &[JobConfig], body: impl Fn(Rank)) {
    static NEXT_JOB_INDEX: AtomicUsize = AtomicUsize::new(0);
    let role = get_role().and_then(|role| serde_json::from_str::<RankRole>(&role).ok());
    for &config in configs {
        let job_index = NEXT_JOB_INDEX.fetch_add(1, Ordering::Relaxed);
        if let Some((own_job_index, rank, bootstrap_file)) = &role {
            if *own_job_index == job_index {
                body(Rank::join(config, *rank, rank_count, bootstrap_file.clone()));
                std::process::exit(0);
            }
            continue;
        }
        eprintln!("{config:?}");
        let directory = tempfile::tempdir().unwrap();
        let bootstrap_file = directory.path().join("id");
        let spawn_rank = |rank| {
            let role: RankRole = (job_index, rank, bootstrap_file.clone());
            let mut command = self_command(&[], &serde_json::to_string(&role).unwrap());
            command.args(std::env::args().skip(1));
            ChildProcess::spawn(command)
        };
        let children: Vec<_> = (1..rank_count).map(spawn_rank).collect();
        body(Rank::join(config, 0, rank_count, bootstrap_file));
        for mut child in children {
            let status = child.wait();
            assert!(
                status.success() || status.signal() == Some(libc::SIGKILL),
                "a rank failed: {status}"
            );
        }
    }
}

/// One process of a job.
pub struct Rank {
    /// The job's configuration.
    pub config: JobConfig,
    /// This process's rank.
    pub index: usize,
    /// A GPU stream, or a host stream if the job has no GPU.
    pub stream: Stream,
    /// The proxy that performs the transfers of `stream`.
    pub proxy: Proxy,
    /// The proxy's peers, by rank.
    pub peers: Vec<Peer>,
    /// The job as `worker` sees it.
    pub world: World,
    /// A second worker, for the test's own messages.
    pub worker: Worker,
}

impl Rank {
    fn join(config: JobConfig, index: usize, rank_count: usize, bootstrap_file: PathBuf) -> Self {
        let context = config.create_context();
        let [mut worker, mut proxy_worker] = [(); 2].map(|()| context.worker().unwrap());
        let world = Bootstrap::new()
            .rank(index, rank_count)
            .file(bootstrap_file)
            .join(&mut worker)
            .unwrap();
        let (address, mut peers) =
            (proxy_worker.address().to_vec(), vec![Peer::default(); rank_count]);
        for distance in 0..rank_count {
            let (target, source) =
                ((index + distance) % rank_count, (index + rank_count - distance) % rank_count);
            let source_address =
                world.send_receive(&mut worker, target, source, 0, &address).unwrap();
            peers[source] = proxy_worker.add_peer(&source_address).unwrap();
        }
        let proxy = Proxy::start(proxy_worker).unwrap();
        let mut stream =
            if config.has_gpu { proxy.new_stream(0) } else { proxy.host_stream() }.unwrap();
        stream.set_timeout(TIMEOUT);
        Self { config, index, stream, proxy, peers, world, worker }
    }

    /// The proxy's peer for the other of two ranks.
    pub fn other_peer(&self) -> Peer {
        self.peers[1 - self.index]
    }

    /// Waits until every rank has called `barrier`.
    pub fn barrier(&mut self) {
        self.world.barrier(&mut self.worker).unwrap();
    }

    /// Sends `bytes` to the other of two ranks, and returns the bytes that it sent.
    pub fn exchange_bytes(&mut self, bytes: &[u8]) -> Vec<u8> {
        self.world.send_receive(&mut self.worker, 1 - self.index, 1 - self.index, 1, bytes).unwrap()
    }

    /// Creates an inbox for the other of two ranks, and opens the inbox that the other rank creates.
    pub fn connect_mailboxes(&mut self, region: Option<&Region>) -> (Inbox, Outbox) {
        let inbox = self.proxy.inbox(self.other_peer(), region).unwrap();
        let key = self.exchange_bytes(inbox.key());
        let outbox = self.proxy.outbox(self.other_peer(), &key, TIMEOUT).unwrap();
        (inbox, outbox)
    }

    /// Creates an inbox of this rank for itself, and an outbox that leads to it.
    pub fn create_loopback_mailbox(&self, region: Option<&Region>) -> (Inbox, Outbox) {
        let inbox = self.proxy.inbox(self.peers[self.index], region).unwrap();
        let outbox = self.proxy.outbox(self.peers[self.index], inbox.key(), TIMEOUT).unwrap();
        (inbox, outbox)
    }

    /// Allocates a host region that holds the pattern of `seed`.
    pub fn allocate_on_host(&self, seed: u64, len: usize) -> Region {
        let region = self.proxy.context().allocate(len, Access::all()).unwrap();
        region.write(0, &pattern(seed, len)).map(|()| region).unwrap()
    }

    /// Allocates a region that holds the pattern of `seed`: on the GPU, or on the host if the job has no GPU.
    pub fn allocate(&self, seed: u64, len: usize) -> Region {
        if !self.config.has_gpu {
            return self.allocate_on_host(seed, len);
        }
        let region = self.proxy.context().allocate_on_gpu(0, len, Access::all()).unwrap();
        region.write(0, &pattern(seed, len)).map(|()| region).unwrap()
    }

    /// Enqueues a copy on the stream, as the application would. Each side is a region that outlives the copy, and
    /// an offset.
    pub fn enqueue_copy(&self, target: (&Region, usize), source: (&Region, usize), len: usize) {
        assert!(target.1 + len <= target.0.len() && source.1 + len <= source.0.len());
        let [to, from] = [target, source].map(|(region, offset)| region.as_ptr() as usize + offset);
        // SAFETY: both ranges are inside their regions, which the test keeps until the stream is synchronized.
        unsafe {
            match self.stream.handle().zip(self.proxy.context().accelerator()) {
                Some((handle, accelerator)) => accelerator
                    .enqueue(
                        provider::Stream { device: 0, handle },
                        &[StreamCommand::Copy { to, from, len }],
                    )
                    .unwrap(),
                None => std::ptr::copy(from as *const u8, to as *mut u8, len),
            }
        }
    }

    /// Waits for the stream, and asserts that its operations succeeded.
    #[track_caller]
    pub fn synchronize(&mut self) {
        self.stream.synchronize(TIMEOUT).unwrap();
    }

    /// Ends this process with SIGKILL, so that nothing is closed in order.
    pub fn crash(self) -> ! {
        // SAFETY: `raise` has no preconditions.
        unsafe { libc::raise(libc::SIGKILL) };
        unreachable!("SIGKILL ends the process")
    }
}
