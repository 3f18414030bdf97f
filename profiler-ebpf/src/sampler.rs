//! The timer program: one whole stack for each tick that finds a chosen process running.

use aya_ebpf::EbpfContext;
use aya_ebpf::helpers::generated as bpf;
use aya_ebpf::macros::perf_event;
use aya_ebpf::programs::PerfEventContext;
use aya_log_ebpf::debug;
use profiler_common::maps::{SESSION_SLOTS, Session, choice_key};
use profiler_common::record::{MAX_KERNEL_FRAMES, SAMPLE_TAG, SAMPLE_WORDS, SampleHeader};
use profiler_common::walk::WalkEnd;

use crate::helpers::{entry_mut, lookup, now_ns, send};
use crate::lifecycle::{current_view, start_ns};
use crate::maps::{CHOSEN, COUNTERS, SCRATCH, Scratch};
use crate::task::{Task, UserMode, user_mode};
use crate::{native, python};

#[perf_event]
pub(crate) fn on_tick(context: PerfEventContext) -> u32 {
    sample(&context);
    0
}

#[inline(always)]
fn sample(context: &PerfEventContext) -> Option<()> {
    // SAFETY: the helper only reads the program's own context.
    let session = Session(unsafe { bpf::bpf_get_attach_cookie(context.as_ptr()) });
    let task = Task::current();
    let leader = task.leader();
    let pid = leader.id();
    if pid == 0
        || !(session.samples_everything() || *lookup(&CHOSEN, choice_key(pid, session.slot()))? == session.0)
    {
        return None;
    }

    // SAFETY: these entries are this CPU's, and the kernel runs one timer program on it at a time.
    let (cpu, scratch, counters) = unsafe {
        let cpu = bpf::bpf_get_smp_processor_id();
        (cpu, entry_mut(&SCRATCH, cpu)?, entry_mut(&COUNTERS, cpu * SESSION_SLOTS + session.slot())?)
    };
    counters.taken += 1;
    scratch.header.tag = SAMPLE_TAG;
    scratch.header.session = session.0;
    scratch.header.time_ns = now_ns();
    scratch.header.pid = pid;
    scratch.header.tid = if task == leader { pid } else { task.id() };
    scratch.is_urgent = 0;
    take_kernel_stack(context, scratch);
    take_user_stack(scratch);

    let bytes = size_of::<SampleHeader>() as u64 + scratch.words.len.min(SAMPLE_WORDS as u64) * 8;
    // SAFETY: the words follow the header in `Scratch`.
    if !unsafe { send((&raw const scratch.header).cast(), bytes, scratch.is_urgent != 0) } {
        counters.ring_full += 1;
    }
    if scratch.has_sampled == 0 {
        scratch.has_sampled = 1;
        debug!(context, "first sample on CPU {}", cpu);
    }
    Some(())
}

#[inline(always)]
fn take_kernel_stack(context: &PerfEventContext, scratch: &mut Scratch) {
    let (name, words) = (&mut scratch.header.thread_name, &mut scratch.words.words);
    // SAFETY: each helper is given a buffer and no more than its size.
    let bytes = unsafe {
        bpf::bpf_get_current_comm(name.as_mut_ptr().cast(), name.len() as u32);
        bpf::bpf_get_stack(context.as_ptr(), words.as_mut_ptr().cast(), MAX_KERNEL_FRAMES as u32 * 8, 0)
    };
    scratch.words.len = bytes.max(0) as u64 / 8;
    scratch.header.kernel_end = scratch.words.len as u32;
}

#[inline(always)]
fn take_user_stack(scratch: &mut Scratch) {
    let header = &mut scratch.header;
    (header.python_end, header.native_end) = (header.kernel_end, header.kernel_end);
    header.python_outcome = WalkEnd::InterpreterNotKnown as u32;
    (header.view_ns, header.first_sp) = (0, 0);
    header.first_sp = match user_mode(&mut scratch.native.registers) {
        UserMode::Running { first_sp } => first_sp,
        UserMode::None => return header.native_outcome = WalkEnd::Root as u32,
        UserMode::Not64Bit => return header.native_outcome = WalkEnd::Not64Bit as u32,
    };
    scratch.native.first_sp = header.first_sp;
    let start_ns = start_ns(header.pid);
    match current_view(header.pid, start_ns) {
        Some(view) => scratch.view = *view,
        None => scratch.view = bytemuck::zeroed(),
    }
    header.view_ns = scratch.view.as_of_ns;
    scratch.pages.clear();

    python::walk(scratch, start_ns);
    scratch.header.python_end = scratch.words.len as u32;
    native::walk(scratch);
    scratch.header.native_end = scratch.words.len as u32;
    if scratch.header.native_outcome == WalkEnd::NeedsTable as u32 {
        native::copy_stack(scratch);
        scratch.is_urgent = 1;
    }
}
