//! The stacks of threads that the census found blocked. A worker walks them from outside, and a walk counts if the
//! kernel then says that the wait still goes on.

use std::collections::VecDeque;
use std::rc::Rc;

use foldhash::HashMap;
use profiler_common::record::SampleHeader;
use profiler_common::walk::WalkEnd;
use profiler_model::inspection::{Failure, Reply, Request};
use profiler_model::record::RawSample;
use profiler_model::time::SECOND;
use profiler_model::{Pid, TaskId, Tid};

use super::threads::Threads;
use crate::code::CodeCatalog;
use crate::processes::Processes;
use crate::protocol::{KernelCommand, Ticket};
use crate::retry::{Retry, unexpected};
use crate::round::Round;
use crate::stacks::WaitStack;

const THREADS_IN_REQUEST: usize = 1024;
/// A wait counts without its stack after so long, until that comes.
const LONGEST_DOUBT_NS: u64 = SECOND;
/// A thread whose stack lacked a table is walked again after this, and then ever more seldom.
const FIRST_REST_NS: u64 = 4 * SECOND;

/// A thread as the census found it, with its registers and kernel frames.
pub(super) struct Blocked {
    raw: Box<RawSample>,
    rest_ns: u64,
}

impl Blocked {
    pub(super) fn wait(&self) -> (TaskId, u64) {
        self.raw.wait.map_or_else(Default::default, |wait| (TaskId(wait.task), wait.start_ns))
    }

    fn goes_on(&self, threads: &Threads) -> bool {
        let (task, start_ns) = self.wait();
        threads.open(task, start_ns).is_some()
    }
}

/// Why the kernel is asked about a thread.
pub(super) enum Check {
    /// The census may have found the wait just as it ended.
    GoesOn {
        task: TaskId,
        start_ns: u64,
    },
    Walked(Blocked, Box<RawSample>),
    /// Nothing has been heard of it for long.
    Silent(TaskId),
}

#[derive(Default)]
struct ProcessWalks {
    found: HashMap<TaskId, Blocked>,
    asked: Vec<Blocked>,
    retry: Retry,
    /// When the oldest of these was found.
    since_ns: u64,
}

#[derive(Default)]
pub(super) struct Walks {
    by_process: HashMap<Pid, ProcessWalks>,
    /// Each with the time at which it is checked, stack or no stack.
    doubtful: VecDeque<(u64, TaskId, u64)>,
    /// For the next command, and for those that are to be answered.
    pub(super) checks: Vec<Check>,
    asked_checks: VecDeque<Vec<Check>>,
    /// Walked, each with its stack and the time at which that is looked at.
    watched: Vec<(u64, Blocked, Rc<WaitStack>)>,
}

impl Walks {
    pub(super) fn add(&mut self, raw: Box<RawSample>, now_ns: u64) {
        let blocked = Blocked { raw, rest_ns: FIRST_REST_NS };
        let (task, start_ns) = blocked.wait();
        if blocked.raw.header.first_sp == 0 {
            return self.checks.push(Check::GoesOn { task, start_ns });
        }
        if self.by_process.get(&Pid(blocked.raw.header.pid)).is_some_and(|walks| walks.retry.is_failing()) {
            self.checks.push(Check::GoesOn { task, start_ns });
        } else {
            self.doubtful.push_back((now_ns + LONGEST_DOUBT_NS, task, start_ns));
        }
        self.queue(blocked, now_ns);
    }

    fn queue(&mut self, blocked: Blocked, now_ns: u64) {
        let walks = self.by_process.entry(Pid(blocked.raw.header.pid)).or_default();
        if walks.found.is_empty() && walks.asked.is_empty() {
            walks.since_ns = now_ns;
        }
        walks.found.insert(blocked.wait().0, blocked);
    }

    /// Whether stacks can be expected of threads that were found until then.
    pub(super) fn awaits(&self, time_ns: u64, is_wanted: impl Fn(Pid) -> bool) -> bool {
        let is_walking = |(pid, walks): (&Pid, &ProcessWalks)| {
            walks.since_ns <= time_ns && !walks.retry.is_failing() && is_wanted(*pid)
        };
        !self.checks.is_empty() || self.has_walked_unchecked() || self.by_process.iter().any(is_walking)
    }

    fn has_walked_unchecked(&self) -> bool {
        self.asked_checks.iter().flatten().any(|check| !matches!(check, Check::Silent(_)))
    }

    /// No walks are begun without `has_room` for their copies of the stacks.
    pub(super) fn advance(
        &mut self,
        threads: &Threads,
        processes: &Processes,
        has_room: bool,
        round: &mut Round,
    ) {
        let now_ns = round.now.ns;
        while let Some((_, task, start_ns)) = self.doubtful.pop_front_if(|(due_ns, ..)| *due_ns <= now_ns) {
            if threads.open(task, start_ns).is_some_and(|open| open.is_doubtful) {
                self.checks.push(Check::GoesOn { task, start_ns });
            }
        }
        self.by_process.retain(|pid, walks| {
            let Some(process) = processes.get(*pid) else { return walks.retry.is_asking() };
            if has_room && walks.retry.is_due(now_ns) && !process.program.is_settling(now_ns) {
                walks.found.retain(|_, blocked| blocked.goes_on(threads));
                walks.asked = walks
                    .found
                    .extract_if(|_, _| true)
                    .take(THREADS_IN_REQUEST)
                    .map(|(_, blocked)| blocked)
                    .collect();
                let Some(first) = walks.asked.first().filter(|_| walks.retry.begin(now_ns)) else {
                    return false;
                };
                let instances =
                    process.program.runtimes().instances().map(|instance| (**instance).clone()).collect();
                let with_pointer = |Blocked { raw, .. }: &Blocked| {
                    ((**raw).clone(), raw.wait.map_or(0, |wait| wait.thread_pointer))
                };
                let request = Request::WalkThreads {
                    instances,
                    threads: walks.asked.iter().map(with_pointer).collect(),
                };
                round.inspect(
                    Ticket::WalkThreads(*pid),
                    process.program.memory(Tid(first.raw.header.tid)),
                    request,
                );
            }
            true
        });
        if !self.checks.is_empty() {
            let task = |check: &Check| match check {
                Check::GoesOn { task, .. } | Check::Silent(task) => *task,
                Check::Walked(blocked, _) => blocked.wait().0,
            };
            round.kernel(KernelCommand::CheckWaits(self.checks.iter().map(task).collect()));
            self.asked_checks.push_back(std::mem::take(&mut self.checks));
        }
    }

    pub(super) fn walked(
        &mut self,
        pid: Pid,
        reply: Result<Reply, Failure>,
        codes: &mut CodeCatalog,
        now_ns: u64,
    ) {
        let Some(walks) = self.by_process.get_mut(&pid) else { return };
        let reply = reply.and_then(|reply| match reply {
            Reply::Samples(walked, parts)
                if !walked.is_empty() && walked.iter().all(RawSample::is_well_formed) =>
            {
                Ok((walked, parts))
            }
            _ => Err(unexpected()),
        });
        // Memory is not a file, which would stay malformed.
        let failure = reply
            .as_ref()
            .err()
            .map(|failure| if let Failure::Malformed(_) = failure { unexpected() } else { failure.clone() });
        walks.retry.settle(failure.as_ref(), now_ns);
        let (walked, parts) = reply.unwrap_or_default();
        parts.into_iter().for_each(|part| codes.learn(part, now_ns));
        let mut asked = std::mem::take(&mut walks.asked).into_iter();
        for (mut raw, blocked) in walked.into_iter().zip(&mut asked) {
            // A worker says only what is on the stack.
            let SampleHeader { pid, tid, session, probe, time_ns, cgroup, access, thread_name, .. } =
                blocked.raw.header;
            raw.header = SampleHeader {
                pid,
                tid,
                session,
                probe,
                time_ns,
                cgroup,
                access,
                thread_name,
                view_ns: now_ns,
                ..raw.header
            };
            raw.wait = blocked.raw.wait;
            self.checks.push(Check::Walked(blocked, raw.into()));
        }
        for blocked in asked {
            let (task, start_ns) = blocked.wait();
            self.checks.extend(failure.is_some().then_some(Check::GoesOn { task, start_ns }));
            walks.found.entry(task).or_insert(blocked);
        }
        if walks.found.is_empty() {
            self.by_process.remove(&pid);
        }
    }

    /// What the oldest command that has not been answered was for.
    pub(super) fn take_checks(&mut self) -> Vec<Check> {
        self.asked_checks.pop_front().unwrap_or_default()
    }

    pub(super) fn watch(&mut self, blocked: Blocked, stack: Rc<WaitStack>, now_ns: u64) {
        self.watched.push((now_ns + blocked.rest_ns, blocked, stack));
    }

    /// A thread may wait for days, so a stack that was cut because a worker was slow is not left so.
    pub(super) fn sweep(&mut self, threads: &Threads, now_ns: u64) {
        self.by_process
            .values_mut()
            .for_each(|walks| walks.found.retain(|_, blocked| blocked.goes_on(threads)));
        for (due_ns, blocked, stack) in std::mem::take(&mut self.watched) {
            let is_cut = |(_, end): &(_, WalkEnd)| {
                matches!(end, WalkEnd::NeedsTable | WalkEnd::CopyExhausted | WalkEnd::InterpreterNotKnown)
            };
            match stack.get().map(is_cut).filter(|_| due_ns <= now_ns) {
                _ if !blocked.goes_on(threads) => {}
                None => self.watched.push((due_ns, blocked, stack)),
                Some(true) => self.queue(Blocked { rest_ns: 2 * blocked.rest_ns, ..blocked }, now_ns),
                Some(false) => {}
            }
        }
    }
}
