//! Reading a code object that the kernel could not: a page was not resident, or a part is very long.

use foldhash::HashMap;
use profiler_common::memory::Memory;
use profiler_common::record::PythonEntry;
use profiler_common::runtime::python::{Builtin, CodeReader, Interpreter, Layout};
use profiler_model::CodeId;
use profiler_model::inspection::{CodePartBytes, ReadCode};

use crate::walk::CodeParts;

/// In one request. Further ones stay unknown.
const MAX_CODES: usize = 1024;

/// `salt` tells apart the code of different programs.
pub(super) fn read_code(
    (interpreter, layout): (&Interpreter, &Layout),
    salt: u64,
    entries: &[PythonEntry],
    memory: &impl Memory,
) -> (Vec<ReadCode>, Vec<CodePartBytes>) {
    // The frames of a process that has gone would all pass for garbage.
    if memory.word(interpreter.code_type).is_none() {
        return (vec![ReadCode::Unknown; entries.len()], Vec::new());
    }
    let (mut reader, mut parts) = (bytemuck::zeroed_box::<CodeReader>(), CodeParts::default());
    let mut read = |entry: &PythonEntry| {
        if entry.is_builtin() {
            return Builtin::of_unread_entry(memory, salt, entry).map_or(ReadCode::Unknown, |mut builtin| {
                let (id, function) = (CodeId(builtin.id), Some(builtin.function));
                let is_settled = parts.add(id, |part| builtin.locate(layout, memory, part), memory);
                ReadCode::Code { id, is_settled, function }
            });
        }
        let (address, check) = (entry.code, entry.code_check());
        // It would recall an address that it has read, and then check the last code object in its place.
        reader.start(salt);
        match reader.identify(layout, interpreter, memory, address).filter(|id| *id != address).map(CodeId) {
            None if check == 0 => ReadCode::Garbage,
            Some(id) if check == 0 || check == reader.check(layout) => {
                reader.take_fingerprint(layout, memory);
                let is_settled = parts.add(id, |part| reader.locate(layout, memory, part), memory);
                ReadCode::Code { id, is_settled, function: None }
            }
            _ => ReadCode::Unknown,
        }
    };
    let mut seen = HashMap::default();
    let codes = entries.iter().map(|entry| {
        let has_room = seen.len() < MAX_CODES;
        *seen
            .entry(entry.unread_key())
            .or_insert_with(|| if has_room { read(entry) } else { ReadCode::Unknown })
    });
    (codes.collect(), parts.parts)
}

/// Whether the process's newest interpreter has its JIT on.
pub(super) fn is_jit_on((interpreter, layout): (&Interpreter, &Layout), memory: &impl Memory) -> bool {
    let flag = || {
        let state = memory.word(interpreter.runtime.wrapping_add(layout.runtime_interpreters.into()))?;
        let word = memory.word(state.checked_add(layout.interpreter_jit.into()).filter(|_| state != 0)?)?;
        if layout.minor_version > 13 {
            return Some(word as u8 != 0);
        }
        // A pointer to an optimizer. The one that does nothing is immortal: its count is negative.
        Some(memory.word(word)? as i32 > 0)
    };
    layout.interpreter_jit != 0 && flag().unwrap_or(false)
}
