//! A profile: whole stacks, kept as a tree, and the samples of each thread on each.

use foldhash::fast::RandomState;
pub use profiler_model::{Frame, FrameId, FunctionId, StackId, Weight};
use profiler_proto::v1::{Coverage, Function, Kind, Thread};

use crate::calls::Calls;
use crate::holes::Covered;

pub(crate) type Set<T> = indexmap::IndexSet<T, RandomState>;
pub(crate) type Map<K, V> = indexmap::IndexMap<K, V, RandomState>;

/// Each with its hash and its place in an index.
pub(crate) const SAMPLE_BYTES: usize = 56;
pub(crate) const FRAME_BYTES: usize = 64;
/// The least that the allocator takes for a string, beyond its text.
const STRING_BYTES: usize = 24;

pub(crate) fn function_bytes(function: &Function) -> usize {
    function.bytes() + 32
}

pub(crate) fn thread_bytes(thread: &Thread) -> usize {
    let labels = thread.labels.iter().flat_map(|(key, value)| [key, value]);
    let texts =
        labels.chain([&thread.process_name, &thread.comm, &thread.name]).filter(|text| !text.is_empty());
    // A node of the labels' tree has room for eleven, and is split into three.
    let nodes = thread.labels.len().min(1) + thread.labels.len() / 12 * 2;
    size_of::<Thread>() + 24 + 560 * nodes + texts.map(|text| STRING_BYTES + text.len()).sum::<usize>()
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ThreadId(pub(crate) u32);

/// Why some bytes are not a profile.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Corrupt(pub(crate) String);

#[derive(Clone, Debug, Default)]
pub struct Profile {
    pub coverage: Coverage,
    pub(crate) functions: Set<Function>,
    pub(crate) frames: Set<Frame>,
    pub(crate) threads: Set<Thread>,
    pub(crate) calls: Calls,
    pub(crate) samples: Map<(ThreadId, StackId), Weight>,
    /// What its functions, frames and threads take.
    pub(crate) named_bytes: usize,
}

fn insert<T: std::hash::Hash + Eq>(set: &mut Set<T>, item: T, bytes: usize, total_bytes: &mut usize) -> u32 {
    let (index, is_new) = set.insert_full(item);
    *total_bytes += if is_new { bytes } else { 0 };
    index as u32
}

impl Profile {
    pub fn covering(coverage: Coverage) -> Self {
        Self { coverage, ..Self::default() }
    }

    pub fn reserve(&mut self, stacks: usize, samples: usize) {
        self.calls.reserve(stacks);
        self.samples.reserve(samples);
    }

    pub fn add_function(&mut self, function: Function) -> FunctionId {
        let bytes = function_bytes(&function);
        FunctionId(insert(&mut self.functions, function, bytes, &mut self.named_bytes))
    }

    pub fn add_frame(&mut self, mut frame: Frame) -> FrameId {
        if frame.file == self.function(frame.function).file {
            frame.file.clear();
        }
        let bytes = FRAME_BYTES + frame.file.len();
        FrameId(insert(&mut self.frames, frame, bytes, &mut self.named_bytes))
    }

    pub fn add_thread(&mut self, thread: Thread) -> ThreadId {
        let bytes = thread_bytes(&thread);
        ThreadId(insert(&mut self.threads, thread, bytes, &mut self.named_bytes))
    }

    /// The stack in which `caller` has called `frame`.
    pub fn add_call(&mut self, caller: StackId, frame: FrameId) -> StackId {
        self.calls.insert(caller, frame)
    }

    /// The stack that has only this function.
    pub(crate) fn add_root(&mut self, function: Function) -> StackId {
        let function = self.add_function(function);
        let frame = self.add_frame(Frame { function, file: String::new(), line: 0 });
        self.add_call(StackId::EMPTY, frame)
    }

    pub fn add_samples(&mut self, thread: ThreadId, stack: StackId, weight: Weight) {
        *self.samples.entry((thread, stack)).or_default() += weight;
    }

    pub fn total(&self) -> Weight {
        let mut total = Weight::default();
        self.samples.values().for_each(|weight| total += *weight);
        total
    }

    /// How many samples' walks stopped before the root.
    pub fn incomplete(&self) -> u64 {
        self.samples_on(&self.stacks_holding(|function| function.kind() == Kind::Marker))
    }

    /// How many samples the `marked` stacks have.
    pub(crate) fn samples_on(&self, marked: &[bool]) -> u64 {
        let counts = self.samples.iter().filter(|((_, stack), _)| marked[stack.index()]);
        counts.fold(0, |sum, (_, weight)| sum.saturating_add(weight.samples))
    }

    pub fn threads(&self) -> impl Iterator<Item = &Thread> {
        self.threads.iter()
    }

    pub fn samples(&self) -> impl Iterator<Item = (ThreadId, StackId, Weight)> {
        self.samples.iter().map(|((thread, stack), weight)| (*thread, *stack, *weight))
    }

    /// Roughly the memory that it takes.
    pub fn bytes(&self) -> usize {
        self.named_bytes + self.calls.bytes() + SAMPLE_BYTES * self.samples.len()
    }

    /// After some functions, frames or threads were removed.
    pub(crate) fn recount_bytes(&mut self) {
        let frames = self.frames.iter().map(|frame| FRAME_BYTES + frame.file.len());
        let functions = self.functions.iter().map(function_bytes);
        self.named_bytes = functions.chain(frames).chain(self.threads().map(thread_bytes)).sum();
    }

    /// Adds another profile's samples, span and losses to this one's. Both must have one [`crate::Measure`].
    /// The time that neither covers is a hole.
    pub fn merge(&mut self, other: &Self) {
        let least_set = |a: u64, b: u64| if a == 0 || b == 0 { a.max(b) } else { a.min(b) };
        let (ours, theirs) = (&mut self.coverage, &other.coverage);
        let mut covered = Covered::of(ours);
        covered.add_all(&Covered::of(theirs));
        ours.start_unix_ns = least_set(ours.start_unix_ns as u64, theirs.start_unix_ns as u64) as i64;
        ours.end_unix_ns = ours.end_unix_ns.max(theirs.end_unix_ns);
        ours.holes = covered.holes_in(ours.start_unix_ns..ours.end_unix_ns);
        ours.period_ns = least_set(ours.period_ns, theirs.period_ns);
        ours.throttled = ours.throttled.saturating_add(theirs.throttled);
        ours.unfocused_ns = ours.unfocused_ns.saturating_add(theirs.unfocused_ns);
        (ours.measure, ours.unit) = (theirs.measure.clone(), theirs.unit);
        ours.missing.extend(theirs.missing.iter().cloned());
        for (reason, count) in &theirs.lost {
            let lost = ours.lost.entry(reason.clone()).or_default();
            *lost = lost.saturating_add(*count);
        }
        self.copy_from(other, |_, _| true, |_| true);
    }

    /// Copies the samples that `keep_sample` accepts, with the frames that `keep_function` accepts.
    pub(crate) fn copy_from(
        &mut self,
        source: &Self,
        keep_sample: impl Fn(ThreadId, StackId) -> bool,
        keep_function: impl Fn(&Function) -> bool,
    ) {
        let kept = || source.samples.iter().filter(|((thread, stack), _)| keep_sample(*thread, *stack));
        let needed = source.stacks_needed_by(kept().map(|((_, stack), _)| *stack));
        let mut frames: Vec<Option<Option<FrameId>>> = vec![None; source.frames.len()];
        let mut stacks = vec![StackId::EMPTY; source.stack_count()];
        for (stack, caller, id) in source.stacks().filter(|(stack, ..)| needed[stack.index()]) {
            let frame = *frames[id.0 as usize].get_or_insert_with(|| {
                let (frame, function) = (source.frame(id), source.function_of(id));
                keep_function(function).then(|| {
                    let function = self.add_function(function.clone());
                    self.add_frame(Frame { function, ..frame.clone() })
                })
            });
            let caller = stacks[caller.index()];
            stacks[stack.index()] = frame.map_or(caller, |frame| self.add_call(caller, frame));
        }

        let mut threads = vec![None; source.threads.len()];
        for ((thread, stack), weight) in kept() {
            let thread = *threads[thread.0 as usize]
                .get_or_insert_with(|| self.add_thread(source.thread(*thread).clone()));
            self.add_samples(thread, stacks[stack.index()], *weight);
        }
    }

    /// For each stack, whether it is one of these or a caller of one.
    pub(crate) fn stacks_needed_by(&self, stacks: impl Iterator<Item = StackId>) -> Vec<bool> {
        let mut needed = vec![false; self.stack_count()];
        stacks.for_each(|stack| needed[stack.index()] = true);
        for (stack, caller, _) in self.stacks().rev() {
            needed[caller.index()] |= needed[stack.index()];
        }
        needed
    }

    pub fn function(&self, id: FunctionId) -> &Function {
        &self.functions[id.0 as usize]
    }

    pub fn frame(&self, id: FrameId) -> &Frame {
        &self.frames[id.0 as usize]
    }

    pub fn function_of(&self, id: FrameId) -> &Function {
        self.function(self.frame(id).function)
    }

    /// The file in which a frame's line lies.
    pub fn file_of<'a>(&'a self, frame: &'a Frame) -> &'a str {
        if frame.file.is_empty() { &self.function(frame.function).file } else { &frame.file }
    }

    pub fn thread(&self, id: ThreadId) -> &Thread {
        &self.threads[id.0 as usize]
    }

    pub fn stack_count(&self) -> usize {
        self.calls.len() + 1
    }

    /// Each stack with its caller and its leaf, callers first.
    pub fn stacks(&self) -> impl DoubleEndedIterator<Item = (StackId, StackId, FrameId)> {
        self.calls
            .iter()
            .enumerate()
            .map(|(index, (caller, frame))| (StackId(index as u32 + 1), *caller, *frame))
    }

    pub fn leaf_to_root(&self, mut stack: StackId) -> impl Iterator<Item = FrameId> {
        std::iter::from_fn(move || {
            let (caller, frame) = self.calls[stack.index().checked_sub(1)?];
            stack = caller;
            Some(frame)
        })
    }

    /// For each stack, whether any of its functions passes `test`.
    pub(crate) fn stacks_holding(&self, test: impl Fn(&Function) -> bool) -> Vec<bool> {
        let passes: Vec<bool> = self.functions.iter().map(test).collect();
        let mut holds = vec![false; self.stack_count()];
        for (stack, caller, frame) in self.stacks() {
            holds[stack.index()] = holds[caller.index()] || passes[self.frame(frame).function.0 as usize];
        }
        holds
    }
}
