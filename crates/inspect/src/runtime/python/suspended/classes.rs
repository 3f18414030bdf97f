//! What an object is, as far as that matters to a chain of awaits.

use profiler_common::memory::Memory;

use super::heap::Heap;
use crate::memory::Peek;

/// No class has more bases in a row, or more members before the one that is wanted.
const MOST_BASES: usize = 32;
const MOST_MEMBERS: u64 = 16;
const MEMBER_BYTES: u64 = 40;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Class {
    /// A coroutine, or a generator of either kind.
    Generator,
    /// It has no frame, and passes each step on to the object at this offset. A Cython coroutine is one.
    Wrapper(u64),
    /// `asyncio.Task`, and its twin that is written in Python.
    Task,
    PythonTask,
    Frame,
    Other,
}

impl<M: Memory> Heap<'_, M> {
    pub(super) fn class_of(&mut self, object: u64) -> Option<Class> {
        let class = self.memory.pointer(object, self.layout.object_type.into())?;
        if let Some(known) = self.classes.get(&class) {
            return Some(*known);
        }
        let base = |class: &u64| {
            self.memory.pointer(*class, self.layout.type_base().into()).filter(|base| *base != 0)
        };
        let mut bases = std::iter::successors(Some(class), base).take(MOST_BASES);
        let name = |class| self.memory.text(self.memory.pointer(class, self.layout.type_name().into())?);
        name(class)?;
        let found = bases.find_map(|class| {
            Some(match &*name(class)? {
                "coroutine" | "generator" | "async_generator" => Class::Generator,
                "async_generator_asend"
                | "async_generator_athrow"
                | "coroutine_wrapper"
                | "anext_awaitable" => Class::Wrapper(self.layout.object_head().into()),
                "_asyncio.Task" => Class::Task,
                "Task"
                    if self.memory.pointer(class, self.layout.type_base().into()).and_then(name)?
                        == "Future" =>
                {
                    Class::PythonTask
                }
                "frame" => Class::Frame,
                name if name.starts_with("_cython_") && name.ends_with(".coroutine_wrapper") => {
                    Class::Wrapper(self.layout.object_head().into())
                }
                name if name.starts_with("_cython_") => Class::Wrapper(self.awaited_member(class)?),
                _ => return None,
            })
        });
        Some(*self.classes.entry(class).or_insert(found.unwrap_or(Class::Other)))
    }

    /// Cython moves that field from release to release, but its type says where it is.
    fn awaited_member(&self, class: u64) -> Option<u64> {
        let members = self.memory.pointer(class, self.offsets.type_members)?;
        let members = (0..MOST_MEMBERS).map_while(|index| {
            let [name, _, offset] = self.memory.get::<[u64; 3]>(members, index * MEMBER_BYTES)?;
            Some((self.memory.text(name)?, offset))
        });
        let mut awaited = members.filter(|(name, _)| ["cr_await", "gi_yieldfrom"].contains(&&**name));
        awaited.next().map(|(_, offset)| offset)
    }
}
