//! What the walks of a caller that is not root may cost other users' threads.

use bytemuck::{Pod, Zeroable};

/// Walks may take one part in this many of a thread's time, and of a CPU's.
pub const PARTS: u64 = 50;
/// A share that was not used is kept for so long.
pub const BURST_NS: u64 = 500_000_000;
/// The accounts of CPUs come first, and then those of threads. Two that share one only get fewer stacks.
pub const ACCOUNTS_OF_EACH_KIND: u32 = 2048;

/// One for each session slot.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Ration {
    pub is_rationed: u64,
    /// The caller's user, whose own threads are walked at any cost. Above every uid for a remote caller.
    pub exempt_uid: u64,
}

/// All rationed sessions pay into the same accounts, so opening more of them gains nothing.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Account {
    /// The time at which the walks so far will have been their share.
    paid_up_ns: u64,
}

impl Account {
    #[inline(always)]
    pub fn allows(&self, now_ns: u64) -> bool {
        self.paid_up_ns <= now_ns
    }

    #[inline(always)]
    pub fn charge(&mut self, start_ns: u64, end_ns: u64) {
        let from_ns = self.paid_up_ns.max(start_ns.saturating_sub(BURST_NS));
        self.paid_up_ns = from_ns.wrapping_add(end_ns.wrapping_sub(start_ns).wrapping_mul(PARTS));
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// Each walk is tried a pause after the last. Gives the time that passed, its cost, and the walks refused.
    fn run(walks: impl Iterator<Item = (u64, u64)>) -> (u64, u64, u64) {
        let start_ns = 10 * BURST_NS;
        let (mut account, mut now_ns, mut spent_ns, mut refused) = (Account::default(), start_ns, 0, 0);
        for (pause_ns, cost_ns) in walks {
            now_ns += pause_ns;
            if account.allows(now_ns) {
                account.charge(now_ns, now_ns + cost_ns);
                (now_ns, spent_ns) = (now_ns + cost_ns, spent_ns + cost_ns);
            } else {
                refused += 1;
            }
        }
        (now_ns - start_ns, spent_ns, refused)
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn walks_cost_their_share_and_no_more(walks in prop::collection::vec((0..2_000_000u64, 0..3_000_000u64), 1..50)) {
            let dearest_ns = walks.iter().map(|(_, cost_ns)| *cost_ns).max().unwrap();
            let (passed_ns, spent_ns, _) = run(walks.into_iter().cycle().take(20_000));
            prop_assert!(spent_ns <= (passed_ns + BURST_NS) / PARTS + dearest_ns);
        }

        #[test]
        fn walks_within_the_share_are_all_taken(costs in prop::collection::vec(0..1_000_000 / PARTS, 1..2000)) {
            prop_assert_eq!(run(costs.into_iter().map(|cost_ns| (1_000_000, cost_ns))).2, 0);
        }
    }
}
