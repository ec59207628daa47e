//! Validates and converts the arguments that C passes. By the header's contract, a pointer that is not null is valid.

use std::ffi::{CStr, c_char, c_void};
use std::fmt::Display;
use std::mem::MaybeUninit;
use std::ptr::NonNull;
use std::time::Duration;

use crate::status::{
    CallError, CallResult, UCTRS_INVALID, UCTRS_TOO_LARGE, record_error, run_call,
};
use crate::types::{UCTRS_FOREVER, UCTRS_HOST};

/// Records the error "`name` is `problem`".
#[cold]
pub fn reject_argument(name: &str, problem: impl Display) -> CallError {
    record_error(UCTRS_INVALID, format_args!("`{name}` is {problem}"))
}

#[cold]
fn reject_null_array(name: &str, count: usize) -> CallError {
    reject_argument(name, format_args!("null, but its length is {count}"))
}

/// Unwraps pointer arguments, and returns an error from the enclosing function if one is null.
macro_rules! require {
    ($($name:ident),+) => {
        $(let Some($name) = $name else {
            return Err($crate::argument::reject_argument(stringify!($name), "null"));
        };)+
    };
}
pub(crate) use require;

/// Converts a timeout in nanoseconds. `None` never expires.
#[inline]
pub fn read_timeout(nanoseconds: i64) -> Option<Duration> {
    (nanoseconds != UCTRS_FOREVER).then(|| Duration::from_nanos(nanoseconds.max(0) as u64))
}

/// Converts a timeout in nanoseconds, for calls that take [`Duration::MAX`] as no limit.
pub fn read_duration(nanoseconds: i64) -> Duration {
    read_timeout(nanoseconds).unwrap_or(Duration::MAX)
}

/// Converts a GPU ordinal. [`UCTRS_HOST`] becomes `None`.
pub fn read_gpu(gpu: i32) -> CallResult<Option<u32>> {
    let ordinal = (gpu != UCTRS_HOST).then(|| gpu.try_into()).transpose();
    ordinal.map_err(|_| {
        reject_argument("gpu", format_args!("{gpu}, expected an ordinal or UCTRS_HOST"))
    })
}

/// Dereferences a struct field that must not be null.
pub unsafe fn read_object<'a, T>(name: &str, pointer: *const T) -> CallResult<&'a T> {
    unsafe { pointer.as_ref() }.ok_or_else(|| reject_argument(name, "null"))
}

/// Converts an array, whose pointer may be null if `count` is 0.
#[inline]
pub unsafe fn read_array<'a, T>(name: &str, start: *const T, count: usize) -> CallResult<&'a [T]> {
    if count == 0 {
        Ok(&[])
    } else if start.is_null() {
        Err(reject_null_array(name, count))
    } else if count > isize::MAX as usize / size_of::<T>() {
        Err(reject_argument(name, format_args!("too long: {count} elements")))
    } else {
        Ok(unsafe { std::slice::from_raw_parts(start, count) })
    }
}

#[inline]
pub unsafe fn read_bytes<'a>(name: &str, start: *const c_void, len: usize) -> CallResult<&'a [u8]> {
    unsafe { read_array(name, start.cast(), len) }
}

pub unsafe fn read_string<'a>(name: &str, string: *const c_char) -> CallResult<&'a str> {
    if string.is_null() {
        return Err(reject_argument(name, "null"));
    }
    // The string may be a secret, so the error has only the position of the invalid byte.
    let string = unsafe { CStr::from_ptr(string) }.to_str();
    string.map_err(|error| reject_argument(name, format_args!("not UTF-8: {error}")))
}

/// Stores `value` in an output argument, unless that is null.
#[inline]
pub fn write_optional<T>(output: Option<&mut MaybeUninit<T>>, value: T) {
    if let Some(output) = output {
        output.write(value);
    }
}

/// Copies `bytes` to the caller's `buffer`. The optional `len` gets their length even if they do not fit.
pub unsafe fn write_bytes(
    bytes: &[u8],
    buffer: *mut c_void,
    capacity: usize,
    len: Option<&mut MaybeUninit<usize>>,
) -> CallResult {
    write_optional(len, bytes.len());
    if bytes.len() > capacity {
        let message =
            format_args!("{} bytes do not fit into `buffer`: capacity={capacity}", bytes.len());
        return Err(record_error(UCTRS_TOO_LARGE, message));
    }
    unsafe { read_bytes("buffer", buffer, bytes.len()) }?;
    unsafe { buffer.cast::<u8>().copy_from(bytes.as_ptr(), bytes.len()) };
    Ok(())
}

/// A struct whose first field is its size as the caller was compiled, so that later releases can append fields.
///
/// # Safety
/// The struct is `repr(C)`, starts with a `usize`, and is valid when all its bytes are zero.
pub unsafe trait Extensible: Sized {
    /// The size of the struct in the release that introduced it. A struct that grows must override this.
    const MIN_SIZE: usize = size_of::<Self>();
}

/// The caller's instance of an [`Extensible`] struct, which may be older or newer than the library's.
pub struct CallerStruct<T>(NonNull<T>);

impl<T: Extensible> CallerStruct<T> {
    /// Validates the struct's size. Returns `None` for a null pointer.
    #[inline]
    pub unsafe fn new(name: &str, pointer: *const T) -> CallResult<Option<Self>> {
        match NonNull::new(pointer.cast_mut()).map(Self) {
            Some(instance) if instance.size() < T::MIN_SIZE => {
                Err(reject_size(name, instance.size()))
            }
            instance => Ok(instance),
        }
    }

    #[inline]
    pub fn size(&self) -> usize {
        unsafe { self.0.cast::<usize>().read() }
    }

    /// Returns a copy of the struct, with zero in the fields that the caller does not have.
    #[inline]
    pub fn read(&self) -> T {
        if self.size() >= size_of::<T>() {
            return unsafe { self.0.read() };
        }
        let mut value = MaybeUninit::<T>::zeroed();
        unsafe {
            value.as_mut_ptr().cast::<u8>().copy_from(self.0.as_ptr().cast(), self.size());
            value.assume_init()
        }
    }

    /// Stores the fields of `value` that the caller has, except for the size.
    #[inline]
    pub fn write(self, value: T) {
        let size = self.size();
        unsafe {
            if size >= size_of::<T>() {
                self.0.write(value);
            } else {
                // No struct has more than one older size, so this copy has a constant length.
                self.0
                    .as_ptr()
                    .cast::<u8>()
                    .copy_from_nonoverlapping((&raw const value).cast(), T::MIN_SIZE);
            }
            self.0.cast::<usize>().write(size);
        }
    }
}

#[cold]
fn reject_size(name: &str, size: usize) -> CallError {
    reject_argument(name, format_args!("too short with size={size}: set `size` to its sizeof"))
}

/// Reads an array of [`Extensible`] structs, whose pointer may be null if `count` is 0.
pub unsafe fn read_struct_array<T: Extensible>(
    name: &str,
    start: *const T,
    count: usize,
) -> CallResult<Vec<T>> {
    if count == 0 {
        return Ok(Vec::new());
    }
    let first =
        unsafe { CallerStruct::new(name, start) }?.ok_or_else(|| reject_null_array(name, count))?;
    let stride = first.size();
    if count > isize::MAX as usize / stride {
        return Err(reject_argument(name, format_args!("too long: {count} elements")));
    }
    let read_element = |index: usize| {
        let element = CallerStruct(unsafe { first.0.byte_add(index * stride) });
        if !stride.is_multiple_of(align_of::<T>()) || element.size() != stride {
            let problem =
                format_args!("not all of one size at index {index}: set each `size` to its sizeof");
            return Err(reject_argument(name, problem));
        }
        Ok(element.read())
    };
    (0..count).map(read_element).collect()
}

/// Moves `object` to the heap and hands it to the caller.
pub fn export_object<T>(output: &mut MaybeUninit<*mut T>, object: T) -> CallResult {
    output.write(Box::into_raw(Box::new(object)));
    Ok(())
}

/// Takes back an object that [`export_object`] has handed out, unless it is null, and passes it to `destroy`.
pub unsafe fn destroy_object<T>(object: *mut T, destroy: impl FnOnce(T)) {
    run_call(|| {
        if !object.is_null() {
            destroy(*unsafe { Box::from_raw(object) });
        }
        Ok(())
    });
}
