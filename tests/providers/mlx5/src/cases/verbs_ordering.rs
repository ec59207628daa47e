//! The ordering of `rc_verbs` on a service level with adaptive routing.
//!
//! The mock HCA has no PCIe bus, so it cannot show a flush or a GPU read that passes a write. These tests therefore
//! also check the WQEs, which shows both that each barrier is posted and that no unnecessary barrier is.

use uct_core::{Access, Direction, Endpoint, MemoryType, Poster, Region, RemoteKey};
use uct_test_support::{Node, connect_nodes, progress_until};

use super::Case;
use crate::fixture::open_pair;
use crate::mock_hca::{get_sibling_path, read_trace};

const WRITE: &str = "Rc.WRITE";
const READ: &str = "Rc.READ";
const ATOMIC: &str = "Rc.FETCH_ADD";
const FENCED_WRITE: &str = "fenced Rc.WRITE";
const FENCED_READ: &str = "fenced Rc.READ";
const FENCED_ATOMIC: &str = "fenced Rc.FETCH_ADD";
const FENCED_SEND: &str = "fenced Rc.SEND_IMMEDIATE";

pub fn list_cases() -> Vec<Case> {
    let make_case = |name: &str, switches: &str, body: fn()| {
        Case::new(format!("verbs_ordering::{name}"), format!("ar_sls=0x1,{switches}"), body)
    };
    vec![
        make_case("fence_orders_short_puts", "reorder=1", fence_orders_short_puts),
        make_case(
            "fence_orders_short_puts_without_atomics",
            "reorder=2,atomics=no",
            fence_orders_short_puts,
        ),
        make_case("only_reads_and_writes_get_a_barrier", "", only_reads_and_writes_get_a_barrier),
        make_case("completed_writes_need_no_barrier", "", completed_writes_need_no_barrier),
        make_case(
            "flush_without_atomics_waits_for_writes",
            "atomics=no",
            flush_without_atomics_waits_for_writes,
        ),
        make_case("gpu_flush_follows_the_writes", "dmabuf=yes", gpu_flush_follows_the_writes),
    ]
}

/// A connection, and a host region at the server.
struct Fixture {
    client: Node,
    server: Node,
    endpoint: Endpoint,
    region: Region,
    key: RemoteKey,
}

impl Fixture {
    fn new() -> Self {
        let cuda_mock = get_sibling_path("libuct_cuda_mock.so").display().to_string();
        let overrides = [
            ("ib_keepalive", "0"),
            ("ib_pci_relaxed_ordering", "no"),
            ("cuda_lib", &cuda_mock),
            ("cuda_nvml_lib", &cuda_mock),
        ];
        let [mut client, mut server] = open_pair("rc_verbs", &overrides);
        let [endpoint, _] = connect_nodes(&mut client, &mut server).unwrap();
        let region = server.allocate(4096).unwrap();
        let key = client.unpack(endpoint, &region.key());
        client.flush(endpoint);
        Self { client, server, endpoint, region, key }
    }

    /// Calls `post` and then flushes, with no progress in between. Returns the WQEs, including those of the flush.
    fn trace_wqes(&mut self, post: impl FnOnce(&mut Poster, Endpoint, &RemoteKey)) -> Vec<String> {
        let start = read_trace().len();
        post(self.client.poster(self.endpoint), self.endpoint, &self.key);
        self.client.flush(self.endpoint);
        let wqes = read_trace().into_iter().skip(start);
        wqes.map(
            |wqe| if wqe.get("fence") == 0 { wqe.name } else { format!("fenced {}", wqe.name) },
        )
        .collect()
    }
}

/// The last put of each round must win, also if a message comes first after the fence and starts the fast path.
fn fence_orders_short_puts() {
    let Fixture { mut client, mut server, endpoint, region, key } = Fixture::new();
    let mut run_round = |round: u64, use_fence: bool| {
        client.interface().cork();
        for _ in 0..3 {
            client.post_untracked(endpoint, |poster| poster.put(&[0; 8], key.at(0)));
        }
        if use_fence {
            client.interface().fence(endpoint).unwrap();
        }
        if use_fence && round.is_multiple_of(2) {
            client.send(endpoint, 0, &[0]);
        }
        client.post_untracked(endpoint, |poster| poster.put(&round.to_ne_bytes(), key.at(0)));
        client.flush(endpoint);
        server.progress();
        region.signal(0).unwrap() == round
    };
    assert!((1..=40).all(|round| run_round(round, true)), "a put passed a fence");
    assert!(!(1..=40).all(|round| run_round(round, false)), "the mock HCA does not reorder");
}

fn only_reads_and_writes_get_a_barrier() {
    let mut fixture = Fixture::new();
    let wqes = fixture.trace_wqes(|poster, _, key| {
        poster.put(&[1], key.at(0)).unwrap();
        poster.signal(key.at(8)).unwrap();
    });
    assert_eq!(wqes, [WRITE, ATOMIC, ATOMIC], "put, signal, flush");

    let wqes = fixture.trace_wqes(|poster, endpoint, key| {
        poster.put(&[1], key.at(0)).unwrap();
        poster.fence(endpoint).unwrap();
        poster.put(&[2], key.at(0)).unwrap();
        poster.put(&[3], key.at(1)).unwrap();
    });
    assert_eq!(
        wqes,
        [WRITE, FENCED_ATOMIC, FENCED_WRITE, WRITE, ATOMIC],
        "put, fence, 2 puts, flush"
    );

    // The first message starts the fast path, so the first put is posted there.
    let wqes = fixture.trace_wqes(|poster, endpoint, key| {
        poster.fence(endpoint).unwrap();
        poster.send(endpoint, 0, &[0]).unwrap();
        poster.put(&[1], key.at(0)).unwrap();
        poster.fence(endpoint).unwrap();
        poster.send(endpoint, 0, &[0]).unwrap();
        poster.put(&[2], key.at(0)).unwrap();
    });
    assert_eq!(wqes, [FENCED_SEND, WRITE, FENCED_SEND, ATOMIC, FENCED_WRITE, ATOMIC]);

    let token = fixture.client.log.expect_completion(fixture.endpoint);
    let wqes = fixture.trace_wqes(|poster, endpoint, key| {
        poster.put(&[1], key.at(0)).unwrap();
        poster.fence(endpoint).unwrap();
        poster.get(key.at(0), 8, token).unwrap();
    });
    assert_eq!(wqes, [WRITE, FENCED_ATOMIC, FENCED_READ, ATOMIC], "put, fence, get, flush");
}

/// A put that is followed by a notification, and answered, costs no barrier.
fn completed_writes_need_no_barrier() {
    let mut fixture = Fixture::new();
    let Fixture { client, server, endpoint, key, .. } = &mut fixture;
    client.interface().put(&[1], key.at(0)).unwrap();
    client.interface().fence(*endpoint).unwrap();
    client.send(*endpoint, 0, &[0]);
    progress_until([client, server], |[_, server]| !server.log.messages.is_empty());
    server.send(server.log.messages[0].endpoint, 0, &[0]);
    progress_until([client, server], |[client, _]| !client.log.messages.is_empty());
    let wqes = fixture.trace_wqes(|poster, _, key| poster.put(&[2], key.at(0)).unwrap());
    assert_eq!(wqes, [WRITE, ATOMIC]);

    let wqes = fixture.trace_wqes(|poster, endpoint, _| {
        poster.fence(endpoint).unwrap();
        poster.send(endpoint, 0, &[0]).unwrap();
    });
    assert_eq!(wqes, [FENCED_SEND, READ], "a flush with no outstanding write is a read");
}

/// The first read only completes the unsignaled write. The second is posted after that completion.
fn flush_without_atomics_waits_for_writes() {
    let wqes = Fixture::new().trace_wqes(|poster, _, key| poster.put(&[1], key.at(0)).unwrap());
    assert_eq!(wqes, [WRITE, READ, READ]);
}

fn gpu_flush_follows_the_writes() {
    const BLOCK_COUNT: usize = 100;
    let mut fixture = Fixture::new();
    let domain = fixture.server.interface().domain();
    let gpu_region = domain.allocate(4096, MemoryType::Gpu, Access::all()).unwrap();
    let gpu_key = fixture.client.unpack(fixture.endpoint, &gpu_region.key());
    let wqes = fixture.trace_wqes(|poster, _, host_key| {
        poster.put(&[1], gpu_key.at(0)).unwrap();
        poster.signal(host_key.at(0)).unwrap();
    });
    assert_eq!(wqes, [WRITE, ATOMIC, FENCED_READ, FENCED_ATOMIC, ATOMIC], "put, signal, flush");

    // The batch needs two chains, and only the last is followed by a GPU flush.
    let source = fixture.client.allocate(8).unwrap();
    let token = fixture.client.log.expect_completion(fixture.endpoint);
    let wqes = fixture.trace_wqes(|poster, endpoint, _| {
        let mut batch = poster.batch(endpoint, Direction::Put);
        for index in 0..BLOCK_COUNT as u64 {
            batch.push(source.slice(0..8), gpu_key.at(16 * index)).unwrap();
        }
        poster.post(&batch, token).unwrap();
    });
    assert_eq!(wqes, [&[WRITE; BLOCK_COUNT][..], &[ATOMIC, FENCED_READ, ATOMIC]].concat());
}
