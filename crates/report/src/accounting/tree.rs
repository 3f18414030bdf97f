//! The tree of calls, with the stacks that look alike merged.

use profiler_proto::v1::GroupBy;

use super::{Keys, StackKeys, Tally, Visit, count_frames};
use crate::calls::Calls;
use crate::profile::{FrameId, Profile, StackId, Weight};
use crate::rewrite::StackCopies;

/// Several profiles may share one, to be compared node by node, if they number their texts alike.
#[derive(Default)]
pub(crate) struct Tree {
    /// What the nodes stand for.
    pub(crate) labels: Keys,
    /// As stacks whose frames are labels. The root is node zero.
    nodes: Calls,
}

impl Tree {
    pub(crate) fn len(&self) -> usize {
        self.nodes.len() + 1
    }

    pub(crate) fn parent_and_label(&self, node: usize) -> Option<(usize, usize)> {
        let (parent, label) = self.nodes[node.checked_sub(1)?];
        Some((parent.index(), label.0 as usize))
    }

    fn child(&mut self, parent: u32, label: u32) -> u32 {
        self.nodes.insert(StackId(parent), FrameId(label)).0
    }

    /// Gives the counts of each node. If it `shows_processes`, their names are the roots' labels.
    pub(crate) fn add(&mut self, profile: &Profile, by: GroupBy, shows_processes: bool) -> Tally {
        let (label_of, mut nodes) = (self.labels.of_frames(profile, by), StackCopies::of(profile));
        let mut leaves = Vec::with_capacity(profile.samples.len());
        for (process, samples) in
            profile.samples_by(|thread| if shows_processes { &*thread.process_name } else { "" })
        {
            let label = (!process.is_empty()).then(|| self.labels.of_name(process));
            let root = label.map_or(0, |label| self.child(0, label));
            nodes.forget();
            for (_, stack, weight) in samples {
                let node =
                    nodes.get(stack, root, |parent, frame| self.child(parent, label_of[frame.0 as usize]));
                leaves.push((node as usize, weight));
            }
        }
        drop((label_of, nodes));

        // No node is on a path twice, so each has just what lies below it.
        let mut tally = Tally::default();
        tally.sums_mut(self.len() - 1);
        for (node, weight) in leaves {
            tally.sums_mut(node).on_stack += weight;
            tally.sums_mut(node).at_leaf += if node == 0 { Weight::default() } else { weight };
        }
        for (index, (parent, _)) in self.nodes.iter().enumerate().rev() {
            let below = tally.sums(index + 1).on_stack;
            tally.sums_mut(parent.index()).on_stack += below;
        }
        tally
    }

    /// Gives the counts of each node but the root. A call of a function that is on the path already leads back to
    /// that node, and still counts for those that it came through.
    pub(crate) fn add_folded(&mut self, profile: &Profile, by: GroupBy) -> Tally {
        // Calls come in the order of their stacks.
        let mut nodes = self.folded_nodes(profile, by).into_iter().skip(1);
        count_frames(profile, move |_, _| nodes.next().unwrap_or_default())
    }

    /// For each stack that has samples.
    fn folded_nodes(&mut self, profile: &Profile, by: GroupBy) -> Vec<u32> {
        let label_of = self.labels.of_frames(profile, by);
        let mut node_of = vec![0; profile.stack_count()];
        let mut path = FoldedPath::new(self.labels.len());
        let labels = StackKeys::of(profile, move |_, frame| label_of[frame.0 as usize]);
        labels.visit(profile, |Visit { stack, key: label, .. }| {
            path.return_to(profile.calls[stack.index() - 1].0);
            node_of[stack.index()] = path.call(stack, label, |parent| self.child(parent, label as u32));
        });
        node_of
    }
}

/// The nodes from the root to the one that a depth-first walk is in. A label is on it at most once.
/// Recursion only shortens `len`, so both a call and its return take constant time.
struct FoldedPath {
    /// Labels and their nodes. Those past `len` are kept for the return from a recursion.
    entries: Vec<(usize, u32)>,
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
    next_entry: (usize, u32),
}

impl FoldedPath {
    fn new(labels: usize) -> Self {
        Self { entries: vec![(0, 0)], len: 0, places: vec![0; labels], calls: Vec::new() }
    }

    /// Gives the node that has this label on the path, or else a `child` of the path's last node.
    fn call(&mut self, stack: StackId, label: usize, child: impl FnOnce(u32) -> u32) -> u32 {
        let (len, place) = (self.len, self.places[label]);
        self.entries.resize(self.entries.len().max(len + 1), (0, 0));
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
            let counts = tree.add_folded(&profile, GroupBy::Function);
            let path = |node| {
                let nodes = std::iter::successors(tree.parent_and_label(node), |(parent, _)| tree.parent_and_label(*parent));
                let names: Vec<_> = nodes.map(|(_, label)| tree.labels.name(label)).collect();
                names.into_iter().rev().collect::<Vec<_>>().join(" ")
            };
            let folded: BTreeMap<_, _> = (1..tree.len()).map(|node| (path(node), counts.sums(node).at_leaf.samples)).collect();
            prop_assert_eq!(folded, expected.into_iter().map(|(path, count)| (path.join(" "), count)).collect());
        }
    }
}
