//! What the driver shows to other threads without being asked.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};

use profiler_kernel::clock;
use profiler_model::time::SECOND;

const STALL_NS: u64 = 10 * SECOND;
/// It takes under a second for a program, and many on an emulated processor.
const SLOWEST_VERIFIER_NS: u64 = 60 * SECOND;

#[derive(Default)]
pub(crate) struct Vitals {
    /// When the driver last made a round with the always-on timer running, or with none wanted.
    pub(crate) beat_ns: AtomicU64,
    pub(crate) cpus: AtomicU32,
    pub(crate) unwind_table_bytes: AtomicU64,
}

impl Vitals {
    /// Until its next round the driver may wait for the kernel's verifier, which is no stall.
    pub(crate) fn expect_verifier(&self) {
        self.beat_ns.store(clock::monotonic_ns() + SLOWEST_VERIFIER_NS, Relaxed);
    }

    pub(crate) fn has_stalled(&self) -> bool {
        self.beat_ns.load(Relaxed) + STALL_NS < clock::monotonic_ns()
    }
}
