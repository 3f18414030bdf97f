//! The one pass over a profile's tree from which every count comes.

use foldhash::HashMap;
use profiler_proto::v1::Row;

use super::waits::Waits;
use crate::profile::{FrameId, Profile, StackId, Weight};

#[derive(Clone, Copy)]
pub(crate) struct Counts {
    pub(crate) at_leaf: Weight,
    /// Of those, the samples that have the key nowhere else.
    pub(super) only_at_leaf: u64,
    pub(crate) on_stack: Weight,
    recursive: Weight,
    pub(super) frames: Weight,
    max_depth: u32,
}

impl Counts {
    pub(super) fn row(self, key: Row) -> Row {
        Row {
            self_samples: self.at_leaf.samples,
            self_ns: self.at_leaf.ns,
            cumul_samples: self.on_stack.samples,
            cumul_ns: self.on_stack.ns,
            recursive_samples: self.recursive.samples,
            recursive_ns: self.recursive.ns,
            frames: self.frames.samples,
            frames_ns: self.frames.ns,
            max_depth: self.max_depth,
            ..key
        }
    }
}

/// The counts of each key. One that was not met has zeros.
#[derive(Default)]
pub(crate) struct Tally {
    sums: Vec<Sums>,
    /// Apart, since few keys recur.
    recursions: HashMap<usize, Recursion>,
    /// Of their self time, in a flat table of wall time.
    pub(super) waits: HashMap<usize, Waits>,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct Sums {
    pub(crate) at_leaf: Weight,
    pub(crate) on_stack: Weight,
}

impl Sums {
    pub(crate) fn is_met(&self) -> bool {
        self.on_stack != Weight::default()
    }
}

/// What a key's nodes add after the first on a path.
#[derive(Clone, Copy, Default)]
struct Recursion {
    at_leaf: Weight,
    recursive: Weight,
    frames: Weight,
    max_depth: u32,
}

impl Tally {
    /// For a key that does not recur.
    pub(super) const KEY_BYTES: usize = size_of::<Sums>();

    pub(crate) fn sums(&self, key: usize) -> Sums {
        self.sums.get(key).copied().unwrap_or_default()
    }

    /// The keys that have samples.
    pub(crate) fn met(&self) -> impl Iterator<Item = (usize, Sums)> {
        self.sums.iter().copied().enumerate().filter(|(_, sums)| sums.is_met())
    }

    pub(crate) fn counts(&self, key: usize) -> Counts {
        let Sums { at_leaf, on_stack } = self.sums(key);
        let Recursion { at_leaf: deeper, recursive, mut frames, max_depth } =
            self.recursions.get(&key).copied().unwrap_or_default();
        frames += on_stack;
        let only_at_leaf = at_leaf.samples.saturating_sub(deeper.samples);
        Counts { at_leaf, only_at_leaf, on_stack, recursive, frames, max_depth: max_depth.max(1) }
    }

    pub(super) fn sums_mut(&mut self, key: usize) -> &mut Sums {
        if key >= self.sums.len() {
            self.sums.resize(key + 1, Sums::default());
        }
        &mut self.sums[key]
    }
}

pub(crate) fn count_threads(profile: &Profile, key_of_thread: &[u32]) -> Tally {
    let mut tally = Tally::default();
    for (thread, _, weight) in profile.samples() {
        let sums = tally.sums_mut(key_of_thread[thread.0 as usize] as usize);
        sums.at_leaf += weight;
        sums.on_stack += weight;
    }
    tally
}

/// A key's first node on a path earns it the samples below, and its second makes those samples recursive.
pub(crate) fn count_frames(profile: &Profile, key_of_call: impl FnMut(StackId, FrameId) -> u32) -> Tally {
    let (mut tally, keys) = (Tally::default(), StackKeys::of(profile, key_of_call));
    tally.sums.reserve_exact(keys.count);
    keys.visit(profile, |Visit { key, depth, at_leaf, below, .. }| {
        let sums = tally.sums_mut(key);
        sums.at_leaf += at_leaf;
        if depth == 1 {
            sums.on_stack += below;
            return;
        }
        let recursion = tally.recursions.entry(key).or_default();
        recursion.at_leaf += at_leaf;
        recursion.frames += below;
        recursion.recursive += if depth == 2 { below } else { Weight::default() };
        recursion.max_depth = recursion.max_depth.max(depth);
    });
    tally
}

/// One node of the tree.
pub(crate) struct Visit {
    pub(crate) stack: StackId,
    pub(crate) key: usize,
    /// How many nodes from the root to this one have its key.
    pub(crate) depth: u32,
    pub(crate) at_leaf: Weight,
    /// Its own samples too.
    pub(crate) below: Weight,
}

/// What [`StackKeys::visit`] takes for each node.
pub(super) const VISIT_BYTES: usize = size_of::<Weight>() + 3 * size_of::<u32>();

/// A small number for each stack.
pub(crate) struct StackKeys {
    key_of: Vec<u32>,
    /// One more than the greatest.
    count: usize,
}

impl StackKeys {
    /// Each call gets its key, callers first, by its caller's stack and its frame.
    pub(crate) fn of(profile: &Profile, mut key_of_call: impl FnMut(StackId, FrameId) -> u32) -> Self {
        let keys = profile.stacks().map(|(_, caller, frame)| key_of_call(caller, frame));
        let key_of: Vec<u32> = std::iter::once(0).chain(keys).collect();
        Self { count: key_of.iter().max().map_or(0, |last| *last as usize + 1), key_of }
    }

    /// Visits the nodes that have samples, depth first.
    pub(crate) fn visit(self, profile: &Profile, mut visitor: impl FnMut(Visit)) {
        let key_of = self.key_of;
        let mut below = vec![Weight::default(); profile.stack_count()];
        for (_, stack, weight) in profile.samples() {
            below[stack.index()] += weight;
        }
        // The empty stack stands for none.
        let mut first_callee = vec![StackId::EMPTY; profile.stack_count()];
        let mut next_sibling = first_callee.clone();
        for (stack, caller, _) in profile.stacks().rev() {
            let weight = below[stack.index()];
            if weight != Weight::default() {
                below[caller.index()] += weight;
                next_sibling[stack.index()] = std::mem::replace(&mut first_callee[caller.index()], stack);
            }
        }
        let at_leaf = |stack: StackId| {
            let (mut rest, mut callee) = (below[stack.index()], first_callee[stack.index()]);
            while callee != StackId::EMPTY {
                let Weight { samples, ns } = below[callee.index()];
                rest =
                    Weight { samples: rest.samples.saturating_sub(samples), ns: rest.ns.saturating_sub(ns) };
                callee = next_sibling[callee.index()];
            }
            rest
        };

        let mut depths = vec![0u32; self.count];
        let mut path: Vec<StackId> = Vec::new();
        let mut stack = first_callee[StackId::EMPTY.index()];
        loop {
            if stack != StackId::EMPTY {
                let (index, key) = (stack.index(), key_of[stack.index()] as usize);
                depths[key] += 1;
                visitor(Visit {
                    stack,
                    key,
                    depth: depths[key],
                    at_leaf: at_leaf(stack),
                    below: below[index],
                });
                path.push(stack);
                stack = first_callee[index];
            } else if let Some(left) = path.pop() {
                depths[key_of[left.index()] as usize] -= 1;
                stack = next_sibling[left.index()];
            } else {
                return;
            }
        }
    }
}
