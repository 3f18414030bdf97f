//! The asyncio task that a thread is running, and the chain of those that await it.

use bytemuck::{Pod, Zeroable};

use super::callbacks::{BARE_FUTURE, Callbacks, MOST_CALLBACKS, SEVERAL};
use super::objects::{Prefix, name_of_type_of};
use super::{Interpreter, LONG_SUBCLASS, Layout, UNICODE_SUBCLASS, at};
use crate::memory::Memory;
use crate::record::{SAMPLE_WORDS, Words};

/// The most tasks and futures that are followed.
pub const MAX_TASKS: u32 = 16;
const NAME_WORDS: usize = 16;
const COROUTINE: Prefix = Prefix::of(b"coroutine\0");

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

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct TaskChain {
    /// The next task or bare future to take, or zero.
    pub(super) next: u64,
    taken: u64,
    callbacks: Callbacks,
}

impl TaskChain {
    pub(super) const MAX_STEPS: u32 = MAX_TASKS * (MOST_CALLBACKS + 2);

    #[inline(always)]
    pub(super) fn start(&mut self) {
        (self.next, self.taken) = (0, 0);
        self.callbacks.start(0);
    }

    /// Names the next task in `out`, or gets closer to it. False at the end.
    #[inline(always)]
    pub(super) fn step(
        &mut self,
        python: (&Layout, &Interpreter),
        memory: &impl Memory,
        out: &mut Words,
    ) -> bool {
        self.advance(python, memory)
            .is_some_and(|task| task == 0 || push_names(python.0, task, memory, out).is_some())
    }

    /// The next task, or zero while that is being looked for. `None` at the end.
    #[inline(always)]
    fn advance(
        &mut self,
        (layout, interpreter): (&Layout, &Interpreter),
        memory: &impl Memory,
    ) -> Option<u64> {
        if self.callbacks.are_left() {
            self.callbacks.step((layout, interpreter), memory, &mut self.next);
            return Some(0);
        }
        let this = core::mem::take(&mut self.next);
        self.taken += 1;
        if this == 0 || self.taken > MAX_TASKS.into() {
            return None;
        }
        let field = |offset| memory.word(at(this, offset)).unwrap_or(0);
        let is_named = if this == SEVERAL {
            true
        } else if layout.has_unlisted_tasks() {
            self.callbacks.start(this & !BARE_FUTURE);
            this & BARE_FUTURE == 0
        } else {
            let has_one_awaiter = field(layout.task_awaited_by_is_set) as u8 == 0;
            self.next = if has_one_awaiter { field(layout.task_awaited_by) } else { SEVERAL };
            field(layout.task_is_task) as u8 == 1
        };
        Some(if is_named { this } else { 0 })
    }
}

/// The task that awaits one that is implemented in C, through any futures between them, or [`SEVERAL`].
pub fn awaiter_of(task: u64, python: (&Layout, &Interpreter), memory: &impl Memory) -> Option<u64> {
    let mut chain = TaskChain { next: task, ..TaskChain::zeroed() };
    core::iter::from_fn(|| chain.advance(python, memory)).filter(|task| *task != 0).nth(1)
}

/// `None` if there is no room.
#[inline(always)]
fn push_names(layout: &Layout, task: u64, memory: &impl Memory, out: &mut Words) -> Option<()> {
    let len = core::hint::black_box(out.len) as usize;
    (len <= SAMPLE_WORDS / 2).then_some(())?;
    let [own, coroutine]: &mut [Name; 2] =
        bytemuck::must_cast_mut(out.words[len..].first_chunk_mut::<{ 2 * NAME_WORDS }>()?);
    (own.length, own.char_width, coroutine.length, coroutine.char_width) = (0, 0, 0, 0);
    let field = |object, offset| memory.word(at(object, offset)).unwrap_or(0);
    if task == SEVERAL {
        own.char_width = Name::SEVERAL;
    } else {
        own.read(layout, memory, field(task, layout.task_name));
        let object = field(task, layout.task_coroutine);
        if name_of_type_of(layout, memory, object).is_some_and(|name| COROUTINE.begins(name)) {
            coroutine.read(layout, memory, field(object, layout.coroutine_name));
        }
    }
    out.len += 2 * NAME_WORDS as u64;
    Some(())
}
