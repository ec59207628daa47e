//! Access rights to registered memory.

use std::fmt;

use bitflags::Flags;

/// The local and remote access rights to a region. The local side can always read the region.
#[derive(Clone, Copy, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[repr(transparent)]
pub struct Access(u32);

bitflags::bitflags! {
    impl Access: u32 {
        /// The local side may write the region, and use it as the destination of a get. Every write right implies this one.
        const LOCAL_WRITE = 1;
        /// Peers may read the region with gets.
        const REMOTE_READ = 1 << 1;
        /// Peers may write the region with puts.
        const REMOTE_WRITE = 1 << 2 | 1;
        /// Peers may apply atomics and signals to the region. This implies every other right, because an atomic can read
        /// and write any word.
        const REMOTE_ATOMIC = 1 << 3 | 1 << 2 | 1 << 1 | 1;
    }
}

impl Access {
    /// Returns whether peers have any access right.
    pub fn is_remote(self) -> bool {
        self.intersects(!Self::LOCAL_WRITE)
    }
}

/// Writes the names of the rights that no other right in the set implies, such as `REMOTE_READ|REMOTE_WRITE`.
impl fmt::Display for Access {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let granted = || Self::FLAGS.iter().filter(|flag| self.contains(*flag.value()));
        let is_implied = |right: Self| {
            granted().any(|other| *other.value() != right && other.value().contains(right))
        };
        let names: Vec<_> =
            granted().filter(|flag| !is_implied(*flag.value())).map(|flag| flag.name()).collect();
        if names.is_empty() { f.write_str("NONE") } else { f.write_str(&names.join("|")) }
    }
}

impl fmt::Debug for Access {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
