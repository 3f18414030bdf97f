//! Each format, read by the program that it is for.

use std::process::Command;
use std::sync::LazyLock;

use profiler_tests::{Interpreter, Recorded, Scratch, Source, profctl, record_prepared, stdout, workload};
use serde_json::Value;
use xtask::tools::{node, tool};

pub(crate) fn recursion() -> Recorded {
    record_prepared(&Interpreter::debian().run("recursion.py", &["0.6", "0.3"]))
}

/// Written in the format that its name chooses.
fn written(recorded: &Recorded, scratch: &Scratch, name: &str) -> String {
    stdout(recorded.query().args(["-o", &scratch.path(name)]));
    scratch.path(name)
}

/// The self and cumulative samples of each function, and all the samples.
pub(crate) fn by_go_pprof(file: &str) -> (impl Fn(&str) -> [u64; 2] + use<>, u64) {
    static ROW: LazyLock<regex::Regex> = LazyLock::new(|| {
        regex::Regex::new(r"(?m)^ *(\d+) +\S+ +\S+ +(\d+) +\S+  (.*?)( \((partial-)?inline\))?$").unwrap()
    });
    let (mut pprof, scratch) = (Command::new(tool("go")), Scratch::default());
    pprof
        .env("GOCACHE", xtask::cache().join("go-cache"))
        .env("GOTOOLCHAIN", "local")
        .env("HOME", scratch.path(""));
    let top = stdout(pprof.args(["tool", "pprof", "-top", "-nodefraction=0", "-sample_index=samples", file]));
    let total = top.split(" total").next().unwrap().rsplit(' ').next().unwrap().parse().unwrap();
    let counts = move |name: &str| {
        let row = ROW
            .captures_iter(&top)
            .find(|row| &row[3] == name)
            .unwrap_or_else(|| panic!("no {name} in {top}"));
        [1, 2].map(|group| row[group].parse().unwrap())
    };
    (counts, total)
}

#[test]
fn go_pprof_agrees() {
    let recorded = recursion();
    let (table, (counts, total)) = (recorded.table(&["--frames=all"]), by_go_pprof(&recorded.file));
    assert_eq!(total, table.samples);
    for row in ["foo", "flat"].map(|name| table.row(name)) {
        assert_eq!(counts(&row.name), [row.own, row.cumul]);
    }
}

const PSTATS: &str = "
import json, pstats, sys
stats = pstats.Stats(sys.argv[1], stream=sys.stderr)
stats.sort_stats('cumulative').print_stats().print_callers().print_callees()
[foo] = [row for key, row in stats.stats.items() if key[2] == 'foo']
print(json.dumps([stats.total_calls, stats.total_tt, foo[2], foo[3], sorted(key[2] for key in foo[4])]))";

#[test]
fn pstats_callgrind_annotate_and_a_csv_reader_agree() {
    let (recorded, scratch) = (recursion(), Scratch::default());
    let table = recorded.table(&[]);
    let (foo, ns) = (table.row("foo"), |samples: u64| samples * table.period_ns);
    let python =
        |code: &str, file: String| stdout(Command::new("/usr/bin/python3").args(["-c", code, &file]));

    let (calls, total, own, cumul, callers): (u64, f64, f64, f64, Vec<String>) =
        serde_json::from_str(&python(PSTATS, written(&recorded, &scratch, "out.pstats"))).unwrap();
    assert_eq!(
        [total, own, cumul].map(|s| (s * 1e9).round() as u64),
        [table.samples, foo.own, foo.cumul].map(ns)
    );
    assert_eq!((calls, callers), (0, vec!["<module>".into(), "foo".into()]));

    let file = written(&recorded, &scratch, "callgrind.out.1");
    for (inclusive, expected) in [("no", foo.own), ("yes", foo.cumul)] {
        let options =
            ["--auto=no", "--threshold=100", "--show-percs=no", &format!("--inclusive={inclusive}"), &file];
        let output = Command::new("callgrind_annotate").args(options).output().unwrap();
        let report = String::from_utf8(output.stdout).unwrap().replace(',', "");
        let cost = |name: &str| {
            let line = report.lines().find(|line| line.ends_with(name)).unwrap_or_else(|| panic!("{report}"));
            line.split_whitespace().next().unwrap().parse::<u64>().unwrap()
        };
        assert_eq!(
            (cost("PROGRAM TOTALS"), cost(":foo"), &output.stderr[..]),
            (table.total_ns, ns(expected), &[][..])
        );
    }

    let sum = "import csv, sys; print(sum(int(row['self_ns']) for row in csv.DictReader(open(sys.argv[1]))))";
    assert_eq!(python(sum, written(&recorded, &scratch, "out.csv")).trim(), table.total_ns.to_string());
}

const SPEEDSCOPE: &str = "
const schema = require('speedscope/dist/release/file-format-schema.json');
const file = JSON.parse(require('fs').readFileSync(process.argv[1]));
const check = new (require('ajv'))({strict: false}).compile(schema);
if (!check(file)) throw new Error(JSON.stringify(check.errors));
const weights = file.profiles.flatMap(({samples, weights}) =>
  weights.map((weight, index) => [weight, samples[index].some((frame) => file.shared.frames[frame].name == 'foo')]));
const sum = (weights) => weights.reduce((sum, [weight]) => sum + weight, 0);
console.log(sum(weights), sum(weights.filter(([, hasFoo]) => hasFoo)));";

#[test]
fn speedscopes_schema_and_firefoxs_tables_hold_the_same_totals() {
    let (recorded, scratch) = (recursion(), Scratch::default());
    let table = recorded.table(&[]);
    let sums = stdout(node("node").unwrap().args([
        "-e",
        SPEEDSCOPE,
        &written(&recorded, &scratch, "a.speedscope.json"),
    ]));
    assert_eq!(sums, format!("{} {}\n", table.total_ns, table.row("foo").cumul * table.period_ns));

    let firefox = std::fs::read(written(&recorded, &scratch, "a.firefox.json")).unwrap();
    let thread = &serde_json::from_slice::<Value>(&firefox).unwrap()["threads"][0];
    let at =
        |table: &str, column: &str, index: &Value| &thread[table][column][index.as_u64().unwrap() as usize];
    let (mut total, mut in_flat) = (0, 0);
    for (stack, weight) in thread["samples"]["stack"]
        .as_array()
        .unwrap()
        .iter()
        .zip(thread["samples"]["weight"].as_array().unwrap())
    {
        let name = at("funcTable", "name", at("frameTable", "func", at("stackTable", "frame", stack)));
        let name = thread["stringArray"][name.as_u64().unwrap() as usize].as_str().unwrap();
        total += weight.as_u64().unwrap();
        in_flat += weight.as_u64().unwrap() * u64::from(name.starts_with("flat ("));
    }
    assert_eq!((total, in_flat), (table.samples, table.row("flat").own));
}

#[test]
fn counted_calls_come_as_statprof_and_as_a_flame_graph() {
    let calls = |options: &[&str]| {
        stdout(profctl().arg("calls").args(options).args([
            "--match=called",
            "--",
            "/usr/bin/python3",
            &workload("crowd.py"),
            "child",
        ]))
    };
    let statprof = calls(&["-fstatprof"]);
    assert!(
        statprof.contains("calls  procedure") && statprof.contains(" 3000  workloads/crowd.py:11:called\n"),
        "{statprof}"
    );
    let graph = calls(&["--stacks", "-fflamegraph"]);
    assert!(graph.contains("crowd.py:11\n3000, 100.00%; self 3000</title>"), "{graph}");
}
