//! Samples in memory: the open windows of history, and recordings.

mod archive;
mod export;
mod past;
mod window;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashSet;
pub(crate) use profiler_history::NOT_WRITTEN;
pub(crate) use profiler_model::time::{WINDOW_NS, window_start};
use profiler_report::{Coverage, Function, Profile, Selector};

pub(crate) use self::archive::{Archive, Closed};
use self::export::Exporter;
pub(crate) use self::past::Past;
pub(crate) use self::window::{Node, ThreadLabel, Window};
use crate::clock::SECOND;
use crate::labels::Labeller;
use crate::runtime::machine::Doubt;

const WINDOW_BUDGET_BYTES: usize = 64 << 20;
const SHORTEST_SLICE_NS: i64 = SECOND as i64 / 10;
/// How many slices of one length a recording has, past the shortest.
const SLICES: i64 = 50;
const LONGEST_LOSS_NS: i64 = 3600 * SECOND as i64;
/// How long an answer waits for names, before it shows offsets. A recording is not asked for twice.
const HISTORY_PATIENCE: Duration = Duration::from_secs(3);
pub(crate) const RECORDING_PATIENCE: Duration = Duration::from_secs(180);

/// Times here are Unix times.
pub(crate) struct Store {
    /// By start. Shared with queries, and copied if one is still reading a window that changes.
    windows: BTreeMap<i64, Arc<Window>>,
    /// A recording is one window.
    pub(crate) is_history: bool,
    pub(crate) has_waits: bool,
    budget_bytes: usize,
    pub(crate) start_ns: i64,
    /// In history, the time in which the timer has run without a break. `None` until the first round.
    sampled: Option<Range<i64>>,
}

impl Store {
    pub(crate) fn history(start_ns: i64) -> Self {
        Self { is_history: true, ..Self::recording(WINDOW_BUDGET_BYTES, start_ns) }
    }

    pub(crate) fn recording(budget_bytes: usize, start_ns: i64) -> Self {
        Self {
            windows: BTreeMap::new(),
            is_history: false,
            has_waits: false,
            budget_bytes,
            start_ns,
            sampled: None,
        }
    }

    pub(crate) fn window(&mut self, time_ns: i64) -> &mut Window {
        let start_ns = if self.is_history { window_start(time_ns) } else { 0 };
        Arc::make_mut(self.windows.entry(start_ns).or_default())
    }

    /// The slice of a recording that holds a moment. They grow as it goes on, so that a long one has few.
    pub(crate) fn slice(&self, time_ns: i64) -> Range<i64> {
        if self.is_history {
            return 0..0;
        }
        let elapsed_ns = time_ns.saturating_sub(self.start_ns).max(0);
        let length_ns = SHORTEST_SLICE_NS << (elapsed_ns / (SLICES * SHORTEST_SLICE_NS)).max(1).ilog2();
        let start_ns = self.start_ns + elapsed_ns - elapsed_ns % length_ns;
        start_ns..start_ns + length_ns
    }

    /// The end of the window or slice that holds a moment.
    pub(crate) fn step_end(&self, time_ns: i64) -> i64 {
        if self.is_history { window_start(time_ns) + WINDOW_NS } else { self.slice(time_ns).end }
    }

    /// The window for a sample, unless that one alone fills the budget.
    pub(crate) fn window_with_room(&mut self, time_ns: i64) -> Option<&mut Window> {
        let budget_bytes = self.budget_bytes;
        Some(self.window(time_ns)).filter(|window| window.bytes() < budget_bytes)
    }

    /// Shares out a loss among the windows of the span in which it happened.
    pub(crate) fn lose(&mut self, span: Range<i64>, reason: &'static str, mut count: u64) {
        let mut start = span.start.clamp(span.end - LONGEST_LOSS_NS, span.end);
        while count > 0 {
            let end = (window_start(start) + WINDOW_NS).min(span.end);
            let share = if end == span.end {
                count
            } else {
                (i128::from(count) * i128::from(end - start) / i128::from(span.end - start)) as u64
            };
            if share > 0 {
                *self.window(start).lost.entry(reason).or_default() += share;
            }
            (start, count) = (end, count - share);
        }
    }

    fn sampled(&self) -> Range<i64> {
        self.sampled.clone().unwrap_or(self.start_ns..self.start_ns)
    }

    /// The timer has run on until then. Idle windows are kept too, so that they are told from holes.
    pub(crate) fn sampled_until(&mut self, time_ns: i64) {
        let Range { start, end } = self.sampled();
        for window_ns in (window_start(end)..time_ns).step_by(WINDOW_NS as usize) {
            self.windows.entry(window_ns).or_default();
        }
        self.sampled = Some(start..end.max(time_ns));
    }

    /// The clock has jumped to this time. Takes out the windows from before that.
    pub(crate) fn resume_at(&mut self, time_ns: i64) -> Vec<Closed> {
        let Range { start, end } = self.sampled();
        let closed = self.close(|window_ns| (window_start(start)..end).contains(&window_ns));
        self.sampled = Some(time_ns..time_ns);
        closed
    }

    /// Takes out every window but the one that starts at `open`. A late sample begins its window anew.
    pub(crate) fn close_all_but(&mut self, open: Option<i64>) -> Vec<Closed> {
        self.close(|window_ns| Some(window_ns) != open)
    }

    fn close(&mut self, is_closed: impl Fn(i64) -> bool) -> Vec<Closed> {
        let closed: Vec<_> = self.windows.extract_if(.., |start, _| is_closed(*start)).collect();
        closed.into_iter().map(|(start, window)| (self.sampled_part(start), window)).collect()
    }

    /// Of the window that starts then. It is never empty, or no query would find the window.
    fn sampled_part(&self, window_ns: i64) -> Range<i64> {
        let Range { start, end } = self.sampled();
        let start = start.clamp(window_ns, window_ns + WINDOW_NS - 1);
        start..end.clamp(start + 1, window_ns + WINDOW_NS)
    }

    /// All of a recording.
    pub(crate) fn snapshot(&self, end_unix_ns: i64, period_ns: u64) -> Snapshot {
        let coverage = Coverage {
            start_unix_ns: self.start_ns.min(end_unix_ns),
            end_unix_ns,
            period_ns,
            measure: measure(self.has_waits),
            ..Coverage::default()
        };
        Snapshot { windows: self.windows.values().cloned().collect(), coverage, patience: RECORDING_PATIENCE }
    }
}

fn measure(has_waits: bool) -> String {
    if has_waits { profiler_report::WALL.into() } else { String::new() }
}

/// Its sites must be on their way to being named.
pub(crate) struct Snapshot {
    windows: Vec<Arc<Window>>,
    coverage: Coverage,
    patience: Duration,
}

impl Snapshot {
    /// Tells of each function whose names came with a doubt about its calls.
    pub(crate) fn doubts(&self, mut tell: impl FnMut(&Function, Doubt)) {
        let (deadline, mut seen) = (Instant::now() + self.patience, HashSet::default());
        let sites = self.windows.iter().flat_map(|window| &window.nodes).map(|(_, site)| site);
        for frame in sites
            .filter(|site| seen.insert(Arc::as_ptr(site)))
            .filter_map(|site| site.await_frames(deadline))
            .flatten()
        {
            frame.doubt.into_iter().for_each(|doubt| tell(&frame.function, doubt));
        }
    }

    pub(crate) fn into_profile(self, labeller: &Labeller) -> Profile {
        let profile = Profile::covering(self.coverage.clone());
        self.add_to(profile, &Selector::default(), labeller)
    }

    fn add_to(self, profile: Profile, selector: &Selector, labeller: &Labeller) -> Profile {
        let mut exporter = Exporter::new(
            profile,
            self.coverage.period_ns,
            selector,
            labeller,
            Instant::now() + self.patience,
        );
        self.windows.iter().for_each(|window| exporter.add(window));
        exporter.profile
    }
}

#[cfg(test)]
mod tests {
    use profiler_report::Kind;

    use super::*;
    use crate::process::ProcessName;
    use crate::symbolize::Site;

    #[test]
    fn a_loss_is_shared_among_its_windows() {
        let mut store = Store::history(0);
        store.lose(4 * SECOND as i64..12 * SECOND as i64, "full", 81);
        let windows = store.close_all_but(None);
        assert_eq!(windows.iter().map(|(_, window)| window.lost["full"]).collect::<Vec<_>>(), [10, 50, 21]);
    }

    #[test]
    fn idle_windows_are_closed_too_each_with_the_time_in_which_the_timer_ran() {
        let seconds = |closed: Vec<Closed>| -> Vec<_> {
            closed.iter().map(|(span, _)| span.start / SECOND as i64..span.end / SECOND as i64).collect()
        };
        let mut store = Store::history(3 * SECOND as i64);
        store.sampled_until(12 * SECOND as i64);
        store.window(101 * SECOND as i64).throttled = 1;
        assert_eq!(seconds(store.resume_at(101 * SECOND as i64)), [3..5, 5..10, 10..12]);
        store.sampled_until(107 * SECOND as i64);
        assert_eq!(seconds(store.close_all_but(None)), [101..105, 105..107]);
    }

    #[test]
    fn the_slices_of_a_long_recording_are_few_and_leave_no_gap() {
        let (store, mut slices) = (Store::recording(0, 77), 0);
        let mut time_ns = store.start_ns;
        while time_ns < 86_400 * SECOND as i64 {
            let slice = store.slice(time_ns);
            assert_eq!((slice.start, &slice), (time_ns, &store.slice(slice.end - 1)));
            (time_ns, slices) = (slice.end, slices + 1);
        }
        assert!(slices < 1000, "{slices}");
    }

    #[test]
    fn a_full_recording_refuses_new_samples_and_keeps_the_old() {
        let mut store = Store::recording(2000, 0);
        let thread = ThreadLabel {
            pid: 1,
            tid: 1,
            process_name: ProcessName::new("p".into()),
            name: [0; 16],
            cgroup: Default::default(),
            access: Default::default(),
            slice: 0..0,
            state: profiler_report::State::Running,
            gil_waiters: None,
            tasks: None,
        };
        let mut add = |index| {
            store.window_with_room(0).map(|window| {
                let stack = window.stack([Site::named(&format!("f{index}"), Kind::Native)].iter());
                window.count(thread.clone(), stack, 1)
            })
        };
        let kept = (0..100).filter_map(&mut add).count() as u64;
        assert!((1..100).contains(&kept));
        assert_eq!(store.snapshot(1, 1).into_profile(&Labeller::default()).total().samples, kept);
    }
}
