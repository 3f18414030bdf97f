//! Who owns a recording or a probing session, and how fast it may sample.

use profiler_common::maps::SessionKey;
use profiler_common::ration::Ration;
pub(crate) use profiler_model::Identity;
use profiler_proto::v1::SessionStatus;

use super::sampling::Sampling;
use super::{Engine, Refusal};
use crate::clock::SECOND;
use crate::process::Targets;

/// A timer interrupts every process on every CPU, whatever its target. So callers that are not
/// trusted share this rate, however many sessions they open.
const SHARED_HZ: u32 = 997;
/// What a session gets once the others have taken all of that.
const LEAST_HZ: u32 = 97;

#[derive(Clone)]
pub(crate) struct Caller {
    pub(crate) identity: Identity,
    /// Of a local client.
    pub(crate) pid: Option<u32>,
    /// It may slow any process: it is root or the daemon's own user, or is remote and allowed to probe.
    pub(crate) is_trusted: bool,
}

impl Caller {
    pub(crate) fn uid(&self) -> Option<u32> {
        if let Identity::User(uid) = self.identity { Some(uid) } else { None }
    }

    /// Fails unless it may read and end the session `id`, which `owner` began.
    pub(super) fn require_control(&self, id: u32, owner: &Self) -> Result<(), Refusal> {
        let is_allowed = self.identity == owner.identity || self.uid() == Some(0);
        if is_allowed { Ok(()) } else { Err(Refusal::NotOwner(id, owner.identity.to_string())) }
    }

    /// The status of a session that it began, but for its id and kind.
    pub(super) fn status_of(&self, sampling: &Sampling, targets: &Targets) -> SessionStatus {
        let pid = match targets {
            Targets::Everything => 0,
            Targets::Trees(pids) => pids.first().copied().unwrap_or(0),
            Targets::FutureChildrenOf(pid) => *pid,
        };
        SessionStatus {
            owner: self.identity.to_string(),
            pid,
            frequency_hz: frequency_hz(sampling),
            started_unix_ns: sampling.store.start_ns,
            ..SessionStatus::default()
        }
    }
}

pub(super) fn frequency_hz(sampling: &Sampling) -> u32 {
    (SECOND / sampling.period_ns) as u32
}

impl Engine {
    /// Tells the kernel what a new session's walks may cost, and gives the rate that its timer may have.
    pub(super) fn ration(&self, session: SessionKey, caller: &Caller, wanted_hz: u32) -> u32 {
        let exempt_uid = caller.uid().map_or(u64::MAX, u64::from);
        self.kernel
            .rations
            .set(session.slot(), Ration { is_rationed: (!caller.is_trusted).into(), exempt_uid });
        if caller.is_trusted {
            return wanted_hz;
        }
        let recordings = self.recordings.iter().map(|recording| (&recording.owner, &recording.sampling));
        let probings = self.probings.iter().filter(|probing| probing.has_probes());
        let timers = recordings.chain(probings.map(|probing| (probing.owner(), &probing.sampling)));
        let taken_hz: u32 =
            timers.filter(|(owner, _)| !owner.is_trusted).map(|(_, sampling)| frequency_hz(sampling)).sum();
        wanted_hz.min(SHARED_HZ.saturating_sub(taken_hz).max(LEAST_HZ))
    }

    /// Waits have their stacks taken at the pace of the fastest trusted session that wants them. A faster timer
    /// would claim more precision than those stacks have.
    pub(super) fn most_wall_hz(&self, caller: &Caller) -> u32 {
        let trusted = self.recordings.iter().filter(|recording| recording.owner.is_trusted);
        let trusted = self.always_on.iter().chain(trusted.map(|recording| &recording.sampling));
        let fastest_hz = trusted.filter(|sampling| sampling.store.has_waits).map(frequency_hz).max();
        fastest_hz.filter(|_| !caller.is_trusted).map_or(u32::MAX, |hz| hz.max(LEAST_HZ))
    }

    pub(super) fn session_statuses(&self) -> Vec<SessionStatus> {
        let recordings = self.recordings.iter().map(|recording| recording.status());
        let mut all: Vec<_> =
            recordings.chain(self.probings.iter().map(|probing| probing.status())).collect();
        all.sort_by_key(|session| session.id);
        all
    }
}
