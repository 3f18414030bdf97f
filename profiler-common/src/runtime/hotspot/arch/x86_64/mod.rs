//! HotSpot's frames on x86-64.

mod compiled;
mod interpreter;
#[cfg(test)]
mod tests;

pub use self::interpreter::{Interpreter, Phase};
use crate::arch::Registers;

/// The registers of the frame above.
pub(in crate::runtime::hotspot) struct Caller {
    pub(in crate::runtime::hotspot) pc: u64,
    sp: u64,
    bp: u64,
}

impl Caller {
    /// Whether it lies above the frame that has these registers.
    #[inline(always)]
    pub(in crate::runtime::hotspot) fn is_rootward_of(&self, registers: &Registers) -> bool {
        // Only an interrupted instruction can have nothing on the stack.
        self.sp >= registers.sp.wrapping_add(registers.returning)
    }

    #[inline(always)]
    pub(in crate::runtime::hotspot) fn restore(self, registers: &mut Registers) {
        (registers.pc, registers.sp, registers.bp, registers.returning) = (self.pc, self.sp, self.bp, 1);
    }
}
