//! The `tcp` provider as `libuctrs_tcp.so`.

uct_core::provide!(module uct_tcp::Tcp);
