//! The parts of a span of which nothing is known. An idle stretch is known, and is no hole.

use std::collections::BTreeMap;
use std::ops::Range;

use profiler_proto::v1::{Coverage, Hole};

/// The times for which there is a record of what ran, or that nothing did.
#[derive(Clone, Debug, Default)]
pub struct Covered {
    /// Each stretch's end, by its start. They may touch, and never overlap.
    stretches: BTreeMap<i64, i64>,
}

impl Covered {
    /// Its span, less its holes.
    pub fn of(coverage: &Coverage) -> Self {
        let mut covered = Self::default();
        covered.add(coverage.start_unix_ns..coverage.end_unix_ns);
        coverage.holes.iter().for_each(|hole| covered.remove(hole.start_unix_ns..hole.end_unix_ns));
        covered
    }

    pub fn add(&mut self, span: Range<i64>) {
        if !span.is_empty() {
            self.remove(span.clone());
            self.stretches.insert(span.start, span.end);
        }
    }

    pub fn remove(&mut self, span: Range<i64>) {
        while let Some((&start, &end)) = self.stretches.range(..span.end).next_back()
            && end > span.start
            && !span.is_empty()
        {
            self.stretches.remove(&start);
            let rests = [(start, span.start), (span.end, end)];
            self.stretches.extend(rests.into_iter().filter(|(start, end)| start < end));
        }
    }

    pub fn add_all(&mut self, other: &Self) {
        other.stretches.iter().for_each(|(start, end)| self.add(*start..*end));
    }

    pub fn length_ns(&self) -> u64 {
        self.stretches.iter().map(|(start, end)| end.abs_diff(*start)).sum()
    }

    /// From the start of the first stretch to the end of the last.
    pub fn extent(&self) -> Range<i64> {
        let ends = self.stretches.first_key_value().zip(self.stretches.last_key_value());
        ends.map_or(0..0, |((start, _), (_, end))| *start..*end)
    }

    pub fn holes_ns(&self, span: Range<i64>) -> u64 {
        self.holes_in(span).iter().map(|hole| hole.end_unix_ns.abs_diff(hole.start_unix_ns)).sum()
    }

    /// In order.
    pub fn holes_in(&self, span: Range<i64>) -> Vec<Hole> {
        let mut rest = Self::default();
        rest.add(span);
        self.stretches.iter().for_each(|(start, end)| rest.remove(*start..*end));
        rest.stretches
            .into_iter()
            .map(|(start_unix_ns, end_unix_ns)| Hole { start_unix_ns, end_unix_ns })
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::Profile;
    use crate::testing::seeded;

    fn any_coverage() -> impl Strategy<Value = Coverage> {
        let holes = prop::collection::vec((0..40i64, 0..40i64), 0..4);
        (1..20i64, 20..40i64, holes).prop_map(|(start_unix_ns, end_unix_ns, holes)| Coverage {
            start_unix_ns,
            end_unix_ns,
            holes: holes
                .into_iter()
                .map(|(start_unix_ns, end_unix_ns)| Hole { start_unix_ns, end_unix_ns })
                .collect(),
            ..Coverage::default()
        })
    }

    fn covers(coverage: &Coverage, time: i64) -> bool {
        (coverage.start_unix_ns..coverage.end_unix_ns).contains(&time)
            && !coverage.holes.iter().any(|hole| (hole.start_unix_ns..hole.end_unix_ns).contains(&time))
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn merged_profiles_cover_what_either_does(first in any_coverage(), mut second in any_coverage(), later in 0..60i64) {
            (second.start_unix_ns, second.end_unix_ns) = (second.start_unix_ns + later, second.end_unix_ns + later);
            let mut both = Profile::default();
            [&first, &second].into_iter().for_each(|each| both.merge(&Profile::covering(each.clone())));
            let either = |time: &i64| covers(&first, *time) || covers(&second, *time);
            prop_assert!((0..100).all(|time| covers(&both.coverage, time) == either(&time)));
            prop_assert_eq!(Covered::of(&both.coverage).length_ns(), (0..100).filter(either).count() as u64);
        }
    }
}
