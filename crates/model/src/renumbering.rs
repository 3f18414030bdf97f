//! Copying stacks out of an interner, into a profile or a file that numbers them in its own way.

use std::sync::Arc;

use crate::function::Function;
use crate::interner::{Definitions, Frame, FrameId, FunctionId, StackId};

/// Where stacks are copied to. All ids here are the sink's own.
pub trait DefinitionSink {
    fn define_function(&mut self, function: &Arc<Function>) -> FunctionId;
    fn define_frame(&mut self, frame: Frame) -> FrameId;
    fn define_call(&mut self, caller: StackId, frame: FrameId) -> StackId;
}

/// What the ids of one [`Definitions`] have become in one sink.
#[derive(Default)]
pub struct Renumbering {
    functions: Numbers,
    frames: Numbers,
    stacks: Numbers,
    /// Scratch: the stacks on the way to a root that the sink lacks, each with its leaf.
    missing: Vec<(StackId, FrameId)>,
}

impl Renumbering {
    /// Defines in `sink` as much of the stack as it lacks.
    pub fn stack(
        &mut self,
        from: &Definitions,
        mut stack: StackId,
        sink: &mut impl DefinitionSink,
    ) -> StackId {
        let mut copy = loop {
            if let Some(copy) = self.stacks.get(stack.0) {
                break StackId(copy);
            }
            let Some((caller, frame)) = from.call(stack) else { break StackId::EMPTY };
            self.missing.push((stack, frame));
            stack = caller;
        };
        while let Some((stack, frame)) = self.missing.pop() {
            let frame = self.frame(from, frame, sink);
            copy = sink.define_call(copy, frame);
            self.stacks.set(stack.0, copy.0);
        }
        copy
    }

    fn frame(&mut self, from: &Definitions, id: FrameId, sink: &mut impl DefinitionSink) -> FrameId {
        FrameId(self.frames.get(id.0).unwrap_or_else(|| {
            let frame = from.frame(id);
            let function = self.functions.get(frame.function.0).unwrap_or_else(|| {
                self.functions.set(frame.function.0, sink.define_function(from.function(frame.function)).0)
            });
            self.frames
                .set(id.0, sink.define_frame(Frame { function: FunctionId(function), ..frame.clone() }).0)
        }))
    }

    /// The sink has dropped these ids of its own, and all later ones.
    pub fn forget_from(&mut self, function: FunctionId, frame: FrameId, stack: StackId) {
        self.functions.forget_from(function.0);
        self.frames.forget_from(frame.0);
        self.stacks.forget_from(stack.0);
    }
}

/// By id, a number plus one. Zero stands for none.
#[derive(Default)]
struct Numbers(Vec<u32>);

impl Numbers {
    fn get(&self, id: u32) -> Option<u32> {
        self.0.get(id as usize)?.checked_sub(1)
    }

    fn set(&mut self, id: u32, number: u32) -> u32 {
        self.0.resize(self.0.len().max(id as usize + 1), 0);
        self.0[id as usize] = number + 1;
        number
    }

    fn forget_from(&mut self, number: u32) {
        self.0.iter_mut().filter(|each| **each > number).for_each(|each| *each = 0);
    }
}
