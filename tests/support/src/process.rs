//! Child processes, and the control channel between a child and its parent.
//!
//! A test starts its own program again with a *role*, an arbitrary string that the child reads with [`get_role`].

use std::fs::File;
use std::io::{ErrorKind, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::{Command, ExitStatus};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::io::retry_on_intr;
use rustix::process::{
    Pid, Signal, WaitOptions, kill_process, set_parent_process_death_signal, waitpid,
};

use crate::TIMEOUT;

const ROLE_VARIABLE: &str = "UCT_TEST_ROLE";

/// Returns the role that the parent gave this process, or `None` in a process that a user started.
pub fn get_role() -> Option<String> {
    std::env::var(ROLE_VARIABLE).ok()
}

/// Returns a command that runs this program in `role`.
///
/// `wrapper` is a program and its arguments, such as `unshare --net`, that runs this program, or is empty.
pub fn self_command(wrapper: &[&str], role: &str) -> Command {
    let program = std::env::current_exe().expect("the test program has a path");
    let mut command = match wrapper {
        [] => Command::new(program),
        [wrapper, arguments @ ..] => {
            let mut command = Command::new(wrapper);
            command.args(arguments).arg(program);
            command
        }
    };
    command.env(ROLE_VARIABLE, role);
    command
}

/// Returns a command that runs only the `#[test]` function with the full name `test`, in `role`.
pub fn test_command(test: &str, role: &str) -> Command {
    let mut command = self_command(&[], role);
    command.args(["--exact", test, "--include-ignored", "--nocapture"]);
    command
}

/// One end of a Unix socket that carries length-prefixed messages between two sides of a test.
#[derive(Debug)]
pub struct ControlChannel {
    socket: UnixStream,
    /// How long a receive waits. `None` waits without limit.
    pub timeout: Option<Duration>,
}

impl ControlChannel {
    /// Returns both ends of a new channel.
    pub fn pair() -> (Self, Self) {
        let (first, second) = UnixStream::pair().expect("socketpair");
        (Self::new(first), Self::new(second))
    }

    /// Returns the channel on standard input, in a process that [`ChildProcess`] spawned.
    ///
    /// From this call on, the kernel kills the process when the thread that spawned it exits.
    pub fn from_stdin() -> Self {
        set_parent_process_death_signal(Some(Signal::KILL)).unwrap();
        Self::new(std::io::stdin().as_fd().try_clone_to_owned().unwrap().into())
    }

    fn new(socket: UnixStream) -> Self {
        Self { socket, timeout: Some(TIMEOUT) }
    }

    /// Sends one message.
    #[track_caller]
    pub fn send(&self, bytes: &[u8]) {
        let frame = [&bytes.len().to_ne_bytes(), bytes].concat();
        (&self.socket).write_all(&frame).expect("cannot send on the control channel");
    }

    /// Waits for the next message. Panics if the other end closes the channel.
    #[track_caller]
    pub fn recv(&self) -> Vec<u8> {
        self.recv_or_eof().expect("the other side closed the control channel")
    }

    /// Waits for the next message. Returns `None` if the other end closes the channel.
    #[track_caller]
    pub fn recv_or_eof(&self) -> Option<Vec<u8>> {
        self.socket.set_read_timeout(self.timeout).unwrap();
        let mut len = [0; size_of::<usize>()];
        if let Err(error) = (&self.socket).read_exact(&mut len) {
            let is_eof =
                matches!(error.kind(), ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset);
            assert!(is_eof, "no control message: timeout={:?}, error={error}", self.timeout);
            return None;
        }
        let mut bytes = vec![0; usize::from_ne_bytes(len)];
        (&self.socket).read_exact(&mut bytes).expect("truncated control message");
        Some(bytes)
    }

    /// Returns whether a message has arrived, or the other end has closed the channel.
    pub fn is_readable(&self) -> bool {
        let mut descriptors = [PollFd::new(self, PollFlags::IN)];
        poll(&mut descriptors, Some(&Timespec::default())) == Ok(1)
    }
}

impl AsFd for ControlChannel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

/// A child process. Dropping the handle kills and reaps the process.
#[derive(Debug)]
pub struct ChildProcess {
    pid: Pid,
    /// The exit status, once the process has been reaped.
    status: Option<ExitStatus>,
    control: Option<ControlChannel>,
    /// The file that receives the standard output and standard error of a captured process.
    output: Option<File>,
}

impl ChildProcess {
    /// Starts `command` with a [control channel](Self::control) to this process as its standard input.
    #[track_caller]
    pub fn spawn(command: Command) -> Self {
        let (parent_end, child_end) = ControlChannel::pair();
        Self::new(spawn_with_stdin(command, child_end), Some(parent_end), None)
    }

    /// Starts `command` with `channel` as its standard input, and captures its output for [`Self::read_output`].
    #[track_caller]
    pub fn spawn_captured(mut command: Command, channel: ControlChannel) -> Self {
        let output = File::from(memfd_create("output", MemfdFlags::CLOEXEC).unwrap());
        command.stdout(output.try_clone().unwrap()).stderr(output.try_clone().unwrap());
        Self::new(spawn_with_stdin(command, channel), None, Some(output))
    }

    /// Forks, and runs `body` in the child, which then exits with status 0, or 1 if `body` panicked.
    ///
    /// # Safety
    /// No other thread of this process holds a lock that `body` takes.
    pub unsafe fn fork(body: impl FnOnce(ControlChannel)) -> Self {
        let (parent_end, child_end) = ControlChannel::pair();
        // SAFETY: the caller guarantees that the child inherits no held lock that it needs.
        let pid = unsafe { libc::fork() };
        assert!(pid >= 0, "fork: {}", std::io::Error::last_os_error());
        let Some(pid) = Pid::from_raw(pid) else {
            drop(parent_end);
            let result = catch_unwind(AssertUnwindSafe(|| body(child_end)));
            // SAFETY: `_exit` has no preconditions. It keeps the child from returning into the test harness.
            unsafe { libc::_exit(result.is_err().into()) }
        };
        Self::new(pid, Some(parent_end), None)
    }

    fn new(pid: Pid, control: Option<ControlChannel>, output: Option<File>) -> Self {
        Self { pid, status: None, control, output }
    }

    /// Returns the process id.
    pub fn id(&self) -> u32 {
        self.pid.as_raw_nonzero().get() as u32
    }

    /// Returns the parent's end of the control channel, which stays open after the child has exited.
    #[track_caller]
    pub fn control(&self) -> &ControlChannel {
        self.control.as_ref().expect("the child has no control channel to its parent")
    }

    /// Sends SIGKILL, and does not reap the process.
    pub fn kill(&self) {
        self.send_signal(Signal::KILL);
    }

    /// Sends SIGSTOP, and waits until the process has stopped.
    #[track_caller]
    pub fn stop(&mut self) {
        self.send_signal(Signal::STOP);
        assert_eq!(self.wait_for_status(WaitOptions::UNTRACED), None, "the child exited");
    }

    /// Sends SIGCONT.
    pub fn resume(&self) {
        self.send_signal(Signal::CONT);
    }

    /// Returns the exit status if the process has exited.
    pub fn try_wait(&mut self) -> Option<ExitStatus> {
        self.wait_for_status(WaitOptions::NOHANG)
    }

    /// Waits until the process exits, and returns its status.
    pub fn wait(&mut self) -> ExitStatus {
        self.wait_for_status(WaitOptions::empty()).expect("waitpid blocks until the exit")
    }

    /// Closes the control channel, waits until the process exits, and asserts that it succeeded.
    #[track_caller]
    pub fn join(mut self) {
        self.control = None;
        let status = self.wait();
        assert!(status.success(), "child process {} failed: {status}", self.id());
    }

    /// Returns what a [captured](Self::spawn_captured) process has printed.
    pub fn read_output(&self) -> String {
        use std::os::unix::fs::FileExt;
        let output = self.output.as_ref().expect("the output of the child is not captured");
        let mut bytes = vec![0; output.metadata().unwrap().len() as usize];
        output.read_exact_at(&mut bytes, 0).unwrap();
        String::from_utf8_lossy(&bytes).into()
    }

    fn send_signal(&self, signal: Signal) {
        // The id of a reaped process may belong to another process by now.
        if self.status.is_none() {
            kill_process(self.pid, signal).unwrap();
        }
    }

    fn wait_for_status(&mut self, options: WaitOptions) -> Option<ExitStatus> {
        if self.status.is_none() {
            let result = retry_on_intr(|| waitpid(Some(self.pid), options)).expect("waitpid");
            let exit = result.filter(|(_, status)| !status.stopped());
            self.status = exit.map(|(_, status)| ExitStatus::from_raw(status.as_raw()));
        }
        self.status
    }
}

impl Drop for ChildProcess {
    fn drop(&mut self) {
        self.kill();
        self.wait();
    }
}

#[track_caller]
fn spawn_with_stdin(mut command: Command, channel: ControlChannel) -> Pid {
    match command.stdin(OwnedFd::from(channel.socket)).spawn() {
        Ok(child) => Pid::from_child(&child),
        Err(error) => panic!("cannot start {command:?}: {error}"),
    }
}
