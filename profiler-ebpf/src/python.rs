//! What the Python walk needs of the maps, and the sending of each code object's names when it is first met.

use profiler_common::maps::KNOWN_CODE_SLOTS;
use profiler_common::memory::Memory;
use profiler_common::record::{CodePart, CodePartHeader, MAX_CODE_PART_BYTES};
use profiler_common::runtime::Walker;
use profiler_common::runtime::python::PythonWalk;

use crate::helpers::{UserMemory, entry_mut};
use crate::maps::{KNOWN_CODE, LAYOUTS};
use crate::ring;
use crate::scratch::Scratch;

/// Gives the walker the process's layout. `None` if it has no Python.
#[inline(always)]
pub(crate) fn load_layout(scratch: &mut Scratch) -> Option<()> {
    PythonWalk::is_present(&scratch.view.python).then_some(())?;
    // A layout never changes.
    let index = scratch.view.python_layout;
    if scratch.layout_number != u64::from(index) + 1 {
        (scratch.python.layout, scratch.layout_number) = (*LAYOUTS.get(index)?, u64::from(index) + 1);
    }
    Some(())
}

#[inline(always)]
pub(crate) fn introduce(scratch: &mut Scratch, code: u64) {
    // SAFETY: other CPUs store to this word too; losing that race only sends the names again.
    let Some(known) = (unsafe { entry_mut(&KNOWN_CODE, code as u32 % KNOWN_CODE_SLOTS) }) else { return };
    if *known == code {
        return;
    }
    scratch.unsent_parts = SENT;
    take_fingerprint(scratch);
    send_part(scratch, CodePart::Name);
    send_part(scratch, CodePart::File);
    send_part(scratch, CodePart::LineTable);
    if scratch.unsent_parts == SENT {
        *known = code;
    } else if scratch.unsent_parts & UNREADABLE != 0 {
        scratch.python.leave_code_to_daemon(&mut scratch.words);
        scratch.is_urgent = 1;
        // Its complement is no code's id, and marks it as one that a probe has met already.
        if scratch.header.probe != 0 && *known != !code {
            (*known, scratch.has_unread_code) = (!code, 1);
        }
    } else {
        scratch.python.meet_again(code);
        scratch.is_over_share = 1;
    }
}

/// A call, for the sake of the small stack.
#[inline(never)]
fn take_fingerprint(scratch: &mut Scratch) {
    scratch.python.take_fingerprint(&UserMemory);
}

const SENT: u64 = 0;
const UNREADABLE: u64 = 1;
const NO_ROOM: u64 = 2;

/// The outcome goes through the map. Given the constants that three calls return, the verifier of 6.1 prunes the
/// path on which all succeed, and then removes the caller's code for it as dead.
#[inline(never)]
fn send_part(scratch: &mut Scratch, part: CodePart) {
    scratch.unsent_parts |= try_to_send(scratch, part);
}

#[inline(always)]
fn try_to_send(scratch: &mut Scratch, part: CodePart) -> u64 {
    let Some((header, text)) = scratch.python.locate(&UserMemory, part) else { return UNREADABLE };
    scratch.part_header = header;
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
