//! From the kernel's records of waits to the threads' ledgers, and from those to what is due to the sessions.

use std::ops::Range;
use std::rc::Rc;

use foldhash::HashMap;
use profiler_common::maps::{ALWAYS_ON_SLOT, SessionKey};
use profiler_common::wait::{WaitEnd, WaitHeader};
use profiler_model::time::{Moment, window_start};
use profiler_model::{Pid, State, TaskId, ThreadLabel, Tid};

use super::cpu::CpuBalance;
use super::gil::Gils;
use super::ledger::{Era, Ledger};
use super::open::{Attribution, OpenWait};
use super::ticks::Stretch;
use crate::processes::Processes;
use crate::stacks::{Sample, WaitStack};

/// What the waits need to know of a session that measures them.
#[derive(Clone)]
pub(crate) struct WallSession {
    pub(crate) key: SessionKey,
    pub(crate) period_ns: u64,
    pub(crate) is_trusted: bool,
    /// It wants suspended tasks once, and not their time.
    pub(crate) lists_tasks: bool,
    /// When its timer has run.
    pub(crate) span_ns: Range<u64>,
    /// How many samples it has lost.
    pub(crate) lost: u64,
}

/// Time that is ready for the sessions' stores.
pub(crate) enum Due {
    Waiting {
        stretch: Stretch,
        thread: ThreadLabel,
        /// `None` if it was not taken.
        stack: Option<Rc<WaitStack>>,
        sessions: Vec<SessionKey>,
        /// Both clocks as they stood when it was counted.
        clock: Moment,
    },
    /// Time on a CPU that the timer missed.
    Running { key: SessionKey, thread: ThreadLabel, unix_ns: i64, ticks: u64 },
    /// So many tasks are suspended there, for a session that lists them.
    Listed { key: SessionKey, thread: ThreadLabel, stack: Option<Rc<WaitStack>>, count: u64 },
    /// So many threads may have waited or not in that span.
    Lost { span_ns: Range<u64>, threads: u64 },
}

/// What counting needs from outside.
#[derive(Clone, Copy)]
pub(super) struct Context<'a> {
    pub(super) processes: &'a Processes,
    pub(super) now: Moment,
}

#[derive(Default)]
pub(super) struct Threads {
    pub(super) ledgers: HashMap<TaskId, Ledger>,
    tasks: HashMap<Tid, TaskId>,
    gils: Gils,
    pub(super) due: Vec<Due>,
}

impl Threads {
    pub(super) fn gil_waiters(&self, pid: Pid, gil: u64) -> u32 {
        self.gils.waiters((pid, gil))
    }

    /// How many ticks a timer's sample of a thread counts for.
    pub(super) fn weigh_tick(&mut self, tid: Tid, key: SessionKey) -> u64 {
        let Some(ledger) = self.tasks.get(&tid).and_then(|task| self.ledgers.get_mut(task)) else { return 1 };
        ledger.open.iter_mut().for_each(|wait| wait.is_overtaken = true);
        let balance = ledger.cpu.iter_mut().find(|(other, _)| *other == key);
        balance.map_or(1, |(_, balance)| balance.weigh())
    }

    pub(super) fn open(&self, task: TaskId, start_ns: u64) -> Option<&OpenWait> {
        self.ledgers.get(&task)?.open.as_ref().filter(|open| open.start_ns == start_ns)
    }

    /// Takes the totals that came with a record. True if the sample's stack is wanted.
    pub(super) fn begin(
        &mut self,
        sample: &mut Sample,
        is_admitted: bool,
        (generation, sessions): (u64, &[WallSession]),
        context: Context,
    ) -> bool {
        let (wait, header) = (sample.raw.wait.unwrap_or_default(), sample.raw.header);
        let task = TaskId(wait.task);
        // The totals lack a wait that goes on.
        let is_waiting = wait.kind != WaitHeader::EXITED && wait.start_ns >= wait.totals.since_ns;
        let until_ns = if is_waiting { wait.start_ns } else { header.time_ns };
        let era = Era { generation, window_ns: window_start(context.now.to_unix_ns(until_ns)) };
        let ledger = self.ledger(task, wait.totals.since_ns, &sample.thread);
        ledger.is_admitted = is_admitted;
        ledger.sessions.clear();
        ledger.hear(&wait.totals, header.thread.gil, until_ns, era);
        self.collect_due(task, context);
        if matches!(wait.kind, WaitHeader::BEGUN | WaitHeader::EXITED) {
            self.balance_cpu(&wait, context.now.at(header.time_ns), sessions);
        }
        if wait.kind == WaitHeader::EXITED {
            self.forget(task, context);
        }
        let has_begun = matches!(wait.kind, WaitHeader::BEGUN | WaitHeader::BLOCKED);
        if has_begun {
            self.take_open(task, wait.start_ns, context);
            self.set_open(task, OpenWait::new(sample), wait.start_ns, context);
        }
        has_begun
    }

    fn ledger(&mut self, task: TaskId, since_ns: u64, thread: &ThreadLabel) -> &mut Ledger {
        let ledger = self.ledgers.entry(task).or_insert_with(|| Ledger::new(since_ns, thread.clone()));
        // A thread that calls exec takes its leader's id.
        if ledger.thread.tid != thread.tid {
            self.tasks.remove(&ledger.thread.tid);
        }
        self.tasks.insert(thread.tid, task);
        ledger.thread = thread.clone();
        ledger
    }

    pub(super) fn end(&mut self, end: &WaitEnd, context: Context) {
        let task = TaskId(end.task);
        let is_open = self.open(task, end.start_ns).is_some();
        let wait = is_open.then(|| self.take_open(task, end.end_ns, context)).flatten();
        let gil_waiters = self.gils.held_up_by(wait.as_ref());
        if let Some(ledger) = self.ledgers.get_mut(&task).filter(|ledger| ledger.since_ns <= end.start_ns) {
            ledger.end(wait, end, gil_waiters);
            self.collect_due(task, context);
        }
    }

    /// A wait that the census found still goes on, and so will have its end sent.
    pub(super) fn confirm(&mut self, task: TaskId) {
        if let Some(open) = self.ledgers.get_mut(&task).and_then(|ledger| ledger.open.as_mut()) {
            open.is_doubtful = false;
        }
    }

    /// Gives a wait that goes on the stack that was walked from outside.
    pub(super) fn give_stack(&mut self, task: TaskId, sample: &mut Sample, context: Context) {
        if let Some(old) = self.take_open(task, context.now.ns, context) {
            self.set_open(task, old.with_stack_of(OpenWait::new(sample)), context.now.ns, context);
        }
    }

    fn set_open(&mut self, task: TaskId, wait: OpenWait, time_ns: u64, context: Context) {
        self.count_holder(&wait, time_ns, context);
        if let Some(ledger) = self.ledgers.get_mut(&task) {
            self.gils.begin(task, &wait);
            ledger.open = Some(wait);
        }
    }

    fn take_open(&mut self, task: TaskId, time_ns: u64, context: Context) -> Option<OpenWait> {
        let wait = self.ledgers.get_mut(&task)?.open.take()?;
        self.count_holder(&wait, time_ns, context);
        self.gils.end(task, &wait);
        Some(wait)
    }

    /// Before a GIL gains or loses a waiter, counts its holder's own wait so far, with the number that it had.
    fn count_holder(&mut self, waiter: &OpenWait, until_ns: u64, context: Context) {
        if let Some(holder) = self.gils.holder_for(waiter) {
            self.count_open(holder, until_ns, context);
        }
    }

    fn count_open(&mut self, task: TaskId, until_ns: u64, context: Context) {
        if let Some(ledger) = self.ledgers.get_mut(&task) {
            ledger.count_open(until_ns, self.gils.held_up_by(ledger.open.as_ref()));
            self.collect_due(task, context);
        }
    }

    /// Counts all that is known of every thread's waits, those that go on too.
    pub(super) fn count_all(&mut self, context: Context) {
        self.ledgers.values_mut().for_each(|ledger| ledger.share_out(None));
        for task in self.ledgers.keys().copied().collect::<Vec<_>>() {
            self.count_open(task, context.now.ns, context);
        }
    }

    pub(super) fn forget(&mut self, task: TaskId, context: Context) {
        self.ledgers.entry(task).and_modify(|ledger| ledger.share_out(None));
        self.collect_due(task, context);
        self.take_open(task, context.now.ns, context);
        let tid = self.ledgers.remove(&task).map(|ledger| ledger.thread.tid);
        if let Some(tid) = tid.filter(|tid| self.tasks.get(tid) == Some(&task)) {
            self.tasks.remove(&tid);
        }
    }

    /// Tells each session's balance of the thread's time on a CPU.
    fn balance_cpu(&mut self, wait: &WaitHeader, time: Moment, sessions: &[WallSession]) {
        let Some(ledger) = self.ledgers.get_mut(&TaskId(wait.task)) else { return };
        let mut old = std::mem::take(&mut ledger.cpu);
        for session in sessions
            .iter()
            .filter(|session| session.span_ns.contains(&time.ns) && ledger.sessions.contains(&session.key))
        {
            // Ticks that are counted as lost must not be made up for as well.
            let known =
                old.iter().position(|(key, balance)| (*key, balance.lost) == (session.key, session.lost));
            let mut balance = known.map_or_else(
                || CpuBalance::new(wait.totals.run_ns, session.period_ns, session.lost),
                |at| old.swap_remove(at).1,
            );
            if let ticks @ 1.. = balance.update(wait.totals.run_ns, wait.kind == WaitHeader::EXITED) {
                self.due.push(Due::Running {
                    key: session.key,
                    thread: ledger.bare(State::Running),
                    unix_ns: time.unix_ns,
                    ticks,
                });
            }
            ledger.cpu.push((session.key, balance));
        }
    }

    fn collect_due(&mut self, task: TaskId, Context { processes, now }: Context) {
        let Some(Ledger { thread, sessions, is_admitted, due, .. }) = self.ledgers.get_mut(&task) else {
            return;
        };
        // A session may have chosen it since it was last seen.
        for key in processes.sessions_of(thread.pid) {
            if !sessions.contains(&key) && (key.slot() != ALWAYS_ON_SLOT || *is_admitted) {
                sessions.push(key);
            }
        }
        self.due.extend(due.drain(..).map(|(stretch, Attribution { thread, stack })| Due::Waiting {
            stretch,
            thread,
            stack,
            sessions: sessions.clone(),
            clock: now,
        }));
    }
}
