//! The one pass over a profile's tree from which every count comes.

use profiler_proto::v1::Row;

use crate::profile::{FrameId, Profile, StackId, Weight};

#[derive(Clone, Copy, Default)]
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
    pub(crate) fn is_met(&self) -> bool {
        self.on_stack != Weight::default()
    }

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

pub(super) fn count_threads(profile: &Profile, key_of_thread: &[usize], keys: usize) -> Vec<Counts> {
    let mut counts = vec![Counts::default(); keys];
    for ((thread, _), weight) in &profile.samples {
        let counts = &mut counts[key_of_thread[thread.0 as usize]];
        counts.at_leaf += *weight;
        counts.on_stack += *weight;
        (counts.frames, counts.max_depth) = (counts.on_stack, 1);
    }
    counts
}

/// A key's first node on a path earns it the samples below, and its second makes those samples recursive.
pub(crate) fn count_frames(
    profile: &Profile,
    key_of_call: impl FnMut(StackId, FrameId) -> usize,
) -> Vec<Counts> {
    let mut all = Vec::<Counts>::new();
    visit(profile, key_of_call, |Visit { key, depth, at_leaf, below, .. }| {
        all.resize(all.len().max(key + 1), Counts::default());
        let counts = &mut all[key];
        counts.at_leaf += at_leaf;
        counts.frames += below;
        counts.max_depth = counts.max_depth.max(depth);
        match depth {
            1 => {
                counts.on_stack += below;
                counts.only_at_leaf = counts.only_at_leaf.saturating_add(at_leaf.samples);
            }
            2 => counts.recursive += below,
            _ => {}
        }
    });
    all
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

/// What [`visit`] takes for each node.
pub(super) const VISIT_BYTES: usize = size_of::<Weight>() + 3 * size_of::<u32>();

/// Visits the nodes that have samples. Keys are small numbers, given to each call, callers first, by its
/// caller's stack and its frame.
pub(crate) fn visit(
    profile: &Profile,
    mut key_of_call: impl FnMut(StackId, FrameId) -> usize,
    mut visitor: impl FnMut(Visit),
) {
    let keys = profile.stacks().map(|(_, caller, frame)| key_of_call(caller, frame));
    let key_of: Vec<u32> = std::iter::once(0).chain(keys).map(|key| key as u32).collect();
    let mut below = vec![Weight::default(); profile.stack_count()];
    for ((_, stack), weight) in &profile.samples {
        below[stack.index()] += *weight;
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
            rest = Weight { samples: rest.samples.saturating_sub(samples), ns: rest.ns.saturating_sub(ns) };
            callee = next_sibling[callee.index()];
        }
        rest
    };

    let mut depths = vec![0u32; key_of.iter().max().map_or(0, |last| *last as usize + 1)];
    let mut path: Vec<StackId> = Vec::new();
    let mut stack = first_callee[StackId::EMPTY.index()];
    loop {
        if stack != StackId::EMPTY {
            let (index, key) = (stack.index(), key_of[stack.index()] as usize);
            depths[key] += 1;
            visitor(Visit { stack, key, depth: depths[key], at_leaf: at_leaf(stack), below: below[index] });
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
