//! Where a greenlet is suspended. It keeps its innermost frame, and links the others around what lies on its C stack.

use profiler_common::memory::Memory;
use profiler_common::runtime::python::FrameStyle;
use profiler_model::suspended::SuspendedStack;

use super::Found;
use super::classes::Class;
use super::heap::{Heap, MOST_FRAMES, Seen};
use crate::memory::Peek;

impl<M: Memory> Heap<'_, M> {
    pub(super) fn suspended_greenlet(&mut self, greenlet: u64) -> Option<Found> {
        let stack = self.settled_stack(|heap| match heap.saved(greenlet) {
            Some([_, frame]) if frame != 0 => heap.frames_from(frame).map(Seen::Suspended),
            _ => Some(Seen::NotSuspended),
        })?;
        let labels = self.saved(greenlet).map(|[context, _]| self.labels(context)).unwrap_or_default();
        Some(Found { stack, tasks: Vec::new(), labels })
    }

    /// Its context and its top frame object. Both are zero while it runs.
    fn saved(&self, greenlet: u64) -> Option<[u64; 2]> {
        let state = self.memory.pointer(greenlet, self.offsets.greenlet_state)?;
        // Before 3.1 the state did not begin with its owner.
        let missing = if self.memory.pointer(state, 8)? == greenlet { 0 } else { 8 };
        self.memory.get(state, self.offsets.greenlet_context - missing)
    }

    /// `None` if they are torn.
    fn frames_from(&mut self, frame_object: u64) -> Option<SuspendedStack> {
        (self.class_of(frame_object)? == Class::Frame).then_some(())?;
        let mut frame = match self.layout.frame_style {
            FrameStyle::PER_CALL => frame_object,
            _ => self.memory.pointer(frame_object, self.offsets.frame_object_frame)?,
        };
        let mut frames = Vec::new();
        while frame != 0 && frames.len() < MOST_FRAMES {
            let previous = self.memory.pointer(frame, self.layout.frame_previous.into())?;
            frames.push(self.frame(std::mem::replace(&mut frame, previous))?);
        }
        frames.reverse();
        Some(SuspendedStack { frames, is_truncated: frame != 0 })
    }
}
