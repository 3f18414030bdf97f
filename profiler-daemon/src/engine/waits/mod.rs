//! Time off the CPU, for the sessions that measure wall time. See [`profiler_common::wait`].

mod counting;
mod cpu;
mod gil;
mod ledger;
mod open;
mod ticks;
mod untold;

use anyhow::Result;
use foldhash::HashMap;
use profiler_common::maps::{ALWAYS_ON_SLOT, SessionKey};
use profiler_common::wait::{SHORTEST_SPACING_NS, WaitControl, WaitHeader};

use self::gil::Gils;
use self::ledger::Ledger;
use self::open::OpenWait;
pub(crate) use self::open::WaitStack;
use super::sampling::Sampling;
use super::{Engine, samplings};
use crate::bpf::Scheduler;
use crate::clock::{self, MILLISECOND, Now, SECOND};
use crate::store::ThreadLabel;

/// Even a slow timer's waits have their stacks taken this often at one place.
const LONGEST_SPACING_NS: u64 = 20 * MILLISECOND;
const RECORDING_CENSUS_NS: u64 = 100 * MILLISECOND;
const HISTORY_CENSUS_NS: u64 = SECOND;
/// A census waits so long for new files to be inspected, since the stacks that it takes are final.
const INSPECTION_NS: u64 = SECOND;
/// A thread of which nothing has been heard for so long may have exited while the ring buffer was full.
const SILENCE_NS: u64 = 30 * SECOND;
/// Enough for as many threads as the kernel follows.
const MOST_CENSUS_PAUSES: usize = 32;
const ENDS_LOST: &str = "end_of_wait_lost";

pub(super) struct Waits {
    scheduler: Scheduler,
    control: WaitControl,
    /// By task.
    threads: HashMap<u64, Ledger>,
    /// The task of each thread id.
    tasks: HashMap<u32, u64>,
    gils: Gils,
    /// Totals that began before this are from before the kernel's table was last cleared.
    cleared_ns: u64,
    next_census_ns: u64,
    last_census_ns: u64,
    /// How long the last one took.
    census_ns: u64,
    next_sweep_ns: u64,
    lost_ends: u64,
    /// No end had been lost by then.
    sound_ns: u64,
}

impl Waits {
    pub(super) fn new(scheduler: Scheduler) -> Self {
        let (control, threads, tasks, gils) = Default::default();
        Self {
            scheduler,
            control,
            threads,
            tasks,
            gils,
            cleared_ns: u64::MAX,
            next_census_ns: 0,
            last_census_ns: 0,
            census_ns: 0,
            next_sweep_ns: 0,
            lost_ends: 0,
            sound_ns: 0,
        }
    }

    /// When the engine must next come by.
    pub(super) fn deadline_ns(&self) -> Option<u64> {
        self.scheduler.is_attached().then_some(self.next_census_ns)
    }

    pub(super) fn gil_waiters(&self, pid: u32, gil: u64) -> u32 {
        self.gils.waiters((pid, gil))
    }

    /// How many ticks a timer's sample of a thread counts for.
    pub(super) fn weigh_tick(&mut self, tid: u32, session: SessionKey) -> u64 {
        let Some(ledger) = self.tasks.get(&tid).and_then(|task| self.threads.get_mut(task)) else { return 1 };
        ledger.open.iter_mut().for_each(|wait| wait.is_overtaken = true);
        let balance = ledger.cpu.iter_mut().find(|(other, _)| *other == session);
        balance.map_or(1, |(_, balance)| balance.weigh())
    }

    fn ledger(&mut self, task: u64, since_ns: u64, thread: &ThreadLabel) -> &mut Ledger {
        let ledger = self.threads.entry(task).or_insert_with(|| Ledger::new(since_ns, thread.clone()));
        // A thread that calls exec takes its leader's id.
        if ledger.thread.tid != thread.tid {
            self.tasks.remove(&ledger.thread.tid);
        }
        self.tasks.insert(thread.tid, task);
        ledger.thread = thread.clone();
        ledger
    }

    fn remove(&mut self, task: u64) {
        let tid = self.threads.remove(&task).map(|ledger| ledger.thread.tid);
        if let Some(tid) = tid.filter(|tid| self.tasks.get(tid) == Some(&task)) {
            self.tasks.remove(&tid);
        }
    }

    fn open(&self, task: u64, start_ns: u64) -> Option<&OpenWait> {
        self.threads.get(&task)?.open.as_ref().filter(|open| open.start_ns == start_ns)
    }

    /// Whether a thread has lain still since the census found it.
    fn goes_on(&self, found: &WaitHeader) -> bool {
        self.scheduler.thread(found.task).is_some_and(|thread| thread.start_ns == found.start_ns)
    }

    /// A wait that still goes on after the census will have its end sent.
    fn confirm(&mut self, found: &WaitHeader) {
        if self.open(found.task, found.start_ns).is_some_and(|open| open.is_doubtful)
            && self.goes_on(found)
            && let Some(open) = self.threads.get_mut(&found.task).and_then(|ledger| ledger.open.as_mut())
        {
            open.is_doubtful = false;
        }
    }

    /// The tasks that the kernel no longer follows.
    fn gone(&self, now_ns: u64) -> Vec<u64> {
        let is_gone = |task: u64, ledger: &Ledger| {
            ledger.open.as_ref().is_none_or(|open| open.is_doubtful)
                && ledger.heard_ns() + SILENCE_NS < now_ns
                && self.scheduler.thread(task).is_none_or(|thread| thread.is_chosen == 0)
        };
        self.threads.iter().filter(|(task, ledger)| is_gone(**task, ledger)).map(|(task, _)| *task).collect()
    }

    fn forget_all(&mut self) {
        self.scheduler.detach();
        self.cleared_ns = u64::MAX;
        (self.threads, self.tasks, self.gils) = Default::default();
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
        let mut wanted: Vec<(SessionKey, u64)> = running
            .map(|sampling| &*sampling)
            .chain(starting)
            .map(|each| (each.session, each.period_ns))
            .collect();
        let is_rationed = |session: SessionKey| {
            self.kernel.rations.get(session.slot()).is_some_and(|ration| ration.is_rationed != 0)
        };
        wanted.sort_by_key(|(session, _)| is_rationed(*session));
        let (trusted, rationed) =
            wanted.split_at(wanted.partition_point(|(session, _)| !is_rationed(*session)));
        let slots = |sessions: &[(SessionKey, u64)]| {
            sessions.iter().fold(0, |slots, (session, _)| slots | 1 << session.slot())
        };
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
            slots: slots(&wanted),
            rationed_slots: slots(rationed),
            // The pace holds in every session's processes, where no ration may apply.
            least_spacing_ns: if trusted.is_empty() { rationed } else { trusted }
                .iter()
                .map(|(_, period_ns)| (*period_ns).max(SHORTEST_SPACING_NS))
                .fold(LONGEST_SPACING_NS, u64::min),
            attached_ns: if waits.scheduler.is_attached() { waits.control.attached_ns } else { u64::MAX },
        };
        // The generation last, so that no thread is chosen by the old rules under the new number.
        waits
            .scheduler
            .control
            .set(0, WaitControl { generation: waits.control.generation - 1, ..waits.control });
        waits.scheduler.control.set(0, waits.control);
        if !waits.scheduler.is_attached() {
            waits.cleared_ns = clock::monotonic_ns();
            waits.scheduler.attach(&mut self.kernel)?;
            waits.control.attached_ns = clock::monotonic_ns();
            waits.scheduler.control.set(0, waits.control);
        }
        self.take_census();
        Ok(())
    }

    /// Has the kernel tell of the waits that we lack.
    pub(super) fn take_census(&mut self) {
        if !self.waits.scheduler.is_attached() {
            return;
        }
        let began_ns = clock::monotonic_ns();
        if let Err(error) = self.run_census() {
            tracing::error!("cannot list the threads that wait: {error:#}");
        }
        let is_recording = self.waits.control.slots != 1 << ALWAYS_ON_SLOT;
        let (now_ns, rest_ns) =
            (clock::monotonic_ns(), if is_recording { RECORDING_CENSUS_NS } else { HISTORY_CENSUS_NS });
        (self.waits.last_census_ns, self.waits.census_ns) = (now_ns, now_ns - began_ns);
        // With very many threads it takes a hundredth of the time at most.
        self.waits.next_census_ns =
            now_ns + rest_ns.max(100 * self.waits.census_ns).min(2 * HISTORY_CENSUS_NS);
    }

    fn run_census(&mut self) -> Result<()> {
        let mut census = self.waits.scheduler.begin_census(&mut self.kernel)?;
        for _ in 0..MOST_CENSUS_PAUSES {
            if census.go_on()? {
                return Ok(());
            }
            self.drain_records(clock::monotonic_ns());
        }
        anyhow::bail!("the ring buffer stays full")
    }

    /// For a question. However many come, the census takes a tenth of the time at most.
    pub(super) fn take_census_unless_recent(&mut self, now: Now) {
        if self.waits.last_census_ns + (10 * self.waits.census_ns).max(10 * MILLISECOND) < now.ns {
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
        if self.waits.next_sweep_ns <= now.ns {
            self.waits.next_sweep_ns = now.ns + SILENCE_NS;
            self.waits.gone(now.ns).into_iter().for_each(|task| self.forget_thread(task, now));
        }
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
        let (sound_ns, threads) = (self.waits.sound_ns, self.waits.threads.len().max(1) as u64);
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
}
