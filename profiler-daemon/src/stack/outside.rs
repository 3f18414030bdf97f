//! Walking blocked threads from outside, with the kernel's walkers and the process's memory.

use std::fs::File;
use std::os::unix::fs::FileExt;

use foldhash::HashSet;
use profiler_common::memory::{Memory, PAGE_BYTES, PageCache};
use profiler_common::record::{CopySpan, ProcessKey, SampleHeader, Words};
use profiler_common::runtime::python::{Interpreter, Layout, PythonWalk};
use profiler_common::runtime::{Thread, Vm, VmWalk};
use profiler_common::stack::{self, Host, State};
use profiler_common::walk::WalkEnd;

use super::RawSample;
use crate::process::{PageCopies, Process, ProcessMemory, read_with_patience};
use crate::runtime::python::{CodeCatalog, Part, read_parts};

/// The most that is copied of one stack, and of those of one process at a time.
const MOST_STACK_BYTES: u64 = 8 << 20;
const MOST_BYTES: usize = 96 << 20;
/// For a stack whose end is unknown, such as a goroutine's.
const STRAY_STACK_BYTES: u64 = 256 << 10;

/// Gives each thread of one process its user stack. `None` if its memory cannot be read in time.
#[expect(clippy::vec_box, reason = "samples live in boxes")]
pub(crate) fn walk(
    mut samples: Vec<Box<RawSample>>,
    process: &Process,
    codes: &mut CodeCatalog,
    now_ns: u64,
) -> Option<Vec<Box<RawSample>>> {
    let first = samples.first()?.header;
    let file = [first.pid, first.tid]
        .into_iter()
        .filter_map(|tid| ProcessMemory::open(first.pid, tid))
        .next_back()?
        .file;
    let (python, machine) = (process.space.python_with_asyncio(), *process.machine.layout());
    let (samples, parts) = read_with_patience(first.pid, move || {
        let (mut copies, mut bytes) = (PageCopies::default(), 0);
        let mut walker = Walker::new(copies.over(&file), python, &machine);
        for sample in &mut samples {
            if bytes < MOST_BYTES {
                walker.walk(sample);
                copy_stack(sample, &file);
            }
            bytes += sample.bytes();
        }
        Some((samples, walker.parts))
    })?;
    parts.iter().for_each(|(header, part, bytes)| codes.learn(header, *part, bytes, now_ns));
    Some(samples)
}

struct Walker<'a, M> {
    memory: M,
    interpreter: Option<Interpreter>,
    vm_layout: &'a Vm,
    thread: Thread,
    python: Box<PythonWalk>,
    vm: Box<VmWalk>,
    pages: Box<PageCache>,
    header: SampleHeader,
    words: Box<Words>,
    known_code: HashSet<u64>,
    parts: Vec<Part>,
}

impl<'a, M: Memory> Walker<'a, M> {
    fn new(memory: M, python: Option<(Interpreter, Layout)>, vm_layout: &'a Vm) -> Self {
        let mut walker = Self {
            memory,
            interpreter: None,
            vm_layout,
            thread: Thread::default(),
            python: bytemuck::zeroed_box(),
            vm: bytemuck::zeroed_box(),
            pages: bytemuck::zeroed_box(),
            header: bytemuck::zeroed(),
            words: bytemuck::zeroed_box(),
            known_code: HashSet::default(),
            parts: Vec::new(),
        };
        if let Some((interpreter, layout)) = python {
            (walker.interpreter, walker.python.layout) = (Some(interpreter), layout);
        }
        walker
    }

    fn walk(&mut self, sample: &mut RawSample) {
        let (wait, start) = (sample.wait.unwrap_or_default(), sample.header.kernel_end as usize);
        self.header = SampleHeader { thread: Default::default(), code_salt: 0, ..sample.header };
        self.thread.begin(&self.header, &self.header.registers, ProcessKey(sample.header.code_salt));
        (self.thread.pointer, self.words.len) = (wait.thread_pointer, start as u64);
        stack::walk(self, |_| {});
        sample.header = self.header;
        sample.words.extend(&self.words.as_slice()[start..]);
    }
}

impl<'a, M: Memory> Host for Walker<'a, M> {
    type Memory = M;
    type Vm = &'a Vm;

    fn state(&mut self) -> State<'_, M> {
        let Self { memory, thread, python, vm, pages, header, words, .. } = self;
        State { memory, thread, python, vm, pages, header, words }
    }

    fn prepare_python(&mut self) -> Option<Interpreter> {
        self.interpreter
    }

    fn prepare_vm(&mut self) -> Option<&'a Vm> {
        Some(self.vm_layout)
    }

    fn met_python_code(&mut self, id: u64) {
        if self.known_code.insert(id) {
            self.parts.extend(read_parts(&mut self.python.code, &self.python.layout, &self.memory));
        }
    }
}

/// The daemon's own native walk goes on from this, once it has the tables.
fn copy_stack(sample: &mut RawSample, memory: &File) {
    let (header, thread_pointer) = (&mut sample.header, sample.wait.map_or(0, |wait| wait.thread_pointer));
    (header.copy, header.native_outcome) = (CopySpan::whole(header.registers.sp), WalkEnd::NeedsTable as u32);
    let start = header.copy.address_of(0);
    let len =
        [header.first_sp, thread_pointer].map(|top| top.wrapping_sub(start)).into_iter().min().unwrap_or(0);
    let len = if len > 8 * MOST_STACK_BYTES { STRAY_STACK_BYTES } else { len.min(MOST_STACK_BYTES) };
    let mut copy = vec![0u64; (len / PAGE_BYTES + 1) as usize * PAGE_BYTES as usize / 8];
    let read = memory.read_at(bytemuck::cast_slice_mut(&mut copy), start).unwrap_or(0);
    sample.words.extend(&copy[..read / 8]);
}
