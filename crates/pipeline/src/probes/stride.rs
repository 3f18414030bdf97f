//! The timer beside a session's probes. While only watchpoints count, it would be most of the session's cost, so it ticks
//! once in several of the session's periods, and each tick counts for them all.

use profiler_model::time::MILLISECOND;

const SLOW_PERIOD_NS: u64 = 2 * MILLISECOND + MILLISECOND / 10;

pub(super) struct Stride {
    period_ns: u64,
    slow_periods: u64,
    /// Since when it has ticked in every period.
    quick_since_ns: Option<u64>,
    /// The periods that slow ticks stood for, less those of the others.
    slow_excess: i64,
}

impl Stride {
    pub(super) fn new(period_ns: u64, is_slow: bool) -> Self {
        let slow_periods = if is_slow { (SLOW_PERIOD_NS / period_ns).max(1) } else { 1 };
        Self { period_ns, slow_periods, quick_since_ns: None, slow_excess: 0 }
    }

    /// How many periods a tick stands for now.
    pub(super) fn periods(&self) -> u64 {
        if self.quick_since_ns.is_some() { 1 } else { self.slow_periods }
    }

    pub(super) fn timer_period_ns(&self) -> u64 {
        self.periods() * self.period_ns
    }

    /// Has it tick in every period for good. True if the timer must change.
    pub(super) fn quicken(&mut self, now_ns: u64) -> bool {
        let was_slow = self.periods() > 1;
        self.quick_since_ns.get_or_insert(now_ns);
        was_slow
    }

    /// Gives how many periods it stands for.
    pub(super) fn take_tick(&mut self, time_ns: u64) -> u64 {
        let is_slow = self.quick_since_ns.is_none_or(|since_ns| time_ns < since_ns);
        self.slow_excess += if is_slow { self.slow_periods as i64 } else { -1 };
        if is_slow { self.slow_periods } else { 1 }
    }

    /// The timer's period for most of the time that it sampled.
    pub(super) fn usual_period_ns(&self) -> u64 {
        if self.slow_excess > 0 { self.slow_periods * self.period_ns } else { self.timer_period_ns() }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(profiler_testing::seeded())]

        /// The ticks are taken only after the change, as if they had waited in the ring buffer.
        #[test]
        fn the_ticks_add_up_to_the_time_that_passed(period_ns in 100_000..20_000_000u64, slow in 0..50usize, quick in 0..200usize) {
            let (mut stride, mut now_ns, mut ticks) = (Stride::new(period_ns, true), 0, Vec::new());
            for count in [slow, quick] {
                for _ in 0..count {
                    now_ns += stride.timer_period_ns();
                    ticks.push(now_ns);
                }
                stride.quicken(now_ns + 1);
            }
            prop_assert_eq!(ticks.into_iter().map(|time_ns| stride.take_tick(time_ns)).sum::<u64>() * period_ns, now_ns);
        }
    }
}
