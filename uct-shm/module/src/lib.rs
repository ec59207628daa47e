//! The `shm` provider as `libuctrs_shm.so`.

uct_core::provide!(module uct_shm::Shm);
