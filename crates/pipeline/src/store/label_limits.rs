//! How many distinct labels a process may have in one recording, or in an hour of history. Each set of them makes
//! a thread of its own in every window, file and exporter.

use std::sync::{Arc, LazyLock};

use foldhash::{HashMap, HashSet};
use profiler_model::labels::{Fault, Key, LabelSet, OTHER, Pair, Trace, digest};
use profiler_model::time::SECOND;
use profiler_model::{Pid, ProcessName, ThreadLabel};

const MOST_KEYS: usize = 32;
const MOST_VALUES: usize = 1000;
/// Past so many sets, a new one keeps only the keys that have few values. Past twice as many, it keeps none.
const MANY_SETS: usize = 2000;
const FEW_VALUES: usize = 32;
const PERIOD_NS: u64 = 3600 * SECOND;
/// Of all processes' values and sets. Then the counting begins anew, which costs no process a label.
const MOST_DIGESTS: usize = 1 << 19;
/// What a process or a key takes in memory, in digests.
const ENTRY_DIGESTS: usize = 16;

/// Which labels there is room for.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Breadth {
    Full,
    /// No trace, and only the keys that have few values.
    Narrow,
    None,
}

#[derive(Default)]
struct Seen {
    /// Each with the digests of its values.
    keys: Vec<(Key, HashSet<u64>)>,
    sets: HashSet<u64>,
}

#[derive(Default)]
pub(super) struct LabelLimits {
    by_process: HashMap<(Pid, ProcessName), Seen>,
    digests: usize,
    period: u64,
}

impl LabelLimits {
    /// For history.
    pub(super) fn pass_time(&mut self, now_ns: u64) {
        if self.period != now_ns / PERIOD_NS {
            *self = Self { period: now_ns / PERIOD_NS, ..Self::default() };
        }
    }

    pub(super) fn apply(&mut self, thread: &mut ThreadLabel, breadth: Breadth) {
        let labels = &mut thread.labels;
        if breadth != Breadth::Full && labels.trace != Trace::None {
            labels.trace = Trace::Folded;
        }
        let Some(set) = &labels.set else { return };
        if self.digests > MOST_DIGESTS {
            *self = Self { period: self.period, ..Self::default() };
        }
        let seen = self.by_process.entry((thread.pid, thread.process_name.clone())).or_default();
        if breadth != Breadth::Full || !seen.sets.contains(&set.digest()) {
            let before = seen.digests();
            labels.set = seen.admit(set, breadth);
            self.digests += seen.digests() - before;
        }
    }
}

fn other() -> Arc<str> {
    static TEXT: LazyLock<Arc<str>> = LazyLock::new(|| OTHER.into());
    TEXT.clone()
}

impl Seen {
    fn digests(&self) -> usize {
        let of_keys = self.keys.iter().map(|(_, values)| 2 * ENTRY_DIGESTS + values.len());
        of_keys.sum::<usize>() + self.sets.len()
    }

    fn admit(&mut self, set: &LabelSet, breadth: Breadth) -> Option<Arc<LabelSet>> {
        let is_narrow = breadth != Breadth::Full || self.sets.len() >= MANY_SETS;
        let (mut pairs, mut fault) = (Vec::with_capacity(set.pairs().len()), set.fault());
        for pair @ (key, value) in set.pairs() {
            match self.admit_pair(pair, is_narrow) {
                Ok(()) => pairs.push((key.clone(), value.clone())),
                Err(limit) => {
                    pairs.extend((limit == Fault::TooManyValues).then(|| (key.clone(), other())));
                    fault.get_or_insert(limit);
                }
            }
        }
        let folded = LabelSet::new(pairs, fault)?;
        let has_room = self.sets.len() < 2 * MANY_SETS || self.sets.contains(&folded.digest());
        if has_room && breadth != Breadth::None {
            self.sets.insert(folded.digest());
            return Some(folded);
        }
        // With every key, since there are too many subsets of them.
        let all = self.keys.iter().map(|(key, _)| (key.clone(), other()));
        LabelSet::new(all.collect(), Some(Fault::TooManyValues))
    }

    fn admit_pair(&mut self, (key, value): &Pair, is_narrow: bool) -> Result<(), Fault> {
        let index = self.keys.iter().position(|(known, _)| known == key).unwrap_or(self.keys.len());
        if index == MOST_KEYS {
            return Err(Fault::TooManyKeys);
        }
        if index == self.keys.len() {
            self.keys.push((key.clone(), HashSet::default()));
        }
        let (values, value) = (&mut self.keys[index].1, digest(value));
        let is_kept = (values.len() < MOST_VALUES && values.insert(value)) || values.contains(&value);
        if is_kept && !(is_narrow && values.len() > FEW_VALUES) { Ok(()) } else { Err(Fault::TooManyValues) }
    }
}

#[cfg(test)]
mod tests {
    use profiler_model::ProgramLabels;

    use super::*;
    use crate::labels::LabelParser;

    fn thread(pid: u32) -> ThreadLabel {
        ThreadLabel::unnamed(Pid(pid))
    }

    fn limited(limits: &mut LabelLimits, thread: &ThreadLabel, text: &str) -> ProgramLabels {
        let mut thread = ThreadLabel { labels: LabelParser::new(Vec::new()).of_text(text), ..thread.clone() };
        limits.apply(&mut thread, Breadth::Full);
        thread.labels
    }

    #[test]
    fn an_ever_changing_value_costs_no_other_key_or_process_and_only_for_an_hour() {
        let (mut limits, greedy, modest) = (LabelLimits::default(), thread(1), thread(2));
        for request in 0..3 * MANY_SETS {
            let (tenant, text) = (format!("t{}", request % 3), request.to_string());
            let labels = limited(&mut limits, &greedy, &format!("tenant={tenant},id={text}"));
            let (id, fault) =
                if request < MOST_VALUES { (&*text, None) } else { (OTHER, Some(Fault::TooManyValues)) };
            assert_eq!(
                (Vec::from_iter(labels.named_pairs()), labels.fault()),
                (vec![("id", id), ("tenant", &*tenant)], fault)
            );
        }
        assert_eq!(limited(&mut limits, &modest, "id=new").fault(), None);
        limits.pass_time(PERIOD_NS);
        assert_eq!(limited(&mut limits, &greedy, "id=new").fault(), None);
    }

    #[test]
    fn ever_changing_keys_and_combinations_make_a_bounded_number_of_sets() {
        let (mut limits, thread) = (LabelLimits::default(), thread(1));
        let text = |n: usize| format!("k{}=1,a={},b={},c={},d={}", n % 101, n % 31, n % 29, n % 23, n % 997);
        let sets = Vec::from_iter((0..10 * MANY_SETS).map(|n| limited(&mut limits, &thread, &text(n))));
        assert_eq!(HashSet::from_iter(sets.iter().map(digest)).len(), 2 * MANY_SETS + 1);
        let keys = HashSet::from_iter(sets.iter().flat_map(|set| set.named_pairs().map(|(key, _)| key)));
        assert_eq!(keys.len(), MOST_KEYS);
    }
}
