//! How long a session's probes may stay, and what they have cost. A keeper enforces the lease if the daemon stops.

use bytemuck::Contiguous;
use profiler_common::maps::SessionKey;
use profiler_common::probe::{ProbeLease, ProbeStop, StopCause};

pub(crate) const TIME_UP: &str = "its time was up";

pub(super) struct Lease {
    pub(super) terms: ProbeLease,
    budget_ns: Option<u64>,
    period_ns: u64,
    /// The slot's count of ticks, as far as its samples have arrived.
    judged_ticks: u64,
    /// Samples that fell inside a probe, in all and before the counts were last cleared.
    in_probes: u64,
    in_probes_cleared: u64,
}

impl Lease {
    /// `earlier_ticks` is the slot's count before this session. A client that holds its processes traces them itself.
    pub(super) fn new(
        key: SessionKey,
        is_held: bool,
        budget_ns: Option<u64>,
        period_ns: u64,
        earlier_ticks: u64,
    ) -> Self {
        let terms = ProbeLease {
            session: key.0,
            ends_at_tracer: (!is_held).into(),
            until_ns: u64::MAX,
            most_ticks: u64::MAX,
            renewed_ns: u64::MAX,
        };
        Self { terms, budget_ns, period_ns, judged_ticks: earlier_ticks, in_probes: 0, in_probes_cleared: 0 }
    }

    pub(super) fn judge_tick(&mut self, is_in_probe: bool) {
        self.judged_ticks += 1;
        self.in_probes += u64::from(is_in_probe);
    }

    /// What is left of the budget. A sample that was lost may have fallen inside a probe.
    pub(super) fn left_ns(&self, lost_ticks: u64) -> Option<u64> {
        Some(self.budget_ns?.saturating_sub((self.in_probes + lost_ticks) * self.period_ns))
    }

    pub(super) fn renewal(&mut self, until_ns: u64, lost_ticks: u64) -> ProbeLease {
        let most_ticks = self
            .left_ns(lost_ticks)
            .map(|left_ns| self.judged_ticks + lost_ticks + left_ns.div_ceil(self.period_ns));
        self.terms = ProbeLease { until_ns, most_ticks: most_ticks.unwrap_or(u64::MAX), ..self.terms };
        self.terms
    }

    pub(super) fn overhead_ns(&self) -> u64 {
        (self.in_probes - self.in_probes_cleared) * self.period_ns
    }

    pub(super) fn clear_overhead(&mut self) {
        self.in_probes_cleared = self.in_probes;
    }
}

/// Why the kernel or the keeper took the probes out.
pub(crate) fn reason_for(stop: &ProbeStop) -> Option<&'static str> {
    Some(match StopCause::from_integer(stop.cause)? {
        StopCause::Tracer => "a debugger or another tracer attached",
        StopCause::TimeUp => TIME_UP,
        StopCause::BudgetInDoubt => "the daemon stopped answering, and the probes may have cost their budget",
        StopCause::Silence => "the daemon stopped answering",
    })
}
