//! Contexts and settings
//!
//! A context loads the transports, and creates workers and memory regions.

use std::ffi::{c_char, c_void};
use std::mem::MaybeUninit;

use uct::{Context, Settings};

use crate::argument::{
    destroy_object, export_object, read_array, read_string, read_timeout, require,
};
use crate::log::start_logging;
use crate::status::{CallResult, run_call, uctrs_status};

/// The loaded providers and their memory domains. Any thread can use a context.
pub struct uctrs_context(pub Context);

/// A setting given in code, which takes precedence over the environment variable.
#[repr(C)]
pub struct uctrs_setting {
    /// The setting's name, such as "UCT_TLS" or "tls".
    pub name: *const c_char,
    /// The setting's value, written as in the environment variable.
    pub value: *const c_char,
}

pub unsafe fn read_settings(settings: *const uctrs_setting, count: usize) -> CallResult<Settings> {
    let mut result = Settings::default();
    for setting in unsafe { read_array("settings", settings, count) }? {
        let name = unsafe { read_string("name", setting.name) }?;
        result.set(name, unsafe { read_string("value", setting.value) }?);
    }
    Ok(result)
}

/// Loads the providers and creates a context. `settings` is an array of `count` settings, and may be null if `count`
/// is 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uctrs_context_create(
    settings: *const uctrs_setting,
    count: usize,
    context: Option<&mut MaybeUninit<*mut uctrs_context>>,
) -> uctrs_status {
    run_call(|| {
        require!(context);
        let settings = unsafe { read_settings(settings, count) }?;
        start_logging(&settings)?;
        export_object(context, uctrs_context(Context::new(settings)?))
    })
}

/// Blocks until the work queued so far on the `cudaStream_t` `handle` of GPU `gpu` is done, so that transfers posted
/// afterwards see its results. A null `handle` is the default stream. It waits for no other stream, and fails with
/// UCTRS_UNSUPPORTED if the stream is capturing a graph. It fails with UCTRS_TIMED_OUT after `timeout` nanoseconds.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uctrs_context_wait_for_stream(
    context: Option<&uctrs_context>,
    gpu: u32,
    handle: *mut c_void,
    timeout: i64,
) -> uctrs_status {
    run_call(|| {
        require!(context);
        Ok(unsafe { context.0.wait_for_stream(gpu, handle as usize, read_timeout(timeout)) }?)
    })
}

/// Destroys a context. Its workers and regions remain usable.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uctrs_context_destroy(context: *mut uctrs_context) {
    unsafe { destroy_object(context, drop) }
}
