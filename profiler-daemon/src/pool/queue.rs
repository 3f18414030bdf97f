//! The jobs that wait, and which of them may run now.

use std::collections::VecDeque;
use std::hash::Hash;
use std::time::{Duration, Instant};

use foldhash::HashMap;

use super::watchdog::STALL_TICKS;

/// Of the keys whose last job ended stuck, so many run at a time.
const MOST_RETRIES: usize = 4;
/// A later job of such a key is no retry.
const RETRY_TIME: Duration = Duration::from_secs(60);

/// What a job holds while it runs.
#[derive(Clone, Copy)]
pub(crate) struct Claims<Key> {
    /// One job of a key runs at a time.
    pub(crate) key: Option<Key>,
    /// A few jobs of a group run at a time.
    pub(crate) group: Option<u64>,
    pub(super) is_retry: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Claim<Key> {
    Key(Key),
    Group(u64),
    Retry,
}

impl<Key> Claims<Key> {
    /// Such a job goes before all others.
    pub(crate) const NONE: Self = Self { key: None, group: None, is_retry: false };

    pub(crate) fn key(key: Key) -> Self {
        Self { key: Some(key), group: None, is_retry: false }
    }

    pub(crate) fn in_group(self, group: u64) -> Self {
        Self { group: Some(group), ..self }
    }

    fn each(self) -> impl Iterator<Item = Claim<Key>> {
        [self.key.map(Claim::Key), self.is_retry.then_some(Claim::Retry), self.group.map(Claim::Group)]
            .into_iter()
            .flatten()
    }
}

struct Queued<Key, Job> {
    since: Instant,
    /// `None` unless what it waits for is stuck.
    held_up_ticks: Option<u32>,
    claims: Claims<Key>,
    job: Job,
}

struct Holders<Key, Job> {
    running: usize,
    /// Out of the queue, so that those of a hung file system are not passed over again and again.
    blocked: Vec<Queued<Key, Job>>,
}

pub(super) struct Queue<Key, Job> {
    unclaiming: VecDeque<Queued<Key, Job>>,
    jobs: VecDeque<Queued<Key, Job>>,
    held: HashMap<Claim<Key>, Holders<Key, Job>>,
    /// When the key's last job ended, if it was stuck.
    stalled: HashMap<Key, Instant>,
    most_in_group: usize,
}

impl<Key: Copy + Eq + Hash, Job> Queue<Key, Job> {
    pub(super) fn new(most_in_group: usize) -> Self {
        let (unclaiming, jobs, held, stalled) = Default::default();
        Self { unclaiming, jobs, held, stalled, most_in_group }
    }

    /// No more than this are ready.
    pub(super) fn len(&self) -> usize {
        self.unclaiming.len() + self.jobs.len()
    }

    pub(super) fn push(&mut self, claims: Claims<Key>, job: Job) {
        let line = if claims.each().next().is_none() { &mut self.unclaiming } else { &mut self.jobs };
        line.push_back(Queued { since: Instant::now(), held_up_ticks: None, claims, job });
    }

    /// Since when some job has been waiting only for a thread.
    pub(super) fn oldest_ready(&mut self) -> Option<Instant> {
        self.first_ready().into_iter().chain(self.unclaiming.front().map(|first| first.since)).min()
    }

    /// Brings a job that may run to the front of `jobs`.
    fn first_ready(&mut self) -> Option<Instant> {
        loop {
            let first = self.jobs.front_mut()?;
            let stalled = first.claims.key.and_then(|key| self.stalled.get(&key));
            first.claims.is_retry = stalled.is_some_and(|ended| ended.elapsed() < RETRY_TIME);
            let is_taken = |claim: &Claim<Key>| {
                let most = match claim {
                    Claim::Key(_) => 1,
                    Claim::Group(_) => self.most_in_group,
                    Claim::Retry => MOST_RETRIES,
                };
                self.held.get(claim).is_some_and(|holders| holders.running >= most)
            };
            let Some(taken) = first.claims.each().find(is_taken) else { return Some(first.since) };
            self.held.get_mut(&taken)?.blocked.extend(self.jobs.pop_front());
        }
    }

    /// The claims are held until they are released.
    pub(super) fn take(&mut self) -> Option<(Claims<Key>, Job)> {
        let Queued { claims, job, .. } =
            self.unclaiming.pop_front().or_else(|| self.first_ready().and_then(|_| self.jobs.pop_front()))?;
        for claim in claims.each() {
            self.held.entry(claim).or_insert(Holders { running: 0, blocked: Vec::new() }).running += 1;
        }
        Some((claims, job))
    }

    pub(super) fn release(&mut self, claims: Claims<Key>, was_stuck: bool) {
        if was_stuck {
            self.stalled.retain(|_, ended| ended.elapsed() < RETRY_TIME);
            self.stalled.extend(claims.key.map(|key| (key, Instant::now())));
        } else {
            claims.key.and_then(|key| self.stalled.remove(&key));
            self.note_progress(claims);
        }
        claims.each().for_each(|claim| self.free(claim));
    }

    pub(super) fn free(&mut self, claim: Claim<Key>) {
        let Some(holders) = self.held.get_mut(&claim) else { return };
        holders.running -= 1;
        holders.blocked.drain(..).rev().for_each(|queued| self.jobs.push_front(queued));
        if holders.running == 0 {
            self.held.remove(&claim);
        }
    }

    /// The jobs behind these claims are held up, until some holder gets on.
    pub(super) fn note_stuck(&mut self, claims: Claims<Key>) {
        self.each_behind(claims, |ticks| *ticks = ticks.or(Some(0)));
    }

    pub(super) fn note_progress(&mut self, claims: Claims<Key>) {
        self.each_behind(claims, |ticks| *ticks = None);
    }

    fn each_behind(&mut self, claims: Claims<Key>, change: impl Fn(&mut Option<u32>)) {
        for claim in claims.each() {
            let blocked = self.held.get_mut(&claim).into_iter().flat_map(|holders| &mut holders.blocked);
            blocked.for_each(|queued| change(&mut queued.held_up_ticks));
        }
    }

    /// Removes the jobs that have been held up for too long. If `is_jammed`, no job can have a thread.
    pub(super) fn tick(&mut self, is_jammed: bool, can_give_up: impl Fn(&Job) -> bool) -> Vec<Job> {
        self.first_ready();
        let has_stalled = |queued: &mut Queued<Key, Job>| {
            let ticks = queued.held_up_ticks.or(is_jammed.then_some(0));
            queued.held_up_ticks = ticks.map(|ticks| ticks + 1);
            queued.held_up_ticks >= Some(STALL_TICKS) && can_give_up(&queued.job)
        };
        let mut stalled = Vec::new();
        for holders in self.held.values_mut() {
            stalled.extend(holders.blocked.extract_if(.., has_stalled));
        }
        if is_jammed {
            for line in [&mut self.unclaiming, &mut self.jobs] {
                let mut jobs = Vec::from(std::mem::take(line));
                stalled.extend(jobs.extract_if(.., has_stalled));
                *line = jobs.into();
            }
        }
        stalled.into_iter().map(|queued| queued.job).collect()
    }
}
