//! The `ib_mlx5` provider as `libuctrs_ib_mlx5.so`.

uct_core::provide!(module uct_ib_mlx5::Mlx5);
