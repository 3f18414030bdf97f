//! When a process's suspended tasks are read next. Each reading runs up a debt of CPU time, which rests repay.
//!
//! A reading stands for the time around it. So a rest must not follow from the last reading's cost alone, or a burst of
//! tasks would count for the long rest that it has caused.

use profiler_common::record::mix;
use profiler_model::suspended::TaskReading;
use profiler_model::time::{MILLISECOND, SECOND};

/// What a reading costs the daemon beyond its worker's time: waking three threads, and storing each group.
const REQUEST_NS: u64 = 200_000;
const GROUP_NS: u64 = 5_000;
/// A debt is spread over so many rests, each at most twice the last.
const REPAYMENTS: u64 = 4;
/// But a rest is at least so many times as long as the last reading took.
const LEAST_PARTS: u64 = 3;
/// A process that has never had tasks is read half as often each time, up to this many times.
const MOST_HALVINGS: u32 = 4;
/// All such processes together get this much less than those that have tasks.
const TASKLESS_PARTS: u64 = 4;
const MOST_TORN_READINGS: u32 = 8;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Audience {
    History,
    Recording,
    /// It wants one reading, now.
    Listing,
}

/// How many processes are read.
#[derive(Clone, Copy)]
pub(super) struct Crowd {
    pub(super) with_tasks: usize,
    pub(super) without_tasks: usize,
}

struct Limits {
    shortest_rest_ns: u64,
    /// The readings of one process take one part in so many of a core, and those of all processes one in so many.
    own_parts: u64,
    common_parts: u64,
    /// The CPU time that a process can save up for a burst.
    most_credit_ns: i64,
    /// The same for searching a heap.
    shortest_search_rest_ns: u64,
    search_parts: u64,
}

const HISTORY: Limits = Limits {
    shortest_rest_ns: 200 * MILLISECOND,
    own_parts: 150,
    common_parts: 50,
    most_credit_ns: SECOND as i64,
    shortest_search_rest_ns: 30 * SECOND,
    search_parts: 500,
};
const RECORDING: Limits = Limits {
    shortest_rest_ns: 10 * MILLISECOND,
    own_parts: 10,
    common_parts: 4,
    most_credit_ns: SECOND as i64 / 2,
    shortest_search_rest_ns: 2 * SECOND,
    search_parts: 50,
};

#[derive(Default)]
pub(super) struct TaskPace {
    /// When it was last asked for, or else when the process was first seen.
    asked_ns: u64,
    /// The present rest, and the mean from which the last was drawn.
    rest_ns: u64,
    last_mean_ns: u64,
    /// `None` before the first reading.
    cost_ns: Option<u64>,
    debt_ns: i64,
    has_had_tasks: bool,
    halvings: u32,
    torn_readings: u32,
    /// When its heap was last searched, and what that cost.
    search: (u64, u64),
}

impl TaskPace {
    pub(super) fn new(now_ns: u64) -> Self {
        Self { asked_ns: now_ns, ..Self::default() }
    }

    pub(super) fn asked_ns(&self) -> u64 {
        self.asked_ns
    }

    pub(super) fn has_read(&self) -> bool {
        self.cost_ns.is_some()
    }

    pub(super) fn has_had_tasks(&self) -> bool {
        self.has_had_tasks
    }

    /// Until when the last reading holds, if the process is gone before the next.
    pub(super) fn expiry_ns(&self) -> u64 {
        self.asked_ns + self.rest_ns
    }

    /// `Err` with when to ask again, unless a reading is to be asked for now. Otherwise it says whether that is to search
    /// the heap.
    pub(super) fn begin(&mut self, audience: Audience, crowd: Crowd, now_ns: u64) -> Result<bool, u64> {
        let limits = match audience {
            Audience::History => &HISTORY,
            Audience::Recording => &RECORDING,
            Audience::Listing => return Ok(true),
        };
        let sharers = if self.has_had_tasks {
            crowd.with_tasks as u64
        } else {
            TASKLESS_PARTS * crowd.without_tasks as u64
        };
        let parts = limits.own_parts.max(limits.common_parts * sharers);
        let mean_ns = ((self.debt_ns.max(0) as u64).saturating_mul(parts) / REPAYMENTS)
            .min(self.last_mean_ns.saturating_mul(2))
            .max(limits.shortest_rest_ns << self.halvings)
            .max(LEAST_PARTS * self.cost_ns.unwrap_or(0));
        let is_first_of_recording =
            audience == Audience::Recording && !self.has_read() && self.torn_readings == 0;
        // At random, or it could keep step with the program's own timers.
        self.rest_ns = if is_first_of_recording { 0 } else { mean_ns / 2 + mix(self.asked_ns, 0) % mean_ns };
        let due_ns = self.asked_ns.saturating_add(self.rest_ns);
        if now_ns < due_ns {
            return Err(due_ns);
        }
        self.debt_ns = (self.debt_ns - ((now_ns - self.asked_ns) / parts) as i64).max(-limits.most_credit_ns);
        (self.asked_ns, self.last_mean_ns) = (now_ns, mean_ns);
        let (searched_ns, search_ns) = self.search;
        let search_parts = limits.search_parts * parts / limits.own_parts;
        Ok(now_ns - searched_ns >= limits.shortest_search_rest_ns.max(search_ns.saturating_mul(search_parts)))
    }

    pub(super) fn note(&mut self, reading: &TaskReading, is_listing: bool, now_ns: u64) {
        self.search = reading.search_ns.map_or(self.search, |search_ns| (now_ns, search_ns));
        self.torn_readings = 0;
        if !is_listing {
            // A worker has only so long for one.
            let cost_ns =
                reading.cpu_ns.min(10 * SECOND) + REQUEST_NS + GROUP_NS * reading.groups.len() as u64;
            (self.cost_ns, self.debt_ns) = (Some(cost_ns), self.debt_ns + cost_ns as i64);
            self.has_had_tasks |= !reading.groups.is_empty();
            self.halvings = if self.has_had_tasks { 0 } else { MOST_HALVINGS.min(self.halvings + 1) };
        }
    }

    /// After a reading that was torn: whether to wait for the next.
    pub(super) fn note_torn(&mut self) -> bool {
        self.debt_ns += self.cost_ns.unwrap_or(MILLISECOND) as i64;
        self.torn_readings = self.torn_readings.saturating_add(1);
        self.torn_readings < MOST_TORN_READINGS
    }
}

#[cfg(test)]
mod tests {
    use profiler_model::suspended::{TaskGroup, Waiter};
    use proptest::prelude::*;

    use super::*;

    const TASK_NS: u64 = 10_000;

    /// The seconds that its tasks are counted for, and the share of a core that the readings take.
    fn simulate(start_ns: u64, seconds: u64, tasks_at: impl Fn(u64) -> u64) -> (f64, f64) {
        let (mut pace, crowd) = (TaskPace::new(start_ns), Crowd { with_tasks: 1, without_tasks: 0 });
        let (mut now_ns, mut last, mut counted_ns, mut cost_ns) = (start_ns, (start_ns, 0), 0, 0);
        while now_ns < start_ns + seconds * SECOND {
            if let Err(due_ns) = pace.begin(Audience::History, crowd, now_ns) {
                now_ns = due_ns;
                continue;
            }
            let count = tasks_at(now_ns - start_ns);
            counted_ns += (now_ns - last.0) * (last.1 + count) / 2;
            (last, cost_ns) = ((now_ns, count), cost_ns + count * TASK_NS);
            let kind = Waiter { is_greenlet: false, stack: 0, tasks: Vec::new(), labels: Default::default() };
            let groups = vec![TaskGroup { kind, count: count as u32 }];
            pace.note(
                &TaskReading { groups, cpu_ns: count * TASK_NS, ..TaskReading::default() },
                false,
                now_ns,
            );
        }
        (counted_ns as f64 / 1e9, cost_ns as f64 / (now_ns - start_ns) as f64)
    }

    proptest! {
        #![proptest_config(profiler_testing::seeded())]

        #[test]
        fn any_number_of_tasks_keeps_to_its_share_of_a_core(start_ns in 0..1u64 << 50, count in 1..100_000u64) {
            let (_, share) = simulate(start_ns, 4 * 3600, |_| count);
            prop_assert!(share < 0.0075, "{share}");
        }

        #[test]
        fn bursts_count_for_about_as_long_as_they_last(start_ns in 0..1u64 << 50) {
            let is_burst = |ns: u64| ns % (120 * SECOND) >= 119 * SECOND;
            let (seconds, share) = simulate(start_ns, 3600, |ns| if is_burst(ns) { 20_000 } else { 1 });
            let truth = 30.0 * 20_000.0;
            prop_assert!((0.7..1.6).contains(&(seconds / truth)) && share < 0.007, "{seconds}, {share}");
        }
    }
}
