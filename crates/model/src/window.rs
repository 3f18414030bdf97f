//! The samples of one span of time: a weight for each thread, stack and type.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use foldhash::HashMap;
use foldhash::fast::RandomState;
use indexmap::IndexSet;

use crate::interner::{Definitions, StackId};
use crate::sample::{SampleType, SampleTypes, Weight};
use crate::thread::ThreadLabel;

/// The reason for which the samples of a window that never reached the disk count as lost.
pub const NOT_WRITTEN: &str = "history_not_written";

/// Here with its index, or later in a profile.
const ROW_BYTES: usize = 80;
/// In a profile, where each of its labels is a pair of strings.
const THREAD_BYTES: usize = 1200;
const TASK_BYTES: usize = 128;

#[derive(Clone, Copy, Debug)]
pub struct Row<'a> {
    /// An index in [`Window::threads`].
    pub thread_index: usize,
    pub thread: &'a ThreadLabel,
    pub stack: StackId,
    pub sample_type: SampleType,
    pub weight: Weight,
}

/// Five seconds of history, or a whole recording. Samples whose names came late make a second window of the same span.
#[derive(Clone, Debug)]
pub struct Window {
    /// The Unix time in which the timer ran.
    pub span: Range<i64>,
    pub period_ns: u64,
    pub types: SampleTypes,
    /// Windows of history share these for as long as a file of history grows.
    pub definitions: Arc<Definitions>,
    /// How many samples were lost, by reason.
    pub lost: BTreeMap<&'static str, u64>,
    pub throttled: u64,
    threads: IndexSet<ThreadLabel, RandomState>,
    weights: HashMap<(u32, StackId, SampleType), Weight>,
    task_bytes: usize,
    label_bytes: usize,
}

impl Window {
    pub fn new(span: Range<i64>, period_ns: u64, types: SampleTypes, definitions: Arc<Definitions>) -> Self {
        let (lost, threads, weights, task_bytes, label_bytes) = Default::default();
        Self {
            span,
            period_ns,
            types,
            definitions,
            lost,
            throttled: 0,
            threads,
            weights,
            task_bytes,
            label_bytes,
        }
    }

    pub fn add(&mut self, thread: &ThreadLabel, stack: StackId, sample_type: SampleType, weight: Weight) {
        let thread = self.threads.get_index_of(thread).unwrap_or_else(|| {
            self.task_bytes += thread.tasks.as_ref().map_or(0, |tasks| tasks.len() * TASK_BYTES);
            self.label_bytes += thread.labels.bytes();
            self.threads.insert_full(thread.clone()).0
        });
        *self.weights.entry((thread as u32, stack, sample_type)).or_default() += weight;
    }

    /// A copy in which `change` has been applied to each thread. Those that then are equal become one.
    pub fn relabelled(&self, change: impl Fn(&mut ThreadLabel)) -> Self {
        let blank = Self::new(self.span.clone(), self.period_ns, self.types, self.definitions.clone());
        let mut window = Self { lost: self.lost.clone(), throttled: self.throttled, ..blank };
        let mut threads = Vec::from_iter(self.threads().cloned());
        threads.iter_mut().for_each(change);
        self.rows()
            .for_each(|row| window.add(&threads[row.thread_index], row.stack, row.sample_type, row.weight));
        window
    }

    pub fn threads(&self) -> impl ExactSizeIterator<Item = &ThreadLabel> {
        self.threads.iter()
    }

    pub fn rows(&self) -> impl ExactSizeIterator<Item = Row<'_>> {
        self.weights.iter().map(|(&(thread, stack, sample_type), &weight)| {
            let thread_index = thread as usize;
            Row { thread_index, thread: &self.threads[thread_index], stack, sample_type, weight }
        })
    }

    pub fn samples(&self) -> u64 {
        self.weights.values().map(|weight| weight.samples).sum()
    }

    /// The part of [`Self::bytes`] that is for the programs' labels.
    pub fn label_bytes(&self) -> usize {
        self.label_bytes
    }

    /// The memory that it takes, or that a profile of it would, without its definitions.
    pub fn bytes(&self) -> usize {
        size_of::<Self>()
            + self.task_bytes
            + self.label_bytes
            + self.threads.len() * THREAD_BYTES
            + self.weights.len() * ROW_BYTES
    }
}
