//! Shares and totals, against the times that the workloads measured.

use profiler_tests::{Interpreter, Recorded, Scratch, Source, assert_in, in_pairs, record, record_prepared};

#[test]
fn a_recursion_never_exceeds_the_whole() {
    in_pairs(Interpreter::versions(), |python| {
        let recorded = record_prepared(&python.run("recursion.py", &["2", "0"]));
        let table = recorded.table(&[]);
        let foo = table.row("foo");
        assert_in("foo's cumulative share", table.percent(foo.cumul), 95.0..=100.0);
        assert_in("foo's recursive share", table.percent(foo.recursive), 94.0..=100.0);
        assert_in("foo's mean depth", foo.frames as f64 / foo.cumul as f64, 200.0..300.0);
        for by in ["function", "line", "file", "module", "process", "thread"] {
            let table = recorded.table(&["--by", by, "--frames=all"]);
            assert!(table.rows.iter().all(|row| row.cumul <= table.samples), "a row by {by} exceeds 100%");
            assert_eq!(table.rows.iter().map(|row| row.own).sum::<u64>(), table.samples);
        }
    });
}

fn assert_shares(recorded: &Recorded, functions: &[&str]) {
    let (table, total) = (recorded.table(&[]), recorded.truth("total"));
    let points = 3.0 + 100.0 * recorded.steal.seconds() / total;
    for function in functions {
        let truth = 100.0 * recorded.truth(function) / total;
        assert_in(function, table.percent(table.row(function).cumul), truth - points..=truth + points);
    }
    assert_eq!((table.lost, table.total_ns), (0, table.samples * table.period_ns));
    recorded.steal.assert_seconds("samples x period", table.seconds(table.samples), total, 0.95..1.05);
}

#[test]
fn a_recursive_and_a_flat_part_get_their_true_shares() {
    assert_shares(
        &record_prepared(&Interpreter::debian().run("recursion.py", &["3", "0.4"])),
        &["foo", "flat"],
    );
}

#[test]
fn a_split_in_c_is_measured() {
    let scratch = Scratch::default();
    assert_shares(&record(&[&scratch.compile("split.c", "split", &[]), "30"]), &["sixty", "thirty", "ten"]);
}

fn measure_a_split_in_python(builds: fn(&Scratch) -> Vec<Interpreter>) {
    let scratch = Scratch::default();
    in_pairs(builds(&scratch), |python| {
        assert_shares(&record_prepared(&python.run("split.py", &["12"])), &["sixty", "thirty", "ten"]);
    });
}

#[test]
fn a_split_in_python_is_measured_on_every_version() {
    measure_a_split_in_python(Interpreter::some_builds);
}

#[test]
#[ignore = "slow"]
fn a_split_in_python_is_measured_on_every_build() {
    measure_a_split_in_python(Interpreter::builds);
}
