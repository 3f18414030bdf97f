//! When to have the kernel tell of the waits that we lack.

use profiler_model::time::{MILLISECOND, SECOND};

use crate::protocol::KernelCommand;
use crate::round::Round;

const RECORDING_REST_NS: u64 = 100 * MILLISECOND;
const HISTORY_REST_NS: u64 = SECOND;

#[derive(Default)]
pub(super) struct Census {
    is_under_way: bool,
    last_ns: u64,
    /// How long the last one took.
    length_ns: u64,
    /// Until then history has it as often as a recording.
    hurried_until_ns: u64,
}

impl Census {
    /// Its records are applied in the next round.
    pub(super) fn take(&mut self, round: &mut Round) {
        if !std::mem::replace(&mut self.is_under_way, true) {
            round.kernel(KernelCommand::TakeCensus);
        }
    }

    /// For a question. However many come, the census takes a tenth of the time at most.
    pub(super) fn take_unless_recent(&mut self, round: &mut Round) {
        if self.last_ns + (10 * self.length_ns).max(10 * MILLISECOND) < round.now.ns {
            self.take(round);
        }
    }

    pub(super) fn taken(&mut self, began_ns: u64, ended_ns: u64) {
        (self.is_under_way, self.last_ns, self.length_ns) = (false, ended_ns, ended_ns - began_ns);
    }

    /// Some thread has long waits, and no stack for them.
    pub(super) fn hurry(&mut self, now_ns: u64) {
        self.hurried_until_ns = now_ns + HISTORY_REST_NS;
    }

    pub(super) fn advance(&mut self, is_recording: bool, round: &mut Round) {
        let rest_ns = if is_recording || round.now.ns < self.hurried_until_ns {
            RECORDING_REST_NS
        } else {
            HISTORY_REST_NS
        };
        // With very many threads it takes a hundredth of the time at most.
        let next_ns = self.last_ns + rest_ns.max(100 * self.length_ns).min(2 * HISTORY_REST_NS);
        if next_ns <= round.now.ns { self.take(round) } else { round.wake_at(next_ns) }
    }
}
