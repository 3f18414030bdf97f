//! The code that Guile's JIT makes for x86-64.

use crate::arch::{Preserved, Rule};
use crate::memory::{Memory, PageCache};
use crate::runtime::{Span, Thread};

/// The JIT's code runs in the frame of the trampoline that entered it, which lies in `text`, and at times has pushed a word.
#[inline(always)]
pub(crate) fn rule_for_generated(text: &Span, sp: u64, memory: &impl Memory, pages: &mut PageCache) -> Rule {
    for offset in [0, 24, 32] {
        if pages.word(memory, sp.wrapping_add(offset)).is_some_and(|word| text.holds(word)) {
            return Rule::above_sp(offset + 8);
        }
    }
    Rule::FRAME_POINTER
}

/// The frame that compiled code has popped as it returns, or zero. `scm_thread` is Guile's own for the thread.
#[inline(always)]
pub(crate) fn popped_frame(text: &Span, thread: &Thread, scm_thread: u64, memory: &impl Memory) -> u64 {
    let is_compiled = thread.preserved.get(Preserved::BX) == scm_thread && !text.holds(thread.pc);
    if is_compiled && is_returning(memory.word(thread.pc)) { thread.preserved.get(Preserved::R12) } else { 0 }
}

/// Whether the JIT's `mov r11, [r12]; push r11; ret` has begun, by the bytes at the leaf.
#[inline(always)]
fn is_returning(bytes: Option<u64>) -> bool {
    let bytes = bytes.unwrap_or(0);
    bytes & 0xff == 0xc3
        || bytes & 0xff_fff7 == 0xc3_5341
        || bytes & 0xff_fff7_ffff_ffff == 0xc3_5341_241c_8b4d
}
