//! The chain of coroutines in which a task is suspended. Each keeps the one that it awaits on top of its stack of values.

use profiler_common::memory::Memory;
use profiler_model::suspended::SuspendedStack;

use super::classes::Class;
use super::heap::{Heap, MOST_FRAMES, Seen};
use crate::memory::Peek;

/// The argument of a `RESUME` that follows a plain `yield` is lower.
const AFTER_YIELD_FROM: u8 = 2;

impl<M: Memory> Heap<'_, M> {
    /// `None` if it is torn, or has a cycle.
    pub(super) fn chain_from(&mut self, outermost: u64) -> Option<Seen> {
        let (mut stack, mut passed, mut object) = (SuspendedStack::default(), Vec::new(), outermost);
        while object != 0 {
            // Its innermost frames are beyond reach, and those that were read would be charged for them.
            if passed.len() == MOST_FRAMES || passed.contains(&object) {
                return None;
            }
            passed.push(object);
            object = match self.class_of(object)? {
                Class::Wrapper(offset) => self.memory.pointer(object, offset)?,
                Class::Generator => {
                    let state: i8 = self.memory.get(object, self.offsets.generator_state)?;
                    if state == self.offsets.state_executing
                        || state > self.offsets.state_executing && stack.frames.is_empty()
                    {
                        return Some(Seen::NotSuspended);
                    }
                    // One that has ended may be awaited still, for a moment.
                    (self.offsets.state_created..self.offsets.state_executing)
                        .contains(&state)
                        .then_some(())?;
                    let frame = object.wrapping_add(self.layout.coroutine_frame().into());
                    let awaited = if self.delegates(frame, state)? { self.top_of_stack(frame)? } else { 0 };
                    stack.frames.push(self.frame(frame)?);
                    awaited
                }
                _ => 0,
            };
        }
        Some(Seen::Suspended(stack))
    }

    /// Whether a frame that is not running has stopped in an `await` or a `yield from`.
    fn delegates(&self, frame: u64, state: i8) -> Option<bool> {
        if self.layout.minor_version >= 13 || state != self.offsets.state_suspended {
            return Some(state > self.offsets.state_suspended);
        }
        let instruction = self.memory.pointer(frame, self.layout.frame_instruction.into())?;
        let [_resume, argument] = self.memory.get::<[u8; 2]>(instruction, 2)?;
        Some(argument >= AFTER_YIELD_FROM)
    }

    fn top_of_stack(&self, frame: u64) -> Option<u64> {
        let end = match self.layout.minor_version {
            ..=13 => {
                let depth: u32 = self.memory.get(frame, self.offsets.frame_top)?;
                frame.wrapping_add(u64::from(self.layout.frame_locals()) + 8 * u64::from(depth))
            }
            _ => self.memory.pointer(frame, self.offsets.frame_top)?,
        };
        // From 3.15 the index of an iteration lies above it.
        let below = if self.layout.minor_version >= 15 { 16 } else { 8 };
        Some(self.memory.word(end.wrapping_sub(below))? & !7)
    }
}
