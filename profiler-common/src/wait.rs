//! Waits: which of them have their stack taken, and what the kernel and the daemon tell each other.
//!
//! Every wait is timed. Its stack can be taken only as its thread leaves the CPU, before its length is known, and
//! a thread may wait too often for that. So the daemon is told of some waits one by one, with their stacks, and of the
//! others only as totals by length. It shares each total among the sampled waits of about that length.

use bytemuck::{Pod, Zeroable};

use crate::record::mix;

pub const WAIT_TAG: u32 = 4;
pub const WAIT_END_TAG: u32 = 5;
pub const MAX_WAITING_THREADS: u32 = 64 * 1024;
/// Threads are looked for in an array first: a hash table would double the cost of a switch.
pub const THREAD_SLOTS: u32 = 4096;
pub const PLACES: u32 = 8192;
/// `PF_IO_WORKER`, `PF_USER_WORKER` and `PF_KTHREAD`: such a thread runs no code of a program's, and has no waits.
pub const KERNEL_THREAD_FLAGS: u32 = 0x10 | 0x4000 | 0x20_0000;

#[inline(always)]
pub fn thread_slot(task: u64) -> u32 {
    mix(task, 0) as u32 % THREAD_SLOTS
}

/// How many stacks a place may have taken in a row.
const BURST: u64 = 16;
/// For margins of error: one sampled wait seldom stands for more than this many spacings.
pub const GREATEST_SHARE: u64 = 32;
/// However fast the timer.
pub const SHORTEST_SPACING_NS: u64 = 1_000_000;
/// A CPU takes about two stacks for each least spacing, counted over this many.
const WINDOW: u64 = 64;
const MOST_THINNING: u64 = 12;
const GREATEST_WEIGHT: u64 = 1 << 20;

/// How many classes of length there are.
pub const CLASSES: usize = 8;
/// The class of waits that no sampled one can stand for.
pub const UNSAMPLED: usize = CLASSES - 1;

/// The class of a wait that had one chance in `weight` to be sampled. The first ends at 131 µs, and each of the
/// next at four times the last. A wait of over half a second is left to the census.
#[inline(always)]
pub fn class_of(length_ns: u64, weight: u64) -> usize {
    if weight < 2 {
        return UNSAMPLED;
    }
    (0..UNSAMPLED).find(|class| length_ns < 1 << (17 + 2 * class)).unwrap_or(UNSAMPLED)
}

#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct WaitControl {
    /// New whenever the choice of processes changes.
    pub generation: u64,
    /// A session that wants every process, or zero.
    pub everything: u64,
    /// A bit for the slot of each other session that wants waits.
    pub slots: u64,
    /// Those of them whose callers are not trusted. See [`crate::ration`].
    pub rationed_slots: u64,
    pub least_spacing_ns: u64,
    /// Every switch after this time is seen.
    pub attached_ns: u64,
}

/// Why a thread left the CPU.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Cause {
    /// The scheduler's: zero if it could have run on.
    pub task_state: u64,
    /// All ones outside a system call.
    pub syscall: u64,
    pub arguments: [u64; 2],
}

/// What a thread has done since it was chosen, apart from the waits that the daemon was told of.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Totals {
    /// When it was chosen.
    pub since_ns: u64,
    /// Its time on a CPU, until it last left one.
    pub run_ns: u64,
    /// The waits that have ended, by class.
    pub untold_ns: [u64; CLASSES],
    /// The longest of those since the totals were last sent, and its cause.
    pub longest_ns: u64,
    pub longest_cause: Cause,
}

/// What the kernel keeps of a thread, under the address of its task.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct ThreadWait {
    /// In the array: whose the slot is, or zero.
    pub task: u64,
    /// Zero until it is first looked at.
    pub generation: u64,
    pub is_chosen: u64,
    /// When it last came to a CPU, if it was chosen then.
    pub arrived_ns: u64,
    /// Zero while it runs, and [`Self::UNTIMED`] in a wait that is not counted.
    pub start_ns: u64,
    pub woken_ns: u64,
    /// The present wait had one chance in so many to be sampled.
    pub weight: u64,
    /// Whether the daemon has been told of this wait: one of the constants.
    pub told: u64,
    /// How far the untold waits have grown since the totals were last sent.
    pub unsent_ns: u64,
    /// The index of the present wait's [`Place`].
    pub place: u64,
    pub cause: Cause,
    pub totals: Totals,
    /// One of those that chose it.
    pub session: u64,
    /// The GIL of its interpreter, when a stack last showed it.
    pub gil: u64,
}

impl ThreadWait {
    pub const UNTIMED: u64 = 1;

    pub const UNTOLD: u64 = 0;
    pub const TOLD: u64 = 1;
    /// With a stack that the census is to take again: it was shortened, or the daemon may not have known its runtime yet.
    pub const TOLD_TOO_SOON: u64 = 2;
}

/// Comes before a [`crate::record::SampleHeader`].
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct WaitHeader {
    pub tag: u32,
    /// One of the constants.
    pub kind: u32,
    pub task: u64,
    pub start_ns: u64,
    /// It had one chance in so many to be sampled.
    pub weight: u64,
    /// How much of it went into taking its stack.
    pub walk_ns: u64,
    /// For the daemon to walk a blocked thread with.
    pub thread_pointer: u64,
    pub cause: Cause,
    pub totals: Totals,
}

impl WaitHeader {
    /// It begins, with this stack.
    pub const BEGUN: u32 = 0;
    /// It goes on. The record has registers and kernel frames, and the daemon is to walk the rest.
    pub const BLOCKED: u32 = 1;
    /// It is no wait, and only brings the totals.
    pub const TOTALS: u32 = 2;
    /// The same, as the thread exits.
    pub const EXITED: u32 = 3;
}

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct WaitEnd {
    pub tag: u32,
    pub unused: u32,
    pub task: u64,
    pub start_ns: u64,
    /// From then it waited for a CPU. Zero if it was never blocked, or if that is unknown.
    pub woken_ns: u64,
    pub end_ns: u64,
}

/// One thread at one stack pointer and system call. Several may share one, which only adds to their noise.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Place {
    last_ns: u64,
    credit_ns: u64,
    mean_interval_ns: u64,
    mean_length_ns: u64,
}

impl Place {
    /// A wait there has ended.
    #[inline(always)]
    pub fn learn(&mut self, length_ns: u64) {
        self.mean_length_ns = (15 * self.mean_length_ns + length_ns.min(1 << 32)) / 16;
    }
}

/// One CPU's budget of stacks.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Pace {
    /// How often the rate of stacks has been halved, because many places wait often.
    thinning: u64,
    window_ns: u64,
    spent: u64,
    random: u64,
}

#[derive(Clone, Copy, Debug)]
pub struct Plan {
    pub is_taken: bool,
    pub weight: u64,
}

impl Pace {
    /// It goes only by the past, so a wait's own length cannot bias it. A thread's first wait in a session is
    /// taken if the budget allows, so that even a short session has a stack of it.
    #[inline(always)]
    pub fn plan(&mut self, place: &mut Place, now_ns: u64, least_spacing_ns: u64, is_first: bool) -> Plan {
        if now_ns.wrapping_sub(self.window_ns) > WINDOW * least_spacing_ns {
            self.thinning = self.thinning.saturating_sub(u64::from(self.spent < WINDOW / 2));
            (self.window_ns, self.spent) = (now_ns, 0);
        }
        // When stacks are scarce they go to the places that hold the time, and far fewer to every place alike.
        let (time_spacing_ns, spacing_ns) =
            (least_spacing_ns << self.thinning, least_spacing_ns << (2 * self.thinning + self.thinning / 2));
        let interval_ns = now_ns.saturating_sub(place.last_ns).min(BURST * spacing_ns);
        place.last_ns = now_ns;
        place.credit_ns = (place.credit_ns + interval_ns).min(BURST * spacing_ns);
        place.mean_interval_ns = (7 * place.mean_interval_ns + interval_ns.min(spacing_ns)) / 8;
        let is_due = place.credit_ns >= spacing_ns || place.mean_length_ns >= time_spacing_ns || is_first;
        if is_due && self.spent < 4 * WINDOW {
            place.credit_ns = place.credit_ns.saturating_sub(spacing_ns);
            self.spend();
            return Plan { is_taken: true, weight: 1 };
        }
        // Until it pauses, so that it leaves the budget to the others.
        place.credit_ns = 0;
        let weight = (spacing_ns / (place.mean_interval_ns | 1))
            .min(time_spacing_ns / (place.mean_length_ns | 1))
            .clamp(2, GREATEST_WEIGHT);
        self.random =
            self.random.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        let is_taken = (self.random >> 32) * weight < 1 << 32;
        if is_taken {
            self.spend();
        }
        Plan { is_taken, weight }
    }

    #[inline(always)]
    fn spend(&mut self) {
        self.spent += 1;
        if self.spent > 2 * WINDOW && self.spent.is_multiple_of(WINDOW) {
            self.thinning = (self.thinning + 1).min(MOST_THINNING);
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const MILLISECOND: u64 = 1_000_000;

    /// Each place waits its time in turn, for 20 s. Gives the share of each that its weights stand for, and the
    /// stacks taken.
    fn simulate(waits_ns: &[u64]) -> (Vec<f64>, u64) {
        let (mut pace, mut places) = (Pace::default(), vec![Place::default(); waits_ns.len()]);
        let (mut now_ns, mut rounds, mut taken, mut counted) = (0, 0, 0, vec![0; waits_ns.len()]);
        while now_ns < 20_000 * MILLISECOND {
            for (index, wait_ns) in waits_ns.iter().enumerate() {
                let plan = pace.plan(&mut places[index], now_ns, MILLISECOND, rounds == 0);
                places[index].learn(*wait_ns);
                counted[index] += u64::from(plan.is_taken) * plan.weight;
                (taken, now_ns) = (taken + u64::from(plan.is_taken), now_ns + wait_ns);
            }
            rounds += 1;
        }
        (counted.iter().map(|counted| *counted as f64 / f64::from(rounds)).collect(), taken)
    }

    #[test]
    fn long_waits_are_all_taken() {
        assert_eq!(simulate(&[10 * MILLISECOND, 1000]).0, [1.0, 1.0]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 12, ..crate::testing::seeded() })]

        #[test]
        fn a_storm_is_sampled_without_bias_at_a_bounded_cost(waits_ns in prop::collection::vec(2000..200_000u64, 1..8)) {
            let (shares, taken) = simulate(&waits_ns);
            prop_assert!(shares.iter().all(|share| (0.92..1.08).contains(share)), "{shares:?}");
            prop_assert!(taken < 20 * 3200, "{taken}");
        }
    }
}
