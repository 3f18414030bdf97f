//! The scheduler's programs, which time every wait of a chosen thread and take the stacks of some.

use core::intrinsics::{AtomicOrdering, atomic_cxchg};

use aya_ebpf::EbpfContext;
use aya_ebpf::bindings::{BPF_NOEXIST, pt_regs, task_struct};
use aya_ebpf::helpers::generated as bpf;
use aya_ebpf::macros::raw_tracepoint;
use aya_ebpf::programs::RawTracePointContext;
use profiler_common::maps::{CGROUP_IGNORED, SESSION_SLOTS, Session, choice_key};
use profiler_common::record::{MAX_KERNEL_FRAMES, SAMPLE_TAG, SAMPLE_WORDS, SampleHeader, mix};
use profiler_common::wait::{
    GREATEST_SHARE, PLACES, Pace, Plan, ThreadWait, WAIT_END_TAG, WAIT_TAG, WaitControl, WaitEnd, WaitHeader,
    thread_slot,
};
use profiler_common::walk::WalkEnd;

use crate::helpers::{entry_mut, kernel_field, lookup, now_ns, ring_eighths, send};
use crate::lifecycle::start_ns;
use crate::maps::{
    BRIEF_SCRATCH, CHOSEN, LOST_WAIT_ENDS, PACES, SCRATCH, WAIT_CONTROL, WAIT_PLACES, WAIT_SLOTS, WAITS,
};
use crate::task::{Task, UserMode, offset, user_mode};
use crate::{cgroup, stack};

/// With the ring buffer this full, stacks are left for later or not taken. An end must always fit.
const STACK_EIGHTHS: u64 = 4;
const UNSEEN_EIGHTHS: u64 = 7;
/// For so long after its start, the daemon may not know what a process runs.
const YOUNG_NS: u64 = 3_000_000_000;

/// A record without user frames.
#[repr(C)]
pub(crate) struct Brief {
    wait: WaitHeader,
    header: SampleHeader,
    kernel: [u64; MAX_KERNEL_FRAMES],
    cgroup: cgroup::Description,
}

#[inline(never)]
fn choose(task: Task, thread: &mut ThreadWait, control: &WaitControl) {
    let pid = task.leader().id();
    (thread.generation, thread.is_chosen) = (control.generation, 0);
    if pid == 0 || kernel_field::<u64>(task.0, offset!(task_mm)) == 0 {
        return;
    }
    (thread.session, thread.is_chosen) = (control.everything, u64::from(control.everything != 0));
    for slot in (0..SESSION_SLOTS).filter(|slot| control.slots >> slot & 1 != 0) {
        if let Some(session) =
            lookup(&CHOSEN, choice_key(pid, slot)).filter(|session| **session & Session::CHILDREN_ONLY == 0)
        {
            return (thread.session, thread.is_chosen) = (*session, 1);
        }
    }
}

#[inline(always)]
fn known(task: Task) -> Option<&'static mut ThreadWait> {
    let slot = WAIT_SLOTS.get_ptr_mut(thread_slot(task.0))?;
    // SAFETY: only the CPU that switches a thread changes its entry, but for the census, which the daemon checks.
    unsafe { Some(&mut *if (*slot).task == task.0 { slot } else { WAITS.get_ptr_mut(task.0)? }) }
}

#[inline(never)]
fn add(task: Task, start_ns: u64) {
    let Some(slot) = WAIT_SLOTS.get_ptr_mut(thread_slot(task.0)) else { return };
    // SAFETY: a free slot is all zeros, and whoever claims it has it to itself.
    unsafe {
        match atomic_cxchg::<u64, { AtomicOrdering::SeqCst }, { AtomicOrdering::SeqCst }>(
            &raw mut (*slot).task,
            0,
            task.0,
        )
        .0
        {
            0 => (*slot).start_ns = start_ns,
            owner if owner == task.0 => {}
            _ => {
                let _ =
                    WAITS.insert(task.0, ThreadWait { start_ns, ..bytemuck::zeroed() }, BPF_NOEXIST.into());
            }
        }
    }
}

#[inline(always)]
fn thread_of(task: Task, start_ns: u64) -> Option<&'static mut ThreadWait> {
    known(task).or_else(|| {
        add(task, start_ns);
        known(task)
    })
}

#[raw_tracepoint(tracepoint = "sched_switch")]
pub(crate) fn on_switch(context: RawTracePointContext) -> u32 {
    let mut now = 0;
    if let Some(control) = WAIT_CONTROL.get(0) {
        arrive(Task(context.arg(2)), &mut now);
        leave(&context, control, now);
    }
    0
}

#[inline(always)]
fn pace() -> Option<&'static mut Pace> {
    // SAFETY: it is this CPU's, and interrupts are off.
    PACES.get_ptr_mut(0).map(|pace| unsafe { &mut *pace })
}

#[inline(always)]
fn arrive(task: Task, now: &mut u64) -> Option<()> {
    let thread = thread_of(task, 0)?;
    let start_ns = core::mem::take(&mut thread.start_ns);
    if start_ns <= ThreadWait::UNTIMED {
        return None;
    }
    *now = now_ns();
    thread.debt.settle(now.saturating_sub(start_ns).min(thread.short_ns));
    if thread.told != ThreadWait::UNTOLD {
        end(task, [start_ns, thread.woken_ns, *now]);
    } else if let beyond_ns @ 1.. = now.saturating_sub(start_ns).saturating_sub(thread.short_ns) {
        thread.untold_ns += beyond_ns;
        let pace = pace()?;
        if thread.untold_ns >= pace.spacing_ns && ring_eighths() < UNSEEN_EIGHTHS {
            pace.spend();
            tell_unseen(task, thread, *now);
        }
    }
    Some(())
}

#[inline(never)]
fn end(task: Task, [start_ns, woken_ns, end_ns]: [u64; 3]) {
    let record = WaitEnd { tag: WAIT_END_TAG, unused: 0, task: task.0, start_ns, woken_ns, end_ns };
    // SAFETY: the record is whole. Any change of the counter will do, so it need not be atomic.
    unsafe {
        if !send((&raw const record).cast(), size_of::<WaitEnd>() as u64, false)
            && let Some(lost) = entry_mut(&LOST_WAIT_ENDS, 0)
        {
            *lost += 1;
        }
    }
}

/// Fills in a record with no frames.
#[inline(always)]
fn describe(brief: &mut Brief, task: Task, thread: &ThreadWait, now: u64) {
    let wait = &mut brief.wait;
    (wait.tag, wait.task, wait.weight, wait.cause) = (WAIT_TAG, task.0, 0, thread.cause);
    let header = &mut brief.header;
    (header.tag, header.session, header.pid, header.tid) =
        (SAMPLE_TAG, thread.session, task.leader().id(), task.id());
    (header.time_ns, header.first_sp, header.thread.gil) = (now, 0, thread.gil);
    (header.python_outcome, header.native_outcome) = (WalkEnd::Root as u32, WalkEnd::StackNotTaken as u32);
    header.thread_name = kernel_field(task.0, offset!(task_comm));
    header.cgroup = cgroup::identify(task, &mut brief.cgroup) & !CGROUP_IGNORED;
}

#[inline(always)]
fn send_brief(brief: &mut Brief, kernel_frames: u32) -> bool {
    let (header, frames) = (&mut brief.header, kernel_frames.min(MAX_KERNEL_FRAMES as u32));
    (header.kernel_end, header.python_end, header.tasks_end) = (frames, frames, frames);
    (header.machine_end, header.native_end) = (frames, frames);
    let bytes = core::mem::offset_of!(Brief, kernel) as u64 + u64::from(frames) * 8;
    // SAFETY: the frames follow the headers.
    unsafe { send((&raw const *brief).cast(), bytes, false) }
}

#[inline(always)]
fn tell_unseen(task: Task, thread: &mut ThreadWait, now: u64) -> Option<()> {
    // SAFETY: the first entry is the census's, and each other a CPU's. Interrupts are off.
    let brief = unsafe { entry_mut(&BRIEF_SCRATCH, bpf::bpf_get_smp_processor_id() + 1)? };
    describe(brief, task, thread, now);
    (brief.wait.kind, brief.wait.start_ns) = (WaitHeader::UNSEEN, now.saturating_sub(thread.untold_ns));
    brief.wait.cause.task_state = u64::from(thread.woken_ns != 0);
    send_brief(brief, 0).then(|| thread.untold_ns = 0)
}

#[inline(always)]
fn note_cause(thread: &mut ThreadWait, saved: &pt_regs) {
    (thread.cause.syscall, thread.cause.arguments) = (saved.orig_rax, [saved.rdi, saved.rsi]);
}

#[inline(always)]
fn leave(context: &RawTracePointContext, control: &WaitControl, now: u64) -> Option<()> {
    let task = Task(context.arg(1));
    let thread = thread_of(task, 0)?;
    if thread.start_ns > ThreadWait::UNTIMED && thread.told != ThreadWait::UNTOLD {
        // The census took it for blocked in the instant that it began to run.
        end(task, [thread.start_ns, 0, thread.start_ns]);
    }
    if thread.generation != control.generation {
        choose(task, thread, control);
    }
    (thread.start_ns, thread.told) = (ThreadWait::UNTIMED, ThreadWait::UNTOLD);
    if thread.is_chosen == 0 {
        return None;
    }
    let now = if now == 0 { now_ns() } else { now };
    // SAFETY: the helper returns the task's saved registers, which the verifier lets us read.
    let saved = unsafe { &*(bpf::bpf_task_pt_regs(bpf::bpf_get_current_task_btf()) as *const pt_regs) };
    note_cause(thread, saved);
    // A thread can be preempted anywhere.
    let key =
        mix(task.0, if saved.orig_rax == u64::MAX { 0 } else { mix(saved.rsp, saved.orig_rax << 3 | 1) });
    // SAFETY: threads that share a place only blur each other's rates.
    let place = unsafe { entry_mut(&WAIT_PLACES, key as u32 % PLACES)? };
    let pace = pace()?;
    let mut plan = pace.plan(place, now, control.least_spacing_ns);
    thread.debt.weigh(&mut plan, pace.spacing_ns);
    (thread.start_ns, thread.woken_ns, thread.short_ns) = (now, 0, plan.short_ns);
    if plan.is_taken && take_stack(context, task, thread, plan).is_none() {
        // The others that it stood for are taken to have lasted as long as is usual there.
        let others_ns = (plan.weight - 1) * plan.short_ns / GREATEST_SHARE;
        thread.untold_ns += others_ns;
        thread.debt.owed_ns -= others_ns as i64;
        thread.short_ns = 0;
    }
    Some(())
}

#[inline(always)]
fn take_stack(context: &RawTracePointContext, task: Task, thread: &mut ThreadWait, plan: Plan) -> Option<()> {
    if ring_eighths() >= STACK_EIGHTHS {
        return None;
    }
    // SAFETY: it is this CPU's, and with interrupts off no timer can use it.
    let scratch = unsafe { entry_mut(&SCRATCH, bpf::bpf_get_smp_processor_id())? };
    let is_preempted = context.arg::<u64>(0) & 1 != 0;
    thread.cause.task_state =
        if is_preempted { 0 } else { kernel_field::<u32>(task.0, offset!(task_state)).into() };
    let wait = &mut scratch.wait;
    (wait.tag, wait.kind, wait.task) = (WAIT_TAG, WaitHeader::BEGUN, task.0);
    (wait.weight, wait.short_ns, wait.cause) = (plan.weight, plan.short_ns, thread.cause);
    scratch.header.cgroup = cgroup::identify(task, &mut scratch.cgroup) & !CGROUP_IGNORED;
    stack::begin(scratch, thread.session, task.leader().id(), task.id());
    stack::take_kernel(context.as_ptr(), scratch, true);
    stack::walk(scratch, 0, true);
    // Or a sampled wait would be longer, by this walk, than those that it stands for.
    thread.start_ns = now_ns();
    scratch.wait.start_ns = thread.start_ns;
    thread.gil = scratch.header.thread.gil;
    if scratch.header.first_sp == 0 && scratch.header.native_outcome == WalkEnd::Root as u32 {
        // It is exiting, or between two programs.
        thread.start_ns = ThreadWait::UNTIMED;
        return Some(());
    }
    let bytes = (size_of::<WaitHeader>() + size_of::<SampleHeader>()) as u64
        + scratch.words.len.min(SAMPLE_WORDS as u64) * 8;
    // SAFETY: the headers and the words follow each other in `Scratch`.
    unsafe { send((&raw const scratch.wait).cast(), bytes, scratch.is_urgent != 0) }.then_some(())?;
    let is_young =
        scratch.header.view_ns == 0 || thread.start_ns.wrapping_sub(start_ns(scratch.header.pid)) < YOUNG_NS;
    thread.told = if is_young { ThreadWait::TOLD_TOO_SOON } else { ThreadWait::TOLD };
    Some(())
}

#[raw_tracepoint(tracepoint = "sched_wakeup")]
pub(crate) fn on_wakeup(context: RawTracePointContext) -> u32 {
    if let Some(thread) = known(Task(context.arg(0))).filter(|thread| thread.woken_ns == 0) {
        thread.woken_ns = if thread.told == ThreadWait::UNTOLD { ThreadWait::UNTIMED } else { now_ns() };
    }
    0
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

/// `bpf_iter__task`
#[repr(C)]
pub(crate) struct Visit {
    meta: u64,
    task: *mut task_struct,
}

/// The census, which the daemon runs now and then: it tells of each long wait that lacks a good stack.
#[unsafe(no_mangle)]
#[unsafe(link_section = "iter/task")]
pub(crate) extern "C" fn on_census(visit: &Visit) -> u32 {
    if !visit.task.is_null() {
        count(visit.task);
    }
    0
}

#[inline(always)]
fn count(typed: *mut task_struct) -> Option<()> {
    // SAFETY: the daemon runs one census at a time.
    let (control, brief) = (WAIT_CONTROL.get(0)?, unsafe { entry_mut(&BRIEF_SCRATCH, 0)? });
    // Through a map, so that the verifier takes it for a number.
    brief.wait.task = typed as u64;
    let task = Task(core::hint::black_box(&*brief).wait.task);
    let is_running = || kernel_field::<u8>(task.0, offset!(task_on_cpu)) != 0;
    if is_running() {
        return None;
    }
    let (thread, now) = (thread_of(task, ThreadWait::UNTIMED)?, now_ns());
    if thread.generation != control.generation && thread.start_ns == ThreadWait::UNTIMED {
        choose(task, thread, control);
    }
    if thread.is_chosen == 0
        || thread.start_ns == 0
        || thread.told == ThreadWait::TOLD && thread.start_ns != ThreadWait::UNTIMED
    {
        return None;
    }
    let UserMode::Running { first_sp } = user_mode(task, typed, &mut brief.header.registers) else {
        return None;
    };
    // SAFETY: as in `leave`.
    note_cause(thread, unsafe { &*(bpf::bpf_task_pt_regs(typed) as *const pt_regs) });
    if thread.start_ns == ThreadWait::UNTIMED {
        (thread.start_ns, thread.woken_ns, thread.short_ns, thread.told) = (now, 0, 0, ThreadWait::UNTOLD);
    }
    if now.saturating_sub(thread.start_ns) < thread.short_ns || ring_eighths() >= STACK_EIGHTHS {
        return None;
    }
    thread.cause.task_state = kernel_field::<u32>(task.0, offset!(task_state)).into();
    describe(brief, task, thread, now);
    (brief.wait.kind, brief.wait.start_ns, brief.wait.short_ns) =
        (WaitHeader::BLOCKED, thread.start_ns, thread.short_ns);
    (brief.wait.thread_pointer, brief.header.first_sp) = (task.thread_pointer(), first_sp);
    // SAFETY: the helper is given a buffer and its size.
    let bytes = unsafe {
        bpf::bpf_get_task_stack(typed, brief.kernel.as_mut_ptr().cast(), MAX_KERNEL_FRAMES as u32 * 8, 0)
    };
    if brief.wait.start_ns != 0 && send_brief(brief, bytes.max(0) as u32 / 8) {
        thread.told = ThreadWait::TOLD;
    }
    Some(())
}
