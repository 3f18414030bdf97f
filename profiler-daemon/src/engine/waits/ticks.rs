//! A wait counts as the ticks of a timer that fall inside it, so wall time is samples times the period too.

use std::ops::Range;

use profiler_common::record::mix;

/// Each of a wait that stands for `weight` has that many times the ticks. Parts of a span add up to the whole.
pub(super) fn within(span_ns: Range<u64>, weight: u64, period_ns: u64, tid: u32) -> u64 {
    // Threads that wait in step would all be rounded the same way.
    let phase = u128::from(mix(tid.into(), 0) % period_ns);
    let until = |ns: u64| (u128::from(ns) * u128::from(weight) + phase) / u128::from(period_ns);
    until(span_ns.end).saturating_sub(until(span_ns.start)) as u64
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn a_wait_is_right_to_a_period_however_it_is_cut(mut cuts in prop::collection::vec(0..1u64 << 40, 2..20), weight in 0..1000u64, period_ns in 50_000..20_000_000u64, tid: u32) {
            cuts.sort_unstable();
            let ticks: u64 = cuts.windows(2).map(|part| within(part[0]..part[1], weight, period_ns, tid)).sum();
            prop_assert!((ticks * period_ns).abs_diff((cuts[cuts.len() - 1] - cuts[0]) * weight) < period_ns);
        }
    }
}
