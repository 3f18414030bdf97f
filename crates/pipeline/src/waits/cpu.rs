//! Keeps a thread's samples on a CPU in step with the time that the scheduler gave it.
//!
//! A timer hits a thread that runs in short bursts by chance, so its samples would drift from its time, and its wall
//! time from its lifetime. Past a few ticks of drift, its next samples count for more or for nothing.

/// So far the samples may drift. A thread that runs for long at a time never gets there.
const SLACK_TICKS: i64 = 2;
/// A thread that is owed more than this is one that the timer keeps missing.
const MOST_OWED_TICKS: i64 = 8;

pub(super) struct CpuBalance {
    /// How many samples its session had lost when it began.
    pub(super) lost: u64,
    period_ns: i64,
    /// The thread's time on a CPU when it was last known.
    run_ns: u64,
    /// How far that is ahead of the ticks counted.
    ahead_ns: i64,
    /// What the next samples are to make up for.
    owed_ticks: i64,
}

impl CpuBalance {
    pub(super) fn new(run_ns: u64, period_ns: u64, lost: u64) -> Self {
        Self { lost, period_ns: period_ns as i64, run_ns, ahead_ns: 0, owed_ticks: 0 }
    }

    /// How many ticks a sample counts for.
    pub(super) fn weigh(&mut self) -> u64 {
        let correction = self.owed_ticks.max(-1);
        self.owed_ticks -= correction;
        self.ahead_ns -= (1 + correction) * self.period_ns;
        (1 + correction) as u64
    }

    /// Takes the scheduler's total. Gives the ticks that must count without a sample.
    pub(super) fn update(&mut self, run_ns: u64, has_exited: bool) -> u64 {
        self.ahead_ns += run_ns.saturating_sub(self.run_ns) as i64;
        self.run_ns = self.run_ns.max(run_ns);
        let ahead_ticks = self.ahead_ns / self.period_ns;
        let owed_ticks = ahead_ticks - ahead_ticks.clamp(-SLACK_TICKS, SLACK_TICKS);
        let missed_ticks = (owed_ticks - if has_exited { 0 } else { MOST_OWED_TICKS }).max(0);
        self.owed_ticks = owed_ticks - missed_ticks;
        self.ahead_ns -= missed_ticks * self.period_ns;
        missed_ticks as u64
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const PERIOD_NS: u64 = 1000;

    proptest! {
        #![proptest_config(profiler_testing::seeded())]

        /// Each burst is a fifth of a period.
        #[test]
        fn the_ticks_follow_the_time_whatever_the_timer_hits(
            hits in (0.0..0.5f64).prop_flat_map(|chance| prop::collection::vec(prop::bool::weighted(chance), 0..3000)),
        ) {
            let (mut balance, mut run_ns, mut ticks) = (CpuBalance::new(0, PERIOD_NS, 0), 0, 0);
            for is_hit in hits {
                run_ns += PERIOD_NS / 5;
                ticks += if is_hit { balance.weigh() } else { 0 } + balance.update(run_ns, false);
            }
            ticks += balance.update(run_ns, true);
            prop_assert!((ticks * PERIOD_NS).abs_diff(run_ns) < 4 * PERIOD_NS, "{ticks} for {run_ns} ns");
        }

        #[test]
        fn a_thread_that_runs_on_keeps_its_samples_as_they_are(stretches_ns in prop::collection::vec(0..50 * PERIOD_NS, 0..50)) {
            let (mut balance, mut run_ns) = (CpuBalance::new(0, PERIOD_NS, 0), 0);
            for stretch_ns in stretches_ns {
                for _ in run_ns / PERIOD_NS..(run_ns + stretch_ns) / PERIOD_NS {
                    prop_assert_eq!(balance.weigh(), 1);
                }
                run_ns += stretch_ns;
                prop_assert_eq!(balance.update(run_ns, false), 0);
            }
        }
    }
}
