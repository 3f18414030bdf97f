//! Time off the CPU, for the sessions that measure wall time. See [`profiler_common::wait`].

mod open;
mod ticks;

use anyhow::Result;
use foldhash::HashMap;
use profiler_common::maps::{ALWAYS_ON_SLOT, Session};
use profiler_common::wait::{SHORTEST_SPACING_NS, WaitControl, WaitEnd, WaitHeader};
use profiler_report::State;

pub(crate) use self::open::WaitStack;
use self::open::{OpenWait, Portion};
use super::sampling::Sampling;
use super::{Engine, samplings};
use crate::bpf::Scheduler;
use crate::clock::{self, MILLISECOND, Now, SECOND};
use crate::stack::{RawSample, Sample, outside};

/// Even a slow timer's waits have their stacks taken this often at one place.
const LONGEST_SPACING_NS: u64 = 20 * MILLISECOND;
const RECORDING_CENSUS_NS: u64 = 100 * MILLISECOND;
const HISTORY_CENSUS_NS: u64 = SECOND;
/// A census waits so long for new files to be inspected, since the stacks that it takes are final.
const INSPECTION_NS: u64 = SECOND;
const ENDS_LOST: &str = "end_of_wait_lost";

pub(super) struct Waits {
    scheduler: Scheduler,
    control: WaitControl,
    /// By task.
    open: HashMap<u64, OpenWait>,
    /// How many threads wait for each GIL, by process and address.
    gil_waiters: HashMap<(u32, u64), u64>,
    /// The task that waits while it holds each.
    gil_holders: HashMap<(u32, u64), u64>,
    next_census_ns: u64,
    last_census_ns: u64,
    lost_ends: u64,
    /// No end had been lost by then.
    sound_ns: u64,
}

impl Waits {
    pub(super) fn new(scheduler: Scheduler) -> Self {
        let (control, open, gil_waiters, gil_holders) = Default::default();
        Self {
            scheduler,
            control,
            open,
            gil_waiters,
            gil_holders,
            next_census_ns: 0,
            last_census_ns: 0,
            lost_ends: 0,
            sound_ns: 0,
        }
    }

    /// When the engine must next come by.
    pub(super) fn deadline_ns(&self) -> Option<u64> {
        self.scheduler.is_attached().then_some(self.next_census_ns)
    }

    pub(super) fn gil_waiters(&self, pid: u32, gil: u64) -> u32 {
        self.gil_waiters.get(&(pid, gil)).map_or(0, |count| *count as u32)
    }

    fn insert(&mut self, task: u64, wait: OpenWait) {
        if wait.state == State::GilWait {
            *self.gil_waiters.entry(wait.gil()).or_default() += 1;
        }
        if wait.holds_gil {
            self.gil_holders.insert(wait.gil(), task);
        }
        self.open.insert(task, wait);
    }

    fn remove(&mut self, task: u64) -> Option<OpenWait> {
        let wait = self.open.remove(&task)?;
        if wait.state == State::GilWait {
            self.gil_waiters.entry(wait.gil()).and_modify(|count| *count -= 1);
            if self.gil_waiters.get(&wait.gil()) == Some(&0) {
                self.gil_waiters.remove(&wait.gil());
            }
        }
        if self.gil_holders.get(&wait.gil()) == Some(&task) {
            self.gil_holders.remove(&wait.gil());
        }
        Some(wait)
    }

    fn forget_all(&mut self) {
        self.scheduler.detach();
        (self.open, self.gil_waiters, self.gil_holders) = Default::default();
    }
}

impl Engine {
    fn wall_samplings(&mut self) -> impl Iterator<Item = &mut Sampling> {
        samplings(&mut self.always_on, &mut self.recordings, &mut [])
            .filter(|sampling| sampling.store.has_waits)
    }

    /// Tells the kernel which sessions want waits. `starting` is one that is in no list at the moment.
    pub(super) fn follow_waits(&mut self, starting: Option<&Sampling>) -> Result<()> {
        let running = self.wall_samplings().filter(|sampling| sampling.wall_ns.start != u64::MAX);
        let wanted: Vec<(Session, u64)> = running
            .map(|sampling| &*sampling)
            .chain(starting)
            .map(|each| (each.session, each.period_ns))
            .collect();
        let waits = &mut self.waits;
        if wanted.is_empty() {
            if waits.scheduler.is_attached() {
                waits.forget_all();
            }
            return Ok(());
        }
        waits.control = WaitControl {
            generation: waits.control.generation + 1,
            everything: wanted
                .iter()
                .find(|(session, _)| session.samples_everything())
                .map_or(0, |(session, _)| session.0),
            slots: wanted.iter().fold(0, |slots, (session, _)| slots | 1 << session.slot()),
            least_spacing_ns: wanted
                .iter()
                .map(|(_, period_ns)| (*period_ns).max(SHORTEST_SPACING_NS))
                .fold(LONGEST_SPACING_NS, u64::min),
        };
        // The generation last, so that no thread is chosen by the old rules under the new number.
        waits
            .scheduler
            .control
            .set(0, WaitControl { generation: waits.control.generation - 1, ..waits.control });
        waits.scheduler.control.set(0, waits.control);
        if !waits.scheduler.is_attached() {
            waits.scheduler.attach(&mut self.kernel)?;
        }
        self.take_census();
        Ok(())
    }

    /// Has the kernel tell of the long waits that we lack.
    pub(super) fn take_census(&mut self) {
        if !self.waits.scheduler.is_attached() {
            return;
        }
        let began_ns = clock::monotonic_ns();
        if let Err(error) = self.waits.scheduler.take_census(&mut self.kernel) {
            tracing::error!("cannot list the threads that wait: {error:#}");
        }
        let is_recording = self.waits.control.slots != 1 << ALWAYS_ON_SLOT;
        let (now_ns, rest_ns) =
            (clock::monotonic_ns(), if is_recording { RECORDING_CENSUS_NS } else { HISTORY_CENSUS_NS });
        // With very many threads it takes a hundredth of the time at most.
        self.waits.next_census_ns =
            now_ns + rest_ns.max(100 * (now_ns - began_ns)).min(2 * HISTORY_CENSUS_NS);
        self.waits.last_census_ns = now_ns;
    }

    pub(super) fn take_census_unless_recent(&mut self, now: Now) {
        if self.waits.last_census_ns + RECORDING_CENSUS_NS < now.ns {
            self.take_census();
        }
    }

    pub(super) fn advance_waits(&mut self, now: Now) {
        if !self.waits.scheduler.is_attached() {
            return;
        }
        let lost_ends = self.waits.scheduler.lost_ends.get(0).unwrap_or(0);
        if std::mem::replace(&mut self.waits.lost_ends, lost_ends) != lost_ends {
            return self.start_waits_again(now);
        }
        self.waits.sound_ns = now.ns;
        if self.waits.next_census_ns <= now.ns {
            if self.processes.binaries.is_inspecting() && now.ns < self.waits.last_census_ns + INSPECTION_NS {
                self.waits.next_census_ns = now.ns + RECORDING_CENSUS_NS / 4;
            } else {
                self.take_census();
            }
        }
    }

    /// Any wait that we hold open may have ended.
    fn start_waits_again(&mut self, now: Now) {
        let (sound_ns, threads) = (self.waits.sound_ns, self.waits.open.len().max(1) as u64);
        self.count_open_waits(Now { ns: sound_ns, unix_ns: now.to_unix_ns(sound_ns) });
        for sampling in self.wall_samplings() {
            let count = threads * (now.ns - sound_ns).div_ceil(sampling.period_ns);
            sampling.books.taken += count;
            sampling.lose(now.to_unix_ns(sound_ns)..now.unix_ns, ENDS_LOST, count);
        }
        self.waits.forget_all();
        self.waits.sound_ns = now.ns;
        if let Err(error) = self.follow_waits(None) {
            tracing::error!("waits are no longer measured: {error:#}");
        }
    }

    /// Walks the threads that the census found, a process at a time, and keeps the stacks of those that lay still.
    pub(super) fn walk_blocked(&mut self, now: Now) -> Vec<Sample> {
        let mut raws = std::mem::take(&mut self.blocked);
        raws.sort_by_key(|raw| raw.header.pid);
        let mut samples = Vec::new();
        while let Some(pid) = raws.last().map(|raw| raw.header.pid) {
            let bare = raws.split_off(raws.partition_point(|raw| raw.header.pid < pid));
            let process = self.processes.sampled(pid, Session(bare[0].header.session), true, now.ns);
            let walked =
                process.and_then(|process| outside::walk(bare.clone(), process, &mut self.codes, now.ns));
            let mut walked = walked.into_iter().flatten();
            for bare in bare {
                let (Some(wait), walked) = (bare.wait, walked.next()) else { continue };
                let is_still = self
                    .waits
                    .scheduler
                    .thread(wait.task)
                    .is_some_and(|thread| thread.start_ns == wait.start_ns);
                let Some(open) =
                    self.waits.open.get(&wait.task).filter(|open| open.start_ns == wait.start_ns)
                else {
                    continue;
                };
                if let Some(mut raw) = walked.filter(|_| is_still) {
                    raw.header.view_ns = now.ns;
                    let mut sample = self.sample_of(raw, now);
                    let Some(old) = self.waits.remove(wait.task) else { continue };
                    let new = OpenWait::new(&mut sample, old.sessions.clone());
                    self.count_holder(new.awaited_gil(), now.ns, now);
                    self.waits.insert(wait.task, old.with_stack_of(new));
                    samples.push(sample);
                } else if open.is_doubtful && is_still {
                    self.waits.open.entry(wait.task).and_modify(|open| open.is_doubtful = false);
                }
            }
        }
        samples
    }

    /// Gives the sample if its stack is wanted.
    pub(super) fn begin_wait(&mut self, raw: Box<RawSample>, now: Now) -> Option<Sample> {
        let (header, wait) = (raw.header, raw.wait?);
        if wait.kind == WaitHeader::BLOCKED {
            self.blocked.push(raw.clone());
            if self.waits.open.get(&wait.task).is_some_and(|open| open.start_ns == wait.start_ns) {
                return None;
            }
        }
        let is_admitted = self.cgroups.admit(header.cgroup);
        let mut sample = self.sample_of(raw, now);
        let mut sessions = self.processes.sessions_of(header.pid);
        sessions.retain(|session| session.slot() != ALWAYS_ON_SLOT || is_admitted);
        let mut open = OpenWait::new(&mut sample, sessions);
        open.is_admitted = is_admitted;
        if wait.kind == WaitHeader::UNSEEN {
            self.count(&mut open, 0, header.time_ns, now);
        } else {
            self.count_holder(open.awaited_gil(), wait.start_ns, now);
            self.waits.remove(wait.task);
            self.waits.insert(wait.task, open);
        }
        Some(sample)
    }

    pub(super) fn end_wait(&mut self, end: WaitEnd, now: Now) {
        let Some(open) = self.waits.open.get(&end.task).filter(|open| open.start_ns == end.start_ns) else {
            return;
        };
        self.count_holder(open.awaited_gil(), end.end_ns, now);
        if let Some(mut open) = self.waits.remove(end.task) {
            self.count(&mut open, end.woken_ns, end.end_ns, now);
        }
    }

    /// Before a GIL gains or loses a waiter, counts its holder's own wait so far, with the number that it had.
    fn count_holder(&mut self, gil: Option<(u32, u64)>, until_ns: u64, now: Now) {
        let task = gil.and_then(|gil| self.waits.gil_holders.get(&gil)).copied();
        let Some((task, mut holder)) = task.and_then(|task| self.waits.open.remove_entry(&task)) else {
            return;
        };
        if !holder.is_doubtful {
            self.count(&mut holder, 0, until_ns, now);
        }
        self.waits.open.insert(task, holder);
    }

    /// Counts what the waits that go on have lasted so far.
    pub(super) fn count_open_waits(&mut self, now: Now) {
        let mut open = std::mem::take(&mut self.waits.open);
        for wait in open.values_mut().filter(|wait| !wait.is_doubtful) {
            self.count(wait, 0, now.ns, now);
        }
        self.waits.open = open;
    }

    fn count(&mut self, wait: &mut OpenWait, woken_ns: u64, until_ns: u64, now: Now) {
        let (pid, gil) = wait.gil();
        let gil_waiters = wait.holds_gil.then(|| self.waits.gil_waiters(pid, gil));
        // A session may have chosen it since it began.
        for session in self.processes.sessions_of(pid) {
            if !wait.sessions.contains(&session) && (session.slot() != ALWAYS_ON_SLOT || wait.is_admitted) {
                wait.sessions.push(session);
            }
        }
        for portion in wait.advance(woken_ns, until_ns, gil_waiters, now) {
            self.add_portion(&wait.stack, portion);
        }
    }

    fn add_portion(&mut self, stack: &WaitStack, portion: Portion) {
        let Some((sites, end)) = stack.or_keep(&portion) else { return };
        let Portion { span_ns, weight, thread, sessions, now } = portion;
        for sampling in self.wall_samplings().filter(|sampling| sessions.contains(&sampling.session)) {
            let (mut from_ns, until_ns) =
                (span_ns.start.max(sampling.wall_ns.start), span_ns.end.min(sampling.wall_ns.end));
            while from_ns < until_ns {
                let unix_ns = now.to_unix_ns(from_ns);
                let next_ns = until_ns.min(from_ns + sampling.store.step_end(unix_ns).abs_diff(unix_ns));
                if let count @ 1.. = ticks::within(from_ns..next_ns, weight, sampling.period_ns, thread.tid) {
                    sampling.books.taken += count;
                    sampling.add_many(unix_ns, thread.clone(), (sites.iter(), end), count);
                }
                from_ns = next_ns;
            }
        }
    }

    /// A wait's stack has been assembled.
    pub(super) fn give_stack(&mut self, stack: &WaitStack) {
        stack.take_kept().into_iter().for_each(|portion| self.add_portion(stack, portion));
    }
}
