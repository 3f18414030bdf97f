//! The walker of HotSpot 17's interpreted and compiled frames, which lie in the native stack.

mod interpreter;

use bytemuck::{Pod, Zeroable};

use self::interpreter::MOST_MONITOR_BYTES;
pub use self::interpreter::{Interpreter, Phase};
use super::{Memories, Span, VmFrame};
use crate::memory::Memory;
use crate::native::Registers;

/// A `Method`, and the address of its bytecode that is running, or zero while it is entered.
pub const INTERPRETED: u64 = 0;
/// An `nmethod`, and its compile id above the offset in its code.
pub const COMPILED: u64 = 1;
/// A `CodeBlob` that is no method, or zero for the interpreter between two methods.
pub const STUB: u64 = 2;

pub const HEAPS: usize = 3;
/// Each byte of a heap's map leads up to 254 segments back.
const MOST_HOPS: u32 = 24;
const MOST_PUSHED: u64 = 4;
const STUB_WORDS: u64 = 24;
const FREE_SEGMENT: u8 = 0xff;
const HEADER_WORDS: usize = 64;

#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Heap {
    pub memory: Span,
    pub segment_map: u64,
    pub segment_bits: u64,
}

/// Offsets are in `CodeBlob` and in `nmethod`, which begins with one.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Layout {
    /// All the heaps. Empty without HotSpot.
    pub code: Span,
    pub interpreter: Interpreter,
    pub heaps: [Heap; HEAPS],
    pub block_header_bytes: u32,
    pub nmethod_bytes: u32,
    pub header_size: u32,
    pub code_begin: u32,
    pub code_end: u32,
    pub frame_size: u32,
    pub frame_complete: u32,
    pub verified_entry: u32,
    pub compile_id: u32,
    pub deopt_handler: u32,
    pub deopt_handle_handler: u32,
    pub original_pc: u32,
}

impl Layout {
    /// How much of a blob the walker reads.
    pub const HEADER_BYTES: u32 = HEADER_WORDS as u32 * 8;

    #[inline(always)]
    pub fn holds(&self, address: u64) -> bool {
        self.code.holds(address)
    }

    /// Intrinsics and slow paths push a few words below their frame, which then ends further up than `end`.
    #[inline(always)]
    fn skip_pushed<const MOST: u64>(
        &self,
        mut end: u64,
        read: &mut impl FnMut(u64) -> Option<u64>,
    ) -> Option<u64> {
        for _ in 0..=MOST {
            if self.holds(read(end.wrapping_sub(8))?) {
                return Some(end);
            }
            end = end.wrapping_add(8);
        }
        None
    }

    #[inline(always)]
    fn find_blob(&self, pc: u64, memory: &impl Memory) -> Option<u64> {
        let [first, second, third] = &self.heaps;
        let heap = if first.memory.holds(pc) {
            first
        } else if second.memory.holds(pc) {
            second
        } else {
            third
        };
        let bits = heap.segment_bits % 64;
        let mut segment = pc.wrapping_sub(heap.memory.start) >> bits;
        for _ in 0..MOST_HOPS {
            let mut back = [FREE_SEGMENT];
            if !memory.read(heap.segment_map.wrapping_add(segment), &mut back) || back[0] == FREE_SEGMENT {
                break;
            }
            if back[0] == 0 {
                let block = heap.memory.start.wrapping_add(segment << bits);
                return Some(block.wrapping_add(u64::from(self.block_header_bytes)));
            }
            segment = segment.wrapping_sub(u64::from(back[0]));
        }
        None
    }
}

/// What is the same for all frames of one method or compilation.
#[inline(always)]
pub(super) fn code_of(VmFrame([first, second]): VmFrame) -> u64 {
    first ^ second >> 32 << 32
}

/// The registers of the frame above.
struct Caller {
    pc: u64,
    sp: u64,
    bp: u64,
}

/// How much of its frame some code has on the stack.
#[derive(Clone, Copy, PartialEq)]
enum Built {
    ReturnAddress,
    AndFramePointer,
    /// All of it, and the caller's frame pointer is still in its register.
    Allocated,
    Whole,
}

/// By the bytes from the one before the leaf's instruction.
#[inline(always)]
fn built(before: u8, bytes: u64, is_in_prologue: bool) -> Built {
    const PUSH_BP: u8 = 0x55;
    const POP_BP: u8 = 0x5d;
    const RET: u8 = 0xc3;
    const VZEROUPPER: u64 = 0x77f8c5;
    /// `cmp rsp, [r15 + ...]`, then `ja`: the safepoint poll before a return.
    const POLL: u64 = 0xa73b49;
    const JA: u64 = 0x870f;
    const SAVE_BP: u64 = 0x242c_8948;
    let (first, three) = (bytes as u8, bytes & 0xff_ffff);
    let returns_after_jump =
        bytes & 0xffff == JA && ((bytes >> 48) as u8 == RET || bytes >> 48 == VZEROUPPER & 0xffff);
    if first == RET
        || three == POLL
        || returns_after_jump
        || bytes as u32 == (RET as u32) << 24 | VZEROUPPER as u32
    {
        Built::ReturnAddress
    } else if first == POP_BP {
        Built::AndFramePointer
    } else if !is_in_prologue {
        Built::Whole
    } else if bytes & 0xff3f_ffff == SAVE_BP {
        Built::Allocated
    } else if before == PUSH_BP || (matches!(before, 0xe5 | 0xec) && three & 0xff_fdff == 0xec8148) {
        // After `push rbp`, or at the `sub rsp` after `mov rbp, rsp`.
        Built::AndFramePointer
    } else {
        Built::ReturnAddress
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Walk {
    /// The last one, or zero: a recursion stays in it.
    blob: u64,
    header: [u64; HEADER_WORDS],
}

impl Walk {
    #[inline(always)]
    pub(super) fn start(&mut self) {
        self.blob = 0;
    }

    #[inline(always)]
    fn word(&self, offset: u32) -> u64 {
        self.header[offset as usize / 8 % HEADER_WORDS]
    }

    #[inline(always)]
    fn int(&self, offset: u32) -> i64 {
        i64::from((self.word(offset) >> (offset % 8 * 8)) as i32)
    }

    /// Gives the frame, and whether it has moved to the caller. `preserved` gives the leaf's registers, and
    /// zeros for any other frame. `None` if the frame cannot be told.
    #[inline(always)]
    pub(super) fn step(
        &mut self,
        layout: &Layout,
        registers: &mut Registers,
        preserved: impl Fn(u64) -> u64,
        Memories { stack, pages, rest }: Memories<impl Memory, impl Memory>,
    ) -> Option<(VmFrame, bool)> {
        let mut read = |address: u64| pages.word(stack, address);
        let (frame, Caller { pc, sp, bp }, is_java) = if layout.interpreter.code.holds(registers.pc) {
            let (frame, caller) = layout.interpreter.step(registers, preserved, &mut read)?;
            (frame, caller, true)
        } else {
            let (frame, caller) = self.step_blob(layout, registers, &mut read, rest)?;
            (frame, caller, frame.0[1] != 0)
        };
        // Only an interrupted instruction can have nothing on the stack.
        let is_rootward = sp >= registers.sp.wrapping_add(registers.returning);
        // Java is only ever called from generated code, and the stub that enters it from C++.
        if !is_rootward || pc == 0 || (is_java && !layout.holds(pc)) {
            return Some((frame, false));
        }
        (registers.pc, registers.sp, registers.bp, registers.returning) = (pc, sp, bp, 1);
        Some((frame, true))
    }

    /// Through a compiled method or a stub.
    #[inline(always)]
    fn step_blob(
        &mut self,
        layout: &Layout,
        &Registers { pc, sp, bp, returning, .. }: &Registers,
        read: &mut impl FnMut(u64) -> Option<u64>,
        rest: &impl Memory,
    ) -> Option<(VmFrame, Caller)> {
        // Where the return address ends, and where the caller's frame pointer is.
        let (mut end, mut saved_bp) = (bp.wrapping_add(16), bp);
        let code = self.enter_blob(layout, pc.wrapping_sub(returning), rest)?;
        let (frame_words, complete) = (self.int(layout.frame_size), self.int(layout.frame_complete));
        let is_method = self.int(layout.header_size) == i64::from(layout.nmethod_bytes);
        let mut how_much = Built::Whole;
        if returning == 0 {
            let is_in_prologue = if complete > 0 {
                pc < code.wrapping_add(complete as u64)
            } else {
                is_method && pc < self.word(layout.verified_entry).wrapping_add(16)
            };
            how_much = built(rest.word(pc.wrapping_sub(1))? as u8, rest.word(pc)?, is_in_prologue);
        }
        if how_much == Built::ReturnAddress {
            (end, saved_bp) = (sp.wrapping_add(8), 0);
        } else if how_much == Built::AndFramePointer {
            (end, saved_bp) = (sp.wrapping_add(16), sp);
        } else if frame_words > 0 {
            end = sp.wrapping_add(frame_words as u64 * 8);
            end = layout.skip_pushed::<MOST_PUSHED>(end, read).unwrap_or(end);
            saved_bp = if how_much == Built::Whole && frame_words > 1 { end.wrapping_sub(16) } else { 0 };
        } else if returning == 0 && bp.wrapping_sub(sp) > 8 * MOST_PUSHED {
            // Adapters and dispatch stubs have no frame, and the other stubs keep a frame pointer.
            if let Some(found) = layout.skip_pushed::<MOST_PUSHED>(sp.wrapping_add(8), read) {
                (end, saved_bp) = (found, 0);
            } else if bp.wrapping_sub(sp) > MOST_MONITOR_BYTES {
                // It has pushed the frame pointer, and uses the register for something else.
                end = layout.skip_pushed::<STUB_WORDS>(sp.wrapping_add(8 * MOST_PUSHED), read).unwrap_or(0);
                saved_bp = end.wrapping_sub(16);
            }
        }
        let frame = if is_method {
            // A deoptimised frame returns to a handler, and keeps the address that it had.
            let is_patched =
                pc == self.word(layout.deopt_handler) || pc == self.word(layout.deopt_handle_handler);
            let pc =
                if is_patched { read(sp.wrapping_add(self.int(layout.original_pc) as u64))? } else { pc };
            let offset = u64::from(pc.wrapping_sub(code) as u32);
            VmFrame::new(COMPILED, self.blob, (self.int(layout.compile_id) as u64) << 32 | offset)
        } else {
            VmFrame::new(STUB, self.blob, 0)
        };
        let pc = if end > sp { read(end.wrapping_sub(8)).unwrap_or(0) } else { 0 };
        let mut bp = if pc == 0 || saved_bp == 0 { bp } else { read(saved_bp)? };
        if layout.interpreter.code.holds(pc) && bp.wrapping_sub(end) >= MOST_MONITOR_BYTES {
            bp = interpreter::spilled_bp(sp, end, read).unwrap_or(bp);
        }
        Some((frame, Caller { pc, sp: end, bp }))
    }

    /// Reads the header of the blob at `pc`, and gives the start of its code.
    #[inline(always)]
    fn enter_blob(&mut self, layout: &Layout, pc: u64, memory: &impl Memory) -> Option<u64> {
        let holds = |this: &Self| {
            Span { start: this.word(layout.code_begin), end: this.word(layout.code_end) }.holds(pc)
        };
        if self.blob == 0 || !holds(self) {
            self.blob = layout.find_blob(pc, memory)?;
            if !memory.read(self.blob, bytemuck::must_cast_slice_mut(&mut self.header)) || !holds(self) {
                return None;
            }
        }
        Some(self.word(layout.code_begin))
    }
}
