//! A window's samples, by the numbers that its file gives threads and stacks. This is a stored format.

use std::collections::BTreeMap;

use profiler_model::Weight;
use serde::{Deserialize, Serialize};

use crate::encoded::Encoded;
use crate::{DAMAGED, NOT_WRITTEN, Result};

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
    /// What [`Self::definitions`] would be.
    pub(crate) fn definitions_of(bytes: &[u8]) -> Result<i64> {
        Encoded(bytes).take()
    }

    /// Threads that are not wanted are left out. If that is all, one stays without its samples, to show that there were some.
    pub(crate) fn decode(bytes: &[u8], is_wanted: impl Fn(u32) -> bool) -> Result<Self> {
        let (mut encoded, mut threads, mut unwanted) = (Encoded(bytes), Vec::new(), None);
        let (definitions, lost, throttled, has_waits) = encoded.take()?;
        for _ in 0..encoded.number()? {
            let thread = encoded.number()?;
            if is_wanted(thread) {
                let (steps, counts) = encoded.take()?;
                threads.push(ThreadCounts { thread, steps, counts });
            } else {
                encoded.skip_list()?;
                encoded.skip_list()?;
                unwanted = Some(thread);
            }
        }
        if let Some(thread) = unwanted.filter(|_| threads.is_empty()) {
            threads = vec![ThreadCounts { thread, steps: Vec::new(), counts: Vec::new() }];
        }
        Ok(Self { definitions, lost, throttled, has_waits, threads })
    }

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

    /// The new numbers must be in the same order.
    pub(crate) fn renumber(&mut self, new: impl Fn(u32) -> u32) {
        let (mut stack, mut last) = (0u32, 0);
        // A damaged row may have steps without counts, which stand for no stack.
        for step in self.steps.iter_mut().take(self.counts.len()) {
            stack = stack.saturating_add(*step);
            *step = new(stack) - last;
            last += *step;
        }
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

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::tests::seeded())]

        #[test]
        fn skipping_threads_changes_no_other(
            rows in prop::collection::vec((0..6u32, any::<u32>(), any::<u64>(), 0..32u32), 0..200),
            wanted: u8,
            cut: prop::sample::Index,
        ) {
            let rows: Vec<_> = rows.into_iter().map(|(thread, stack, count, shift)| (thread, stack >> shift, count >> (2 * shift))).collect();
            let is_wanted = |thread: u32| wanted >> thread & 1 == 1;
            let encode = |counts: &Counts| postcard::to_stdvec(counts).unwrap();
            let lost = [("full".into(), 300)].into();
            let mut counts = Counts { definitions: 200, lost, throttled: 3, has_waits: true, threads: ThreadCounts::group(rows) };
            let bytes = encode(&counts);
            let last = counts.threads.last().map(|last| ThreadCounts { thread: last.thread, steps: Vec::new(), counts: Vec::new() });
            counts.threads.retain(|each| is_wanted(each.thread));
            counts.threads.extend(last.filter(|_| counts.threads.is_empty()));
            prop_assert_eq!(encode(&Counts::decode(&bytes, is_wanted).unwrap()), encode(&counts));
            prop_assert!(Counts::decode(&bytes[..cut.index(bytes.len())], is_wanted).is_err());
        }
    }
}
