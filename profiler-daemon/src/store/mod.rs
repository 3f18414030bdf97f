//! Samples in memory: windows of time, within a budget.

mod export;
mod window;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use profiler_report::{Coverage, Profile, Selector};

use self::export::Exporter;
pub(crate) use self::window::{Node, ThreadLabel, Window};
use crate::clock::SECOND;

const WINDOW_NS: i64 = 5 * SECOND as i64;
/// How long an answer waits for names, before it shows offsets. A recording is not asked for twice.
const HISTORY_PATIENCE: Duration = Duration::from_secs(3);
pub(crate) const RECORDING_PATIENCE: Duration = Duration::from_secs(180);
const LONGEST_LOSS_NS: i64 = 3600 * SECOND as i64;
const RETENTION_NS: i64 = 24 * 3600 * SECOND as i64;

/// Times here are Unix times.
pub(crate) struct Store {
    /// By start. Shared with queries, and copied if one is still reading a window that changes.
    windows: BTreeMap<i64, Arc<Window>>,
    /// History has windows and drops the oldest. A recording is one window, and drops nothing.
    is_history: bool,
    budget_bytes: usize,
    /// Nothing before this time is held.
    pub(crate) start_ns: i64,
}

impl Store {
    pub(crate) fn history(budget_bytes: usize, start_ns: i64) -> Self {
        Self { windows: BTreeMap::new(), is_history: true, budget_bytes, start_ns }
    }

    pub(crate) fn recording(budget_bytes: usize, start_ns: i64) -> Self {
        Self { is_history: false, ..Self::history(budget_bytes, start_ns) }
    }

    pub(crate) fn window(&mut self, time_ns: i64) -> &mut Window {
        let start_ns = if self.is_history { window_start(time_ns) } else { 0 };
        Arc::make_mut(self.windows.entry(start_ns).or_default())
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

    pub(crate) fn bytes(&self) -> usize {
        self.windows.values().map(|window| window.bytes()).sum()
    }

    pub(crate) fn sweep(&mut self, now_ns: i64) {
        if !self.is_history {
            return;
        }
        for (_, window) in
            self.windows.range_mut(..window_start(now_ns)).filter(|(_, window)| !window.is_sealed())
        {
            Arc::get_mut(window).map(Window::seal);
        }
        let mut bytes = self.bytes();
        while self.windows.len() > 1
            && let Some(oldest) = self.windows.first_entry()
            && (bytes > self.budget_bytes || *oldest.key() < now_ns - RETENTION_NS)
        {
            self.start_ns = self.start_ns.max(oldest.key() + WINDOW_NS);
            bytes -= oldest.remove().bytes();
        }
    }

    /// The windows that overlap `span`, and the span that they really cover.
    pub(crate) fn snapshot(&self, span: Range<i64>, now_ns: i64, period_ns: u64) -> Snapshot {
        let end_unix_ns = window_start(span.end.saturating_sub(1)).saturating_add(WINDOW_NS).min(now_ns);
        let start_unix_ns = window_start(span.start).max(self.start_ns).min(end_unix_ns);
        let overlaps = |start: i64| !self.is_history || (window_start(span.start)..span.end).contains(&start);
        Snapshot {
            windows: self
                .windows
                .iter()
                .filter(|(start, _)| overlaps(**start))
                .map(|(_, window)| window.clone())
                .collect(),
            patience: if self.is_history { HISTORY_PATIENCE } else { RECORDING_PATIENCE },
            coverage: Coverage { start_unix_ns, end_unix_ns, period_ns, ..Coverage::default() },
        }
    }
}

fn window_start(time_ns: i64) -> i64 {
    time_ns.saturating_sub(time_ns.rem_euclid(WINDOW_NS))
}

pub(crate) struct Snapshot {
    windows: Vec<Arc<Window>>,
    coverage: Coverage,
    patience: Duration,
}

impl Snapshot {
    /// Its sites must be on their way to being named.
    pub(crate) fn into_profile(self, selector: &Selector) -> Profile {
        let mut exporter =
            Exporter::new(Profile::covering(self.coverage), selector, Instant::now() + self.patience);
        self.windows.iter().for_each(|window| exporter.add(window));
        selector.select(&exporter.profile)
    }
}

#[cfg(test)]
mod tests {
    use profiler_report::{GroupBy, Kind, SortBy};

    use super::*;
    use crate::process::ProcessName;
    use crate::symbolize::Site;

    fn add(store: &mut Store, second: i64, name: &str) -> bool {
        let thread = ThreadLabel {
            pid: 1,
            tid: 1,
            process_name: ProcessName::new("p".into()),
            name: [0; 16],
            cgroup: Default::default(),
        };
        let window = store.window_with_room(second * SECOND as i64);
        window.map(|window| window.add(thread, vec![Site::named(name, Kind::Native)])).is_some()
    }

    fn names(store: &Store, seconds: Range<i64>) -> (Vec<String>, Range<i64>) {
        let second = SECOND as i64;
        let snapshot = store.snapshot(seconds.start * second..seconds.end * second, 100 * second, 1);
        let profile = snapshot.into_profile(&Selector::new(Default::default()).unwrap());
        let rows = profiler_report::table(&profile, GroupBy::Function, SortBy::Name).rows;
        let covered = profile.coverage.start_unix_ns / second..profile.coverage.end_unix_ns / second;
        (rows.into_iter().map(|row| row.name).collect(), covered)
    }

    #[test]
    fn a_query_widens_to_whole_windows_and_says_so() {
        let mut store = Store::history(1 << 20, 0);
        for (second, name) in [(4, "a"), (5, "b"), (14, "c"), (15, "d")] {
            add(&mut store, second, name);
        }
        assert_eq!(names(&store, 7..11), (vec!["b".into(), "c".into()], 5..15));
        assert_eq!(names(&store, 5..10), (vec!["b".into()], 5..10));
    }

    #[test]
    fn history_drops_its_oldest_windows_to_stay_in_budget() {
        let mut store = Store::history(4000, 0);
        (0..20).for_each(|window| assert!(add(&mut store, window * 5, &format!("f{window:02}"))));
        store.sweep(100 * SECOND as i64);
        let (names, covered) = names(&store, 0..100);
        assert!(store.bytes() <= 4000 && names.len() < 20 && names.ends_with(&["f19".into()]));
        assert_eq!(covered, 100 - 5 * names.len() as i64..100);
    }

    #[test]
    fn a_full_recording_refuses_new_samples_and_keeps_the_old() {
        let mut store = Store::recording(2000, 0);
        let kept = (0..100).filter(|index| add(&mut store, *index, &format!("f{index}"))).count();
        store.sweep(100 * SECOND as i64);
        assert!((1..100).contains(&kept));
        assert_eq!(names(&store, 0..100).0.len(), kept);
    }
}
