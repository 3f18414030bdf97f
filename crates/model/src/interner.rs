//! Functions, frames and stacks by number. Each is defined once, and a stack is its caller and one frame.

use std::sync::Arc;

use append_only_vec::AppendOnlyVec;
use foldhash::HashMap;

use crate::function::Function;

/// A stack here with its index, or later in a profile that is made from it.
const STACK_BYTES: usize = 48;
const FRAME_BYTES: usize = 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FunctionId(pub u32);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FrameId(pub u32);

/// A node of the tree, and so the path to it. Its number is greater than its caller's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct StackId(pub u32);

impl StackId {
    pub const EMPTY: Self = Self(0);

    pub fn index(self) -> usize {
        self.0 as usize
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Frame {
    pub function: FunctionId,
    /// Empty unless the line lies in another file than the function's.
    pub file: String,
    /// Zero if unknown.
    pub line: u32,
}

/// What an [`Interner`] has defined. It only grows, so other threads read it while it does.
#[derive(Debug, Default)]
pub struct Definitions {
    functions: AppendOnlyVec<Arc<Function>>,
    frames: AppendOnlyVec<Frame>,
    /// Of each stack but the empty one.
    calls: AppendOnlyVec<(StackId, FrameId)>,
}

impl Definitions {
    pub fn function(&self, id: FunctionId) -> &Arc<Function> {
        &self.functions[id.0 as usize]
    }

    pub fn frame(&self, id: FrameId) -> &Frame {
        &self.frames[id.0 as usize]
    }

    /// A stack's caller and its leaf. `None` for the empty stack.
    pub fn call(&self, stack: StackId) -> Option<(StackId, FrameId)> {
        Some(self.calls[stack.index().checked_sub(1)?])
    }

    pub fn leaf_to_root(&self, mut stack: StackId) -> impl Iterator<Item = FrameId> {
        std::iter::from_fn(move || {
            let (caller, frame) = self.call(stack)?;
            stack = caller;
            Some(frame)
        })
    }

    /// With the empty one.
    pub fn stack_count(&self) -> usize {
        self.calls.len() + 1
    }

    /// Roughly the memory that they take without their interner. It visits each function.
    pub fn bytes(&self) -> usize {
        let functions: usize = self.functions.iter().map(|function| function.bytes()).sum();
        functions
            + self.frames.len() * size_of::<Frame>()
            + self.calls.len() * size_of::<(StackId, FrameId)>()
    }
}

#[derive(Default)]
pub struct Interner {
    definitions: Arc<Definitions>,
    functions: HashMap<Arc<Function>, FunctionId>,
    frames: HashMap<Frame, FrameId>,
    stacks: HashMap<(StackId, FrameId), StackId>,
    bytes: usize,
}

impl Interner {
    pub fn definitions(&self) -> &Arc<Definitions> {
        &self.definitions
    }

    /// The memory that it takes, or that a profile of all its stacks would.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn function(&mut self, function: &Arc<Function>) -> FunctionId {
        *self.functions.entry(function.clone()).or_insert_with(|| {
            self.bytes += 2 * function.bytes();
            FunctionId(self.definitions.functions.push(function.clone()) as u32)
        })
    }

    pub fn frame(&mut self, frame: Frame) -> FrameId {
        *self.frames.entry(frame).or_insert_with_key(|frame| {
            self.bytes += FRAME_BYTES + 2 * frame.file.len();
            FrameId(self.definitions.frames.push(frame.clone()) as u32)
        })
    }

    /// The stack in which `caller` has called `frame`, if that is defined.
    #[inline]
    pub fn find_call(&self, caller: StackId, frame: FrameId) -> Option<StackId> {
        // A stack's new nodes are defined one after another, and the index costs a cache miss.
        let is_next = self.definitions.calls.len() > caller.index()
            && self.definitions.calls[caller.index()] == (caller, frame);
        if is_next { Some(StackId(caller.0 + 1)) } else { self.stacks.get(&(caller, frame)).copied() }
    }

    /// As [`Self::find_call`], but it defines one that is new.
    #[inline]
    pub fn call(&mut self, caller: StackId, frame: FrameId) -> StackId {
        self.find_call(caller, frame).unwrap_or_else(|| {
            let stack = StackId(self.definitions.calls.push((caller, frame)) as u32 + 1);
            // A callee that follows its caller is found without the index.
            if stack.0 != caller.0 + 1 {
                self.stacks.insert((caller, frame), stack);
            }
            self.bytes += STACK_BYTES;
            stack
        })
    }

    /// Defines here a stack of another interner's.
    pub fn copy(&mut self, from: &Definitions, stack: StackId) -> StackId {
        let frames: Vec<FrameId> = from.leaf_to_root(stack).collect();
        frames.into_iter().rfold(StackId::EMPTY, |caller, frame| {
            let frame = from.frame(frame);
            let function = self.function(from.function(frame.function));
            let frame = self.frame(Frame { function, ..frame.clone() });
            self.call(caller, frame)
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;
    use crate::function::Kind;

    fn intern(interner: &mut Interner, lines: &[u32]) -> StackId {
        let function = interner.function(&Function::new("f", "m", Kind::Native).into());
        lines.iter().fold(StackId::EMPTY, |caller, &line| {
            let frame = interner.frame(Frame { function, file: String::new(), line });
            interner.call(caller, frame)
        })
    }

    proptest! {
        #![proptest_config(profiler_testing::seeded())]

        #[test]
        fn a_stack_has_one_number_and_reads_back(stacks in vec(vec(0..3u32, 0..6), 1..30)) {
            let (mut interner, mut other) = (Interner::default(), Interner::default());
            let ids: Vec<StackId> = stacks.iter().map(|lines| intern(&mut interner, lines)).collect();
            for (lines, id) in stacks.iter().zip(ids) {
                prop_assert_eq!(intern(&mut interner, lines), id);
                let definitions = interner.definitions();
                let read = definitions.leaf_to_root(id).map(|frame| definitions.frame(frame).line);
                prop_assert!(read.eq(lines.iter().rev().copied()));
                prop_assert_eq!(other.copy(definitions, id), intern(&mut other, lines));
            }
        }
    }
}
