//! A file's definitions so far, and what each has become in one profile.

use profiler_report::{Frame, FrameId, FunctionId, Profile, StackId, Thread};

use crate::Result;
use crate::definitions::Definitions;
use crate::error::unless_damaged;
use crate::file::HistoryFile;

#[derive(Default)]
pub(crate) struct Known {
    rows: i64,
    is_cut_short: bool,
    stored: Definitions,
    functions: Vec<Option<FunctionId>>,
    frames: Vec<Option<FrameId>>,
    stacks: Vec<Option<StackId>>,
}

impl Known {
    pub(crate) fn has(&self, row: i64) -> bool {
        row <= self.rows
    }

    /// Whether reading on may bring that row.
    pub(crate) fn lacks(&self, row: i64) -> bool {
        !self.has(row) && !self.is_cut_short
    }

    /// Gives its threads.
    pub(crate) fn read_row(&mut self, file: &HistoryFile) -> Result<Vec<Thread>> {
        let Some(new) = unless_damaged(file.definitions::<Definitions>(self.rows + 1))?.flatten() else {
            self.is_cut_short = true;
            return Ok(Vec::new());
        };
        self.rows += 1;
        self.stored.functions.extend(new.functions);
        self.stored.frames.extend(new.frames);
        self.stored.caller_distances.extend(new.caller_distances);
        self.stored.leaves.extend(new.leaves);
        self.functions.resize(self.stored.functions.len(), None);
        self.frames.resize(self.stored.frames.len(), None);
        self.stacks.resize(self.stored.leaves.len(), None);
        Ok(new.threads.into_iter().map(Thread::from).collect())
    }

    pub(crate) fn stack_count(&self) -> usize {
        self.stacks.len() + 1
    }

    /// Before it serves another profile.
    pub(crate) fn forget_profile(&mut self) {
        self.functions.fill(None);
        self.frames.fill(None);
        self.stacks.fill(None);
    }

    pub(crate) fn stack(&mut self, mut number: u32, profile: &mut Profile) -> Option<StackId> {
        let mut unknown = Vec::new();
        let mut stack = loop {
            let Some(index) = number.checked_sub(1) else { break StackId::EMPTY };
            if let Some(stack) = self.stacks.get(index as usize)? {
                break *stack;
            }
            unknown.push(index as usize);
            number = index.checked_sub(*self.stored.caller_distances.get(index as usize)?)?;
        };
        for index in unknown.into_iter().rev() {
            let leaf = self.frame(self.stored.leaves[index] as usize, profile)?;
            stack = *self.stacks[index].insert(profile.add_call(stack, leaf));
        }
        Some(stack)
    }

    fn frame(&mut self, index: usize, profile: &mut Profile) -> Option<FrameId> {
        let Self { stored, functions, frames, .. } = self;
        if let Some(frame) = frames.get(index)? {
            return Some(*frame);
        }
        let (function, file, line) = &stored.frames[index];
        let new = || profile.add_function((&stored.functions[*function as usize]).into());
        let function = *functions.get_mut(*function as usize)?.get_or_insert_with(new);
        Some(*frames[index].insert(profile.add_frame(Frame { function, file: file.clone(), line: *line })))
    }
}
