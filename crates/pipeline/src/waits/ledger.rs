//! One thread's account of its wall time: each moment of it is on a CPU, in a wait that we were told of, or in the
//! total of those that we were not.

use std::ops::Range;

use profiler_common::maps::SessionKey;
use profiler_common::wait::{CLASSES, Totals, UNSAMPLED, WaitEnd, class_of};
use profiler_model::{State, ThreadLabel};

use super::cpu::CpuBalance;
use super::open::{Attribution, OpenWait};
use super::ticks::Stretch;
use super::untold::Untold;
use crate::stacks::state_of_wait;

/// A time in which no session begins or ends, and no window of history.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Era {
    pub(super) generation: u64,
    pub(super) window_ns: i64,
}

pub(super) struct Ledger {
    /// When the kernel began its totals.
    pub(super) since_ns: u64,
    /// As it was last seen.
    pub(super) thread: ThreadLabel,
    pub(super) sessions: Vec<SessionKey>,
    /// Whether history wants its cgroup.
    pub(super) is_admitted: bool,
    pub(super) open: Option<OpenWait>,
    pub(super) cpu: Vec<(SessionKey, CpuBalance)>,
    untold: Untold<Attribution>,
    era: Era,
    /// For the time of each class that gets no stack: the state of its last long wait.
    states: [Option<State>; CLASSES],
    /// That of the last wait of any class.
    last_state: State,
    waited_ns: u64,
    /// What is to go to the store.
    pub(super) due: Vec<(Stretch, Attribution)>,
}

impl Ledger {
    pub(super) fn new(since_ns: u64, thread: ThreadLabel) -> Self {
        Self {
            since_ns,
            last_state: thread.state,
            thread,
            sessions: Vec::new(),
            is_admitted: true,
            open: None,
            cpu: Vec::new(),
            untold: Untold::new(since_ns),
            era: Era::default(),
            states: [None; CLASSES],
            waited_ns: 0,
            due: Vec::new(),
        }
    }

    pub(super) fn heard_ns(&self) -> u64 {
        self.untold.heard_ns
    }

    pub(super) fn lacks_long_sample(&self) -> bool {
        self.untold.lacks_long_sample()
    }

    /// Its label for time that has no stack.
    pub(super) fn bare(&self, state: State) -> ThreadLabel {
        ThreadLabel {
            state,
            gil_waiters: None,
            tasks: None,
            labels: Default::default(),
            ..self.thread.clone()
        }
    }

    /// Takes the totals of the waits that had ended by `until_ns`.
    pub(super) fn hear(&mut self, totals: &Totals, gil: u64, until_ns: u64, era: Era) {
        // Time is spread evenly over its span, so as little as can be may lie across the edge of a window or session.
        let is_new_era = std::mem::replace(&mut self.era, era) != era;
        if is_new_era {
            self.share_out(None);
        }
        if totals.longest_ns > 0 {
            self.last_state = state_of_wait(&totals.longest_cause, gil);
            self.states[class_of(totals.longest_ns, u64::MAX)] = Some(self.last_state);
        }
        self.untold.update(totals.untold_ns, until_ns);
        self.share_out((!is_new_era).then_some(until_ns));
    }

    /// Counts the untold waits that are ripe by then, or with no time all of them.
    pub(super) fn share_out(&mut self, now_ns: Option<u64>) {
        for (class, share) in self.untold.share_out(now_ns) {
            let state = self.states[class].filter(|_| class != UNSAMPLED).unwrap_or(self.last_state);
            let attribution =
                share.wait.unwrap_or_else(|| Attribution { thread: self.bare(state), stack: None });
            self.count(share.span_ns, share.length_ns, attribution);
        }
    }

    fn count(&mut self, span_ns: Range<u64>, length_ns: u64, attribution: Attribution) {
        let waited_ns = self.waited_ns..self.waited_ns + length_ns;
        self.waited_ns = waited_ns.end;
        self.due.push((Stretch { span_ns, waited_ns }, attribution));
    }

    fn count_wait(&mut self, wait: &mut OpenWait, woken_ns: u64, until_ns: u64, gil_waiters: Option<u32>) {
        let span_ns = wait.advance(until_ns);
        for (part_ns, attribution) in wait.parts(span_ns, woken_ns, gil_waiters) {
            self.count(part_ns.clone(), part_ns.end - part_ns.start, attribution);
        }
    }

    /// Counts what its wait has lasted so far.
    pub(super) fn count_open(&mut self, until_ns: u64, gil_waiters: Option<u32>) {
        if let Some(mut wait) = self.open.take_if(|wait| !wait.is_doubtful && !wait.is_overtaken) {
            self.count_wait(&mut wait, 0, until_ns, gil_waiters);
            self.open = Some(wait);
        }
    }

    /// `wait` is the one that ends, unless the census raced with its start.
    pub(super) fn end(&mut self, wait: Option<OpenWait>, end: &WaitEnd, gil_waiters: Option<u32>) {
        let length_ns = end.end_ns.saturating_sub(end.start_ns);
        self.untold.heard_ns = self.untold.heard_ns.max(end.end_ns);
        match wait {
            // The census was too late for its stack, so a sampled one will do better.
            Some(wait) if wait.is_doubtful && class_of(length_ns, wait.weight) != UNSAMPLED => {
                let class = class_of(length_ns, wait.weight);
                self.states[class] = Some(wait.thread.state);
                self.untold.pools[class].owe(length_ns, end.start_ns..end.end_ns);
            }
            Some(mut wait) => {
                self.count_wait(&mut wait, end.woken_ns, end.end_ns, gil_waiters);
                let class = class_of(end.end_ns.saturating_sub(wait.walked_ns), wait.weight);
                let parts = wait.parts(wait.walked_ns..end.end_ns, end.woken_ns, gil_waiters);
                for (part_ns, attribution) in parts.filter(|_| class != UNSAMPLED) {
                    let claim_ns = wait.others * (part_ns.end - part_ns.start);
                    self.untold.pools[class].add_sample(attribution, claim_ns, end.end_ns);
                }
            }
            None => self.untold.pools[class_of(length_ns, u64::MAX)].owe(length_ns, end.start_ns..end.end_ns),
        }
    }
}
