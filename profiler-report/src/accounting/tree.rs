//! The tree of calls, with the stacks that look alike merged.

use profiler_proto::v1::{GroupBy, Row};

use super::{Counts, count_frames, frame_keys};
use crate::profile::{Profile, Set, Weight};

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
        let mut node_of = vec![0];
        let mut counts = count_frames(profile, |caller, frame| {
            let (parent, label) = (node_of[caller.index()], label_of[frame.0 as usize]);
            let earlier = folds_recursion.then(|| self.find_on_path(parent, label)).flatten();
            let node = earlier.unwrap_or_else(|| self.nodes.insert_full((parent as u32, label as u32)).0 + 1);
            node_of.push(node);
            node
        });
        counts.resize(self.len(), Counts::default());
        (counts[0].on_stack, counts[0].at_leaf) = (profile.total(), Weight::default());
        counts
    }

    fn find_on_path(&self, mut node: usize, wanted: usize) -> Option<usize> {
        loop {
            match self.parent_and_label(node)? {
                (_, label) if label == wanted => return Some(node),
                (parent, _) => node = parent,
            }
        }
    }
}
