//! The random operations of a seeded simulation, in which real workers communicate over a simulated network. Each
//! action posts or ends an operation, or injects a fault, and records that in the model that results are checked
//! against. `local` and `remote` are worker indices.
//!
//! A *claim* is a matched probe, as with `MPI_Mprobe`. To *withdraw* an operation is to detach it from its buffer at
//! once, and to *release* one is to let it finish unobserved. A *secondary* connection is an additional one to the same
//! worker.

use std::time::Duration;

use uct::{Access, Filter, Peer, Region, SendOptions, Settings, Source, Target};
use uct_test_support::static_pattern;

use crate::cluster::{CANARY, CONTEXT_COUNT, Cluster, OperationKind};
use crate::model::{CLASS_BITS, MessageRecord, ReceiveRecord};
use crate::network::with_network;

/// A sleep of this length lets the worker's timer for stalled receives expire.
const STALL_CHECK_DELAY: Duration = Duration::from_millis(55);

impl Cluster {
    pub fn run_random_action(&mut self) {
        self.step += 1;
        let worker_count = self.members.len();
        let local = self.random.next_below(worker_count);
        let remote = (local + 1 + self.random.next_below(worker_count - 1)) % worker_count;
        // The width of each range is the action's weight, out of 200.
        match self.random.next_below(200) {
            0..70 => self.progress_worker(local),
            70..85 => self.collect_results(local),
            85..100 => self.end_operation(local),
            100..104 => self.resolve_claim(local),
            _ if self.members[local].is_closing => self.progress_worker(local),
            104..144 => self.send_message(local, remote),
            144 => (0..24).for_each(|_| self.send_message(local, remote)),
            145..183 => self.post_receive(local, remote),
            183..188 => self.claim_message(local, remote),
            188..193 => self.flush_peer(local, remote),
            193 => self.flush_all_peers(local),
            194 => self.remove_connection(local, remote, true),
            195 => self.wait_for_stall_checks(local),
            196.. if self.has_faults && self.is_chosen(2) => self.inject_fault(local, remote),
            _ => {}
        }
    }

    /// Returns `true` once in `period` calls, on average.
    fn is_chosen(&mut self, period: usize) -> bool {
        self.random.next_below(period) == 0
    }

    fn progress_worker(&mut self, local: usize) {
        for _ in 0..=self.random.next_below(6) {
            self.members[local].worker.progress();
        }
    }

    fn wait_for_stall_checks(&mut self, local: usize) {
        if let Some(remaining_count) = self.remaining_sleep_count.checked_sub(1) {
            self.remaining_sleep_count = remaining_count;
            for _ in 0..2 {
                std::thread::sleep(STALL_CHECK_DELAY);
                self.members[local].worker.progress();
            }
        }
    }

    /// Returns the connection from `local` to `remote`, and adds a new one if the last one has ended.
    fn get_peer(&mut self, local: usize, remote: usize, is_secondary: bool) -> Peer {
        let address = self.members[remote].worker.address().to_vec();
        if is_secondary {
            self.get_peer(local, remote, false);
        }
        let (member, key) = (&mut self.members[local], (remote, is_secondary));
        if let Some(&peer) =
            member.peers.get(&key).filter(|&&peer| member.worker.check(peer).is_ok())
        {
            return peer;
        }
        let mut peer = if is_secondary {
            member.worker.add_peer_with(&address, &Settings::default()).unwrap()
        } else {
            member.worker.add_peer(&address).unwrap()
        };
        // The first call returns a peer that has connected by itself and ended, if its messages are waiting.
        if member.worker.check(peer).is_err() {
            peer = member.worker.add_peer(&address).unwrap();
        }
        trace!("worker {local}: {peer:?} is worker {remote}, is_secondary={is_secondary}");
        member.peers.insert(key, peer);
        peer
    }

    fn choose_len(&mut self) -> usize {
        let max_message = with_network(|network| network.max_message);
        let max_len = [1, 64, max_message, max_message + 1, 5 * max_message];
        let max_len = max_len[self.random.next_below(max_len.len())];
        self.random.next_below(max_len)
    }

    fn create_region(&self, local: usize, bytes: Vec<u8>) -> Region {
        self.members[local].worker.context().share(bytes, Access::all()).unwrap()
    }

    fn send_message(&mut self, local: usize, remote: usize) {
        let (index, len, is_secondary) =
            (self.model.messages.len(), self.choose_len(), self.is_chosen(5));
        let connection = self.get_peer(local, remote, is_secondary);
        let tag = (index << CLASS_BITS | self.random.next_below(1 << CLASS_BITS)) as u64;
        let options = SendOptions {
            context: self.choose_context(),
            immediate: if self.is_chosen(4) { self.random.next_u64() } else { 0 },
            synchronous: self.is_chosen(10),
        };
        let message = MessageRecord {
            sender: local,
            receiver: remote,
            connection,
            tag,
            context: options.context,
            immediate: options.immediate,
            len,
            is_synchronous: options.synchronous,
            is_cancelled: false,
            is_flushed: false,
            receive: None,
            is_delivered: false,
            collection_index: 0,
        };
        trace!("worker {local}: send {index}: {message:?}");
        self.model.messages.push(message);
        let bytes = static_pattern(index as u64, len);
        let region = self.is_chosen(3).then(|| self.create_region(local, bytes.to_vec()));
        let source: Source<'_> = match &region {
            Some(region) => region.slice(..).into(),
            None if self.is_chosen(2) => bytes.into(),
            None => bytes.to_vec().into(),
        };
        let posted = self.members[local].worker.send_with(connection, tag, source, options);
        self.add_operation(local, OperationKind::Send(index), region, posted);
    }

    fn choose_context(&mut self) -> u16 {
        if self.is_chosen(8) { CONTEXT_COUNT - 1 } else { 0 }
    }

    /// Returns a random filter, and its record for a target of any size.
    fn choose_filter(&mut self, local: usize, remote: usize) -> (Filter, ReceiveRecord) {
        let (mut tag, mut mask) = (self.random.next_u64(), [0, 0, 1, 3][self.random.next_below(4)]);
        if self.is_chosen(8)
            && let Some(message) = self.model.messages.iter().rfind(|sent| sent.receiver == local)
        {
            (tag, mask) = (message.tag, u64::MAX);
        }
        let record = ReceiveRecord {
            receiver: local,
            sender: self.is_chosen(2).then_some(remote),
            tag,
            mask,
            context: self.choose_context(),
            truncates: self.is_chosen(5),
            capacity: usize::MAX,
            posted_at: self.step,
            withdrawn_at: None,
        };
        let mut filter = Filter::tag(tag).mask(mask).context(record.context);
        if record.sender.is_some() {
            filter = filter.peer(self.get_peer(local, remote, false));
        }
        (if record.truncates { filter.truncate() } else { filter }, record)
    }

    /// Posts the receive with the record `index` into a random target, by calling `post`.
    fn post_into_random_target(
        &mut self,
        index: usize,
        post: impl FnOnce(&mut uct::Worker, Target<'_>) -> Result<uct::Request, uct::Failure>,
    ) {
        let local = self.model.receives[index].receiver;
        let max_len = 5 * with_network(|network| network.max_message);
        let mut capacity = if self.is_chosen(3) { self.choose_len() } else { max_len };
        let region = self.is_chosen(2).then(|| self.create_region(local, vec![0; capacity]));
        let target = match &region {
            Some(region) if self.is_chosen(3) => {
                Target::scatter(&[region.slice(..capacity / 9), region.slice(capacity / 9..)])
            }
            Some(region) => region.slice(..).into(),
            None if self.is_chosen(2) => vec![0; capacity].into(),
            None => {
                capacity = usize::MAX;
                Target::any_size()
            }
        };
        self.model.receives[index].capacity = capacity;
        let (record, is_region) = (self.model.receives[index], region.is_some());
        trace!("worker {local}: receive {index}: {record:?}, is_region={is_region}");
        let posted = post(&mut self.members[local].worker, target);
        self.add_operation(local, OperationKind::Receive(index), region, posted);
    }

    fn add_receive_record(&mut self, record: ReceiveRecord) -> usize {
        self.model.receives.push(record);
        self.model.receives.len() - 1
    }

    fn post_receive(&mut self, local: usize, remote: usize) {
        let (filter, record) = self.choose_filter(local, remote);
        let index = self.add_receive_record(record);
        self.post_into_random_target(index, |worker, target| worker.receive(filter, target));
    }

    /// Posts a wildcard receive for each unexpected message of `local` in `context`.
    pub fn receive_unexpected(&mut self, local: usize, context: u16) {
        let filter = Filter::ANY.context(context);
        while self.members[local].worker.probe(filter).unwrap().is_some() {
            self.step += 1;
            let index = self.add_receive_record(ReceiveRecord {
                receiver: local,
                sender: None,
                tag: 0,
                mask: 0,
                context,
                truncates: false,
                capacity: usize::MAX,
                posted_at: self.step,
                withdrawn_at: None,
            });
            let posted = self.members[local].worker.receive(filter, Target::any_size());
            self.add_operation(local, OperationKind::Receive(index), None, posted);
        }
    }

    fn claim_message(&mut self, local: usize, remote: usize) {
        let (filter, record) = self.choose_filter(local, remote);
        if let Ok(Some(message)) = self.members[local].worker.claim(filter) {
            let index = self.add_receive_record(record);
            let claimed = self.model.find_message(index, message.envelope().tag);
            trace!("worker {local}: receive {index} claims message {claimed}");
            let record = &mut self.model.receives[index];
            (record.tag, record.mask) = (message.envelope().tag, u64::MAX);
            self.members[local].claims.push((message, index));
        }
    }

    /// Receives or drops one of the messages that `local` has claimed.
    pub fn resolve_claim(&mut self, local: usize) {
        let Some((message, index)) = self.members[local].claims.pop() else { return };
        let len = message.envelope().len;
        self.step += 1;
        if self.is_chosen(3) {
            trace!("worker {local}: drops the claim of receive {index}");
            drop(message);
        } else {
            self.post_into_random_target(index, |worker, target| {
                worker.receive_claimed(message, target)
            });
            if self.model.receives[index].can_hold(len) {
                return;
            }
        }
        self.model.receives[index].withdrawn_at = Some(self.step);
    }

    /// Cancels, withdraws, releases or drops a random send or receive of `local`.
    fn end_operation(&mut self, local: usize) {
        let candidates = self.operations.iter().filter(|(_, operation)| {
            operation.worker == local
                && !operation.is_cancel_requested
                && matches!(operation.kind, OperationKind::Send(_) | OperationKind::Receive(_))
        });
        let candidates: Vec<_> = candidates.map(|(&key, _)| key).collect();
        let Some(&key) = candidates.get(self.random.next_below(candidates.len() + 1)) else {
            return;
        };
        let mut operation = self.operations.remove(&key).unwrap();
        let (worker, choice) = (&mut self.members[local].worker, self.random.next_below(8));
        trace!("worker {local}: ends {:?}, choice={choice}", operation.kind);
        let overwrite = |region: &Region| region.write(0, &vec![CANARY; region.len()]).unwrap();
        // `choice` 0 and 1 cancel by id, directly or through the canceller, as does any choice for a tracked operation.
        // From 2 on, a receive is dropped (even) or withdrawn (odd), and a send is dropped (2), released (3) or
        // withdrawn.
        match (operation.request.take_if(|_| choice >= 2), operation.kind.clone()) {
            (None, _) if choice % 2 == 0 => {
                operation.is_cancel_requested = worker.cancel_id(operation.id);
            }
            (None, _) => {
                operation.is_cancel_requested = true;
                worker.canceller().cancel(operation.id);
            }
            (Some(request), OperationKind::Receive(index)) => {
                if choice % 2 == 0 {
                    drop(request);
                } else {
                    assert!(worker.withdraw(request).is_none(), "receive {index} continues");
                }
                self.model.receives[index].withdrawn_at = Some(self.step);
                return self.withdrawn_targets.extend(operation.region.inspect(overwrite));
            }
            (Some(request), _) if choice == 2 => return drop(request),
            (Some(request), _) if choice == 3 => return worker.release(request),
            (Some(request), kind) => {
                operation.request = worker.withdraw(request);
                operation.region.iter().for_each(overwrite);
                if let (None, OperationKind::Send(index)) = (&operation.request, kind) {
                    return self.model.messages[index].is_cancelled = true;
                }
            }
        }
        self.operations.insert(key, operation);
    }

    fn list_messages(&self, is_covered: impl Fn(&MessageRecord) -> bool) -> Vec<usize> {
        let messages = &self.model.messages;
        (0..messages.len()).filter(|&index| is_covered(&messages[index])).collect()
    }

    fn flush_peer(&mut self, local: usize, remote: usize) {
        let is_secondary = self.is_chosen(5);
        let peer = self.get_peer(local, remote, is_secondary);
        let covered = self.list_messages(|message| message.connection == peer);
        trace!("worker {local}: flushes {peer:?}");
        let posted = self.members[local].worker.flush(peer);
        self.add_operation(local, OperationKind::Flush(Some(remote), covered), None, posted);
    }

    fn flush_all_peers(&mut self, local: usize) {
        let worker = &self.members[local].worker;
        let covered = self.list_messages(|message| worker.check(message.connection).is_ok());
        trace!("worker {local}: flushes all peers");
        let posted = self.members[local].worker.flush_all();
        self.add_operation(local, OperationKind::Flush(None, covered), None, posted);
    }

    fn remove_connection(&mut self, local: usize, remote: usize, is_secondary: bool) {
        if let Some(peer) = self.members[local].peers.remove(&(remote, is_secondary)) {
            trace!("worker {local}: removes {peer:?}");
            self.members[local].worker.remove_peer(peer);
        }
    }

    fn record_receiver_left(&mut self, sender: usize, receiver: usize) {
        self.model.faults[sender][receiver].has_receiver_left = true;
        self.members[sender].may_have_lost_sends = true;
    }

    fn record_link_failure(&mut self, first: usize, second: usize) {
        for (sender, receiver) in [(first, second), (second, first)] {
            self.model.faults[sender][receiver].has_link_failed = true;
            self.members[sender].may_have_lost_sends = true;
        }
    }

    pub fn close_worker(&mut self, local: usize) {
        trace!("worker {local}: closes");
        for remote in (0..self.members.len()).filter(|&remote| remote != local) {
            self.record_receiver_left(remote, local);
        }
        let member = &mut self.members[local];
        member.is_closing = true;
        let request = member.worker.start_close(Duration::from_secs(600));
        self.add_operation(local, OperationKind::Close, None, Ok(request));
    }

    fn inject_fault(&mut self, local: usize, remote: usize) {
        match self.random.next_below(8) {
            0 => self.close_worker(local),
            1..4 => {
                self.record_receiver_left(remote, local);
                self.remove_connection(local, remote, false);
            }
            4..6 => {
                let is_secondary = self.is_chosen(3);
                let peer = self.get_peer(local, remote, is_secondary);
                trace!("worker {local}: aborts {peer:?}");
                self.record_link_failure(local, remote);
                self.record_receiver_left(remote, local);
                self.members[local].worker.abort(peer);
            }
            _ => {
                trace!("a link between workers {local} and {remote} fails");
                self.record_link_failure(local, remote);
                let [first, second] = [local, remote].map(|worker| self.members[worker].interface);
                with_network(|network| network.fail_link(first, second));
            }
        }
    }
}
