//! Making a profile smaller in place, at the cost of the processes that need most.

use std::cmp::Reverse;

use profiler_common::walk::WalkEnd;
use profiler_proto::v1::Thread;

use super::shape::{Detail, Shape};
use super::threads::merge_lightest;
use super::traits::Traits;
use crate::dense::{DenseSet, INDEX_BYTES};
use crate::filter::Selector;
use crate::markers::marker;
use crate::profile::{FrameId, FunctionId, Map, Profile, Set, StackId, ThreadId, thread_bytes};
use crate::samples::SAMPLE_BYTES;
use crate::symbols::{PackedFrame, PackedFunction};
use crate::texts::{TEXT_BYTES, Texts};

/// A node of the tree, with its share of the index and of the work on it.
const STACK_BYTES: usize = 32;
/// Likewise, without their text.
const FRAME_BYTES: usize = size_of::<PackedFrame>() + 2 * INDEX_BYTES;
const FUNCTION_BYTES: usize = size_of::<PackedFunction>() + INDEX_BYTES + 2 * TEXT_BYTES;
/// With fewer, merging may not make them fewer: each state keeps a thread.
const FEWEST_THREADS: usize = 32;

/// A pid and a name. Pid 0 stands for many processes of that name.
pub(super) type Process = (u32, String);

/// What one process adds to a profile. What several use is charged to the one with most rows of samples.
#[derive(Clone, Copy, Default)]
struct Cost {
    definitions: usize,
    samples: usize,
    threads: usize,
}

/// What a profile's processes cost.
struct Costs<'a> {
    by_process: Map<(u32, &'a str), Cost>,
    process_of_thread: Vec<usize>,
}

impl<'a> Costs<'a> {
    fn of(profile: &'a Profile) -> Self {
        let process = |thread: &'a Thread| (thread.pid, &*thread.process_name);
        let mut rows = vec![0; profile.threads.len()];
        profile.samples().for_each(|(thread, ..)| rows[thread.0 as usize] += 1);
        let mut by_process = Map::<_, Cost>::default();
        for (thread, rows) in profile.threads().zip(rows) {
            let cost = by_process.entry(process(thread)).or_default();
            // A thread's first row stays, however much is folded.
            cost.threads += thread_bytes(thread) + SAMPLE_BYTES;
            cost.samples += usize::saturating_sub(rows, 1) * SAMPLE_BYTES;
        }
        by_process.sort_by_key(|_, cost| Reverse(cost.samples));
        let index = |thread| by_process.get_index_of(&process(thread)).expect("it was added");
        let process_of_thread: Vec<usize> = profile.threads().map(index).collect();

        let mut charge = |owner: u32, bytes, owner_of_part: &mut u32| {
            by_process
                .get_index_mut(owner as usize)
                .into_iter()
                .for_each(|(_, cost)| cost.definitions += bytes);
            *owner_of_part = owner.min(*owner_of_part);
        };
        let [mut stacks, mut frames, mut functions] =
            [profile.stack_count(), profile.frames.len(), profile.functions.len()]
                .map(|len| vec![u32::MAX; len]);
        for (thread, stack, _) in profile.samples() {
            charge(process_of_thread[thread.0 as usize] as u32, 0, &mut stacks[stack.index()]);
        }
        for (stack, caller, frame) in profile.stacks().rev() {
            let owner = stacks[stack.index()];
            charge(owner, STACK_BYTES, &mut stacks[caller.index()]);
            charge(owner, 0, &mut frames[frame.0 as usize]);
        }
        for (frame, owner) in profile.frames.iter().zip(frames) {
            charge(owner, FRAME_BYTES, &mut functions[frame.function.0 as usize]);
        }
        for (function, owner) in profile.functions.iter().zip(functions) {
            charge(owner, FUNCTION_BYTES + 2 * profile.texts.get(function.name).len(), &mut 0);
        }
        Self { by_process, process_of_thread }
    }

    fn total(&self) -> usize {
        self.by_process.values().map(|cost| cost.definitions + cost.samples + cost.threads).sum()
    }
}

/// The processes that have lost detail.
#[derive(Default)]
pub(super) struct Folded(Map<Process, Detail>);

impl Folded {
    pub(super) fn detail(&self, pid: u32, name: &str) -> Detail {
        let folded = (!self.0.is_empty()).then(|| self.0.get(&(pid, name.to_owned()))).flatten();
        folded.copied().unwrap_or(Detail::Stacks)
    }

    /// Lets a thread's process have no more than this.
    pub(super) fn limit(&mut self, thread: &Thread, most: Detail) {
        let detail = self.0.entry((thread.pid, thread.process_name.clone())).or_insert(most);
        *detail = most.min(*detail);
    }

    /// Makes processes of one name one, if they have hardly a stack of their own. This costs a table of frames nothing.
    /// False if it would not be worth while.
    pub(super) fn merge_alike(&mut self, profile: &mut Profile, shape: &Shape) -> bool {
        let costs = Costs::of(profile);
        let (mut groups, mut bytes) = (Map::<_, Vec<usize>>::default(), 0);
        for (index, process) in costs.process_of_thread.iter().enumerate() {
            let (&(pid, name), cost) = costs.by_process.get_index(*process).expect("it was added");
            let is_whole = [pid, 0].iter().all(|pid| self.detail(*pid, name) == Detail::Stacks);
            if pid != 0 && is_whole && 4 * cost.definitions < cost.samples + cost.threads {
                groups.entry((name, &profile.threads[index].labels)).or_default().push(index);
                bytes += cost.samples + cost.threads;
            }
        }
        let is_worth_while = bytes > costs.total() / 8;
        let groups = groups.into_iter().filter(|(_, parts)| parts.len() > 1);
        let merges: Vec<_> = groups
            .map(|((name, labels), parts)| {
                (Thread { process_name: name.into(), labels: labels.clone(), ..Thread::default() }, parts)
            })
            .collect();
        drop(costs);
        (is_worth_while && !merges.is_empty()).then(|| self.rebuild(profile, shape, merges)).is_some()
    }

    /// Takes detail from those that need most, or merges threads if they are what takes most. False if neither can be done.
    pub(super) fn fold_largest(&mut self, profile: &mut Profile, shape: &Shape) -> bool {
        let costs = Costs::of(profile);
        let (total, of_threads) =
            (costs.total(), costs.by_process.values().map(|cost| cost.threads).sum::<usize>());
        let mut largest: Vec<_> = (costs.by_process.into_iter())
            .filter(|((pid, name), _)| shape.has_stacks() && self.detail(*pid, name) > Detail::Time)
            .map(|(process, cost)| (cost.definitions + cost.samples, process))
            .collect();
        largest.sort_unstable_by(|a, b| b.cmp(a));
        if (largest.is_empty() || of_threads > total / 2) && profile.threads.len() >= FEWEST_THREADS {
            drop(largest);
            let merges = merge_lightest(profile);
            self.rebuild(profile, shape, merges);
            return true;
        }
        if largest.is_empty() {
            return false;
        }
        let mut bytes_left = (total - of_threads) / 4 + 1;
        for (bytes, (pid, name)) in largest {
            if bytes_left == 0 {
                break;
            }
            self.0.insert((pid, name.into()), self.detail(pid, name).lowered());
            bytes_left = bytes_left.saturating_sub(bytes);
        }
        self.rebuild(profile, shape, Vec::new());
        true
    }

    /// Merges those threads, folds the stacks of folded processes, and drops what is then unused.
    pub(super) fn rebuild(
        &mut self,
        profile: &mut Profile,
        shape: &Shape,
        merges: Vec<(Thread, Vec<usize>)>,
    ) {
        let (mut samples, mut weights) = std::mem::take(&mut profile.samples).into_parts();
        self.fold_stacks(profile, shape, samples.iter_mut());

        let mut is_kept = vec![true; profile.threads.len()];
        merges.iter().flat_map(|(_, parts)| parts).for_each(|part| is_kept[*part] = false);
        let mut threads = retain(&mut profile.threads, &is_kept);
        for (thread, parts) in merges {
            let thread = profile.add_thread(thread);
            parts.into_iter().for_each(|part| threads[part] = thread.0);
        }
        let kept = profile.threads().map(|thread| (thread.pid, thread.process_name.clone()));
        self.0 = kept.filter_map(|process| self.0.swap_remove_entry(&process)).collect();

        let stacks = drop_unused(profile, samples.iter().map(|(_, stack)| *stack));
        // Piece by piece, so that the samples are never there twice.
        let piece = samples.len().div_ceil(16);
        while !samples.is_empty() {
            let rest = samples.len().saturating_sub(piece);
            for ((thread, stack), weight) in samples.drain(rest..).zip(weights.drain(rest..)) {
                profile.add_samples(ThreadId(threads[thread.0 as usize]), stacks[stack.index()], weight);
            }
            samples.shrink_to_fit();
            weights.shrink_to_fit();
        }
        profile.thread_bytes = profile.threads().map(thread_bytes).sum();
    }

    fn fold_stacks<'a>(
        &self,
        profile: &mut Profile,
        shape: &Shape,
        samples: impl Iterator<Item = &'a mut (ThreadId, StackId)>,
    ) {
        let details: Vec<_> =
            profile.threads().map(|thread| self.detail(thread.pid, &thread.process_name)).collect();
        if details.iter().all(|detail| *detail == Detail::Stacks) {
            return;
        }
        let (root, selector) = (profile.add_root(marker(WalkEnd::TooManyStacks)), Selector::default());
        let frames: Vec<Traits> = (profile.frames.iter().map(|frame| profile.function(frame.function)))
            .map(|function| Traits::of(function, &selector))
            .collect();
        let mut stacks = vec![Traits::default(); profile.stack_count()];
        for (stack, caller, frame) in profile.stacks() {
            stacks[stack.index()] = stacks[caller.index()].with(frames[frame.0 as usize]);
        }
        for (thread, stack) in samples {
            let mut node = match details[thread.0 as usize] {
                Detail::Stacks => continue,
                Detail::Leaves => *stack,
                Detail::Time => StackId::EMPTY,
            };
            let nodes = std::iter::from_fn(|| {
                let (caller, frame) = profile.calls[node.index().checked_sub(1)?];
                Some((frame, frames[frame.0 as usize], stacks[std::mem::replace(&mut node, caller).index()]))
            });
            let leaves = shape.views().leaves(nodes);
            *stack = leaves.into_iter().fold(root, |caller, frame| profile.add_call(caller, frame));
        }
    }
}

/// The index that each would have among those that are kept.
fn new_indexes(is_kept: &[bool]) -> Vec<u32> {
    is_kept
        .iter()
        .scan(0, |next, is_kept| Some(std::mem::replace(next, *next + u32::from(*is_kept))))
        .collect()
}

/// Gives the new indexes.
fn retain<T>(set: &mut Set<T>, is_kept: &[bool]) -> Vec<u32> {
    let mut each = is_kept.iter();
    set.retain(|_| each.next() == Some(&true));
    set.shrink_to_fit();
    new_indexes(is_kept)
}

/// Gives those that are kept, and the new indexes.
fn retain_dense<T>(set: DenseSet<T>, is_kept: &[bool]) -> (Vec<T>, Vec<u32>) {
    let (mut items, mut each) = (set.into_items(), is_kept.iter());
    items.retain(|_| each.next() == Some(&true));
    items.shrink_to_fit();
    (items, new_indexes(is_kept))
}

/// Drops the stacks, frames and functions that none of `used` has. Gives what each stack has become.
fn drop_unused(profile: &mut Profile, used: impl Iterator<Item = StackId>) -> Vec<StackId> {
    let stacks = profile.stacks_needed_by(used);
    let mut frames = vec![false; profile.frames.len()];
    profile.stacks().for_each(|(stack, _, frame)| frames[frame.0 as usize] |= stacks[stack.index()]);
    let mut functions = vec![false; profile.functions.len()];
    profile
        .frames
        .iter()
        .zip(&frames)
        .for_each(|(frame, is_used)| functions[frame.function.0 as usize] |= is_used);

    let (kept_functions, functions) = retain_dense(std::mem::take(&mut profile.functions), &functions);
    let (mut kept_frames, frames) = retain_dense(std::mem::take(&mut profile.frames), &frames);
    kept_frames
        .iter_mut()
        .for_each(|frame| frame.function = FunctionId(functions[frame.function.0 as usize]));
    (profile.functions, profile.frames) =
        (DenseSet::of_distinct(kept_functions), DenseSet::of_distinct(kept_frames));
    let mut texts = Texts::default();
    profile.move_texts_to(&mut texts);
    profile.texts = texts.into();
    profile.calls.retain(&stacks, |frame| FrameId(frames[frame.0 as usize]))
}
