//! The sampled thread's `PyThreadState`: finding it whether or not it holds the GIL, and what it says of that.

use bytemuck::{Pod, Zeroable};

use super::{Layout, at};
use crate::arch::{glibc_key_values, pthread_self};
use crate::memory::Memory;
use crate::record::ThreadFacts;

/// How many keys' values glibc keeps in the thread's descriptor.
const GLIBC_INLINE_KEYS: u64 = 32;

pub(super) enum Found {
    NotYet,
    NoThreadState,
    ThreadState(u64),
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct ThreadSearch {
    thread_pointer: u64,
    next_interpreter: u64,
    next_thread: u64,
    steps: u64,
}

impl ThreadSearch {
    pub(super) const MAX_STEPS: u32 = 4096;

    #[inline(always)]
    pub(super) fn start(&mut self, thread_pointer: u64) {
        self.thread_pointer = thread_pointer;
        self.steps = 0;
    }

    /// Tries the pthread key, then each interpreter's list of threads. `None` if a list is torn.
    #[inline(always)]
    pub(super) fn step(&mut self, layout: &Layout, runtime: u64, memory: &impl Memory) -> Option<Found> {
        self.steps += 1;
        let candidate = if self.steps == 1 {
            self.by_key(layout, runtime, memory).unwrap_or(0)
        } else if self.steps == 2 {
            // The runtime's page is not resident until the interpreter starts.
            self.next_interpreter = memory.word(at(runtime, layout.runtime_interpreters)).unwrap_or(0);
            self.next_thread = 0;
            0
        } else if self.steps > u64::from(Self::MAX_STEPS) {
            return None;
        } else if self.next_thread != 0 {
            let thread = self.next_thread;
            self.next_thread = memory.word(at(thread, layout.thread_next))?;
            thread
        } else if self.next_interpreter != 0 {
            let interpreter = self.next_interpreter;
            self.next_thread = memory.word(at(interpreter, layout.interpreter_threads))?;
            self.next_interpreter = memory.word(at(interpreter, layout.interpreter_next))?;
            0
        } else {
            return Some(Found::NoThreadState);
        };
        let is_ours = candidate != 0
            && memory.word(at(candidate, layout.thread_id)) == Some(pthread_self(self.thread_pointer));
        Some(if is_ours { Found::ThreadState(candidate) } else { Found::NotYet })
    }

    #[inline(always)]
    fn by_key(&self, layout: &Layout, runtime: u64, memory: &impl Memory) -> Option<u64> {
        if layout.runtime_thread_key == 0 {
            return None;
        }
        // A `Py_tss_t` is a flag and then the key.
        let key = memory.word(at(runtime, layout.runtime_thread_key))? >> 32;
        if key >= GLIBC_INLINE_KEYS {
            return None;
        }
        memory.word(glibc_key_values(self.thread_pointer).wrapping_add(key * 16))
    }
}

impl ThreadFacts {
    /// In `_status`.
    const ATTACHED: u64 = 1 << 4;

    #[inline(always)]
    pub(super) fn read(
        layout: &Layout,
        [runtime, interpreter, thread]: [u64; 3],
        memory: &impl Memory,
    ) -> Option<Self> {
        let mut gil = if layout.runtime_gil == 0 {
            memory.word(at(interpreter, layout.interpreter_gil))?
        } else {
            at(runtime, layout.runtime_gil)
        };
        let (mut held, mut flags) = ([0u64; 2], 0);
        let may_collect = if layout.thread_status != 0 && memory.word(gil)? as u32 == 0 {
            gil = 0;
            memory.word(at(thread, layout.thread_status))? & Self::ATTACHED != 0
        } else {
            memory.read(at(gil, layout.gil_holder), bytemuck::bytes_of_mut(&mut held));
            flags = u64::from(held[0] == thread && held[1] as u32 == 1) * Self::HOLDS_GIL;
            flags != 0
        };
        let collecting = if layout.runtime_collecting == 0 {
            at(interpreter, layout.interpreter_collecting)
        } else {
            at(runtime, layout.runtime_collecting)
        };
        if may_collect && memory.word(collecting)? as u32 != 0 {
            flags |= Self::COLLECTS;
        }
        Some(Self { gil, flags })
    }
}
