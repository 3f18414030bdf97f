//! Whether a thread that touched a watched byte of a code object is entering that code.

use bytemuck::{Contiguous, Pod, Zeroable};

use super::thread::{Found, ThreadSearch};
use super::{
    Entered, FrameStyle, Interpreter, Layout, OWNED_BY_GENERATOR, ResumeOpcodes, SHARES_EVALUATOR, at,
};
use crate::arch::GENERAL_REGISTERS;
use crate::memory::Memory;

/// CPython 3.11's opcodes.
const POP_TOP: u8 = 1;
const YIELD_VALUE: u8 = 86;
const JUMP_BACKWARD_NO_INTERRUPT: u8 = 134;
/// In `co_flags`: a generator, or an asynchronous one.
const GENERATOR_FLAGS: u64 = 0x20 | 0x200;

/// What a thread's last trap leads one to expect, as [`Entered::preparation`].
const NOTHING: u64 = 0;
const INSTRUMENTING: u64 = 1;
/// The bits above it number the frame's copy of the bytecode.
const COUNTED: u64 = 2;

/// The byte of a code object that is watched.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Contiguous)]
#[repr(u32)]
pub enum Watched {
    /// From 3.11, the first instruction's argument. Specialising changes only the opcode, and no loop jumps back there.
    FirstBytecode,
    /// `co_consts`, which the evaluator loads for each frame that it runs. Up to 3.10 code objects may share their bytecode,
    /// and in 3.11 a generator resumes in the middle of it.
    Constants,
    /// From 3.12 `_co_instrumentation_version`, which each `RESUME` and `throw` checks. It serves for generators, and where
    /// each thread has a copy of the bytecode.
    Instrumentation,
}

impl Watched {
    /// Within the code object.
    #[inline(always)]
    pub fn offset(self, layout: &Layout) -> u64 {
        u64::from(match self {
            Self::FirstBytecode => layout.code_bytecode + 1,
            Self::Constants => layout.code_constants(),
            Self::Instrumentation => layout.code_instrumentation + 7,
        })
    }
}

/// Where a thread stands once the evaluator has read a watched field to enter the code.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Reader {
    /// Counted from `PyCode_Type`, and wrapping.
    pub start: u32,
    pub bytes: u32,
    /// Nonzero if a specialised `RESUME` that gives up reads the field again here.
    pub may_be_rerun: u32,
}

/// Those of one build. The unused ones are empty.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C, align(8))]
pub struct Readers(pub [Reader; 64]);

impl Readers {
    pub fn is_empty(&self) -> bool {
        self.0[0].bytes == 0
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    NoCall,
    Call,
    Unknown,
}

impl Verdict {
    #[inline(always)]
    fn of(is_call: bool) -> Self {
        if is_call { Self::Call } else { Self::NoCall }
    }
}

/// One trap of a watchpoint. Set the public fields, and then `start`, `step` until that ends, and `judge`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Trap {
    pub registers: [u64; GENERAL_REGISTERS],
    /// The thread's last trap, which `judge` replaces.
    pub last: Entered,
    /// After `judge`: the frame that is entered if it is not yet the thread's current one, or else zero.
    pub entering: u64,
    /// The caller's to keep a [`Verdict`] in.
    pub verdict: u64,
    code: u64,
    /// Zero if the reader is not the evaluator, and otherwise one more than [`Reader::may_be_rerun`].
    reader: u64,
    search: ThreadSearch,
    /// Nonzero unless the search was cut short.
    is_search_done: u64,
    c_frame: u64,
    /// The thread's current one, or zero.
    frame: u64,
}

impl Trap {
    pub const MAX_STEPS: u32 = ThreadSearch::MAX_STEPS + 1;

    #[inline(always)]
    pub fn start(&mut self, code: u64, thread_pointer: u64) {
        (self.code, self.reader, self.entering) = (code, 0, 0);
        (self.is_search_done, self.frame) = (0, 0);
        self.search.start(thread_pointer);
    }

    /// After `start`.
    #[inline(always)]
    pub fn find_reader(&mut self, pc: u64, interpreter: &Interpreter, readers: &Readers) {
        let place = pc.wrapping_sub(interpreter.code_type);
        // No binary is so large, so it is another's code.
        if place.wrapping_add(1 << 31) >> 32 != 0 {
            return;
        }
        if let Some(reader) =
            readers.0.iter().find(|reader| (place as u32).wrapping_sub(reader.start) < reader.bytes)
        {
            self.reader = 1 + u64::from(reader.may_be_rerun);
        }
    }

    /// Searches for the thread's current frame. True to go on.
    #[inline(always)]
    pub fn step(&mut self, layout: &Layout, interpreter: &Interpreter, memory: &impl Memory) -> bool {
        let mut step = || {
            match self.search.step(layout, interpreter.runtime, memory)? {
                Found::NotYet => return Some(false),
                Found::NoThreadState => return Some(true),
                Found::ThreadState => {}
            }
            self.frame = self.search.field(memory, layout.thread_frame)?;
            if layout.frame_style == FrameStyle::ENTRY_FLAGS
                || layout.frame_style == FrameStyle::C_FRAME_AND_SHIMS
            {
                self.c_frame = core::mem::take(&mut self.frame);
                self.frame = memory.word(at(self.c_frame, layout.c_frame_current))?;
            }
            Some(self.frame != 0)
        };
        let Some(is_done) = step() else { return false };
        self.is_search_done = is_done.into();
        !is_done
    }

    #[inline(always)]
    pub fn judge(&mut self, watched: Watched, layout: &Layout, memory: &impl Memory) -> Verdict {
        if self.frame == 0 {
            return if self.is_search_done == 0 { Verdict::Unknown } else { Verdict::NoCall };
        }
        let is_same = self.last.frame == self.frame && self.last.code == self.code;
        let expected = if is_same { self.last.preparation } else { NOTHING };
        let verdict = match watched {
            Watched::FirstBytecode => self.judge_fetch(expected, layout, memory),
            _ if !self.runs_code(self.frame, layout, memory) => Some(Verdict::NoCall),
            Watched::Constants => self.judge_load(layout, memory),
            Watched::Instrumentation => self.judge_check(expected, layout, memory),
        };
        verdict.unwrap_or(Verdict::Unknown)
    }

    #[inline(always)]
    fn judge_fetch(&mut self, expected: u64, layout: &Layout, memory: &impl Memory) -> Option<Verdict> {
        if !self.is_unstarted(self.frame, layout, memory) {
            if self.runs_code(self.frame, layout, memory) && layout.minor_version == 11 {
                self.expect(NOTHING);
            }
            self.find_entering(layout, memory);
            if self.entering == 0 {
                return Some(Verdict::NoCall);
            }
        }
        if layout.minor_version == 11 {
            // Under a tracer each instruction is fetched again. `use_tracing` begins the `_PyCFrame`.
            let is_traced = memory.word(self.c_frame)? as u8 != 0;
            let is_repeat = is_traced && expected == COUNTED;
            self.expect(if is_traced && !is_repeat { COUNTED } else { NOTHING });
            return Some(Verdict::of(!is_repeat));
        }
        // From 3.13 a frame also seems unstarted all through its first instruction.
        let ([opcode], resume) =
            (bytes(at(self.code, layout.code_bytecode), memory)?, ResumeOpcodes::of(layout.minor_version));
        if layout.minor_version == 12 || !resume.include(opcode) {
            return Some(Verdict::Call);
        }
        if self.is_in_hook(layout, memory)? {
            // A profiler in C that is told of a call may hash its code.
            return Some(Verdict::of(opcode != resume.instrumented || expected != COUNTED));
        }
        self.expect(COUNTED);
        // Outdated code is instrumented, and then fetched again.
        Some(Verdict::of(!self.is_outdated(layout, memory)?))
    }

    /// A compiler may fetch the first instruction before it has stored the thread's new frame. Both are in registers then.
    #[inline(always)]
    fn find_entering(&mut self, layout: &Layout, memory: &impl Memory) {
        let first = at(self.code, layout.code_bytecode);
        if self.registers.contains(&first) {
            let found =
                self.registers.iter().copied().find(|frame| self.is_unstarted(*frame, layout, memory));
            self.entering = found.unwrap_or(0);
        }
        if self.entering != 0 && self.is_inlined(layout, memory) {
            self.entering |= SHARES_EVALUATOR;
        }
    }

    /// Whether the frame that is entered was called from Python. In 3.11 no shim lies beneath one that was not.
    #[inline(always)]
    fn is_inlined(&self, layout: &Layout, memory: &impl Memory) -> bool {
        if layout.frame_style == FrameStyle::ENTRY_FLAGS {
            return bytes(at(self.entering, layout.frame_is_entry), memory) == Some([0]);
        }
        memory.word(at(self.entering, layout.frame_previous)) == Some(self.frame)
    }

    #[inline(always)]
    fn judge_load(&self, layout: &Layout, memory: &impl Memory) -> Option<Verdict> {
        if self.reader == 0 || layout.frame_style == FrameStyle::PER_CALL {
            return Some(Verdict::of(self.reader != 0));
        }
        // 3.11 also loads them for the frame that makes the generator, and whenever a callee returns.
        if !self.is_generator(layout, memory)? {
            return Some(Verdict::NoCall);
        }
        let [before, _, this, _, next, _, after] =
            bytes(self.instruction(layout, memory)?.wrapping_sub(2), memory)?;
        let resume = ResumeOpcodes::of(11);
        let has_yielded = (this == YIELD_VALUE) & resume.include(next);
        let is_new = (next == POP_TOP) & resume.include(after);
        // `throw` moves a frame that delegates to the end of its loop.
        let has_delegated = resume.include(before) & (this == JUMP_BACKWARD_NO_INTERRUPT);
        Some(Verdict::of(has_yielded | is_new | has_delegated))
    }

    #[inline(always)]
    fn judge_check(&mut self, expected: u64, layout: &Layout, memory: &impl Memory) -> Option<Verdict> {
        let (is_outdated, is_generator) =
            (self.is_outdated(layout, memory)?, self.is_generator(layout, memory)?);
        self.expect(if is_outdated { INSTRUMENTING } else { NOTHING });
        let [this, _, next, _, after] = bytes(self.instruction(layout, memory)?, memory)?;
        let resume = ResumeOpcodes::of(layout.minor_version);
        if self.reader == 0 {
            // A `throw`, unless the frame is being instrumented: for its `RESUME`, or because it has turned a tracer on.
            let is_suspended = resume.include(this) | resume.include(next) | resume.include(after);
            return Some(Verdict::of(
                is_generator && expected != INSTRUMENTING && (is_suspended || !is_outdated),
            ));
        }
        if is_outdated {
            // It is instrumented and then checked again, which a hook may leave out.
            let may_run_on = layout.minor_version > 12 && self.is_in_hook(layout, memory)?;
            return Some(if may_run_on { Verdict::Unknown } else { Verdict::NoCall });
        }
        if self.reader > 1 && resume.is_specialised(if resume.include(this) { this } else { next }) {
            return Some(Verdict::NoCall);
        }
        // From 3.15 the frame that makes a generator has a `RESUME` too.
        if !is_generator && memory.word(at(self.code, layout.code_kind()))? & GENERATOR_FLAGS != 0 {
            return Some(Verdict::NoCall);
        }
        // A frame that ran another thread's copy starts again in its own. The trap that is not counted then expects nothing.
        let copy = if layout.frame_bytecode_index == 0 {
            0
        } else {
            memory.word(at(self.frame, layout.frame_bytecode_index))?
        };
        let counted = COUNTED | u64::from(copy as u32) << 8;
        if expected & COUNTED != 0 && expected != counted {
            return Some(Verdict::NoCall);
        }
        self.expect(counted);
        Some(Verdict::Call)
    }

    #[inline(always)]
    fn expect(&mut self, preparation: u64) {
        self.last = Entered { frame: self.frame, code: self.code, preparation };
    }

    #[inline(always)]
    fn runs_code(&self, frame: u64, layout: &Layout, memory: &impl Memory) -> bool {
        // From 3.14 the pointer's low bits are tags.
        memory.word(at(frame, layout.frame_code)).is_some_and(|code| code & !7 == self.code)
    }

    #[inline(always)]
    fn is_unstarted(&self, frame: u64, layout: &Layout, memory: &impl Memory) -> bool {
        // Up to 3.12 a frame begins just before its bytecode.
        let start =
            at(self.code, layout.code_bytecode).wrapping_sub(if layout.minor_version <= 12 { 2 } else { 0 });
        memory.word(at(frame, layout.frame_instruction)) == Some(start)
            && self.runs_code(frame, layout, memory)
    }

    #[inline(always)]
    fn instruction(&self, layout: &Layout, memory: &impl Memory) -> Option<u64> {
        memory.word(at(self.frame, layout.frame_instruction))
    }

    #[inline(always)]
    fn is_generator(&self, layout: &Layout, memory: &impl Memory) -> Option<bool> {
        Some(bytes(at(self.frame, layout.frame_owner), memory)? == [OWNED_BY_GENERATOR])
    }

    /// Whether the thread runs a tracer, a profiler or an audit hook. From 3.13.
    #[inline(always)]
    fn is_in_hook(&self, layout: &Layout, memory: &impl Memory) -> Option<bool> {
        Some(self.search.field(memory, layout.thread_tracing())? as u32 != 0)
    }

    /// Whether the code has yet to get the instrumentation that the interpreter wants. From 3.12.
    #[inline(always)]
    fn is_outdated(&self, layout: &Layout, memory: &impl Memory) -> Option<bool> {
        let wanted = self.search.wanted_instrumentation(layout, memory)?;
        // Only the low half: versions have 32 bits, and the byte that is watched lies in the other.
        Some(u32::from_le_bytes(bytes(at(self.code, layout.code_instrumentation), memory)?) != wanted)
    }
}

#[inline(always)]
fn bytes<const N: usize>(address: u64, memory: &impl Memory) -> Option<[u8; N]> {
    let mut bytes = [0; N];
    memory.read(address, &mut bytes).then_some(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::memory::Snapshot;

    #[test]
    fn a_frame_that_is_fetched_from_before_it_is_linked_in_is_entered() {
        let layout = Layout {
            minor_version: 12,
            frame_instruction: 8,
            frame_previous: 16,
            code_bytecode: 16,
            frame_style: FrameStyle::C_FRAME_AND_SHIMS,
            ..bytemuck::zeroed()
        };
        let (code, caller, callee) = (32, 64, 80);
        let words: [u64; 9] = [0, 0, 0, 0, code, code + 40, code, code + 14, caller];
        let memory = Snapshot { address: code, bytes: bytemuck::bytes_of(&words) };
        let judge = |held: [u64; 2]| {
            let mut trap = Trap { code, frame: caller, ..bytemuck::zeroed() };
            trap.registers[3..5].copy_from_slice(&held);
            (trap.judge(Watched::FirstBytecode, &layout, &memory), trap.entering)
        };
        assert_eq!(judge([callee, code + 16]), (Verdict::Call, callee | SHARES_EVALUATOR));
        assert_eq!([judge([callee, code]), judge([caller, code + 16])], [(Verdict::NoCall, 0); 2]);
    }
}
