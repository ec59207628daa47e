//! Withdrawing and dropping operations at every stage: no message is lost, and no buffer is accessed afterwards.

use std::time::Duration;

use uct::{Access, Context, Filter, Handle, OpError, Region, Target, block_on};

use crate::fixture::*;

/// Longer than a shared-memory ring and a socket buffer, and than the host pipeline.
const LONG_LEN: usize = 5 * MIB + 77;
const CANARY: u8 = 0xca;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Stage {
    /// The message has not been sent.
    Posted,
    /// The receive has matched, and each worker has then made this many progress calls.
    Matched(usize),
    Done,
}

const STAGES: [Stage; 6] = {
    use Stage::*;
    [Posted, Matched(0), Matched(1), Matched(2), Matched(4), Done]
};

#[derive(Clone, Copy, Debug, PartialEq)]
enum TargetKind {
    Vec,
    LongerVec,
    AnySize,
    Slice,
    Raw,
    Scatter,
    Truncating,
}

/// Creates a target of `kind` for a message of `len` bytes, in `region` unless it is a vector.
fn create_target<'a>(
    kind: TargetKind,
    context: &Context,
    region: &'a Region,
    len: usize,
) -> Target<'a> {
    match kind {
        TargetKind::Vec => vec![0; len].into(),
        TargetKind::LongerVec => vec![0; len + 1].into(),
        TargetKind::AnySize => Target::any_size(),
        TargetKind::Slice => region.slice(..).into(),
        // SAFETY: `region` outlives the receive, and is not accessed until that has been withdrawn.
        TargetKind::Raw => unsafe { Target::raw(context, region.as_ptr(), len, None) },
        TargetKind::Scatter => Target::scatter(&[region.slice(7..), region.slice(..7)]),
        TargetKind::Truncating => region.slice(..len / 2).into(),
    }
}

/// Sends `source`, ends its receive into `target` at each stage, and checks that the message is received again, ahead
/// of a later one, and that a canary in `target` survives.
fn check_stages(pair: &mut Pair, source: &Region, target: &Region, kind: TargetKind, drops: bool) {
    let (context, len) = (pair.receiver.context().clone(), source.len());
    let canary = vec![CANARY; len];
    for (seed, stage) in (0..).zip(STAGES) {
        let subject = format!("{kind:?}, {stage:?}, len={len}, drops={drops}");
        let bytes = pattern(seed, len);
        source.write(0, &bytes).unwrap();
        let post_sends = |pair: &mut Pair| {
            let send = pair.sender.send(pair.to_receiver, 1, source.slice(..)).unwrap();
            pair.post_send(1, b"later");
            pair.wait_for_message(1);
            send
        };
        let early_send = (stage != Stage::Posted).then(|| post_sends(pair));
        let filter = Filter::tag(1).peer(pair.to_sender).truncate();
        let receive = pair.receiver.receive(filter, create_target(kind, &context, target, len));
        let receive = receive.unwrap();
        match stage {
            Stage::Posted => {}
            Stage::Matched(count) => {
                (0..count).for_each(|_| _ = (pair.sender.progress(), pair.receiver.progress()));
            }
            Stage::Done => pair.progress_until(|_, receiver| receiver.is_done(&receive)),
        }
        if drops {
            drop(receive);
        } else {
            assert!(pair.receiver.withdraw(receive).is_none(), "{subject}");
        }
        target.write(0, &canary).unwrap();
        let send = early_send.unwrap_or_else(|| post_sends(pair));
        assert_bytes(&pair.receive(1), &bytes, &subject);
        assert_eq!(pair.receive(1), b"later", "{subject}");
        pair.wait_sender(send).unwrap();
        assert_bytes(&read_region(target), &canary, format_args!("the canary of {subject}"));
    }
}

fn check_host_targets(kinds: &[TargetKind], drops: bool) {
    let without_attach = Pair::new(&host_settings("shm").with("shm_cma", "no"));
    for mut pair in Pair::create_all().chain([without_attach]) {
        for len in [100, LONG_LEN] {
            let source = pair.sender.context().allocate(len, Access::all()).unwrap();
            let target = pair.receiver.context().allocate(len, Access::all()).unwrap();
            kinds.iter().for_each(|&kind| check_stages(&mut pair, &source, &target, kind, drops));
        }
    }
}

#[test]
fn withdrawn_receive_returns_its_message() {
    use TargetKind::*;
    check_host_targets(&[Vec, LongerVec, AnySize, Slice, Raw, Scatter, Truncating], false);
}

#[test]
fn dropped_receive_returns_its_message() {
    use TargetKind::*;
    check_host_targets(&[Vec, LongerVec, AnySize, Slice, Scatter, Truncating], true);
}

/// Runs the stages between GPU regions. With `unpacks_key` the receiver can use get rendezvous.
fn check_gpu_targets(gpu_transport: &str, unpacks_key: bool) {
    for transport in get_transports() {
        let mut pair = Pair::new(&gpu_settings(&format!("{transport}{gpu_transport}")));
        for len in [100, LONG_LEN] {
            let [source, target] = [&pair.sender, &pair.receiver]
                .map(|worker| worker.context().allocate_on_gpu(0, len, Access::all()).unwrap());
            let (to_sender, mut key) = (pair.to_sender, None);
            pair.progress_until(|_, receiver| {
                !unpacks_key || {
                    key = receiver.try_unpack(to_sender, source.key()).unwrap();
                    key.is_some()
                }
            });
            for kind in [TargetKind::Slice, TargetKind::Raw, TargetKind::Scatter] {
                check_stages(&mut pair, &source, &target, kind, false);
            }
            for kind in [TargetKind::Slice, TargetKind::Scatter] {
                check_stages(&mut pair, &source, &target, kind, true);
            }
        }
    }
}

#[test]
fn withdrawn_gpu_receive_returns_its_message_in_the_host_pipeline() {
    check_gpu_targets("", false);
}

#[test]
fn withdrawn_gpu_receive_returns_its_message_in_put_rendezvous() {
    check_gpu_targets(",cuda_ipc", false);
}

#[test]
fn withdrawn_gpu_receive_returns_its_message_in_get_rendezvous() {
    check_gpu_targets(",cuda_ipc", true);
}

#[test]
fn get_rendezvous_behind_a_transfer_that_needs_the_peer_does_not_block_progress() {
    for transport in get_transports() {
        let mut pair = Pair::new(&gpu_settings(&format!("{transport},cuda_ipc")));
        let (sender, receiver) = (pair.sender.context().clone(), pair.receiver.context().clone());
        let allocate = |context: &Context, on_gpu| {
            let region = if on_gpu {
                context.allocate_on_gpu(0, LONG_LEN, Access::all())
            } else {
                context.allocate(LONG_LEN, Access::all())
            };
            region.unwrap()
        };
        for on_gpu in [false, true] {
            let (source, target) = (allocate(&sender, on_gpu), allocate(&receiver, on_gpu));
            let (staged_target, to_sender, mut key) =
                (allocate(&receiver, on_gpu), pair.to_sender, None);
            pair.progress_until(|_, receiver| {
                key = receiver.try_unpack(to_sender, source.key()).unwrap();
                key.is_some()
            });
            source.write(0, &pattern(1, LONG_LEN)).unwrap();
            pair.post_send(1, &pattern(2, LONG_LEN));
            let send = pair.sender.send(pair.to_receiver, 2, source.slice(..)).unwrap();
            let reply = pair.receiver.send(to_sender, 3, vec![0; 8 * LONG_LEN]).unwrap();
            pair.wait_for_message(2);
            pair.progress_until(|sender, _| sender.probe(Filter::tag(3)).unwrap().is_some());
            let reply_receive = pair.sender.receive(Filter::tag(3), Target::any_size()).unwrap();
            // From here on both directions wait for the sender, which makes no progress.
            let staged = pair.receiver.receive(Filter::tag(1), staged_target.slice(..)).unwrap();
            pair.receiver.wait_for(&reply, SHORT_TIMEOUT);
            let receive = pair.receiver.receive(Filter::tag(2), target.slice(..)).unwrap();
            pair.receiver.wait_for(&receive, SHORT_TIMEOUT);
            [staged, receive, reply]
                .into_iter()
                .for_each(|request| _ = pair.wait_receiver(request).unwrap());
            [send, reply_receive]
                .into_iter()
                .for_each(|request| _ = pair.wait_sender(request).unwrap());
            assert_bytes(&read_region(&target), &pattern(1, LONG_LEN), "the message");
        }
    }
}

#[test]
fn drop_on_a_handle_waits_for_the_get_of_a_gpu() {
    let Pair { mut sender, receiver, to_receiver, to_sender } =
        Pair::new(&gpu_settings("shm,cuda_ipc"));
    let [source, target] = [&sender, &receiver]
        .map(|worker| worker.context().allocate_on_gpu(0, LONG_LEN, Access::all()).unwrap());
    let (handle, mut key) = (Handle::new(receiver), None);
    progress_until(&mut [&mut sender, &mut handle.lock()], |workers| {
        key = workers[1].try_unpack(to_sender, source.key()).unwrap();
        key.is_some()
    });
    let (bytes, canary) = (pattern(1, LONG_LEN), vec![CANARY; LONG_LEN]);
    source.write(0, &bytes).unwrap();
    for _ in 0..5 {
        let send = sender.send(to_receiver, 1, source.slice(..)).unwrap();
        progress_until(&mut [&mut sender, &mut handle.lock()], |workers| {
            workers[1].probe(Filter::tag(1)).unwrap().is_some()
        });
        let receive = handle.lock().receive(Filter::tag(1), target.slice(..)).unwrap();
        drop(receive);
        target.write(0, &canary).unwrap();
        let receiver = &mut *handle.lock();
        let receive = receiver.receive(Filter::tag(1), Target::any_size()).unwrap();
        let done = wait_on_first(&mut [receiver, &mut sender], receive).unwrap();
        assert_bytes(&done.buffer, &bytes, "the message");
        wait_on_first(&mut [&mut sender, receiver], send).unwrap();
        assert_bytes(&read_region(&target), &canary, "the canary");
    }
}

#[test]
fn returned_message_goes_to_the_earlier_of_a_wildcard_and_a_named_receive() {
    for mut pair in Pair::create_all() {
        for withdrawal_index in 0..3 {
            pair.post_send(1, &pattern(1, RENDEZVOUS_LEN));
            pair.wait_for_message(1);
            let mut withdrawn = pair.receiver.receive(Filter::ANY, Target::any_size()).ok();
            let mut receives = Vec::new();
            for (index, filter) in (0..).zip([Filter::ANY, Filter::ANY.peer(pair.to_sender)]) {
                drop(withdrawn.take_if(|_| index == withdrawal_index));
                receives.push(pair.receiver.receive(filter, Target::any_size()).unwrap());
            }
            drop(withdrawn);
            pair.receiver.progress();
            pair.post_send(2, b"later");
            let tags = receives.into_iter().map(|receive| pair.wait_receiver(receive).unwrap().tag);
            assert_eq!(Vec::from_iter(tags), [1, 2], "withdrawal_index={withdrawal_index}");
        }
    }
}

#[test]
fn dropped_receive_keeps_its_message_across_other_calls() {
    for mut pair in Pair::create_all() {
        let region = pair.receiver.context().allocate(7, Access::all()).unwrap();
        let other = pair.receiver.receive(Filter::tag(2), vec![0]).unwrap();
        let receive = pair.receiver.receive(Filter::tag(1), region.slice(..)).unwrap();
        pair.post_send(1, b"message");
        pair.progress_until(|_, receiver| receiver.is_done(&receive));
        drop(receive);
        region.write(0, &[CANARY; 7]).unwrap();
        assert!(pair.receiver.cancel(&other));
        assert_eq!(pair.receive(1), b"message");
    }
}

#[test]
fn withdrawn_send_continues_from_a_copy_at_every_stage() {
    for mut pair in Pair::create_all() {
        for progress_count in 0..5 {
            let bytes = pattern(progress_count, LONG_LEN);
            let source = pair.sender.context().share(bytes.clone(), Access::LOCAL_WRITE).unwrap();
            let send = pair.sender.send(pair.to_receiver, 1, source.slice(..)).unwrap();
            pair.wait_for_message(1);
            let receive = pair.receiver.receive(Filter::ANY, vec![0; LONG_LEN]).unwrap();
            (0..progress_count)
                .for_each(|_| _ = (pair.sender.progress(), pair.receiver.progress()));
            let send = pair.sender.withdraw(send).expect("the send has started");
            source.write(0, &vec![CANARY; LONG_LEN]).unwrap();
            assert_bytes(&pair.wait_receiver(receive).unwrap().buffer, &bytes, progress_count);
            pair.wait_sender(send).unwrap();
        }
    }
}

#[test]
fn blocking_send_that_times_out_mid_stream_is_delivered_once() {
    const LEN: usize = 32 * MIB;
    for mut pair in Pair::create_all() {
        let (receive, mut bytes) =
            (pair.receiver.receive(Filter::ANY, vec![0; LEN]).unwrap(), pattern(1, LEN));
        let Pair { sender, receiver, to_receiver, to_sender } = &mut pair;
        let failure = std::thread::scope(|scope| {
            // The receiver answers the RTS, and then makes no more progress.
            scope.spawn(|| {
                receiver.wait_until(TIMEOUT, |receiver| {
                    (receiver.counters(*to_sender)?.messages_received > 0).then_some(())
                })
            });
            let timeout = Some(Duration::from_millis(200));
            sender.send_and_wait(*to_receiver, 1, &bytes, timeout).unwrap_err()
        });
        assert!(failure.code() == OpError::TimedOut && failure.is_in_progress(), "{failure}");
        bytes.fill(CANARY);
        assert_bytes(&pair.wait_receiver(receive).unwrap().buffer, &pattern(1, LEN), "the message");
        pair.post_send(2, b"next");
        assert_eq!(pair.receive_into(Filter::ANY, vec![0; 4]).unwrap().tag, 2);
    }
}

#[test]
fn blocking_send_that_times_out_before_it_starts_has_no_effect() {
    for transport in get_transports() {
        let [mut a, mut b] = [(); 2].map(|()| create_worker(host_settings(&transport)));
        let to_b = a.add_peer(b.address()).unwrap();
        let failure = a.send_and_wait(to_b, 1, b"withdrawn", SHORT_TIMEOUT).unwrap_err();
        assert!(failure.code() == OpError::TimedOut && !failure.is_in_progress(), "{failure}");
        drop(a.send(to_b, 2, b"sent").unwrap());
        let receive = b.receive(Filter::ANY, Target::any_size()).unwrap();
        assert_eq!(wait_on_first(&mut [&mut b, &mut a], receive).unwrap().tag, 2);
    }
}

#[test]
fn blocking_receive_that_times_out_mid_stream_consumes_nothing() {
    for mut pair in Pair::create_all_without_attach() {
        let (bytes, mut buffer) = (pattern(1, LONG_LEN), vec![0; LONG_LEN]);
        pair.post_send(1, &bytes);
        pair.wait_for_message(1);
        for _ in 0..2 {
            let result = pair.receiver.receive_and_wait(Filter::ANY, &mut buffer, SHORT_TIMEOUT);
            assert_eq!(result.unwrap_err().code(), OpError::TimedOut);
            buffer.fill(CANARY);
        }
        assert_bytes(&pair.receive(1), &bytes, "the message");
        assert_bytes(&buffer, &vec![CANARY; LONG_LEN], "the canary");
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn cancelled_async_receive_loses_no_message_and_never_writes_its_region_again() {
    const MESSAGE_COUNT: u64 = 60;
    let get_len = |index: u64| [8, RENDEZVOUS_LEN, 2 * MIB][index as usize % 3];
    for Pair { sender, receiver, to_receiver, .. } in Pair::create_all() {
        let allocate = || receiver.context().allocate(2 * MIB, Access::all()).unwrap();
        let (regions, canary) = ([allocate(), allocate()], vec![CANARY; 2 * MIB]);
        let (sender, receiver) = (Handle::new(sender), Handle::new(receiver));
        receiver.start_progress_thread().unwrap();
        let sending = std::thread::spawn(move || {
            for index in 0..MESSAGE_COUNT {
                std::thread::sleep(Duration::from_micros(index * 61 % 3000));
                let send = sender.send(to_receiver, index, pattern(index, get_len(index)));
                block_on(send, TIMEOUT).unwrap().unwrap();
            }
            sender
        });
        for index in 0..MESSAGE_COUNT {
            let timeout = Duration::from_micros(index * 97 % 2000);
            let first = receiver.receive(Filter::ANY, regions[1].slice(..));
            let (result, bytes) = match tokio::time::timeout(timeout, first).await {
                Ok(result) => (result, read_region(&regions[1])),
                Err(_) => {
                    regions[1].write(0, &canary).unwrap();
                    let second = receiver.receive(Filter::ANY, regions[0].slice(..));
                    let result = tokio::time::timeout(TIMEOUT.unwrap(), second).await.unwrap();
                    assert_bytes(&read_region(&regions[1]), &canary, "the canary");
                    (result, read_region(&regions[0]))
                }
            };
            let done = result.unwrap();
            assert_eq!(done.tag, index);
            assert_bytes(&bytes[..done.len], &pattern(index, get_len(index)), index);
        }
        sending.join().unwrap();
    }
}
