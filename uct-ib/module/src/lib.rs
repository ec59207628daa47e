//! The `ib` provider as `libuctrs_ib.so`.

uct_core::provide!(module uct_ib::Ib);
