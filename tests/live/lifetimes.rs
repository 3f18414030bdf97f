//! Processes that start, change their code and end.

use std::process::Command;

use profiler_tests::{
    Background, Interpreter, Recorded, Scratch, Source, assert_in, profctl, record, stdout, wait_until,
    workload,
};

#[track_caller]
fn assert_split(recorded: &Recorded, expected: [(&str, f64); 2]) {
    let table = recorded.table(&[]);
    for (name, seconds) in expected {
        let row = table.row(name);
        recorded.steal.assert_seconds(name, table.seconds(row.cumul), seconds, 0.9..1.05);
        assert_eq!(row.module.as_deref(), Some(name));
    }
}

#[test]
fn an_exec_splits_the_time_cleanly() {
    let scratch = Scratch::default();
    let [before, after] = ["before", "after"].map(|name| scratch.compile_lives(name, &["-no-pie"]));
    let recorded = record(&[&before, "spin", "0.2", &after, "spin", "0.4"]);
    assert_split(&recorded, [("before", 0.2), ("after", 0.4)]);
    assert!(recorded.table(&["--comm=after"]).rows.iter().all(|row| row.name != "before"));
}

#[test]
fn a_library_gets_none_of_its_successors_time() {
    let scratch = Scratch::default();
    let [first, other] = ["first", "other"].map(|name| scratch.compile_lives(name, &["-shared", "-fPIC"]));
    let host = scratch.compile_lives("host", &[]);
    let recorded = record(&[&host, "load", &first, "0.1", &other, "0.4", &first, "0.1"]);
    assert_eq!(recorded.printed.lines().collect::<std::collections::HashSet<_>>().len(), 1, "one address");
    assert_split(&recorded, [("first", 0.2), ("other", 0.4)]);
}

#[test]
fn threads_outlive_their_leader() {
    let scratch = Scratch::default();
    let program = scratch.compile_lives("left", &[]);
    let recorded = record(&[&program, "leave", "0.8"]);
    let table = recorded.table(&[]);
    recorded.steal.assert_seconds(
        "its time",
        table.seconds(table.row("left").cumul),
        recorded.truth("total"),
        0.95..1.05,
    );

    let running = Background::spawn(Command::new(program).args(["leave", "600"]));
    wait_until("its leader has gone", || std::fs::read_link(format!("/proc/{}/exe", running.pid())).is_err());
    let table = stdout(profctl().args(["record", "-d0.3s", "--pid", &running.pid()]));
    assert!(table.contains("survivor (left)") && table.contains("incomplete: 0"), "{table}");
}

#[track_caller]
fn assert_accounted_for(recorded: &Recorded) {
    let table = recorded.table(&[]);
    let (time, truth) = (table.seconds(table.samples), recorded.truth("total"));
    let whole = 100.0 - table.percent(table.incomplete);
    println!("{:.1}% of the CPU time, {whole:.2}% whole", time / truth * 100.0);
    recorded.steal.assert_seconds("the samples' time", time, truth, 0.95..1.05);
    assert_in("the share that is whole", whole, 98.0..);
}

#[test]
fn two_hundred_python_processes_of_50_ms_are_all_there() {
    let code = "import time\ndef brief():\n  while time.process_time() < 0.05: sum(range(1000))\nbrief()";
    let recorded =
        record(&Interpreter::debian().run("brief.py", &["200", "4", "/usr/bin/python3", "-c", code]));
    assert_accounted_for(&recorded);
    assert_eq!(recorded.table(&["--by=process", "--focus=^brief$"]).rows.len(), 200);
}

#[test]
fn a_parallel_c_build_is_all_there() {
    let scratch = Scratch::default();
    let build =
        ["60", "4", "gcc", "-O2", "-g", "-pthread", &workload("irregular.c"), "-o", &scratch.path("out@")];
    assert_accounted_for(&record(&Interpreter::debian().run("brief.py", &build)));
}

#[test]
fn more_spinners_than_cores_add_up() {
    let scratch = Scratch::default();
    let program = scratch.compile_lives("spinner", &[]);
    assert_accounted_for(&record(
        &Interpreter::debian().run("brief.py", &["16", "16", &program, "spin", "0.15"]),
    ));
}
