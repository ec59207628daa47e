//! The data path's error type, which is one byte and `Copy`. [`OpError::describe`] adds a rejected call's arguments.

use std::fmt;

use ucs::ErrorKind;

/// The reason why an operation was rejected or failed, or why an endpoint was closed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(u8)]
pub enum OpError {
    /// The endpoint has no send resources, or is not connected yet. The call had no effect, and a `Writable` event follows.
    #[doc(alias = "UCS_ERR_NO_RESOURCE")]
    WouldBlock = 1,
    /// The transport does not support the operation, or does not support it on this memory type.
    Unsupported,
    /// The length exceeds the transport's limit or the receive buffer.
    TooLarge,
    /// A range is not inside its region, or an index is not inside its table.
    OutOfBounds,
    /// The target word of an atomic or a signal is not aligned to its size.
    Misaligned,
    /// The key does not grant the required access right, or its region has been deregistered.
    AccessDenied,
    /// An argument is invalid, such as a reserved handler id or a key of another endpoint.
    Invalid,
    /// The endpoint is closed or closing. Its `Closed` event gives the reason.
    Disconnected,
    /// The peer closed its endpoint.
    PeerClosed,
    /// The peer died, or can no longer be reached.
    PeerLost,
    /// The connection could not be established.
    Unreachable,
    /// The local side aborted the endpoint.
    Aborted,
    /// The operation was cancelled before it started.
    Cancelled,
    /// The operation's timeout expired.
    TimedOut,
    /// The peer violated the protocol.
    Protocol,
    /// The device or the operating system reported an error.
    Device,
    /// The provider panicked.
    Panicked,
}

impl OpError {
    /// Converts a status of the plugin ABI, in which 0 is success. An unknown status becomes [`Device`](Self::Device).
    #[inline]
    pub fn from_status(status: u8) -> Result<(), Self> {
        match status {
            0 => Ok(()),
            _ if status <= Self::Panicked as u8 => {
                // SAFETY: the discriminants are consecutive from 1 to `Panicked`, and `status` is in that range.
                Err(unsafe { std::mem::transmute::<u8, Self>(status) })
            }
            _ => Err(Self::Device),
        }
    }

    /// Returns the failure of a data operation that caused `error`, such as the lost peer behind a failed barrier.
    pub fn from_error(error: &ucs::Error) -> Option<Self> {
        Self::from_status(error.status()).err()
    }

    /// Creates a setup error with this error's kind and status, and with `message`.
    pub fn to_error(self, message: String) -> ucs::Error {
        use OpError::*;
        let kind = match self {
            Unsupported => ErrorKind::Unsupported,
            TooLarge | OutOfBounds | Misaligned | AccessDenied | Invalid => ErrorKind::Invalid,
            Disconnected | PeerClosed | PeerLost | Unreachable | Aborted => ErrorKind::Unavailable,
            TimedOut => ErrorKind::TimedOut,
            WouldBlock | Cancelled | Protocol | Device | Panicked => ErrorKind::Failed,
        };
        ucs::Error::from_message(kind, message).with_status(self as u8)
    }

    /// Converts `result` to a status of the plugin ABI.
    #[inline]
    pub fn to_status(result: Result<(), Self>) -> u8 {
        result.map_or_else(|error| error as u8, |()| 0)
    }
}

impl fmt::Display for OpError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::WouldBlock => "no send resources are available: make progress and retry",
            Self::Unsupported => "the transport does not support this operation or memory type",
            Self::TooLarge => "the length is too large for the transport or the receive buffer",
            Self::OutOfBounds => "out of bounds",
            Self::Misaligned => "the target word is not aligned to its size",
            Self::AccessDenied => {
                "access denied: the key lacks the access right, or its region is deregistered"
            }
            Self::Invalid => "invalid argument",
            Self::Disconnected => "the endpoint is closed",
            Self::PeerClosed => "the peer closed the connection",
            Self::PeerLost => "the peer died or became unreachable",
            Self::Unreachable => "the peer cannot be reached",
            Self::Aborted => "aborted",
            Self::Cancelled => "cancelled",
            Self::TimedOut => "timed out",
            Self::Protocol => "the peer violated the protocol",
            Self::Device => "device or system error",
            Self::Panicked => "the provider panicked",
        })
    }
}

impl std::error::Error for OpError {}

impl From<OpError> for ucs::Error {
    #[cold]
    fn from(error: OpError) -> Self {
        error.to_error(error.take_description())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn known_statuses_round_trip_and_unknown_ones_are_device_errors() {
        for status in 0..=u8::MAX {
            let is_known = status <= OpError::Panicked as u8;
            let expected = if is_known { status } else { OpError::Device as u8 };
            assert_eq!(OpError::to_status(OpError::from_status(status)), expected);
        }
    }
}
