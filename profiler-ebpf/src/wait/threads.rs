//! The table of threads, and which of them are chosen.

use core::intrinsics::{AtomicOrdering, atomic_cxchg};

use aya_ebpf::bindings::BPF_NOEXIST;
use aya_ebpf::macros::raw_tracepoint;
use aya_ebpf::programs::RawTracePointContext;
use profiler_common::maps::{SESSION_SLOTS, SessionKey, choice_key};
use profiler_common::wait::{
    KERNEL_THREAD_FLAGS, ThreadWait, WAIT_TAG, WaitControl, WaitHeader, thread_slot,
};

use crate::arch::UserRegisters;
use crate::helpers::{kernel_field, lookup, now_ns};
use crate::maps::{CHOSEN, WAIT_SLOTS, WAITS, offset};
use crate::task::Task;

const PF_EXITING: u32 = 0x4;

/// It is too large for the stack.
static NEW_THREAD: ThreadWait = bytemuck::zeroed();

#[inline(always)]
pub(super) fn known(task: Task) -> Option<&'static mut ThreadWait> {
    let slot = WAIT_SLOTS.get_ptr_mut(thread_slot(task.0))?;
    // SAFETY: only the CPU that switches a thread changes its entry, but for the census, which the daemon checks.
    unsafe { Some(&mut *if (*slot).task == task.0 { slot } else { WAITS.get_ptr_mut(task.0)? }) }
}

#[inline(never)]
fn add(task: Task) {
    let Some(slot) = WAIT_SLOTS.get_ptr_mut(thread_slot(task.0)) else { return };
    // SAFETY: a free slot is all zeros, and whoever claims it has it to itself.
    let (owner, _) = unsafe {
        atomic_cxchg::<u64, { AtomicOrdering::SeqCst }, { AtomicOrdering::SeqCst }>(
            &raw mut (*slot).task,
            0,
            task.0,
        )
    };
    if owner != 0 && owner != task.0 {
        let zeros: &ThreadWait = &NEW_THREAD;
        let _ = WAITS.insert(task.0, zeros, BPF_NOEXIST.into());
    }
}

#[inline(always)]
pub(super) fn thread_of(task: Task) -> Option<&'static mut ThreadWait> {
    known(task).or_else(|| {
        add(task);
        known(task)
    })
}

/// For a thread that is met for the first time, off a CPU. A new one has waited for its first turn since its birth.
#[inline(always)]
pub(super) fn meet(task: Task, thread: &mut ThreadWait, control: &WaitControl) {
    let born_ns: u64 = kernel_field(task.0, offset!(task_start_time));
    thread.start_ns = if born_ns > control.attached_ns { born_ns } else { ThreadWait::UNTIMED };
    choose(task, thread, control);
    if thread.is_chosen == 0 {
        thread.start_ns = ThreadWait::UNTIMED;
    }
}

#[inline(always)]
fn session_of(task: Task, control: &WaitControl) -> Option<u64> {
    let pid = task.leader().id();
    if pid == 0 || kernel_field::<u32>(task.0, offset!(task_flags)) & (PF_EXITING | KERNEL_THREAD_FLAGS) != 0
    {
        return None;
    }
    // One stack serves every session, so it is rationed only if they all are.
    let mut found = Some(control.everything).filter(|session| *session != 0);
    for slot in (0..SESSION_SLOTS).filter(|slot| control.slots >> slot & 1 != 0) {
        if let Some(session) = lookup(&CHOSEN, choice_key(pid, slot))
            .filter(|session| **session & SessionKey::CHILDREN_ONLY == 0)
            && (found.is_none() || control.rationed_slots >> slot & 1 == 0)
        {
            found = Some(*session);
        }
    }
    found
}

#[inline(never)]
pub(super) fn choose(task: Task, thread: &mut ThreadWait, control: &WaitControl) {
    thread.generation = control.generation;
    let Some(session) = session_of(task, control) else { return thread.is_chosen = 0 };
    if thread.is_chosen == 0 {
        (thread.totals, thread.arrived_ns, thread.unsent_ns) = (bytemuck::zeroed(), 0, 0);
        thread.totals.since_ns =
            if thread.start_ns > ThreadWait::UNTIMED { thread.start_ns } else { now_ns() };
    }
    (thread.session, thread.is_chosen) = (session, 1);
}

#[inline(always)]
pub(super) fn note_cause(thread: &mut ThreadWait, saved: UserRegisters) {
    (thread.cause.syscall, thread.cause.arguments) = (saved.syscall(), saved.syscall_arguments());
}

/// Fills in a record's part about the thread and its present wait.
#[inline(always)]
pub(super) fn describe(wait: &mut WaitHeader, kind: u32, task: Task, thread: &ThreadWait) {
    (wait.tag, wait.kind, wait.task) = (WAIT_TAG, kind, task.0);
    (wait.start_ns, wait.weight, wait.walk_ns) = (thread.start_ns, thread.weight, 0);
    // Not as a tuple, which would pass through BPF's small stack.
    wait.cause = thread.cause;
    wait.totals = thread.totals;
}

/// The daemon has got a record from [`describe`].
#[inline(always)]
pub(super) fn mark_sent(thread: &mut ThreadWait) {
    (thread.unsent_ns, thread.totals.longest_ns) = (0, 0);
}

#[raw_tracepoint(tracepoint = "sched_process_free")]
pub(crate) fn on_free(context: RawTracePointContext) -> u32 {
    let task = Task(context.arg(0));
    match known(task) {
        Some(slot) if slot.task != 0 => {
            *slot = ThreadWait { task: task.0, ..bytemuck::zeroed() };
            core::hint::black_box(slot).task = 0;
        }
        _ => drop(WAITS.remove(task.0)),
    }
    0
}
