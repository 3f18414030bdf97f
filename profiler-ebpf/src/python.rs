//! The Python walk, which sends each code object's names when it first meets it.

use profiler_common::maps::KNOWN_CODE_SLOTS;
use profiler_common::memory::Memory;
use profiler_common::python::MAX_STEPS;
use profiler_common::record::{CODE_PART_TAG, CodePart, CodePartHeader, MAX_CODE_PART_BYTES};
use profiler_common::walk::{Step, WalkEnd};

use crate::helpers::{LoopBody, UserMemory, entry_mut, repeat, send};
use crate::maps::{KNOWN_CODE, LAYOUTS, Scratch};
use crate::task::Task;

#[inline(always)]
pub(crate) fn walk(scratch: &mut Scratch, start_ns: u64) {
    if scratch.view.python.runtime == 0 {
        return;
    }
    let Some(layout) = LAYOUTS.get(scratch.view.python_layout) else { return };
    scratch.python.layout = *layout;
    scratch.python.interpreter = scratch.view.python;
    let process = start_ns.rotate_left(32) ^ u64::from(scratch.header.pid) << 47;
    scratch.python.start(Task::current().thread_pointer(), process);
    scratch.header.python_outcome = WalkEnd::InterpreterInTransition as u32;
    repeat::<TakeFrame>(MAX_STEPS, scratch);
}

struct TakeFrame;

impl LoopBody for TakeFrame {
    #[inline(always)]
    fn run(scratch: &mut Scratch) -> bool {
        let step = scratch.python.step(&UserMemory, &mut scratch.pages, &mut scratch.words);
        if let Step::End(end) = step {
            scratch.header.python_outcome = end as u32;
        }
        if let Some(code) = scratch.python.code.just_read() {
            introduce(scratch, code);
        }
        step == Step::Continue
    }
}

#[inline(always)]
fn introduce(scratch: &mut Scratch, code: u64) {
    // SAFETY: other CPUs store to this word too; losing that race only sends the names again.
    let Some(known) = (unsafe { entry_mut(&KNOWN_CODE, code as u32 % KNOWN_CODE_SLOTS) }) else { return };
    if *known == code {
        return;
    }
    let name = send_part(scratch, code, CodePart::Name);
    let file = send_part(scratch, code, CodePart::File);
    let lines = send_part(scratch, code, CodePart::LineTable);
    if name && file && lines {
        *known = code;
    }
}

#[inline(never)]
fn send_part(scratch: &mut Scratch, code: u64, part: CodePart) -> bool {
    let python = &mut scratch.python;
    let Some(text) = python.code.locate(&python.layout, &UserMemory, part) else { return false };
    scratch.part_header = CodePartHeader {
        tag: CODE_PART_TAG,
        part: part as u32,
        code,
        first_line: python.code.first_line(&python.layout),
        char_width: text.char_width,
    };
    let bytes = (text.bytes as usize).min(MAX_CODE_PART_BYTES);
    // SAFETY: the part follows its header in `Scratch`.
    UserMemory.read(text.address, &mut scratch.part[..bytes])
        && unsafe {
            send((&raw const scratch.part_header).cast(), (size_of::<CodePartHeader>() + bytes) as u64, false)
        }
}
