//! Keeps the maps right across fork and exec, from before the daemon hears of either.

use aya_ebpf::macros::raw_tracepoint;
use aya_ebpf::programs::RawTracePointContext;
use profiler_common::maps::{EVERYTHING_KEY, SESSION_SLOTS, SessionKey, View, choice_key};

use crate::helpers::{lookup, now_ns};
use crate::maps::{CHOSEN, STARTS, VIEWS};
use crate::task::Task;

/// When the process's program began, or zero if that was before the daemon.
#[inline(always)]
pub(crate) fn start_ns(pid: u32) -> u64 {
    lookup(&STARTS, pid).copied().unwrap_or(0)
}

/// The process's view, unless it describes an earlier program.
#[inline(always)]
pub(crate) fn current_view(pid: u32, start_ns: u64) -> Option<&'static View> {
    lookup(&VIEWS, pid).filter(|view| view.as_of_ns >= start_ns)
}

#[inline(always)]
fn is_followed(pid: u32) -> bool {
    lookup(&CHOSEN, EVERYTHING_KEY).is_some()
        || (0..SESSION_SLOTS).any(|slot| lookup(&CHOSEN, choice_key(pid, slot)).is_some())
}

#[raw_tracepoint(tracepoint = "sched_process_fork")]
pub(crate) fn on_fork(context: RawTracePointContext) -> u32 {
    let child = Task(context.arg(1));
    if child.leader() != child {
        return 0;
    }
    let (parent, child) = (Task(context.arg(0)).leader().id(), child.id());
    if child == 0 {
        return 0;
    }
    for slot in 0..SESSION_SLOTS {
        let key = choice_key(child, slot);
        if let Some(session) = lookup(&CHOSEN, choice_key(parent, slot)) {
            let _ = CHOSEN.insert(key, *session & !SessionKey::CHILDREN_ONLY, 0);
        } else {
            let _ = CHOSEN.remove(key);
        }
    }
    if !is_followed(child) {
        return 0;
    }
    let now = now_ns();
    let _ = STARTS.insert(child, now, 0);
    let _ = match current_view(parent, start_ns(parent)) {
        Some(view) => VIEWS.insert(child, View { as_of_ns: now, ..*view }, 0),
        None => VIEWS.remove(child),
    };
    0
}

#[raw_tracepoint(tracepoint = "sched_process_exec")]
pub(crate) fn on_exec(_: RawTracePointContext) -> u32 {
    let pid = Task::current().leader().id();
    if pid != 0 && is_followed(pid) && STARTS.insert(pid, now_ns(), 0).is_err() {
        let _ = VIEWS.remove(pid);
    }
    0
}
