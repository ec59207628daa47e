//! Converts the library's errors to the exceptions of `uctrs._errors`.

use std::fmt::Display;

use pyo3::{PyErr, PyResult, import_exception};
use uct::{Error, ErrorKind, Failure, OpError};

mod base {
    pyo3::import_exception!(uctrs._errors, Error);
}
import_exception!(uctrs._errors, CancelledError);
import_exception!(uctrs._errors, InvalidError);
import_exception!(uctrs._errors, PeerClosedError);
import_exception!(uctrs._errors, PeerError);
import_exception!(uctrs._errors, PeerLostError);
import_exception!(uctrs._errors, QueueFullError);
import_exception!(uctrs._errors, SettingError);
import_exception!(uctrs._errors, TimedOutError);
import_exception!(uctrs._errors, UnavailableError);
import_exception!(uctrs._errors, UnsupportedError);

/// Returns an `InvalidError`.
#[cold]
pub fn create_invalid_error(message: impl Display) -> PyErr {
    InvalidError::new_err(message.to_string())
}

/// Returns a `TimedOutError`.
#[cold]
pub fn create_timeout_error(message: impl Display) -> PyErr {
    TimedOutError::new_err(message.to_string())
}

/// An error of the library that has a Python exception class.
pub trait IntoException {
    fn into_exception(self) -> PyErr;
}

impl IntoException for Error {
    fn into_exception(self) -> PyErr {
        let message = self.to_string();
        match self.kind() {
            ErrorKind::Failed => base::Error::new_err(message),
            ErrorKind::Setting => SettingError::new_err(message),
            ErrorKind::Invalid => InvalidError::new_err(message),
            ErrorKind::Unavailable => UnavailableError::new_err(message),
            ErrorKind::Unsupported => UnsupportedError::new_err(message),
            ErrorKind::TimedOut => TimedOutError::new_err(message),
        }
    }
}

impl IntoException for Failure {
    fn into_exception(self) -> PyErr {
        match self.code() {
            OpError::WouldBlock => QueueFullError::new_err(self.to_string()),
            OpError::Cancelled => CancelledError::new_err(self.to_string()),
            OpError::Protocol => PeerError::new_err(self.to_string()),
            _ => to_peer_exception(self.into()),
        }
    }
}

/// Converts the error of a call in which only a peer can be unavailable.
pub fn to_peer_exception(error: Error) -> PyErr {
    match (error.kind(), OpError::from_error(&error)) {
        (_, Some(OpError::PeerClosed)) => PeerClosedError::new_err(error.to_string()),
        (_, Some(OpError::PeerLost)) => PeerLostError::new_err(error.to_string()),
        (ErrorKind::Unavailable, _) => PeerError::new_err(error.to_string()),
        _ => error.into_exception(),
    }
}

/// Converts a bare error code, with `subject` in front of its text.
#[cold]
pub fn to_exception(code: OpError, subject: impl Display) -> PyErr {
    Error::from(code).with_context(subject).into_exception()
}

pub trait OrRaise<T> {
    /// Converts the error to its Python exception.
    fn or_raise(self) -> PyResult<T>;
}

impl<T, E: IntoException> OrRaise<T> for Result<T, E> {
    #[inline]
    fn or_raise(self) -> PyResult<T> {
        self.map_err(E::into_exception)
    }
}
