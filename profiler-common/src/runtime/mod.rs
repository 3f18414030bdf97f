//! Virtual machines that generate code. Each has a walker here, which steps through that code in the native
//! stack, and may walk a stack of the machine's own as well.

pub mod guile;
pub mod hotspot;
pub mod python;
#[cfg(test)]
mod tests;

use bytemuck::{Pod, Zeroable};

use crate::memory::{Memory, PageCache};
use crate::native::{NativeWalk, Registers, Rule};
use crate::record::Words;
use crate::walk::{Step, WalkEnd};

/// No walk of a machine's own stack takes more steps.
pub const MAX_STEPS: u32 = 1 << 20;

/// One process's machine. The layouts of the others are zero.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Vm {
    /// Nonzero until the daemon has seen it start: its code cannot be walked yet.
    pub is_starting: u64,
    pub guile: guile::Layout,
    pub hotspot: hotspot::Layout,
}

impl Vm {
    pub const NONE: Self = bytemuck::zeroed();
    pub const STARTING: Self = Self { is_starting: 1, ..Self::NONE };

    /// Whether a step from `pc` reads more of the process than its stack.
    #[inline(always)]
    pub fn needs_memory_at(&self, pc: u64) -> bool {
        self.hotspot.holds(pc)
    }
}

/// A frame of a machine's, in place of a native frame's address and stack pointer. Its first word has a
/// tag of the machine's choice, in bits that no address has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct VmFrame(pub [u64; 2]);

impl VmFrame {
    const MARK: u64 = 0x10;
    const TAG_SHIFT: u32 = 59;
    const ADDRESS_BITS: u32 = 56;

    #[inline(always)]
    pub fn new(tag: u64, address: u64, detail: u64) -> Self {
        Self([
            Self::MARK << Self::TAG_SHIFT | tag << Self::ADDRESS_BITS | Self([address, 0]).address(),
            detail,
        ])
    }

    pub fn among_native(words: [u64; 2]) -> Option<Self> {
        (words[0] >> Self::TAG_SHIFT == Self::MARK).then_some(Self(words))
    }

    /// Its tag, address and detail.
    pub fn parts(self) -> (u64, u64, u64) {
        (self.0[0] >> Self::ADDRESS_BITS & 7, self.address(), self.0[1])
    }

    #[inline(always)]
    fn address(self) -> u64 {
        self.0[0] & ((1 << Self::ADDRESS_BITS) - 1)
    }
}

/// The registers that a call preserves, as `pt_regs` orders them: r15, r14, r13, r12, bp and bx.
/// An interpreter keeps its position in one. After them comes r11, which HotSpot's needs too.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Preserved(pub [u64; 8]);

impl Preserved {
    pub const COUNT: usize = 7;
    const R13: u64 = 2;
    const R12: u64 = 3;
    const BX: u64 = 5;
    const R11: u64 = 6;

    #[inline(always)]
    fn get(&self, index: u64) -> u64 {
        self.0[index as usize % 8]
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct VmWalk {
    /// At the leaf, or zeros.
    pub preserved: Preserved,
    /// Stands for the code that the last step met, which the daemon must read while the process lives. Or zero.
    pub just_met: u64,
    guile: guile::Walk,
    hotspot: hotspot::Walk,
}

/// The memory of a native walk. The stack may be a copy, while the rest is the process's own.
pub struct Memories<'a, Stack, Rest> {
    pub stack: &'a Stack,
    pub pages: &'a mut PageCache,
    pub rest: &'a Rest,
}

impl VmWalk {
    /// Before either walk.
    #[inline(always)]
    pub fn start(&mut self) {
        self.hotspot.start();
    }

    /// Begins the walk of the machine's own stack, if it has one and the thread runs it. With a nonzero
    /// `process`, the output's digest is of functions and not of their positions.
    #[inline(always)]
    pub fn start_own(
        &mut self,
        machine: &Vm,
        (registers, thread_pointer): (&Registers, u64),
        process: u64,
        memory: &impl Memory,
        out: &mut Words,
    ) -> Step {
        if machine.guile.tls_module == 0 {
            return Step::End(WalkEnd::Root);
        }
        self.just_met = registers.pc >> 12;
        let thread = (registers.pc, &self.preserved, thread_pointer);
        self.guile.start(&machine.guile, thread, process, memory, out).unwrap_or(Step::End(WalkEnd::Root))
    }

    #[inline(always)]
    pub fn step_own(&mut self, memory: &impl Memory, pages: &mut PageCache, out: &mut Words) -> Step {
        let step = self.guile.step(memory, pages, out);
        self.just_met = self.guile.position >> 12;
        step.unwrap_or(Step::End(WalkEnd::InterpreterInTransition))
    }

    /// In place of [`NativeWalk::step`], with the `rule` that it would be given.
    #[inline(always)]
    pub fn step_native(
        &mut self,
        machine: &Vm,
        (walk, mut rule): (&mut NativeWalk, Rule),
        memories: Memories<impl Memory, impl Memory>,
        out: &mut Words,
    ) -> Step {
        self.just_met = 0;
        if machine.hotspot.holds(walk.registers.pc) && !walk.is_full() {
            let preserved = |index| if walk.frames == 0 { self.preserved.get(index) } else { 0 };
            let frame = self.hotspot.step(&machine.hotspot, &mut walk.registers, preserved, memories);
            let Some((frame, has_caller)) = frame else { return Step::End(WalkEnd::InterpreterInTransition) };
            out.push(frame.0);
            (walk.frames, self.just_met) = (walk.frames + 1, hotspot::code_of(frame));
            return if has_caller { Step::Continue } else { Step::End(WalkEnd::InterpreterInTransition) };
        }
        if rule == Rule::FRAME_POINTER && machine.is_starting != 0 {
            rule = Rule::NEEDS_TABLE;
        } else if rule == Rule::FRAME_POINTER && machine.guile.tls_module != 0 {
            rule = machine.guile.rule_for_generated(walk.registers.sp, memories.stack, memories.pages);
        }
        walk.step(rule, memories.stack, memories.pages, out)
    }
}

/// Addresses from `start`, up to but not including `end`.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Span {
    pub start: u64,
    pub end: u64,
}

impl Span {
    #[inline(always)]
    pub fn holds(&self, address: u64) -> bool {
        address.wrapping_sub(self.start) < self.end.wrapping_sub(self.start)
    }
}
