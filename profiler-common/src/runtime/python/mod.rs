//! The CPython stack walker.

mod builtin;
mod call;
#[cfg(test)]
mod call_tests;
mod callbacks;
mod callee;
mod code;
mod context;
mod fingerprint;
mod interpreter;
mod layout;
mod name_filter;
mod near_layout;
mod nuitka;
mod objects;
mod opcodes;
mod running_task;
mod stack_scan;
mod tasks;
#[cfg(test)]
mod tests;
mod thread;
mod trap;

use bytemuck::{Pod, Zeroable};

pub use self::builtin::{Builtin, Owner};
pub use self::call::{CallContext, CallWalk, KNOWN_FRAME_SLOTS, KnownFrame, KnownFrames, ResumeOpcodes};
pub use self::callbacks::SEVERAL;
use self::callee::{CalleeSearch, Caller};
pub use self::code::{CodeReader, Text, str_contents};
pub use self::context::ContextSearch;
pub use self::layout::{CallableTypes, FrameStyle, Interpreter, Layout};
pub use self::name_filter::{NameFilter, NameScan};
use self::running_task::TaskSearch;
pub use self::stack_scan::{Scanned, StackScan};
use self::tasks::TaskChain;
pub use self::tasks::{MAX_TASKS, Name, awaiter_of};
use self::thread::{Found, ThreadSearch};
pub use self::trap::{Reader, Readers, Trap, Verdict, Watched};
use super::{Thread, Walker};
use crate::memory::{Memory, PageCache, Stack};
pub use crate::record::ThreadFacts;
use crate::record::{CodePart, CodePartHeader, PythonEntry, SAMPLE_WORDS, Words, mix};
use crate::walk::{MAX_FRAMES, Step, WalkEnd};

/// No walk takes more steps: the search for the thread, a frame and a shim for each level, and the searches for builtins.
const MAX_STEPS: u32 = ThreadSearch::MAX_STEPS + 2 * MAX_FRAMES + CalleeSearch::MAX_STEPS;

/// How many frames one step may take. The verifier checks each.
const PLAIN_FRAMES: u64 = 8;
/// They are taken so only within this many words of the output.
const PLAIN_WORDS: u64 = 1 << 15;
/// The usual size of a chunk of a thread's frame stack.
const CHUNK_BYTES: u64 = 16 * 1024;
/// A frame that lies this close to its callee probably has its callers around it too.
const NEAR_BYTES: u64 = 1024;
/// The variables of a context are taken to keep their addresses for two to this power of terms.
const CONTEXT_TERM_BITS: u32 = 4;
/// Of the tables in which a walker remembers something of each process.
const PROCESS_SLOTS: usize = 256;
const OWNED_BY_GENERATOR: u8 = 1;
/// Owners from this value up mark the shim that an evaluator puts below its frames.
const OWNED_BY_EVALUATOR: u8 = 3;
/// Set in the address of a frame that is about to be entered, if its caller's evaluator is to run it.
const SHARES_EVALUATOR: u64 = 1;
/// In a type's flags.
const UNICODE_SUBCLASS: u64 = 1 << 28;
const LONG_SUBCLASS: u64 = 1 << 24;
const IN_TRANSITION: Step = Step::End(WalkEnd::InterpreterInTransition);

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct PythonWalk {
    pub layout: Layout,
    pub interpreter: Interpreter,
    pub code: CodeReader,
    pub thread: ThreadFacts,
    /// Of the thread's context, once its frames have been taken.
    pub context: ContextSearch,
    tasks: TaskChain,
    running_task: TaskSearch,
    search: ThreadSearch,
    builtins: CalleeSearch,
    /// The id of the builtin that the last step found, or zero.
    just_found: u64,
    skips_builtins: u64,
    /// Nonzero if the next frame is the one that its evaluator runs. Only such a frame can be calling a builtin.
    is_innermost: u64,
    /// The code of the last frame that `take_frame` read, or zero.
    callee_id: u64,
    /// Nonzero once the frames of one interpreter have reached their root.
    is_at_root: u64,
    /// How many frames other interpreters have given.
    earlier_frames: u64,
    /// The next frame to read; zero while the thread is still being searched for.
    frame: u64,
    /// The last frame that `take_frame` read.
    callee: u64,
    /// The `_PyCFrame` of the evaluator that runs `frame`.
    c_frame: u64,
    /// The free part of the thread's frame stack.
    free_start: u64,
    free_end: u64,
    frames: u64,
    /// See [`Self::read_thread_too`].
    term: u64,
    /// A frame already passed. Meeting it again shows a cycle, which a stale link can make.
    passed: u64,
    frames_when_passed: u64,
    /// Where the last frame lies in the output.
    last_entry: u64,
    /// A frame that an evaluator is about to link in, and that evaluator's stack pointer.
    entering: [u64; 2],
    /// Nonzero once an entry has been given an address for its code.
    has_code_addresses: u64,
}

/// The last Python frame that a thread entered. From 3.12, `RESUME` runs a second time after it
/// has instrumented its code, or given its thread a copy of it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Entered {
    pub frame: u64,
    pub code: u64,
    /// The code's instrumentation in the high half, then the two flags, and the number of the copy.
    pub preparation: u64,
}

impl Entered {
    /// `RESUME` is about to instrument the code. That may also happen between two calls, as when one turns a tracer on.
    const OUTDATED: u64 = 1 << 31;

    /// It was taken for the second run, in the thread's own copy. A generator that threads share changes copies twice at each
    /// resumption, and one of the two is the call.
    const COPIED: u64 = 1 << 30;

    /// Takes the place of `last`. True if it is the same call.
    #[inline(always)]
    pub fn repeats(self, last: &mut Self) -> bool {
        let is_same = (self.frame, self.code) == (last.frame, last.code);
        let changed = self.preparation ^ last.preparation;
        let is_copied = is_same && changed & (Self::COPIED - 1) != 0 && last.preparation & Self::COPIED == 0;
        let is_instrumented = is_same && changed >> 32 != 0 && last.preparation & Self::OUTDATED != 0;
        *last = Self { preparation: self.preparation | (u64::from(is_copied) * Self::COPIED), ..self };
        is_copied | is_instrumented
    }
}

/// Its frames have a part of the record to themselves, since a process may run a VM as well. The offsets in
/// `layout` are set beforehand, and kept from walk to walk: copying them takes as long as several frames.
impl Walker for PythonWalk {
    type Layout = Interpreter;

    const MAX_STEPS: u32 = MAX_STEPS;

    #[inline(always)]
    fn is_present(interpreter: &Interpreter) -> bool {
        interpreter.runtime != 0
    }

    /// The id of a code object or a builtin.
    #[inline(always)]
    fn just_met(&self) -> u64 {
        self.code.just_read().unwrap_or(self.just_found)
    }

    #[inline(always)]
    fn start_own(
        &mut self,
        interpreter: &Interpreter,
        thread: &Thread,
        _: &impl Memory,
        _: &mut Words,
    ) -> Step {
        self.interpreter = *interpreter;
        self.start(thread.pointer, thread.process.0);
        self.read_thread_too(thread.term());
        (self.entering, self.skips_builtins) = ([thread.entering, thread.sp], thread.skips_builtins);
        Step::Continue
    }

    #[inline(always)]
    fn step_own(&mut self, memory: &impl Memory, pages: &mut PageCache, out: &mut Words) -> Step {
        self.step(memory, pages, out)
    }
}

impl PythonWalk {
    /// Begins a walk, once `layout` and `interpreter` are set. `process` tells apart the code of
    /// different programs.
    #[inline(always)]
    fn start(&mut self, thread_pointer: u64, process: u64) {
        self.search.start(thread_pointer);
        self.code.start(process);
        self.thread = bytemuck::zeroed();
        self.tasks.start();
        self.running_task.start();
        self.frame = 0;
        self.frames = 0;
        (self.passed, self.frames_when_passed) = (0, 0);
        (self.term, self.has_code_addresses) = (0, 0);
        self.entering = [0; 2];
        (self.is_innermost, self.callee_id, self.is_at_root, self.earlier_frames) = (1, 0, 0, 0);
        self.builtins.cancel();
    }

    /// After `start`, for a sample: has it read `thread`, its tasks and its context, and lets it skip the code objects that earlier walks with this `term` have read, if the
    /// interpreter has replaced none since.
    #[inline(always)]
    fn read_thread_too(&mut self, term: u64) {
        self.term = term;
    }

    #[inline(always)]
    fn take_entering(
        &mut self,
        memory: &impl Memory,
        pages: &mut PageCache,
        out: &mut Words,
    ) -> Option<Step> {
        let [entering, sp] = core::mem::take(&mut self.entering);
        let frame = entering & !SHARES_EVALUATOR;
        let code = pages.word(memory, at(frame, self.layout.frame_code))? & !7;
        let id = self.code.identify(&self.layout, &self.interpreter, memory, code)?;
        self.has_code_addresses |= !id & PythonEntry::ID_BIT;
        (self.last_entry, self.callee_id) = (out.len, id);
        out.push([id, u64::from(u32::MAX)]);
        self.is_innermost = u64::from(frame == entering);
        if self.layout.frame_style != FrameStyle::PER_CALL && frame == entering {
            out.push([0, sp]);
        }
        Some(Step::Continue)
    }

    /// Takes a frame or several. Afterwards `just_met` tells whether it met a code object or a builtin.
    #[inline(always)]
    fn step(&mut self, memory: &impl Memory, pages: &mut PageCache, out: &mut Words) -> Step {
        self.code.forget_last();
        self.just_found = 0;
        let step = if self.builtins.is_under_way() {
            self.look_for_builtin(memory, out)
        } else if self.is_at_root != 0 {
            Some(self.leave_interpreter(memory, out))
        } else if self.entering[0] != 0 {
            self.take_entering(memory, pages, out)
        } else if self.frame == 0 {
            self.find_leaf(memory, pages)
        } else if self.take_plain_frames(pages, out) {
            Some(Step::Continue)
        } else {
            self.take_frame(memory, pages, out)
        };
        step.unwrap_or_else(|| {
            self.code.distrust();
            IN_TRANSITION
        })
    }

    /// A call, for the sake of BPF's small stack.
    #[inline(never)]
    fn step_builtins(&mut self, memory: &impl Memory) {
        self.builtins.step(&self.layout, &self.interpreter, self.code.process, memory);
    }

    #[inline(always)]
    fn look_for_builtin(&mut self, memory: &impl Memory, out: &mut Words) -> Option<Step> {
        self.step_builtins(memory);
        self.just_found = self.builtins.builtin.id;
        if self.just_found != 0 {
            out.insert(self.last_entry, [self.just_found, self.builtins.builtin.function]);
        }
        Some(Step::Continue)
    }

    /// The thread may have entered one interpreter from another. The daemon puts their frames in order.
    #[inline(always)]
    fn leave_interpreter(&mut self, memory: &impl Memory, out: &mut Words) -> Step {
        let interpreters = at(self.interpreter.runtime, self.layout.runtime_interpreters);
        // A probe's key is of the frames in the order of the walk.
        if self.term == 0 || memory.pair(interpreters).is_none_or(|[newest, main]| newest == main) {
            return Step::End(WalkEnd::Root);
        }
        let is_first = self.search.go_on();
        let end =
            if is_first { PythonEntry::END_OF_FIRST_INTERPRETER } else { PythonEntry::END_OF_INTERPRETER };
        out.push([end.code, end.position]);
        (self.frame, self.is_at_root, self.is_innermost, self.callee_id) = (0, 0, 1, 0);
        self.earlier_frames = self.frames;
        self.code.start(self.code.process);
        Step::Continue
    }

    #[inline(always)]
    fn reach_root(&mut self) -> Option<Step> {
        self.is_at_root = 1;
        Some(Step::Continue)
    }

    /// Call it before the parts of what the last step met are located.
    #[inline(always)]
    pub fn take_fingerprint(&mut self, memory: &impl Memory) {
        if self.just_found == 0 {
            self.code.take_fingerprint(&self.layout, memory);
        }
    }

    /// Where a part of what the last step met lies, and the header of its record.
    #[inline(always)]
    pub fn locate(&mut self, memory: &impl Memory, part: CodePart) -> Option<(CodePartHeader, Text)> {
        if self.just_found == 0 {
            self.code.locate(&self.layout, memory, part)
        } else {
            self.builtins.builtin.locate(&self.layout, memory, part)
        }
    }

    /// For when the names of what the last step met were not sent: the next walk is to meet it again.
    #[inline(always)]
    pub fn meet_again(&mut self, id: u64) {
        if self.just_found == 0 {
            self.code.keep_for_this_walk(id);
        }
    }

    pub(crate) const MAX_STEPS_TO_TASK: u32 = TaskSearch::MAX_STEPS;
    pub(crate) const MAX_STEPS_OF_TASKS: u32 = TaskChain::MAX_STEPS;

    /// After the frames: whether some may be those of a task that the thread's state does not name.
    #[inline(always)]
    pub(crate) fn may_find_task(&self) -> bool {
        self.running_task.has_roots() && self.term != 0 && self.layout.has_unlisted_tasks()
    }

    /// False once it has been found, or there is none.
    #[inline(always)]
    pub(crate) fn step_to_task(&mut self, memory: &impl Memory, pages: &mut PageCache) -> bool {
        self.running_task.step((&self.layout, self.code.process), memory, pages, &mut self.tasks.next)
    }

    #[inline(always)]
    pub(crate) fn has_task(&self) -> bool {
        self.tasks.next != 0
    }

    /// Goes on along the chain of asyncio tasks. False at its end.
    #[inline(always)]
    pub(crate) fn step_task(&mut self, memory: &impl Memory, out: &mut Words) -> bool {
        self.tasks.step((&self.layout, &self.interpreter), memory, out)
    }

    /// For when the names of what the last step met cannot be copied: its entry gets its address instead of its id.
    #[inline(always)]
    pub fn leave_code_to_daemon(&mut self, out: &mut Words) {
        let ([address, more], kept) = core::hint::black_box(if self.just_found == 0 {
            let check = u64::from(self.code.check(&self.layout));
            ([self.code.leave_to_daemon(), check << 32], u64::MAX)
        } else {
            (self.builtins.builtin.unread_entry(), 0)
        });
        self.has_code_addresses = 1;
        // Read just before its check, since 6.1 forgets the bound of a value that was put on the stack.
        let index = core::hint::black_box(self.last_entry) as usize;
        if index < SAMPLE_WORDS - 1 {
            out.words[index] = address;
            out.words[index + 1] = out.words[index + 1] & kept | more;
        }
    }

    /// For [`crate::record::SampleHeader::code_salt`].
    #[inline(always)]
    pub fn code_salt(&self) -> u64 {
        if self.has_code_addresses == 0 { 0 } else { self.code.process }
    }

    #[inline(always)]
    fn find_leaf(&mut self, memory: &impl Memory, pages: &mut PageCache) -> Option<Step> {
        let (layout, runtime, search) = (&self.layout, self.interpreter.runtime, &mut self.search);
        match search.step(layout, runtime, memory)? {
            Found::NotYet => return Some(Step::Continue),
            Found::NoThreadState => return Some(Step::End(WalkEnd::Root)),
            Found::ThreadState => {}
        }
        let mut frame = search.field(memory, layout.thread_frame)?;
        if layout.frame_style == FrameStyle::ENTRY_FLAGS
            || layout.frame_style == FrameStyle::C_FRAME_AND_SHIMS
        {
            self.c_frame = frame;
            frame = memory.word(at(frame, layout.c_frame_current))?;
        }
        [self.free_start, self.free_end] = search.free_frames(layout, memory);
        pages.expect(Stack::Interpreted, self.free_start.wrapping_sub(CHUNK_BYTES), CHUNK_BYTES);
        // A probe has identified the frame that it enters already.
        if self.term != 0 {
            self.code.process ^= mix(search.restarts, 0);
        }
        if self.term != 0 && search.read_interpreter(layout, runtime, memory).is_some() {
            // Of its states in several interpreters, it runs the one that holds a GIL, or else the first with frames.
            let facts = search.facts(layout, runtime, memory).unwrap_or_default();
            if facts.has(ThreadFacts::HOLDS_GIL) || (self.frames == 0 && (frame != 0 || self.thread.gil == 0))
            {
                self.thread = facts;
                let context = search.field(memory, layout.thread_context).unwrap_or(0);
                self.context.start(context, self.code.process, self.term >> CONTEXT_TERM_BITS);
            }
            if layout.thread_task != 0 && self.tasks.next == 0 {
                self.tasks.next = search.field(memory, layout.thread_task).unwrap_or(0);
            }
            if let Some(generation) = search.interpreter.code_generation(layout, &self.interpreter, memory) {
                self.code.share_epoch(mix(mix(generation, 1), self.term));
            }
        }
        self.frame = frame;
        // With no frames here, the search goes on: the thread may be running another interpreter.
        Some(Step::Continue)
    }

    /// Most frames of a deep stack: those that run known code, and lie after their caller in a page that has
    /// been read. It takes them as `take_frame` would, in a few instructions each. False if the next is not one.
    #[inline(always)]
    fn take_plain_frames(&mut self, pages: &PageCache, out: &mut Words) -> bool {
        let (layout, first) = (&self.layout, self.frame);
        let page = pages.held_from(first);
        let is_plain_style = layout.frame_style != FrameStyle::PER_CALL && layout.frame_bytecode_index == 0;
        if !is_plain_style
            || self.is_innermost != 0
            || self.frames.wrapping_sub(1) >= u64::from(MAX_FRAMES) - PLAIN_FRAMES
            || !pages.holds(first)
            || !pages.holds(at(first, layout.frame_owner))
            || pages.held_from(at(first, layout.frame_owner)) != page
            || (page < self.free_end && self.free_start <= first)
            || (page <= self.passed && self.passed <= first)
        {
            return false;
        }
        // In 3.11 `is_entry` is the byte before `owner`.
        let flags_offset =
            if layout.frame_is_entry == 0 { layout.frame_owner } else { layout.frame_is_entry };
        let flags_mask = (0x100 << ((layout.frame_owner - flags_offset) % 8 * 8)) - 1;
        // Bounded by a mask, since 6.1 forgets a bound that a comparison gives a value on the stack.
        if out.len >= PLAIN_WORDS {
            return false;
        }
        let start = (core::hint::black_box(out.len) % PLAIN_WORDS) as usize;
        let (mut frame, mut digest, mut taken) = (first, out.digest, 0);
        for entry in out.words[start..start + 2 * PLAIN_FRAMES as usize].as_chunks_mut().0 {
            let previous = pages.held_word(at(frame, layout.frame_previous));
            let flags = pages.held_field(at(frame, flags_offset)) & flags_mask;
            if flags | (frame & 7) != 0 || previous.wrapping_sub(page) >= frame.wrapping_sub(page) {
                break;
            }
            let code = pages.held_word(at(frame, layout.frame_code)) & !7;
            let Some(id) = self.code.recall(code) else { break };
            let instruction = pages.held_word(at(frame, layout.frame_instruction));
            *entry = [id, u64::from(instruction.wrapping_sub(at(code, layout.code_bytecode)) as u32)];
            (frame, digest, taken) = (previous, mix(digest, id), taken + 1);
        }
        (out.len, out.digest) = (out.len + 2 * taken, digest);
        (self.frame, self.frames) = (frame, self.frames + taken);
        frame != first
    }

    #[inline(always)]
    fn take_frame(&mut self, memory: &impl Memory, pages: &mut PageCache, out: &mut Words) -> Option<Step> {
        let frame = self.frame;
        if frame & 7 != 0 || frame == self.passed {
            return None;
        }
        // A generator's frame lies alone in the heap.
        if core::mem::replace(&mut self.callee, frame).abs_diff(frame) > NEAR_BYTES {
            pages.fetch_alone(memory, frame, self.layout.frame_owner.max(self.layout.frame_instruction) + 8);
        }
        let previous = pages.word(memory, at(frame, self.layout.frame_previous))?;
        let per_call = self.layout.frame_style == FrameStyle::PER_CALL;
        let owner = if per_call { 0 } else { pages.field(memory, at(frame, self.layout.frame_owner))? as u8 };
        self.frame = previous;

        if owner >= OWNED_BY_EVALUATOR {
            if self.layout.frame_style == FrameStyle::ENTRY_FLAGS {
                return None;
            }
            out.push([0, frame]);
            self.running_task.note_anchor(frame, false);
            // Plain frames note nothing, and may be all the rest of a cycle.
            self.note_passing(frame);
            self.is_innermost = 1;
            let is_root = previous == 0 && self.frames != self.earlier_frames;
            return if is_root { self.reach_root() } else { Some(Step::Continue) };
        }
        if self.frames >= u64::from(MAX_FRAMES) {
            return Some(Step::End(WalkEnd::Truncated));
        }
        if self.free_start <= frame && frame < self.free_end {
            // The leaf has returned, and the thread does not say so yet. No caller can have.
            if self.frames != self.earlier_frames {
                return None;
            }
        } else {
            // From 3.14 the pointer's low bits are tags.
            let code = pages.word(memory, at(frame, self.layout.frame_code))? & !7;
            let instruction = pages.field(memory, at(frame, self.layout.frame_instruction))?;
            let line = nuitka::line(&self.layout, (frame, owner, instruction), memory, pages);
            let instruction = match (line, self.layout.frame_bytecode_index) {
                (Some(line), _) => PythonEntry::compiled_position(line),
                (None, offset) => {
                    let copy = if offset == 0 { 0 } else { pages.field(memory, at(frame, offset))? as u32 };
                    instruction_in(&self.layout, memory, [code, instruction], copy)
                }
            };
            let id = self.code.identify(&self.layout, &self.interpreter, memory, code)?;
            self.has_code_addresses |= !id & PythonEntry::ID_BIT;
            self.last_entry = out.len;
            out.push([id, instruction]);
            self.running_task.note_frame(frame, code, u64::from(owner == OWNED_BY_GENERATOR));
            let next_id = core::mem::replace(&mut self.callee_id, id);
            if line.is_some() {
                self.thread.set(ThreadFacts::RUNS_NUITKA);
                self.frames += 1;
                self.note_passing(frame);
                return if previous == 0 { self.reach_root() } else { Some(Step::Continue) };
            }
            if self.is_innermost > self.skips_builtins {
                self.builtins.start(Caller { frame, code, id, instruction, next_id });
            }
        }
        self.is_innermost = u64::from(per_call);
        self.frames += 1;
        self.note_passing(frame);

        if self.layout.frame_style == FrameStyle::ENTRY_FLAGS
            && pages.field(memory, at(frame, self.layout.frame_is_entry))? as u8 != 0
        {
            let outer = pages.word(memory, at(self.c_frame, self.layout.c_frame_previous))?;
            if pages.word(memory, at(outer, self.layout.c_frame_current))? == previous {
                out.push([0, self.c_frame]);
                self.running_task.note_anchor(self.c_frame, true);
                (self.c_frame, self.is_innermost) = (outer, 1);
                return if previous == 0 { self.reach_root() } else { Some(Step::Continue) };
            }
            // `throw` links a delegating generator in, with the flag left over from its last run.
            if owner != OWNED_BY_GENERATOR {
                return None;
            }
        }
        if per_call && previous == 0 {
            return self.reach_root();
        }
        // A chain that does not end at an evaluator was caught half built.
        (previous != 0).then_some(Step::Continue)
    }

    /// A cycle comes back to the frame that was noted, which changes whenever the walk has doubled.
    #[inline(always)]
    fn note_passing(&mut self, frame: u64) {
        if self.frames >= 2 * self.frames_when_passed {
            (self.passed, self.frames_when_passed) = (frame, self.frames);
        }
    }
}

/// For [`PythonEntry::instruction`], from a frame's fields. `copy` says which copy of the bytecode it runs.
#[inline(always)]
pub fn instruction_in(
    layout: &Layout,
    memory: &impl Memory,
    [code, instruction]: [u64; 2],
    copy: u32,
) -> u64 {
    let bytecode = if layout.frame_style == FrameStyle::PER_CALL {
        0
    } else if copy == 0 {
        at(code, layout.code_bytecode)
    } else {
        // The array begins with its length. If it is unreadable, only the line is lost.
        let copies = memory.word(at(code, layout.code_thread_bytecodes)).unwrap_or(0);
        memory.word(copies.wrapping_add(8 + u64::from(copy) * 8)).unwrap_or(0)
    };
    u64::from(instruction.wrapping_sub(bytecode) as u32)
}

#[inline(always)]
fn process_slot(process: u64) -> usize {
    (mix(process, 0) >> (64 - PROCESS_SLOTS.ilog2())) as usize
}

#[inline(always)]
fn at(object: u64, offset: u32) -> u64 {
    object.wrapping_add(u64::from(offset))
}
