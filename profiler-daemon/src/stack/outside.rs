//! Walking blocked threads from outside, with the kernel's walkers and the process's memory.

use std::fs::File;
use std::os::unix::fs::FileExt;

use foldhash::HashSet;
use profiler_common::memory::{Memory, PAGE_BYTES, PageCache};
use profiler_common::record::{CopySpan, Words};
use profiler_common::runtime::python::{Interpreter, Layout, MAX_STEPS, MAX_TASKS, PythonWalk};
use profiler_common::runtime::{Vm, VmWalk};
use profiler_common::walk::{Step, WalkEnd};

use super::RawSample;
use crate::process::{PageCopies, Process, ProcessMemory, read_with_patience};
use crate::runtime::python::{CodeCatalog, Part, read_parts};

/// The most that is copied of one stack, and of those of one process at a time.
const MOST_STACK_BYTES: u64 = 8 << 20;
const MOST_BYTES: usize = 96 << 20;
/// For a stack whose end is unknown, such as a goroutine's.
const STRAY_STACK_BYTES: u64 = 256 << 10;

struct Walker {
    python: Option<Box<PythonWalk>>,
    machine: (Vm, Box<VmWalk>),
    pages: Box<PageCache>,
    words: Box<Words>,
    known_code: HashSet<u64>,
    parts: Vec<Part>,
}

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
        let (mut walker, mut copies, mut bytes) = (Walker::new(python, machine), PageCopies::default(), 0);
        let memory = copies.over(&file);
        for sample in &mut samples {
            if bytes < MOST_BYTES {
                walker.walk(sample, &memory);
                copy_stack(sample, &file);
            }
            bytes += sample.bytes();
        }
        Some((samples, walker.parts))
    })?;
    parts.iter().for_each(|(header, part, bytes)| codes.learn(header, *part, bytes, now_ns));
    Some(samples)
}

impl Walker {
    fn new(python: Option<(Interpreter, Layout)>, machine: Vm) -> Self {
        let python = python.map(|(interpreter, layout)| {
            let mut walk = bytemuck::zeroed_box::<PythonWalk>();
            (walk.interpreter, walk.layout) = (interpreter, layout);
            walk
        });
        let (pages, words) = (bytemuck::zeroed_box(), bytemuck::zeroed_box());
        Self {
            python,
            machine: (machine, bytemuck::zeroed_box()),
            pages,
            words,
            known_code: HashSet::default(),
            parts: Vec::new(),
        }
    }

    fn walk(&mut self, sample: &mut RawSample, memory: &impl Memory) {
        let (Self { python, pages, words, machine: (machine, own), known_code, parts }, header) =
            (self, &mut sample.header);
        let (thread_pointer, kernel_end) =
            (sample.wait.map_or(0, |wait| wait.thread_pointer), header.kernel_end);
        let end = |words: &Words| kernel_end + words.len as u32;
        pages.clear();
        words.len = 0;
        (header.python_outcome, header.thread) = (WalkEnd::InterpreterNotKnown as u32, Default::default());
        if let Some(python) = python {
            python.start(thread_pointer, header.first_sp ^ u64::from(header.pid) << 47);
            python.read_thread_too(1);
            let outcome = (0..MAX_STEPS).find_map(|_| {
                let step = python.step(memory, pages, words);
                if python.code.just_read().is_some_and(|code| known_code.insert(code)) {
                    parts.extend(read_parts(&mut python.code, &python.layout, memory));
                }
                if let Step::End(end) = step { Some(end) } else { None }
            });
            header.python_outcome = outcome.unwrap_or(WalkEnd::InterpreterInTransition) as u32;
            (header.thread, header.code_salt) = (python.thread, python.code_salt());
        }
        header.python_end = end(words);
        if let Some(python) = python {
            (0..MAX_TASKS).take_while(|_| python.step_task(memory, words)).count();
        }
        header.tasks_end = end(words);

        let mut step = own.start_own(machine, (&header.registers, thread_pointer), 0, memory, words);
        while step == Step::Continue {
            step = own.step_own(memory, pages, words);
        }
        header.machine_outcome = if let Step::End(end) = step { end as u32 } else { WalkEnd::Root as u32 };
        (header.machine_end, header.native_end) = (end(words), end(words));
        sample.words.extend(words.as_slice());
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
