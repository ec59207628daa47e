//! The mock network: Unix sockets between the processes (nodes) of a run, and their frames.
//!
//! A requester sends a batch of operations in one request frame, and receives one response frame.
//! It opens its own connection to each responder's node, including its own node, so it detects
//! the exit of a responder's process as a closed connection.

use std::collections::btree_map::{BTreeMap, Entry};
use std::fs::File;
use std::io::{ErrorKind, Read};
use std::os::fd::AsRawFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;

use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::switches::get_switches;

/// The start of a request frame. An [`OperationHeader`] follows for each WQE of the batch.
#[derive(FromBytes, IntoBytes, Immutable, Default)]
#[repr(C, packed)]
pub struct RequestHeader {
    pub batch_id: u64,
    pub dc_key: u64,
    pub requester_qpn: u32,
    pub responder_qpn: u32,
    pub psn: u32,
    pub requester_hca: u8,
    pub responder_hca: u8,
    pub is_dc: u8,
    pub mtu: u8,
    pub sl: u8,
    pub allows_out_of_order: u8,
}

/// One operation of a request. For a send or an RDMA write, `len` bytes of payload follow.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C, packed)]
pub struct OperationHeader {
    pub atomic_operands: [u64; 4],
    pub remote_address: u64,
    pub rkey: u32,
    pub len: u32,
    pub immediate: u32,
    pub opcode: u8,
    pub fm_ce_se: u8,
}

/// The start of a response frame. The data of the executed RDMA reads and atomics follows.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C, packed)]
pub struct ResponseHeader {
    pub batch_id: u64,
    pub requester_qpn: u32,
    pub executed_count: u32,
    /// Why the operation after the executed ones failed: a CQE syndrome, or a `NAK_*` constant.
    pub nak_code: u8,
}

/// The responder QP exists but has not reached RTR, so hardware would drop the packets.
pub const NAK_NOT_READY: u8 = 0xf0;
/// No responder will accept the request, so the requester need not wait for its ACK timeout.
pub const NAK_UNREACHABLE: u8 = 0xf1;
/// Receiver not ready: the responder has no receive WQE.
pub const NAK_RNR: u8 = 0xf2;

/// Removes a header from the start of `frame`, and returns it.
pub fn take_header<T: FromBytes>(frame: &mut &[u8]) -> T {
    let (header, remainder) = T::read_from_prefix(frame).unwrap_or_else(|_| {
        violation!("truncated frame: {} bytes, expected {}", frame.len(), size_of::<T>())
    });
    *frame = remainder;
    header
}

/// A non-blocking socket that carries length-prefixed frames.
pub struct Connection {
    socket: UnixStream,
    rx_buffer: Vec<u8>,
    tx_buffer: Vec<u8>,
    /// How many bytes of `tx_buffer` have been written to the socket.
    tx_offset: usize,
    pub is_closed: bool,
}

impl Connection {
    fn new(socket: UnixStream) -> Option<Self> {
        socket.set_nonblocking(true).ok()?;
        let (rx_buffer, tx_buffer) = (Vec::new(), Vec::new());
        Some(Self { socket, rx_buffer, tx_buffer, tx_offset: 0, is_closed: false })
    }

    pub fn send_frame(&mut self, frame: &[u8]) {
        self.tx_buffer.extend_from_slice(&frame.len().to_ne_bytes());
        self.tx_buffer.extend_from_slice(frame);
        self.flush();
    }

    fn flush(&mut self) {
        while self.tx_offset < self.tx_buffer.len() {
            let (fd, unsent) = (self.socket.as_raw_fd(), &self.tx_buffer[self.tx_offset..]);
            // SAFETY: `fd` is an open socket, and the pointer and the length describe `unsent`.
            let result =
                unsafe { libc::send(fd, unsent.as_ptr().cast(), unsent.len(), libc::MSG_NOSIGNAL) };
            match result {
                ..=0 => return,
                sent_len => self.tx_offset += sent_len as usize,
            }
        }
        self.tx_buffer.clear();
        self.tx_offset = 0;
    }

    /// Writes buffered output, reads the available input, and returns the complete frames.
    pub fn flush_and_receive(&mut self) -> Vec<Vec<u8>> {
        self.flush();
        let result = self.socket.read_to_end(&mut self.rx_buffer);
        self.is_closed = !result.is_err_and(|error| error.kind() == ErrorKind::WouldBlock);
        let (mut frames, mut unparsed) = (Vec::new(), &self.rx_buffer[..]);
        while let Ok((frame_len, body)) = usize::read_from_prefix(unparsed)
            && let Some((frame, remainder)) = body.split_at_checked(frame_len)
        {
            frames.push(frame.to_vec());
            unparsed = remainder;
        }
        self.rx_buffer.drain(..self.rx_buffer.len() - unparsed.len());
        frames
    }

    pub fn is_ready(&self, ready_fds: &[libc::pollfd]) -> bool {
        ready_fds.iter().any(|poll_fd| poll_fd.fd == self.socket.as_raw_fd())
    }
}

/// The listening socket and the connections of this process.
pub struct Fabric {
    /// The id of this process in the run, which is the top byte of its 24-bit QP numbers.
    pub node_id: u8,
    /// The connections on which this process is the requester, by the responder's node id.
    pub outbound: BTreeMap<u8, Connection>,
    /// The connections on which this process is the responder.
    pub inbound: Vec<Connection>,
    listener: UnixListener,
    /// The lock on this file reserves `node_id`.
    _lock_file: File,
}

fn get_node_path(node_id: u8, extension: &str) -> PathBuf {
    get_switches().run_directory.join(format!("{node_id}.{extension}"))
}

impl Fabric {
    /// Reserves the lowest free node id, and listens on that node's socket.
    pub fn join() -> Self {
        let try_reserve = |node_id| {
            let lock_file = File::create(get_node_path(node_id, "lock")).ok()?;
            lock_file.try_lock().ok()?;
            let socket_path = get_node_path(node_id, "socket");
            let _ = std::fs::remove_file(&socket_path);
            let listener = UnixListener::bind(socket_path).ok()?;
            listener.set_nonblocking(true).ok()?;
            let (outbound, inbound) = (BTreeMap::new(), Vec::new());
            Some(Self { node_id, outbound, inbound, listener, _lock_file: lock_file })
        };
        let run_directory = get_switches().run_directory.display();
        (1..255)
            .find_map(try_reserve)
            .unwrap_or_else(|| violation!("no free node id in CONNECTX_DIR={run_directory}"))
    }

    /// Returns the outbound connection to `node_id`, or `None` if connecting to that node fails.
    pub fn get_or_connect(&mut self, node_id: u8) -> Option<&mut Connection> {
        if let Entry::Vacant(entry) = self.outbound.entry(node_id) {
            let socket = UnixStream::connect(get_node_path(node_id, "socket")).ok()?;
            entry.insert(Connection::new(socket)?);
        }
        self.outbound.get_mut(&node_id)
    }

    pub fn accept_connections(&mut self, ready_fds: &[libc::pollfd]) {
        while ready_fds.iter().any(|poll_fd| poll_fd.fd == self.listener.as_raw_fd())
            && let Ok((socket, _)) = self.listener.accept()
        {
            self.inbound.extend(Connection::new(socket));
        }
    }

    /// Returns every socket with the events to wait for: input, and output if data is unsent.
    pub fn list_poll_fds(&self) -> Vec<libc::pollfd> {
        let make_poll_fd =
            |fd, events| libc::pollfd { fd, events: libc::POLLIN | events, revents: 0 };
        let connection_fds = self.outbound.values().chain(&self.inbound).map(|connection| {
            let output_event = if connection.tx_buffer.is_empty() { 0 } else { libc::POLLOUT };
            make_poll_fd(connection.socket.as_raw_fd(), output_event)
        });
        connection_fds.chain([make_poll_fd(self.listener.as_raw_fd(), 0)]).collect()
    }
}
