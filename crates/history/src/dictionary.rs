//! The numbers that the growing file has given to functions, frames, stacks and threads.

use std::hash::BuildHasher;
use std::sync::{Arc, Weak};

use foldhash::HashMap;
use foldhash::quality::RandomState;
use profiler_model::{DefinitionSink, Frame, FrameId, Function, FunctionId, Renumbering, StackId, Window};
use profiler_report::Thread;

use crate::definitions::Definitions;

/// A thread is known by a hash of its names and labels, so that it takes little memory.
type Digest = [u32; 4];

/// An interner with fewer unused stacks is not worth replacing.
const FEW_STACKS: usize = 1 << 16;

/// How many of each a file has defined.
#[derive(Clone, Copy, Default)]
pub(crate) struct Mark {
    functions: u32,
    frames: u32,
    stacks: u32,
    threads: u32,
}

#[derive(Default)]
pub(crate) struct Dictionary {
    /// The interner whose ids `numbers` maps.
    source: Weak<profiler_model::Definitions>,
    numbers: Renumbering,
    hashers: [RandomState; 2],
    threads: HashMap<Digest, u32>,
    defined: Mark,
}

/// The row of definitions that a window adds to its file.
struct NewRow<'a> {
    row: &'a mut Definitions,
    defined: &'a mut Mark,
}

fn take_next(count: &mut u32) -> u32 {
    std::mem::replace(count, *count + 1)
}

impl DefinitionSink for NewRow<'_> {
    fn define_function(&mut self, function: &Arc<Function>) -> FunctionId {
        self.row.functions.push(Function::clone(function).into());
        FunctionId(take_next(&mut self.defined.functions))
    }

    fn define_frame(&mut self, frame: Frame) -> FrameId {
        self.row.frames.push((frame.function.0, frame.file, frame.line));
        FrameId(take_next(&mut self.defined.frames))
    }

    fn define_call(&mut self, caller: StackId, frame: FrameId) -> StackId {
        let previous = take_next(&mut self.defined.stacks);
        self.row.caller_distances.push(previous - caller.0);
        self.row.leaves.push(frame.0);
        StackId(previous + 1)
    }
}

impl Dictionary {
    /// Whether a window has the definitions that this file is made from.
    pub(crate) fn has_source_of(&self, window: &Window) -> bool {
        self.source.as_ptr() == Arc::as_ptr(&window.definitions)
    }

    /// Only while it has no stacks.
    pub(crate) fn take_source_of(&mut self, window: &Window) {
        self.source = Arc::downgrade(&window.definitions);
    }

    pub(crate) fn has_stacks(&self) -> bool {
        self.defined.stacks > 0
    }

    /// Whether the file uses under half of its source's stacks.
    pub(crate) fn leaves_much_unused(&self) -> bool {
        let stacks = self.source.upgrade().map_or(0, |source| source.stack_count());
        stacks > 2 * self.defined.stacks as usize + FEW_STACKS
    }

    /// Gives a thread, a stack and a count for each of the window's rows. `threads` is in the window's order.
    pub(crate) fn encode(
        &mut self,
        window: &Window,
        threads: &[Thread],
        new: &mut Definitions,
    ) -> Vec<(u32, u32, u64)> {
        let threads: Vec<u32> = threads.iter().map(|thread| self.thread(thread, new)).collect();
        let mut rows: Vec<_> =
            window.rows().map(|row| (threads[row.thread_index], row.stack.0, row.weight.samples)).collect();
        // In the interner's order, a stack's caller is mostly near it, which packs well.
        rows.sort_unstable_by_key(|&(thread, stack, _)| (stack, thread));
        // Threads that the pipeline tells apart may have the same names and labels.
        let rows = rows.chunk_by(|a, b| (a.0, a.1) == (b.0, b.1));

        // The stacks of another interner's late window are defined anew, although the file may have them.
        let mut passing = Renumbering::default();
        let numbers = if self.has_source_of(window) { &mut self.numbers } else { &mut passing };
        let mut sink = NewRow { row: new, defined: &mut self.defined };
        let counts = rows.map(|alike| {
            let (thread, stack, _) = alike[0];
            let stack = numbers.stack(&window.definitions, StackId(stack), &mut sink);
            (thread, stack.0, alike.iter().map(|(.., samples)| samples).sum())
        });
        counts.collect()
    }

    fn thread(&mut self, thread: &Thread, new: &mut Definitions) -> u32 {
        let [a, b] = self.hashers.each_ref().map(|hasher| hasher.hash_one(thread));
        *self.threads.entry([a as u32, (a >> 32) as u32, b as u32, (b >> 32) as u32]).or_insert_with(|| {
            new.threads.push(thread.clone().into());
            take_next(&mut self.defined.threads)
        })
    }

    pub(crate) fn mark(&self) -> Mark {
        self.defined
    }

    /// Forgets what could not be written.
    pub(crate) fn go_back_to(&mut self, mark: Mark) {
        self.numbers.forget_from(FunctionId(mark.functions), FrameId(mark.frames), StackId(mark.stacks + 1));
        self.threads.retain(|_, number| *number < mark.threads);
        self.defined = mark;
    }
}
