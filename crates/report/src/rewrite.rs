//! Profiles with other frames. What becomes equal is merged before it is counted, and so counts once.

use std::sync::Arc;

use profiler_proto::v1::Thread;

use crate::dense::DenseSet;
use crate::profile::{Map, Profile, StackId, ThreadId, Weight};
use crate::symbols::{PackedFrame, PackedFunction};
use crate::texts::{TextCopies, Texts};

impl Profile {
    /// `function` gets each in turn, and the new profile to add texts to.
    pub(crate) fn with_functions(
        self,
        mut function: impl FnMut(&mut Self, PackedFunction) -> PackedFunction,
    ) -> Self {
        let Self { coverage, texts, functions, frames, threads, thread_bytes, calls, samples, view } = self;
        let mut new = Self { coverage, texts, threads, thread_bytes, view, ..Self::default() };
        let functions = functions.into_items().into_iter().map(|old| {
            let function = function(&mut new, old);
            new.add_packed_function(function)
        });
        let functions: Vec<_> = functions.collect();
        let frames: Vec<_> = (frames.into_items().into_iter())
            .map(|old| {
                new.add_packed_frame(PackedFrame { function: functions[old.function.0 as usize], ..old })
            })
            .collect();
        // If no two have become one, they have kept their numbers.
        if new.frames.len() == frames.len() {
            return Self { calls, samples, ..new };
        }
        let mut stacks = vec![StackId::EMPTY];
        for (caller, frame) in calls.iter() {
            stacks.push(new.add_call(stacks[caller.index()], frames[frame.0 as usize]));
        }
        for (thread, stack, weight) in samples.iter() {
            new.add_samples(thread, stacks[stack.index()], weight);
        }
        new
    }

    pub(crate) fn with_threads(mut self, thread: impl Fn(&Thread) -> Thread) -> Self {
        let (threads, samples) = (std::mem::take(&mut self.threads), std::mem::take(&mut self.samples));
        self.thread_bytes = 0;
        let threads: Vec<_> = threads.iter().map(|old| self.add_thread(thread(old))).collect();
        for (thread, stack, weight) in samples.iter() {
            self.add_samples(threads[thread.0 as usize], stack, weight);
        }
        self
    }

    /// Adds the texts that it uses to `texts`, and takes their numbers. It must then be given those texts.
    pub(crate) fn move_texts_to(&mut self, texts: &mut Texts) {
        let old = std::mem::take(&mut self.texts);
        let mut copies = TextCopies::of(&old);
        let mut functions = std::mem::take(&mut self.functions).into_items();
        functions.iter_mut().for_each(|function| *function = function.renumbered(|id| copies.get(id, texts)));
        let mut frames = std::mem::take(&mut self.frames).into_items();
        frames.iter_mut().for_each(|frame| frame.file = copies.get(frame.file, texts));
        (self.functions, self.frames) = (DenseSet::of_distinct(functions), DenseSet::of_distinct(frames));
    }

    /// Makes both number their texts alike.
    pub(crate) fn share_texts(&mut self, other: &mut Self) {
        let mut texts = Arc::unwrap_or_clone(std::mem::take(&mut self.texts));
        other.move_texts_to(&mut texts);
        self.texts = texts.into();
        other.texts = self.texts.clone();
    }

    /// The heaviest group first.
    pub(crate) fn samples_by<'a, K: std::hash::Hash + Eq>(
        &'a self,
        key: impl Fn(&'a Thread) -> K,
    ) -> impl Iterator<Item = (K, Vec<(ThreadId, StackId, Weight)>)> {
        let mut groups = Map::<K, (u64, Vec<_>)>::default();
        let mut group_of = vec![None; self.threads.len()];
        for (thread, stack, weight) in self.samples() {
            let group = *group_of[thread.0 as usize].get_or_insert_with(|| {
                let group = groups.entry(key(self.thread(thread)));
                let index = group.index();
                group.or_default();
                index
            });
            let (ns, samples) = &mut groups[group];
            *ns = ns.saturating_add(weight.ns);
            samples.push((thread, stack, weight));
        }
        groups.sort_by_key(|_, (ns, _)| std::cmp::Reverse(*ns));
        groups.into_iter().map(|(key, (_, samples))| (key, samples))
    }
}

/// What some of a profile's stacks have become in another tree.
pub(crate) struct StackCopies<'a, T> {
    calls: &'a [(StackId, crate::FrameId)],
    copies: Vec<Option<T>>,
    made: Vec<StackId>,
}

impl<'a, T: Copy> StackCopies<'a, T> {
    pub(crate) fn of(profile: &'a Profile) -> Self {
        Self::of_calls(&profile.calls)
    }

    pub(crate) fn of_calls(calls: &'a [(StackId, crate::FrameId)]) -> Self {
        Self { calls, copies: vec![None; calls.len() + 1], made: Vec::new() }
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
        let calls = self.calls;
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
