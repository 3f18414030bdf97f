//! A profile's tree of calls, in about 10 bytes a node.

use std::hash::BuildHasher;

use foldhash::fast::RandomState;
use hashbrown::HashTable;
use profiler_model::{FrameId, StackId};

/// An entry of the index while that is growing.
const INDEX_BYTES: usize = 16;

/// The caller and the frame of each stack but the empty one, callers first.
#[derive(Clone, Debug, Default)]
pub(crate) struct Calls {
    nodes: Vec<(StackId, FrameId)>,
    /// Only those that do not follow their caller. Most do, since a stack's new nodes are added one after another.
    index: HashTable<StackId>,
    hasher: RandomState,
}

impl Calls {
    #[inline]
    pub(crate) fn insert(&mut self, caller: StackId, frame: FrameId) -> StackId {
        let new = StackId(self.nodes.len() as u32 + 1);
        let stack = match self.nodes.get(caller.index()) {
            None => new,
            Some(next) if *next == (caller, frame) => StackId(caller.0 + 1),
            Some(_) => self.find_or_index((caller, frame), new),
        };
        if stack == new {
            self.nodes.push((caller, frame));
        }
        stack
    }

    fn find_or_index(&mut self, call: (StackId, FrameId), new: StackId) -> StackId {
        let stored = |stack: &StackId| self.nodes[stack.index() - 1];
        let hash = |call| self.hasher.hash_one(call);
        *self
            .index
            .entry(hash(call), |stack| stored(stack) == call, |stack| hash(stored(stack)))
            .or_insert(new)
            .get()
    }

    pub(crate) fn leaf_to_root(&self, mut stack: StackId) -> impl Iterator<Item = FrameId> {
        std::iter::from_fn(move || {
            let (caller, frame) = self.nodes[stack.index().checked_sub(1)?];
            stack = caller;
            Some(frame)
        })
    }

    pub(crate) fn reserve(&mut self, more: usize) {
        self.nodes.reserve(more);
    }

    pub(crate) fn bytes(&self) -> usize {
        size_of_val(&self.nodes[..]) + INDEX_BYTES * self.index.len()
    }

    /// Keeps, in place, the stacks that are needed. Their callers must be too. Gives what each stack has become.
    pub(crate) fn retain(
        &mut self,
        is_needed: &[bool],
        new_frame: impl Fn(FrameId) -> FrameId,
    ) -> Vec<StackId> {
        let (mut stacks, mut kept) = (vec![StackId::EMPTY; is_needed.len()], 0);
        self.index = HashTable::new();
        for old in (1..is_needed.len()).filter(|old| is_needed[*old]) {
            let (caller, frame) = self.nodes[old - 1];
            let call = (stacks[caller.index()], new_frame(frame));
            (self.nodes[kept], stacks[old]) = (call, StackId(kept as u32 + 1));
            if call.0.index() != kept {
                self.find_or_index(call, stacks[old]);
            }
            kept += 1;
        }
        self.nodes.truncate(kept);
        self.nodes.shrink_to_fit();
        stacks
    }
}

impl std::ops::Deref for Calls {
    type Target = [(StackId, FrameId)];

    fn deref(&self) -> &Self::Target {
        &self.nodes
    }
}
