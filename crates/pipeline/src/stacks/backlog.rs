//! The samples that wait for something, grouped by what that is. No process can crowd out another's.

use std::collections::BTreeMap;
use std::rc::{Rc, Weak};

use foldhash::HashMap;
use profiler_common::maps::{ALWAYS_ON_SLOT, SESSION_SLOTS, SessionKey};
use profiler_model::budget::fair_room;
use profiler_model::inspection::{Failure, Reply};
use profiler_model::time::{MILLISECOND, SECOND};
use profiler_model::{Pid, ProgramId};

use super::blocker::{Blocker, BlockerKey, Read};
use super::reads::Reader;
use super::sample::Sample;
use crate::code::CodeCatalog;
use crate::processes::AddressSpace;
use crate::round::Round;

/// Past this, a sample is stored with the frames that it has.
const LONGEST_WAIT_NS: u64 = 10 * SECOND;
/// Queries of history wait for these, so one slow file must not hold them for long.
const LONGEST_ALWAYS_ON_WAIT_NS: u64 = 3 * SECOND;
const CHECK_AGES_EVERY_NS: u64 = 200 * MILLISECOND;

#[derive(Default)]
struct Held {
    bytes: usize,
    /// That of its last sample. Each that the process has left behind is kept only for its samples.
    space: Weak<AddressSpace>,
}

#[derive(Default)]
struct Tally {
    bytes: usize,
    by_process: HashMap<Pid, Held>,
    /// How many samples wait from each moment, by session slot.
    times: [BTreeMap<u64, u32>; SESSION_SLOTS as usize],
}

impl Tally {
    fn times_of(&mut self, sample: &Sample) -> impl Iterator<Item = &mut BTreeMap<u64, u32>> {
        self.times
            .iter_mut()
            .zip(0..)
            .filter(|(_, slot)| sample.slots & 1 << slot != 0)
            .map(|(times, _)| times)
    }

    fn add(&mut self, sample: &mut Sample) {
        let (held, space) = (self.by_process.entry(sample.thread.pid).or_default(), sample.space());
        let is_new = std::mem::replace(&mut held.space, Rc::downgrade(&space)).as_ptr() != Rc::as_ptr(&space);
        sample.backlog_bytes = sample.raw.bytes() + if is_new { size_of_val(&space.regions[..]) } else { 0 };
        self.bytes += sample.backlog_bytes;
        held.bytes += sample.backlog_bytes;
        self.times_of(sample).for_each(|times| *times.entry(sample.time_ns()).or_default() += 1);
    }

    fn remove(&mut self, sample: &Sample) {
        let (pid, bytes) = (sample.thread.pid, sample.backlog_bytes);
        self.bytes -= bytes;
        match self.by_process.get_mut(&pid) {
            Some(held) if held.bytes > bytes => held.bytes -= bytes,
            _ => drop(self.by_process.remove(&pid)),
        }
        for times in self.times_of(sample) {
            match times.get_mut(&sample.time_ns()) {
                Some(count @ 2..) => *count -= 1,
                _ => drop(times.remove(&sample.time_ns())),
            }
        }
    }
}

#[derive(Default)]
pub(crate) struct Backlog {
    groups: HashMap<BlockerKey, (Blocker, Vec<Sample>)>,
    readers: HashMap<(Read, ProgramId), Reader>,
    /// Those that a read has released.
    ready: Vec<Sample>,
    tally: Tally,
    budget_bytes: usize,
    next_check_ns: u64,
}

fn is_overdue(sample: &Sample, now_ns: u64) -> bool {
    let is_always_on = sample.session().slot() == ALWAYS_ON_SLOT;
    sample.received_ns + if is_always_on { LONGEST_ALWAYS_ON_WAIT_NS } else { LONGEST_WAIT_NS } < now_ns
}

impl Backlog {
    pub(crate) fn new(budget_bytes: usize) -> Self {
        Self { budget_bytes, ..Self::default() }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.groups.is_empty()
    }

    pub(crate) fn is_half_full(&self) -> bool {
        self.tally.bytes > self.budget_bytes / 2
    }

    pub(crate) fn has_room_for(&self, sample: &Sample, now_ns: u64) -> bool {
        let own = self.tally.by_process.get(&sample.thread.pid).map_or(0, |held| held.bytes);
        !is_overdue(sample, now_ns)
            && sample.raw.bytes() <= fair_room(own, self.budget_bytes.saturating_sub(self.tally.bytes))
    }

    /// Gives the sample back if reading its process's memory has been failing. A read is still tried for it now and then.
    pub(crate) fn add(&mut self, mut sample: Sample, blocker: Blocker, round: &mut Round) -> Option<Sample> {
        if let Blocker::Read(read, program) = &blocker {
            let reader = self
                .readers
                .entry((*read, program.id))
                .or_insert_with(|| Reader::new(*read, program.clone()));
            if reader.retry.is_failing() {
                reader.ask(std::slice::from_ref(&sample), round);
                return Some(sample);
            }
        }
        self.tally.add(&mut sample);
        self.groups.entry(blocker.key()).or_insert((blocker, Vec::new())).1.push(sample);
        None
    }

    /// Asks for the reads that samples wait for.
    pub(crate) fn ask(&mut self, round: &mut Round) {
        self.readers.retain(|(read, program), reader| {
            let group = self.groups.get(&BlockerKey::Read(*read, *program));
            group.inspect(|(_, samples)| reader.ask(samples, round)).is_some()
                || !reader.is_idle(round.now.ns)
        });
    }

    pub(crate) fn read(
        &mut self,
        (read, program): (Read, ProgramId),
        reply: Result<Reply, Failure>,
        codes: &mut CodeCatalog,
        round: &mut Round,
    ) {
        let Some(reader) = self.readers.get_mut(&(read, program)) else { return };
        let (_, mut samples) = self.groups.remove(&BlockerKey::Read(read, program)).unzip();
        let samples = samples.get_or_insert_default();
        samples.iter().for_each(|sample| self.tally.remove(sample));
        reader.take_reply(reply, samples, codes, round);
        self.ready.append(samples);
    }

    /// Takes out the samples that need wait no longer, or may not.
    pub(crate) fn take_ready(&mut self, round: &mut Round) -> Vec<Sample> {
        let (now_ns, mut ready) = (round.now.ns, std::mem::take(&mut self.ready));
        let (already, checks_ages) =
            (ready.len(), round.is_due(&mut self.next_check_ns, CHECK_AGES_EVERY_NS));
        self.groups.retain(|_, (blocker, samples)| {
            if !blocker.is_expected(now_ns) {
                ready.append(samples);
            } else if checks_ages {
                ready.extend(samples.extract_if(.., |sample| is_overdue(sample, now_ns)));
            }
            !samples.is_empty()
        });
        ready[already..].iter().for_each(|sample| self.tally.remove(sample));
        ready
    }

    /// The time of the oldest sample that a session waits for, or the greatest number.
    pub(crate) fn oldest_ns(&self, key: SessionKey) -> u64 {
        self.tally.times[key.slot() as usize].keys().next().copied().unwrap_or(u64::MAX)
    }

    /// Whether no sample at all waits that was taken until then.
    pub(crate) fn is_clear_until(&self, time_ns: u64) -> bool {
        self.tally.times.iter().all(|times| times.range(..=time_ns).next().is_none())
    }
}
