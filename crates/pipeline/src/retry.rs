//! A request to a worker can always fail, and is then made again. No failure but a malformed file is kept as a fact.

use profiler_model::inspection::Failure;
use profiler_model::time::SECOND;

const SHORTEST_REST_NS: u64 = SECOND;
const LONGEST_REST_NS: u64 = 3600 * SECOND;
/// A file that is too slow to parse may take one part in so many of a CPU.
const CPU_PARTS: u64 = 100;

#[derive(Clone, Copy, Default)]
pub(crate) struct Retry {
    is_asking: bool,
    failing: Option<Failing>,
}

#[derive(Clone, Copy)]
struct Failing {
    since_ns: u64,
    is_stalled: bool,
    rest_ns: u64,
    next_ns: u64,
}

impl Retry {
    pub(crate) fn is_due(self, now_ns: u64) -> bool {
        !self.is_asking && self.failing.is_none_or(|failing| failing.next_ns <= now_ns)
    }

    /// True if the caller is to ask now.
    pub(crate) fn begin(&mut self, now_ns: u64) -> bool {
        let is_due = self.is_due(now_ns);
        self.is_asking |= is_due;
        is_due
    }

    pub(crate) fn is_asking(self) -> bool {
        self.is_asking
    }

    /// Nothing waits for a request that has failed before: it may well fail again.
    pub(crate) fn is_failing(self) -> bool {
        self.failing.is_some()
    }

    /// Whether an answer may still be expected, by one that gives a stalled worker `patience_ns` to go on.
    pub(crate) fn is_worth_waiting(self, now_ns: u64, patience_ns: u64) -> bool {
        self.failing.is_none_or(|failing| failing.is_stalled && now_ns < failing.since_ns + patience_ns)
    }

    /// Takes the outcome of a request. True if it is final.
    pub(crate) fn settle(&mut self, failure: Option<&Failure>, now_ns: u64) -> bool {
        let last = std::mem::take(self).failing;
        let rest_ns = match failure {
            None | Some(Failure::Malformed(_)) => return true,
            Some(Failure::Stalled) => 0,
            Some(Failure::TooSlow { cpu_ns, .. }) => cpu_ns.saturating_mul(CPU_PARTS),
            Some(Failure::Died(_) | Failure::Unavailable(_)) => last.map_or(0, |last| 2 * last.rest_ns),
        }
        .clamp(SHORTEST_REST_NS, LONGEST_REST_NS);
        self.failing = Some(Failing {
            since_ns: last.map_or(now_ns, |last| last.since_ns),
            is_stalled: matches!(failure, Some(Failure::Stalled)),
            rest_ns,
            next_ns: now_ns + rest_ns,
        });
        false
    }
}

/// For a reply of the wrong kind, which only a broken worker gives.
pub(crate) fn unexpected() -> Failure {
    Failure::Died("it answered another question".into())
}
