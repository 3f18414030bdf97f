//! The Python walk, which sends each code object's names when it first meets it.

use profiler_common::maps::KNOWN_CODE_SLOTS;
use profiler_common::memory::Memory;
use profiler_common::record::{CodePart, CodePartHeader, MAX_CODE_PART_BYTES};
use profiler_common::runtime::python::{MAX_STEPS, MAX_TASKS};
use profiler_common::walk::{Step, WalkEnd};

use crate::helpers::{LoopBody, UserMemory, entry_mut, repeat};
use crate::maps::{KNOWN_CODE, LAYOUTS, Scratch};
use crate::ring;
use crate::task::Task;

/// A term is a second. The daemon may forget a code object's names, and gives two seconds' notice.
const TERM_BITS: u32 = 30;

#[inline(always)]
pub(crate) fn walk(scratch: &mut Scratch, entering: u64) {
    if scratch.view.python.runtime == 0 {
        return;
    }
    // A layout never changes, and copying it takes as long as several frames.
    let index = scratch.view.python_layout;
    if scratch.layout_number != u64::from(index) + 1 {
        let Some(layout) = LAYOUTS.get(index) else { return };
        (scratch.python.layout, scratch.layout_number) = (*layout, u64::from(index) + 1);
    }
    scratch.python.interpreter = scratch.view.python;
    scratch.python.start(Task::current().thread_pointer(), scratch.process);
    scratch.python.enter(entering, scratch.native.registers.sp);
    if scratch.header.probe == 0 {
        scratch.python.read_thread_too(1 + (scratch.header.time_ns >> TERM_BITS));
    }
    scratch.header.python_outcome = WalkEnd::InterpreterInTransition as u32;
    repeat::<TakeFrame, _>(MAX_STEPS, scratch);
    scratch.header.code_salt = scratch.python.code_salt();
    scratch.header.thread = scratch.python.thread;
}

#[inline(always)]
pub(crate) fn take_tasks(scratch: &mut Scratch) {
    if scratch.view.python.runtime != 0 && scratch.python.task != 0 {
        repeat::<TakeTask, _>(MAX_TASKS, scratch);
    }
}

struct TakeTask;

impl LoopBody for TakeTask {
    #[inline(always)]
    fn run(scratch: &mut Scratch) -> bool {
        scratch.python.step_task(&UserMemory, &mut scratch.words)
    }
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
    let sent = send_part(scratch, CodePart::Name)
        | send_part(scratch, CodePart::File)
        | send_part(scratch, CodePart::LineTable);
    if sent == SENT {
        *known = code;
    } else if sent & UNREADABLE != 0 {
        scratch.python.leave_code_to_daemon(&mut scratch.words);
        scratch.is_urgent = 1;
        // Its complement is no code's id, and marks it as one that a probe has met already.
        if scratch.header.probe != 0 && *known != !code {
            (*known, scratch.has_unread_code) = (!code, 1);
        }
    } else {
        scratch.python.code.keep_for_this_walk(code);
        scratch.is_over_share = 1;
    }
}

const SENT: u32 = 0;
const UNREADABLE: u32 = 1;
const NO_ROOM: u32 = 2;

#[inline(never)]
fn send_part(scratch: &mut Scratch, part: CodePart) -> u32 {
    let python = &mut scratch.python;
    let Some(text) = python.code.locate(&python.layout, &UserMemory, part) else { return UNREADABLE };
    scratch.part_header = python.code.header(&python.layout, part, &text);
    let bytes = text.bytes as usize;
    if bytes > MAX_CODE_PART_BYTES {
        return UNREADABLE;
    }
    scratch.sent_bytes += (size_of::<CodePartHeader>() + bytes) as u64;
    if scratch.header.probe == 0 && !ring::fill().allows(scratch.sent_bytes) {
        return NO_ROOM;
    }
    // Bounded again, since 6.1 forgets the bound of a value that was put on the stack before its check.
    let bounded = || core::hint::black_box(bytes).min(MAX_CODE_PART_BYTES);
    if !UserMemory.read(text.address, &mut scratch.part[..bounded()]) {
        return UNREADABLE;
    }
    let len = (size_of::<CodePartHeader>() + bounded()) as u64;
    // SAFETY: the part follows its header in `Scratch`.
    if unsafe { ring::send((&raw const scratch.part_header).cast(), len) } { SENT } else { NO_ROOM }
}
