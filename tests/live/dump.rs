//! `profctl dump`

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use profiler_tests::{Background, Daemon, Interpreter, Scratch, in_pairs, profctl, stdout, wait_until};
use serde_json::Value;

/// With the first line that it prints.
fn started(command: &[String]) -> (Background, String) {
    let mut target = Background::spawn(Command::new(&command[0]).args(&command[1..]).stdout(Stdio::piped()));
    let mut line = String::new();
    BufReader::new(target.0.stdout.take().unwrap()).read_line(&mut line).unwrap();
    (target, line)
}

fn threads(mut profctl: Command, target: &Background) -> Vec<Value> {
    let dump = stdout(profctl.args(["dump", "--format=json", "--pid", &target.pid()]));
    serde_json::from_str::<Value>(&dump).unwrap()["threads"].as_array().unwrap().clone()
}

pub(crate) fn deadlocked(python: &Interpreter) -> Background {
    let (target, _) = started(&python.run("deadlock.py", &[]));
    let call = format!("/proc/{}/syscall", target.pid());
    wait_until("it sleeps", || {
        ["230 ", "270 ", "23 "]
            .iter()
            .any(|number| std::fs::read_to_string(&call).unwrap().starts_with(number))
    });
    target
}

#[test]
fn dump_shows_both_sides_of_an_old_deadlock() {
    in_pairs(Interpreter::versions(), |python| {
        let target = deadlocked(&python);
        let threads = threads(profctl(), &target).into_iter().map(|thread| {
            let frames = thread["frames"].as_array().unwrap();
            let leaf = frames.iter().find(|frame| frame["kind"] == "python").unwrap();
            assert!(frames[0]["kind"] == "kernel" && frames.last().unwrap()["kind"] == "native", "{thread}");
            let depth = frames.iter().filter(|frame| frame["name"] == leaf["name"]).count();
            format!("{} {} {} {depth}", thread["state"], leaf["name"], leaf["line"]).replace('"', "")
        });
        assert_eq!(
            threads.collect::<Vec<_>>(),
            ["asleep descend 23 201", "lock-wait left 13 1", "lock-wait right 19 1"]
        );
    });
}

#[test]
fn dump_shows_running_stopped_and_java_threads() {
    let scratch = Scratch::default();
    let command = crate::java::split(&scratch, &format!("{}/java", crate::java::DEBIAN), "-Xmixed", 6000);
    let java = Background::spawn(Command::new(&command[0]).args(&command[1..]));
    wait_until("it is under way", || java.cpu_seconds() > 1.0);
    let dump = || stdout(profctl().args(["dump", "--pid", &java.pid()]));
    let running = dump();
    assert!(
        ["Split.main (app/Split.java:", "Finalizer: lock-wait", "ReferenceQueue.remove"]
            .iter()
            .all(|text| running.contains(text)),
        "{running}"
    );
    java.signal(rustix::process::Signal::STOP);
    let stopped = dump();
    assert!(stopped.contains("Finalizer: stopped") && stopped.contains("Split."), "{stopped}");
}

#[test]
fn every_thread_of_a_busy_pool_has_its_stack_on_a_loaded_machine() {
    let scratch = Scratch::default();
    let (target, ids) = started(&Interpreter::conda("3.12").run("pool.py", &[]));
    let (daemon, spinner) =
        (Daemon::on(&target.pid(), &["--off-cpu"]), scratch.compile_lives("spinner", &[]));
    // Its tables are then ready.
    threads(daemon.profctl(), &target);
    let _load = [(); 20].map(|()| Background::spawn(Command::new(&spinner).args(["spin", "600"])));
    for _ in 0..5 {
        let threads = threads(daemon.profctl(), &target);
        let has_python = |thread: &Value| {
            thread["frames"].as_array().unwrap().iter().any(|frame| frame["kind"] == "python")
        };
        for id in ids.split_whitespace() {
            let thread = threads.iter().find(|thread| thread["tid"] == id.parse::<u32>().unwrap());
            assert!(
                thread.is_some_and(|thread| has_python(thread) && thread["no_stack"].is_null()),
                "{id}: {threads:?}"
            );
        }
        let is_explained = |thread: &Value| thread["no_stack"].is_string() || thread["frames"][0].is_object();
        assert!(threads.iter().all(is_explained), "{threads:?}");
    }
}

#[test]
fn a_thread_without_a_stack_is_listed_with_the_reason() {
    let scratch = Scratch::default();
    let target = Background::spawn(Command::new(scratch.compile_lives("lives", &[])).args(["leave", "600"]));
    let stat = format!("/proc/{}/stat", target.pid());
    wait_until("its first thread has exited", || std::fs::read_to_string(&stat).unwrap().contains(") Z "));
    let reasons: Vec<_> =
        threads(profctl(), &target).iter().map(|thread| thread["no_stack"].clone()).collect();
    assert_eq!(reasons, ["it has exited".into(), Value::Null]);
    let text = stdout(profctl().args(["dump", "--pid", &target.pid()]));
    assert!(text.contains("lives\n  no stack: it has exited\n") && text.contains("survivor"), "{text}");
}

#[test]
fn more_threads_than_the_ring_buffer_holds_are_all_there() {
    const THREADS: usize = 12_000;
    let scratch = Scratch::default();
    let (target, _) = started(&[scratch.compile("sleepers.c", "sleepers", &[]), THREADS.to_string()]);
    let threads = threads(profctl(), &target);
    assert_eq!(threads.iter().filter(|thread| thread["state"].is_string()).count(), THREADS + 1);
}
