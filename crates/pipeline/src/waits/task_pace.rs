//! When a process's suspended tasks are read next. The rest after a reading grows with what that has cost.

use profiler_common::record::mix;
use profiler_model::suspended::TaskReading;
use profiler_model::time::{MILLISECOND, SECOND};

use crate::round::Round;

/// What a reading costs the daemon beyond its worker's time: waking three threads, and storing each group.
const REQUEST_NS: u64 = 200_000;
const GROUP_NS: u64 = 5_000;
/// A process without tasks is read half as often each time, up to this many times.
const MOST_HALVINGS: u32 = 4;
const MOST_TORN_LISTINGS: u32 = 8;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Audience {
    History,
    Recording,
    /// It wants one reading, now.
    Listing,
}

struct Limits {
    shortest_rest_ns: u64,
    /// The readings of one process take one part in so many of a core, and those of all processes one in so many.
    own_parts: u64,
    common_parts: u64,
    /// The same for searching a heap.
    shortest_search_rest_ns: u64,
    search_parts: u64,
}

const HISTORY: Limits = Limits {
    shortest_rest_ns: 200 * MILLISECOND,
    own_parts: 150,
    common_parts: 50,
    shortest_search_rest_ns: 30 * SECOND,
    search_parts: 500,
};
const RECORDING: Limits = Limits {
    shortest_rest_ns: 10 * MILLISECOND,
    own_parts: 10,
    common_parts: 4,
    shortest_search_rest_ns: 2 * SECOND,
    search_parts: 50,
};

pub(super) struct TaskPace {
    /// When it was last asked for, or else when the process was first seen.
    asked_ns: u64,
    /// The last rest.
    rest_ns: u64,
    /// `None` before the first reading.
    cost_ns: Option<u64>,
    empty_readings: u32,
    torn_listings: u32,
    /// When its heap was last searched, and what that cost.
    search: (u64, u64),
}

impl TaskPace {
    pub(super) fn new(now_ns: u64) -> Self {
        Self {
            asked_ns: now_ns,
            rest_ns: 0,
            cost_ns: None,
            empty_readings: 0,
            torn_listings: 0,
            search: (0, 0),
        }
    }

    pub(super) fn asked_ns(&self) -> u64 {
        self.asked_ns
    }

    pub(super) fn has_read(&self) -> bool {
        self.cost_ns.is_some()
    }

    /// Until when the last reading holds, if the process is gone before the next.
    pub(super) fn expiry_ns(&self) -> u64 {
        self.asked_ns + self.rest_ns / 2
    }

    /// `None` unless a reading is to be asked for now. Otherwise it says whether that is to search the heap. `crowd` is
    /// how many processes have tasks.
    pub(super) fn begin(&mut self, audience: Audience, crowd: usize, round: &mut Round) -> Option<bool> {
        let (limits, now_ns) =
            (if audience == Audience::History { &HISTORY } else { &RECORDING }, round.now.ns);
        let parts = limits.own_parts.max(limits.common_parts * crowd as u64);
        self.rest_ns = match (audience, self.cost_ns) {
            (Audience::Listing, _) => return Some(true),
            (Audience::Recording, None) => 0,
            // Most processes are gone sooner.
            (Audience::History, None) => SECOND,
            (_, Some(cost_ns)) => {
                let mean_ns =
                    (limits.shortest_rest_ns << self.empty_readings).max(cost_ns.saturating_mul(parts));
                // At random, or it could keep step with the program's own timers.
                mean_ns / 2 + mix(self.asked_ns, 0) % mean_ns
            }
        };
        let due_ns = self.asked_ns.saturating_add(self.rest_ns);
        if now_ns < due_ns {
            round.wake_at(due_ns);
            return None;
        }
        self.asked_ns = now_ns;
        let (searched_ns, search_ns) = self.search;
        let search_parts = limits.search_parts * parts / limits.own_parts;
        Some(
            now_ns - searched_ns
                >= limits.shortest_search_rest_ns.max(search_ns.saturating_mul(search_parts)),
        )
    }

    pub(super) fn note(&mut self, reading: &TaskReading, is_listing: bool, now_ns: u64) {
        self.search = reading.search_ns.map_or(self.search, |search_ns| (now_ns, search_ns));
        self.torn_listings = 0;
        if !is_listing {
            // A worker has only so long for one.
            self.cost_ns =
                Some(reading.cpu_ns.min(10 * SECOND) + REQUEST_NS + GROUP_NS * reading.groups.len() as u64);
            self.empty_readings =
                if reading.groups.is_empty() { MOST_HALVINGS.min(self.empty_readings + 1) } else { 0 };
        }
    }

    /// After a listing that was torn.
    pub(super) fn may_list_again(&mut self) -> bool {
        self.torn_listings += 1;
        self.torn_listings < MOST_TORN_LISTINGS
    }
}
