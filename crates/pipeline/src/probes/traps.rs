//! Which of the timer's ticks a watchpoint's trap has held up. Those fall on the instruction after the one that trapped.

use foldhash::HashSet;
use profiler_model::record::RawSample;

/// Of each kind. A watchpoint on freed memory may trap anywhere.
const MOST_KNOWN: usize = 16 * 1024;

#[derive(Default)]
pub(super) struct Traps {
    places: HashSet<u64>,
    /// The ids of the code that runs at a trap. Any other passes the same places without a trap.
    codes: HashSet<u64>,
}

impl Traps {
    pub(super) fn add_place(&mut self, address: u64) {
        self.places.extend((self.places.len() < MOST_KNOWN).then_some(address));
    }

    pub(super) fn add_hit(&mut self, hit: &RawSample) {
        // A frame that was not yet linked in has no instruction, and a tick finds its caller instead.
        let is_entering = hit.interpreted().first().is_some_and(|entry| entry.instruction() == -1);
        if self.codes.len() < MOST_KNOWN {
            self.codes.extend(codes(hit).take(1 + usize::from(is_entering)));
        }
    }

    pub(super) fn held_up(&self, tick: &RawSample) -> bool {
        let pc = tick.native().first().map_or(tick.header.registers.pc, |frame| frame.address);
        self.places.contains(&pc) && codes(tick).next().is_some_and(|code| self.codes.contains(&code))
    }
}

/// From the leaf.
fn codes(sample: &RawSample) -> impl Iterator<Item = u64> {
    sample.interpreted().iter().map(|entry| entry.code).filter(|code| *code != 0)
}
