//! Status codes and errors

use std::cell::{Cell, RefCell};
use std::ffi::{CString, c_char};
use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use uct::{ErrorKind, Failure, OpError};

/// The result of a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub enum uctrs_status {
    /// The call succeeded.
    UCTRS_OK = 0,
    /// A system call or a device failed, or a peer violated the protocol.
    UCTRS_FAILED = 1,
    /// A setting has an invalid value.
    UCTRS_SETTING = 2,
    /// An argument, address or key is null, malformed, out of range, or belongs to another object.
    UCTRS_INVALID = 3,
    /// A library, device or peer is unavailable, or the connection has ended. See uctrs_last_cause().
    UCTRS_UNAVAILABLE = 4,
    /// No transport supports the operation.
    UCTRS_UNSUPPORTED = 5,
    /// The timeout expired.
    UCTRS_TIMED_OUT = 6,
    /// There is no result yet, or a queue is full. Make progress and try again.
    UCTRS_AGAIN = 7,
    /// A buffer is too small.
    UCTRS_TOO_LARGE = 8,
    /// The operation was cancelled and had no effect.
    UCTRS_CANCELLED = 9,
    /// The operation failed, and a device might still access its memory, which must never be reused.
    UCTRS_QUARANTINED = 10,
    /// The library hit an internal error. Destroy the objects that were passed to the call.
    UCTRS_PANICKED = 11,
}
pub use uctrs_status::*;

/// Why a connection has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub enum uctrs_cause {
    /// The failure has another cause than the three below, or its cause is unknown.
    UCTRS_CAUSE_OTHER = 0,
    /// The peer ended the connection on purpose.
    UCTRS_CAUSE_PEER_CLOSED = 1,
    /// The peer died or became unreachable.
    UCTRS_CAUSE_PEER_LOST = 2,
    /// This side aborted or closed the connection.
    UCTRS_CAUSE_ABORTED = 3,
}
use uctrs_cause::*;

/// A failed call's status. Its message has already been stored for [`uctrs_last_error`].
pub struct CallError(pub uctrs_status);

pub type CallResult<T = ()> = Result<T, CallError>;

/// Formats the message of a timeout from one argument of the call, such as its request, and from its timeout.
type TimeoutFormatter = fn(u64, Duration) -> String;

thread_local! {
    /// The last error, if that is a timeout whose message has not been stored in `LAST_MESSAGE` yet.
    static UNFORMATTED_TIMEOUT: Cell<Option<(TimeoutFormatter, u64, Duration)>> = const { Cell::new(None) };
    static LAST_MESSAGE: RefCell<CString> = RefCell::default();
    static LAST_CAUSE: Cell<uctrs_cause> = const { Cell::new(UCTRS_CAUSE_OTHER) };
}

/// Converts `text` to a C string, replacing any NUL character.
pub fn to_c_string(text: impl Display) -> CString {
    CString::new(text.to_string().replace('\0', "\u{fffd}")).unwrap_or_default()
}

/// Stores `message` as the thread's last error.
#[cold]
pub fn record_error(status: uctrs_status, message: impl Display) -> CallError {
    store_message(message);
    LAST_CAUSE.set(UCTRS_CAUSE_OTHER);
    CallError(status)
}

fn store_message(message: impl Display) {
    let message = to_c_string(message);
    UNFORMATTED_TIMEOUT.set(None);
    // This fails only while the thread is exiting.
    _ = LAST_MESSAGE.try_with(|stored| stored.replace(message));
}

/// Stores an expired `timeout` as the thread's last error. Programs poll with a zero timeout, so `format` is not called
/// until [`uctrs_last_error`] needs the message.
#[inline]
pub fn record_timeout(
    argument: u64,
    timeout: Option<Duration>,
    format: TimeoutFormatter,
) -> CallError {
    UNFORMATTED_TIMEOUT.set(Some((format, argument, timeout.unwrap_or_default())));
    LAST_CAUSE.set(UCTRS_CAUSE_OTHER);
    CallError(UCTRS_TIMED_OUT)
}

/// The error of polling calls. It stores no message, which would cost more than the call itself.
pub const AGAIN: CallError = CallError(UCTRS_AGAIN);

impl From<uct::Error> for CallError {
    #[cold]
    fn from(error: uct::Error) -> Self {
        let status = match error.kind() {
            ErrorKind::Failed => UCTRS_FAILED,
            ErrorKind::Setting => UCTRS_SETTING,
            ErrorKind::Invalid => UCTRS_INVALID,
            ErrorKind::Unavailable => UCTRS_UNAVAILABLE,
            ErrorKind::Unsupported => UCTRS_UNSUPPORTED,
            ErrorKind::TimedOut => UCTRS_TIMED_OUT,
        };
        let call_error = record_error(status, &error);
        record_cause(OpError::from_error(&error));
        call_error
    }
}

impl From<Failure> for CallError {
    #[cold]
    fn from(failure: Failure) -> Self {
        let code = failure.code();
        let error = match code {
            _ if failure.is_quarantined() => record_error(UCTRS_QUARANTINED, failure),
            // A worker has this code only for a handle that it does not know. An ended connection has its own cause.
            OpError::Disconnected => record_error(
                UCTRS_INVALID,
                format_args!(
                    "`peer` is not a peer of this worker, or is UCTRS_ANY_PEER outside a receive: {failure}"
                ),
            ),
            OpError::WouldBlock => record_error(UCTRS_AGAIN, failure),
            OpError::TooLarge => record_error(UCTRS_TOO_LARGE, failure),
            OpError::Cancelled => record_error(UCTRS_CANCELLED, failure),
            _ => uct::Error::from(failure).into(),
        };
        record_cause(Some(code));
        error
    }
}

/// Converts the failure of an operation that was not accepted. A post on a closed worker is an invalid call.
#[cold]
pub fn reject_post(failure: Failure) -> CallError {
    if failure.is_worker_closed() {
        return record_error(UCTRS_INVALID, format_args!("`worker` is closed: {failure}"));
    }
    failure.into()
}

fn record_cause(code: Option<OpError>) {
    LAST_CAUSE.set(match code {
        Some(OpError::PeerClosed) => UCTRS_CAUSE_PEER_CLOSED,
        Some(OpError::PeerLost) => UCTRS_CAUSE_PEER_LOST,
        Some(OpError::Aborted) => UCTRS_CAUSE_ABORTED,
        _ => UCTRS_CAUSE_OTHER,
    });
}

impl From<OpError> for CallError {
    fn from(code: OpError) -> Self {
        Failure::from(code).into()
    }
}

/// Runs the body of an exported function, and converts its result or its panic to a status.
#[inline(always)]
pub fn run_call(body: impl FnOnce() -> CallResult) -> uctrs_status {
    match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => UCTRS_OK,
        Ok(Err(CallError(status))) => status,
        Err(payload) => {
            let formatted = payload.downcast_ref::<String>().map(String::as_str);
            let message = formatted.or(payload.downcast_ref().copied()).unwrap_or("a panic");
            record_error(UCTRS_PANICKED, message).0
        }
    }
}

/// Returns the message of this thread's last failed call. The text is valid until the thread's next failure. A polling
/// call that returns UCTRS_AGAIN leaves it unchanged.
#[unsafe(no_mangle)]
pub extern "C" fn uctrs_last_error() -> *const c_char {
    if let Some((format, argument, timeout)) = UNFORMATTED_TIMEOUT.get() {
        store_message(format(argument, timeout));
    }
    LAST_MESSAGE.try_with(|message| message.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

/// Returns why the connection ended, if that made this thread's last operation, request, uctrs_peer_connect() or
/// uctrs_peer_next_ended() fail.
#[unsafe(no_mangle)]
pub extern "C" fn uctrs_last_cause() -> uctrs_cause {
    LAST_CAUSE.get()
}

/// Returns the version of the loaded library, such as "0.1.0". UCTRS_VERSION_STRING is that of the header.
#[unsafe(no_mangle)]
pub extern "C" fn uctrs_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}
