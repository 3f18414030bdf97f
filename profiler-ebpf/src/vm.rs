//! What the walk through a virtual machine needs of the maps.

use profiler_common::maps::KNOWN_CODE_SLOTS;
use profiler_common::record::mix;
use profiler_common::runtime::Vm;

use crate::helpers::entry_mut;
use crate::maps::{KNOWN_CODE, VMS};
use crate::scratch::Scratch;

#[inline(always)]
pub(crate) fn of(scratch: &Scratch) -> Option<&'static Vm> {
    if scratch.view.vm == 0 { None } else { VMS.get(scratch.view.vm as u32) }
}

/// Wakes the daemon for code that is new, whose names go with the process.
#[inline(always)]
pub(crate) fn announce(scratch: &mut Scratch, code: u64) {
    if code == 0 {
        return;
    }
    let code = mix(scratch.thread.process.0, code);
    // SAFETY: other CPUs store to this word too; losing that race only wakes the daemon again.
    if let Some(known) = unsafe { entry_mut(&KNOWN_CODE, code as u32 % KNOWN_CODE_SLOTS) }
        && *known != code
    {
        (*known, scratch.is_urgent) = (code, 1);
    }
}
