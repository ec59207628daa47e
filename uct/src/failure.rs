//! The error type of data operations.

use std::fmt::{self, Display};

use uct_core::OpError;

use crate::Envelope;

/// The reason why an operation was refused or did not succeed, with the buffer that it owned. It is one word wide, and
/// converts to an [`Error`](crate::Error).
#[derive(Clone)]
#[doc(alias = "OperationError", alias = "status")]
pub struct Failure(Box<FailureDetails>);

#[derive(Clone)]
struct FailureDetails {
    code: OpError,
    message: String,
    buffer: Vec<u8>,
    envelope: Option<Envelope>,
    is_quarantined: bool,
    is_in_progress: bool,
    is_worker_closed: bool,
}

impl Failure {
    #[cold]
    pub(crate) fn new(code: OpError, message: impl Display) -> Self {
        Self(Box::new(FailureDetails {
            code,
            message: message.to_string(),
            buffer: Vec::new(),
            envelope: None,
            is_quarantined: false,
            is_in_progress: false,
            is_worker_closed: false,
        }))
    }

    /// Creates a failure whose message is `subject: code`.
    #[cold]
    pub(crate) fn from_code(subject: impl Display, code: OpError) -> Self {
        Self::new(code, format_args!("{subject}: {code}"))
    }

    #[cold]
    pub(crate) fn from_gpu_error(error: ucs::Error) -> Self {
        Self::new(OpError::Device, format_args!("copying GPU memory: {error}"))
    }

    pub(crate) fn with_buffer(mut self, buffer: Vec<u8>) -> Self {
        self.0.buffer = buffer;
        self
    }

    pub(crate) fn with_envelope(mut self, envelope: Option<Envelope>) -> Self {
        self.0.envelope = envelope;
        self
    }

    pub(crate) fn with_closed_worker(mut self) -> Self {
        self.0.is_worker_closed = true;
        self
    }

    pub(crate) fn mark_quarantined(&mut self) {
        self.0.is_quarantined = true;
    }

    pub(crate) fn mark_in_progress(&mut self) {
        self.0.is_in_progress = true;
    }

    /// Returns the class of the failure.
    pub fn code(&self) -> OpError {
        self.0.code
    }

    /// Returns the sender, tag and length of the message, if the operation is a receive that had matched one.
    pub fn envelope(&self) -> Option<Envelope> {
        self.0.envelope
    }

    /// Returns whether a device might still access the operation's memory, which must then never be reused.
    pub fn is_quarantined(&self) -> bool {
        self.0.is_quarantined
    }

    /// Returns whether a blocking send timed out after it had started. Its message is still delivered, from a copy, so
    /// sending it again would duplicate it.
    pub fn is_in_progress(&self) -> bool {
        self.0.is_in_progress
    }

    /// Returns whether the cause is that this side has closed its worker, or is closing it.
    pub fn is_worker_closed(&self) -> bool {
        self.0.is_worker_closed
    }

    /// Returns the `Vec` that the operation owned. It is empty if there was none, or if it is quarantined.
    pub fn into_buffer(self) -> Vec<u8> {
        self.0.buffer
    }
}

impl Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)
    }
}

impl fmt::Debug for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Display::fmt(self, f)
    }
}

impl std::error::Error for Failure {}

impl From<OpError> for Failure {
    #[cold]
    fn from(code: OpError) -> Self {
        Self::new(code, ucs::Error::from(code))
    }
}

impl From<Failure> for ucs::Error {
    fn from(failure: Failure) -> Self {
        let FailureDetails { code, message, .. } = *failure.0;
        code.to_error(message)
    }
}
