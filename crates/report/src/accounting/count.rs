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

/// Visits the nodes that have samples. Keys are small numbers, given to each call, callers first, by its
/// caller's stack and its frame.
pub(crate) fn visit(
    profile: &Profile,
    mut key_of_call: impl FnMut(StackId, FrameId) -> usize,
    mut visitor: impl FnMut(Visit),
) {
    let keys = profile.stacks().map(|(_, caller, frame)| key_of_call(caller, frame));
    let key_of: Vec<usize> = std::iter::once(0).chain(keys).collect();
    let mut at_leaf = vec![Weight::default(); profile.stack_count()];
    for ((_, stack), weight) in &profile.samples {
        at_leaf[stack.index()] += *weight;
    }
    let mut below = at_leaf.clone();
    let mut first_callee = vec![None; profile.stack_count()];
    let mut next_sibling = vec![None; profile.stack_count()];
    for (stack, caller, _) in profile.stacks().rev() {
        let weight = below[stack.index()];
        if weight != Weight::default() {
            below[caller.index()] += weight;
            next_sibling[stack.index()] = first_callee[caller.index()].replace(stack);
        }
    }

    let mut depths = vec![0u32; key_of.iter().max().map_or(0, |last| last + 1)];
    let mut path: Vec<StackId> = Vec::new();
    let mut next = first_callee[StackId::EMPTY.index()];
    loop {
        if let Some(stack) = next {
            let (index, key) = (stack.index(), key_of[stack.index()]);
            depths[key] += 1;
            visitor(Visit { stack, key, depth: depths[key], at_leaf: at_leaf[index], below: below[index] });
            path.push(stack);
            next = first_callee[index];
        } else if let Some(stack) = path.pop() {
            depths[key_of[stack.index()]] -= 1;
            next = next_sibling[stack.index()];
        } else {
            return;
        }
    }
}
