//! The asyncio task that a thread is running, and the chain of those that await it.

use bytemuck::{Pod, Zeroable};

use super::{LONG_SUBCLASS, Layout, UNICODE_SUBCLASS, at};
use crate::memory::Memory;
use crate::record::{SAMPLE_WORDS, Words};

/// The most tasks and futures that are followed.
pub const MAX_TASKS: u32 = 16;
const NAME_WORDS: usize = 16;
const COROUTINE: [u8; 10] = *b"coroutine\0";

/// Each task has two in the output: its own, and its coroutine's. All zeros if it is unknown.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Name {
    /// Of the whole text, in characters; or a task's number, while it has no text.
    pub length: u32,
    /// Bytes to a character, or one of the constants.
    pub char_width: u32,
    pub text: [u8; (NAME_WORDS - 1) * 8],
}

impl Name {
    pub const NUMBERED: u32 = 8;
    /// More than one task awaits the last, and the chain ends.
    pub const SEVERAL: u32 = 9;

    #[inline(always)]
    fn read(&mut self, layout: &Layout, memory: &impl Memory, object: u64) -> Option<()> {
        let flags = memory.word(at(memory.word(at(object, layout.object_type))?, layout.type_flags()))?;
        let length = at(object, layout.object_length);
        if flags & LONG_SUBCLASS != 0 {
            (self.length, self.char_width) = (memory.word(length.wrapping_add(8))? as u32, Self::NUMBERED);
        } else if flags & UNICODE_SUBCLASS != 0 {
            let text = super::code::str_contents(
                layout,
                object,
                memory.word(length)?,
                memory.word(at(object, layout.str_state))?,
            )?;
            let bytes = (core::hint::black_box(text.bytes) as usize).min(self.text.len());
            memory.read(text.address, self.text.get_mut(..bytes)?).then_some(())?;
            (self.length, self.char_width) = (memory.word(length)? as u32, text.char_width.into());
        }
        Some(())
    }
}

/// Takes `task`, which may be a bare future, and moves it to what awaits that. False at the end.
#[inline(always)]
pub(super) fn step(layout: &Layout, task: &mut u64, memory: &impl Memory, out: &mut Words) -> bool {
    let (this, len) = (core::mem::take(task), core::hint::black_box(out.len) as usize);
    if this == 0 || len > SAMPLE_WORDS / 2 {
        return false;
    }
    let [own, coroutine]: &mut [Name; 2] =
        bytemuck::must_cast_mut(match out.words[len..].first_chunk_mut::<{ 2 * NAME_WORDS }>() {
            Some(words) => words,
            None => return false,
        });
    (own.length, own.char_width, coroutine.length, coroutine.char_width) = (0, 0, 0, 0);
    let field = |offset| memory.word(at(this, offset)).unwrap_or(0);
    if this == u64::MAX {
        own.char_width = Name::SEVERAL;
    } else {
        *task = if field(layout.task_awaited_by_is_set) as u8 == 0 {
            field(layout.task_awaited_by)
        } else {
            u64::MAX
        };
        if field(layout.task_is_task) as u8 != 1 {
            return true;
        }
        own.read(layout, memory, field(layout.task_name));
        let (object, mut type_name) = (field(layout.task_coroutine), [0u8; 16]);
        let name = memory
            .word(at(object, layout.object_type))
            .and_then(|class| memory.word(at(class, layout.type_name())));
        memory.read(name.unwrap_or(0), &mut type_name[..COROUTINE.len()]);
        if bytemuck::must_cast::<_, [u64; 2]>(type_name)
            == [u64::from_le_bytes(*b"coroutin"), u64::from(b'e')]
        {
            coroutine.read(layout, memory, memory.word(at(object, layout.coroutine_name)).unwrap_or(0));
        }
    }
    out.len += 2 * NAME_WORDS as u64;
    true
}
