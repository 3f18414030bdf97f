//! Finding the jobs that are stuck, so that they hold up no others and nobody waits for them.
//!
//! Time is counted in ticks, so a daemon that was itself paused blames no job.

use std::hash::Hash;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::time::Duration;

use super::queue::{Claim, Claims, Queue};

pub(crate) const TICK: Duration = Duration::from_millis(500);
/// A job is stuck after a second without a beat. The first tick may come at once.
pub(super) const STUCK_TICKS: u32 = 3;
/// It is given up after five.
pub(super) const STALL_TICKS: u32 = 11;
/// A retry makes way for the next only once its worker has had time to be killed.
const RETRY_TICKS: u32 = STALL_TICKS + 2;

/// Tells whoever waits for a job that it has stalled.
pub(super) type GiveUp = Box<dyn FnOnce() + Send>;

/// How a long job shows that it gets on.
#[derive(Default)]
pub(crate) struct Heartbeat {
    silent_ticks: AtomicU32,
    is_excused: AtomicBool,
}

impl Heartbeat {
    pub(crate) fn beat(&self) {
        self.silent_ticks.store(0, Relaxed);
    }

    /// For a wait that has a time limit of its own. The job makes way for others, but is not given up.
    pub(crate) fn excuse<T>(&self, wait: impl FnOnce() -> T) -> T {
        self.is_excused.store(true, Relaxed);
        let result = wait();
        self.beat();
        self.is_excused.store(false, Relaxed);
        result
    }
}

pub(super) struct Running<Key> {
    /// Those that it still holds.
    claims: Claims<Key>,
    pub(super) heartbeat: Arc<Heartbeat>,
    give_up: Option<GiveUp>,
    age_ticks: u32,
    /// It no longer counts against its group or the pool's threads.
    pub(super) is_set_aside: bool,
}

impl<Key: Copy + Eq + Hash> Running<Key> {
    pub(super) fn new(claims: Claims<Key>, give_up: Option<GiveUp>) -> Self {
        Self { claims, heartbeat: Arc::default(), give_up, age_ticks: 0, is_set_aside: false }
    }

    pub(super) fn is_stuck(&self) -> bool {
        !self.is_excused() && self.heartbeat.silent_ticks.load(Relaxed) >= STUCK_TICKS
    }

    pub(super) fn is_excused(&self) -> bool {
        self.heartbeat.is_excused.load(Relaxed)
    }

    /// Gives what is to be called if the job has now stalled.
    pub(super) fn tick<Job>(&mut self, queue: &mut Queue<Key, Job>, may_set_aside: bool) -> Option<GiveUp> {
        self.age_ticks += 1;
        let silent_ticks = self.heartbeat.silent_ticks.fetch_add(1, Relaxed) + 1;
        let is_stuck = self.is_stuck();
        if is_stuck {
            queue.note_stuck(self.claims);
        } else if self.age_ticks > STUCK_TICKS && (silent_ticks == 1 || self.is_excused()) {
            queue.note_progress(self.claims);
        }
        if silent_ticks >= STUCK_TICKS && may_set_aside && !self.is_set_aside {
            self.is_set_aside = true;
            self.claims.group.take().into_iter().for_each(|group| queue.free(Claim::Group(group)));
        }
        if silent_ticks >= RETRY_TICKS && self.is_set_aside && std::mem::take(&mut self.claims.is_retry) {
            queue.free(Claim::Retry);
        }
        self.give_up.take_if(|_| is_stuck && silent_ticks >= STALL_TICKS)
    }

    pub(super) fn end<Job>(self, queue: &mut Queue<Key, Job>) {
        queue.release(self.claims, self.is_stuck());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A pool without threads or a clock, whose jobs are their names.
    struct Scene {
        queue: Queue<u32, u32>,
        running: Vec<(u32, Running<u32>)>,
        given_up: Vec<u32>,
    }

    impl Scene {
        fn new(jobs: impl IntoIterator<Item = Claims<u32>>) -> Self {
            let mut scene = Self { queue: Queue::new(2), running: Vec::new(), given_up: Vec::new() };
            jobs.into_iter().zip(0..).for_each(|(claims, name)| scene.queue.push(claims, name));
            scene.start();
            scene
        }

        fn start(&mut self) {
            while let Some((claims, name)) = self.queue.take() {
                self.running.push((name, Running::new(claims, Some(Box::new(|| {})))));
            }
        }

        fn pass(&mut self, ticks: u32, act: impl Fn(&Heartbeat)) {
            for _ in 0..ticks {
                self.given_up.extend(self.queue.tick(false, |_| true));
                for (name, job) in &mut self.running {
                    act(&job.heartbeat);
                    self.given_up.extend(job.tick(&mut self.queue, true).map(|_| *name));
                }
                self.start();
            }
        }
    }

    #[test]
    fn a_stuck_job_and_the_one_behind_its_key_are_each_given_up_once() {
        let mut scene = Scene::new([Claims::key(0); 2]);
        scene.pass(STALL_TICKS - 1, |_| {});
        assert_eq!(scene.given_up, [0; 0]);
        scene.pass(100, |_| {});
        assert_eq!((scene.given_up, scene.running.len()), (vec![0, 1], 1));
    }

    #[test]
    fn nothing_is_given_up_behind_work_that_gets_on_or_is_excused() {
        for act in [Heartbeat::beat, |heartbeat: &Heartbeat| heartbeat.is_excused.store(true, Relaxed)] {
            let mut scene = Scene::new([0, 0, 1, 2].map(|key| Claims::key(key).in_group(7)));
            scene.pass(100, act);
            assert_eq!(scene.given_up, [0; 0]);
        }
    }

    #[test]
    fn a_hung_group_makes_way_and_all_its_jobs_are_given_up_without_a_thread_each() {
        let mut scene = Scene::new((0..100).map(|key| Claims::key(key).in_group(7)));
        scene.pass(STUCK_TICKS, |_| {});
        assert_eq!(scene.running.len(), 4);
        scene.pass(2 * STALL_TICKS, |_| {});
        scene.given_up.sort_unstable();
        assert_eq!((scene.given_up, scene.running.len()), ((0..100).collect(), 10));
    }

    #[test]
    fn only_a_few_retries_run_together() {
        let mut scene = Scene::new((0..20).map(Claims::key));
        scene.pass(STALL_TICKS, |_| {});
        scene.running.drain(..).for_each(|(_, job)| job.end(&mut scene.queue));
        (0..=20).for_each(|key| scene.queue.push(Claims::key(key), key));
        scene.pass(STALL_TICKS, |_| {});
        assert_eq!(Vec::from_iter(scene.running.iter().map(|(name, _)| *name)), [0, 1, 2, 3, 20]);
    }

    #[test]
    fn a_job_without_claims_goes_first() {
        assert_eq!(Scene::new([Claims::key(0), Claims::NONE]).running[0].0, 1);
    }
}
