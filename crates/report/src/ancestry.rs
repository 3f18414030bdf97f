//! Choosing the descendants of a process, by the label `ancestors`.

use profiler_proto::v1::Coverage;

use crate::measure::Measure;

/// The last of a label that lists every ancestor.
pub const WHOLE_ANCESTRY: &str = "0";

/// Whether a process with that label descends from one of `pids`. `None` if the label does not tell.
pub(crate) fn descends(label: Option<&str>, pids: &[u32]) -> Option<bool> {
    let mut ancestors = label?.split(',');
    let is_wanted = ancestors.clone().any(|ancestor| ancestor.parse().is_ok_and(|pid| pids.contains(&pid)));
    (is_wanted || ancestors.next_back() == Some(WHOLE_ANCESTRY)).then_some(is_wanted)
}

/// Says that samples of this weight were left out, although they may be of descendants.
pub fn note_unknown_ancestry(coverage: &mut Coverage, ns: u64) {
    if ns > 0 {
        let amount = Measure::of(coverage).amount(ns);
        coverage.missing.push(format!(
            "the ancestors of processes with {amount}, which --children has left out: they were not noted, as by \
             an older release or another profiler, or did not fit in a saved profile"
        ));
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn only_a_whole_line_can_say_no(line in prop::collection::vec(1..30u32, 0..6), pid in 1..30u32, is_whole: bool) {
            let label = Vec::from_iter(line.iter().chain(is_whole.then_some(&0)).map(u32::to_string)).join(",");
            let expected = if line.contains(&pid) { Some(true) } else { is_whole.then_some(false) };
            prop_assert_eq!(descends(Some(&label), &[pid]), expected);
            prop_assert_eq!([None, Some("[too many threads]")].map(|label| descends(label, &[pid])), [None; 2]);
        }
    }
}
