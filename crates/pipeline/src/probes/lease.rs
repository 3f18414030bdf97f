//! How long a session's probes may stay, and what they have cost. A keeper enforces the lease if the daemon stops.

use bytemuck::Contiguous;
use profiler_common::maps::SessionKey;
use profiler_common::probe::{ProbeLease, ProbeStop, StopCause};
use profiler_model::inspection::ProbeSpec;

use super::stride::Stride;

pub(crate) const TIME_UP: &str = "its time was up";

pub(super) struct Lease {
    pub(super) terms: ProbeLease,
    budget_ns: Option<u64>,
    period_ns: u64,
    pub(super) stride: Stride,
    /// The slot's count of ticks, as far as its samples have arrived.
    judged_ticks: u64,
    /// Periods that were spent inside a probe, in all and before the counts were last cleared.
    in_probes: u64,
    in_probes_cleared: u64,
}

impl Lease {
    /// `earlier_ticks` is the slot's count before this session. A client that holds its processes traces them itself.
    pub(super) fn new(
        key: SessionKey,
        spec: &ProbeSpec,
        budget_ns: Option<u64>,
        period_ns: u64,
        earlier_ticks: u64,
    ) -> Self {
        let terms = ProbeLease {
            session: key.0,
            ends_at_tracer: (!spec.held).into(),
            until_ns: u64::MAX,
            most_ticks: u64::MAX,
            renewed_ns: u64::MAX,
        };
        let stride = Stride::new(period_ns, spec.may_watch());
        Self {
            terms,
            budget_ns,
            period_ns,
            stride,
            judged_ticks: earlier_ticks,
            in_probes: 0,
            in_probes_cleared: 0,
        }
    }

    /// Gives how many periods of the program's own time it stands for.
    pub(super) fn judge_tick(&mut self, time_ns: u64, is_in_probe: bool) -> u64 {
        let periods = self.stride.take_tick(time_ns);
        self.judged_ticks += 1;
        self.in_probes += if is_in_probe { periods } else { 0 };
        if is_in_probe { 0 } else { periods }
    }

    /// What is left of the budget. A sample that was lost may have fallen inside a probe.
    pub(super) fn left_ns(&self, lost_ticks: u64) -> Option<u64> {
        Some(
            self.budget_ns?
                .saturating_sub(self.in_probes * self.period_ns + lost_ticks * self.stride.timer_period_ns()),
        )
    }

    pub(super) fn renewal(&mut self, until_ns: u64, lost_ticks: u64) -> ProbeLease {
        let most_ticks = self
            .left_ns(lost_ticks)
            .map(|left_ns| self.judged_ticks + lost_ticks + left_ns.div_ceil(self.stride.timer_period_ns()));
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
