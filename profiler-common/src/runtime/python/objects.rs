//! Telling objects by the names of their types, where the types are not exported.

use super::{Layout, at};
use crate::memory::Memory;

/// Up to 16 bytes with which a text may begin.
#[derive(Clone, Copy)]
pub(super) struct Prefix {
    words: [u64; 2],
    masks: [u64; 2],
}

impl Prefix {
    pub(super) const fn of(text: &[u8]) -> Self {
        let (mut prefix, mut index) = (Self { words: [0; 2], masks: [0; 2] }, 0);
        while index < text.len() {
            prefix.words[index / 8] |= (text[index] as u64) << (index % 8 * 8);
            prefix.masks[index / 8] |= 0xff << (index % 8 * 8);
            index += 1;
        }
        prefix
    }

    #[inline(always)]
    pub(super) fn begins(self, [first, second]: [u64; 2]) -> bool {
        (first & self.masks[0] ^ self.words[0]) | (second & self.masks[1] ^ self.words[1]) == 0
    }
}

/// Its first 16 bytes, and whatever follows a shorter one.
#[inline(always)]
pub(super) fn type_name(layout: &Layout, memory: &impl Memory, class: u64) -> Option<[u64; 2]> {
    memory.pair(memory.word(at(class, layout.type_name()))?)
}

#[inline(always)]
pub(super) fn name_of_type_of(layout: &Layout, memory: &impl Memory, object: u64) -> Option<[u64; 2]> {
    type_name(layout, memory, memory.word(at(object, layout.object_type))?)
}

/// An asyncio task that is implemented in C, or an instance of a direct subclass.
#[inline(always)]
pub(super) fn is_task(layout: &Layout, memory: &impl Memory, object: u64) -> bool {
    const TASK: Prefix = Prefix::of(b"_asyncio.Task\0");
    let is_its_type = |class| type_name(layout, memory, class).is_some_and(|name| TASK.begins(name));
    memory.word(at(object, layout.object_type)).is_some_and(|class| {
        is_its_type(class) || memory.word(at(class, layout.type_base())).is_some_and(is_its_type)
    })
}
