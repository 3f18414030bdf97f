//! When a profile's samples were taken.

use std::collections::BTreeMap;
use std::ops::Range;

use profiler_proto::v1::{Coverage, Step, Thread, Timeline};

use crate::accounting::summary;
use crate::awaiting::is_awaiting;
use crate::holes::Covered;
use crate::profile::{Profile, Weight};

/// Sums time into steps that begin at multiples of their length.
pub struct Steps {
    step_ns: i64,
    /// All the time, and the part of it that is suspended tasks'.
    sums: BTreeMap<(i64, i64), [u64; 2]>,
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
        self.add_with_tasks(span, ns, 0);
    }

    /// `tasks_ns` is a part of `ns`.
    pub fn add_with_tasks(&mut self, span: Range<i64>, ns: u64, tasks_ns: u64) {
        let start = span.start.saturating_sub(span.start.rem_euclid(self.step_ns));
        let step = if self.holds(&span) {
            (start, start.saturating_add(self.step_ns))
        } else {
            (span.start, span.end)
        };
        let [all, tasks] = self.sums.entry(step).or_default();
        (*all, *tasks) = (all.saturating_add(ns), tasks.saturating_add(tasks_ns));
    }

    pub fn finish(self) -> Timeline {
        let steps = self.sums.into_iter().filter(|(_, [time_ns, _])| *time_ns > 0);
        let step = |((start_unix_ns, end_unix_ns), [time_ns, tasks_ns]): (_, [u64; 2])| Step {
            start_unix_ns,
            end_unix_ns,
            time_ns,
            tasks_ns,
        };
        Timeline { steps: steps.map(step).collect(), ..Timeline::default() }
    }
}

/// A row of a timeline.
#[derive(Debug, PartialEq)]
pub struct Period {
    pub span: Range<i64>,
    pub time_ns: u64,
    /// The part of that which is suspended tasks'.
    pub tasks_ns: u64,
    /// How much of its span lies in holes.
    pub hole_ns: u64,
}

impl Period {
    pub fn covered_ns(&self) -> u64 {
        self.span.end.abs_diff(self.span.start) - self.hole_ns
    }
}

/// All of what a timeline covers, cut every `step_ns` from `origin_ns`. A period is longer where it would cut through
/// one of the timeline's steps, and those that lie wholly in a hole are one.
pub fn periods(timeline: &Timeline, coverage: &Coverage, origin_ns: i64, step_ns: i64) -> Vec<Period> {
    let (covered, mut steps) = (Covered::of(coverage), timeline.steps.iter().peekable());
    let (mut periods, mut start) = (Vec::<Period>::new(), coverage.start_unix_ns);
    while start < coverage.end_unix_ns {
        let next_cut =
            |after: i64| after.saturating_add(step_ns - after.saturating_sub(origin_ns).rem_euclid(step_ns));
        let (mut end, mut time_ns, mut tasks_ns) = (next_cut(start), 0u64, 0u64);
        while let Some(step) = steps.next_if(|step| step.start_unix_ns < end || end >= coverage.end_unix_ns) {
            end = end.max(step.end_unix_ns);
            (time_ns, tasks_ns) =
                (time_ns.saturating_add(step.time_ns), tasks_ns.saturating_add(step.tasks_ns));
        }
        let span = start..end.min(coverage.end_unix_ns);
        let period = Period { hole_ns: covered.holes_ns(span.clone()), span, time_ns, tasks_ns };
        let is_hole = |period: &Period| period.covered_ns() == 0 && period.time_ns == 0;
        match periods.last_mut().filter(|last| is_hole(last) && is_hole(&period)) {
            Some(last) => (last.span.end, last.hole_ns) = (period.span.end, last.hole_ns + period.hole_ns),
            None => periods.push(period),
        }
        start = end;
    }
    periods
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
        for (thread, _, Weight { ns, .. }) in self.samples() {
            let thread = self.thread(thread);
            if !slice(thread).is_empty() {
                steps.add_with_tasks(slice(thread), ns, if is_awaiting(thread) { ns } else { 0 });
            }
        }
        Timeline { holes: self.coverage.holes.clone(), summary: Some(summary(self)), ..steps.finish() }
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

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn periods_tile_the_span_and_cut_no_step(
            spans in prop::collection::vec((0..100i64, 1..30i64), 0..9),
            (start_unix_ns, end_unix_ns) in (0..100i64, 0..100i64),
            (origin, step) in (0..9i64, 1..40i64),
        ) {
            let mut steps = Steps::new(1);
            spans.iter().for_each(|(start, length)| steps.add_with_tasks(*start..start + length, 3, 1));
            let holes = vec![profiler_proto::v1::Hole { start_unix_ns, end_unix_ns }];
            let periods = periods(&steps.finish(), &Coverage { end_unix_ns: 130, holes, ..Coverage::default() }, origin, step);
            prop_assert!(periods.windows(2).all(|pair| pair[0].span.end == pair[1].span.start));
            prop_assert_eq!((periods[0].span.start, periods[periods.len() - 1].span.end), (0, 130));
            prop_assert_eq!(periods.iter().map(|each| each.hole_ns).sum::<u64>(), (end_unix_ns - start_unix_ns).max(0) as u64);
            for Period { span, time_ns, tasks_ns, .. } in &periods {
                let within = spans.iter().filter(|(start, length)| span.start <= *start && start + length <= span.end).count() as u64;
                prop_assert_eq!((*time_ns, *tasks_ns), (3 * within, within));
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
