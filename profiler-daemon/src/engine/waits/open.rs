//! A wait that the kernel has told of, and how much of it has been counted.

use std::cell::{OnceCell, RefCell};
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use profiler_common::maps::Session;
use profiler_common::python::ThreadFacts;
use profiler_common::wait::WaitHeader;
use profiler_common::walk::WalkEnd;
use profiler_report::State;

use crate::clock::Now;
use crate::stack::{Sample, Stack};
use crate::store::ThreadLabel;
use crate::symbolize::Site;

/// Part of a wait, in one state and with one weight.
#[derive(Clone)]
pub(super) struct Portion {
    pub(super) span_ns: Range<u64>,
    pub(super) weight: u64,
    pub(super) thread: ThreadLabel,
    pub(super) sessions: Vec<Session>,
    pub(super) now: Now,
}

/// A wait can end while its stack still waits for a table.
#[derive(Default)]
pub(crate) struct WaitStack {
    stack: OnceCell<(Vec<Arc<Site>>, WalkEnd)>,
    kept: RefCell<Vec<Portion>>,
}

impl WaitStack {
    pub(in crate::engine) fn set(&self, stack: &Stack) {
        let _ = self.stack.set((stack.sites().cloned().collect(), stack.end));
    }

    /// Its sites from the leaf; or else it keeps the portion until it has them.
    pub(super) fn or_keep(&self, portion: &Portion) -> Option<(&[Arc<Site>], WalkEnd)> {
        self.kept.borrow_mut().extend(self.stack.get().is_none().then(|| portion.clone()));
        self.stack.get().map(|(sites, end)| (&sites[..], *end))
    }

    pub(super) fn take_kept(&self) -> Vec<Portion> {
        self.kept.take()
    }
}

pub(super) struct OpenWait {
    pub(super) stack: Rc<WaitStack>,
    pub(super) state: State,
    pub(super) start_ns: u64,
    pub(super) holds_gil: bool,
    pub(super) sessions: Vec<Session>,
    /// Whether history wants its cgroup.
    pub(super) is_admitted: bool,
    /// The census may have seen it just as it ended, and then no end will come.
    pub(super) is_doubtful: bool,
    thread: ThreadLabel,
    gil: u64,
    weight: u64,
    short_until_ns: u64,
    counted_ns: u64,
}

impl OpenWait {
    pub(super) fn new(sample: &mut Sample, sessions: Vec<Session>) -> Self {
        let (wait, facts) = (sample.raw.wait.unwrap_or_default(), sample.raw.header.thread);
        let short_ns = if wait.kind == WaitHeader::UNSEEN { 0 } else { wait.short_ns };
        Self {
            stack: sample.wait.insert(Rc::default()).clone(),
            state: sample.thread.state,
            start_ns: wait.start_ns,
            holds_gil: facts.has(ThreadFacts::HOLDS_GIL),
            sessions,
            is_admitted: true,
            is_doubtful: wait.kind == WaitHeader::BLOCKED,
            thread: sample.thread.clone(),
            gil: facts.gil,
            weight: wait.weight,
            short_until_ns: wait.start_ns + short_ns,
            counted_ns: wait.start_ns,
        }
    }

    /// For what has not been counted yet.
    pub(super) fn with_stack_of(self, Self { stack, state, holds_gil, thread, gil, .. }: Self) -> Self {
        Self { stack, state, holds_gil, thread, gil, is_doubtful: false, ..self }
    }

    /// Its process, and that one's GIL.
    pub(super) fn gil(&self) -> (u32, u64) {
        (self.thread.pid, self.gil)
    }

    pub(super) fn awaited_gil(&self) -> Option<(u32, u64)> {
        (self.state == State::GilWait).then(|| self.gil())
    }

    /// The portions up to `until_ns` that have not been counted.
    pub(super) fn advance(
        &mut self,
        woken_ns: u64,
        until_ns: u64,
        gil_waiters: Option<u32>,
        now: Now,
    ) -> Vec<Portion> {
        let (from_ns, until_ns) = (self.counted_ns, until_ns.max(self.counted_ns));
        let woken_ns = if woken_ns < self.start_ns { until_ns } else { woken_ns };
        let mut cuts =
            [from_ns, self.short_until_ns, woken_ns, until_ns].map(|ns| ns.clamp(from_ns, until_ns));
        cuts.sort_unstable();
        self.counted_ns = until_ns;
        let portions = cuts.windows(2).filter(|cut| cut[0] < cut[1]).map(|cut| {
            let state = if cut[0] < woken_ns { self.state } else { State::CpuWait };
            Portion {
                span_ns: cut[0]..cut[1],
                weight: if cut[0] < self.short_until_ns { self.weight } else { 1 },
                thread: ThreadLabel { state, gil_waiters, ..self.thread.clone() },
                sessions: self.sessions.clone(),
                now,
            }
        });
        portions.collect()
    }
}
