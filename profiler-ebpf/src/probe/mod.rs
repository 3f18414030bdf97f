//! The uprobe program. A hit is counted under its whole stack, from which the daemon derives calls,
//! primitive calls and callers. No return is probed, so no exception or switch of stacks can confuse it.

mod watch;

use core::intrinsics::{AtomicOrdering, atomic_xadd, atomic_xchg};
use core::mem::offset_of;

use aya_ebpf::EbpfContext;
use aya_ebpf::bindings::BPF_NOEXIST;
use aya_ebpf::helpers::generated as bpf;
use aya_ebpf::macros::{raw_tracepoint, uprobe};
use aya_ebpf::programs::{ProbeContext, RawTracePointContext};
use profiler_common::maps::{SESSION_SLOTS, choice_key};
use profiler_common::probe::{HOLD_SIGNAL, Probe, ProbeControl, ProbeCounters, ProbeKind, StopCause};
use profiler_common::record::mix;
use profiler_common::runtime::python::Entered;
use profiler_common::walk::WalkEnd;

use crate::helpers::{entry_mut, kernel_field, lookup, now_ns};
use crate::maps::{
    CHOSEN, ENTERED, ENTERED_SLOTS, HITS, PROBE_CONTROL, PROBE_COUNTERS, PROBE_LEASES, PROBE_STOPS,
    PROBES_AT_ONCE, offset,
};
use crate::python_call::{self, Known};
use crate::scratch::{PROBE_SCRATCH, Scratch};
use crate::task::{Task, current_ids};
use crate::{arch, ring, stack};

const MOST_SCRATCH: u32 = 32;
/// With the ring buffer this full, a held process waits for the daemon.
const HOLD_EIGHTHS: u64 = 4;
/// `__TASK_TRACED`
const STOPPED_FOR_TRACER: u32 = 8;

/// Ends the sessions that probe a thread which stops for a tracer. A debugger waits for that stop
/// before it reads or plants anything.
#[raw_tracepoint(tracepoint = "sched_switch")]
pub(crate) fn on_tracer(context: RawTracePointContext) -> u32 {
    let task = Task(context.arg(1));
    if kernel_field::<u32>(task.0, offset!(task_state)) & STOPPED_FOR_TRACER != 0 {
        let pid = task.leader().id();
        for slot in 0..SESSION_SLOTS {
            stop_for_tracer(pid, slot);
        }
    }
    0
}

#[inline(always)]
fn stop_for_tracer(pid: u32, slot: u32) -> Option<()> {
    let lease = PROBE_LEASES.get(slot).filter(|lease| lease.ends_at_tracer != 0)?;
    let session = *lookup(&CHOSEN, choice_key(pid, slot)).filter(|chosen| **chosen == lease.session)?;
    // SAFETY: whoever writes it at the same time ends the same session.
    unsafe {
        let stop = entry_mut(&PROBE_STOPS, slot).filter(|stop| stop.session != session)?;
        (&raw mut stop.cause).write_volatile(StopCause::Tracer as u64);
        (&raw mut stop.ns).write_volatile(now_ns());
        (&raw mut stop.session).write_volatile(session);
    }
    Some(())
}

#[uprobe]
pub(crate) fn on_probe(context: ProbeContext) -> u32 {
    hit(&context);
    0
}

#[inline(always)]
fn hit(context: &ProbeContext) -> Option<()> {
    // SAFETY: the helper only reads the program's own context.
    let probe = Probe(unsafe { bpf::bpf_get_attach_cookie(context.as_ptr()) });
    let [first, second, third] = arch::probed_arguments(context);
    if probe.is(ProbeKind::Throw) && third as u32 == 0 {
        return None;
    }
    if probe.is(ProbeKind::NewCode) {
        return watch::on_new_code(probe);
    }
    let control = control_of(probe)?;
    if probe.is(ProbeKind::Hold) {
        if !hold() {
            increment(counter_of(probe, offset_of!(ProbeCounters, missed_holds))?);
        }
        return None;
    }
    let is_second = probe.is(ProbeKind::EvaluateSecond) || probe.is(ProbeKind::Throw);
    let entering = if probe.is(ProbeKind::EvaluateFirst) { first } else { second * u64::from(is_second) };

    // That frame is not linked in yet, so it cannot be noted.
    if probe.is(ProbeKind::Throw) {
        python_call::forget_all(probe);
    }
    let builtin = arch::probed_pc(context).wrapping_sub(probe.builtin_distance())
        * u64::from(probe.is(ProbeKind::Builtin));
    account_for_call(probe, control, |scratch| count(scratch, probe, control, [entering, builtin]))
}

/// `None` unless the probe's session counts, and the current process is its own.
#[inline(always)]
fn control_of(probe: Probe) -> Option<&'static ProbeControl> {
    PROBE_CONTROL.get(probe.slot()).filter(|control| is_live(probe, control.session))
}

#[inline(always)]
fn is_live(probe: Probe, session: u64) -> bool {
    probe.belongs_to(session, current_ids().0)
        && PROBE_STOPS.get(probe.slot()).is_some_and(|stop| stop.session != session)
}

/// As [`account_for`], and then holds the thread if the daemon must catch up.
#[inline(always)]
fn account_for_call(
    probe: Probe,
    control: &ProbeControl,
    count: impl FnOnce(&mut Scratch) -> bool,
) -> Option<()> {
    account_for(probe, |scratch| {
        scratch.has_unread_code = 0;
        let is_accounted_for = count(scratch);
        // Unread code may be freed the moment that this call returns. A trace would rather have a gap than wait.
        let is_far_behind = || control.sends_every_hit == 0 && ring::fill().reaches(HOLD_EIGHTHS);
        if control.is_held != 0 && (scratch.has_unread_code != 0 || is_far_behind()) {
            hold();
        }
        is_accounted_for
    })
}

/// Lends scratch memory to `take`, which returns false if the hit is lost.
#[inline(always)]
fn account_for(probe: Probe, take: impl FnOnce(&mut Scratch) -> bool) -> Option<()> {
    let scratch = claim_scratch();
    if scratch.is_none() && probe.enters_python() {
        python_call::forget_all(probe);
    }
    let is_accounted_for = scratch.is_some_and(|scratch| {
        let is_accounted_for = take(scratch);
        // SAFETY: a valid reference. Volatile, so that it stays after the work above.
        unsafe { (&raw mut scratch.claimed).write_volatile(0) };
        is_accounted_for
    });
    if !is_accounted_for {
        increment(counter_of(probe, offset_of!(ProbeCounters, lost_hits))?);
    }
    Some(())
}

/// False if the thread cannot be stopped.
#[inline(always)]
fn hold() -> bool {
    // SAFETY: the helper takes only a number.
    !Task::current().blocks(HOLD_SIGNAL) && unsafe { bpf::bpf_send_signal_thread(HOLD_SIGNAL as u32) } == 0
}

/// A probe can be interrupted by the timer and preempted by another probe, so its CPU's will not do.
#[inline(always)]
fn claim_scratch() -> Option<&'static mut Scratch> {
    let len = PROBES_AT_ONCE.load();
    // SAFETY: the helper takes no arguments.
    let cpu = unsafe { bpf::bpf_get_smp_processor_id() };
    for attempt in 0..MOST_SCRATCH {
        let scratch = PROBE_SCRATCH.get_ptr_mut((cpu + attempt).checked_rem(len)?)?;
        // SAFETY: whoever turns the flag from zero has the entry to itself.
        unsafe {
            if atomic_xchg::<u64, { AtomicOrdering::SeqCst }>(&raw mut (*scratch).claimed, 1) == 0 {
                return Some(&mut *scratch);
            }
        }
    }
    None
}

#[inline(always)]
fn counter_of(probe: Probe, field: usize) -> Option<*mut u64> {
    Some(PROBE_COUNTERS.get_ptr_mut(probe.slot())?.wrapping_byte_add(field).cast())
}

#[inline(always)]
fn increment(counter: *mut u64) {
    // SAFETY: the pointer is to a map's value.
    unsafe { atomic_xadd::<u64, u64, { AtomicOrdering::Relaxed }>(counter, 1) };
}

/// False if the hit is lost.
#[inline(always)]
fn count(scratch: &mut Scratch, probe: Probe, control: &ProbeControl, [entering, builtin]: [u64; 2]) -> bool {
    scratch.call.forget_leaf();
    if probe.enters_python() || probe.is(ProbeKind::Builtin) {
        if python_call::read(scratch, probe, control, [entering, builtin]).is_some() {
            let key = scratch.call.note_leaf(&Known);
            if probe.is(ProbeKind::Builtin) {
                if scratch.call.is_in_doubt != 0 {
                    doubt_builtin(probe);
                }
                if scratch.call.is_no_call != 0 {
                    return true;
                }
            } else if probe.is(ProbeKind::Thrown) {
                // Only a generator can be thrown into, so the site would be one that comes before its frame is linked in.
                if scratch.call.is_generator == 0 {
                    return false;
                }
            } else if entering == 0 && (is_repeat(scratch, probe) || scratch.call.is_no_call != 0) {
                return true;
            }
            if let Some(key) = key.filter(|_| control.sends_every_hit == 0) {
                if count_again(key) {
                    return true;
                }
                begin(scratch, probe, control);
                if python_call::write_innermost(scratch) {
                    scratch.header.stack_key = key;
                    return send(scratch);
                }
            }
        } else if probe.is(ProbeKind::Builtin) {
            doubt_builtin(probe);
            return true;
        } else {
            python_call::forget_all(probe);
        }
    }
    count_by_walk(scratch, probe, control, entering)
}

#[inline(always)]
fn doubt_builtin(probe: Probe) {
    if let Some(counter) = counter_of(probe, offset_of!(ProbeCounters, doubtful_builtins)) {
        increment(counter);
    }
}

/// False if the stack with this key has not been sent.
#[inline(always)]
fn count_again(key: u64) -> bool {
    HITS.get_ptr_mut(key).map(increment).is_some()
}

/// False if the hit is lost.
#[inline(always)]
fn count_by_walk(scratch: &mut Scratch, probe: Probe, control: &ProbeControl, entering: u64) -> bool {
    begin(scratch, probe, control);
    if !probe.is(ProbeKind::Operation) {
        stack::walk(scratch, entering, control.walks_native != 0);
    }
    // The daemon has yet to finish an urgent stack, so its digest does not tell it from others.
    if control.sends_every_hit == 0 && scratch.is_urgent == 0 {
        let header = &scratch.header;
        let outcomes = u64::from(header.python_outcome) << 32 | u64::from(header.native_outcome);
        let mut key = mix(mix(mix(scratch.words.digest, probe.0), control.session), outcomes) | 1;
        if scratch.call.has_leaf() && header.python_outcome == WalkEnd::Root as u32 && header.code_salt == 0 {
            key = python_call::learn(scratch, key);
        }
        if count_again(key) {
            return true;
        }
        scratch.header.stack_key = key;
    }
    send(scratch)
}

#[inline(always)]
fn begin(scratch: &mut Scratch, probe: Probe, control: &ProbeControl) {
    stack::begin(scratch, control.session, probe.pid(), probe.pid());
    scratch.header.probe = probe.0;
    scratch.thread.skips_builtins = u64::from(control.counts_builtins == 0 && !probe.is(ProbeKind::Builtin));
}

/// From then on the kernel counts under the record's key. False if the ring buffer is full.
#[inline(always)]
fn send(scratch: &mut Scratch) -> bool {
    scratch.header.tid = Task::current().id();
    let is_sent = stack::send_record(scratch, ring::fill());
    if is_sent && scratch.header.stack_key != 0 {
        let _ = HITS.insert(scratch.header.stack_key, 0, BPF_NOEXIST.into());
    }
    is_sent
}

#[inline(always)]
fn last_entered(probe: Probe) -> Option<&'static mut Entered> {
    // SAFETY: the helper takes no arguments. Threads that share a slot can only miss a repeat.
    unsafe {
        entry_mut(
            &ENTERED,
            (bpf::bpf_get_current_pid_tgid() as u32 + probe.slot() * (ENTERED_SLOTS / SESSION_SLOTS))
                % ENTERED_SLOTS,
        )
    }
}

#[inline(always)]
fn is_repeat(scratch: &Scratch, probe: Probe) -> bool {
    last_entered(probe).is_some_and(|last| scratch.call.entered.repeats(last))
}
