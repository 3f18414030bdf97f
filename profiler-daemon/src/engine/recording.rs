//! Recordings: timers that run beside the always-on one, each for one client.

use tokio::sync::oneshot;

use super::Engine;
use super::inbox::{RecordingRequest, Refusal};
use super::sampling::Sampling;
use crate::clock::{self, Now, SECOND};
use crate::store::{Snapshot, Store};

const BUDGET_BYTES: usize = 512 << 20;
/// How long the start may wait for the targets' unwind tables.
const PREPARE_NS: u64 = 5 * SECOND;

pub(super) struct Recording {
    id: u32,
    pub(super) sampling: Sampling,
    phase: Phase,
    finished: oneshot::Sender<Snapshot>,
}

enum Phase {
    Preparing {
        until_ns: u64,
        duration_ns: Option<u64>,
        started: oneshot::Sender<Result<u32, Refusal>>,
    },
    Running {
        until_ns: u64,
    },
    /// The timer has stopped, and samples are still on their way.
    Draining {
        stopped: Now,
    },
}

impl Recording {
    pub(super) fn stop(&mut self) {
        if !matches!(self.phase, Phase::Draining { .. }) {
            self.sampling.timer = None;
            self.phase = Phase::Draining { stopped: Now::read() };
        }
    }

    /// When it next needs attention, if nothing else happens.
    pub(super) fn deadline_ns(&self) -> u64 {
        match self.phase {
            Phase::Preparing { until_ns, .. } | Phase::Running { until_ns } => until_ns,
            Phase::Draining { stopped } => stopped.ns,
        }
    }
}

impl Engine {
    pub(super) fn begin_recording(&mut self, request: RecordingRequest, now: Now) {
        let RecordingRequest { targets, frequency_hz, duration_ns, started, finished } = request;
        let session = match self.open_session(&targets, now) {
            Ok(session) => session,
            Err(refusal) => return drop(started.send(Err(refusal))),
        };
        self.recordings.push(Recording {
            id: self.last_session,
            sampling: Sampling::new(
                session,
                frequency_hz,
                Store::recording(BUDGET_BYTES, now.unix_ns),
                &self.kernel,
            ),
            phase: Phase::Preparing { until_ns: now.ns + PREPARE_NS, duration_ns, started },
            finished,
        });
    }

    pub(super) fn stop_recording(&mut self, id: u32) -> bool {
        self.recordings.iter_mut().find(|recording| recording.id == id).map(Recording::stop).is_some()
    }

    pub(super) fn advance_recordings(&mut self, now: Now) {
        let recordings = std::mem::take(&mut self.recordings);
        self.recordings =
            recordings.into_iter().filter_map(|recording| self.advance(recording, now)).collect();
    }

    /// `None` once it is over.
    fn advance(&mut self, mut recording: Recording, now: Now) -> Option<Recording> {
        let session = recording.sampling.session;
        match recording.phase {
            Phase::Preparing { until_ns, duration_ns, started }
                if self.processes.prepare(session) || until_ns <= now.ns =>
            {
                if let Err(error) = recording.sampling.start(&self.kernel) {
                    let _ = started.send(Err(Refusal::Kernel(error)));
                    self.processes.release(session);
                    return None;
                }
                let _ = started.send(Ok(recording.id));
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
            Phase::Draining { stopped } if self.has_stored_until(stopped.ns, now) => {
                self.processes.release(session);
                let Recording { sampling, finished, .. } = recording;
                let snapshot = sampling.store.snapshot(stopped.unix_ns, sampling.period_ns);
                self.assembler.symbolizer.name_new_sites();
                let _ = finished.send(snapshot);
                return None;
            }
            _ => {}
        }
        Some(recording)
    }
}
