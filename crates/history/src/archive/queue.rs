//! Closed windows on their way to the disk, in bounded memory.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use profiler_model::time::hull;
use profiler_model::{Definitions, SampleTypes, Window};

use crate::NOT_WRITTEN;

/// How long a window waits for its containers' labels. Later, a crash could cost more than 10 seconds.
const LABEL_PATIENCE: Duration = Duration::from_secs(3);
const LOSSES_BYTES: usize = 300;

#[derive(Clone)]
pub(super) struct Unwritten {
    pub(super) window: Arc<Window>,
    /// It waits for labels until then.
    pub(super) deadline: Instant,
}

pub(super) struct Queue {
    entries: VecDeque<Unwritten>,
    most_bytes: usize,
}

/// A window without rows, which keeps no interner's definitions alive.
fn empty(span: Range<i64>, period_ns: u64, types: SampleTypes) -> Window {
    static NONE: LazyLock<Arc<Definitions>> = LazyLock::new(Arc::default);
    Window::new(span, period_ns, types, NONE.clone())
}

/// The window that stands for so many samples that never reached the disk.
pub(super) fn not_written(span: Range<i64>, period_ns: u64, types: SampleTypes, samples: u64) -> Window {
    let mut window = empty(span, period_ns, types);
    window.lost.insert(NOT_WRITTEN, samples);
    window
}

fn add_losses(sum: &mut Window, other: &Window) {
    other.lost.iter().for_each(|(reason, count)| *sum.lost.entry(reason).or_default() += count);
    sum.throttled += other.throttled;
}

fn bytes_of(window: &Window) -> usize {
    window.bytes() + LOSSES_BYTES * usize::from(!window.lost.is_empty())
}

impl Queue {
    pub(super) fn new(most_bytes: usize) -> Self {
        Self { entries: VecDeque::new(), most_bytes }
    }

    pub(super) fn front(&self) -> Option<&Unwritten> {
        self.entries.front()
    }

    pub(super) fn pop_front(&mut self) {
        self.entries.pop_front();
    }

    pub(super) fn windows(&self) -> impl Iterator<Item = &Arc<Window>> {
        self.entries.iter().map(|entry| &entry.window)
    }

    /// With the definitions that only the queue keeps alive. The `newest` are the pipeline's. The oldest are
    /// left out too, or a window could be dropped whenever the pipeline changes its interner.
    fn bytes(&self, newest: &Arc<Definitions>) -> usize {
        let mut definitions: Vec<_> = self.windows().map(|window| &window.definitions).collect();
        let oldest = definitions.first().copied().unwrap_or(newest);
        definitions.retain(|each| !Arc::ptr_eq(each, oldest) && !Arc::ptr_eq(each, newest));
        definitions.sort_unstable_by_key(|each| Arc::as_ptr(each));
        definitions.dedup_by_key(|each| Arc::as_ptr(each));
        let windows = self.windows().map(|window| bytes_of(window));
        windows.chain(definitions.iter().map(|each| each.bytes())).sum()
    }

    /// Gives how many samples were dropped.
    pub(super) fn add(&mut self, windows: Vec<Arc<Window>>) -> u64 {
        let Some(newest) = windows.last() else { return 0 };
        let (mut bytes, deadline, mut dropped) =
            (self.bytes(&newest.definitions), Instant::now() + LABEL_PATIENCE, 0);
        for mut window in windows {
            if bytes > self.most_bytes {
                let mut losses = empty(window.span.clone(), window.period_ns, window.types);
                losses.lost.extend(Some((NOT_WRITTEN, window.samples())).filter(|(_, count)| *count > 0));
                add_losses(&mut losses, &window);
                dropped += window.samples();
                window = Arc::new(losses);
            }
            // After days of a full disk, even the losses are only summed. The first may be being written.
            let is_summed = bytes > 2 * self.most_bytes && self.entries.len() > 1;
            match self.entries.back_mut().filter(|last| is_summed && last.window.rows().len() == 0) {
                Some(last) => {
                    let last = Arc::make_mut(&mut last.window);
                    add_losses(last, &window);
                    last.span = hull(last.span.clone(), window.span.clone());
                }
                None => {
                    bytes += bytes_of(&window);
                    self.entries.push_back(Unwritten { window, deadline });
                }
            }
        }
        dropped
    }
}

#[cfg(test)]
mod tests {
    use profiler_model::{Frame, Function, Interner, Kind, SampleType, StackId, Weight};

    use super::*;
    use crate::importer::distinct_label;

    /// Three samples of a function with a name that long.
    fn window(second: i64, interner: &mut Interner, name_bytes: usize) -> Arc<Window> {
        let function = interner.function(&Function::new("f".repeat(name_bytes), "m", Kind::Native).into());
        let frame = interner.frame(Frame { function, file: String::new(), line: 0 });
        let mut window = Window::new(second..second + 5, 1, SampleTypes::CPU, interner.definitions().clone());
        window.add(
            &distinct_label(),
            interner.call(StackId::EMPTY, frame),
            SampleType::Cpu,
            Weight::of_ticks(3, 1),
        );
        window.into()
    }

    #[test]
    fn a_disk_that_takes_nothing_costs_bounded_memory_and_every_sample_is_counted() {
        let (mut queue, mut interner) = (Queue::new(10_000), Interner::default());
        let dropped: u64 = (0..1000).map(|index| queue.add(vec![window(index * 5, &mut interner, 1)])).sum();
        let kept: u64 = queue.windows().map(|window| window.samples()).sum();
        let lost: u64 = queue.windows().filter_map(|window| window.lost.get(NOT_WRITTEN)).sum();
        assert_eq!((kept + lost, lost), (3000, dropped));
        assert!(kept > 0 && queue.bytes(interner.definitions()) < 21_000);
        assert_eq!(queue.windows().map(|window| window.span.end - window.span.start).sum::<i64>(), 5000);
    }

    #[test]
    fn the_definitions_of_past_interners_count_against_its_room() {
        let mut queue = Queue::new(100_000);
        let dropped = [0, 5, 10, 15, 20]
            .map(|second| queue.add(vec![window(second, &mut Interner::default(), 200_000)]));
        assert_eq!(dropped, [0, 0, 3, 3, 3]);
        assert_eq!(queue.windows().filter(|window| window.definitions.stack_count() > 1).count(), 2);
    }
}
