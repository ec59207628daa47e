//! A non-blocking TCP socket: its options, its system calls, and the liveness of the remote host.
//!
//! TCP keepalive detects a dead host or link while the send queue is empty. For a non-empty queue
//! the kernel offers `TCP_USER_TIMEOUT`, but that also aborts a connection whose peer is alive and
//! not reading. [`TcpSocket::query_liveness`] therefore inspects the kernel's retransmission state.

use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::net::{Shutdown, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::{RecvFlags, SendAncillaryBuffer, SendFlags};
use socket2::{Socket, TcpKeepalive, Type};
use ucs::CloseOnFork;

use crate::route::Route;
use crate::timeouts::SocketTimers;

/// The socket option that caps the interval between retransmissions or window probes (Linux 6.15).
const TCP_RTO_MAX_MS: libc::c_int = 44;

/// The initial size of the receive buffer: how much the kernel accepts and acknowledges for a
/// process that is not reading. It takes memory only while data is queued.
const INITIAL_RECEIVE_BUFFER: libc::c_int = 1 << 20;

/// Whether the remote host still acknowledges data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Liveness {
    /// All written data is acknowledged, so keepalive detects a dead host.
    Idle,
    /// Some data is unacknowledged, and the timeout has not expired.
    InFlight,
    /// The host has answered no retransmission or window probe for longer than an outage may last.
    TimedOut,
}

/// A TCP socket that is connected, or is connecting.
#[derive(Debug)]
pub struct TcpSocket {
    socket: CloseOnFork<Socket>,
    pub(crate) peer: SocketAddr,
    /// Whether both ends are in one network stack.
    is_local: bool,
    /// How long the remote host may leave data unacknowledged: see [`SocketTimers::max_silence`].
    pub(crate) max_silence: Duration,
}

impl TcpSocket {
    /// Starts a non-blocking connect. [`send`](Self::send) returns 0 until the connect completes,
    /// and the error if it fails.
    pub(crate) fn connect(route: Route, timeout: Duration) -> io::Result<Self> {
        let family = socket2::Domain::for_address(route.destination);
        let socket = Socket::new(family, Type::STREAM.nonblocking(), None)?;
        if let Some(source) = route.source {
            socket.bind(&source.into())?;
        }
        match socket.connect(&route.destination.into()) {
            Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error),
            _ => Self::configure(socket, route.destination, timeout),
        }
    }

    /// Sets the options of `socket`, such that it survives an outage of up to `timeout`, and then reports a dead host.
    pub(crate) fn configure(
        socket: Socket,
        peer: SocketAddr,
        timeout: Duration,
    ) -> io::Result<Self> {
        let socket = CloseOnFork::new(socket);
        socket.set_nonblocking(true)?;
        socket.set_tcp_nodelay(true)?;
        let local_ip = socket.local_addr()?.as_socket().map(|local| local.ip());
        let is_local = peer.ip().is_loopback() || local_ip == Some(peer.ip());
        // Loopback has no congestion, and BBR's pacing costs a third of its bandwidth. Reno is in
        // every kernel, and needs no privilege.
        if is_local {
            let _ = socket.set_tcp_congestion(b"reno");
        }
        let timers = SocketTimers::new(timeout);
        socket.set_tcp_keepalive(
            &TcpKeepalive::new()
                .with_time(timers.keepalive_idle_time())
                .with_interval(timers.keepalive_interval())
                .with_retries(timers.keepalive_probe_count()),
        )?;
        // An older kernel rejects this option, and probes a zero window as seldom as every two minutes.
        let max_rto_ms = timers.max_rto().as_millis() as libc::c_int;
        let has_max_rto = try_set_option(&socket, libc::IPPROTO_TCP, TCP_RTO_MAX_MS, max_rto_ms);
        let max_silence = timers.max_silence(has_max_rto);
        crate::exit::register_exit_handler(max_silence);
        // Raising `SO_RCVLOWAT` for a moment enlarges the receive buffer. Unlike `SO_RCVBUF`, it
        // leaves autotuning on.
        for low_water_mark in [INITIAL_RECEIVE_BUFFER, 1] {
            try_set_option(&socket, libc::SOL_SOCKET, libc::SO_RCVLOWAT, low_water_mark);
        }
        Ok(Self { socket, peer, is_local, max_silence })
    }

    /// Calls [`send_nonblocking`] on this socket.
    #[inline]
    pub(crate) fn send(&self, first: &[u8], second: &[u8]) -> Result<usize, Errno> {
        send_nonblocking(self.as_fd(), first, second)
    }

    /// Reads into the non-empty `buffer`. Returns the number of bytes read, which is 0 if there is
    /// no input. End of file is `Errno::PIPE`.
    #[inline]
    pub(crate) fn receive(&self, buffer: &mut [u8]) -> Result<usize, Errno> {
        convert_recv_result(rustix::net::recv(self, buffer, RecvFlags::empty()).map(|(_, len)| len))
    }

    /// Like [`receive`](Self::receive), for a `buffer` that may be uninitialised.
    pub(crate) fn receive_uninit(&self, buffer: &mut [MaybeUninit<u8>]) -> Result<usize, Errno> {
        convert_recv_result(rustix::net::recv(self, buffer, RecvFlags::empty()).map(|(_, len)| len))
    }

    /// Discards all queued input. The result is that of [`receive`](Self::receive).
    pub(crate) fn discard_input(&self) -> Result<usize, Errno> {
        // SAFETY: with `MSG_TRUNC`, a TCP socket copies nothing, so the null buffer is never written.
        let len = unsafe {
            libc::recv(self.socket.as_raw_fd(), std::ptr::null_mut(), 1 << 30, libc::MSG_TRUNC)
        };
        convert_recv_result(usize::try_from(len).map_err(|_| to_errno(&io::Error::last_os_error())))
    }

    pub(crate) fn shutdown(&self, direction: Shutdown) {
        let _ = self.socket.shutdown(direction);
    }

    /// Returns the number of written bytes that the remote kernel has not acknowledged. Returns
    /// `None` if the kernel does not track acknowledgements, as in some sandboxes.
    pub(crate) fn query_unacknowledged_len(&self) -> Option<u64> {
        // A user-space network stack can answer the ioctl with a constant 0.
        query_send_queue(self.socket.as_raw_fd(), libc::TIOCOUTQ)
            .filter(|_| query_tcp_info(self.socket.as_raw_fd()).tcpi_bytes_acked > 0)
    }

    /// Returns whether the send queue holds data that a connection reset would discard before the
    /// remote kernel has it.
    pub(crate) fn has_undelivered_data(&self) -> bool {
        // Loopback delivers a segment as it is transmitted, though its acknowledgement may be delayed.
        let request = if self.is_local { libc::SIOCOUTQNSD as _ } else { libc::TIOCOUTQ };
        query_send_queue(self.socket.as_raw_fd(), request).is_some_and(|len| len > 0)
    }

    pub(crate) fn query_liveness(&self) -> Liveness {
        if query_send_queue(self.socket.as_raw_fd(), libc::TIOCOUTQ).unwrap_or(0) == 0 {
            return Liveness::Idle;
        }
        let info = query_tcp_info(self.socket.as_raw_fd());
        let time_since_input =
            Duration::from_millis(info.tcpi_last_ack_recv.min(info.tcpi_last_data_recv).into());
        // One window probe may be in flight; a second is sent only if the first was not answered.
        let is_unanswered = info.tcpi_retransmits > 0 || info.tcpi_probes > 1;
        if is_unanswered && time_since_input >= self.max_silence {
            Liveness::TimedOut
        } else {
            Liveness::InFlight
        }
    }
}

/// Writes `first` and then `second` to `socket` in one system call. Returns the number of bytes written, which is 0 if
/// the send buffer is full.
#[inline]
pub fn send_nonblocking(
    socket: BorrowedFd<'_>,
    first: &[u8],
    second: &[u8],
) -> Result<usize, Errno> {
    let result = match (first, second) {
        (only, []) | ([], only) => rustix::net::send(socket, only, SendFlags::NOSIGNAL),
        _ => rustix::net::sendmsg(
            socket,
            &[IoSlice::new(first), IoSlice::new(second)],
            &mut SendAncillaryBuffer::default(),
            SendFlags::NOSIGNAL,
        ),
    };
    match result {
        Err(Errno::AGAIN | Errno::INTR) => Ok(0),
        other => other,
    }
}

/// Returns the length of a socket's send queue by `TIOCOUTQ`, or of its unsent part by `SIOCOUTQNSD`.
pub fn query_send_queue(fd: RawFd, request: libc::Ioctl) -> Option<u64> {
    let mut len: libc::c_int = 0;
    // SAFETY: both requests write one `c_int`.
    let status = unsafe { libc::ioctl(fd, request, &raw mut len) };
    (status == 0).then_some(len as u64)
}

/// Returns the kernel's state of a TCP socket. Fields that the kernel does not report are zero.
pub fn query_tcp_info(fd: RawFd) -> libc::tcp_info {
    // SAFETY: `tcp_info` consists of integers, and `getsockopt` writes at most `len` bytes.
    unsafe {
        let mut info = std::mem::zeroed::<libc::tcp_info>();
        let mut len = size_of_val(&info) as libc::socklen_t;
        libc::getsockopt(fd, libc::IPPROTO_TCP, libc::TCP_INFO, (&raw mut info).cast(), &mut len);
        info
    }
}

impl AsFd for TcpSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl Drop for TcpSocket {
    fn drop(&mut self) {
        // `close` sends no FIN while a child that has yet to call `exec` holds a duplicate.
        self.shutdown(Shutdown::Write);
        // `close` with unread input resets the connection, which discards the send queue.
        let _ = self.discard_input();
    }
}

/// Sets an optional integer socket option, and returns whether the kernel has accepted it.
fn try_set_option(
    socket: &Socket,
    level: libc::c_int,
    name: libc::c_int,
    value: libc::c_int,
) -> bool {
    let len = size_of_val(&value) as libc::socklen_t;
    // SAFETY: `setsockopt` reads `len` bytes, which is the size of `value`.
    unsafe {
        libc::setsockopt(socket.as_raw_fd(), level, name, (&raw const value).cast(), len) == 0
    }
}

#[inline]
fn convert_recv_result(result: Result<usize, Errno>) -> Result<usize, Errno> {
    match result {
        Ok(0) => Err(Errno::PIPE),
        Err(Errno::AGAIN | Errno::INTR) => Ok(0),
        other => other,
    }
}

pub fn to_errno(error: &io::Error) -> Errno {
    Errno::from_io_error(error).unwrap_or(Errno::IO)
}

/// Describes a socket error for the user.
pub fn describe_errno(errno: Errno) -> String {
    match errno {
        Errno::PIPE => "connection closed by the peer".into(),
        Errno::TIMEDOUT => {
            format!("the remote host did not respond within {}", crate::settings::TIMEOUT.name)
        }
        Errno::MFILE => format!("{errno}; raise the descriptor limit (`ulimit -n`)"),
        _ => errno.to_string(),
    }
}
