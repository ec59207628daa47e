//! Fuzzes the parsing of interface addresses: the core's header, and the provider's part inside it. No connection is
//! made.
#![no_main]

use ucs::blob::Format;
use uct_core::Interface;
use uct_fuzz::{Mutation, open_interface};

const ADDRESS: Format = Format { name: "address", tag: *b"adr", version: 2 };

thread_local!(static INTERFACES: [Interface; 2] = ["shm", "tcp"].map(open_interface));

libfuzzer_sys::fuzz_target!(|input: (Mutation<'_>, &[u8])| INTERFACES.with(|interfaces| {
    let (mutation, random_bytes) = &input;
    for interface in interfaces {
        let valid = interface.address();
        let (name, identity, secret, provider_address): (&str, u64, [u8; 16], &[u8]) =
            ADDRESS.decode(&valid).unwrap();
        let mutated = ADDRESS.encode(&(name, identity, secret, mutation.apply(provider_address)));
        for address in [&mutated[..], &mutation.apply(&valid), random_bytes] {
            let _ = interface.check_reachable(address);
        }
        interface.check_reachable(&valid).unwrap();
    }
}));
