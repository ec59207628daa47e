//! Runs the Rust snippets of the manual as documentation tests.

#[doc = include_str!("../../../README.md")]
#[doc = include_str!("../../../docs/embedding.md")]
#[doc = include_str!("../../../docs/bootstrap.md")]
#[doc = include_str!("../../../docs/streams.md")]
#[doc = include_str!("../../../docs/providers.md")]
#[cfg(doctest)]
struct Manual;
