//! The sessions' timers, and the counts of their samples.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;

use aya::programs::ProgramFd;
use foldhash::HashMap;
use profiler_common::maps::{Counters, SESSION_SLOTS, SessionKey};
use profiler_common::ration::Ration;
use profiler_model::time::{Moment, SECOND};

use super::chunks::CpuScratch;
use super::error::{Error, Result};
use super::perf::Timer;
use super::rings::Rings;
use super::shared::SharedArray;
use crate::clock;

const MAX_SAMPLE_RATE: &str = "/proc/sys/kernel/perf_event_max_sample_rate";

pub struct Timers {
    on_tick: ProgramFd,
    scratch: CpuScratch,
    counters: SharedArray<Counters>,
    rations: SharedArray<Ration>,
    started: HashMap<SessionKey, Started>,
}

struct Started {
    period_ns: u64,
    /// `None` if it could not be started again.
    timer: Option<Timer>,
}

fn start(on_tick: &ProgramFd, rings: &Rings, session: SessionKey, period_ns: u64) -> Result<Timer> {
    let limit = std::fs::read_to_string(MAX_SAMPLE_RATE)
        .and_then(|text| text.trim().parse().map_err(io::Error::other));
    let most_hz = limit.map_err(|error| Error::Unreadable(MAX_SAMPLE_RATE, error))?;
    if SECOND / period_ns > most_hz {
        return Err(Error::TooFast { most_hz, setting: MAX_SAMPLE_RATE });
    }
    Timer::start(&rings.events, on_tick.as_fd(), session, period_ns).map_err(Error::Timer)
}

impl Timers {
    pub(super) fn new(
        on_tick: ProgramFd,
        scratch: CpuScratch,
        counters: SharedArray<Counters>,
        rations: SharedArray<Ration>,
    ) -> Self {
        Self { on_tick, scratch, counters, rations, started: HashMap::default() }
    }

    pub fn set_ration(&self, session: SessionKey, ration: Ration) {
        self.rations.set(session.slot(), ration);
    }

    /// Gives a moment from just before its start.
    pub fn start(&mut self, rings: &Rings, session: SessionKey, period_ns: u64) -> Result<Moment> {
        let now = clock::now();
        let timer = Some(start(&self.on_tick, rings, session, period_ns)?);
        self.started.insert(session, Started { period_ns, timer });
        Ok(now)
    }

    pub fn set_period(&mut self, session: SessionKey, period_ns: u64) {
        if let Some(started) = self.started.get_mut(&session) {
            started.period_ns = period_ns;
            started.timer.iter().for_each(|timer| timer.set_period(period_ns));
        }
    }

    /// Gives a moment from after its last sample was sent.
    pub fn stop(&mut self, session: SessionKey) -> Moment {
        self.started.remove(&session);
        clock::now()
    }

    /// Starts every timer again, on the CPUs that `rings` has now. Gives their sessions.
    pub fn restart(&mut self, rings: &Rings) -> Vec<SessionKey> {
        for ring in &rings.events {
            if let Err(error) = self.scratch.cover(ring.cpu) {
                tracing::error!("CPU {} cannot be sampled: {}", ring.cpu, error.describe());
            }
        }
        for (session, Started { period_ns, timer }) in &mut self.started {
            *timer = None;
            let started = start(&self.on_tick, rings, *session, *period_ns);
            *timer = started.inspect_err(|error| tracing::error!("{}", error.describe())).ok();
        }
        self.started.keys().copied().collect()
    }

    /// Whether the timer in a slot could not be started again.
    pub fn has_failed(&self, slot: u32) -> bool {
        self.started.iter().any(|(session, started)| session.slot() == slot && started.timer.is_none())
    }

    /// One for each CPU. Another process can stop the timer through them, with [`super::disable_timer_event`].
    pub fn events(&self, session: SessionKey) -> &[File] {
        self.started
            .get(&session)
            .and_then(|started| started.timer.as_ref())
            .map_or(&[], |timer| &timer.events)
    }

    /// A slot's counters over all CPUs, since the programs were loaded.
    pub fn counters(&self, slot: u32) -> Counters {
        sum_of_cpus(&self.counters, slot)
    }
}

pub(super) fn sum_of_cpus(counters: &SharedArray<Counters>, slot: u32) -> Counters {
    let of_cpus = (slot..counters.len()).step_by(SESSION_SLOTS as usize);
    of_cpus.filter_map(|index| counters.get(index)).fold(Counters::default(), |sum, cpu| Counters {
        taken: sum.taken + cpu.taken,
        ring_full: sum.ring_full + cpu.ring_full,
    })
}
