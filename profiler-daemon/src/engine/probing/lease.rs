//! The daemon's side of a session's lease. See [`crate::probe::keeper`].

use bytemuck::Contiguous;
use profiler_common::maps::SessionKey;
use profiler_common::probe::{ProbeLease, StopCause};
use profiler_report::text::total;

use super::permission::tracer_of;
use super::session::Phase;
use super::{Probing, ProbingRequest};
use crate::bpf::TracerWatch;
use crate::clock::{self, Now};
use crate::engine::{Engine, Refusal};
use crate::probe::keeper::Keeper;

pub(super) const TIME_UP: &str = "its time was up";
const KEEPER_FAILED: &str = "the process that kept its probes failed";

/// Dropping it takes the session's probes out.
pub(super) struct Lease {
    pub(super) keeper: Keeper,
    terms: ProbeLease,
    /// The slot's count of ticks before this session.
    earlier_ticks: u64,
    _tracers: Option<TracerWatch>,
}

impl Engine {
    /// The session must have chosen its processes.
    pub(super) fn open_lease(
        &mut self,
        session: SessionKey,
        request: &ProbingRequest,
    ) -> Result<Lease, Refusal> {
        let is_held = request.wish.held;
        let files = self.probes.keeper_files().map_err(Refusal::Kernel)?;
        let _tracers = (!is_held).then(|| self.probes.watch_for_tracers(&mut self.kernel));
        let _tracers = _tracers.transpose().map_err(Refusal::Kernel)?;
        let terms = ProbeLease {
            session: session.0,
            ends_at_tracer: (!is_held).into(),
            until_ns: u64::MAX,
            most_ticks: u64::MAX,
            renewed_ns: u64::MAX,
        };
        // The kernel watches before we look, so that no tracer falls between.
        self.probes.leases.leases.set(session.slot(), terms);
        let holder = request.caller.pid.filter(|_| is_held);
        for (pid, _) in self.processes.chosen_by(session) {
            if let Some(tracer) = tracer_of(pid).filter(|tracer| Some(*tracer) != holder) {
                return Err(Refusal::Traced { pid, tracer });
            }
        }
        let keeper = Keeper::spawn(session, files).map_err(|error| {
            Refusal::Kernel(anyhow::anyhow!("cannot start the keeper of the probes: {error}"))
        })?;
        Ok(Lease { keeper, terms, earlier_ticks: self.probes.leases.ticks(session), _tracers })
    }

    pub(super) fn renew_lease(&self, probing: &mut Probing) {
        let (period_ns, spent_ns) = (probing.sampling.period_ns, probing.most_overhead_ns());
        let Some(lease) = &mut probing.lease else { return };
        if let Phase::Running { until_ns } = probing.phase {
            lease.terms.until_ns = until_ns;
        }
        if let Some(budget_ns) = probing.request.budget_ns {
            let judged = lease.earlier_ticks + probing.ticks + total(&probing.sampling.books.lost);
            lease.terms.most_ticks = judged + budget_ns.saturating_sub(spent_ns).div_ceil(period_ns);
        }
        lease.terms.renewed_ns = clock::monotonic_ns();
        self.probes.leases.leases.set(probing.sampling.session.slot(), lease.terms);
        let timer = probing.sampling.timer.iter_mut();
        timer.flat_map(|timer| timer.unshared_events()).for_each(|event| lease.keeper.add_timer(event));
    }

    /// When and why its probes were taken out, if that has happened without us.
    pub(super) fn lease_end(&self, probing: &mut Probing, now: Now) -> Option<(Now, &'static str)> {
        let keeper = &mut probing.lease.as_mut()?.keeper;
        let Some(stop) = self.probes.leases.stop_of(probing.sampling.session) else {
            return keeper.has_failed().then(|| {
                probing.attachments.doubts.add_about_all("its probes went a moment before that was noticed");
                (now, KEEPER_FAILED)
            });
        };
        let why = match StopCause::from_integer(stop.cause)? {
            StopCause::Tracer => "a debugger or another tracer attached",
            StopCause::TimeUp => TIME_UP,
            StopCause::BudgetInDoubt => {
                "the daemon stopped answering, and the probes may have cost their budget"
            }
            StopCause::Silence => "the daemon stopped answering",
        };
        Some((Now { ns: stop.ns, unix_ns: now.to_unix_ns(stop.ns) }, why))
    }
}
