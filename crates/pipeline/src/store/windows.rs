//! A store's open windows, and how it divides time. Times here are Unix times.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use profiler_model::time::{SECOND, WINDOW_NS, window_start};
use profiler_model::{Definitions, SampleTypes, Window};

use super::trace_limit::TraceLimit;

const SHORTEST_SLICE_NS: i64 = SECOND as i64 / 10;
/// How many slices of one length a recording has, past the shortest.
const SLICES: i64 = 50;
const LONGEST_LOSS_NS: i64 = 3600 * SECOND as i64;

pub(crate) struct Windows {
    /// By start. Shared with queries, and copied if one is still reading a window that changes.
    open: BTreeMap<i64, Arc<Window>>,
    /// A recording is one window, in which a thread is listed once for each slice of time.
    pub(super) is_history: bool,
    pub(crate) period_ns: u64,
    pub(crate) types: SampleTypes,
    pub(super) definitions: Arc<Definitions>,
    pub(crate) start_ns: i64,
    /// The time in which the timer has run without a break.
    sampled: Range<i64>,
    /// The same before the clock last jumped. Samples from then may still wait for their names.
    sampled_before: Range<i64>,
    pub(super) traces: TraceLimit,
}

impl Windows {
    pub(super) fn new(
        is_history: bool,
        period_ns: u64,
        types: SampleTypes,
        definitions: Arc<Definitions>,
    ) -> Self {
        Self {
            open: BTreeMap::new(),
            is_history,
            period_ns,
            types,
            definitions,
            start_ns: 0,
            sampled: 0..0,
            sampled_before: 0..0,
            traces: TraceLimit::default(),
        }
    }

    pub(crate) fn start_at(&mut self, time_ns: i64) {
        (self.start_ns, self.sampled) = (time_ns, time_ns..time_ns);
    }

    /// The start of the window that holds a moment.
    pub(super) fn start_of(&self, time_ns: i64) -> i64 {
        if self.is_history { window_start(time_ns) } else { 0 }
    }

    pub(super) fn blank(&self, window_ns: i64) -> Window {
        Window::new(self.span_of(window_ns), self.period_ns, self.types, self.definitions.clone())
    }

    /// The one that holds a moment. A late sample begins its window anew.
    pub(crate) fn at(&mut self, time_ns: i64) -> &mut Window {
        let window_ns = self.start_of(time_ns);
        let blank = (!self.open.contains_key(&window_ns)).then(|| self.blank(window_ns).into());
        self.open.extend(blank.map(|blank| (window_ns, blank)));
        Arc::make_mut(self.open.get_mut(&window_ns).expect("just inserted"))
    }

    pub(super) fn bytes(&self) -> usize {
        self.open.values().map(|window| window.bytes()).sum()
    }

    pub(super) fn label_bytes(&self) -> usize {
        self.open.values().map(|window| window.label_bytes()).sum()
    }

    /// The slice of a recording that holds a moment. They grow as it goes on, so that a long one has few, and each step
    /// of `coarseness` doubles them.
    pub(super) fn slice(&self, time_ns: i64, coarseness: u32) -> Range<i64> {
        if self.is_history {
            return 0..0;
        }
        let elapsed_ns = time_ns.saturating_sub(self.start_ns).max(0);
        let length_ns =
            SHORTEST_SLICE_NS << ((elapsed_ns / (SLICES * SHORTEST_SLICE_NS)).max(1).ilog2() + coarseness);
        let start_ns = self.start_ns + elapsed_ns - elapsed_ns % length_ns;
        start_ns..start_ns + length_ns
    }

    /// The end of the window or slice that holds a moment.
    pub(crate) fn step_end(&self, time_ns: i64) -> i64 {
        if self.is_history { window_start(time_ns) + WINDOW_NS } else { self.slice(time_ns, 0).end }
    }

    /// Shares out a loss among the windows of the span in which it happened.
    pub(super) fn lose(&mut self, span: Range<i64>, reason: &'static str, mut count: u64) {
        let mut start = span.start.clamp(span.end - LONGEST_LOSS_NS, span.end);
        while count > 0 {
            let end = (window_start(start) + WINDOW_NS).min(span.end);
            let share = if end == span.end {
                count
            } else {
                (i128::from(count) * i128::from(end - start) / i128::from(span.end - start)) as u64
            };
            if share > 0 {
                *self.at(start).lost.entry(reason).or_default() += share;
            }
            (start, count) = (end, count - share);
        }
    }

    /// The timer has run on until then. Idle windows are kept too, so that they are told from holes.
    pub(crate) fn sampled_until(&mut self, time_ns: i64) {
        if self.is_history {
            for window_ns in (window_start(self.sampled.end)..time_ns).step_by(WINDOW_NS as usize) {
                if !self.open.contains_key(&window_ns) {
                    self.at(window_ns);
                }
            }
        }
        self.sampled.end = self.sampled.end.max(time_ns);
    }

    /// The clock has jumped to this time. Takes out the windows from before that.
    pub(crate) fn resume_at(&mut self, time_ns: i64) -> Vec<Arc<Window>> {
        let before = window_start(self.sampled.start)..self.sampled.end;
        let closed = self.close(|window_ns| before.contains(&window_ns));
        self.sampled_before = std::mem::replace(&mut self.sampled, time_ns..time_ns);
        closed
    }

    pub(crate) fn has_any_but(&self, window_ns: i64) -> bool {
        self.open.keys().any(|other| *other != window_ns)
    }

    /// Takes out the windows whose start passes the test.
    pub(crate) fn close(&mut self, is_closed: impl Fn(i64) -> bool) -> Vec<Arc<Window>> {
        self.update_spans();
        let closed = self.open.extract_if(.., |start, _| is_closed(*start));
        closed.map(|(_, window)| if self.is_history { self.traces.apply(window) } else { window }).collect()
    }

    /// There is at least one.
    pub(super) fn snapshot(&mut self) -> Vec<Arc<Window>> {
        if !self.is_history {
            self.at(0);
        }
        self.update_spans();
        self.open.values().cloned().collect()
    }

    fn update_spans(&mut self) {
        let spans: Vec<_> = self.open.keys().map(|window_ns| self.span_of(*window_ns)).collect();
        for (window, span) in self.open.values_mut().zip(spans).filter(|(window, span)| window.span != *span)
        {
            Arc::make_mut(window).span = span;
        }
    }

    /// The part of a window in which the timer ran. In history it is never empty, or no query would find the window.
    fn span_of(&self, window_ns: i64) -> Range<i64> {
        if !self.is_history {
            return self.sampled.clone();
        }
        let overlaps =
            |sampled: &&Range<i64>| sampled.start < window_ns + WINDOW_NS && window_ns <= sampled.end;
        let Range { start, end } =
            *[&self.sampled, &self.sampled_before].into_iter().find(overlaps).unwrap_or(&self.sampled);
        let start = start.clamp(window_ns, window_ns + WINDOW_NS - 1);
        start..end.clamp(start + 1, window_ns + WINDOW_NS)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn windows(is_history: bool, start_ns: i64) -> Windows {
        let mut windows = Windows::new(is_history, 1, SampleTypes::CPU, Arc::default());
        windows.start_at(start_ns);
        windows
    }

    #[test]
    fn a_loss_is_shared_among_its_windows() {
        let mut windows = windows(true, 0);
        windows.lose(4 * SECOND as i64..12 * SECOND as i64, "full", 81);
        assert_eq!(
            windows.close(|_| true).iter().map(|window| window.lost["full"]).collect::<Vec<_>>(),
            [10, 50, 21]
        );
    }

    #[test]
    fn idle_windows_are_closed_too_each_with_the_time_in_which_the_timer_ran() {
        let seconds = |closed: Vec<Arc<Window>>| -> Vec<_> {
            closed
                .iter()
                .map(|window| window.span.start / SECOND as i64..window.span.end / SECOND as i64)
                .collect()
        };
        let mut windows = windows(true, 3 * SECOND as i64);
        windows.sampled_until(12 * SECOND as i64);
        windows.at(101 * SECOND as i64).throttled = 1;
        assert_eq!(seconds(windows.resume_at(101 * SECOND as i64)), [3..5, 5..10, 10..12]);
        windows.sampled_until(107 * SECOND as i64);
        windows.at(11 * SECOND as i64).throttled = 1;
        assert_eq!(seconds(windows.close(|_| true)), [10..12, 101..105, 105..107]);
    }

    #[test]
    fn the_slices_of_a_long_recording_are_few_and_leave_no_gap() {
        let (windows, mut slices) = (windows(false, 77), 0);
        let mut time_ns = windows.start_ns;
        while time_ns < 86_400 * SECOND as i64 {
            let slice = windows.slice(time_ns, 0);
            assert_eq!((slice.start, &slice), (time_ns, &windows.slice(slice.end - 1, 0)));
            (time_ns, slices) = (slice.end, slices + 1);
        }
        assert!(slices < 1000, "{slices}");
    }
}
