//! Reading a small part of a file.

use profiler_proto::v1::Filter;

use super::heap::peak_of;
use super::*;

/// So many that a query of all threads reads all definitions.
const MANY: u64 = 1_000_000;

fn read(history: &History, seconds: Range<i64>, filter: Filter) -> Profile {
    let (selector, mut profile) = (&Selector::new(filter).unwrap(), Profile::default());
    let (span, is_cancelled) = (seconds.start * SECOND..seconds.end * SECOND, &false.into());
    let query = Query { span, selector, shape: &Shape::Profile, limit: Limit::NONE, is_cancelled };
    history.view().read(&query, &mut profile).unwrap();
    profile
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 40, ..seeded() })]

    #[test]
    fn one_process_has_what_it_has_among_all(
        windows in vec(vec((1..4u32, "[a-z]{0,3}[aé]{0,40}", Just(MANY)), 0..12), 1..50),
        (first, len) in (0..30i64, 1..50i64),
        focus in select(vec!["", "é"]),
    ) {
        let folder = scratch();
        let mut history = open(folder.path(), LIMITS, "a", 0);
        // An hour has 12, so that sums are read too.
        for (samples, second) in windows.iter().zip((0..).step_by(300)) {
            history.import(&window(second, 10, samples), 0).unwrap();
        }
        let (seconds, filter) = (300 * first..300 * (first + len), Filter { pids: vec![2], focus: focus.into(), ..Filter::default() });
        let truth = Selector::new(filter.clone()).unwrap().select(&read(&history, seconds.clone(), Filter::default()));
        let alone = read(&history, seconds, filter);
        prop_assert_eq!((flatten(&[&alone], true), alone.coverage), (flatten(&[&truth], true), truth.coverage));
    }
}

#[test]
fn the_stacks_of_other_processes_are_not_decoded() {
    let folder = scratch();
    let mut history = open(folder.path(), LIMITS, "a", 0);
    for index in 0..50 {
        let samples = [(1, format!("{index}{}", "a".repeat(10_000)), MANY), (2, "b".into(), 1)];
        history.import(&window(5 * index, 10, &samples), 0).unwrap();
    }
    let (alone, peak) = peak_of(|| read(&history, 0..DAY, Filter { pids: vec![2], ..Filter::default() }));
    assert_eq!(alone.total().samples, 50);
    // Each of half a million stacks has 2 bytes as it is stored, and would have 14 in a catalog.
    assert!(peak < 4 * 500_000, "{peak}");
}
