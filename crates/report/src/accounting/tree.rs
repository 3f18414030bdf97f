//! The tree of calls, with the stacks that look alike merged.

use profiler_proto::v1::{GroupBy, Row};

use super::{Counts, Visit, count_frames, frame_keys, visit};
use crate::profile::{Profile, Set, StackId, Weight};

/// Several profiles may share one, to be compared node by node.
#[derive(Default)]
pub(crate) struct Tree {
    /// What the nodes stand for: rows without counts.
    pub(crate) labels: Set<Row>,
    /// The parent and the label of each node but the root, which is node zero.
    nodes: Set<(u32, u32)>,
}

impl Tree {
    pub(crate) fn len(&self) -> usize {
        self.nodes.len() + 1
    }

    pub(crate) fn parent_and_label(&self, node: usize) -> Option<(usize, usize)> {
        let (parent, label) = self.nodes[node.checked_sub(1)?];
        Some((parent as usize, label as usize))
    }

    /// Gives the counts of each node so far. If it `folds_recursion`, a call of a function that is on
    /// the path already leads back to that node, and still counts for those that it came through.
    pub(crate) fn add(&mut self, profile: &Profile, by: GroupBy, folds_recursion: bool) -> Vec<Counts> {
        let label_of = frame_keys(profile, by, &mut self.labels);
        self.nodes.reserve(profile.calls.len());
        let node_of = if folds_recursion {
            self.add_folded(profile, &label_of)
        } else {
            self.add_whole(profile, &label_of)
        };
        // Calls come in the order of their stacks.
        let mut nodes = node_of.into_iter().skip(1);
        let mut counts = count_frames(profile, |_, _| nodes.next().unwrap_or_default());
        counts.resize(self.len(), Counts::default());
        (counts[0].on_stack, counts[0].at_leaf) = (profile.total(), Weight::default());
        counts
    }

    fn child(&mut self, parent: usize, label: usize) -> usize {
        self.nodes.insert_full((parent as u32, label as u32)).0 + 1
    }

    /// Gives each stack's node.
    fn add_whole(&mut self, profile: &Profile, label_of: &[usize]) -> Vec<usize> {
        let mut node_of = vec![0];
        for (_, caller, frame) in profile.stacks() {
            node_of.push(self.child(node_of[caller.index()], label_of[frame.0 as usize]));
        }
        node_of
    }

    /// The same, for the stacks that have samples.
    fn add_folded(&mut self, profile: &Profile, label_of: &[usize]) -> Vec<usize> {
        let mut node_of = vec![0; profile.stack_count()];
        let mut path = FoldedPath::new(self.labels.len());
        let label_of_call = |_, frame: crate::FrameId| label_of[frame.0 as usize];
        visit(profile, label_of_call, |Visit { stack, key: label, .. }| {
            path.return_to(profile.calls[stack.index() - 1].0);
            node_of[stack.index()] = path.call(stack, label, |parent| self.child(parent, label));
        });
        node_of
    }
}

/// The nodes from the root to the one that a depth-first walk is in. A label is on it at most once.
/// Recursion only shortens `len`, so both a call and its return take constant time.
struct FoldedPath {
    /// Labels and their nodes. Those past `len` are kept for the return from a recursion.
    entries: Vec<(usize, usize)>,
    len: usize,
    /// Where in `entries` each label was last put.
    places: Vec<usize>,
    calls: Vec<Undo>,
}

/// What a call found, and its return puts back.
struct Undo {
    stack: StackId,
    label: usize,
    len: usize,
    place: usize,
    next_entry: (usize, usize),
}

impl FoldedPath {
    fn new(labels: usize) -> Self {
        Self { entries: vec![(0, 0); labels + 1], len: 0, places: vec![0; labels], calls: Vec::new() }
    }

    /// Gives the node that has this label on the path, or else a `child` of the path's last node.
    fn call(&mut self, stack: StackId, label: usize, child: impl FnOnce(usize) -> usize) -> usize {
        let (len, place) = (self.len, self.places[label]);
        self.calls.push(Undo { stack, label, len, place, next_entry: self.entries[len] });
        if place >= len || self.entries[place].0 != label {
            let parent = self.entries[..len].last().map_or(0, |(_, node)| *node);
            (self.entries[len], self.places[label]) = ((label, child(parent)), len);
        }
        self.len = self.places[label] + 1;
        self.entries[self.len - 1].1
    }

    fn return_to(&mut self, caller: StackId) {
        while let Some(undo) = self.calls.pop_if(|undo| undo.stack != caller) {
            (self.len, self.places[undo.label], self.entries[undo.len]) =
                (undo.len, undo.place, undo.next_entry);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use proptest::prelude::*;

    use super::*;
    use crate::testing::{profile_of, seeded};

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn folding_cuts_the_path_back_to_the_earlier_call(stacks in prop::collection::vec("a( [abcde]){0,14}", 1..12)) {
            let mut expected = BTreeMap::<Vec<&str>, u64>::new();
            for stack in &stacks {
                let mut path = Vec::new();
                for name in stack.split(' ') {
                    path.truncate(path.iter().position(|earlier| *earlier == name).unwrap_or(path.len()));
                    path.push(name);
                    expected.entry(path.clone()).or_default();
                }
                *expected.entry(path).or_default() += 1;
            }
            let mut tree = Tree::default();
            let profile = profile_of(&stacks.iter().map(|stack| (1, &**stack, 1)).collect::<Vec<_>>());
            let counts = tree.add(&profile, GroupBy::Function, true);
            let path = |node| {
                let nodes = std::iter::successors(tree.parent_and_label(node), |(parent, _)| tree.parent_and_label(*parent));
                let names: Vec<&str> = nodes.map(|(_, label)| &*tree.labels[label].name).collect();
                names.into_iter().rev().collect()
            };
            let folded: BTreeMap<_, _> = (1..tree.len()).map(|node| (path(node), counts[node].at_leaf.samples)).collect();
            prop_assert_eq!(folded, expected);
        }
    }
}
