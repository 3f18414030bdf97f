use profiler_proto::v1::Function;
use proptest::prelude::*;
use proptest::test_runner::TestRunner;

use super::*;
use crate::table;
use crate::testing::{profile_of, rewritten, seeded};

fn diff(before: &Profile, after: &Profile, scale: Scale) -> Diff {
    Pair::new(before.clone(), after.clone(), scale).unwrap().diff(&GroupBy::Function.into(), SortBy::Self_)
}

fn verdicts(diff: &Diff) -> Vec<(&str, Verdict)> {
    diff.rows.iter().map(|(row, change)| (&*diff.name(*row).into_owned().leak(), change.verdict)).collect()
}

#[test]
fn chance_alone_is_rarely_flagged() {
    let mut runner = TestRunner::new(seeded());
    let mut draw = |samples: u32| {
        let mut counts = [0; 40];
        (0..samples).for_each(|_| counts[(runner.rng().next_u32() % 1600).isqrt() as usize] += 1);
        let names: Vec<String> = (0..40).map(|index| format!("f{index}")).collect();
        profile_of(&names.iter().zip(counts).map(|(name, count)| (1, &**name, count)).collect::<Vec<_>>())
    };
    let flagged = (0..400).filter(|round| {
        let diff = diff(&draw(3000), &draw(if round % 2 == 0 { 3000 } else { 600 }), Scale::Total);
        diff.rows.iter().any(|(_, change)| change.verdict != Verdict::Noise)
    });
    assert!(flagged.count() <= 10);
}

#[test]
fn a_slower_machine_is_told_from_a_slower_function() {
    let run = |a, b, c| profile_of(&[(1, "a", a), (1, "b", b), (1, "c", c)]);
    let slower_function = diff(&run(6000, 3000, 1000), &run(6050, 2990, 2000), Scale::None);
    assert_eq!(
        verdicts(&slower_function),
        [("c", Verdict::Real), ("a", Verdict::Noise), ("b", Verdict::Noise)]
    );
    assert_eq!([0.05, 0.2].map(|part| slower_function.regressions(part).count()), [2, 0]);

    let slower_machine = diff(&run(6000, 3000, 1000), &run(9000, 4500, 1500), Scale::None);
    assert!(verdicts(&slower_machine).iter().all(|(_, verdict)| *verdict == Verdict::WithTotal));
    assert!(matches!(slower_machine.regressions(0.05).collect::<Vec<_>>()[..], [(None, _)]));
}

#[test]
fn spans_of_different_lengths_are_scaled() {
    let (before, mut after) = (profile_of(&[(1, "a", 1000)]), profile_of(&[(1, "a", 3000)]));
    after.coverage.end_unix_ns += 8;
    let diff = diff(&before, &after, Scale::Time);
    assert_eq!((diff.total.ns(), verdicts(&diff)), (0, vec![("a", Verdict::Noise)]));
}

#[test]
fn a_hole_is_not_idle_time() {
    let (before, mut after) = (profile_of(&[(1, "a", 4000)]), profile_of(&[(1, "a", 1000)]));
    after.coverage.holes.push(crate::Hole { start_unix_ns: 5, end_unix_ns: 8 });
    let diff = diff(&before, &after, Scale::Time);
    assert_eq!((diff.factor, diff.total.ns()), (0.25, 0));
}

#[test]
fn a_caller_that_grew_is_named_though_its_callees_are_everyones() {
    let table = |checkout, search| {
        let stacks =
            [("checkout", checkout), ("search", search)].into_iter().flat_map(|(caller, samples)| {
                ["parse", "query", "render"].map(|leaf| (format!("main {caller} {leaf}"), samples))
            });
        let stacks: Vec<_> = stacks.collect();
        profile_of(&stacks.iter().map(|(stack, samples)| (1, &**stack, *samples)).collect::<Vec<_>>())
    };
    let compared = |after| {
        let (diff, mut text) = (diff(&table(1000, 1000), &after, Scale::None), Vec::new());
        assert!(verdicts(&diff).iter().all(|(_, verdict)| *verdict == Verdict::WithTotal));
        crate::format::diff::write_table(&mut text, &diff, 25, 100).unwrap();
        let others: Vec<_> =
            diff.others.iter().map(|(row, change)| (diff.row(*row).name, change.ns())).collect();
        (others, String::from_utf8(text).unwrap())
    };
    let (others, text) = compared(table(2000, 1000));
    assert_eq!(others, [("checkout".into(), 3_000_000_000)]);
    assert!(text.contains("+100.0%  MORE      checkout") && !text.contains("machine"), "{text}");
    let (others, text) = compared(table(1500, 1500));
    assert!(others.is_empty() && text.contains("a slower machine"), "{text}");
}

#[test]
fn a_marked_row_hides_only_the_callers_whose_growth_it_explains() {
    let run = |checkout, log| {
        let stacks = [("checkout", checkout), ("search", 9000)].into_iter().flat_map(|(caller, samples)| {
            (0..20).map(move |leaf| (format!("main {caller} leaf{leaf}"), samples / 20))
        });
        let stacks: Vec<_> = stacks.chain([("main audit log".into(), log)]).collect();
        profile_of(&stacks.iter().map(|(stack, samples)| (1, &**stack, *samples)).collect::<Vec<_>>())
    };
    for log in [300, 3000] {
        let (both, mut text) = (diff(&run(1000, 100), &run(2000, log), Scale::None), Vec::new());
        assert_eq!(verdicts(&both)[0], ("log", Verdict::Real));
        crate::format::diff::write_table(&mut text, &both, 25, 100).unwrap();
        let text = String::from_utf8(text).unwrap();
        assert!(text.contains("+100.0%  MORE      checkout") && !text.contains("audit"), "{text}");
        assert!(crate::format::diff::hint(&both).unwrap().contains("checkout (+100.0%)"));

        let alone = diff(&run(1000, 100), &run(1000, log), Scale::None);
        assert!(!alone.others.is_empty() && crate::format::diff::hint(&alone).is_none());
    }
}

#[test]
fn a_function_that_has_moved_is_the_same_function() {
    let before = profile_of(&[(1, "main work", 500)]);
    let moved =
        |old: &Function| Function { file: "/v2/new.py".into(), module: "new".into(), line: 9, ..old.clone() };
    let mut after = rewritten(&before, moved);
    let same = diff(&before, &after, Scale::None);
    assert_eq!((verdicts(&same), same.row(same.rows[0].0).line), (vec![("work", Verdict::Noise)], 9));

    after.merge(&before);
    let namesake = diff(&before, &after, Scale::None);
    assert_eq!((namesake.rows.len(), &*namesake.row(namesake.rows[0].0).module), (2, "new"));
}

#[test]
fn namesakes_in_two_folders_stay_apart_when_both_move() {
    let read = |text: &str| crate::input::read(text.as_bytes(), None).unwrap();
    let before = read("get (/v1/blog/views.py:3) 5000\nget (/v1/shop/views.py:3) 5000");
    let diff =
        diff(&before, &read("get (/v2/blog/views.py:3) 8000\nget (/v2/shop/views.py:3) 5000"), Scale::None);
    let changes: Vec<_> = diff.rows.iter().map(|(row, change)| (diff.row(*row).file, change.ns())).collect();
    assert_eq!(changes, [("/v2/blog/views.py".into(), 3000), ("/v2/shop/views.py".into(), 0)]);
}

#[test]
fn a_row_that_moved_alone_is_not_put_down_to_the_machine() {
    let run = |hot| profile_of(&[(1, "hot", hot), (1, "other", 3000)]);
    assert_eq!(verdicts(&diff(&run(3000), &run(3300), Scale::None))[0], ("hot", Verdict::Real));
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_profile_has_its_tables_rows_and_no_change_from_itself(samples in crate::testing::any_samples()) {
        let profile = crate::testing::build(&samples);
        prop_assume!(!samples.is_empty());
        let diff = Pair::new(profile.clone(), profile.clone(), Scale::None).unwrap().diff(&GroupBy::Function.into(), SortBy::Cumul);
        prop_assert_eq!(diff.rows.len(), table(&profile, GroupBy::Function, SortBy::Name).rows.len());
        prop_assert!(diff.rows.iter().all(|(_, change)| change.ns() == 0 && change.verdict == Verdict::Noise));
    }
}
