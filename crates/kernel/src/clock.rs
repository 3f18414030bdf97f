//! Reading the clocks.

use profiler_model::time::{Moment, SECOND};
use rustix::time::{ClockId, clock_gettime};

fn read_ns(clock: ClockId) -> i64 {
    let time = clock_gettime(clock);
    time.tv_sec * SECOND as i64 + time.tv_nsec
}

pub fn monotonic_ns() -> u64 {
    read_ns(ClockId::Monotonic) as u64
}

pub fn unix_ns() -> i64 {
    read_ns(ClockId::Realtime)
}

/// Unlike monotonic time, it runs on while the machine sleeps.
pub fn uptime_ns() -> i64 {
    read_ns(ClockId::Boottime)
}

pub fn now() -> Moment {
    Moment { ns: monotonic_ns(), unix_ns: unix_ns() }
}
