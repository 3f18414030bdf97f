//! What the default views make of a Python program, and the views of its own code.

use std::process::Command;

use profiler_tests::{
    Daemon, Interpreter, Saved, Scratch, Source, in_pairs, profctl, record_prepared, record_prepared_at,
    record_prepared_with, stdout, wait_until,
};
use serde_json::Value;
use xtask::tools::python_packages;

use crate::dump::deadlocked;

fn has(stack: &[String], frame: &str) -> bool {
    stack.iter().any(|other| other == frame)
}

fn assert_phases(python: Interpreter) {
    // The start takes a few milliseconds.
    let recorded = record_prepared_at(4999, &python.run("phases.py", &[]));
    let (mixed, managed) = (recorded.folded(&[]), recorded.folded(&["--frames=managed"]));
    for stacks in [&mixed, &managed] {
        stacks.assert_nearly_all("leaves", 100, |stack| has(stack, "[interpreter shutdown]"));
        assert!(stacks.count(|stack| has(stack, "[interpreter start]")) > 0);
        let collecting = stacks.count(|stack| has(stack, "collects") && has(stack, "[garbage collector]"));
        assert!(2 * collecting > stacks.count(|stack| has(stack, "collects")), "{collecting}");
        let is_in_script = |stack: &[String]| has(stack, "collects") || has(stack, "encodes");
        let is_in_phase = |stack: &[String]| stack.iter().any(|frame| frame.starts_with("[interpreter s"));
        assert_eq!(stacks.count(|stack| is_in_script(stack) && is_in_phase(stack)), 0);
    }
    assert_eq!(mixed.count(|stack| stack.last().is_some_and(|leaf| leaf == "__libc_start_call_main")), 0);
    assert_eq!(recorded.folded(&["--frames=all"]).count(|stack| has(stack, "[garbage collector]")), 0);

    let app = recorded.table(&["--frames=app"]);
    let is_own = |file: &Option<String>| file.as_ref().is_some_and(|file| file.ends_with("/phases.py"));
    let is_gate = |module: &Option<String>| module.as_deref() == Some("gate.so");
    assert!(
        app.rows.iter().all(|row| is_own(&row.file) || is_gate(&row.module) || row.name.starts_with('[')),
        "{app:?}"
    );
    assert_eq!(app.row("encodes").cumul, recorded.table(&[]).row("encodes").cumul);

    let [with, without] =
        ["--focus-module=json", "--ignore-module=*/json/*"].map(|each| recorded.table(&[each]));
    assert_eq!(with.samples + without.samples, app.samples);
    assert!(with.row("dumps").cumul > 100 && without.rows.iter().all(|row| row.name != "dumps"));
}

#[test]
fn the_interpreters_phases_and_the_programs_own_code_are_told_apart() {
    in_pairs([Interpreter::debian(), Interpreter::conda("3.14")], assert_phases);
}

#[test]
#[ignore = "slow"]
fn every_version_has_its_phases() {
    in_pairs(Interpreter::versions(), assert_phases);
}

#[test]
fn waits_lead_with_the_programs_functions_in_a_daemons_table_and_in_a_dump() {
    let target = deadlocked(&Interpreter::debian());
    let daemon = Daemon::on(&target.pid(), &["--off-cpu"]);
    let expected = [("descend", "asleep"), ("left", "lock-wait"), ("right", "lock-wait")];
    wait_until("the threads have been walked", || {
        let rows = daemon.table(&["--mode=wall"]).rows;
        expected.iter().all(|(name, _)| rows.iter().any(|row| row.name == *name))
    });
    let query = |options: &[&str]| {
        stdout(daemon.query().args(["--mode=wall", "--focus-module=deadlock"]).args(options))
    };
    let (text, json) = (query(&[]), serde_json::from_str::<Value>(&query(&["--format=json"])).unwrap());
    for (name, state) in expected {
        let row = json["rows"].as_array().unwrap()[..3].iter().find(|row| row["name"] == name);
        assert!(row.is_some_and(|row| row["waits_ns"][state] == row["cumul_ns"]), "{name}: {json}");
        assert!(
            text.lines().any(|line| line.contains(state) && line.contains(&format!(" {name} ("))),
            "{text}"
        );
    }
    let all: Value = serde_json::from_str(&query(&["--format=json", "--frames=all"])).unwrap();
    assert_eq!(all["rows"][0]["kind"], "kernel");

    let dump = stdout(daemon.profctl().args(["dump", "--pid", &target.pid()]));
    for (thread, (name, _)) in dump.split("\nThread ").skip(1).zip(expected) {
        // The first may be a builtin.
        assert!(
            thread.lines().skip(1).take(2).any(|line| line.starts_with(&format!("    {name} ("))),
            "{dump}"
        );
    }
}

#[test]
fn a_task_of_uvloop_is_drawn_as_one_of_asyncio() {
    in_pairs(["asyncio", "uvloop"], |name| {
        let python = Interpreter::conda("3.14").with("PYTHONPATH", python_packages("uvloop"));
        let recorded = record_prepared(&python.run("uvloop_task.py", &[name]));
        for view in ["--frames=mixed", "--frames=managed", "--frames=app"] {
            recorded.folded(&["--async", view]).assert_nearly_all("work", 100, |stack| {
                stack[0].starts_with("[task Task-1] ") && stack[1..3] == ["[task w] work", "work"]
            });
        }
    });
}

#[test]
fn record_and_query_say_once_why_functions_have_no_names() {
    let scratch = Scratch::default();
    let program = scratch.compile_lives("stripped", &["-s"]);
    let recorded = record_prepared_with(&[], &[&program, "spin", "0.2"]);
    let notes = |command: &mut Command| {
        String::from_utf8(command.output().unwrap().stderr)
            .unwrap()
            .matches("without symbols, in stripped:")
            .count()
    };
    assert_eq!(notes(&mut recorded.query()), 1);
    assert_eq!(notes(recorded.query().arg("--frames=managed")), 0);
    assert_eq!(
        notes(profctl().args(["record", "-o", &scratch.path("p.pb.gz"), "--", &program, "spin", "0.2"])),
        1
    );
}

#[test]
fn a_table_folds_template_arguments_and_json_does_not() {
    let (scratch, name) = (Scratch::default(), "ns::Map<int, ns::Less<int> >::find(int)");
    let saved = Saved(scratch.path("folded"));
    std::fs::write(&saved.0, format!("main;{name} 5\n")).unwrap();
    assert!(stdout(&mut saved.query()).contains("  ns::Map<…>::find(int)\n"));
    assert_eq!(saved.table(&[]).row(name).own, 5);
    assert_eq!(saved.table(&["--callers=ns::Map<…>::find(int)"]).row("main").cumul, 5);
}
