//! The names that Python's `threading` has for threads.

use std::collections::{BTreeMap, BTreeSet};
use std::process::Command;

use profiler_tests::{
    Daemon, Interpreter, Source, Talking, in_pairs, profctl, record_prepared, stdout, wait_until,
};
use serde_json::Value;

type Names = BTreeMap<u32, String>;

fn start(command: &[String]) -> (Talking, Names) {
    let mut target = Talking::start(command);
    let names = serde_json::from_str(&target.hear()).unwrap();
    (target, names)
}

/// Those of the last process that is dumped.
fn dumped(mut profctl: Command, target: &Talking) -> Names {
    let dump = stdout(profctl.args(["dump", "--format=json", "--children", "--pid", &target.pid()]));
    let dump: Value = serde_json::from_str(&dump).unwrap();
    let threads = dump["children"].as_array().unwrap().last().unwrap_or(&dump)["threads"].as_array().unwrap();
    let named =
        |thread: &Value| (thread["tid"].as_u64().unwrap() as u32, thread["name"].as_str().unwrap().into());
    threads.iter().map(named).collect()
}

fn rows(source: &impl Source, filters: &[&str]) -> BTreeSet<(u32, String)> {
    let rows = source.table(&[&["--by=thread"], filters].concat()).rows;
    rows.into_iter().map(|row| (row.tid.unwrap(), row.name)).collect()
}

fn check_dumps(versions: Vec<Interpreter>) {
    in_pairs(versions, |python| {
        let (target, names) = start(&python.run("named_threads.py", &[]));
        assert_eq!(dumped(profctl(), &target), names);
    });
}

/// With 3.11 below, one for each way in which an object keeps its attributes.
#[test]
fn dump_has_the_threading_names() {
    check_dumps(["3.8", "3.12", "3.14t"].map(Interpreter::conda).into());
}

#[test]
#[ignore = "slow"]
fn dump_has_the_threading_names_on_every_version() {
    check_dumps(Interpreter::versions());
}

/// There a thread knows itself by another id than the daemon does, and the main thread by its parent's.
#[test]
fn threads_have_their_names_in_a_fork_in_a_pid_namespace() {
    let unshare = ["unshare", "--pid", "--fork", "--kill-child"].map(String::from);
    let (target, names) =
        start(&[&unshare[..], &Interpreter::debian().run("named_threads.py", &["fork"])].concat());
    let ours = dumped(profctl(), &target);
    assert!(ours.keys().ne(names.keys()));
    assert_eq!(BTreeSet::from_iter(ours.values()), names.values().collect());
}

#[test]
fn history_has_threads_names_and_follows_a_rename() {
    let (target, mut names) = start(&Interpreter::debian().run("named_threads.py", &[]));
    let daemon = Daemon::on(&target.pid(), &["--frequency=997"]);
    names.retain(|_, name| name != "MainThread");
    let expected = BTreeSet::from_iter(names.clone());
    wait_until("all have been sampled", || rows(&daemon, &[]).is_superset(&expected));
    assert_eq!(rows(&daemon, &["--thread=crowded"]).len(), 1);
    assert!(rows(&daemon, &["--thread=python3"]).is_superset(&expected));

    target.say("renamed");
    let (tid, old) = names.into_iter().find(|(_, name)| name.starts_with("a-name")).unwrap();
    wait_until("the rename shows", || !rows(&daemon, &["--thread=renamed"]).is_empty());
    // A window that closed before the first read has the kernel's name too.
    let mut both = rows(&daemon, &[&format!("--thread={tid}")]);
    both.remove(&(tid, "python3".into()));
    assert_eq!(both, [(tid, old), (tid, "renamed".into())].into());
    assert_eq!(dumped(daemon.profctl(), &target)[&tid], "renamed");
}

#[test]
fn a_recording_names_threads_that_live_for_a_fraction_of_a_second() {
    let recorded = record_prepared(&Interpreter::conda("3.12").run("brief_threads.py", &[]));
    let names: Names = serde_json::from_str(&recorded.printed).unwrap();
    assert_eq!(rows(&recorded, &["--focus=^burn$"]), names.into_iter().collect());
}
