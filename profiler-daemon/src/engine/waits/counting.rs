//! From the kernel's records of waits to the threads' ledgers, and from those to the stores.

use std::sync::Arc;

use profiler_common::maps::{ALWAYS_ON_SLOT, SessionKey};
use profiler_common::wait::{WaitEnd, WaitHeader};
use profiler_common::walk::WalkEnd;
use profiler_report::State;
use profiler_report::text::total;

use super::cpu::CpuBalance;
use super::ledger::{Era, Ledger};
use super::open::{Heading, OpenWait, Portion, WaitStack};
use crate::clock::Now;
use crate::engine::{Engine, samplings};
use crate::stack::{RawSample, Sample, outside};
use crate::store::window_start;
use crate::symbolize::Site;

impl Engine {
    /// Gives the sample if its stack is wanted.
    pub(in crate::engine) fn begin_wait(&mut self, raw: Box<RawSample>, now: Now) -> Option<Sample> {
        let (header, wait) =
            (raw.header, raw.wait.filter(|wait| wait.totals.since_ns >= self.waits.cleared_ns)?);
        // The kernel learns that a thread is no longer chosen only as it next leaves a CPU.
        if self.processes.sessions_of(header.pid).is_empty()
            && self.wall_samplings().all(|sampling| sampling.session != SessionKey(header.session))
        {
            self.forget_thread(wait.task, now);
            return None;
        }
        if self.waits.threads.get(&wait.task).is_some_and(|ledger| ledger.since_ns != wait.totals.since_ns) {
            self.forget_thread(wait.task, now);
        }
        if wait.kind == WaitHeader::BLOCKED {
            self.blocked.push(raw.clone());
            if self.waits.open(wait.task, wait.start_ns).is_some() {
                return None;
            }
        }
        let is_admitted = self.cgroups.admit(header.cgroup);
        let mut sample = self.sample_of(raw, now);
        // The totals lack a wait that goes on.
        let is_waiting = wait.kind != WaitHeader::EXITED && wait.start_ns >= wait.totals.since_ns;
        let until_ns = if is_waiting { wait.start_ns } else { header.time_ns };
        let era = Era {
            generation: self.waits.control.generation,
            window_ns: window_start(now.to_unix_ns(until_ns)),
        };
        let ledger = self.waits.ledger(wait.task, wait.totals.since_ns, &sample.thread);
        ledger.is_admitted = is_admitted;
        ledger.sessions.clear();
        ledger.hear(&wait.totals, header.thread.gil, until_ns, era);
        self.store_due(wait.task, now);
        if matches!(wait.kind, WaitHeader::BEGUN | WaitHeader::EXITED) {
            self.balance_cpu(&wait, header.time_ns, now);
        }
        if wait.kind == WaitHeader::EXITED {
            self.forget_thread(wait.task, now);
        }
        if !matches!(wait.kind, WaitHeader::BEGUN | WaitHeader::BLOCKED) {
            self.pool.give_back(sample.raw);
            return None;
        }
        self.take_open(wait.task, wait.start_ns, now);
        self.open_wait(wait.task, OpenWait::new(&mut sample), wait.start_ns, now);
        Some(sample)
    }

    pub(in crate::engine) fn end_wait(&mut self, end: WaitEnd, now: Now) {
        let is_open = self.waits.open(end.task, end.start_ns).is_some();
        let wait = is_open.then(|| self.take_open(end.task, end.end_ns, now)).flatten();
        let gil_waiters = self.waits.gils.held_up_by(wait.as_ref());
        let ledger = self.waits.threads.get_mut(&end.task).filter(|ledger| ledger.since_ns <= end.start_ns);
        if let Some(ledger) = ledger {
            ledger.end(wait, &end, gil_waiters);
            self.store_due(end.task, now);
        }
    }

    fn open_wait(&mut self, task: u64, wait: OpenWait, time_ns: u64, now: Now) {
        self.count_holder(&wait, time_ns, now);
        if let Some(ledger) = self.waits.threads.get_mut(&task) {
            self.waits.gils.begin(task, &wait);
            ledger.open = Some(wait);
        }
    }

    fn take_open(&mut self, task: u64, time_ns: u64, now: Now) -> Option<OpenWait> {
        let wait = self.waits.threads.get_mut(&task)?.open.take()?;
        self.count_holder(&wait, time_ns, now);
        self.waits.gils.end(task, &wait);
        Some(wait)
    }

    /// Before a GIL gains or loses a waiter, counts its holder's own wait so far, with the number that it had.
    fn count_holder(&mut self, waiter: &OpenWait, until_ns: u64, now: Now) {
        if let Some(holder) = self.waits.gils.holder_for(waiter) {
            self.count_open(holder, until_ns, now);
        }
    }

    fn count_open(&mut self, task: u64, until_ns: u64, now: Now) {
        if let Some(ledger) = self.waits.threads.get_mut(&task) {
            ledger.count_open(until_ns, self.waits.gils.held_up_by(ledger.open.as_ref()));
            self.store_due(task, now);
        }
    }

    /// Counts all that is known of every thread's waits, those that go on too.
    pub(in crate::engine) fn count_open_waits(&mut self, now: Now) {
        self.waits.threads.values_mut().for_each(|ledger| ledger.share_out(None));
        for task in self.waits.threads.keys().copied().collect::<Vec<_>>() {
            self.count_open(task, now.ns, now);
        }
    }

    pub(super) fn forget_thread(&mut self, task: u64, now: Now) {
        self.waits.threads.entry(task).and_modify(|ledger| ledger.share_out(None));
        self.store_due(task, now);
        self.take_open(task, now.ns, now);
        self.waits.remove(task);
    }

    /// Walks the threads that the census found, a process at a time, and keeps the stacks of those that lay still.
    pub(in crate::engine) fn walk_blocked(&mut self, now: Now) -> Vec<Sample> {
        let mut raws = std::mem::take(&mut self.blocked);
        raws.retain(|raw| raw.wait.is_some_and(|wait| self.waits.open(wait.task, wait.start_ns).is_some()));
        let found: Vec<WaitHeader> = raws.iter().filter_map(|raw| raw.wait).collect();
        raws.retain(|raw| raw.header.first_sp != 0);
        raws.sort_by_key(|raw| raw.header.pid);
        let mut samples = Vec::new();
        while let Some(pid) = raws.last().map(|raw| raw.header.pid) {
            let bare = raws.split_off(raws.partition_point(|raw| raw.header.pid < pid));
            let process = self.processes.sampled(pid, SessionKey(bare[0].header.session), true, now.ns);
            let walked = process.and_then(|process| outside::walk(bare, process, &mut self.codes, now.ns));
            for mut raw in walked.into_iter().flatten() {
                let Some(wait) = raw.wait.filter(|wait| self.waits.goes_on(wait)) else { continue };
                let Some(old) = self.take_open(wait.task, now.ns, now) else { continue };
                raw.header.view_ns = now.ns;
                let mut sample = self.sample_of(raw, now);
                self.open_wait(wait.task, old.with_stack_of(OpenWait::new(&mut sample)), now.ns, now);
                samples.push(sample);
            }
        }
        found.iter().for_each(|wait| self.waits.confirm(wait));
        samples
    }

    /// Tells each session's balance of the thread's time on a CPU.
    fn balance_cpu(&mut self, wait: &WaitHeader, time_ns: u64, now: Now) {
        let Some(ledger) = self.waits.threads.get_mut(&wait.task) else { return };
        let mut old = std::mem::take(&mut ledger.cpu);
        let samplings = samplings(&mut self.always_on, &mut self.recordings, &mut []).filter(|sampling| {
            sampling.store.has_waits
                && sampling.wall_ns.contains(&time_ns)
                && ledger.sessions.contains(&sampling.session)
        });
        let mut new = Vec::new();
        for sampling in samplings {
            // Ticks that are in the books as lost must not be made up for as well.
            let lost = total(&sampling.books.lost);
            let known = old
                .iter()
                .position(|(session, balance)| (*session, balance.lost) == (sampling.session, lost));
            let mut balance = known.map_or_else(
                || CpuBalance::new(wait.totals.run_ns, sampling.period_ns, lost),
                |at| old.swap_remove(at).1,
            );
            if let missed @ 1.. = balance.update(wait.totals.run_ns, wait.kind == WaitHeader::EXITED) {
                let marker = self.assembler.symbolizer.marker(WalkEnd::StackNotTaken);
                let stack = (std::iter::once(&marker), WalkEnd::StackNotTaken);
                sampling.books.taken += missed;
                sampling.add_many(now.to_unix_ns(time_ns), ledger.bare(State::Running), stack, missed);
            }
            new.push((sampling.session, balance));
        }
        ledger.cpu = new;
    }

    fn store_due(&mut self, task: u64, now: Now) {
        let Some(ledger) = self.waits.threads.get_mut(&task) else { return };
        let Ledger { thread, sessions, is_admitted, due, .. } = ledger;
        // A session may have chosen it since it was last seen.
        for session in self.processes.sessions_of(thread.pid) {
            if !sessions.contains(&session) && (session.slot() != ALWAYS_ON_SLOT || *is_admitted) {
                sessions.push(session);
            }
        }
        let sessions = sessions.clone();
        for (stretch, Heading { thread, stack }) in std::mem::take(due) {
            let portion = Portion { stretch, thread, sessions: sessions.clone(), now };
            match stack {
                Some(stack) => self.add_portion(&stack, portion),
                None => {
                    let marker = self.assembler.symbolizer.marker(WalkEnd::StackNotTaken);
                    self.store_portion((&[marker], WalkEnd::StackNotTaken), portion);
                }
            }
        }
    }

    fn add_portion(&mut self, stack: &WaitStack, portion: Portion) {
        if let Some(stack) = stack.or_keep(&portion) {
            self.store_portion(stack, portion);
        }
    }

    fn store_portion(&mut self, (sites, end): (&[Arc<Site>], WalkEnd), portion: Portion) {
        let Portion { stretch, thread, sessions, now } = portion;
        for sampling in self.wall_samplings().filter(|sampling| sessions.contains(&sampling.session)) {
            let (mut from_ns, until_ns) = (
                stretch.span_ns.start.max(sampling.wall_ns.start),
                stretch.span_ns.end.min(sampling.wall_ns.end),
            );
            while from_ns < until_ns {
                let unix_ns = now.to_unix_ns(from_ns);
                let next_ns = until_ns.min(from_ns + sampling.store.step_end(unix_ns).abs_diff(unix_ns));
                if let count @ 1.. = stretch.ticks(from_ns..next_ns, sampling.period_ns, thread.tid) {
                    sampling.books.taken += count;
                    sampling.add_many(unix_ns, thread.clone(), (sites.iter(), end), count);
                }
                from_ns = next_ns;
            }
        }
    }

    /// A wait's stack has been assembled.
    pub(in crate::engine) fn give_stack(&mut self, stack: &WaitStack) {
        stack.take_kept().into_iter().for_each(|portion| self.add_portion(stack, portion));
    }
}
