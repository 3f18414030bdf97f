//! Answers about a span of history, from the disk and from memory together.

use std::ops::Range;
use std::time::Instant;

use profiler_history::{MOST_STEPS, NO_WAITS, Query, Result, Sampled, View};
use profiler_proto::v1::Timeline;
use profiler_report::{Coverage, Profile, Selector, Steps};

use super::{
    Archive, Closed, Exporter, HISTORY_PATIENCE, NOT_WRITTEN, Snapshot, Store, WINDOW_NS, measure,
    window_start,
};
use crate::labels::Labeller;

const BEFORE_HISTORY: &str = "what came before history begins, which has expired or was deleted";

/// A span of history, in which each window is either on the disk or in memory.
pub(crate) struct Past {
    recent: Vec<Closed>,
    stored: View,
    /// Whole windows.
    span: Range<i64>,
    /// Its span is the part of that which lies between history's two ends.
    coverage: Coverage,
    /// Some of the span is this daemon's, which measures none.
    lacks_waits: bool,
}

impl Store {
    /// The windows that overlap `span`: those that are open, those on their way to the disk, and the disk's.
    pub(crate) fn history_of(
        &self,
        span: Range<i64>,
        archive: &Archive,
        now_ns: i64,
        period_ns: u64,
    ) -> Past {
        let (mut recent, stored) = archive.contents();
        recent.extend(self.windows.iter().map(|(start, window)| (self.sampled_part(*start), window.clone())));
        let spans = || recent.iter().map(|(span, _)| span);
        let first_ns = spans().map(|span| span.start).chain(stored.start_unix_ns()).min().unwrap_or(now_ns);
        // The clock may have been put back since some were taken.
        let last_ns = spans().map(|span| span.end).chain(stored.end_unix_ns()).fold(now_ns, i64::max);

        let span =
            window_start(span.start)..window_start(span.end.saturating_sub(1)).saturating_add(WINDOW_NS);
        recent.retain(|(other, _)| other.start < span.end && span.start < other.end);
        let [start_unix_ns, end_unix_ns] = [first_ns, last_ns].map(|end| end.clamp(span.start, span.end));
        let missing = (span.start < window_start(first_ns) && stored.is_cut()).then(|| BEFORE_HISTORY.into());
        let missing = missing.into_iter().collect();
        let coverage = Coverage { start_unix_ns, end_unix_ns, period_ns, missing, ..Coverage::default() };
        Past { recent, stored, coverage, lacks_waits: !self.has_waits && self.start_ns < span.end, span }
    }
}

impl Past {
    fn keep_mode(&mut self, selector: &Selector) {
        self.coverage.measure = measure(selector.wants_waits());
        self.lacks_waits &= selector.wants_waits();
        self.coverage.missing.extend(self.lacks_waits.then(|| NO_WAITS.into()));
    }

    /// Adds the recent windows' times to what the disk had, and drops those that lack the waits asked for.
    fn add_recent_times(&mut self, mut sampled: Sampled) -> Sampled {
        let times = if self.lacks_waits { &mut sampled.without_waits } else { &mut sampled.covered };
        for (span, window) in &self.recent {
            if window.lost.get(NOT_WRITTEN).is_none_or(|count| *count == 0) {
                times.add(span.clone());
            }
        }
        self.recent.retain(|_| !self.lacks_waits);
        sampled
    }

    pub(crate) fn into_timeline(
        mut self,
        query: Query,
        labeller: &Labeller,
        step_ns: u64,
    ) -> Result<Timeline> {
        let selector = query.selector;
        self.keep_mode(selector);
        let Coverage { start_unix_ns, end_unix_ns, period_ns, .. } = self.coverage;
        let step_ns = step_ns.max(end_unix_ns.abs_diff(start_unix_ns) / MOST_STEPS).clamp(1, 1 << 60);
        let mut steps = Steps::new(step_ns.next_multiple_of(WINDOW_NS as u64) as i64);
        let stored = self.stored.read_timeline(&Query { span: self.span.clone(), ..query }, &mut steps)?;
        let holes = self.add_recent_times(stored).covered.holes_in(start_unix_ns..end_unix_ns);
        let mut exporter = Exporter::new(Profile::default(), period_ns, selector, labeller, Instant::now());
        for (span, window) in &self.recent {
            steps.add(span.clone(), exporter.count(window) * period_ns);
        }
        Ok(Timeline { holes, ..steps.finish() })
    }

    pub(crate) fn into_profile(mut self, query: Query, labeller: &Labeller) -> Result<Profile> {
        let selector = query.selector;
        self.keep_mode(selector);
        let mut profile = Profile::covering(Coverage { period_ns: 0, ..self.coverage.clone() });
        let stored = self.stored.read(&Query { span: self.span.clone(), ..query }, &mut profile)?;
        let (sampled, coverage) = (self.add_recent_times(stored), &mut profile.coverage);
        let span = coverage.start_unix_ns..coverage.end_unix_ns;
        coverage.holes = sampled.covered.holes_in(span.clone());
        coverage.missing.extend(sampled.describe_holes(span));
        let has_own_samples = self.recent.iter().any(|(_, window)| window.samples() > 0);
        if coverage.period_ns == 0 || (self.coverage.period_ns < coverage.period_ns && has_own_samples) {
            coverage.period_ns = self.coverage.period_ns;
        }
        let windows = self.recent.into_iter().map(|(_, window)| window).collect();
        let recent = Snapshot { windows, coverage: self.coverage, patience: HISTORY_PATIENCE };
        Ok(selector.select_stacks(recent.add_to(profile, selector, labeller)))
    }
}
