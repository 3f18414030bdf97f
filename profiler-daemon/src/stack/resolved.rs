//! The last Python stack, with its sites. The next one mostly has the same root, which is kept as it is.

use profiler_common::record::PythonEntry;

use super::merge::Managed;

/// Stacks are compared this many entries at a time.
const STRIDE: usize = 32;

/// Each list runs from the leaf, and ends at the end of its vector, so that it can grow at the front.
pub(super) struct Resolved<T> {
    entries: Vec<PythonEntry>,
    managed: Vec<Managed<T>>,
    /// For each entry from the root, how much of `managed` it and its callers fill.
    filled: Vec<u32>,
}

impl<T> Default for Resolved<T> {
    fn default() -> Self {
        Self { entries: Vec::new(), managed: Vec::new(), filled: Vec::new() }
    }
}

impl<T: Copy> Resolved<T> {
    pub(super) fn clear(&mut self) {
        self.filled.clear();
    }

    fn start(&self) -> usize {
        self.managed.len() - self.filled.last().map_or(0, |filled| *filled as usize)
    }

    pub(super) fn managed(&self) -> &[Managed<T>] {
        &self.managed[self.start()..]
    }

    /// `resolve` gives `None` for a frame that is not shown.
    pub(super) fn replace(
        &mut self,
        entries: &[PythonEntry],
        mut resolve: impl FnMut(&PythonEntry) -> Option<Managed<T>>,
    ) {
        if entries.len() > self.entries.len() {
            self.clear();
            self.entries.resize(2 * entries.len(), bytemuck::zeroed());
            self.managed.resize(2 * entries.len(), Managed::Anchor(0));
        }
        let last = &self.entries[self.entries.len() - self.filled.len()..];
        let is_same = |(new, old): &(&[PythonEntry], &[PythonEntry])| {
            new.len() == STRIDE && bytemuck::cast_slice::<_, u64>(new) == bytemuck::cast_slice::<_, u64>(old)
        };
        let strides = STRIDE * entries.rchunks(STRIDE).zip(last.rchunks(STRIDE)).take_while(is_same).count();
        let rest =
            entries.iter().rev().zip(last.iter().rev()).skip(strides).take_while(|(new, old)| new == old);
        self.filled.truncate(strides + rest.count());
        for entry in entries.iter().rev().skip(self.filled.len()) {
            let (index, mut start) = (self.entries.len() - self.filled.len() - 1, self.start());
            self.entries[index] = *entry;
            if let Some(managed) = resolve(entry) {
                start -= 1;
                self.managed[start] = managed;
            }
            self.filled.push((self.managed.len() - start) as u32);
        }
    }

    /// For this stack alone. Its first entry must be a frame that is shown.
    pub(super) fn replace_leaf(&mut self, leaf: T) {
        let (index, start) = (self.entries.len() - self.filled.len(), self.start());
        self.managed[start] = Managed::Frame(leaf);
        // No entry is like this: an id has its top bit set.
        self.entries[index].code = u64::MAX >> 1;
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn a_stack_is_the_same_whatever_came_before(
            changes in prop::collection::vec((0..80usize, prop::collection::vec(1..4u64, 0..70), any::<bool>()), 1..12),
        ) {
            let (mut resolved, mut stack) = (Resolved::default(), Vec::new());
            let resolve = |entry: &PythonEntry| (entry.code != 3).then_some(Managed::Frame(entry.code));
            for (returns, calls, replaces_leaf) in changes {
                stack.splice(..returns.min(stack.len()), calls.into_iter().map(|code| PythonEntry { code, position: 0 }));
                resolved.replace(&stack, resolve);
                let expected = stack.iter().map(|entry| entry.code).filter(|code| *code != 3);
                prop_assert!(resolved.managed().iter().filter_map(Managed::frame).eq(expected));
                if replaces_leaf && stack.first().is_some_and(|leaf| leaf.code != 3) {
                    resolved.replace_leaf(9);
                }
            }
        }
    }
}
