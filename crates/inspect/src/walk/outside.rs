//! Walking blocked threads from outside, with the kernel's walkers and the process's memory.

use std::fs::File;
use std::os::unix::fs::FileExt;

use profiler_common::memory::{Memory, PAGE_BYTES, PageCache};
use profiler_common::record::{CopySpan, Words};
use profiler_common::runtime::python::{MAX_STEPS, MAX_TASKS, PythonWalk};
use profiler_common::runtime::{Vm, VmWalk};
use profiler_common::walk::{Step, WalkEnd};
use profiler_model::CodeId;
use profiler_model::inspection::CodePartBytes;
use profiler_model::record::RawSample;
use profiler_model::runtime::{Instance, Walker};

use super::CodeParts;
use crate::memory::PageCopies;

/// The most that is copied of one stack, and for one reply.
const MOST_STACK_BYTES: u64 = 8 << 20;
const MOST_BYTES: usize = 32 << 20;
/// For a stack whose end is unknown, such as a goroutine's.
const STRAY_STACK_BYTES: u64 = 256 << 10;

struct ThreadWalker {
    interpreter: Option<Box<PythonWalk>>,
    vm: Vm,
    vm_walk: Box<VmWalk>,
    pages: Box<PageCache>,
    words: Box<Words>,
    code: CodeParts,
}

/// Gives threads of one process their user stacks, until the reply is full. Each comes with its thread pointer.
pub(crate) fn walk_threads(
    instances: &[Instance],
    threads: Vec<(RawSample, u64)>,
    file: &File,
) -> (Vec<RawSample>, Vec<CodePartBytes>) {
    let (mut walker, mut copies) = (ThreadWalker::new(instances), PageCopies::default());
    let (memory, mut samples, mut bytes) = (copies.over(file), Vec::new(), 0);
    for (mut sample, thread_pointer) in threads {
        if bytes >= MOST_BYTES || walker.code.is_full() {
            break;
        }
        walker.walk(&mut sample, thread_pointer, &memory);
        copy_stack(&mut sample, thread_pointer, file);
        bytes += sample.bytes();
        samples.push(sample);
    }
    (samples, walker.code.parts)
}

impl ThreadWalker {
    fn new(instances: &[Instance]) -> Self {
        let mut walker = Self {
            interpreter: None,
            vm: Vm::NONE,
            vm_walk: bytemuck::zeroed_box(),
            pages: bytemuck::zeroed_box(),
            words: bytemuck::zeroed_box(),
            code: CodeParts::default(),
        };
        for instance in instances {
            match instance.walker {
                Walker::Interpreter(interpreter, layout) => {
                    let walk = walker.interpreter.insert(bytemuck::zeroed_box());
                    (walk.interpreter, walk.layout) = (interpreter, layout);
                }
                Walker::Vm(vm) => walker.vm = vm,
            }
        }
        walker
    }

    fn walk(&mut self, sample: &mut RawSample, thread_pointer: u64, memory: &impl Memory) {
        let (Self { interpreter, vm, vm_walk, pages, words, code }, header) = (self, &mut sample.header);
        let kernel_end = header.kernel_end;
        let end = |words: &Words| kernel_end + words.len as u32;
        pages.clear();
        words.len = 0;
        (header.python_outcome, header.thread) = (WalkEnd::InterpreterNotKnown as u32, Default::default());
        if let Some(walk) = interpreter {
            walk.start(thread_pointer, header.first_sp ^ u64::from(header.pid) << 47);
            walk.read_thread_too(1);
            let outcome = (0..MAX_STEPS).find_map(|_| {
                let step = walk.step(memory, pages, words);
                if let Some(id) = walk.code.just_read() {
                    code.add(CodeId(id), &mut walk.code, &walk.layout, memory);
                }
                if let Step::End(end) = step { Some(end) } else { None }
            });
            header.python_outcome = outcome.unwrap_or(WalkEnd::InterpreterInTransition) as u32;
            (header.thread, header.code_salt) = (walk.thread, walk.code_salt());
        }
        header.python_end = end(words);
        if let Some(walk) = interpreter {
            (0..MAX_TASKS).take_while(|_| walk.step_task(memory, words)).count();
        }
        header.tasks_end = end(words);

        let mut step = vm_walk.start_own(vm, (&header.registers, thread_pointer), 0, memory, words);
        while step == Step::Continue {
            step = vm_walk.step_own(memory, pages, words);
        }
        header.machine_outcome = if let Step::End(end) = step { end as u32 } else { WalkEnd::Root as u32 };
        (header.machine_end, header.native_end) = (end(words), end(words));
        sample.words.extend(words.as_slice());
    }
}

/// The pipeline's native walk goes on from this, once it has the tables.
fn copy_stack(sample: &mut RawSample, thread_pointer: u64, memory: &File) {
    let header = &mut sample.header;
    (header.copy, header.native_outcome) = (CopySpan::whole(header.registers.sp), WalkEnd::NeedsTable as u32);
    let start = header.copy.address_of(0);
    let len =
        [header.first_sp, thread_pointer].map(|top| top.wrapping_sub(start)).into_iter().min().unwrap_or(0);
    let len = if len > 8 * MOST_STACK_BYTES { STRAY_STACK_BYTES } else { len.min(MOST_STACK_BYTES) };
    let mut copy = vec![0u64; (len / PAGE_BYTES + 1) as usize * PAGE_BYTES as usize / 8];
    let read = memory.read_at(bytemuck::cast_slice_mut(&mut copy), start).unwrap_or(0);
    sample.words.extend(&copy[..read / 8]);
}
