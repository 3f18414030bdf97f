//! One `PyInterpreterState`: its GIL, its collector, and whether a code object can have been replaced.

use bytemuck::{Pod, Zeroable};

use super::{Interpreter, Layout, at};
use crate::memory::{Excerpt, Memory};
use crate::record::mix;

/// From 3.13 most fields that a sample needs lie within so many bytes of `next`.
const EXCERPT_BYTES: u32 = 704;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct InterpreterState {
    /// Zero until this walk has read one.
    address: u64,
    pub(super) gil: u64,
    fields: Excerpt,
}

impl InterpreterState {
    #[inline(always)]
    pub(super) fn forget(&mut self) {
        self.address = 0;
    }

    /// Reads the one at `address`, unless that was the last.
    #[inline(always)]
    pub(super) fn read(
        &mut self,
        layout: &Layout,
        [runtime, address]: [u64; 2],
        memory: &impl Memory,
    ) -> Option<()> {
        if address == self.address {
            return (address != 0).then_some(());
        }
        self.gil = if layout.runtime_gil == 0 {
            memory.word(at(address, layout.interpreter_gil))?
        } else {
            at(runtime, layout.runtime_gil)
        };
        self.address = address;
        self.fields.clear();
        if layout.interpreter_id != 0 {
            self.fields.take(memory, at(address, layout.interpreter_next), EXCERPT_BYTES);
        }
        Some(())
    }

    /// The state of the thread that holds its GIL.
    #[inline(always)]
    pub(super) fn gil_holder(&self, layout: &Layout, memory: &impl Memory) -> Option<u64> {
        let [holder, locked] = self.fields.pair(memory, at(self.gil, layout.gil_holder))?;
        (locked as u32 == 1).then_some(holder)
    }

    /// In a free-threaded build.
    #[inline(always)]
    pub(super) fn is_gil_enabled(&self, memory: &impl Memory) -> Option<bool> {
        Some(self.fields.field(memory, self.gil)? as u32 != 0)
    }

    #[inline(always)]
    pub(super) fn is_collecting(&self, layout: &Layout, runtime: u64, memory: &impl Memory) -> Option<bool> {
        let flag = if layout.runtime_collecting == 0 {
            at(self.address, layout.interpreter_collecting)
        } else {
            at(runtime, layout.runtime_collecting)
        };
        Some(self.fields.field(memory, flag)? as u32 != 0)
    }

    /// While this stands still, no code object has taken the address of another: for that one must be freed, and
    /// one made. `None` if the interpreter counts neither.
    #[inline(always)]
    pub(super) fn code_generation(
        &self,
        layout: &Layout,
        globals: &Interpreter,
        memory: &impl Memory,
    ) -> Option<u64> {
        let counter = if globals.made_code_distance != 0 {
            // All interpreters share it without a lock, so with several it can go backwards.
            let [newest, main] = memory.pair(at(globals.runtime, layout.runtime_interpreters))?;
            (newest == main).then_some(globals.runtime.wrapping_add_signed(globals.made_code_distance))?
        } else if layout.interpreter_freed_code | layout.interpreter_made_code != 0 {
            at(self.address, layout.interpreter_freed_code | layout.interpreter_made_code)
        } else {
            return None;
        };
        let count = self.fields.field(memory, counter)? as u32;
        // The count of those made stays at zero once it has wrapped.
        if count == 0 && layout.interpreter_freed_code == 0 {
            return None;
        }
        let id = match layout.interpreter_id {
            0 => 0,
            offset => self.fields.field(memory, at(self.address, offset))?,
        };
        Some(mix(mix(id, 0), count.into()))
    }
}
