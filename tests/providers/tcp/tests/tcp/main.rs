//! Tests that are specific to the TCP transport. The conformance suite covers its operations.
//!
//! - `fixture` opens and connects nodes.
//! - The other modules contain the tests.

mod connecting;
mod deferred_send;
mod delivery;
mod fixture;
mod invalid_input;
mod liveness;
mod outages;
mod routing;
mod sending;

uct_core::provide!(built_in uct_tcp::Tcp);
