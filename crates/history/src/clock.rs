//! The clocks by which history is dated and aged.

use profiler_model::time::SECOND;
use rustix::time::{ClockId, clock_gettime};

/// Age is measured on an odometer that runs while the machine is up, and on from one boot to the
/// next. By the wall clock, one jump ahead would make all history look expired.
pub struct Uptime {
    pub boot_id: String,
    pub ns: i64,
}

impl Uptime {
    pub(crate) fn now() -> std::io::Result<Self> {
        let boot_id = std::fs::read_to_string("/proc/sys/kernel/random/boot_id")
            .map_err(|error| std::io::Error::other(format!("cannot read the boot id: {error}")))?;
        Ok(Self { boot_id: boot_id.trim().into(), ns: uptime_ns() })
    }
}

fn read_ns(clock: ClockId) -> i64 {
    let time = clock_gettime(clock);
    time.tv_sec * SECOND as i64 + time.tv_nsec
}

pub(crate) fn uptime_ns() -> i64 {
    read_ns(ClockId::Boottime)
}

pub fn unix_ns() -> i64 {
    read_ns(ClockId::Realtime)
}
