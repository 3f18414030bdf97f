//! The frames that Nuitka's compiled functions link into a thread's chain. No evaluator runs them, and they keep a
//! line in place of a position in bytecode.

use super::{FrameStyle, Layout, OWNED_BY_GENERATOR, at};
use crate::memory::{Memory, PageCache};

/// From 3.11 such a frame lies in its frame object, within so many bytes of the start. A generator's never does.
const MOST_HEAD_BYTES: u64 = 160;
/// From a frame object's type to `f_lineno`, from 3.11.
const TYPE_TO_LINE: u32 = 32;
/// `tp_itemsize` in a type, up to 3.10. It is one in Nuitka's type of frame, and a word in CPython's.
const TYPE_ITEM_SIZE: u32 = 40;

/// The line of a frame, if it is Nuitka's. `instruction` is the word at its position.
#[inline(always)]
pub(super) fn line(
    layout: &Layout,
    (frame, owner, instruction): (u64, u8, u64),
    memory: &impl Memory,
    pages: &mut PageCache,
) -> Option<u32> {
    if layout.frame_style == FrameStyle::PER_CALL {
        // It never starts, and `f_lineno` follows `f_lasti`.
        (instruction as u32 == u32::MAX).then_some(())?;
        let frame_type = pages.word(memory, at(frame, layout.object_type))?;
        return (memory.word(at(frame_type, TYPE_ITEM_SIZE))? == 1).then_some((instruction >> 32) as u32);
    }
    (owner == OWNED_BY_GENERATOR).then_some(())?;
    // `frame_obj` precedes the position, or in 3.11 the link before that.
    let next_field =
        layout.frame_instruction - if layout.frame_style == FrameStyle::ENTRY_FLAGS { 8 } else { 0 };
    let object = pages.word(memory, at(frame, next_field).wrapping_sub(8))?;
    (frame.wrapping_sub(object) <= MOST_HEAD_BYTES).then_some(())?;
    Some(memory.word(at(object, layout.object_type + TYPE_TO_LINE)).unwrap_or(0) as u32)
}
