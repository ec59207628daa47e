//! Stubs of the libibverbs and libmlx5 functions that UCX links against, for features that the mock
//! HCA does not implement.

use std::ffi::{c_char, c_int, c_void};

/// Exports functions that set `errno` to `EOPNOTSUPP` and return `$value`.
macro_rules! export_unsupported {
    ($type:ty = $value:expr; $($name:ident)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> $type {
            crate::fail_with(libc::EOPNOTSUPP, $value)
        }
    )*};
}

export_unsupported!(c_int = libc::EOPNOTSUPP;
    ibv_query_ece ibv_set_ece ibv_query_port_speed
    mlx5dv_destroy_mkey mlx5dv_get_data_direct_sysfs_path);
export_unsupported!(*mut c_void = std::ptr::null_mut(); ibv_qp_to_qp_ex mlx5dv_create_mkey mlx5dv_reg_dmabuf_mr);
export_unsupported!(*const c_char = c"(unnamed in the model)".as_ptr();
    ibv_event_type_str ibv_node_type_str ibv_port_state_str ibv_wc_status_str);
