//! Suspended tasks and greenlets: where they wait, and for how long.

use std::time::Duration;

use profiler_tests::{
    Daemon, Interpreter, Saved, Scratch, Source, Talking, assert_in, in_pairs, profctl, record_prepared_with,
    stdout,
};
use serde_json::Value;
use xtask::tools::python_packages;

fn with_greenlet(version: &'static str) -> Interpreter {
    Interpreter::conda(version).with("PYTHONPATH", python_packages(&format!("greenlet-{version}")))
}

fn waiting(python: &Interpreter, kind: &str, idle: u32) -> Talking {
    let mut target = Talking::start(&python.run("suspended.py", &[kind, &idle.to_string()]));
    target.hear();
    target
}

fn groups(target: &Talking) -> Vec<Value> {
    let dump: Value =
        serde_json::from_str(&stdout(profctl().args(["dump", "--format=json", "--pid", &target.pid()])))
            .unwrap();
    dump["suspended"].as_array().unwrap().clone()
}

/// Each group's count and functions, from the leaf.
fn places(groups: &[Value]) -> Vec<String> {
    let place = |group: &Value| {
        let names = group["frames"].as_array().unwrap().iter().map(|frame| frame["name"].as_str().unwrap());
        format!(
            "{} {}",
            group["count"],
            Vec::from_iter(names.map(|name| name.rsplit('.').next().unwrap())).join(" ")
        )
    };
    let mut places = Vec::from_iter(groups.iter().map(place));
    places.sort();
    places
}

#[test]
fn dump_lists_every_task_with_its_whole_chain_on_every_version() {
    let versions = Interpreter::versions().into_iter().filter(|python| python.minor() >= 11);
    in_pairs(versions, |python| {
        let (of_groups, groups): (Vec<_>, Vec<_>) = groups(&waiting(&python, "tasks", 30))
            .into_iter()
            .partition(|group| group["tasks"][0]["name"] == "groups");
        // What lies between them differs by version.
        assert!(places(&of_groups)[0].ends_with(" __aexit__ groups"));
        let expected = [
            "1 fans_out",
            "1 sleep in_python",
            "1 sleep member",
            "1 sleep part",
            "1 sleep rows streams",
            "1 sleep run __await__ queries",
            "1 wait stuck_handler",
            "2 circles",
            "30 wait idle",
        ];
        assert_eq!(places(&groups), expected, "{}", python.program);
        let of = |name: &str| groups.iter().find(|group| group["tasks"][0]["name"] == name).unwrap();
        assert_eq!(of("stuck_handler")["frames"][1]["line"], 20);
        assert_eq!(of("part")["tasks"][0]["awaited_by"], serde_json::json!(["fans_out"]));
        assert_eq!(of("member")["tasks"][0]["awaited_by"], serde_json::json!(["groups"]));
        assert_eq!(of("a")["tasks"][0]["awaited_by"], serde_json::json!(["b"]));
        assert_eq!(groups.last().unwrap()["tasks"].as_array().unwrap().len(), 30);
    });
}

#[test]
fn dump_lists_every_greenlet_that_has_started() {
    in_pairs(["3.8", "3.10", "3.11", "3.12", "3.13", "3.14", "3.15"].map(with_greenlet), |python| {
        let groups = groups(&waiting(&python, "greenlets", 2000));
        assert_eq!(places(&groups), ["1 pause <lambda> sorts", "2000 pause idles"], "{}", python.program);
    });
}

#[test]
fn a_suspended_greenlet_has_its_own_labels() {
    let target = waiting(&with_greenlet("3.13"), "greenlets", 3);
    let scratch = Scratch::default();
    let saved = Saved(scratch.path("profile.pb.gz"));
    stdout(profctl().args([
        "record",
        "--mode=wall",
        "--async",
        "-d1s",
        "-o",
        &saved.0,
        "--pid",
        &target.pid(),
    ]));
    let stacks = stdout(saved.query().args(["--async", "--format=folded", "--label=tenant=b"]));
    assert!(stacks.lines().count() == 1 && stacks.contains(";[awaiting];sorts;"), "{stacks}");
}

#[test]
fn ten_thousand_idle_tasks_take_a_few_lines_and_count_whole_in_history() {
    let target = waiting(&Interpreter::conda("3.12"), "tasks", 10_000);
    let daemon = Daemon::on(&target.pid(), &["--off-cpu"]);
    let text = stdout(daemon.profctl().args(["dump", "--pid", &target.pid()]));
    assert!(text.contains("\nTask stuck_handler: awaiting\n    Event.wait ("), "{text}");
    assert!(text.contains("\n10000 tasks (Task-") && text.lines().count() < 80, "{text}");
    std::thread::sleep(Duration::from_secs(2));
    let table = daemon.table(&["--mode=wall", "--async", "--sort=cumul"]);
    let (one, all) = (table.row("stuck_handler").cumul, table.row("idle").cumul);
    // Each is rounded to whole periods.
    assert_in("the idle tasks, as a multiple of one", all as f64 / one as f64, 9500.0..10_500.0);
    let labelled = daemon.table(&["--state=awaiting", "--label=tenant=a"]);
    assert_eq!(labelled.row("member").cumul, labelled.samples);
    let threads = daemon.table(&["--mode=wall"]);
    assert!(threads.rows.iter().all(|row| row.name != "idle"));
}

#[test]
fn tasks_and_greenlets_that_come_and_go_get_the_time_that_they_waited() {
    let uvloop = Interpreter::conda("3.14").with("PYTHONPATH", python_packages("uvloop"));
    let cases = [
        (Interpreter::debian(), "asyncio"),
        (Interpreter::conda("3.15"), "asyncio"),
        (uvloop, "uvloop"),
        (with_greenlet("3.13"), "greenlet"),
    ];
    in_pairs(cases, |(python, kind)| {
        let recorded =
            record_prepared_with(&["--mode=wall", "--async"], &python.run("awaiting.py", &[kind, "4"]));
        let table = recorded.table(&["--state=awaiting"]);
        for name in ["brief", "slow"] {
            let row = table.rows.iter().find(|row| row.name.ends_with(name) && !row.name.starts_with('['));
            let share = table.seconds(row.unwrap().cumul) / recorded.truth(name);
            assert_in(&format!("{name} under {kind}"), share, 0.85..1.15);
        }
    });
}

#[test]
fn only_the_tasks_of_running_loops_count_whoever_made_them() {
    let others = ["3.12", "3.13", "3.14"].map(Interpreter::conda);
    in_pairs([Interpreter::debian()].into_iter().chain(others), |python| {
        let scratch = Scratch::default();
        let saved = Saved(scratch.path("profile.pb.gz"));
        let mut record = profctl();
        stdout(
            record
                .args(["record", "--mode=wall", "--async", "-o", &saved.0, "--"])
                .args(python.run("unwoken.py", &[])),
        );
        let table = saved.table(&["--state=awaiting"]);
        let seconds =
            |name| table.rows.iter().find(|row| row.name == name).map_or(0.0, |row| table.seconds(row.cumul));
        // Each of the first two would have 2 s more.
        for (name, expected) in
            [("inherited", 0.0..1.0), ("left_over", 0.0..1.0), ("moved", 0.5..1.5), ("childs_own", 0.5..1.5)]
        {
            assert_in(name, seconds(name), expected);
        }
    });
}
