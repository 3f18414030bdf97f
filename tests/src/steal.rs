//! Time that a hypervisor takes. The timer counts it, and a thread's own clock does not.

use std::ops::Range;

use crate::assert_in;

/// Counts from when it is made.
pub struct Steal(f64);

fn seconds_since_boot() -> f64 {
    let stat = std::fs::read_to_string("/proc/stat").unwrap();
    stat.split_whitespace().nth(8).unwrap().parse::<f64>().unwrap()
        / rustix::param::clock_ticks_per_second() as f64
}

impl Steal {
    pub fn start() -> Self {
        Self(seconds_since_boot())
    }

    pub fn seconds(&self) -> f64 {
        seconds_since_boot() - self.0
    }

    /// Asserts that the `sampled` seconds are the workload's `truth` times one of these factors.
    #[track_caller]
    pub fn assert_seconds(&self, what: &str, sampled: f64, truth: f64, factors: Range<f64>) {
        assert_in(what, sampled, truth * factors.start..=truth * factors.end + self.seconds());
    }
}
