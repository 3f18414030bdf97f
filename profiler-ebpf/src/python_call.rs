//! What [`CallWalk`] needs of the maps.

use core::intrinsics::{AtomicOrdering, atomic_xadd};

use profiler_common::maps::KNOWN_CODE_SLOTS;
use profiler_common::probe::{Probe, ProbeControl, ProbeKind};
use profiler_common::record::{ProcessKey, SAMPLE_WORDS, mix};
use profiler_common::runtime::python::{CallContext, CallWalk, KnownFrame, KnownFrames};
use profiler_common::walk::{LoopBody, WalkEnd};

use crate::helpers::{UserMemory, entry_mut, lookup, repeat};
use crate::lifecycle::{current_view, start_ns};
use crate::maps::{FRAME_EPOCH, HITS, KNOWN_CODE, KNOWN_FRAMES};
use crate::python;
use crate::scratch::Scratch;
use crate::task::Task;

pub(crate) struct Known;

impl KnownFrames for Known {
    #[inline(always)]
    fn get(&self, slot: u32) -> KnownFrame {
        KNOWN_FRAMES.get(slot).copied().unwrap_or_default()
    }

    #[inline(always)]
    fn set(&self, slot: u32, frame: KnownFrame) {
        // SAFETY: other CPUs may write it too, and an entry that mixes two of them fits no frame.
        if let Some(known) = unsafe { entry_mut(&KNOWN_FRAMES, slot) } {
            *known = frame;
        }
    }
}

/// For a frame that passes a probe without being noted: the key at its address may be an earlier frame's.
#[inline(always)]
pub(crate) fn forget_all(probe: Probe) {
    if let Some(epoch) = FRAME_EPOCH.get_ptr_mut(probe.slot()) {
        // SAFETY: the pointer is to a map's value.
        unsafe { atomic_xadd::<u64, u64, { AtomicOrdering::Relaxed }>(epoch, 1) };
    }
}

/// Reads the frame that is entered, and its caller. `None` if not even the first is known. `builtin` is a [`CallContext::builtin`].
#[inline(always)]
pub(crate) fn read(
    scratch: &mut Scratch,
    probe: Probe,
    control: &ProbeControl,
    [entering, builtin]: [u64; 2],
) -> Option<()> {
    let start_ns = start_ns(probe.pid());
    scratch.view = *current_view(probe.pid(), start_ns)?;
    python::load_layout(scratch)?;
    scratch.python.interpreter = scratch.view.python;
    scratch.call.context = CallContext {
        process: ProcessKey::new(probe.pid(), start_ns).0,
        root_key: mix(mix(control.session, control.counts_builtins), control.walks_native) | 1,
        epoch: *FRAME_EPOCH.get(probe.slot())?,
        has_native: control.walks_native,
        may_be_rerun: probe.is(ProbeKind::ResumeOrRerun).into(),
        has_builtins: control.counts_builtins,
        builtin,
    };
    scratch.call.start(&mut scratch.python, Task::current().thread_pointer(), entering);
    repeat::<Step, _>(CallWalk::MAX_STEPS, scratch);
    (scratch.call.has_leaf() || scratch.call.context.builtin != 0).then_some(())
}

/// After [`read`]: fills a record that has been begun with the frames above the caller alone. False if the daemon needs a whole walk,
/// for the caller's stack or for names.
#[inline(always)]
pub(crate) fn write_innermost(scratch: &mut Scratch) -> bool {
    let (call, header) = (&scratch.call, &mut scratch.header);
    let is_named = |id: u64| KNOWN_CODE.get(id as u32 % KNOWN_CODE_SLOTS) == Some(&id);
    if scratch.view.vm != 0
        || lookup(&HITS, call.caller_key()).is_none()
        || !call.push_frames(&mut scratch.words, is_named)
    {
        return false;
    }
    let end = scratch.words.len as u32;
    (header.python_end, header.tasks_end, header.vm_end, header.native_end) = (end, end, end, end);
    (header.python_outcome, header.code_salt) = (WalkEnd::Root as u32, 0);
    (header.view_ns, header.caller_key) = (scratch.view.as_of_ns, call.caller_key());
    true
}

/// After [`read`] and a whole walk, whose output `digest` stands for: notes the keys that it shows, and gives the leaf's.
#[inline(always)]
pub(crate) fn learn(scratch: &mut Scratch, digest: u64) -> u64 {
    if scratch.call.context.has_native != 0 {
        return scratch.call.learn_from_digest(digest, &Known);
    }
    scratch.call.start_fold(&scratch.words);
    repeat::<Fold, _>(SAMPLE_WORDS as u32 / 2, scratch);
    scratch.call.learn_from_fold(&Known)
}

struct Step;

impl LoopBody<Scratch> for Step {
    #[inline(always)]
    fn run(scratch: &mut Scratch) -> bool {
        scratch.call.step(&mut scratch.python, &UserMemory, &Known)
    }
}

struct Fold;

impl LoopBody<Scratch> for Fold {
    #[inline(always)]
    fn run(scratch: &mut Scratch) -> bool {
        scratch.call.fold(&scratch.words)
    }
}
