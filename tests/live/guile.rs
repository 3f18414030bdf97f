//! Guile: Debian's and conda-forge's, with the JIT on and off.

use std::process::Command;

use profiler_tests::{
    Scratch, Source, assert_in, count_calls, in_pairs, profctl, record, record_prepared_at, stdout, workload,
};
use xtask::tools::runtime;

pub(crate) const DEBIAN: &str = "/usr/bin/guile-3.0";

fn builds() -> [String; 2] {
    [DEBIAN.into(), runtime("guile", "guile").display().to_string()]
}

fn with_and_without_jit() -> impl Iterator<Item = (String, &'static str)> {
    builds().into_iter().flat_map(|guile| ["1000", "-1"].map(|threshold| (guile.clone(), threshold)))
}

/// Warnings are errors.
pub(crate) fn compile(guile: &str, scratch: &Scratch, name: &str) -> String {
    let (source, compiled) = (workload(&format!("scheme/{name}.scm")), scratch.path(&format!("{name}.go")));
    let script = format!(
        "((@ (system base compile) compile-file) {source:?} #:output-file {compiled:?} #:warning-level 2)"
    );
    let output = Command::new(guile).args(["-c", &script]).output().unwrap();
    assert!(
        output.status.success() && output.stderr.is_empty(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    compiled
}

fn command(guile: &str, threshold: &str, scratch: &Scratch, name: &str) -> Vec<String> {
    println!("on {guile}, with the threshold {threshold}");
    let load = format!("(load-compiled {:?})", compile(guile, scratch, name));
    ["env", &format!("GUILE_JIT_THRESHOLD={threshold}"), guile, "-c", &load].map(String::from).into()
}

#[test]
fn two_recursions_get_their_measured_shares() {
    in_pairs(with_and_without_jit(), |(guile, threshold)| {
        let scratch = Scratch::default();
        let recorded = record(&command(&guile, threshold, &scratch, "split"));
        let table = recorded.table(&["--focus=^(seventy|thirty)$", "--frames=managed"]);
        for (name, line) in [("seventy", 3), ("thirty", 6)] {
            let (row, truth) = (
                table.row(name),
                100.0 * recorded.truth(name) / (recorded.truth("seventy") + recorded.truth("thirty")),
            );
            assert_in(name, table.percent(row.own), truth - 5.0..truth + 5.0);
            assert_eq!(
                (row.kind.as_deref(), row.file.clone(), row.line),
                (Some("scheme"), Some(workload("scheme/split.scm")), Some(line))
            );
            assert_in("its depth", row.max_depth.into(), 15.0..=20.0);
        }
        let statprof = stdout(recorded.query().arg("--format=statprof"));
        let row = statprof.lines().find(|line| line.ends_with("split.scm:3:seventy")).unwrap();
        let [every_frame, corrected] =
            [1, 2].map(|column| row.split_whitespace().nth(column).unwrap().parse::<f64>().unwrap());
        assert!(every_frame > recorded.truth("total"));
        recorded.steal.assert_seconds("corr. cum.", corrected, recorded.truth("seventy"), 0.95..1.05);
    });
}

#[test]
fn every_kind_of_code_is_named_and_merged_with_native_frames() {
    in_pairs(with_and_without_jit(), |(guile, threshold)| {
        let scratch = Scratch::default();
        let recorded = record_prepared_at(4999, &command(&guile, threshold, &scratch, "shapes"));
        let (managed, mixed) = (recorded.folded(&["--frames=managed"]), recorded.folded(&[]));
        let from = |stack: &[String], first: &str| {
            stack.iter().skip_while(|frame| *frame != first).cloned().collect::<Vec<_>>().join(" ")
        };
        let is_one_of = |first: &'static str, paths: &'static [&str]| {
            move |stack: &[String]| paths.iter().any(|path| path.starts_with(&from(stack, first)))
        };
        managed.assert_nearly_all(
            "alternate",
            150,
            is_one_of("alternate", &["alternate a1 a2", "alternate b1 b2"]),
        );
        assert!(["a2", "b2"].iter().all(|leaf| managed.count(|stack| stack.last().unwrap() == leaf) > 5));
        managed.assert_nearly_all("less?", 20, |stack| {
            from(stack, "order").starts_with("order sort") && stack.last().unwrap() == "less?"
        });
        managed.assert_nearly_all("in-memory", 150, is_one_of("in-memory", &["in-memory count-up"]));
        assert!(
            managed
                .count(|stack| stack.last().unwrap() == "[evaluated code]" && stack.contains(&"spin".into()))
                > 150
        );
        mixed.assert_nearly_all("__gmpn_sqr", 150, |stack| {
            stack[1] == "__libc_start_main_impl"
                && from(stack, "multiply").starts_with("multiply square __gmp")
        });
        mixed.assert_nearly_all("größe", 150, |stack| {
            stack.contains(&"start_thread".into()) && from(stack, "spin").starts_with("spin größe")
        });
        mixed.assert_nearly_all("descend", 150, |stack| {
            stack[1] == "__libc_start_main_impl"
                && stack.iter().filter(|frame| *frame == "descend").count() >= 3001
        });
        let lines = recorded.table(&["--by=line", "--focus=^__gmpn_sqr$"]);
        assert_eq!((lines.row("square").line, lines.row("square").cumul), (Some(19), lines.samples));
    });
}

#[test]
fn calls_are_exact_unless_the_jit_is_on() {
    in_pairs(builds(), |guile| {
        let scratch = Scratch::default();
        let with_jit = command(&guile, "1000", &scratch, "fib");
        let counted = count_calls(&[], &with_jit[2..]);
        counted.assert_exactly("fib", 21_891, 1);
        let callers: Vec<_> =
            counted.row("fib").callers.iter().map(|caller| (&*caller.name, caller.ncalls)).collect();
        assert!(
            callers.len() == 2 && callers.contains(&("fib", 21_890)) && callers.contains(&("main", 1)),
            "{callers:?}"
        );
        count_calls(&[], &with_jit).assert_inexact("fib", "GUILE_JIT_THRESHOLD=-1");

        let table =
            stdout(profctl().args(["calls", "--match=fib", "--format=statprof", "--"]).args(&with_jit[2..]));
        assert!(
            table.lines().any(|line| line.contains(" 21891  ") && line.ends_with("fib.scm:1:fib")),
            "{table}"
        );
    });
}

#[test]
fn an_unknown_version_gives_native_stacks_and_says_so() {
    let spin = "(while (< (get-internal-run-time) (/ internal-time-units-per-second 2)) #t)";
    let output = profctl().args(["record", "--format=json", "--", "guile-2.2", "-c", spin]).output().unwrap();
    let table: profiler_tests::Table = serde_json::from_slice(&output.stdout).unwrap();
    assert!(
        table.row("scm_call_n").cumul > 300
            && table.rows.iter().all(|row| row.kind.as_deref() != Some("scheme"))
    );
    assert!(
        String::from_utf8_lossy(&output.stderr)
            .contains("Guile 2.2 is not supported, so it shows native stacks only")
    );
}
