//! A window's samples, by the numbers that its file gives threads and stacks. This is a stored format.

use std::collections::BTreeMap;

use profiler_model::Weight;
use serde::{Deserialize, Serialize};

use crate::{DAMAGED, Error, NOT_WRITTEN, Result};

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

fn take<'a, T: Deserialize<'a>>(bytes: &mut &'a [u8]) -> Result<T> {
    let (value, rest) = postcard::take_from_bytes(bytes).map_err(|_| Error::Damaged)?;
    *bytes = rest;
    Ok(value)
}

/// Passes over a list of varints. Each byte that has its top bit set makes the list one byte longer.
fn skip_list(bytes: &mut &[u8]) -> Result<()> {
    let mut left: usize = take(bytes)?;
    while left > 0 {
        left = bytes
            .split_off(..left)
            .ok_or(Error::Damaged)?
            .iter()
            .map(|byte| u32::from(byte >> 7))
            .sum::<u32>() as usize;
    }
    Ok(())
}

impl Counts {
    /// Threads that are not wanted come without samples. Passing over those is far quicker than decoding them.
    pub(crate) fn decode(mut bytes: &[u8], is_wanted: impl Fn(u32) -> bool) -> Result<Self> {
        let (definitions, lost, throttled, has_waits, len): (_, _, _, _, usize) = take(&mut bytes)?;
        let threads = (0..len).map(|_| {
            let thread = take(&mut bytes)?;
            let (steps, counts) = match is_wanted(thread) {
                true => take(&mut bytes)?,
                false => {
                    skip_list(&mut bytes).and_then(|()| skip_list(&mut bytes)).map(|()| Default::default())?
                }
            };
            Ok(ThreadCounts { thread, steps, counts })
        });
        Ok(Self { definitions, lost, throttled, has_waits, threads: threads.collect::<Result<_>>()? })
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
            for thread in counts.threads.iter_mut().filter(|each| !is_wanted(each.thread)) {
                (thread.steps, thread.counts) = Default::default();
            }
            prop_assert_eq!(encode(&Counts::decode(&bytes, is_wanted).unwrap()), encode(&counts));
            prop_assert!(Counts::decode(&bytes[..cut.index(bytes.len())], is_wanted).is_err());
        }
    }
}
