//! Tests of the bootstrap through the public API. A rank is a thread with its own context, or a `many-ranks` process
//! where the environment or the namespace matters.

mod collectives;
mod descriptor_limit;
mod file;
mod fixture;
mod ipv6_scope;
mod join;
mod launchers;
mod listener;
mod multi_node;
mod retry;
