//! `profctl diff`.

use std::process::Command;
use std::time::{Duration, SystemTime};

use profiler_tests::{
    Background, Daemon, Interpreter, Scratch, Source, profctl, record_prepared_at, stdout, wait_until,
};
use serde_json::Value;

/// The rows that are marked, and have changed by more than `seconds`.
fn flagged(json: &str, seconds: f64) -> Vec<String> {
    let diff: Value = serde_json::from_str(json).unwrap();
    let change =
        |row: &Value| (row["after_ns"].as_f64().unwrap() - row["before_ns"].as_f64().unwrap()).abs() / 1e9;
    let rows = diff["rows"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|row| row["verdict"] == "real" && change(row) > seconds);
    rows.map(|row| row["name"].as_str().unwrap().into()).collect()
}

#[test]
fn a_planted_regression_heads_the_diff_and_unchanged_code_flags_nothing() {
    let [first, again, slower] = ["0", "0", "0.01"].map(|extra| {
        record_prepared_at(1999, &Interpreter::debian().with("REGRESSION", extra).run("split.py", &["12"]))
    });
    let diff = |after: &str, options: &[&str]| {
        let mut diff = profctl();
        diff.args(["diff", &first.file, after, "--frames=managed", "--focus=^spin$", "--sort=cumul"])
            .args(options);
        diff
    };
    // The timer counts what the hypervisor takes, and that is a real change too.
    let stolen = first.steal.seconds();
    let gate = format!("--fail-above={}", 5.0 + stolen / 1.2 * 100.0);
    assert_eq!(flagged(&stdout(&mut diff(&again.file, &["-fjson", &gate])), stolen), [""; 0]);

    let output = diff(&slower.file, &["-fjson", "--fail-above=3%"]).output().unwrap();
    let [json, complaints] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert!(flagged(&json, stolen).iter().all(|name| name == "ten"), "{json}");
    assert!(
        output.status.code() == Some(1) && complaints.contains("Regression: ten: "),
        "{complaints}{json}"
    );
    let graph = stdout(&mut diff(&slower.file, &["-fflamegraph"]));
    assert!(
        graph.split("<svg x").any(|each| each.contains("<title>ten\n") && each.contains("hsl(4,")),
        "{graph}"
    );
}

#[test]
fn two_spans_and_two_label_sets_come_from_the_daemon() {
    let scratch = Scratch::default();
    let programs = ["old", "new"].map(|name| scratch.compile_lives(name, &[]));
    let daemon = Daemon::on(&std::process::id().to_string(), &[]);
    let [(old_span, _), (new_span, _running)] = programs.map(|program| {
        let now = || humantime::format_rfc3339(SystemTime::now());
        let (start, target) = (now(), Background::spawn(Command::new(&program).args(["spin", "0.7"])));
        wait_until("it has run", || target.cpu_seconds() >= 0.65);
        let span = format!("{start}..{}", now());
        if program.ends_with("old") {
            // Into the next window.
            std::thread::sleep(Duration::from_millis(
                5100 - SystemTime::UNIX_EPOCH.elapsed().unwrap().as_millis() as u64 % 5000,
            ));
        }
        (span, target)
    });
    assert!(daemon.table(&["--comm=new"]).samples > 50);
    for sides in [[&*old_span, &new_span], ["comm=old", "comm=new"]] {
        let flagged =
            flagged(&stdout(daemon.profctl().args(["diff", "-fjson", "--scale=total"]).args(sides)), 0.0);
        assert!(flagged.contains(&"old".into()) && flagged.contains(&"new".into()), "{flagged:?}");
    }
}
