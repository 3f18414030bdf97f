//! The two clocks: the kernel's records carry monotonic time, and people ask in Unix time.

use std::ops::Range;

pub const MILLISECOND: u64 = 1_000_000;
pub const SECOND: u64 = 1_000_000_000;
/// The length of a window of history. Each begins at a multiple of it.
pub const WINDOW_NS: i64 = 5_000_000_000;

pub fn window_start(unix_ns: i64) -> i64 {
    unix_ns.saturating_sub(unix_ns.rem_euclid(WINDOW_NS))
}

/// The shortest span that holds both.
pub fn hull(a: Range<i64>, b: Range<i64>) -> Range<i64> {
    a.start.min(b.start)..a.end.max(b.end)
}

/// One moment on both clocks.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Moment {
    pub ns: u64,
    pub unix_ns: i64,
}

impl Moment {
    pub fn to_unix_ns(self, monotonic_ns: u64) -> i64 {
        self.unix_ns + (monotonic_ns as i64 - self.ns as i64)
    }

    /// Another moment, if the Unix clock did not jump between them.
    pub fn at(self, monotonic_ns: u64) -> Self {
        Self { ns: monotonic_ns, unix_ns: self.to_unix_ns(monotonic_ns) }
    }
}
