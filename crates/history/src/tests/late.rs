//! Windows that come after those of later spans.

use super::*;

fn thin(history: &mut History) {
    history.close().unwrap();
    (0..80).for_each(|_| history.tidy(2 * DAY * SECOND).unwrap());
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 60, ..seeded() })]

    /// Around the turn of an hour. Each step is a window, which may begin a file, and may have a late one after it.
    #[test]
    fn late_windows_count_once_and_at_their_own_time(
        steps in vec((prop::bool::weighted(0.15), prop::option::weighted(0.4, any::<Index>())), 2..24),
        ends in any::<[Index; 2]>(),
    ) {
        let folder = scratch();
        let (mut history, mut seconds) = (open(folder.path(), LIMITS, "a", 0), Vec::new());
        let second_of = |index: usize| 3560 + 5 * index as i64;
        for (index, (begins_file, late)) in steps.iter().enumerate() {
            if *begins_file {
                history.close().unwrap();
            }
            for index in [index].into_iter().chain(late.map(|late| late.index(index + 1))) {
                history.import(&window(second_of(index), 10, &[(1, "a".into(), 1 << seconds.len())]), 0).unwrap();
                seconds.push(second_of(index));
            }
            history.tidy(0).unwrap();
        }
        let samples_in = |span: Range<i64>| -> u64 {
            seconds.iter().zip(0..).filter(|(second, _)| span.contains(&(*second * SECOND))).map(|(_, bit)| 1 << bit).sum()
        };
        let mut ends = ends.map(|end| second_of(end.index(steps.len())));
        ends.sort_unstable();

        let (mut tail, mut position, mut exported) = (Tail::default(), Default::default(), Vec::new());
        while let Some((windows, end)) = tail.read(&history.view(), position, false).unwrap() {
            position = end;
            exported.extend(windows.iter().map(|each| (each.profile.coverage.start_unix_ns / SECOND, each.profile.total().samples, each.is_late)));
        }
        let written = seconds.iter().enumerate().map(|(index, second)| (*second, 1 << index, seconds[..index].contains(second)));
        prop_assert_eq!(exported, written.collect::<Vec<_>>());

        for is_thinned in [false, true] {
            let read = ask(&history.view(), ends[0]..ends[1] + 5, |_| ()).unwrap();
            let covered = read.coverage.start_unix_ns..read.coverage.end_unix_ns;
            prop_assert!(is_thinned || covered == (ends[0] * SECOND..(ends[1] + 5) * SECOND));
            prop_assert_eq!(read.total().samples, samples_in(covered));
            prop_assert_eq!(everything(&history).total().samples, samples_in(0..i64::MAX));
            prop_assert_eq!(holes(&history, second_of(0)..second_of(steps.len())), []);
            thin(&mut history);
        }
    }
}

#[test]
fn a_late_window_fills_no_hole() {
    let folder = scratch();
    let mut history = open(folder.path(), LIMITS, "a", 0);
    [0, 5, 10, 15].iter().for_each(|second| history.import(&one(*second, "a"), 0).unwrap());
    history.close().unwrap();
    for window in [one(20, "a"), one(5, "b"), one(25, "a"), not_written(30, 7), one(35, "a"), one(25, "b")] {
        history.import(&window, 0).unwrap();
    }
    std::fs::remove_file(folder.path().join("history-00000001.sqlite")).unwrap();
    for _ in ["as windows", "as sums"] {
        history.tidy(0).unwrap();
        assert_eq!(holes(&history, 0..40), [0..20, 30..35]);
        thin(&mut history);
    }
}
