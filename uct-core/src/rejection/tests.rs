//! Tests that the description of each rejected call names the call's arguments.

use crate::test_provider::Fixture;
use crate::{Access, Atomic, AtomicKind, Buffer, Direction, Error, MAX_COPY, OpError, Width};

/// Asserts for each row that the call fails with the error, and that the error's description has the text.
macro_rules! assert_rejections {
    ($($call:expr => $error:ident, $text:expr;)+) => {$(
        let error = OpError::from($call.map(drop).unwrap_err());
        assert_eq!(error, OpError::$error, "{}", stringify!($call));
        let message = Error::from(error).to_string();
        assert!(message.contains($text), "{}: {message}", stringify!($call));
    )+};
}

#[test]
fn rejected_rma_names_its_arguments() {
    let mut fixture = Fixture::open("native");
    let (region, key) = fixture.allocate(128, Access::all());
    let (_region, read_key) = fixture.allocate(128, Access::REMOTE_READ);
    let (_region, large_key) = fixture.allocate(2 * MAX_COPY, Access::all());
    let (_region, foreign_key) = Fixture::open("native").allocate(8, Access::all());
    let read_only = fixture.interface.domain().share(vec![0; 8], Access::empty()).unwrap();
    let mut batch = fixture.interface.batch(fixture.endpoint, Direction::Put);
    let (poster, add) = (&mut fixture.interface, Atomic::new(AtomicKind::Add, Width::U32, 1));
    assert_rejections! {
        poster.put(&[0; 64], key.at(96))
            => OutOfBounds, "remote memory: offset=96, length=64, region_length=128";
        poster.get(key.at(u64::MAX), 2, 0) => OutOfBounds, "offset=18446744073709551615, length=2";
        poster.put(&[0], read_key.at(0))
            => AccessDenied, "access=LOCAL_WRITE|REMOTE_READ, required_access=REMOTE_WRITE";
        poster.atomic(key.at(6), add) => Misaligned, "offset=6, width=4, address_modulo_8=6";
        poster.signal(key.at(4)) => Misaligned, "offset=4, width=8";
        poster.put(&[0; MAX_COPY + 1], large_key.at(0)) => TooLarge, "length=8193, MAX_COPY=8192";
        poster.get(large_key.at(0), MAX_COPY + 2, 0) => TooLarge, "length=8194, MAX_COPY=8192";
        poster.put_packed(key.at(0), 8, |_| 9) => TooLarge, "packed_length=9, capacity=8";
        poster.put_from(region.slice(120..136), key.at(0), 0)
            => OutOfBounds, "local memory: offset=120, length=16, region_length=128";
        poster.get_into(read_only.slice(..), key.at(0), 0)
            => AccessDenied, "required_access=LOCAL_WRITE";
        poster.put_signal(&[], key.at(0), foreign_key.at(0)) => Invalid, "counter_endpoint=";
        poster.send(fixture.endpoint, 255, &[]) => Invalid, "id=255, MAX_HANDLER_ID=";
        poster.send(fixture.endpoint, 0, &[0; 513]) => TooLarge, "length=513, max_message=512";
        poster.send_gather(fixture.endpoint, 0, &[0; 65], &[], 0) => TooLarge, "header_length=65";
        poster.receive(fixture.endpoint, vec![0], 0) => Invalid, "no large message is incoming";
        batch.push(region.slice(..8), foreign_key.at(0)) => Invalid, "batch_endpoint=0";
        crate::BlockTable::remote(vec![key.clone()], [(1, 0, 8)]) => OutOfBounds, "source=1, source_count=1";
        batch.push(region.slice(..8), key.at(121)) => OutOfBounds, "offset=121, length=8";
    }
}

#[test]
fn rejected_local_access_names_its_arguments() {
    let mut fixture = Fixture::open("messages");
    let (region, _) = fixture.allocate(128, Access::all());
    let read_only = fixture.interface.domain().share(vec![0; 8], Access::empty()).unwrap();
    assert_rejections! {
        region.atomic_u64(128) => OutOfBounds, "offset=128, length=8, region_length=128";
        region.atomic_u32(2) => Misaligned, "offset=2, width=4";
        read_only.atomic_u32(0) => AccessDenied, "access=NONE, required_access=LOCAL_WRITE";
        Buffer::from(vec![0; 4]).select(2..5) => OutOfBounds, "offset=2, length=3, buffer_length=4";
    }
}

#[test]
fn arguments_describe_only_the_same_error_on_the_same_thread_until_consumed() {
    let error = OpError::OutOfBounds.record_arguments(format_args!("offset=1"));
    let (plain, described) = (error.to_string(), error.describe());
    assert!(described.starts_with(&plain) && described.contains("offset=1"));
    assert_eq!(Error::from(OpError::Invalid).to_string(), OpError::Invalid.to_string());
    assert_eq!(std::thread::spawn(move || error.describe()).join().unwrap(), plain);
    assert_eq!(Error::from(error).to_string(), described);
    assert_eq!(Error::from(error).to_string(), plain);
}
