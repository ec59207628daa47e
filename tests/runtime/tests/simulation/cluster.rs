//! The workers of a seeded simulation, their pending operations, and the check of each result against the model, which
//! records every message and receive. A *round* is a series of random actions, after which all messages are received.
//!
//! A *claim* is a matched probe, as with `MPI_Mprobe`. A *withdrawn* operation has been detached from its buffer. A
//! *secondary* connection is an additional one to the same worker.

use std::collections::BTreeMap;
use std::mem::ManuallyDrop;

use ucs::blob::Format;
use uct::{
    Context, Done, Failure, Filter, Message, OpError, Peer, Region, Request, RequestId, Settings,
    Worker,
};
use uct_test_support::worker::read_region;
use uct_test_support::{NO_MODULE_DIR, Random, assert_bytes, static_pattern};

use crate::model::Model;
use crate::network::{Network, with_network};

/// The byte that is written over a buffer as soon as its operation has been withdrawn.
pub const CANARY: u8 = 0xca;
pub const CONTEXT_COUNT: u16 = 2;
/// A cluster that is still busy after this many progress calls for each worker has a livelock.
const MAX_POLL_COUNT: usize = 200_000;

/// What an operation is, with its index in the model.
#[derive(Clone, Debug)]
pub enum OperationKind {
    Send(usize),
    Receive(usize),
    /// A flush of the connection to this worker, or of all, with the messages that it covers.
    Flush(Option<usize>, Vec<usize>),
    /// The close of the whole worker.
    Close,
}

/// An operation that the worker with the index `worker` has posted, and whose result has not been checked.
pub struct Operation {
    pub worker: usize,
    pub kind: OperationKind,
    /// `None` if the operation reports to the completion queue.
    pub request: Option<Request>,
    pub id: RequestId,
    /// The source or target, if that is a region.
    pub region: Option<Region>,
    pub is_cancel_requested: bool,
}

/// A worker, with its handles to the other workers.
pub struct Member {
    /// It is leaked by a failed check, because dropping it would wait for its peers.
    pub worker: ManuallyDrop<Worker>,
    /// The worker's index in the network.
    pub interface: usize,
    /// The connections, by remote worker and by whether they are secondary.
    pub peers: BTreeMap<(usize, bool), Peer>,
    /// The claimed messages, each with the index of its receive record.
    pub claims: Vec<(Message, usize)>,
    pub is_closing: bool,
    /// Whether a fault in any round may have made a send of this worker undeliverable.
    pub may_have_lost_sends: bool,
}

/// The state of one simulation.
pub struct Cluster {
    pub random: Random,
    pub members: Vec<Member>,
    pub model: Model,
    /// The pending operations, by the step at which they were posted.
    pub operations: BTreeMap<u64, Operation>,
    /// The targets of withdrawn receives, which must keep their canary bytes.
    pub withdrawn_targets: Vec<Region>,
    pub step: u64,
    /// Whether the actions include aborts, removals, closes and link failures.
    pub has_faults: bool,
    /// How many more times an action may sleep until the workers' timers expire.
    pub remaining_sleep_count: usize,
}

/// Returns the random id in a worker's address, which decides between two simultaneous connect requests.
fn get_worker_id(worker: &Worker) -> u64 {
    // These tuples mirror the wire format of the library's private address types. The worker id is the first field.
    type InterfaceAddress = (String, String, usize, u32, bool, Vec<u8>);
    type WorkerAddress = (u64, u64, String, usize, Vec<InterfaceAddress>);
    let format = Format { name: "worker address", tag: *b"wrk", version: 3 };
    format.decode::<WorkerAddress>(worker.address()).unwrap().0
}

impl Cluster {
    pub fn new(seed: u64) -> Self {
        with_network(|network| *network = Network::new(seed));
        let mut random = Random(seed);
        let settings = Settings::default()
            .with("modules", "sim")
            .with("module_dir", NO_MODULE_DIR)
            .with("close_timeout", "600s")
            .with("unexpected_limit", ["256m", "256m", "16k", "0"][random.next_below(4)]);
        let context = Context::new(settings).unwrap();
        let create_member = |interface| Member {
            worker: ManuallyDrop::new(context.worker().unwrap()),
            interface,
            peers: BTreeMap::new(),
            claims: Vec::new(),
            is_closing: false,
            may_have_lost_sends: false,
        };
        let mut members: Vec<_> = (0..3 + random.next_below(2)).map(create_member).collect();
        members.sort_by_key(|member| get_worker_id(&member.worker));
        trace!("interfaces: {:?}", Vec::from_iter(members.iter().map(|member| member.interface)));
        Self {
            model: Model::new(members.len()),
            members,
            operations: BTreeMap::new(),
            withdrawn_targets: Vec::new(),
            step: 0,
            has_faults: random.next_below(4) > 0,
            remaining_sleep_count: if random.next_below(16) == 0 { 3 } else { 0 },
            random,
        }
    }

    /// Records an operation that was posted, or checks the failure of one that was refused.
    pub fn add_operation(
        &mut self,
        worker: usize,
        kind: OperationKind,
        region: Option<Region>,
        posted: Result<Request, Failure>,
    ) {
        self.step += 1;
        let (id, is_cancel_requested) = (RequestId::default(), false);
        let mut operation =
            Operation { worker, kind, request: None, id, region, is_cancel_requested };
        let worker = &mut self.members[worker].worker;
        match posted {
            Err(failure) => return self.check_result(operation, Err(failure)),
            Ok(request) if self.random.next_below(4) == 0 => {
                operation.id = worker.track(request, self.step);
            }
            Ok(request) => {
                operation.id = worker.request_id(&request);
                operation.request = Some(request);
            }
        }
        self.operations.insert(self.step, operation);
    }

    /// Checks the results of the operations of `worker` that are done.
    pub fn collect_results(&mut self, worker: usize) {
        while let Some(completion) = self.members[worker].worker.next_completion() {
            let operation = self.operations.remove(&completion.user_data);
            self.check_result(operation.expect("an operation completed twice"), completion.result);
        }
        let is_done = |_: &u64, operation: &mut Operation| {
            let request = operation.request.as_ref().filter(|_| operation.worker == worker);
            request.is_some_and(|request| self.members[worker].worker.is_done(request))
        };
        for (_, mut operation) in Vec::from_iter(self.operations.extract_if(.., is_done)) {
            let result = self.members[worker].worker.wait(operation.request.take().unwrap());
            self.check_result(operation, result);
        }
        while let Some((peer, failure)) = self.members[worker].worker.next_ended() {
            trace!("  worker {worker}: {peer:?} has ended: {failure}");
            assert_ne!(failure.code(), OpError::Protocol, "{failure}");
        }
    }

    fn check_result(&mut self, operation: Operation, result: Result<Done, Failure>) {
        let Operation { worker, kind, region, is_cancel_requested, .. } = operation;
        trace!("  worker {worker}: {kind:?}: {:?}", result.as_ref().map(|done| done.tag >> 2));
        let code = result.as_ref().err().map(Failure::code);
        if code == Some(OpError::Cancelled) {
            assert!(is_cancel_requested, "{kind:?} was cancelled without a request");
            if let OperationKind::Send(index) = kind {
                self.model.messages[index].is_cancelled = true;
            }
            return;
        }
        let faults = &self.model.faults[worker];
        match (kind, result) {
            (OperationKind::Send(index), Ok(_)) => {
                let message = &self.model.messages[index];
                let has_receive = self.model.receives.iter().any(|record| record.matches(message));
                assert!(has_receive || !message.is_synchronous, "send {index} needed no receive");
            }
            (OperationKind::Send(index), Err(failure)) => {
                assert!(self.model.get_faults(index).has_any(), "send {index}: {failure}");
            }
            (OperationKind::Flush(_, messages), Ok(_)) => {
                messages.into_iter().for_each(|index| self.model.messages[index].is_flushed = true);
            }
            (OperationKind::Flush(remote, _), Err(failure)) => {
                let may_fail = remote.map_or_else(
                    || {
                        faults.iter().any(|faults| faults.has_any())
                            || self.members[worker].may_have_lost_sends
                    },
                    |remote| faults[remote].has_any(),
                );
                assert!(may_fail, "flush from {worker} to {remote:?}: {failure}");
            }
            (OperationKind::Close, result) => {
                let member = &mut self.members[worker];
                member.is_closing = false;
                assert!(result.is_ok() || member.may_have_lost_sends, "{worker}: {result:?}");
            }
            (OperationKind::Receive(index), Ok(done)) => self.check_payload(index, &done, region),
            (OperationKind::Receive(index), Err(failure)) => self.check_failure(index, &failure),
        }
    }

    fn check_payload(&mut self, receive: usize, done: &Done, region: Option<Region>) {
        let index = self.model.find_message(receive, done.tag);
        self.model.consume_message(index, receive, true);
        let (message, record) = (&self.model.messages[index], &self.model.receives[receive]);
        assert!(record.can_hold(message.len), "message {index} does not fit receive {receive}");
        let len = message.len.min(record.capacity);
        let expected = (len, message.len, message.immediate);
        assert_eq!((done.len, done.message_len, done.immediate), expected, "message {index}");
        let buffer = region.map_or_else(|| done.buffer.clone(), |region| read_region(&region));
        assert_bytes(&buffer[..len], static_pattern(index as u64, len), index);
        assert!(buffer[len..] == vec![0; buffer.len() - len], "message {index} overran its length");
    }

    fn check_failure(&mut self, receive: usize, failure: &Failure) {
        let record = self.model.receives[receive];
        let Some(envelope) = failure.envelope() else {
            let may_fail = (0..self.members.len())
                .filter(|&remote| record.sender.is_none_or(|sender| sender == remote))
                .any(|remote| self.model.may_have_disconnected(record.receiver, remote));
            return assert!(may_fail, "receive {receive}: {failure}");
        };
        let index = self.model.find_message(receive, envelope.tag);
        assert_eq!(envelope.len, self.model.messages[index].len, "message {index}");
        if failure.code() == OpError::TooLarge {
            assert!(!record.can_hold(envelope.len), "receive {receive}: {failure}");
        } else {
            self.model.consume_message(index, receive, false);
        }
    }

    /// Progresses all workers until nothing more happens, and checks the results.
    fn run_until_idle(&mut self) {
        for _ in 0..MAX_POLL_COUNT {
            let members = self.members.iter_mut();
            let has_worked = members.fold(false, |any, member| member.worker.progress() | any);
            if !has_worked && with_network(|network| network.is_idle()) {
                return (0..self.members.len()).for_each(|worker| self.collect_results(worker));
            }
        }
        panic!("the workers are still busy after {MAX_POLL_COUNT} progress calls");
    }

    /// Cancels the pending receives of an idle cluster. None may have matched, or be able to match, a message.
    fn cancel_receives(&mut self) {
        for operation in self.operations.values_mut() {
            let OperationKind::Receive(index) = operation.kind else { continue };
            let (record, worker) =
                (self.model.receives[index], &mut self.members[operation.worker].worker);
            if record.sender.is_none() {
                let filter = Filter::tag(record.tag).mask(record.mask).context(record.context);
                let message = worker.probe(filter).unwrap();
                let missed = message.filter(|envelope| record.can_hold(envelope.len));
                assert_eq!(missed, None, "receive {index} has not matched a waiting message");
            }
            operation.is_cancel_requested = true;
            assert!(worker.cancel_id(operation.id), "receive {index} hangs");
        }
    }

    /// Receives all remaining messages, and checks the round.
    pub fn finish_round(&mut self) {
        trace!("finishing the round");
        for worker in 0..self.members.len() {
            while !self.members[worker].claims.is_empty() {
                self.resolve_claim(worker);
            }
        }
        self.run_until_idle();
        self.cancel_receives();
        loop {
            self.run_until_idle();
            let receive_count = self.model.receives.len();
            for worker in 0..self.members.len() {
                (0..CONTEXT_COUNT).for_each(|context| self.receive_unexpected(worker, context));
            }
            if self.model.receives.len() == receive_count {
                break;
            }
        }
        let pending = self.operations.values().map(|operation| (operation.worker, &operation.kind));
        let pending: Vec<_> = pending.collect();
        assert!(pending.is_empty(), "operations hang: {pending:?}");
        self.model.check_messages();
        for region in self.withdrawn_targets.drain(..) {
            assert_bytes(&read_region(&region), &vec![CANARY; region.len()], "a withdrawn target");
        }
        self.model = Model::new(self.members.len());
    }

    /// Drops the workers, after ending their connections.
    pub fn shut_down(mut self) {
        (0..self.members.len()).for_each(|worker| self.close_worker(worker));
        self.run_until_idle();
        assert!(self.operations.is_empty(), "closing idle workers hangs");
        self.members.into_iter().for_each(|member| drop(ManuallyDrop::into_inner(member.worker)));
    }
}
