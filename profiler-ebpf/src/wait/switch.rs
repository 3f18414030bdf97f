//! What happens at each switch and each waking.

use aya_ebpf::EbpfContext;

use aya_ebpf::macros::raw_tracepoint;
use aya_ebpf::programs::RawTracePointContext;
use profiler_common::maps::CGROUP_IGNORED;
use profiler_common::record::{SAMPLE_WORDS, SampleHeader, mix};
use profiler_common::wait::{
    CLASSES, PLACES, ThreadWait, WAIT_END_TAG, WaitControl, WaitEnd, WaitHeader, class_of,
};

use super::STACK_EIGHTHS;
use super::threads::{choose, describe, known, mark_sent, meet, note_cause, thread_of};
use crate::arch::UserRegisters;
use crate::helpers::{entry_mut, kernel_field, now_ns};
use crate::lifecycle::start_ns;
use crate::maps::{LOST_WAIT_ENDS, PACES, WAIT_CONTROL, WAIT_PLACES, offset};

use crate::task::Task;
use crate::typed::Typed;
use crate::{cgroup, ring, scratch, stack};

/// For so long after its start, the daemon may not know what a process runs.
const YOUNG_NS: u64 = 3_000_000_000;

#[raw_tracepoint(tracepoint = "sched_switch")]
pub(crate) fn on_switch(context: RawTracePointContext) -> u32 {
    if let Some(control) = WAIT_CONTROL.get(0) {
        let now = arrive(Task(context.arg(2)), control);
        leave(&context, control, now);
    }
    0
}

/// Gives the time, or zero if it had no need to read the clock.
#[inline(never)]
fn arrive(task: Task, control: &WaitControl) -> u64 {
    let Some(thread) = thread_of(task) else { return 0 };
    if thread.generation == 0 {
        meet(task, thread, control);
    }
    if thread.start_ns <= ThreadWait::UNTIMED && thread.is_chosen == 0 {
        thread.start_ns = 0;
        return 0;
    }
    let now = now_ns();
    end_wait(task, thread, now);
    now
}

/// For the thread that runs, if it seems to be waiting: the kernel did not run us as it came to the CPU, or the census
/// raced with that. The scheduler knows for how long it has run.
#[inline(always)]
pub(super) fn catch_up(task: Task, thread: &mut ThreadWait) {
    if thread.start_ns > ThreadWait::UNTIMED || thread.start_ns != 0 && thread.is_chosen != 0 {
        let [total_ns, earlier_ns]: [u64; 2] =
            [offset!(task_runtime), offset!(task_earlier_runtime)].map(|offset| kernel_field(task.0, offset));
        let arrived_ns = now_ns().saturating_sub(total_ns.wrapping_sub(earlier_ns));
        end_wait(
            task,
            thread,
            arrived_ns.max(thread.start_ns).max(thread.woken_ns).max(thread.totals.since_ns),
        );
    }
}

#[inline(never)]
fn end_wait(task: Task, thread: &mut ThreadWait, now: u64) {
    let start_ns = core::mem::take(&mut thread.start_ns);
    thread.arrived_ns = now;
    if start_ns <= ThreadWait::UNTIMED {
        return;
    }
    // SAFETY: as in `leave`.
    let place = unsafe { entry_mut(&WAIT_PLACES, thread.place as u32) };
    if let Some(place) = place.filter(|_| thread.weight != 0) {
        place.learn(now.saturating_sub(start_ns));
    }
    if thread.told != ThreadWait::UNTOLD {
        return send_end(task, [start_ns, thread.woken_ns, now]);
    }
    let (length_ns, totals) = (now.saturating_sub(start_ns), &mut thread.totals);
    thread.unsent_ns += length_ns;
    totals.untold_ns[core::hint::black_box(class_of(length_ns, thread.weight)) % CLASSES] += length_ns;
    if length_ns > totals.longest_ns {
        (totals.longest_ns, totals.longest_cause) = (length_ns, thread.cause);
        // Only a thread that was blocked is woken.
        totals.longest_cause.task_state = u64::from(thread.woken_ns != 0);
    }
}

#[inline(always)]
fn send_end(task: Task, [start_ns, woken_ns, end_ns]: [u64; 3]) {
    let record = WaitEnd { tag: WAIT_END_TAG, unused: 0, task: task.0, start_ns, woken_ns, end_ns };
    // SAFETY: the record is whole. Any change of the counter will do, so it need not be atomic.
    unsafe {
        if !ring::send((&raw const record).cast(), size_of::<WaitEnd>() as u64)
            && let Some(lost) = entry_mut(&LOST_WAIT_ENDS, 0)
        {
            *lost += 1;
        }
    }
}

#[inline(always)]
fn leave(context: &RawTracePointContext, control: &WaitControl, now: u64) -> Option<()> {
    let task = Task(context.arg(1));
    let thread = thread_of(task)?;
    catch_up(task, thread);
    (thread.start_ns, thread.told) = (ThreadWait::UNTIMED, ThreadWait::UNTOLD);
    let is_first = thread.generation != control.generation || thread.weight == 0;
    if thread.generation != control.generation {
        choose(task, thread, control);
    }
    if thread.is_chosen == 0 {
        return None;
    }
    // It may have been chosen or caught up with since the clock was read.
    let now = if now < thread.totals.since_ns.max(thread.arrived_ns) { now_ns() } else { now };
    if thread.arrived_ns != 0 {
        thread.totals.run_ns += now.saturating_sub(thread.arrived_ns);
    }
    let saved = UserRegisters::of(Typed::current_task());
    note_cause(thread, saved);
    // A thread can be preempted anywhere.
    let key =
        mix(task.0, if saved.syscall() == u64::MAX { 0 } else { mix(saved.sp(), saved.syscall() << 3 | 1) });
    thread.place = u64::from(key as u32 % PLACES);
    // SAFETY: threads that share a place only blur each other's rates. The pace is this CPU's, and interrupts are off.
    let (place, pace) =
        unsafe { (entry_mut(&WAIT_PLACES, thread.place as u32)?, &mut *PACES.get_ptr_mut(0)?) };
    let plan = pace.plan(place, now, control.least_spacing_ns, is_first);
    (thread.start_ns, thread.woken_ns, thread.weight) = (now, 0, plan.weight);
    if plan.is_taken {
        take_stack(context, task, thread)?;
    }
    Some(())
}

#[inline(always)]
fn take_stack(context: &RawTracePointContext, task: Task, thread: &mut ThreadWait) -> Option<()> {
    if ring::fill().reaches(STACK_EIGHTHS) {
        return None;
    }
    // SAFETY: it is this CPU's, and with interrupts off no timer can use it.
    let scratch = unsafe { scratch::of_this_cpu()? };
    let is_preempted = context.arg::<u64>(0) & 1 != 0;
    thread.cause.task_state =
        if is_preempted { 0 } else { kernel_field::<u32>(task.0, offset!(task_state)).into() };
    describe(&mut scratch.wait, WaitHeader::BEGUN, task, thread);
    scratch.header.cgroup = cgroup::identify(Typed::current_task(), &mut scratch.cgroup) & !CGROUP_IGNORED;
    stack::begin(scratch, thread.session, task.leader().id(), task.id());
    stack::take_kernel(context.as_ptr(), scratch, true);
    stack::walk(scratch, 0, true);
    let fill = ring::fill();
    stack::fit_to_share(scratch, fill);
    let wakes = scratch.is_urgent != 0 || ring::is_piling_up(fill);
    scratch.wait.walk_ns = now_ns().saturating_sub(thread.start_ns);
    thread.gil = scratch.header.thread.gil;
    let bytes = (size_of::<WaitHeader>() + size_of::<SampleHeader>()) as u64
        + scratch.words.len.min(SAMPLE_WORDS as u64) * 8;
    // SAFETY: the headers and the words follow each other in `Scratch`.
    unsafe { ring::output((&raw const scratch.wait).cast(), bytes, wakes) }.then_some(())?;
    mark_sent(thread);
    let is_young =
        scratch.header.view_ns == 0 || thread.start_ns.wrapping_sub(start_ns(scratch.header.pid)) < YOUNG_NS;
    let wants_census = is_young || scratch.is_over_share != 0;
    thread.told = if wants_census { ThreadWait::TOLD_TOO_SOON } else { ThreadWait::TOLD };
    Some(())
}

#[raw_tracepoint(tracepoint = "sched_wakeup")]
pub(crate) fn on_wakeup(context: RawTracePointContext) -> u32 {
    if let Some(thread) = known(Task(context.arg(0))).filter(|thread| thread.woken_ns == 0) {
        thread.woken_ns = if thread.told == ThreadWait::UNTOLD { ThreadWait::UNTIMED } else { now_ns() };
    }
    0
}
