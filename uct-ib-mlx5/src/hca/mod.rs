//! The control path: opens a ConnectX HCA, and creates its queues with DEVX or direct verbs.
//!
//! - [`Hca`] is an open device; `caps` queries its capabilities; `library` loads libmlx5.
//! - [`QueueFactory`] creates and connects the queues of one interface, and calls `devx` or
//!   `direct_verbs` for each object, as `UCT_IB_MLX5_DEVX_OBJECTS` selects.
//! - `command` has the layouts of firmware commands.
//! - `objects` and `event_channel` own the objects that libmlx5 returns.

mod caps;
mod command;
mod devx;
mod direct_verbs;
mod event_channel;
mod library;
mod objects;
mod queue_factory;

pub use caps::{AtomicSupport, HcaCaps};
pub use library::Library;
pub use objects::{Queue, QueueObject};
pub use queue_factory::{QueueConfig, QueueFactory, SharedQueues};

use std::sync::Arc;

use ucs::settings::{Settings, Switch};
use ucs::{Error, Result};
use uct_ib::verbs::{Context, Device, check_status};

use crate::settings::{DEVX, DV};
use crate::sys;
use command::Command;

/// An open ConnectX HCA.
pub struct Hca {
    library: Arc<Library>,
    pub context: Arc<Context>,
    /// The firmware's capabilities, if the HCA is open with DEVX.
    pub caps: Option<HcaCaps>,
    /// Whether DEVX or direct verbs are used, with the reason, as `uct_info` prints it.
    pub access_note: String,
}

impl Hca {
    /// Opens `device` with DEVX, or else with direct verbs, as far as `settings` allow.
    pub fn open(library: &Arc<Library>, device: &Device, settings: &Settings) -> Result<Arc<Self>> {
        let (use_devx, use_direct_verbs) = (settings.switch(&DEVX)?, settings.switch(&DV)?);
        let devx_result = (use_devx != Switch::No).then(|| Self::open_devx(library, device));
        let reason = match devx_result {
            None => "UCT_IB_MLX5_DEVX is no".to_owned(),
            Some(Ok(hca)) => return Ok(Arc::new(hca)),
            Some(Err(error)) if use_devx == Switch::Yes => {
                return Err(error.with_context("UCT_IB_MLX5_DEVX=yes"));
            }
            Some(Err(error)) => format!("DEVX failed: {error}"),
        };
        if use_direct_verbs == Switch::No {
            let cause = format_args!("left to rc_verbs, because UCT_IB_MLX5_DV is no and {reason}");
            return Err(Error::unavailable(device.name(), cause));
        }
        Ok(Arc::new(Self {
            library: library.clone(),
            context: device.open()?,
            caps: None,
            access_note: format!("direct verbs ({reason})"),
        }))
    }

    fn open_devx(library: &Arc<Library>, device: &Device) -> Result<Self> {
        library.check_devx_supported()?;
        let mut attr =
            sys::mlx5dv_context_attr { flags: sys::MLX5DV_CONTEXT_FLAGS_DEVX, comp_mask: 0 };
        let mut open_error = None;
        // SAFETY: `mlx5dv_open_device` returns a new context of `device`, or null with `errno` set.
        let context = unsafe {
            device.open_with(|device| {
                let context = library.functions.mlx5dv_open_device(device, &mut attr);
                open_error = context.is_null().then(std::io::Error::last_os_error);
                context
            })
        };
        let context = context.map_err(|error| match open_error {
            Some(cause) => {
                Error::unavailable(device.name(), format_args!("no DEVX context: {cause}"))
                    .with_hint("DEVX needs Linux 5.3 and recent firmware")
            }
            None => error,
        })?;
        let access_note = "DEVX (the firmware supports it)".to_owned();
        let mut hca = Self { library: library.clone(), context, caps: None, access_note };
        hca.caps = Some(HcaCaps::query(&hca)?);
        Ok(hca)
    }

    fn functions(&self) -> &sys::Functions {
        &self.library.functions
    }

    /// Executes a command that refers to no object, and returns it with its output filled in.
    fn execute_general_command(&self, mut command: Command) -> Result<Command> {
        let context = self.context.as_ptr();
        // SAFETY: the context is open, and each mailbox has the length that is passed with it.
        command.execute(|input, input_len, output, output_len| unsafe {
            let mlx5 = self.functions();
            check_status(
                mlx5.mlx5dv_devx_general_cmd(context, input, input_len, output, output_len),
            )
        })?;
        Ok(command)
    }

    /// Calls `mlx5dv_init_obj`, which exposes the internals of a verbs object.
    ///
    /// # Safety
    /// `set_pointers` sets the `in_` pointer for `object_type` to a live object of this HCA, and the
    /// `out` pointer to memory that is valid for writes.
    unsafe fn init_dv_object(
        &self,
        object_type: sys::mlx5dv_obj_type,
        set_pointers: impl FnOnce(&mut sys::mlx5dv_obj),
    ) -> Result<()> {
        let mut object = sys::mlx5dv_obj::default();
        set_pointers(&mut object);
        // SAFETY: `set_pointers` has set both pointers that `object_type` selects.
        check_status(unsafe { self.functions().mlx5dv_init_obj(&mut object, object_type.into()) })
            .map_err(|error| self.context.make_error("mlx5dv_init_obj", error))
    }
}
