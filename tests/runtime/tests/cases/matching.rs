//! Claims, truncation, oversized messages, synchronous sends, immediate data and tag contexts.

use uct::{Envelope, Filter, OpError, SendOptions, Target};

use crate::fixture::*;

const LENGTHS: [usize; 2] = [100, RENDEZVOUS_LEN];

#[test]
fn claimed_message_is_hidden_from_other_receives() {
    for mut pair in Pair::create_all() {
        for len in LENGTHS {
            assert!(pair.receiver.claim(Filter::ANY).unwrap().is_none());
            (1..=3).for_each(|seed| pair.post_send(1, &pattern(seed, len)));
            let [first, second] = [(); 2].map(|()| {
                pair.wait_for_message(1);
                pair.receiver.claim(Filter::ANY).unwrap().unwrap()
            });
            let expected = Envelope { peer: pair.to_sender, tag: 1, len, immediate: 0 };
            assert_eq!(first.envelope(), expected);
            assert_bytes(&pair.receive(1), &pattern(3, len), "the unclaimed message");
            let number = pair.receiver.export_message(second);
            let second = pair.receiver.import_message(number).unwrap();
            assert!(pair.receiver.import_message(number).is_none());
            let receive = pair.receiver.receive_claimed(second, vec![0; len]).unwrap();
            assert_bytes(&pair.wait_receiver(receive).unwrap().buffer, &pattern(2, len), "claimed");
            drop(first);
            assert_bytes(&pair.receive(1), &pattern(1, len), "the dropped claim");
        }
    }
}

#[test]
fn truncating_receive_consumes_the_message_and_reports_its_length() {
    for mut pair in Pair::create_all() {
        for (len, capacity) in LENGTHS.into_iter().flat_map(|len| [(len, 0), (len, 99)]) {
            let (filter, bytes) = (Filter::ANY.truncate(), pattern(1, len));
            let expected = pair.receiver.receive(filter, vec![0; capacity]).unwrap();
            (1..=4).for_each(|tag| pair.post_send(tag, &bytes));
            pair.wait_for_message(4);
            let unexpected = pair.receiver.receive(filter, vec![0; capacity]).unwrap();
            let message = pair.receiver.claim(filter).unwrap().unwrap();
            let claimed = pair.receiver.receive_claimed(message, vec![0; capacity]).unwrap();
            let message = pair.receiver.claim(Filter::ANY).unwrap().unwrap().truncate();
            let truncated = pair.receiver.receive_claimed(message, vec![0; capacity]).unwrap();
            for (tag, receive) in (1..).zip([expected, unexpected, claimed, truncated]) {
                let done = pair.wait_receiver(receive).unwrap();
                assert_eq!((done.tag, done.len, done.message_len), (tag, capacity, len));
                assert_eq!(done.bytes(), &bytes[..capacity]);
            }
            assert_eq!(pair.receiver.probe(Filter::ANY).unwrap(), None);
        }
    }
}

#[test]
fn oversized_message_fails_one_receive_and_is_then_passed_over() {
    for mut pair in Pair::create_all() {
        for len in LENGTHS {
            let [short, first, second] =
                [(); 3].map(|()| pair.receiver.receive(Filter::ANY, vec![0; 10]).unwrap());
            (0..).zip([len, 10, 10]).for_each(|(tag, len)| pair.post_send(tag, &pattern(tag, len)));
            let failure = pair.wait_receiver(short).unwrap_err();
            let expected = Envelope { peer: pair.to_sender, tag: 0, len, immediate: 0 };
            assert_eq!((failure.code(), failure.envelope()), (OpError::TooLarge, Some(expected)));
            assert_eq!([first, second].map(|next| pair.wait_receiver(next).unwrap().tag), [1, 2]);
            assert_bytes(&pair.receive(0), &pattern(0, len), "the oversized message");
        }
    }
}

#[test]
fn synchronous_send_completes_only_after_a_receive_has_matched() {
    let options = SendOptions { synchronous: true, ..SendOptions::default() };
    for mut pair in Pair::create_all() {
        for len in [0, 8, RENDEZVOUS_LEN] {
            let send =
                pair.sender.send_with(pair.to_receiver, 1, pattern(1, len), options).unwrap();
            pair.wait_for_message(1);
            pair.progress_briefly();
            assert!(!pair.sender.is_done(&send));
            assert_bytes(&pair.receive(1), &pattern(1, len), len);
            pair.wait_sender(send).unwrap();
        }
    }
}

#[test]
fn contexts_separate_messages_and_immediate_data_travels_with_them() {
    const CONTEXTS: [u16; 3] = [u16::MAX, 1, 0];
    let get_immediate = |context: u16| u64::MAX - u64::from(context);
    for mut pair in Pair::create_all() {
        for len in LENGTHS {
            let expected = pair.receiver.receive(Filter::ANY, Target::any_size()).unwrap();
            for context in CONTEXTS {
                let options =
                    SendOptions { context, immediate: get_immediate(context), synchronous: false };
                let bytes = pattern(context.into(), len);
                drop(pair.sender.send_with(pair.to_receiver, 5, bytes, options).unwrap());
            }
            assert_eq!(pair.wait_receiver(expected).unwrap().immediate, get_immediate(0));
            assert_eq!(pair.receiver.probe(Filter::ANY).unwrap(), None);
            for context in [1, u16::MAX] {
                let filter = Filter::ANY.context(context);
                let envelope = pair.receiver.probe(filter).unwrap().unwrap();
                let done = pair.receive_into(filter, Target::any_size()).unwrap();
                assert_eq!([envelope.immediate, done.immediate], [get_immediate(context); 2]);
                assert_bytes(&done.buffer, &pattern(context.into(), len), context);
            }
        }
    }
}

#[test]
fn eager_active_messages_overtake_neither_earlier_ones_nor_a_posted_receive() {
    // The messages exceed the credit window, and the handler removes itself in the middle of a burst.
    const MESSAGE_COUNT: u64 = 20_000;
    for mut pair in Pair::create_all() {
        let (producer, handled) = std::sync::mpsc::channel();
        let set_handler = |receiver: &mut uct::Worker| {
            let producer = producer.clone();
            receiver.set_handler(1, move |worker, message| {
                producer.send(message.immediate).unwrap();
                if message.immediate % 1_000 == 10 {
                    worker.remove_handler(1);
                }
            });
        };
        let posted = pair.receiver.receive(Filter::active(1), Target::any_size()).unwrap();
        for immediate in 0..MESSAGE_COUNT {
            let send = pair.sender.send_active(pair.to_receiver, 1, immediate, b"payload").unwrap();
            pair.sender.release(send);
        }
        let mut expected = 1;
        pair.progress_until(|_, receiver| {
            set_handler(receiver);
            for immediate in handled.try_iter() {
                assert_eq!(immediate, expected);
                expected += 1;
            }
            expected == MESSAGE_COUNT
        });
        assert_eq!(pair.wait_receiver(posted).unwrap().immediate, 0);
        let counters = pair.receiver.counters(pair.to_sender).unwrap();
        assert_eq!(counters.messages_received, MESSAGE_COUNT);
    }
}
