//! A thread's waits that were timed and no more. Their total in each class of length is exact, and is shared among the
//! waits of that class that were sampled at about the same time.

use std::ops::Range;

use profiler_common::wait::{CLASSES, UNSAMPLED};

use profiler_model::time::SECOND;

/// A sampled wait stands for none that is further away than this, since the thread may have moved on to other work.
const NEAR_NS: u64 = 5 * SECOND;
/// Time is shared out once it is this old, or has this many samples: among a few, short waits would get too much.
const RIPE_NS: u64 = SECOND;
const ENOUGH_SAMPLES: usize = 64;
/// So many of those that have had their share are kept, for time that has no samples of its own.
const SPARE_SAMPLES: usize = 4;

/// The class of waits from 134 ms to half a second.
const LONGEST_SAMPLED: usize = UNSAMPLED - 1;

struct Sampled<T> {
    wait: T,
    /// The time that it is likely to stand for.
    claim_ns: u64,
    end_ns: u64,
}

impl<T> Sampled<T> {
    fn is_near(&self, span_ns: &Range<u64>) -> bool {
        span_ns.start <= self.end_ns + NEAR_NS && self.end_ns <= span_ns.end + NEAR_NS
    }
}

/// Time that falls to one sampled wait, or to none.
pub(super) struct Share<T> {
    pub(super) wait: Option<T>,
    pub(super) span_ns: Range<u64>,
    pub(super) length_ns: u64,
}

/// One class of one thread.
pub(super) struct Pool<T> {
    owed_ns: u64,
    span_ns: Range<u64>,
    fresh: Vec<Sampled<T>>,
    spare: Vec<Sampled<T>>,
}

impl<T> Default for Pool<T> {
    fn default() -> Self {
        Self { owed_ns: 0, span_ns: 0..0, fresh: Vec::new(), spare: Vec::new() }
    }
}

impl<T: Clone> Pool<T> {
    /// Waits of this total length lay within the span.
    pub(super) fn owe(&mut self, length_ns: u64, span_ns: Range<u64>) {
        if length_ns > 0 {
            let old = if self.owed_ns == 0 { &span_ns } else { &self.span_ns };
            let start_ns = old.start.min(span_ns.start);
            self.span_ns = start_ns..old.end.max(span_ns.end).max(start_ns + 1);
            self.owed_ns += length_ns;
        }
    }

    pub(super) fn add_sample(&mut self, wait: T, claim_ns: u64, end_ns: u64) {
        if self.fresh.len() >= 2 * ENOUGH_SAMPLES {
            self.fresh.drain(..ENOUGH_SAMPLES);
        }
        self.fresh.extend((claim_ns > 0).then_some(Sampled { wait, claim_ns, end_ns }));
    }

    /// Whether there is time to share out, and no reason to wait for more samples.
    fn is_ripe(&self, now_ns: u64) -> bool {
        let patience_ns = if self.fresh.is_empty() { NEAR_NS } else { RIPE_NS };
        self.fresh.len() >= ENOUGH_SAMPLES || self.span_ns.start + patience_ns <= now_ns
    }

    /// The shares lie side by side in the span, in the order of their samples.
    fn share_out(&mut self, shares: &mut Vec<Share<T>>) {
        let (owed_ns, span_ns) = (std::mem::take(&mut self.owed_ns), self.span_ns.clone());
        self.fresh.retain(|sampled| sampled.is_near(&span_ns));
        self.spare.retain(|sampled| sampled.is_near(&span_ns));
        if !self.fresh.is_empty() {
            self.spare = std::mem::take(&mut self.fresh);
        }
        let claims_ns: u128 = self.spare.iter().map(|sampled| u128::from(sampled.claim_ns)).sum();
        if claims_ns == 0 {
            return shares.push(Share { wait: None, span_ns, length_ns: owed_ns });
        }
        let part = |whole: u64, claimed_ns: u128| (u128::from(whole) * claimed_ns / claims_ns) as u64;
        let mut before_ns = 0;
        for sampled in &self.spare {
            let after_ns = before_ns + u128::from(sampled.claim_ns);
            let [start_ns, end_ns] =
                [before_ns, after_ns].map(|ns| span_ns.start + part(span_ns.end - span_ns.start, ns));
            shares.push(Share {
                wait: Some(sampled.wait.clone()),
                span_ns: start_ns..end_ns.max(start_ns + 1),
                length_ns: part(owed_ns, after_ns) - part(owed_ns, before_ns),
            });
            before_ns = after_ns;
        }
        self.spare.drain(..self.spare.len().saturating_sub(SPARE_SAMPLES));
        self.spare.shrink_to_fit();
    }
}

pub(super) struct Untold<T> {
    pub(super) pools: [Pool<T>; CLASSES],
    /// The kernel's, when they were last heard.
    totals_ns: [u64; CLASSES],
    /// Those that we have yet to hear of began after this.
    pub(super) heard_ns: u64,
}

impl<T: Clone> Untold<T> {
    pub(super) fn new(since_ns: u64) -> Self {
        Self { pools: Default::default(), totals_ns: [0; CLASSES], heard_ns: since_ns }
    }

    /// Takes the kernel's totals of the waits that had ended by `until_ns`.
    pub(super) fn update(&mut self, totals_ns: [u64; CLASSES], until_ns: u64) {
        for ((pool, known_ns), total_ns) in self.pools.iter_mut().zip(&mut self.totals_ns).zip(totals_ns) {
            // The census reads them while they change, so an older total can follow a newer.
            let length_ns = total_ns.saturating_sub(*known_ns);
            pool.owe(length_ns, self.heard_ns.min(until_ns.saturating_sub(length_ns))..until_ns);
            *known_ns += length_ns;
        }
        self.heard_ns = self.heard_ns.max(until_ns);
    }

    /// Whether it is owed waits that outlast a quick census's rest, and has no stack to give them to.
    pub(super) fn lacks_long_sample(&self) -> bool {
        let pool = &self.pools[LONGEST_SAMPLED];
        pool.owed_ns > 0
            && pool.fresh.is_empty()
            && !pool.spare.iter().any(|sampled| sampled.is_near(&pool.span_ns))
    }

    /// Shares out what is ripe by then, or with no time everything. Each share comes with its class.
    pub(super) fn share_out(&mut self, now_ns: Option<u64>) -> Vec<(usize, Share<T>)> {
        let (mut all, mut shares) = (Vec::new(), Vec::new());
        for (class, pool) in self.pools.iter_mut().enumerate().filter(|(_, pool)| pool.owed_ns > 0) {
            if class == UNSAMPLED || now_ns.is_none_or(|now_ns| pool.is_ripe(now_ns)) {
                pool.share_out(&mut shares);
                all.extend(shares.drain(..).map(|share| (class, share)));
            }
        }
        all
    }
}

#[cfg(test)]
mod tests {
    use profiler_common::wait::{Pace, Place, class_of};
    use proptest::prelude::*;

    use super::*;
    use profiler_model::time::MILLISECOND;

    /// A thread waits at one place, with these stacks and lengths in turn, for 60 s of a 97 Hz timer. Gives the time
    /// counted for each stack and then for none, and the true times.
    fn simulate(waits: &[(usize, u64)]) -> ([u64; 3], [u64; 2]) {
        let (mut pace, mut place, mut untold) = (Pace::default(), Place::default(), Untold::new(0));
        let (mut now_ns, mut totals_ns, mut counted_ns, mut true_ns) = (0, [0; CLASSES], [0; 3], [0; 2]);
        let mut shares = Vec::new();
        for (stack, length_ns) in waits.iter().cycle() {
            let plan = pace.plan(&mut place, now_ns, 10 * MILLISECOND, false);
            place.learn(*length_ns);
            let class = class_of(*length_ns, plan.weight);
            if plan.is_taken {
                untold.update(totals_ns, now_ns);
                shares.extend(untold.share_out(Some(now_ns)));
                counted_ns[*stack] += length_ns;
                untold.pools[class].add_sample(*stack, (plan.weight - 1) * length_ns, now_ns + length_ns);
            } else {
                totals_ns[class] += length_ns;
            }
            true_ns[*stack] += length_ns;
            now_ns += length_ns;
            if now_ns > 60 * SECOND {
                break;
            }
        }
        untold.update(totals_ns, now_ns);
        for (_, share) in shares.into_iter().chain(untold.share_out(None)) {
            assert!(share.span_ns.start < share.span_ns.end && share.span_ns.end <= now_ns + 1);
            counted_ns[share.wait.unwrap_or(2)] += share.length_ns;
        }
        (counted_ns, true_ns)
    }

    #[test]
    fn a_rare_long_wait_never_goes_to_the_stack_of_the_short_ones() {
        let waits: Vec<_> =
            std::iter::repeat_n((0, 2 * MILLISECOND), 49).chain([(1, 200 * MILLISECOND)]).collect();
        let ([short_ns, long_ns, unknown_ns], truth) = simulate(&waits);
        assert_eq!([short_ns, long_ns + unknown_ns], truth);
        assert!(long_ns > 3 * unknown_ns, "{long_ns} and {unknown_ns}");
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 24, ..profiler_testing::seeded() })]

        #[test]
        fn the_total_is_exact_and_each_stack_gets_its_share(
            waits in prop::collection::vec((0..2usize, (14.0..22.0f64).prop_map(|bits| bits.exp2() as u64)), 1..9),
        ) {
            let (counted_ns, true_ns) = simulate(&waits);
            prop_assert_eq!(counted_ns.iter().sum::<u64>(), true_ns.iter().sum::<u64>());
            prop_assert!(counted_ns[0].abs_diff(true_ns[0]) < 2 * SECOND, "{counted_ns:?} for {true_ns:?}");
            prop_assert!(counted_ns[2] < 60 * MILLISECOND, "{counted_ns:?}");
        }
    }
}
