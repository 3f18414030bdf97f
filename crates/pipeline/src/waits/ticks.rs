//! A thread's waits count as the ticks of a timer that runs only while it waits. So wall time is samples times the
//! period too, and their sum is right to one period.

use std::ops::Range;

use profiler_common::record::mix;

/// A stretch of a thread's waiting, spread evenly over a span of time.
#[derive(Clone, Debug)]
pub(crate) struct Stretch {
    pub(crate) span_ns: Range<u64>,
    /// How long the thread had waited in all, at its start and at its end.
    pub(super) waited_ns: Range<u64>,
}

impl Stretch {
    /// The ticks in a part of its span. Parts add up to the whole.
    pub(crate) fn ticks(&self, part_ns: Range<u64>, period_ns: u64, tid: u32) -> u64 {
        // Short-lived threads would all be rounded down.
        let phase_ns = mix(tid.into(), 0) % period_ns;
        let length = |range: &Range<u64>| u128::from(range.end - range.start);
        let until = |ns: u64| {
            let into_ns =
                u128::from(ns - self.span_ns.start) * length(&self.waited_ns) / length(&self.span_ns);
            (self.waited_ns.start + into_ns as u64 + phase_ns) / period_ns
        };
        until(part_ns.end) - until(part_ns.start)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(profiler_testing::seeded())]

        #[test]
        fn waits_are_right_to_a_period_however_they_are_cut(
            waits in prop::collection::vec((1..1u64 << 40, 0..1u64 << 32, 0.0..1.0f64), 1..50),
            period_ns in 50_000..20_000_000u64,
            tid: u32,
        ) {
            let (mut waited_ns, mut ticks) = (0, 0);
            for (span_ns, length_ns, cut) in waits {
                let stretch = Stretch { span_ns: 7..7 + span_ns, waited_ns: waited_ns..waited_ns + length_ns };
                let cut_ns = 7 + (cut * span_ns as f64) as u64;
                ticks += stretch.ticks(7..cut_ns, period_ns, tid) + stretch.ticks(cut_ns..7 + span_ns, period_ns, tid);
                waited_ns += length_ns;
            }
            prop_assert!((ticks * period_ns).abs_diff(waited_ns) < period_ns);
        }
    }
}
