//! The provider's tests, one module for each topic.

mod dc;
mod faults;
mod opening;
mod routing;
mod verbs_ordering;

use crate::mock_hca::MockHca;

const RC: &str = "rc_mlx5";
const DC: &str = "dc_mlx5";

/// A test, and the mock HCA that its process runs on.
pub struct Case {
    pub name: String,
    pub mock_hca: MockHca,
    pub body: Box<dyn FnOnce() + Send>,
}

impl Case {
    fn new(
        name: impl Into<String>,
        switches: impl Into<String>,
        body: impl FnOnce() + Send + 'static,
    ) -> Self {
        Self { name: name.into(), mock_hca: MockHca::new(switches), body: Box::new(body) }
    }
}

pub fn list_cases() -> Vec<Case> {
    let topics = [
        opening::list_cases,
        routing::list_cases,
        faults::list_cases,
        dc::list_cases,
        verbs_ordering::list_cases,
    ];
    topics.into_iter().flat_map(|list_topic| list_topic()).collect()
}
