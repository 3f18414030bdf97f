//! When a profile's samples were taken.

use std::collections::BTreeMap;
use std::ops::Range;

use profiler_proto::v1::{Step, Thread, Timeline};

use crate::Covered;
use crate::profile::Profile;

/// Sums time into steps that begin at multiples of their length.
pub struct Steps {
    step_ns: i64,
    sums: BTreeMap<(i64, i64), u64>,
}

impl Steps {
    pub fn new(step_ns: i64) -> Self {
        Self { step_ns: step_ns.max(1), sums: BTreeMap::new() }
    }

    /// Whether all of a span lies in one step.
    pub fn holds(&self, span: &Range<i64>) -> bool {
        span.start.div_euclid(self.step_ns) == span.end.saturating_sub(1).div_euclid(self.step_ns)
    }

    /// A span that no step holds stays as it is, since nothing says when in it the time was spent.
    pub fn add(&mut self, span: Range<i64>, ns: u64) {
        let start = span.start.saturating_sub(span.start.rem_euclid(self.step_ns));
        let step = if self.holds(&span) {
            (start, start.saturating_add(self.step_ns))
        } else {
            (span.start, span.end)
        };
        let sum = self.sums.entry(step).or_default();
        *sum = sum.saturating_add(ns);
    }

    pub fn finish(self) -> Timeline {
        let steps = self.sums.into_iter().filter(|(_, time_ns)| *time_ns > 0);
        let step = |((start_unix_ns, end_unix_ns), time_ns)| Step { start_unix_ns, end_unix_ns, time_ns };
        Timeline { steps: steps.map(step).collect(), holes: Vec::new() }
    }
}

fn slice(thread: &Thread) -> Range<i64> {
    thread.start_unix_ns..thread.end_unix_ns
}

impl Profile {
    /// Whether every sample has a slice of time, as those of a recording do.
    pub fn has_slices(&self) -> bool {
        self.threads().all(|thread| !slice(thread).is_empty())
    }

    /// By slice.
    pub fn timeline(&self) -> Timeline {
        let mut steps = Steps::new(1);
        let samples = self.samples().map(|(thread, _, weight)| (slice(self.thread(thread)), weight.ns));
        samples.filter(|(slice, _)| !slice.is_empty()).for_each(|(slice, ns)| steps.add(slice, ns));
        Timeline { holes: self.coverage.holes.clone(), ..steps.finish() }
    }

    /// The slices that overlap `span`, which is widened to hold them whole.
    pub fn during(&self, span: Range<i64>) -> Self {
        let overlaps = |thread: &Thread| thread.start_unix_ns < span.end && span.start < thread.end_unix_ns;
        let mut part = self.part(|thread, _| overlaps(self.thread(thread)), |_| true);
        let start = part.threads().map(|thread| thread.start_unix_ns).fold(span.start, i64::min);
        let end = part.threads().map(|thread| thread.end_unix_ns).fold(span.end, i64::max);
        let Range { start: first, end: last } = self.coverage.start_unix_ns..self.coverage.end_unix_ns;
        (part.coverage.start_unix_ns, part.coverage.end_unix_ns) =
            (start.max(first).min(last), end.max(first).min(last));
        part.coverage.holes =
            Covered::of(&self.coverage).holes_in(part.coverage.start_unix_ns..part.coverage.end_unix_ns);
        part
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::{any_samples, build, seeded};

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn steps_add_up_and_each_selects_its_own_samples(samples in any_samples()) {
            let profile = build(&samples);
            let steps = profile.timeline().steps;
            prop_assert_eq!(steps.iter().map(|step| step.time_ns).sum::<u64>(), profile.total().ns);
            for step in steps {
                let part = profile.during(step.start_unix_ns + 1..step.end_unix_ns);
                prop_assert_eq!((part.total().ns, part.coverage.start_unix_ns), (step.time_ns, step.start_unix_ns));
            }
        }
    }

    #[test]
    fn a_long_span_is_not_shared_out() {
        let mut steps = Steps::new(10);
        [(0..5, 1), (5..10, 2), (10..40, 4)].into_iter().for_each(|(span, ns)| steps.add(span, ns));
        let steps = steps.finish().steps.into_iter();
        let steps: Vec<_> = steps.map(|step| (step.start_unix_ns, step.end_unix_ns, step.time_ns)).collect();
        assert_eq!(steps, [(0, 10, 3), (10, 40, 4)]);
    }
}
