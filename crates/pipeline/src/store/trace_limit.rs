//! Which traces keep their ids in history. A busy server has a new one in nearly every sample, and each id makes a
//! thread that lasts as long as history does, in the hours' sums too. It is the slow ones that people look for.

use std::cmp::Reverse;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use profiler_model::labels::Trace;
use profiler_model::time::WINDOW_NS;
use profiler_model::{Pid, ThreadLabel, Window};

/// A process earns so many new traces in each window, and may save them up to `MOST_SAVED`.
const TRACES_A_WINDOW: i64 = 4;
const MOST_SAVED: i64 = 1000;
/// A trace that has more in one window loses their ids there.
const MOST_SPANS: usize = 8;
/// A trace that has been kept is kept again for nothing, unless it has had no sample for so many windows.
const IDLE_WINDOWS: i64 = 12;

type TraceKey = (Pid, [u8; 16]);

#[derive(Default)]
struct Use {
    samples: u64,
    spans: HashSet<u64>,
}

#[derive(Default)]
pub(super) struct TraceLimit {
    /// The number of the newest window so far.
    window: i64,
    /// What each process has to earn back.
    spent: HashMap<Pid, i64>,
    /// Each with the window in which it was last seen.
    kept: HashMap<TraceKey, i64>,
    folded_samples: u64,
}

fn trace_of(thread: &ThreadLabel) -> Option<(TraceKey, u64)> {
    if let Trace::Active { id, span } = thread.labels.trace { Some(((thread.pid, id), span)) } else { None }
}

impl TraceLimit {
    /// How many samples have lost their trace's id since the last call.
    pub(super) fn take_folded(&mut self) -> u64 {
        std::mem::take(&mut self.folded_samples)
    }

    /// For a window that has closed.
    pub(super) fn apply(&mut self, window: Arc<Window>) -> Arc<Window> {
        self.pass_time(window.span.start / WINDOW_NS);
        if window.threads().all(|thread| trace_of(thread).is_none()) {
            return window;
        }
        let mut uses = HashMap::<TraceKey, Use>::default();
        for (row, (key, span)) in window.rows().filter_map(|row| Some((row, trace_of(row.thread)?))) {
            let used = uses.entry(key).or_default();
            used.samples += row.weight.samples;
            used.spans.insert(span);
        }
        let mut heaviest = Vec::from_iter(uses.iter().map(|(key, used)| (*key, used.samples)));
        heaviest.sort_unstable_by_key(|(key, samples)| (Reverse(*samples), key.1));
        heaviest.into_iter().for_each(|(key, samples)| self.admit(key, samples));
        Arc::new(window.relabelled(|thread| match trace_of(thread) {
            Some((key, _)) if !self.kept.contains_key(&key) => thread.labels.trace = Trace::Folded,
            Some((key @ (_, id), _)) if uses[&key].spans.len() > MOST_SPANS => {
                thread.labels.trace = Trace::Active { id, span: 0 }
            }
            _ => {}
        }))
    }

    /// Late windows, and those after the clock was put back, come with lower numbers.
    fn pass_time(&mut self, window: i64) {
        if window.abs_diff(self.window) > IDLE_WINDOWS as u64 || window > self.window {
            let earned = TRACES_A_WINDOW * (window - std::mem::replace(&mut self.window, window)).max(1);
            self.spent.values_mut().for_each(|spent| *spent -= earned);
            self.spent.retain(|_, spent| *spent > 0);
            self.kept.retain(|_, seen| window.abs_diff(*seen) <= IDLE_WINDOWS as u64);
        }
    }

    fn admit(&mut self, key @ (pid, _): TraceKey, samples: u64) {
        let (spent, is_new) = (self.spent.entry(pid).or_default(), !self.kept.contains_key(&key));
        if is_new && *spent >= MOST_SAVED {
            self.folded_samples += samples;
        } else {
            *spent += i64::from(is_new);
            self.kept.insert(key, self.window);
        }
    }
}

#[cfg(test)]
mod tests {
    use profiler_model::{SampleType, SampleTypes, StackId, Weight};

    use super::*;

    #[test]
    fn a_busy_process_keeps_its_heaviest_traces_and_all_its_time() {
        let (mut limit, busy, quiet) =
            (TraceLimit::default(), ThreadLabel::unnamed(Pid(1)), ThreadLabel::unnamed(Pid(2)));
        let mut close = |number: i64, traces: &[(&ThreadLabel, u128, u64)]| {
            let span = number * WINDOW_NS..(number + 1) * WINDOW_NS;
            let mut window = Window::new(span, 1, SampleTypes::CPU, Arc::default());
            for &(thread, id, samples) in traces {
                let mut thread = thread.clone();
                thread.labels.trace = Trace::Active { id: id.to_be_bytes(), span: 1 };
                window.add(&thread, StackId::EMPTY, SampleType::Cpu, Weight::of_ticks(samples, 1));
            }
            let (samples, closed) = (window.samples(), limit.apply(window.into()));
            assert_eq!(closed.samples(), samples);
            let kept = closed.threads().filter_map(trace_of).map(|((_, id), _)| u128::from_be_bytes(id));
            (Vec::from_iter(std::collections::BTreeSet::from_iter(kept)), limit.take_folded())
        };
        let burst = Vec::from_iter((1..=1500).map(|id| (&busy, id, 1)));
        assert_eq!(close(100, &burst), (Vec::from_iter(1..=1000), 500));
        let mut next = Vec::from_iter((1..=9).map(|samples| (&busy, 2000 + u128::from(samples), samples)));
        next.extend([(&busy, 7, 1), (&quiet, 3000, 1)]);
        assert_eq!(close(101, &next), (vec![7, 2006, 2007, 2008, 2009, 3000], 15));
    }
}
