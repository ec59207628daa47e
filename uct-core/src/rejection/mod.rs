//! The argument values of each thread's last rejected call.
//!
//! An [`OpError`] is one byte, so that a post returns it in a register. A check that fails stores its values here
//! instead, as a system call stores `errno`. A call that succeeds does not access this record.

use std::cell::Cell;
use std::fmt::{self, Write};

use crate::OpError;

#[derive(Default)]
struct Rejection {
    error: Option<OpError>,
    /// The allocation is reused, so that a repeated rejection allocates nothing.
    arguments: String,
}

thread_local! {
    static LAST_REJECTION: Cell<Rejection> =
        const { Cell::new(Rejection { error: None, arguments: String::new() }) };
}

/// Calls `access` with this thread's record. Returns `None` while the thread is exiting.
fn access_record<R>(access: impl FnOnce(&mut Rejection) -> R) -> Option<R> {
    let access_cell = |cell: &Cell<Rejection>| {
        let mut rejection = cell.take();
        let result = access(&mut rejection);
        cell.set(rejection);
        result
    };
    LAST_REJECTION.try_with(access_cell).ok()
}

impl OpError {
    /// Records `arguments`, the names and values for which the current call is rejected with this error, and returns
    /// the error.
    #[cold]
    #[inline(never)]
    #[must_use]
    pub fn record_arguments(self, arguments: fmt::Arguments<'_>) -> Self {
        access_record(|rejection| {
            rejection.error = Some(self);
            rejection.arguments.clear();
            _ = rejection.arguments.write_fmt(arguments);
        });
        self
    }

    /// Returns this error's text, followed by the arguments of this thread's last rejected call if that call returned
    /// this error. Like `errno`, the arguments are replaced by the next rejection, so call this method first.
    ///
    /// Converting the error to an [`Error`](crate::Error), as `?` does, gives the same text and consumes the arguments.
    #[cold]
    pub fn describe(self) -> String {
        let described = access_record(|Rejection { error, arguments }| {
            (*error == Some(self)).then(|| format!("{self} (last rejected call: {arguments})"))
        });
        described.flatten().unwrap_or_else(|| self.to_string())
    }

    /// Returns the text of [`describe`](Self::describe), and keeps a later error from showing the same arguments.
    pub(crate) fn take_description(self) -> String {
        let description = self.describe();
        access_record(|rejection| rejection.error.take_if(|error| *error == self));
        description
    }
}

#[cfg(test)]
mod tests;
