//! Profiles with other frames. What becomes equal is merged before it is counted, and so counts once.

use profiler_proto::v1::{Function, Thread};

use crate::profile::{Frame, Map, Profile, StackId, ThreadId};

impl Profile {
    pub(crate) fn rewritten(
        &self,
        function: impl Fn(&Function) -> Function,
        thread: impl Fn(&Thread) -> Thread,
    ) -> Self {
        let mut new = Self::covering(self.coverage.clone());
        let functions: Vec<_> = self.functions.iter().map(|old| new.add_function(function(old))).collect();
        let threads: Vec<_> = self.threads().map(|old| new.add_thread(thread(old))).collect();
        let frames: Vec<_> = (self.frames.iter())
            .map(|old| new.add_frame(Frame { function: functions[old.function.0 as usize], ..old.clone() }))
            .collect();
        let mut stacks = vec![StackId::EMPTY; self.stack_count()];
        for (stack, caller, frame) in self.stacks() {
            stacks[stack.index()] = new.add_call(stacks[caller.index()], frames[frame.0 as usize]);
        }
        for (thread, stack, weight) in self.samples() {
            new.add_samples(threads[thread.0 as usize], stacks[stack.index()], weight);
        }
        new
    }

    /// With the same functions, frames and threads, under the same ids.
    pub(crate) fn without_stacks(&self) -> Self {
        let mut new = Self {
            coverage: self.coverage.clone(),
            functions: self.functions.clone(),
            frames: self.frames.clone(),
            threads: self.threads.clone(),
            named_bytes: self.named_bytes,
            ..Self::default()
        };
        new.calls.reserve(self.calls.len());
        new
    }

    /// The heaviest group first.
    pub(crate) fn samples_by<'a, K: std::hash::Hash + Eq>(
        &'a self,
        key: impl Fn(&'a Thread) -> K,
    ) -> impl Iterator<Item = (K, Vec<(ThreadId, StackId)>)> {
        let mut groups = Map::<K, (u64, Vec<_>)>::default();
        for (thread, stack, weight) in self.samples() {
            let (ns, samples) = groups.entry(key(self.thread(thread))).or_default();
            *ns = ns.saturating_add(weight.ns);
            samples.push((thread, stack));
        }
        groups.sort_by_key(|_, (ns, _)| std::cmp::Reverse(*ns));
        groups.into_iter().map(|(key, (_, samples))| (key, samples))
    }
}

/// What some of a profile's stacks have become in another tree.
pub(crate) struct StackCopies<'a, T> {
    profile: &'a Profile,
    copies: Vec<Option<T>>,
    made: Vec<StackId>,
}

impl<'a, T: Copy> StackCopies<'a, T> {
    pub(crate) fn of(profile: &'a Profile) -> Self {
        Self { profile, copies: vec![None; profile.stack_count()], made: Vec::new() }
    }

    pub(crate) fn forget(&mut self) {
        self.made.drain(..).for_each(|stack| self.copies[stack.index()] = None);
    }

    pub(crate) fn get(
        &mut self,
        mut stack: StackId,
        root: T,
        mut call: impl FnMut(T, crate::FrameId) -> T,
    ) -> T {
        let calls = &self.profile.calls;
        let first = self.made.len();
        while stack != StackId::EMPTY && self.copies[stack.index()].is_none() {
            self.made.push(stack);
            stack = calls[stack.index() - 1].0;
        }
        let known = self.copies[stack.index()].unwrap_or(root);
        self.made[first..].iter().rev().fold(known, |caller, stack| {
            *self.copies[stack.index()].insert(call(caller, calls[stack.index() - 1].1))
        })
    }
}
