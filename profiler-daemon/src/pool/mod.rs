//! Threads for work that a target can hold up for ever.
//!
//! One thread does all the jobs while they are quick. Others step in once a job has waited too long, and go when they
//! are idle. Keys and groups limit how many threads one process or file system can hold. A job that is stuck keeps
//! only its key.

mod queue;
#[cfg(test)]
mod tests;
mod watchdog;

use std::collections::BTreeMap;
use std::hash::Hash;
use std::io;
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use rustix::process::{getpid, getpriority_process, setpriority_process};

pub(crate) use self::queue::Claims;
use self::queue::Queue;
use self::watchdog::{GiveUp, Running};
pub(crate) use self::watchdog::{Heartbeat, TICK};

pub(crate) const IDLE_LIMIT: Duration = Duration::from_secs(120);
/// For a thread that is idle while another is too.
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
    /// After this long without work a thread ends, and gives back its tools, such as its child and that child's caches.
    pub(crate) idle_limit: Duration,
    pub(crate) most_threads: usize,
    pub(crate) most_in_group: usize,
    /// So many stuck jobs count against neither of those.
    pub(crate) most_stuck: usize,
    /// The watchdog's unit of time.
    pub(crate) tick: Duration,
}

type Work<Tools> = Box<dyn FnOnce(&mut Tools, &Heartbeat) + Send>;

struct Job<Tools> {
    work: Work<Tools>,
    give_up: Option<GiveUp>,
}

/// Each thread has `Tools` of its own.
pub(crate) struct Pool<Key, Tools>(Arc<Shared<Key, Tools>>);

impl<Key, Tools> Clone for Pool<Key, Tools> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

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
    /// By the rank of their threads.
    running: BTreeMap<usize, Running<Key>>,
    /// Some jobs have ended since `announce` was called.
    has_unannounced: bool,
    is_watched: bool,
    is_ticking: bool,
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
            threads: Vec::new(),
            running: BTreeMap::new(),
            has_unannounced: false,
            is_watched: false,
            is_ticking: false,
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

    /// `give_up` is called if the job goes five seconds without a beat, or waits so long behind stuck ones. One that
    /// has not begun is then dropped.
    pub(crate) fn run_or_give_up(
        &self,
        claims: Claims<Key>,
        work: impl FnOnce(&mut Tools, &Heartbeat) + Send + 'static,
        give_up: impl FnOnce() + Send + 'static,
    ) {
        self.0.state().queue.push(claims, Job { work: Box::new(work), give_up: Some(Box::new(give_up)) });
        self.start();
    }

    /// Adds a job to the batch, which may wait until [`Self::start`].
    pub(crate) fn queue(&self, claims: Claims<Key>, job: impl FnOnce(&mut Tools) + Send + 'static) {
        self.0.state().queue.push(claims, Job { work: Box::new(|tools, _| job(tools)), give_up: None });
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

    fn has_room(&self, state: &State<Key, Tools>) -> bool {
        state.counted_threads() < self.settings.most_threads
    }

    fn wants_thread(&self, state: &mut State<Key, Tools>) -> bool {
        state.queue.oldest_ready().is_some() && self.has_room(state)
    }

    /// Wakes a thread, or else starts one. False if it cannot.
    fn add_thread(self: &Arc<Self>, state: &mut State<Key, Tools>) -> bool {
        if !self.has_room(state) {
            return false;
        }
        let idle = state.threads.iter().position(|activity| matches!(activity, Activity::Idle(_)));
        let absent = || state.threads.iter().position(|activity| matches!(activity, Activity::Absent));
        let rank = idle.or_else(absent).unwrap_or_else(|| {
            state.threads.push(Activity::Absent);
            state.threads.len() - 1
        });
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
            // A thread that was set aside may come back to a pool that is full.
            while state.counted_threads() <= self.settings.most_threads
                && let Some((claims, Job { work, give_up })) = state.queue.take()
            {
                let running = Running::new(claims, give_up);
                let heartbeat = running.heartbeat.clone();
                state.running.insert(rank, running);
                state.threads[rank] = Activity::Busy(Instant::now());
                self.watch_if_needed(&mut state);
                drop(state);
                work(&mut tools, &heartbeat);
                state = self.state();
                state.running.remove(&rank).expect("only this thread removes it").end(&mut state.queue);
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
        let (idle_since, idle_limit) = (Instant::now(), self.settings.idle_limit);
        loop {
            thread::park_timeout(if rank == 0 { idle_limit } else { SPARE_IDLE_LIMIT });
            let threads = &mut self.state().threads;
            if let Activity::Busy(_) = threads[rank] {
                return true;
            }
            let is_spare = threads[..rank].iter().any(|activity| matches!(activity, Activity::Idle(_)));
            if idle_since.elapsed() >= if is_spare { SPARE_IDLE_LIMIT } else { idle_limit } {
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
        let before = (state.is_watched, state.is_ticking);
        state.is_watched = state.is_watched || state.has_unannounced || self.wants_thread(state);
        state.is_ticking |= !state.running.is_empty();
        if before != (state.is_watched, state.is_ticking) {
            self.watch.notify_one();
        }
    }

    /// The watcher's thread. It wakes only while jobs are under way.
    fn watch(self: Arc<Self>) {
        self.settings.priority.apply();
        let (mut help_at, mut tick_at) = (None, None);
        loop {
            let (state, now) = (self.state(), Instant::now());
            help_at = help_at.or(state.is_watched.then(|| now + self.settings.patience));
            tick_at = tick_at.or(state.is_ticking.then(|| now + self.settings.tick));
            if help_at.take_if(|at| *at <= now).is_some() {
                self.help(state);
            } else if tick_at.take_if(|at| *at <= now).is_some() {
                self.tick(state);
            } else if let Some(next) = help_at.into_iter().chain(tick_at).min() {
                drop(self.watch.wait_timeout(state, next - now));
            } else {
                drop(self.watch.wait(state));
            }
        }
    }

    fn help(self: &Arc<Self>, mut state: MutexGuard<State<Key, Tools>>) {
        if state.queue.oldest_ready().is_some_and(|queued| queued.elapsed() >= self.settings.patience) {
            // If all are held up, so may the next jobs be. Doubling gets past many of those soon.
            let wanted = if self.is_advancing(&state) { 1 } else { state.counted_threads().max(1) };
            for _ in 0..wanted.min(state.queue.len()) {
                self.add_thread(&mut state);
            }
        }
        state.is_watched = self.wants_thread(&mut state);
        self.unlock_and_announce(state);
    }

    fn tick(&self, mut state: MutexGuard<State<Key, Tools>>) {
        let Settings { most_threads, most_stuck, .. } = self.settings;
        let (mut set_aside, mut stalled) = (state.set_aside_threads(), Vec::new());
        let State { queue, running, .. } = &mut *state;
        let is_jammed =
            running.values().filter(|job| job.is_stuck() && !job.is_set_aside).count() >= most_threads;
        let dropped = queue.tick(is_jammed, |job| job.give_up.is_some());
        for job in running.values_mut() {
            // Few, since those go on using memory and the network.
            let most = if job.is_excused() { most_threads.min(most_stuck) } else { most_stuck };
            let was_set_aside = job.is_set_aside;
            stalled.extend(job.tick(queue, set_aside < most));
            set_aside += usize::from(job.is_set_aside != was_set_aside);
        }
        state.is_ticking = false;
        self.watch_if_needed(&mut state);
        drop(state);
        stalled
            .into_iter()
            .chain(dropped.into_iter().filter_map(|job| job.give_up))
            .for_each(|give_up| give_up());
    }
}

impl<Key, Tools> State<Key, Tools> {
    fn set_aside_threads(&self) -> usize {
        self.running.values().filter(|job| job.is_set_aside).count()
    }

    /// Those that count against [`Settings::most_threads`].
    fn counted_threads(&self) -> usize {
        self.threads.iter().filter(|activity| matches!(activity, Activity::Busy(_))).count()
            - self.set_aside_threads()
    }
}
