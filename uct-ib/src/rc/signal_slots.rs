//! Maps the immediate data of a put-with-signal to the remote 64-bit counter that the target
//! increments. Here a *signal* is that increment, and is unrelated to `IBV_SEND_SIGNALED`.
//!
//! Immediate data is too small for an address and an rkey, so it carries an index into a
//! direct-mapped table that both ends maintain. On a miss, the signal carries the address and rkey
//! as its payload and replaces the entry. Any number of counters can therefore share a QP. The target
//! counts arrivals, so counter values are not limited to 32 bits.

use super::RemoteAddress;
use crate::domain::{SignalCounter, SignalRegions};

const SLOT_BITS: u32 = 8;
const SLOT_COUNT: usize = 1 << SLOT_BITS;

/// The slot tables of one endpoint. Each is empty until its first use.
#[derive(Default)]
pub struct SignalSlots {
    /// The peer's counters that this end has signaled.
    outgoing: Vec<Option<RemoteAddress>>,
    /// The local counters that the peer has signaled.
    incoming: Vec<Option<(RemoteAddress, SignalCounter)>>,
}

impl SignalSlots {
    /// Binds the peer's `counter` to its slot. Returns the slot, and whether it was already bound.
    pub fn bind_outgoing(&mut self, counter: RemoteAddress) -> (u16, bool) {
        self.outgoing.resize(SLOT_COUNT, None);
        // Fibonacci hashing spreads counters evenly, whatever their stride.
        let slot = (counter.address >> 3).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - SLOT_BITS);
        (slot as u16, self.outgoing[slot as usize].replace(counter) == Some(counter))
    }

    /// Increments the local counter in `slot`, after binding the slot to `new_binding` if there is
    /// one. Returns `None` if the slot does not refer to a registered counter.
    pub fn increment_incoming(
        &mut self,
        slot: u16,
        new_binding: Option<RemoteAddress>,
        regions: &SignalRegions,
    ) -> Option<()> {
        self.incoming.resize_with(SLOT_COUNT, || None);
        let entry = self.incoming.get_mut(usize::from(slot))?;
        let address = match (new_binding, &entry) {
            (Some(address), _) => address,
            (None, Some((_, counter))) if counter.try_increment() => return Some(()),
            // The region is deregistered, but a new region can have the same address and rkey.
            (None, Some((address, _))) => *address,
            (None, None) => return None,
        };
        let (_, counter) = entry.insert((address, regions.find_counter(address)?));
        counter.try_increment().then_some(())
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

    use super::*;

    #[test]
    fn more_counters_than_slots_count_independently_past_32_bits() {
        let initial = u64::from(u32::MAX) - 1;
        let counters: Vec<_> = (0..3 * SLOT_COUNT).map(|_| AtomicU64::new(initial)).collect();
        let regions = Arc::new(SignalRegions::default());
        let (start, len) = (counters.as_ptr() as usize, size_of_val(&counters[..]));
        // SAFETY: `counters` outlives `guard`.
        let guard = unsafe { regions.insert_region(7, start, len) };
        let mut slots = SignalSlots::default();
        let mut send_signal = |address| {
            let counter = RemoteAddress { address, rkey: 7 };
            let (slot, was_bound) = slots.bind_outgoing(counter);
            let new_binding = (!was_bound).then_some(counter);
            slots.increment_incoming(slot, new_binding, &regions).map(|()| was_bound)
        };
        for counter in counters.iter().chain(&counters) {
            let results = [(); 2].map(|()| send_signal(counter.as_ptr() as u64));
            assert_eq!(results, [Some(false), Some(true)]);
        }
        let last_address = counters[counters.len() - 1].as_ptr() as u64;
        assert_eq!([last_address + 8, last_address - 4, 8].map(&mut send_signal), [None; 3]);
        assert!(send_signal(last_address).is_some());
        drop(guard);
        assert_eq!(send_signal(last_address), None);
        let counts: Vec<_> =
            counters.iter().map(|counter| counter.load(Relaxed) - initial).collect();
        assert_eq!(counts, [vec![4; counters.len() - 1], vec![5]].concat());
    }
}
