//! Tests that a panic becomes `UCTRS_PANICKED`. No input is known to make the library panic, so the test calls the
//! wrapper of the exported functions directly.

#![expect(non_camel_case_types, dead_code, reason = "the module is written for the library")]

#[path = "../src/status.rs"]
mod status;

use std::ffi::CStr;

use status::{UCTRS_PANICKED, run_call, uctrs_last_error};

#[test]
fn a_panic_becomes_a_status_with_its_message() {
    // SAFETY: the text is valid until this thread's next failure, and is copied before that.
    let get_message = || unsafe { CStr::from_ptr(uctrs_last_error()) }.to_owned();
    assert_eq!((run_call(|| panic!("plain")), &*get_message()), (UCTRS_PANICKED, c"plain"));
    let number = std::hint::black_box(7);
    assert_eq!(
        (run_call(|| panic!("formatted\0{number}")), &*get_message()),
        (UCTRS_PANICKED, c"formatted\u{fffd}7")
    );
    assert_eq!(
        (run_call(|| std::panic::panic_any(7)), &*get_message()),
        (UCTRS_PANICKED, c"a panic")
    );
}
