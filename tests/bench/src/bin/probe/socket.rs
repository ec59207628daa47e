//! Measures the latency and bandwidth of two busy-polling threads on a loopback TCP socket, without the library.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::sockopt::{set_socket_recv_buffer_size, set_socket_send_buffer_size};
use ucs::{Context, Result};

use crate::Options;

const PAGE_LEN: usize = 4096;

/// A non-blocking socket that retries each call until it does not return `WouldBlock`.
struct BusyPollSocket {
    stream: TcpStream,
    /// Whether `poll` must report readiness before a call is retried.
    uses_poll: bool,
}

impl BusyPollSocket {
    fn retry_while_blocked(
        &self,
        events: PollFlags,
        mut call: impl FnMut(&TcpStream) -> io::Result<usize>,
    ) -> io::Result<usize> {
        loop {
            match call(&self.stream) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                result => return result,
            }
            let mut entry = [PollFd::new(&self.stream, events)];
            while self.uses_poll && poll(&mut entry, Some(&Timespec::default()))? == 0 {}
        }
    }
}

impl Read for BusyPollSocket {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.retry_while_blocked(PollFlags::IN, |mut stream| stream.read(buffer))
    }
}

impl Write for BusyPollSocket {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.retry_while_blocked(PollFlags::OUT, |mut stream| stream.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn create_socket_pair() -> io::Result<[BusyPollSocket; 2]> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let sockets = [TcpStream::connect(listener.local_addr()?)?, listener.accept()?.0];
    for socket in &sockets {
        socket.set_nodelay(true)?;
        // If the system's default is BBR, its pacing would slow down only this baseline.
        rustix::net::sockopt::set_tcp_congestion(socket, "reno")?;
        socket.set_nonblocking(true)?;
    }
    Ok(sockets.map(|stream| BusyPollSocket { stream, uses_poll: false }))
}

pub fn time_latency(options: &Options, size: usize) -> Result<f64> {
    let [mut client, mut server] = create_socket_pair().context("loopback")?;
    let (mut client_buffer, mut server_buffer) = (vec![1; size], vec![1; size]);
    let first = move |count| {
        for _ in 0..count {
            client
                .write_all(&client_buffer)
                .and_then(|()| client.read_exact(&mut client_buffer))
                .unwrap();
        }
    };
    let second = move |count| {
        for _ in 0..count {
            server
                .read_exact(&mut server_buffer)
                .and_then(|()| server.write_all(&server_buffer))
                .unwrap();
        }
    };
    Ok(options.time_threads(first, second) / 2.0)
}

/// The parameters of a stream. The best values depend on the processor and the kernel.
#[derive(Debug, clap::Args)]
pub struct StreamTuning {
    /// The most bytes in one `write`
    #[arg(long, default_value = "1g", value_parser = ucs::units::parse_size)]
    write_size: u64,
    /// The value of SO_SNDBUF and SO_RCVBUF [default: the kernel's autotuning]
    #[arg(long, value_parser = ucs::units::parse_size)]
    buffer_size: Option<u64>,
    /// Spin on `poll`, which does not lock the socket, instead of on `read` and `write`
    #[arg(long)]
    poll: bool,
}

pub fn time_stream(options: &Options, tuning: &StreamTuning, size: usize) -> Result<f64> {
    let mut sockets = create_socket_pair().context("loopback")?;
    for socket in &mut sockets {
        socket.uses_poll = tuning.poll;
        if let Some(len) = tuning.buffer_size {
            set_socket_send_buffer_size(&socket.stream, len as usize).context("SO_SNDBUF")?;
            set_socket_recv_buffer_size(&socket.stream, len as usize).context("SO_RCVBUF")?;
        }
    }
    let [mut client, mut server] = sockets;
    // The kernel copies to and from page-aligned fragments with `rep movsb`. On AMD Zen 3, that is three times slower
    // for a buffer that starts 16 bytes into a page, as a large heap block does.
    let mut storage = [0; 2].map(|_| vec![1u8; size + PAGE_LEN]);
    let [source, destination] = storage.each_mut().map(|bytes| {
        let start = bytes.as_ptr().align_offset(PAGE_LEN);
        &mut bytes[start..start + size]
    });
    let first = move |count| {
        let chunks = (0..count).flat_map(|_| source.chunks(tuning.write_size as usize));
        chunks.for_each(|chunk| client.write_all(chunk).unwrap());
        client.read_exact(&mut [0]).unwrap();
    };
    let second = move |count| {
        (0..count).for_each(|_| server.read_exact(destination).unwrap());
        server.write_all(&[0]).unwrap();
    };
    Ok(options.time_threads(first, second))
}
