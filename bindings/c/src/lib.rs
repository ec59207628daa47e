//! The C library. Each function validates its arguments and calls the `uct` crate.
//!
//! `tests/public_header.rs` generates `include/uctrs.h` from this source. Each module of the first list below becomes a
//! section of the header, in this order, with the module's documentation as its heading. The header's first comment is
//! the safety contract of every function. `argument` and `buffer` convert arguments and have no section.

#![expect(non_camel_case_types, reason = "the names are those of the C header")]
#![expect(dead_code, reason = "some constants exist only for the C header")]
#![expect(
    clippy::undocumented_unsafe_blocks,
    reason = "every block relies on the header's contract"
)]

// The blank lines keep rustfmt from sorting the sections.
mod status;

mod types;

mod log;

mod context;

mod worker;

mod peer;

mod world;

mod collective;

mod listener;

mod region;

mod request;

mod completion;

mod options;

mod message;

mod active_message;

mod key;

mod rma;

mod batch;

mod proxy;

mod stream;

mod exchange;

// Internal modules.
mod argument;
mod buffer;
