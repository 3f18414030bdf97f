//! Threads for slow work of one kind.

use std::collections::VecDeque;
use std::io;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Condvar, Mutex};
use std::time::{Duration, Instant};

/// How long a job waits before each further thread may take it.
const PATIENCE: Duration = Duration::from_millis(300);
/// After this long without work a thread gives back its tools, such as its child and its caches.
const IDLE_LIMIT: Duration = Duration::from_secs(120);
const SPARE_IDLE_LIMIT: Duration = Duration::from_secs(3);

pub(crate) const SPARES: u32 = 3;

type Job<Tools> = Box<dyn FnOnce(&mut Tools) + Send>;

/// Runs jobs in order on its first thread. The spare ones step in only while that is held up, so
/// that one huge or hostile file stalls no other, and they cost nothing otherwise.
pub(crate) struct Lane<Tools>(Arc<Queue<Tools>>);

struct Queue<Tools> {
    jobs: Mutex<VecDeque<(Instant, Job<Tools>)>>,
    /// For the first thread, and for the spares.
    arrived: [Condvar; 2],
    /// Changed under the lock on `jobs`.
    is_first_waiting: AtomicBool,
}

impl<Tools: Default + 'static> Lane<Tools> {
    pub(crate) fn spawn(name: &str, spares: u32) -> io::Result<Self> {
        let queue = Arc::new(Queue {
            jobs: Mutex::default(),
            arrived: Default::default(),
            is_first_waiting: false.into(),
        });
        for rank in 0..=spares {
            let (queue, idle_limit) = (queue.clone(), if rank == 0 { IDLE_LIMIT } else { SPARE_IDLE_LIMIT });
            std::thread::Builder::new().name(name.into()).spawn(move || {
                let mut tools = None;
                loop {
                    let until = Instant::now() + if tools.is_some() { idle_limit } else { IDLE_LIMIT };
                    match queue.take(rank, until) {
                        Some(job) => job(tools.get_or_insert_default()),
                        None => tools = None,
                    }
                }
            })?;
        }
        Ok(Self(queue))
    }

    pub(crate) fn run(&self, job: impl FnOnce(&mut Tools) + Send + 'static) {
        let mut jobs = self.0.jobs.lock().expect("a panic ends the daemon");
        jobs.push_back((Instant::now(), Box::new(job)));
        let needs_spares = jobs.len() > 1 || !self.0.is_first_waiting.load(Relaxed);
        drop(jobs);
        self.0.arrived[..1 + usize::from(needs_spares)].iter().for_each(Condvar::notify_all);
    }
}

impl<Tools> Queue<Tools> {
    fn take(&self, rank: u32, until: Instant) -> Option<Job<Tools>> {
        let (patience, arrived) = (PATIENCE * rank, &self.arrived[usize::from(rank > 0)]);
        let note_waiting = |is_waiting| (rank == 0).then(|| self.is_first_waiting.store(is_waiting, Relaxed));
        let mut jobs = self.jobs.lock().ok()?;
        loop {
            let now = Instant::now();
            if let Some((_, job)) = jobs.pop_front_if(|(queued, _)| *queued + patience <= now) {
                return Some(job);
            }
            let wake = jobs.front().map_or(until, |(queued, _)| until.min(*queued + patience));
            let timeout = wake.checked_duration_since(now)?;
            note_waiting(true);
            jobs = arrived.wait_timeout(jobs, timeout).ok()?.0;
            note_waiting(false);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::channel;

    use super::*;

    #[test]
    fn a_job_that_never_ends_holds_up_no_other() {
        let lane = Lane::<()>::spawn("test", 1).unwrap();
        let ((_never, stuck), (done, finished)) = (channel::<()>(), channel());
        lane.run(move |()| stuck.recv().unwrap_or(()));
        lane.run(move |()| done.send(7).unwrap());
        assert_eq!(finished.recv_timeout(Duration::from_secs(60)), Ok(7));
    }
}
