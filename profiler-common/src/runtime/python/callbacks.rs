//! What awaits a task or a future from 3.11 to 3.13, where only its callbacks say so.

use bytemuck::{Pod, Zeroable};

use super::objects::{Prefix, is_task, name_of_type_of};
use super::{Interpreter, Layout, at};
use crate::memory::Memory;

/// Set in the address of an awaiter that is no task.
pub(super) const BARE_FUTURE: u64 = 1;
/// In the place of an awaiter.
pub const SEVERAL: u64 = u64::MAX;
/// Later ones are not looked at.
pub(super) const MOST_CALLBACKS: u32 = 4;

/// The functions that `gather`, `wait` and `shield` add have their future as the last of so many cells, or fewer.
const CELLS_TO_FUTURE: u64 = 4;
/// Of `_parent_task`, among a task group's attributes.
const PARENT_TASK_INDEX: u64 = 4;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Callbacks {
    /// Whose they are. Zero once all have been seen.
    future: u64,
    /// The first lies in the future itself, and the others in a list.
    index: u64,
}

impl Callbacks {
    #[inline(always)]
    pub(super) fn start(&mut self, future: u64) {
        (self.future, self.index) = (future, 0);
    }

    #[inline(always)]
    pub(super) fn are_left(&self) -> bool {
        self.future != 0
    }

    /// Looks at one. If it leads to an awaiter, that goes into `awaiter`, which is zero at first.
    #[inline(always)]
    pub(super) fn step(&mut self, python: (&Layout, &Interpreter), memory: &impl Memory, awaiter: &mut u64) {
        let Some(callback) = self.next(python.0, memory) else { return self.future = 0 };
        if let Some(found) = awaiter_behind(callback, self.future, python, memory) {
            *awaiter = if *awaiter == 0 || *awaiter == found { found } else { SEVERAL };
        }
    }

    #[inline(always)]
    fn next(&mut self, layout: &Layout, memory: &impl Memory) -> Option<u64> {
        let index = self.index;
        self.index += 1;
        if index == 0 {
            return memory.word(at(self.future, layout.future_first_callback()));
        }
        let list = memory.word(at(self.future, layout.future_callbacks())).filter(|list| *list != 0)?;
        let [length, items] = memory.pair(at(list, layout.object_length))?;
        (index <= length && index < MOST_CALLBACKS.into()).then_some(())?;
        // Each is a tuple of a callback and its context.
        memory.word(at(memory.word(items.wrapping_add(8 * (index - 1)))?, layout.tuple_items()))
    }
}

#[inline(always)]
fn awaiter_behind(
    callback: u64,
    future: u64,
    (layout, interpreter): (&Layout, &Interpreter),
    memory: &impl Memory,
) -> Option<u64> {
    (callback != 0).then_some(())?;
    let class = memory.word(at(callback, layout.object_type))?.wrapping_sub(interpreter.code_type);
    let is = |distance: i32| class == i64::from(distance).cast_unsigned();
    if is(interpreter.callables.python_function) {
        return Some(future_in_closure(callback, layout, memory)? | BARE_FUTURE);
    }
    // Of a builtin and of a method alike.
    let owner = memory.word(at(callback, layout.object_head() + 8))?;
    let task = if is(interpreter.callables.function) {
        (memory.word(at(owner, layout.task_awaited_future()))? == future).then_some(owner)?
    } else if is(interpreter.callables.bound_method) {
        parent_of_group(owner, layout, memory)?
    } else {
        return None;
    };
    is_task(layout, memory, task).then_some(task)
}

#[inline(always)]
fn future_in_closure(function: u64, layout: &Layout, memory: &impl Memory) -> Option<u64> {
    const GATHER: Prefix = Prefix::of(b"gather.<locals>.");
    const SHIELD: Prefix = Prefix::of(b"shield.<locals>.");
    const WAIT: Prefix = Prefix::of(b"_wait.<locals>._");
    const FUTURE: Prefix = Prefix::of(b"_asyncio.Future\0");
    const GATHERING_FUTURE: Prefix = Prefix::of(b"_GatheringFuture");
    let name = memory.pair(at(memory.word(at(function, layout.function_name()))?, layout.str_ascii_data))?;
    (GATHER.begins(name) | SHIELD.begins(name) | WAIT.begins(name)).then_some(())?;
    let cells = memory.word(at(function, layout.function_closure()))?;
    let index = memory.word(at(cells, layout.object_length))?.min(CELLS_TO_FUTURE).checked_sub(1)?;
    let cell = memory.word(at(cells, layout.tuple_items()).wrapping_add(8 * index))?;
    let future = memory.word(at(cell, layout.object_head()))?;
    let class = name_of_type_of(layout, memory, future)?;
    (FUTURE.begins(class) | GATHERING_FUTURE.begins(class)).then_some(future)
}

/// Where a group's attributes have been moved to a dictionary, it gives what is no task.
#[inline(always)]
fn parent_of_group(group: u64, layout: &Layout, memory: &impl Memory) -> Option<u64> {
    const TASK_GROUP: Prefix = Prefix::of(b"TaskGroup\0");
    TASK_GROUP.begins(name_of_type_of(layout, memory, group)?).then_some(())?;
    let values = match layout.minor_version {
        11 => memory.word(group.wrapping_sub(32))?,
        12 => memory.word(group.wrapping_sub(24)).filter(|tagged| tagged & 1 != 0)?.wrapping_add(1),
        _ => at(group, layout.object_head() + 8),
    };
    memory.word(values.wrapping_add(8 * PARENT_TASK_INDEX))
}
