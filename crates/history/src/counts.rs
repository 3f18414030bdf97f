//! A window's samples, by the numbers that its file gives threads and stacks. This is a stored format.

use std::collections::BTreeMap;

use profiler_model::Weight;
use serde::{Deserialize, Serialize};

use crate::{DAMAGED, NOT_WRITTEN};

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Counts {
    /// How many rows of definitions it needs.
    pub(crate) definitions: i64,
    pub(crate) lost: BTreeMap<String, u64>,
    pub(crate) throttled: u64,
    /// Whether waits were measured.
    pub(crate) has_waits: bool,
    pub(crate) threads: Vec<ThreadCounts>,
}

impl Counts {
    /// The memory that it takes while it is read.
    pub(crate) fn bytes(&self) -> usize {
        self.threads.iter().map(|thread| 128 + 15 * thread.steps.len()).sum()
    }

    /// Whether all of its samples are gone, which makes its span a hole.
    pub(crate) fn is_hole(&self) -> bool {
        let has_lost = |reason: &&str| self.lost.get(*reason).is_some_and(|count| *count > 0);
        self.threads.is_empty() && [DAMAGED, NOT_WRITTEN].iter().any(has_lost)
    }
}

#[derive(Serialize, Deserialize)]
pub(crate) struct ThreadCounts {
    pub(crate) thread: u32,
    /// From each stack's number to the next. Small numbers, side by side with their like, pack well.
    steps: Vec<u32>,
    counts: Vec<u64>,
}

impl ThreadCounts {
    /// `samples` holds a thread, a stack and a count each.
    pub(crate) fn group(mut samples: Vec<(u32, u32, u64)>) -> Vec<Self> {
        samples.sort_unstable();
        let threads = samples.chunk_by(|a, b| a.0 == b.0).map(|samples| {
            let mut last = 0;
            Self {
                thread: samples[0].0,
                steps: samples
                    .iter()
                    .map(|(_, stack, _)| stack - std::mem::replace(&mut last, *stack))
                    .collect(),
                counts: samples.iter().map(|(.., count)| *count).collect(),
            }
        });
        threads.collect()
    }

    pub(crate) fn stacks(&self) -> impl Iterator<Item = (u32, u64)> {
        let stacks = self.steps.iter().scan(0u32, |stack, step| {
            *stack = stack.saturating_add(*step);
            Some(*stack)
        });
        stacks.zip(self.counts.iter().copied())
    }

    pub(crate) fn weights(&self, period_ns: u64) -> impl Iterator<Item = (u32, Weight)> {
        self.stacks().map(move |(stack, samples)| (stack, Weight::of_ticks(samples, period_ns)))
    }
}

pub(crate) fn add_losses(sum: &mut BTreeMap<String, u64>, losses: impl IntoIterator<Item = (String, u64)>) {
    for (reason, count) in losses {
        let sum = sum.entry(reason).or_default();
        *sum = sum.saturating_add(count);
    }
}
