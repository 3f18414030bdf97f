//! Having workers read the names of threads, for the processes that have an interpreter and several threads.

use foldhash::HashSet;
use profiler_common::maps::{ALWAYS_ON_SLOT, SessionKey};
use profiler_model::inspection::{Failure, Reply, Request};
use profiler_model::time::{MILLISECOND, SECOND};
use profiler_model::{LateText, Pid, ProgramId, Tid};

use super::Processes;
use super::threads::{REST_FOR_THREAD_NS, Rests};
use crate::protocol::Ticket;
use crate::retry::unexpected;
use crate::round::Round;

/// All processes together are read this often, and so much more in a burst.
const READ_EVERY_NS: u64 = 5 * MILLISECOND;
const BURST_NS: u64 = 5 * SECOND;

#[derive(Default)]
pub(super) struct ThreadReads {
    /// Those that may want a read, or await one.
    wanted: HashSet<Pid>,
    /// When the reads so far would have been made, at the rate that is allowed.
    paid_ns: u64,
}

impl Processes {
    /// Whether a session other than history samples it.
    pub(super) fn is_in_recording(&self, pid: Pid) -> bool {
        self.sessions_of(pid).any(|key| key.slot() != ALWAYS_ON_SLOT)
    }

    pub(super) fn thread_started(&mut self, pid: Pid, tid: Tid, now_ns: u64) {
        let Some(process) = self.all.get_mut(&pid) else { return };
        process.threads = process.threads.map(|threads| threads + 1);
        process.named_threads.start(tid);
        // It may be gone before its first sample is here.
        if self.is_in_recording(pid) {
            self.want_thread_name(pid, tid, now_ns);
            self.want_thread_name(pid, pid.leader(), now_ns);
        }
    }

    /// For a sample.
    pub(super) fn want_thread_name(&mut self, pid: Pid, tid: Tid, now_ns: u64) -> Option<LateText> {
        let process = self.all.get_mut(&pid)?;
        let (program, threads, is_leader) =
            (&process.program, &mut process.named_threads, tid == pid.leader());
        threads.has_several |= !is_leader;
        if !threads.has_several || program.runtimes().interpreter().is_none() && !program.is_unsettled() {
            return threads.unread_name(is_leader);
        }
        self.thread_reads.wanted.insert(pid);
        threads.want(tid, is_leader, now_ns)
    }

    /// For a wait that may have begun long ago.
    pub(crate) fn thread_name(&self, pid: Pid, tid: Tid) -> Option<LateText> {
        self.all.get(&pid)?.named_threads.name(tid)
    }

    pub(super) fn awaits_thread_names(&self, key: SessionKey, time_ns: u64) -> bool {
        self.thread_reads.wanted.iter().any(|pid| {
            self.all.get(pid).is_some_and(|process| {
                process.named_threads.awaits(time_ns) && process.program.runtimes().interpreter().is_some()
            }) && self.sessions_of(*pid).any(|other| other == key)
        })
    }

    pub(super) fn ask_for_thread_names(&mut self, is_hurried: bool, round: &mut Round) {
        let mut wanted = std::mem::take(&mut self.thread_reads.wanted);
        wanted.retain(|pid| self.ask_about_threads(*pid, is_hurried, round));
        self.thread_reads.wanted = wanted;
    }

    /// False if it wants nothing more.
    fn ask_about_threads(&mut self, pid: Pid, is_hurried: bool, round: &mut Round) -> bool {
        let (is_recorded, now_ns) = (self.is_in_recording(pid), round.now.ns);
        let Some(process) = self.all.get_mut(&pid).filter(|process| !process.is_dead()) else { return false };
        let (program, threads) = (&process.program, &mut process.named_threads);
        let rests = if is_recorded { Rests::RECORDING } else { Rests::HISTORY };
        let Some(due_ns) = threads.due_ns(rests, is_hurried) else { return threads.is_asking() };
        let due_ns = due_ns.max(self.thread_reads.paid_ns.saturating_sub(BURST_NS));
        if now_ns < due_ns || !threads.may_ask(now_ns) {
            // History's rounds come often enough.
            if now_ns < due_ns && (is_recorded || is_hurried) {
                round.wake_at(due_ns);
            }
            return true;
        }
        threads.sweep(now_ns);
        let Some(instance) = program.runtimes().interpreter().map(|found| found.instance_for_worker()) else {
            if !program.is_unsettled() {
                threads.forget_all();
            }
            return program.is_unsettled();
        };
        let Some(list) = threads.begin_read(pid.leader(), now_ns) else { return false };
        let cost_ns = READ_EVERY_NS + list.threads.len() as u64 * REST_FOR_THREAD_NS;
        self.thread_reads.paid_ns = self.thread_reads.paid_ns.max(now_ns) + cost_ns;
        let memory = program.memory(list.threads[0].tid);
        round.inspect(Ticket::ThreadNames(pid, program.id), memory, Request::NameThreads { instance, list });
        true
    }

    pub(crate) fn threads_named(
        &mut self,
        (pid, id): (Pid, ProgramId),
        reply: Result<Reply, Failure>,
        now_ns: u64,
    ) {
        if let Some(process) = self.all.get_mut(&pid).filter(|process| process.program.id == id) {
            let list =
                reply.and_then(
                    |reply| if let Reply::Threads(list) = reply { Ok(list) } else { Err(unexpected()) },
                );
            process.named_threads.read(list, now_ns);
            self.thread_reads.wanted.insert(pid);
        }
    }
}
