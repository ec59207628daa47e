//! What the mock HCA reports to a test: a driver's violations of the hardware interface, and a
//! trace of firmware commands and WQEs.

use std::fmt::{Arguments, Write as _};
use std::fs::File;
use std::io::Write as _;
use std::path::Path;

use crate::switches::get_switches;

/// Reports that the driver violated the hardware interface, and terminates the process.
macro_rules! violation {
    ($($message:tt)*) => { $crate::report::report_violation(format_args!($($message)*)) };
}

/// Reports a [`violation!`] if the condition is false.
macro_rules! require {
    ($condition:expr, $($message:tt)*) => {{
        let is_satisfied: bool = $condition;
        if !is_satisfied {
            violation!($($message)*)
        }
    }};
}

/// Prints `message` and exits with status 70.
///
/// The message is also appended to a file that `tests/with-model` checks, so that a violation
/// fails the run even in a child process that the test expects to die.
pub fn report_violation(message: Arguments) -> ! {
    let line = format!("connectx: violation: {message}\n");
    eprint!("{line}");
    if let Some(run_directory) = std::env::var_os("CONNECTX_DIR") {
        append_line(&Path::new(&run_directory).join("violations"), &line);
    }
    // SAFETY: `_exit` has no preconditions. It skips the exit handlers, which would deadlock on
    // the HCA lock if this thread holds it.
    unsafe { libc::_exit(70) }
}

fn append_line(path: &Path, line: &str) {
    if let Ok(mut file) = File::options().create(true).append(true).open(path) {
        let _ = file.write_all(line.as_bytes());
    }
}

/// One line of the trace: the name of a command or WQE, and its nonzero fields.
///
/// Dropping the record appends it to the trace file. The content is `None` if tracing is disabled.
pub struct TraceRecord(Option<String>);

impl TraceRecord {
    pub fn new(name: Arguments) -> Self {
        Self(get_switches().trace_path.as_ref().map(|_| name.to_string()))
    }

    pub fn add_field(&mut self, name: &str, value: impl Into<u128>) {
        if let (Some(line), value @ 1..) = (&mut self.0, value.into()) {
            let _ = write!(line, " {name}={value:#x}");
        }
    }
}

impl Drop for TraceRecord {
    fn drop(&mut self) {
        if let (Some(line), Some(path)) = (self.0.take(), &get_switches().trace_path) {
            append_line(path, &(line + "\n"));
        }
    }
}
