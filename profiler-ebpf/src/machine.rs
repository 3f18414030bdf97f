//! The walk of a virtual machine's own stack.

use profiler_common::maps::KNOWN_CODE_SLOTS;
use profiler_common::record::mix;
use profiler_common::runtime::{MAX_STEPS, Preserved, Vm};
use profiler_common::walk::{Step, WalkEnd};

use crate::helpers::{LoopBody, UserMemory, entry_mut, repeat};
use crate::maps::{KNOWN_CODE, MACHINES, Scratch};
use crate::task::{Task, read_preserved};

#[inline(always)]
pub(crate) fn of(scratch: &Scratch) -> Option<&'static Vm> {
    if scratch.view.machine == 0 { None } else { MACHINES.get(scratch.view.machine as u32) }
}

/// Also prepares the native walk for the machine's code.
#[inline(never)]
pub(crate) fn walk(scratch: &mut Scratch) {
    let Some(machine) = of(scratch) else { return };
    read_preserved(&mut scratch.machine.preserved.0[..Preserved::COUNT]);
    scratch.machine.start();
    let process = if scratch.header.probe == 0 { 0 } else { scratch.process | 1 << 62 };
    let thread = (&scratch.native.registers, Task::current().thread_pointer());
    let step = scratch.machine.start_own(machine, thread, process, &UserMemory, &mut scratch.words);
    scratch.header.machine_outcome = WalkEnd::Root as u32;
    if step == Step::Continue {
        announce(scratch);
        scratch.header.machine_outcome = WalkEnd::Truncated as u32;
        repeat::<TakeFrame, _>(MAX_STEPS, scratch);
    }
}

struct TakeFrame;

impl LoopBody for TakeFrame {
    #[inline(always)]
    fn run(scratch: &mut Scratch) -> bool {
        let step = scratch.machine.step_own(&UserMemory, &mut scratch.pages, &mut scratch.words);
        if let Step::End(end) = step {
            scratch.header.machine_outcome = end as u32;
        }
        announce(scratch);
        step == Step::Continue
    }
}

/// Wakes the daemon for code that is new, whose names go with the process.
#[inline(always)]
pub(crate) fn announce(scratch: &mut Scratch) {
    if scratch.machine.just_met == 0 {
        return;
    }
    let code = mix(scratch.process, scratch.machine.just_met);
    // SAFETY: other CPUs store to this word too; losing that race only wakes the daemon again.
    if let Some(known) = unsafe { entry_mut(&KNOWN_CODE, code as u32 % KNOWN_CODE_SLOTS) }
        && *known != code
    {
        (*known, scratch.is_urgent) = (code, 1);
    }
}
