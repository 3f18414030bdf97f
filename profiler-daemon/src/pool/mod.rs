//! Threads for work that a target can hold up for ever.
//!
//! One thread does all the jobs while they are quick. Others step in once a job has waited too long, and go when they
//! are idle. Keys and groups limit how many threads one process or file system can hold.

mod queue;
#[cfg(test)]
mod tests;

use std::hash::Hash;
use std::io;
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use rustix::process::{getpid, getpriority_process, setpriority_process};

pub(crate) use self::queue::Claims;
use self::queue::Queue;

/// After this long without work a thread ends, and gives back its tools, such as its child and that child's caches.
const IDLE_LIMIT: Duration = Duration::from_secs(120);
/// The same, if another thread is idle too.
const SPARE_IDLE_LIMIT: Duration = Duration::from_secs(3);
const URGENT_NICE: i32 = -10;

#[derive(Clone, Copy)]
pub(crate) enum Priority {
    /// The daemon's.
    Usual,
    /// For what a new process waits for: it has no Python frames until that has run.
    Urgent,
}

impl Priority {
    /// For this thread and those that it starts, where that is allowed.
    pub(crate) fn apply(self) {
        let usual = getpriority_process(Some(getpid())).unwrap_or(0);
        let _ =
            setpriority_process(None, if let Self::Urgent = self { usual.min(URGENT_NICE) } else { usual });
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Settings {
    pub(crate) name: &'static str,
    pub(crate) priority: Priority,
    /// How long a job waits behind others before one more thread steps in.
    pub(crate) patience: Duration,
    pub(crate) most_threads: usize,
    pub(crate) most_in_group: usize,
}

type Job<Tools> = Box<dyn FnOnce(&mut Tools) + Send>;

/// Each thread has `Tools` of its own.
pub(crate) struct Pool<Key, Tools>(Arc<Shared<Key, Tools>>);

struct Shared<Key, Tools> {
    settings: Settings,
    state: Mutex<State<Key, Tools>>,
    watch: Condvar,
    announce: Box<dyn Fn() + Send + Sync>,
}

struct State<Key, Tools> {
    queue: Queue<Key, Job<Tools>>,
    /// The first idle one is preferred, so that its caches serve most jobs.
    threads: Vec<Activity>,
    /// Some jobs have ended since `announce` was called.
    has_unannounced: bool,
    is_watched: bool,
}

enum Activity {
    Absent,
    Idle(Thread),
    /// Since it was woken, or began its present job.
    Busy(Instant),
}

impl<Key: Copy + Eq + Hash + Send + 'static, Tools: Default + 'static> Pool<Key, Tools> {
    pub(crate) fn new(settings: Settings) -> io::Result<Self> {
        Self::announcing(settings, || {})
    }

    /// `announce` is called after jobs have ended: once for a batch of quick ones, and within the patience otherwise.
    pub(crate) fn announcing(
        settings: Settings,
        announce: impl Fn() + Send + Sync + 'static,
    ) -> io::Result<Self> {
        let state = State {
            queue: Queue::new(settings.most_in_group),
            threads: (0..settings.most_threads).map(|_| Activity::Absent).collect(),
            has_unannounced: false,
            is_watched: false,
        };
        let shared = Arc::new(Shared {
            settings,
            state: state.into(),
            watch: Condvar::new(),
            announce: Box::new(announce),
        });
        let watcher = shared.clone();
        thread::Builder::new().name(settings.name.into()).spawn(move || watcher.watch())?;
        Ok(Self(shared))
    }

    pub(crate) fn run(&self, claims: Claims<Key>, job: impl FnOnce(&mut Tools) + Send + 'static) {
        self.queue(claims, job);
        self.start();
    }

    /// Adds a job to the batch, which may wait until [`Self::start`].
    pub(crate) fn queue(&self, claims: Claims<Key>, job: impl FnOnce(&mut Tools) + Send + 'static) {
        self.0.state().queue.push(claims, Box::new(job));
    }

    pub(crate) fn start(&self) {
        let mut state = self.0.state();
        if state.queue.oldest_ready().is_some()
            && (self.0.is_advancing(&state) || !self.0.add_thread(&mut state))
        {
            self.0.watch_if_needed(&mut state);
        }
    }
}

impl<Key: Copy + Eq + Hash + Send + 'static, Tools: Default + 'static> Shared<Key, Tools> {
    fn state(&self) -> MutexGuard<'_, State<Key, Tools>> {
        self.state.lock().expect("nothing panics with the lock")
    }

    /// Whether some thread will most likely come for the next job soon.
    fn is_advancing(&self, state: &State<Key, Tools>) -> bool {
        let is_recent = |since: &Instant| since.elapsed() < self.settings.patience / 2;
        state.threads.iter().any(|activity| matches!(activity, Activity::Busy(since) if is_recent(since)))
    }

    /// Wakes a thread, or else starts one. False if it cannot.
    fn add_thread(self: &Arc<Self>, state: &mut State<Key, Tools>) -> bool {
        let idle = state.threads.iter().position(|activity| matches!(activity, Activity::Idle(_)));
        let absent = || state.threads.iter().position(|activity| matches!(activity, Activity::Absent));
        let Some(rank) = idle.or_else(absent) else { return false };
        if let Activity::Idle(thread) = &state.threads[rank] {
            thread.unpark();
        } else {
            let shared = self.clone();
            if thread::Builder::new()
                .name(self.settings.name.into())
                .spawn(move || shared.work(rank))
                .is_err()
            {
                return false;
            }
        }
        state.threads[rank] = Activity::Busy(Instant::now());
        true
    }

    fn work(&self, rank: usize) {
        self.settings.priority.apply();
        let mut tools = Tools::default();
        loop {
            let mut state = self.state();
            while let Some((claims, job)) = state.queue.take() {
                state.threads[rank] = Activity::Busy(Instant::now());
                self.watch_if_needed(&mut state);
                drop(state);
                job(&mut tools);
                state = self.state();
                state.queue.release(claims);
                state.has_unannounced = true;
            }
            state.threads[rank] = Activity::Idle(thread::current());
            self.unlock_and_announce(state);
            if !self.await_work(rank) {
                return;
            }
        }
    }

    /// False if the thread is to end.
    fn await_work(&self, rank: usize) -> bool {
        let idle_since = Instant::now();
        loop {
            thread::park_timeout(if rank == 0 { IDLE_LIMIT } else { SPARE_IDLE_LIMIT });
            let threads = &mut self.state().threads;
            if let Activity::Busy(_) = threads[rank] {
                return true;
            }
            let is_spare = threads[..rank].iter().any(|activity| matches!(activity, Activity::Idle(_)));
            if idle_since.elapsed() >= if is_spare { SPARE_IDLE_LIMIT } else { IDLE_LIMIT } {
                threads[rank] = Activity::Absent;
                return false;
            }
        }
    }

    fn unlock_and_announce(&self, mut state: MutexGuard<State<Key, Tools>>) {
        if std::mem::take(&mut state.has_unannounced) {
            drop(state);
            (self.announce)();
        }
    }

    fn watch_if_needed(&self, state: &mut State<Key, Tools>) {
        if !state.is_watched && (state.has_unannounced || state.wants_thread()) {
            state.is_watched = true;
            self.watch.notify_one();
        }
    }

    /// The watcher's thread. It wakes only while a job or an announcement waits behind a running job.
    fn watch(self: Arc<Self>) {
        self.settings.priority.apply();
        loop {
            drop(self.watch.wait_while(self.state(), |state| !state.is_watched));
            thread::sleep(self.settings.patience);
            let mut state = self.state();
            if state.queue.oldest_ready().is_some_and(|queued| queued.elapsed() >= self.settings.patience) {
                // If all are held up, so may the next jobs be. Doubling gets past many of those soon.
                let wanted = if self.is_advancing(&state) { 1 } else { state.busy_threads().max(1) };
                for _ in 0..wanted.min(state.queue.len()) {
                    self.add_thread(&mut state);
                }
            }
            state.is_watched = state.wants_thread();
            self.unlock_and_announce(state);
        }
    }
}

impl<Key: Copy + Eq + Hash, Tools> State<Key, Tools> {
    fn busy_threads(&self) -> usize {
        self.threads.iter().filter(|activity| matches!(activity, Activity::Busy(_))).count()
    }

    fn wants_thread(&mut self) -> bool {
        self.queue.oldest_ready().is_some() && self.busy_threads() < self.threads.len()
    }
}
