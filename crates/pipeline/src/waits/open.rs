//! A wait that the kernel has told of, and how much of it has been counted.

use std::ops::Range;
use std::rc::Rc;

use profiler_common::runtime::python::ThreadFacts;
use profiler_common::wait::WaitHeader;
use profiler_model::{Pid, State, ThreadLabel};

use crate::stacks::{Sample, WaitStack};

/// The thread and the stack that some waiting is counted under.
#[derive(Clone)]
pub(super) struct Attribution {
    pub(super) thread: ThreadLabel,
    /// `None` if it was not taken.
    pub(super) stack: Option<Rc<WaitStack>>,
}

pub(super) struct OpenWait {
    pub(super) start_ns: u64,
    /// It had one chance in so many to be sampled.
    pub(super) weight: u64,
    /// The census found it. It may have done so just as it ended, and then no end will come.
    pub(super) is_doubtful: bool,
    /// The timer has seen the thread run since, so the kernel missed the end, and will send it late.
    pub(super) is_overtaken: bool,
    pub(super) holds_gil: bool,
    pub(super) thread: ThreadLabel,
    /// How many other waits it stands for.
    pub(super) others: u64,
    /// From then it is like those others, whose stacks were not taken.
    pub(super) walked_ns: u64,
    stack: Rc<WaitStack>,
    gil: u64,
    counted_ns: u64,
}

impl OpenWait {
    pub(super) fn new(sample: &mut Sample) -> Self {
        let (wait, facts) = (sample.raw.wait.unwrap_or_default(), sample.raw.header.thread);
        let is_doubtful = wait.kind == WaitHeader::BLOCKED;
        let others = wait.weight.saturating_sub(1);
        Self {
            start_ns: wait.start_ns,
            weight: wait.weight,
            is_doubtful,
            is_overtaken: false,
            holds_gil: facts.has(ThreadFacts::HOLDS_GIL),
            thread: sample.thread.clone(),
            // The census does not choose by weight, so its finds have a say only where nothing was sampled.
            others: if is_doubtful { others.min(1) } else { others },
            walked_ns: wait.start_ns + wait.walk_ns,
            stack: sample.wait.insert(Rc::default()).clone(),
            gil: facts.gil,
            counted_ns: wait.start_ns,
        }
    }

    /// For what has not been counted yet.
    pub(super) fn with_stack_of(self, Self { stack, holds_gil, thread, gil, .. }: Self) -> Self {
        Self { stack, holds_gil, thread, gil, is_doubtful: false, ..self }
    }

    /// Its process, and that one's GIL.
    pub(super) fn gil(&self) -> (Pid, u64) {
        (self.thread.pid, self.gil)
    }

    pub(super) fn awaited_gil(&self) -> Option<(Pid, u64)> {
        (self.thread.state == State::GilWait).then(|| self.gil())
    }

    /// The parts of a span in which it was blocked, and then waited for a CPU.
    pub(super) fn parts(
        &self,
        span_ns: Range<u64>,
        woken_ns: u64,
        gil_waiters: Option<u32>,
    ) -> impl Iterator<Item = (Range<u64>, Attribution)> {
        let end_ns = span_ns.end.max(span_ns.start);
        let woken_ns = if woken_ns < self.start_ns { end_ns } else { woken_ns.clamp(span_ns.start, end_ns) };
        let parts = [(span_ns.start..woken_ns, self.thread.state), (woken_ns..end_ns, State::CpuWait)];
        parts.into_iter().filter(|(part_ns, _)| !part_ns.is_empty()).map(move |(part_ns, state)| {
            let thread = ThreadLabel { state, gil_waiters, ..self.thread.clone() };
            (part_ns, Attribution { thread, stack: Some(self.stack.clone()) })
        })
    }

    /// The span up to `until_ns` that had not been counted.
    pub(super) fn advance(&mut self, until_ns: u64) -> Range<u64> {
        let until_ns = until_ns.max(self.counted_ns);
        std::mem::replace(&mut self.counted_ns, until_ns)..until_ns
    }
}
