//! The first few of many, without sorting them all.

use std::cmp::Ordering;

/// How many more than are wanted pile up before the worst are dropped.
const SLACK: usize = 256;

/// A text's first bytes, as a number that sorts as they do. It settles most ties without a look at the text.
pub(crate) fn prefix(text: &str) -> u64 {
    let (mut bytes, len) = ([0; 8], text.len().min(8));
    bytes[..len].copy_from_slice(&text.as_bytes()[..len]);
    u64::from_be_bytes(bytes)
}

/// The `limit` items of least rank, in order, and how many more there are. `tie` orders those of one rank.
pub(crate) fn first<Rank: Ord, T: Copy>(
    ranked: impl Iterator<Item = (Rank, T)>,
    limit: usize,
    tie: impl Fn(T, T) -> Ordering,
) -> (Vec<T>, usize) {
    let order = |a: &(Rank, T), b: &(Rank, T)| a.0.cmp(&b.0).then_with(|| tie(a.1, b.1));
    let (mut kept, mut count, mut too_late) = (Vec::new(), 0, None);
    for entry in ranked {
        count += 1;
        if too_late.as_ref().is_none_or(|too_late| order(&entry, too_late).is_lt()) {
            kept.push(entry);
        }
        if kept.len() > limit.saturating_mul(2).saturating_add(SLACK) {
            kept.select_nth_unstable_by(limit, order);
            too_late = kept.drain(limit..).next();
        }
    }
    kept.sort_unstable_by(order);
    let first: Vec<T> = kept.iter().take(limit).map(|(_, item)| *item).collect();
    let left_out = count - first.len();
    (first, left_out)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn the_first_are_those_of_a_whole_sort(names in prop::collection::vec("(aaaaaaa)?[\\x00aé]{0,4}", 0..900), limit in 0..40usize) {
            let mut sorted: Vec<&str> = names.iter().map(|name| &**name).collect();
            let found = first(sorted.iter().map(|name| (prefix(name), *name)), limit, |a, b| a.cmp(b));
            sorted.sort_unstable();
            sorted.truncate(limit);
            prop_assert_eq!(found, (sorted, names.len().saturating_sub(limit)));
        }
    }
}
