//! Recordings: timers that run beside the always-on one, each for one client.

use profiler_proto::v1::SessionStatus;
use tokio::sync::oneshot;

use super::Engine;
use super::inbox::{RecordingRequest, Refusal};
use super::sampling::Sampling;
use super::sessions::{Caller, frequency_hz};
use crate::clock::{self, Now, SECOND};
use crate::process::Targets;
use crate::store::{Snapshot, Store};

const BUDGET_BYTES: usize = 512 << 20;
/// How long the start may wait for the targets' unwind tables.
const PREPARE_NS: u64 = 5 * SECOND;

pub(super) struct Recording {
    id: u32,
    pub(super) owner: Caller,
    targets: Targets,
    pub(super) sampling: Sampling,
    phase: Phase,
    finished: oneshot::Sender<Snapshot>,
}

enum Phase {
    Preparing {
        until_ns: u64,
        duration_ns: Option<u64>,
        started: oneshot::Sender<Result<(u32, u32), Refusal>>,
    },
    Running {
        until_ns: u64,
    },
    /// The timer has stopped, and samples are still on their way.
    Draining {
        stopped: Now,
    },
    /// The waits that went on at the end are on their way.
    Counting {
        stopped: Now,
        census_ns: u64,
    },
}

impl Recording {
    pub(super) fn status(&self) -> SessionStatus {
        let kind = if self.sampling.store.has_waits { "wall" } else { "cpu" };
        SessionStatus {
            id: self.id,
            kind: kind.into(),
            ..self.owner.status_of(&self.sampling, &self.targets)
        }
    }

    pub(super) fn stop(&mut self) {
        if !matches!(self.phase, Phase::Draining { .. } | Phase::Counting { .. }) {
            self.sampling.timer = None;
            let stopped = Now::read();
            (self.phase, self.sampling.wall_ns.end) = (Phase::Draining { stopped }, stopped.ns);
        }
    }

    /// When it next needs attention, if nothing else happens.
    pub(super) fn deadline_ns(&self) -> u64 {
        match self.phase {
            Phase::Preparing { until_ns, .. } | Phase::Running { until_ns } => until_ns,
            Phase::Draining { stopped } | Phase::Counting { stopped, .. } => stopped.ns,
        }
    }
}

impl Engine {
    pub(super) fn begin_recording(&mut self, request: RecordingRequest, now: Now) {
        let RecordingRequest { caller, targets, frequency_hz, has_waits, duration_ns, started, finished } =
            request;
        let session = match self.open_session(&targets, now) {
            Ok(session) => session,
            Err(refusal) => return drop(started.send(Err(refusal))),
        };
        let most_hz = if has_waits { self.most_wall_hz(&caller) } else { u32::MAX };
        let frequency_hz = self.ration(session, &caller, frequency_hz.min(most_hz));
        let mut store = Store::recording(BUDGET_BYTES, now.unix_ns);
        store.has_waits = has_waits;
        self.recordings.push(Recording {
            id: self.last_session,
            owner: caller,
            targets,
            sampling: Sampling::new(session, frequency_hz, store, &self.kernel),
            phase: Phase::Preparing { until_ns: now.ns + PREPARE_NS, duration_ns, started },
            finished,
        });
    }

    pub(super) fn stop_recording(&mut self, id: u32, caller: &Caller) -> Result<(), Refusal> {
        let recording = self.recordings.iter_mut().find(|recording| recording.id == id);
        let recording = recording.ok_or(Refusal::NoSuchRecording(id))?;
        caller.require_control(id, &recording.owner).map(|()| recording.stop())
    }

    pub(super) fn advance_recordings(&mut self, now: Now) {
        // Waits go to the recordings that are in the list.
        let is_ending = |recording: &Recording| matches!(recording.phase, Phase::Counting { .. });
        if self.recordings.iter().any(is_ending) {
            self.count_open_waits(now);
        }
        for _ in 0..self.recordings.len() {
            let recording = self.recordings.remove(0);
            let recording = self.advance(recording, now);
            self.recordings.extend(recording);
        }
    }

    pub(super) fn start_sampling(&mut self, sampling: &mut Sampling) -> anyhow::Result<()> {
        if sampling.store.has_waits {
            self.follow_waits(Some(sampling))?;
        }
        sampling.start(&self.kernel)
    }

    fn finish(&mut self, Recording { sampling, finished, .. }: Recording, stopped: Now) {
        self.release(&sampling);
        let snapshot = sampling.store.snapshot(stopped.unix_ns, sampling.period_ns);
        self.assembler.symbolizer.name_new_sites();
        let _ = finished.send(snapshot);
    }

    fn release(&mut self, sampling: &Sampling) {
        self.processes.release(sampling.session);
        if sampling.store.has_waits
            && let Err(error) = self.follow_waits(None)
        {
            tracing::error!("waits are no longer measured: {error:#}");
        }
    }

    /// `None` once it is over.
    fn advance(&mut self, mut recording: Recording, now: Now) -> Option<Recording> {
        let session = recording.sampling.session;
        match recording.phase {
            Phase::Preparing { until_ns, duration_ns, started }
                if self.processes.prepare(session) || until_ns <= now.ns =>
            {
                if let Err(error) = self.start_sampling(&mut recording.sampling) {
                    let _ = started.send(Err(Refusal::Kernel(error)));
                    self.release(&recording.sampling);
                    return None;
                }
                let _ = started.send(Ok((recording.id, frequency_hz(&recording.sampling))));
                let until_ns = clock::monotonic_ns().saturating_add(duration_ns.unwrap_or(u64::MAX));
                recording.phase = Phase::Running { until_ns };
            }
            Phase::Running { until_ns }
                if until_ns <= now.ns
                    || recording.finished.is_closed()
                    || !self.processes.any_alive(session) =>
            {
                recording.stop();
            }
            Phase::Draining { stopped } if recording.sampling.store.has_waits => {
                self.take_census();
                recording.phase = Phase::Counting { stopped, census_ns: clock::monotonic_ns() };
            }
            Phase::Draining { stopped: stopped @ Now { ns: until_ns, .. } }
            | Phase::Counting { stopped, census_ns: until_ns }
                if self.has_stored_until(until_ns, now) =>
            {
                self.finish(recording, stopped);
                return None;
            }
            _ => {}
        }
        Some(recording)
    }
}
