//! Chooses, by measurement, whether sender and receiver share the copy of a message. It does no I/O.
//!
//! Which way is faster depends on the processor, on the caches that the two cores share, and on what the sender is
//! doing. Each class of lengths therefore repeats a cycle: it runs the preferred way and times the last window of
//! messages, and then times one window of the other way. The cycle grows while its result stays the same.

use std::time::Duration;

/// Lengths are classed by their binary logarithm, within this range.
const LENGTH_CLASSES: std::ops::RangeInclusive<u32> = 14..=24;
const CLASS_COUNT: usize = (*LENGTH_CLASSES.end() - *LENGTH_CLASSES.start() + 1) as usize;

/// A window has this many bytes, in at least one message and at most `MAX_WINDOW_MESSAGES`.
const WINDOW_LEN: usize = 8 << 20;
const MAX_WINDOW_MESSAGES: usize = 32;
/// The number of windows of the preferred way in a cycle, at first and at most.
const MIN_CYCLE_WINDOWS: usize = 2;
const MAX_CYCLE_WINDOWS: usize = 128;
/// Cooperation is chosen below the first ratio of times, and left above the second. It has costs that are not timed: the
/// receiver's program finds half of the message in the sender's cache.
const COOPERATION_THRESHOLDS: [f64; 2] = [0.9, 0.97];

/// The way in which one message moves.
#[derive(Clone, Copy, Debug)]
pub struct Selection {
    pub is_cooperative: bool,
    /// Whether the message belongs to a timed window.
    pub is_timed: bool,
}

#[derive(Clone, Copy, Default)]
struct Measurement {
    /// The sum and the maximum of the messages' times per byte, in seconds.
    total_cost: f64,
    max_cost: f64,
}

#[derive(Clone, Copy)]
struct Cycle {
    prefers_cooperative: bool,
    window_count: usize,
    /// The number of messages that have been selected, and of timed ones that have been recorded.
    selected_count: usize,
    recorded_count: usize,
    /// Indexed by whether the way is the cooperative one.
    measurements: [Measurement; 2],
}

impl Cycle {
    fn new(prefers_cooperative: bool, window_count: usize) -> Self {
        let (selected_count, recorded_count, measurements) = (0, 0, Default::default());
        Self { prefers_cooperative, window_count, selected_count, recorded_count, measurements }
    }

    fn create_next(&self, window_messages: usize) -> Self {
        // Leaving the slowest message out keeps one preemption from deciding.
        let [other_cost, cooperative_cost] = self.measurements.map(|measurement| {
            measurement.total_cost - if window_messages > 1 { measurement.max_cost } else { 0.0 }
        });
        let threshold = COOPERATION_THRESHOLDS[usize::from(self.prefers_cooperative)];
        let prefers_cooperative = cooperative_cost < threshold * other_cost;
        if prefers_cooperative == self.prefers_cooperative {
            Self::new(prefers_cooperative, MAX_CYCLE_WINDOWS.min(4 * self.window_count))
        } else {
            Self::new(prefers_cooperative, MIN_CYCLE_WINDOWS)
        }
    }
}

pub struct Selector([Cycle; CLASS_COUNT]);

impl Default for Selector {
    fn default() -> Self {
        Self([Cycle::new(false, MIN_CYCLE_WINDOWS); CLASS_COUNT])
    }
}

impl Selector {
    /// Returns the cycle for messages of `len` bytes, and the number of messages in one of its windows.
    fn get_cycle(&mut self, len: usize) -> (&mut Cycle, usize) {
        let class = len.max(1).ilog2().clamp(*LENGTH_CLASSES.start(), *LENGTH_CLASSES.end());
        let window_messages = (WINDOW_LEN >> class).clamp(1, MAX_WINDOW_MESSAGES);
        (&mut self.0[(class - LENGTH_CLASSES.start()) as usize], window_messages)
    }

    /// Chooses the way for a message of `len` bytes, which must then be [recorded](Self::record).
    pub fn select(&mut self, len: usize) -> Selection {
        let (cycle, window_messages) = self.get_cycle(len);
        let position = cycle.selected_count;
        cycle.selected_count += 1;
        let trial_start = cycle.window_count * window_messages;
        // The first messages of a trial are not timed, because they find the buffers in the other way's caches.
        let timed_start = trial_start + window_messages / 4;
        let is_trial = (trial_start..timed_start + window_messages).contains(&position);
        let timed_window = if is_trial { timed_start } else { trial_start - window_messages };
        Selection {
            is_cooperative: cycle.prefers_cooperative != is_trial,
            is_timed: (timed_window..timed_window + window_messages).contains(&position),
        }
    }

    /// Records that a message of `len` bytes has occupied its connection for `time`.
    pub fn record(&mut self, len: usize, selection: Selection, time: Duration) {
        let (cycle, window_messages) = self.get_cycle(len);
        if selection.is_timed {
            let measurement = &mut cycle.measurements[usize::from(selection.is_cooperative)];
            let cost = time.as_secs_f64() / len as f64;
            measurement.total_cost += cost;
            measurement.max_cost = measurement.max_cost.max(cost);
            cycle.recorded_count += 1;
            if cycle.recorded_count == 2 * window_messages {
                *cycle = cycle.create_next(window_messages);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MESSAGE_COUNT: usize = 20_000;

    /// Moves messages in batches of `batch_len`, and returns the fraction of them that took the slower way.
    fn run_messages(selector: &mut Selector, len: usize, batch_len: usize, faster: bool) -> f64 {
        let mut slow_count = 0;
        for _ in 0..MESSAGE_COUNT / batch_len {
            for selection in Vec::from_iter((0..batch_len).map(|_| selector.select(len))) {
                let is_slow = selection.is_cooperative != faster;
                selector.record(len, selection, Duration::from_micros(10 + 3 * u64::from(is_slow)));
                slow_count += usize::from(is_slow);
            }
        }
        slow_count as f64 / MESSAGE_COUNT as f64
    }

    #[test]
    fn the_faster_way_is_found_and_found_again_after_a_change() {
        for len in [1, 40_000, 1 << 20, 1 << 30] {
            for batch_len in [1, 100] {
                let mut selector = Selector::default();
                assert!(run_messages(&mut selector, len, batch_len, true) < 0.03, "len={len}");
                assert!(run_messages(&mut selector, len, batch_len, false) < 0.25, "len={len}");
                assert!(run_messages(&mut selector, len, batch_len, false) < 0.02, "len={len}");
            }
        }
    }

    #[test]
    fn each_length_class_has_its_own_choice() {
        let mut selector = Selector::default();
        for _ in 0..2 {
            assert!(run_messages(&mut selector, 64 << 10, 1, false) < 0.03);
            assert!(run_messages(&mut selector, 1 << 20, 1, true) < 0.03);
        }
    }
}
