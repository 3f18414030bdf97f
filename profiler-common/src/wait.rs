//! Waits: which of them have their stack taken, and what the kernel and the daemon tell each other.
//!
//! A stack can be taken only as its thread leaves the CPU, before the wait's length is known. So a place that
//! seldom waits always has it taken, and one that waits in a storm one time in `weight`. Such a sample stands for
//! the others only for a short time. What a wait lasts beyond that is counted exactly: under its own stack, under one
//! that the daemon takes from outside, or under none.

use bytemuck::{Pod, Zeroable};

use crate::record::mix;

pub const WAIT_TAG: u32 = 4;
pub const WAIT_END_TAG: u32 = 5;
pub const MAX_WAITING_THREADS: u32 = 64 * 1024;
/// Threads are looked for in an array first: a hash table would double the cost of a switch.
pub const THREAD_SLOTS: u32 = 4096;
pub const PLACES: u32 = 8192;

#[inline(always)]
pub fn thread_slot(task: u64) -> u32 {
    mix(task, 0) as u32 % THREAD_SLOTS
}

/// How many stacks a place may have taken in a row.
const BURST: u64 = 16;
/// One sampled wait stands for at most this many spacings.
pub const GREATEST_SHARE: u64 = 32;
/// However fast the timer.
pub const SHORTEST_SPACING_NS: u64 = 1_000_000;
/// A CPU takes about two stacks for each least spacing, counted over this many.
const WINDOW: u64 = 64;
const GREATEST_WEIGHT: u64 = 1 << 20;

#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct WaitControl {
    /// New whenever the choice of processes changes.
    pub generation: u64,
    /// A session that wants every process, or zero.
    pub everything: u64,
    /// A bit for the slot of each other session that wants waits.
    pub slots: u64,
    pub least_spacing_ns: u64,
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

/// What the kernel keeps of a thread, under the address of its task.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct ThreadWait {
    /// In the array: whose the slot is, or zero.
    pub task: u64,
    pub generation: u64,
    pub is_chosen: u64,
    /// One of those that chose it.
    pub session: u64,
    /// Zero while it runs, and [`Self::UNTIMED`] in a wait that is not counted.
    pub start_ns: u64,
    pub woken_ns: u64,
    pub short_ns: u64,
    /// Whether the daemon has been told of this wait: one of the constants.
    pub told: u64,
    /// Waiting without a stack, of which the daemon has not been told yet.
    pub untold_ns: u64,
    /// The GIL of its interpreter, when a stack last showed it.
    pub gil: u64,
    pub cause: Cause,
    pub debt: Debt,
}

impl ThreadWait {
    pub const UNTIMED: u64 = 1;

    pub const UNTOLD: u64 = 0;
    pub const TOLD: u64 = 1;
    /// With a stack from a process so new that the daemon may not have known its runtime.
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
    /// For `short_ns` it counts this many times, and after that once.
    pub weight: u64,
    pub short_ns: u64,
    pub thread_pointer: u64,
    pub cause: Cause,
}

impl WaitHeader {
    /// It begins, with this stack.
    pub const BEGUN: u32 = 0;
    /// It goes on. The record has registers and kernel frames, and the daemon is to walk the rest.
    pub const BLOCKED: u32 = 1;
    /// From `start_ns` to the record's time stands for waits that have ended without a stack.
    pub const UNSEEN: u32 = 2;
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
}

/// One CPU's budget of stacks.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Pace {
    /// How often a place may have one. It grows when many places do.
    pub spacing_ns: u64,
    window_ns: u64,
    spent: u64,
    random: u64,
}

#[derive(Clone, Copy, Debug)]
pub struct Plan {
    pub is_taken: bool,
    pub weight: u64,
    pub short_ns: u64,
}

/// How far a thread's sampled waits fall short of the timed ones that they stand for. Later weights make up
/// for it, so neither chance nor the walk's own effect on a wait stays in the thread's total.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Debt {
    pub owed_ns: i64,
    /// That of the present wait, or zero if it was not chosen.
    weight: u64,
}

impl Debt {
    /// Corrects a plan, as a wait begins.
    #[inline(always)]
    pub fn weigh(&mut self, plan: &mut Plan, spacing_ns: u64) {
        if plan.is_taken && plan.weight > 1 {
            let share_ns = (GREATEST_SHARE * spacing_ns) as i64;
            self.owed_ns = self.owed_ns.max(-4 * share_ns).min(4 * share_ns);
            let sixteenths =
                (16 * (share_ns + self.owed_ns).max(share_ns / 4) as u64) / (share_ns as u64 | 1);
            plan.weight = ((plan.weight * sixteenths + 8) / 16).max(1);
        }
        self.weight = if plan.is_taken { plan.weight } else { 0 };
    }

    /// As it ends, with the part of it that is sampled.
    #[inline(always)]
    pub fn settle(&mut self, short_ns: u64) {
        self.owed_ns =
            self.owed_ns.wrapping_add_unsigned(short_ns).wrapping_sub_unsigned(self.weight * short_ns);
    }
}

impl Pace {
    /// It goes only by the past, so a wait's own length cannot bias it.
    #[inline(always)]
    pub fn plan(&mut self, place: &mut Place, now_ns: u64, least_spacing_ns: u64) -> Plan {
        if now_ns.wrapping_sub(self.window_ns) > WINDOW * least_spacing_ns {
            self.spacing_ns >>= u64::from(self.spent < WINDOW / 2);
            (self.window_ns, self.spent) = (now_ns, 0);
        }
        let spacing_ns = self.spacing_ns.max(least_spacing_ns);
        self.spacing_ns = spacing_ns;
        let interval_ns = now_ns.saturating_sub(place.last_ns).min(BURST * spacing_ns);
        place.last_ns = now_ns;
        place.credit_ns = (place.credit_ns + interval_ns).min(BURST * spacing_ns);
        place.mean_interval_ns = (7 * place.mean_interval_ns + interval_ns.min(spacing_ns)) / 8;
        if place.credit_ns >= spacing_ns && self.spent < 4 * WINDOW {
            place.credit_ns -= spacing_ns;
            self.spend();
            return Plan { is_taken: true, weight: 1, short_ns: 0 };
        }
        // Until it pauses, so that it leaves the budget to the others.
        place.credit_ns = 0;
        let weight = (spacing_ns / (place.mean_interval_ns | 1)).clamp(2, GREATEST_WEIGHT);
        self.random =
            self.random.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        let is_taken = (self.random >> 32) * weight < 1 << 32;
        if is_taken {
            self.spend();
        }
        Plan { is_taken, weight, short_ns: GREATEST_SHARE * place.mean_interval_ns.min(spacing_ns / 2) }
    }

    /// For each record that is sent.
    #[inline(always)]
    pub fn spend(&mut self) {
        self.spent += 1;
        if self.spent > 2 * WINDOW && self.spent.is_multiple_of(WINDOW) {
            self.spacing_ns = (2 * self.spacing_ns).min(1 << 40);
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const MILLISECOND: u64 = 1_000_000;

    /// Each place waits its time in turn, for 20 s. Gives the share of each that was counted, and the stacks taken.
    fn simulate(waits_ns: &[u64]) -> (Vec<f64>, u64) {
        let mut debt = Debt::default();
        let (mut pace, mut places) = (Pace::default(), vec![Place::default(); waits_ns.len()]);
        let (mut now_ns, mut rounds, mut taken, mut counted) = (0, 0, 0, vec![0; waits_ns.len()]);
        while now_ns < 20_000 * MILLISECOND {
            for (index, wait_ns) in waits_ns.iter().enumerate() {
                let mut plan = pace.plan(&mut places[index], now_ns, MILLISECOND);
                debt.weigh(&mut plan, pace.spacing_ns);
                let short_ns = plan.short_ns.min(*wait_ns);
                debt.settle(short_ns);
                counted[index] += u64::from(plan.is_taken) * plan.weight * short_ns + wait_ns - short_ns;
                (taken, now_ns) = (taken + u64::from(plan.is_taken), now_ns + wait_ns);
            }
            rounds += 1;
        }
        (
            counted
                .iter()
                .zip(waits_ns)
                .map(|(counted, ns)| *counted as f64 / (rounds * ns) as f64)
                .collect(),
            taken,
        )
    }

    #[test]
    fn the_total_holds_although_taking_a_stack_halves_a_wait() {
        let (mut pace, mut place, mut debt) = (Pace::default(), Place::default(), Debt::default());
        let (mut now_ns, mut counted_ns) = (0, 0);
        while now_ns < 4000 * MILLISECOND {
            let mut plan = pace.plan(&mut place, now_ns, MILLISECOND);
            debt.weigh(&mut plan, pace.spacing_ns);
            let wait_ns = if plan.is_taken { 5000 } else { 10_000 };
            let short_ns = plan.short_ns.min(wait_ns);
            debt.settle(short_ns);
            counted_ns += u64::from(plan.is_taken) * plan.weight * short_ns + wait_ns - short_ns;
            now_ns += wait_ns;
        }
        assert!(counted_ns.abs_diff(now_ns) < 80 * MILLISECOND, "{counted_ns}");
    }

    #[test]
    fn long_waits_are_all_taken() {
        assert_eq!(simulate(&[10 * MILLISECOND, 1000]).0, [1.0, 1.0]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 12, ..crate::testing::seeded() })]

        #[test]
        fn a_storm_is_counted_without_bias_at_a_bounded_cost(waits_ns in prop::collection::vec(2000..200_000u64, 1..8)) {
            let (shares, taken) = simulate(&waits_ns);
            prop_assert!(shares.iter().all(|share| (0.92..1.08).contains(share)), "{shares:?}");
            prop_assert!(taken < 20 * 3200, "{taken}");
        }
    }
}
