//! The asyncio task that a thread runs, from 3.11 to 3.13, where its state does not say.
//!
//! `_asyncio` holds the task while it resumes that task's coroutine, so its address lies on the native stack, a little
//! above the coroutine's evaluator. How far is the same each time in one build. A word counts only if it is a task
//! whose coroutine is that very one, so this holds for any event loop, and for tasks that start eagerly.

use bytemuck::{Pod, Zeroable};

use super::objects::is_task;
use super::{Layout, PROCESS_SLOTS, at, process_slot};
use crate::memory::{Memory, PageCache};

const CO_COROUTINE: u64 = 0x80;
const ROOTS: usize = 4;
const FURTHEST_BYTES: u32 = 2048;
/// Other frameworks run coroutines too. After a search in vain, so many samples go without one.
const REST_SAMPLES: u32 = 32;
/// Nothing is mapped below this.
const LOWEST_OBJECT: u64 = 1 << 16;

/// A generator's or a coroutine's frame that an evaluator was entered for, and so may be a task's.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Root {
    frame: u64,
    code: u64,
    /// Zero once it is known to be no coroutine's.
    anchor: u64,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Habit {
    /// From the anchor to where the process's last task was found.
    distance: u32,
    rest: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct TaskSearch {
    /// The last frame and its code. The frame is zero unless it is a generator's or a coroutine's.
    last: [u64; 2],
    /// Nonzero if the next root is to replace the last.
    is_in_run: u64,
    count: u64,
    /// The root that is being tried.
    index: u64,
    has_coroutine: u64,
    /// Zero while only the usual distance is tried.
    distance: u64,
    /// The innermost ones, and the outermost.
    roots: [Root; ROOTS],
    habits: [Habit; PROCESS_SLOTS],
}

impl TaskSearch {
    pub(super) const MAX_STEPS: u32 = ROOTS as u32 * (FURTHEST_BYTES / 8 + 2) + 2;

    #[inline(always)]
    pub(super) fn start(&mut self) {
        (self.last[0], self.is_in_run, self.count) = (0, 0, 0);
        (self.index, self.has_coroutine, self.distance) = (0, 0, 0);
    }

    /// For each frame from the leaf, or at least for the innermost of each evaluator and each of a generator.
    #[inline(always)]
    pub(super) fn note_frame(&mut self, frame: u64, code: u64, is_generator: u64) {
        self.last = [frame * is_generator, code];
        self.is_in_run &= is_generator;
    }

    /// For the anchor of the evaluator that the last frame has entered. In 3.11 each `await` enters one, so there
    /// a root is replaceable by its caller. Later a coroutine that a coroutine enters may be a task's that starts eagerly.
    #[inline(always)]
    pub(super) fn note_anchor(&mut self, anchor: u64, is_replaceable: bool) {
        let [frame, code] = core::mem::take(&mut self.last);
        if frame != 0 {
            self.count = (self.count + 1 - self.is_in_run).min(ROOTS as u64);
            self.roots[(self.count as usize).wrapping_sub(1) % ROOTS] = Root { frame, code, anchor };
            self.is_in_run = is_replaceable.into();
        }
    }

    #[inline(always)]
    pub(super) fn has_roots(&self) -> bool {
        self.count != 0
    }

    /// Tries one word of the stack. False at the end, when it has set `task` if there is one.
    #[inline(always)]
    pub(super) fn step(
        &mut self,
        (layout, process): (&Layout, u64),
        memory: &impl Memory,
        pages: &mut PageCache,
        task: &mut u64,
    ) -> bool {
        let habit = &mut self.habits[process_slot(process)];
        if self.index >= self.count {
            if self.distance != 0 {
                habit.rest = REST_SAMPLES;
            } else if self.has_coroutine != 0 && habit.rest != 0 {
                habit.rest -= 1;
            } else if self.has_coroutine != 0 {
                (self.index, self.distance) = (0, 8);
                return true;
            }
            return false;
        }
        let root = &mut self.roots[self.index as usize % ROOTS];
        let distance = if self.distance == 0 { habit.distance } else { self.distance as u32 };
        if self.distance == 0 {
            self.index += 1;
            if memory.word(at(root.code, layout.code_kind())).unwrap_or(0) & CO_COROUTINE == 0 {
                root.anchor = 0;
                return true;
            }
            self.has_coroutine = 1;
        } else if root.anchor == 0 || distance > FURTHEST_BYTES {
            (self.index, self.distance) = (self.index + 1, 8);
            return true;
        } else {
            self.distance += 8;
        }
        let word = pages.word(memory, at(root.anchor, distance)).unwrap_or(0);
        let coroutine = root.frame.wrapping_sub(layout.coroutine_frame().into());
        let is_found = word >= LOWEST_OBJECT
            && word.is_multiple_of(16)
            && memory.word(at(word, layout.task_coroutine)) == Some(coroutine)
            && is_task(layout, memory, word);
        if is_found {
            (*task, habit.distance) = (word, distance);
        }
        !is_found
    }
}
