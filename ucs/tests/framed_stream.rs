//! Tests of the framed stream, on a pair of blocking Unix sockets.

use std::os::unix::net::UnixStream;
use std::time::Instant;

use ucs::ErrorKind;
use ucs::net::FramedStream;

fn create_pair(max_receive_len: usize) -> [FramedStream<UnixStream>; 2] {
    let (sender, receiver) = UnixStream::pair().unwrap();
    [
        FramedStream::new(sender, "receiver", usize::MAX),
        FramedStream::new(receiver, "sender", max_receive_len),
    ]
}

#[test]
fn messages_arrive_whole_after_timeouts() {
    let [mut sender, mut receiver] = create_pair(usize::MAX);
    let expected = [Vec::from_iter(0..251).repeat(20_000), Vec::new(), vec![7]];
    for message in &expected {
        assert_eq!(sender.send(message, Instant::now()).unwrap_err().kind(), ErrorKind::TimedOut);
    }
    assert_eq!(receiver.receive(Instant::now()).unwrap_err().kind(), ErrorKind::TimedOut);
    let mut received = Vec::new();
    while received.len() < expected.len() {
        sender.try_flush().unwrap();
        received.extend(receiver.try_receive().unwrap());
    }
    assert!(received == expected);
    drop(sender);
    let error = receiver.try_receive().unwrap_err();
    assert_eq!(error.to_string(), "sender: connection closed by the peer");
}

#[test]
fn message_over_the_limit_is_an_error() {
    let [mut sender, mut receiver] = create_pair(4);
    sender.send(b"12345", Instant::now()).unwrap();
    for error in [receiver.try_receive().unwrap_err(), receiver.enqueue(b"12345").unwrap_err()] {
        assert_eq!(error.to_string(), "sender: message too long: length=5, limit=4");
    }
}
