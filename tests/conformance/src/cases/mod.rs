//! The cases, one module for each topic, and their preconditions.

use uct_core::{AtomicKind, Features, MemoryType, Operation, Resource, Support, Width};

pub use self::host_process::ProcessState;
use crate::options::Options;
use crate::side::Side;

/// Lists a module's cases, grouped by their [`Precondition`]s.
macro_rules! cases {
    ($([$($precondition:expr),*] => $names:tt),* $(,)?) => {
        pub const CASES: &[&[super::Case]] = {
            #[allow(unused_imports)]
            use super::Precondition::*;
            &[$(cases!(@group &[$($precondition),*], $names)),*]
        };
    };
    (@group $preconditions:expr, [$($name:ident),* $(,)?]) => {
        &[$(super::Case { name: stringify!($name), run: $name, preconditions: $preconditions }),*]
    };
}

macro_rules! topics {
    ($($topic:ident),*) => {
        const TOPICS: &[(&str, &[&[Case]])] = &[$((stringify!($topic), $topic::CASES)),*];
    };
}

mod atomics;
mod batches;
mod connections;
mod host_process;
mod invalid_input;
mod large_messages;
mod messages;
mod ordering;
mod rma;
mod signals;
mod teardown;
mod wakeup;

topics!(
    connections,
    messages,
    large_messages,
    rma,
    batches,
    atomics,
    signals,
    ordering,
    wakeup,
    teardown,
    invalid_input,
    host_process
);

pub struct Case {
    name: &'static str,
    pub run: fn(&mut Side),
    preconditions: &'static [Precondition],
}

/// A precondition of a case.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Precondition {
    /// The transport has active messages.
    Messages,
    /// The transport has puts and gets. The case runs once for each memory type.
    Memory,
    /// Restricts a `Memory` case to host memory.
    HostOnly,
    /// The transport has signals.
    Signals,
    /// The transport has atomics.
    Atomics,
    /// The transport accepts host memory as the local buffer of a put or get.
    LocalHost,
    /// The transport has these features.
    Feature(Features),
    /// The two sides are separate processes.
    Processes,
    /// The two sides are separate processes, and the case kills one of them.
    Kill,
}

/// Returns the full name, the case and the memory type of every variant of every case.
pub fn list_cases() -> impl Iterator<Item = (String, &'static Case, MemoryType)> {
    TOPICS.iter().flat_map(|(topic, groups)| {
        groups.iter().copied().flatten().flat_map(move |case| {
            let variants: &[_] = if !case.has_precondition(Precondition::Memory) {
                &[("", MemoryType::Host)]
            } else if case.has_precondition(Precondition::HostOnly) {
                &[("::host", MemoryType::Host)]
            } else {
                &[("::host", MemoryType::Host), ("::gpu", MemoryType::Gpu)]
            };
            variants.iter().map(move |(suffix, memory_type)| {
                (format!("{topic}::{}{suffix}", case.name), case, *memory_type)
            })
        })
    })
}

impl Case {
    pub fn has_precondition(&self, precondition: Precondition) -> bool {
        self.preconditions.contains(&precondition)
    }

    /// Returns the reason if the case does not apply to `resource`, `memory_type` or `options`.
    pub fn find_unmet_need(
        &self,
        memory_type: MemoryType,
        resource: &Resource,
        options: &Options,
    ) -> Option<String> {
        let capabilities = &resource.capabilities;
        let lacks = |operation| capabilities.support(operation) == Support::No;
        let unsupported = |feature: &str| Some(format!("the transport does not support {feature}"));
        self.preconditions.iter().find_map(|precondition| match *precondition {
            Precondition::Messages if lacks(Operation::Message) => unsupported("messages"),
            Precondition::Memory if !capabilities.memory.has(memory_type) => {
                unsupported(&format!("{memory_type:?} memory"))
            }
            Precondition::Signals if lacks(Operation::Signal) => unsupported("signals"),
            Precondition::Signals
                if memory_type == MemoryType::Gpu
                    && capabilities.has(Features::SIGNALS_NEED_PROGRESS) =>
            {
                unsupported("signals in GPU memory")
            }
            Precondition::Atomics if lacks(Operation::Atomic(AtomicKind::Add, Width::U64)) => {
                unsupported("atomics")
            }
            // Emulated atomics run on the target's CPU, which cannot access GPU memory.
            Precondition::Atomics
                if memory_type == MemoryType::Gpu && capabilities.atomics64.is_empty() =>
            {
                unsupported("atomics in GPU memory")
            }
            Precondition::LocalHost if !capabilities.supports_local_memory(MemoryType::Host) => {
                unsupported("local host memory")
            }
            Precondition::Feature(features) if !capabilities.has(features) => {
                unsupported(&format!("{features:?}"))
            }
            Precondition::Processes | Precondition::Kill if options.same_process => {
                Some("the case needs two processes".into())
            }
            _ => None,
        })
    }
}
