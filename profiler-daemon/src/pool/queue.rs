//! The jobs that wait, and which of them may run now.

use std::collections::VecDeque;
use std::hash::Hash;
use std::time::Instant;

use foldhash::HashMap;

/// What a job holds while it runs.
#[derive(Clone, Copy)]
pub(crate) struct Claims<Key> {
    /// One job of a key runs at a time.
    pub(crate) key: Option<Key>,
    /// A few jobs of a group run at a time.
    pub(crate) group: Option<u64>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Claim<Key> {
    Key(Key),
    Group(u64),
}

impl<Key> Claims<Key> {
    pub(crate) const NONE: Self = Self { key: None, group: None };

    pub(crate) fn key(key: Key) -> Self {
        Self { key: Some(key), group: None }
    }

    pub(crate) fn in_group(self, group: u64) -> Self {
        Self { group: Some(group), ..self }
    }

    fn each(self) -> impl Iterator<Item = Claim<Key>> {
        self.key.map(Claim::Key).into_iter().chain(self.group.map(Claim::Group))
    }
}

struct Queued<Key, Job> {
    since: Instant,
    claims: Claims<Key>,
    job: Job,
}

struct Holders<Key, Job> {
    running: usize,
    /// Out of the queue, so that those of a hung file system are not passed over again and again.
    blocked: Vec<Queued<Key, Job>>,
}

pub(super) struct Queue<Key, Job> {
    jobs: VecDeque<Queued<Key, Job>>,
    held: HashMap<Claim<Key>, Holders<Key, Job>>,
    most_in_group: usize,
}

impl<Key: Copy + Eq + Hash, Job> Queue<Key, Job> {
    pub(super) fn new(most_in_group: usize) -> Self {
        Self { jobs: VecDeque::new(), held: HashMap::default(), most_in_group }
    }

    /// No more than this are ready.
    pub(super) fn len(&self) -> usize {
        self.jobs.len()
    }

    pub(super) fn push(&mut self, claims: Claims<Key>, job: Job) {
        self.jobs.push_back(Queued { since: Instant::now(), claims, job });
    }

    /// When the job that [`Self::take`] would give was queued.
    pub(super) fn oldest_ready(&mut self) -> Option<Instant> {
        loop {
            let first = self.jobs.front()?;
            let is_taken = |claim: &Claim<Key>| {
                let most = if let Claim::Key(_) = claim { 1 } else { self.most_in_group };
                self.held.get(claim).is_some_and(|holders| holders.running >= most)
            };
            let Some(taken) = first.claims.each().find(is_taken) else { return Some(first.since) };
            self.held.get_mut(&taken)?.blocked.extend(self.jobs.pop_front());
        }
    }

    /// The claims are held until they are released.
    pub(super) fn take(&mut self) -> Option<(Claims<Key>, Job)> {
        self.oldest_ready()?;
        let Queued { claims, job, .. } = self.jobs.pop_front()?;
        for claim in claims.each() {
            self.held.entry(claim).or_insert(Holders { running: 0, blocked: Vec::new() }).running += 1;
        }
        Some((claims, job))
    }

    pub(super) fn release(&mut self, claims: Claims<Key>) {
        for claim in claims.each() {
            let Some(holders) = self.held.get_mut(&claim) else { continue };
            holders.running -= 1;
            holders.blocked.drain(..).rev().for_each(|queued| self.jobs.push_front(queued));
            if holders.running == 0 {
                self.held.remove(&claim);
            }
        }
    }
}
