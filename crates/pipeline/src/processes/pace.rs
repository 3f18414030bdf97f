//! Whether each event of a process wakes the daemon, or they come in batches.
//!
//! Waking costs the process an interrupt, and the daemon a round. In a batch, most processes have come and gone
//! unsampled, and need nothing. The others are walked meanwhile with the kernel's own views.

use profiler_model::time::MILLISECOND;

use crate::protocol::KernelCommand;
use crate::round::Round;

/// Events may wake the daemon this often, and so many in a burst.
const EVENT_EVERY_NS: u64 = 50 * MILLISECOND;
const BURST_NS: u64 = 200 * EVENT_EVERY_NS;
/// A program that is new is followed closely for so long, so that its libraries are opened while it lives.
const NEW_PROGRAM_NS: u64 = 20 * MILLISECOND;

pub(super) struct Pace {
    may_batch: bool,
    /// When the events so far would have come, at the rate that is allowed.
    paid_ns: u64,
    listen_until_ns: u64,
    is_batching: bool,
}

impl Pace {
    pub(super) fn new(may_batch: bool) -> Self {
        Self { may_batch, paid_ns: 0, listen_until_ns: 0, is_batching: false }
    }

    pub(super) fn is_batching(&self) -> bool {
        self.is_batching
    }

    pub(super) fn note_event(&mut self, now_ns: u64) {
        self.paid_ns = (self.paid_ns + EVENT_EVERY_NS).clamp(now_ns, now_ns + 2 * BURST_NS);
    }

    pub(super) fn note_new_file(&mut self, now_ns: u64) {
        self.listen_until_ns = now_ns + NEW_PROGRAM_NS;
    }

    /// `is_wanted` if a session needs each event at once.
    pub(super) fn adjust(&mut self, is_wanted: bool, round: &mut Round) {
        let is_busy = self.paid_ns > round.now.ns + BURST_NS;
        let batches = self.may_batch && is_busy && !is_wanted && self.listen_until_ns <= round.now.ns;
        if std::mem::replace(&mut self.is_batching, batches) != batches {
            round.kernel(KernelCommand::WakeForEachEvent(!batches));
            if !batches {
                // For those that have come since the rings were drained.
                round.wake_at(round.now.ns);
            }
        }
    }
}
