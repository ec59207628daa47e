"""The package's exceptions. Most also derive from the matching built-in exception."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ._native import Request
    from ._records import Envelope


class Error(Exception):
    """The base class of the package's errors. Raised itself for system and device failures."""

    envelope: Envelope | None = None
    """The sender, tag and size of the message, if a receive failed after it had matched."""


class SettingError(Error, ValueError):
    """A setting has an invalid value."""


class InvalidError(Error, ValueError):
    """An argument, buffer, address or key is malformed, closed or over a limit."""


class RangeError(InvalidError, OverflowError):
    """An integer argument is outside the range of its parameter."""


class UnavailableError(Error):
    """A library, device or peer is not available to this process."""


class PeerError(UnavailableError, ConnectionError):
    """The peer has closed, died or been aborted, or cannot be reached."""


class PeerClosedError(PeerError):
    """The peer has closed the connection on purpose."""


class PeerLostError(PeerError):
    """The peer has died, or the connection to it has broken."""


class UnsupportedError(Error):
    """No transport in use supports the operation."""


class TimedOutError(Error, TimeoutError):
    """A timeout has expired."""

    request: Request[Any] | None = None
    """The operation of a blocking call, if it had started and therefore goes on."""


class CancelledError(Error):
    """The operation was cancelled, and has had no effect."""


class QueueFullError(Error, BlockingIOError):
    """Too many operations are pending for one peer. Wait for some, and post again."""
