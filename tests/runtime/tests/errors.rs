//! Tests that the failure of each rejected operation names its arguments and their values.

use uct::{
    Access, Atomic, AtomicKind, Batch, Context, Direction, Failure, LocalTable, OpError, Region,
    RemoteKey, RemoteTable, Segment, Settings, Source, Target, Width, Worker,
};

/// Asserts for each row that the call fails with the code, and that the failure's message has the text. Only
/// the message of `AccessDenied` may show the access rights.
macro_rules! assert_failures {
    ($($call:expr => $code:ident, $text:expr;)+) => {$(
        let failure = Failure::from($call.map(drop).unwrap_err());
        assert_eq!(failure.code(), OpError::$code, "{}: {failure}", stringify!($call));
        assert!(failure.to_string().contains($text), "{}: {failure}", stringify!($call));
        let is_access_error = OpError::$code == OpError::AccessDenied;
        assert_eq!(failure.to_string().contains("access="), is_access_error, "{failure}");
    )+};
}

/// Allocates a region of 128 bytes, and unpacks its key through a new connection of `worker` to itself.
fn allocate_with_key(worker: &mut Worker, access: Access) -> (Region, RemoteKey) {
    let region = worker.context().allocate(128, access).unwrap();
    let address = worker.address().to_vec();
    let peer = worker.add_peer_with(&address, &Settings::default()).unwrap();
    let key = worker.wait_until(None, |worker| worker.try_unpack(peer, region.key()).unwrap());
    (region, key.unwrap())
}

fn check_failures(transport: &str) {
    let settings = Settings::default().with("tls", transport).with("net_devices", "lo");
    let context = Context::new(settings).unwrap();
    let worker = &mut context.worker().unwrap();
    let (local, key) = allocate_with_key(worker, Access::all());
    let (_region, read_key) = allocate_with_key(worker, Access::REMOTE_READ);
    let read_only = context.share(vec![0; 8], Access::empty()).unwrap();
    let (peer, add) = (key.peer(), Atomic::new(AtomicKind::Add, Width::U32, 1));
    let mut batch = Batch::new(peer, Direction::Put);
    let segment = Segment { address: local.as_ptr(), len: 8, count: 3, stride: isize::MAX };
    // SAFETY: the segment overflows the address space, so it is rejected and never read.
    let overflowing = unsafe { Source::segments(&context, &[segment], None, None) };
    let local_table = LocalTable::new(vec![local.clone()], [(0, 0, 64)]).unwrap();
    let remote_table = RemoteTable::new(vec![key.clone()], [(0, 0, 32)]).unwrap();
    assert_failures! {
        worker.send(peer, 0, local.slice(124..132)) => OutOfBounds, "offset=124, length=8, region_length=128";
        batch.select(&local_table, &[0], &remote_table, &[0])
            => Invalid, "lengths differ: local_index=0, local_length=64, remote_index=0, remote_length=32";
        batch.select(&local_table, &[3], &remote_table, &[0])
            => OutOfBounds, "out of bounds (last rejected call: index=3, block_count=1)";
        LocalTable::new(vec![local.clone()], [(0, 0, 64), (2, 0, 64)])
            => OutOfBounds, "out of bounds (last rejected call: source is not the index of a region or key: \
                             block_index=1, source=2, source_count=1)";
        RemoteTable::new(vec![key.clone()], [(0, 0, 64), (0, 96, 64)])
            => OutOfBounds, "block_index=1, source=0, offset=96, length=64, region_length=128";
        worker.put(vec![0; 64], key.at(96)) => OutOfBounds, "offset=96, length=64, region_length=128";
        worker.get(vec![0; 2], key.at(127)) => OutOfBounds, "offset=127, length=2, region_length=128";
        worker.put(local.slice(120..136), key.at(0)) => OutOfBounds, "offset=120, length=16";
        worker.put(vec![0], read_key.at(0)) => AccessDenied, "access=LOCAL_WRITE|REMOTE_READ";
        worker.get(read_only.slice(..), key.at(0)) => AccessDenied, "access=NONE";
        worker.get(Target::any_size(), key.at(0)) => Invalid, "`target` has no fixed length";
        worker.atomic(key.at(6), add) => Misaligned, "offset=6, length=4";
        worker.signal(key.at(4)) => Misaligned, "offset=4, length=8";
        worker.put_signal(vec![0], key.at(0), read_key.at(16))
            => Invalid, "the counter's key belongs to another peer than the data's key: offset=16";
        worker.send(peer, 0, overflowing) => Invalid, "length=8, count=3, stride=9223372036854775807";
        batch.push(local.slice(..8), key.at(121)) => OutOfBounds, "offset=121, length=8";
        batch.signal(key.at(128)) => OutOfBounds, "offset=128, length=8, region_length=128";
        batch.signal(read_key.at(8)) => Invalid, "another peer than the data's key: offset=8";
    }
    let error = local.write(124, &[0; 8]).unwrap_err().to_string();
    assert!(error.contains("offset=124, length=8, region_length=128"), "{error}");
}

#[test]
fn failures_on_mapped_memory_name_their_arguments() {
    check_failures("shm");
}

#[test]
fn failures_on_emulated_memory_name_their_arguments() {
    check_failures("tcp");
}
