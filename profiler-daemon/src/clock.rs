//! The two clocks: the kernel's records carry monotonic time, and people ask in wall time.

use rustix::time::{ClockId, clock_gettime};

pub(crate) const MILLISECOND: u64 = 1_000_000;
pub(crate) const SECOND: u64 = 1_000_000_000;

pub(crate) fn read_ns(clock: ClockId) -> i64 {
    let time = clock_gettime(clock);
    time.tv_sec * SECOND as i64 + time.tv_nsec
}

pub(crate) fn monotonic_ns() -> u64 {
    read_ns(ClockId::Monotonic) as u64
}

pub(crate) fn unix_ns() -> i64 {
    read_ns(ClockId::Realtime)
}

/// One moment on both clocks.
#[derive(Clone, Copy)]
pub(crate) struct Now {
    pub(crate) ns: u64,
    pub(crate) unix_ns: i64,
}

impl Now {
    pub(crate) fn read() -> Self {
        Self { ns: monotonic_ns(), unix_ns: unix_ns() }
    }

    pub(crate) fn to_unix_ns(self, monotonic_ns: u64) -> i64 {
        self.unix_ns + (monotonic_ns as i64 - self.ns as i64)
    }
}
