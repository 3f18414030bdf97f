//! Reading a code object that the kernel could not: a page was not resident, or a part is very long.

use foldhash::HashMap;
use profiler_common::memory::Memory;
use profiler_common::record::{CodePart, CodePartHeader, PythonEntry};
use profiler_common::runtime::python::{CodeReader, Interpreter, Layout};

use super::CodeCatalog;
use crate::process::ProcessMemory;

const MAX_NAME_BYTES: u64 = 256 << 10;
const MAX_LINE_TABLE_BYTES: u64 = 8 << 20;
/// So that one sample cannot keep the engine from the rings.
const MAX_CODES: usize = 64;

#[derive(Clone, Copy)]
pub(crate) enum Resolved {
    Code(u64),
    /// It is gone, or was replaced since the sample.
    Unknown,
    /// The frame never led to a code object.
    Garbage,
}

pub(crate) type Part = (CodePartHeader, CodePart, Vec<u8>);

/// Those that can be read of the code object just read.
pub(crate) fn read_parts(reader: &mut CodeReader, layout: &Layout, memory: &impl Memory) -> Vec<Part> {
    let parts = [
        (CodePart::Name, MAX_NAME_BYTES),
        (CodePart::File, MAX_NAME_BYTES),
        (CodePart::LineTable, MAX_LINE_TABLE_BYTES),
    ];
    let read = |(part, most)| {
        let text = reader.locate(layout, memory, part).filter(|text| text.bytes <= most)?;
        let mut bytes = vec![0; text.bytes as usize];
        memory.read(text.address, &mut bytes).then(|| (reader.header(layout, part, &text), part, bytes))
    };
    parts.into_iter().filter_map(read).collect()
}

/// Serves one sample.
pub(crate) struct RemoteCode<'a> {
    memory: Option<ProcessMemory>,
    interpreter: Interpreter,
    layout: &'a Layout,
    reader: Box<CodeReader>,
    resolved: HashMap<u64, Resolved>,
}

impl<'a> RemoteCode<'a> {
    /// `tids` are a thread and its leader, either of which may have exited. `process` tells apart the code of different programs.
    pub(crate) fn new(
        tids: [u32; 2],
        process: u64,
        (interpreter, layout): (Interpreter, &'a Layout),
    ) -> Self {
        let mut reader = bytemuck::zeroed_box::<CodeReader>();
        reader.start(process);
        let mut opened = tids.into_iter().filter_map(|tid| ProcessMemory::open(tids[1], tid));
        let memory = opened.find(|memory| memory.word(interpreter.code_type).is_some());
        Self { memory, interpreter, layout, reader, resolved: HashMap::default() }
    }

    pub(crate) fn resolve(
        &mut self,
        entry: &PythonEntry,
        catalog: &mut CodeCatalog,
        now_ns: u64,
    ) -> Resolved {
        if let Some(resolved) = self.resolved.get(&entry.code) {
            return *resolved;
        }
        let resolved = self.read(entry, catalog, now_ns).unwrap_or(Resolved::Unknown);
        *self.resolved.entry(entry.code).or_insert(resolved)
    }

    fn read(&mut self, entry: &PythonEntry, catalog: &mut CodeCatalog, now_ns: u64) -> Option<Resolved> {
        let (memory, layout) =
            (self.memory.as_ref().filter(|_| self.resolved.len() < MAX_CODES)?, self.layout);
        let id = self
            .reader
            .identify(layout, &self.interpreter, memory, entry.code)
            .filter(|id| *id != entry.code);
        let id = match (id, entry.code_check()) {
            (None, 0) => return Some(Resolved::Garbage),
            (id, check) => id.filter(|_| check == 0 || check == self.reader.check(layout))?,
        };
        if !catalog.is_known_to_kernel(id) {
            let parts = read_parts(&mut self.reader, layout, memory);
            parts.iter().for_each(|(header, part, bytes)| catalog.learn(header, *part, bytes, now_ns));
            let is_settled = parts.iter().any(|(_, part, _)| matches!(part, CodePart::Name))
                || self
                    .reader
                    .locate(layout, memory, CodePart::Name)
                    .is_some_and(|name| name.bytes > MAX_NAME_BYTES);
            // Or every sample would wake the daemon, which would then run between two ticks in the thread's stead.
            if is_settled {
                catalog.make_known_to_kernel(id);
            }
        }
        Some(Resolved::Code(id))
    }
}

/// Whether the process's newest interpreter has its JIT on.
pub(crate) fn is_jit_on(pid: u32, (interpreter, layout): (Interpreter, &Layout)) -> bool {
    let flag = || {
        let memory = ProcessMemory::open(pid, pid)?;
        let state = memory.word(interpreter.runtime + u64::from(layout.runtime_interpreters))?;
        let word = memory.word(state.checked_add(layout.interpreter_jit.into()).filter(|_| state != 0)?)?;
        if layout.minor_version > 13 {
            return Some(word as u8 != 0);
        }
        // A pointer to an optimizer. The one that does nothing is immortal: its count is negative.
        Some(memory.word(word)? as i32 > 0)
    };
    layout.interpreter_jit != 0 && flag().unwrap_or(false)
}
