//! Wall time, states, the GIL and asyncio's tasks.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};

use profiler_tests::{
    Background, Daemon, Interpreter, Recorded, Saved, Scratch, Source, assert_in, failure, in_pairs, profctl,
    record, record_prepared, record_prepared_with, start_recording, stdout, wait_until,
};
use serde_json::Value;

use crate::dump::deadlocked;

fn record_wall(command: &[impl AsRef<std::ffi::OsStr>]) -> Recorded {
    record_prepared_with(&["--mode=wall"], command)
}

fn percent_in(recorded: &Recorded, function: &str, state: &str) -> f64 {
    let states = recorded.table(&["--by=state", &format!("--focus=^{function}$")]);
    states.rows.iter().find(|row| row.name == state).map_or(0.0, |row| states.percent(row.own))
}

#[test]
fn each_function_gets_its_wall_time_and_its_state() {
    for python in ["3.8", "3.10", "3.12", "3.13", "3.14t", "3.15"].map(Interpreter::conda) {
        let recorded = record_wall(&python.run("waits.py", &[]));
        let (table, has_gil) = (recorded.table(&[]), !python.version.ends_with('t'));
        let [with, without] = if has_gil { ["with-gil", "without-gil"] } else { ["running"; 2] };
        let states = [
            ("sleeps", "asleep"),
            ("reads", "io-wait"),
            ("locks", "lock-wait"),
            ("computes", with),
            ("hashes", without),
            ("collects", "gc"),
        ];
        for (function, state) in states {
            let (seconds, truth) = (table.seconds(table.row(function).cumul), recorded.truth(function));
            // A timer that the hypervisor holds up ticks once for all that it missed.
            assert_in(function, seconds, 0.95 * truth - recorded.steal.seconds()..1.05 * truth);
            assert_in(
                state,
                percent_in(&recorded, function, state) + percent_in(&recorded, function, "cpu-wait"),
                85.0..,
            );
        }
        let cpu = recorded.table(&["--mode=cpu"]);
        assert!(cpu.rows.iter().all(|row| row.name != "sleeps" || row.cumul < 8));
    }
}

#[test]
fn spinning_threads_wait_half_their_time_for_the_gil_unless_there_is_none() {
    for version in ["3.9", "3.12", "3.14", "3.14t"] {
        let recorded = record_wall(&Interpreter::conda(version).run("contend.py", &[]));
        let waiting = percent_in(&recorded, "spins", "gil-wait");
        assert_eq!(recorded.table(&["--mode=cpu", "--focus=^sleeps$"]).samples / 4, 0);
        if version.ends_with('t') {
            assert_eq!(waiting, 0.0);
            continue;
        }
        assert_in("the share that waits", waiting, 38.0..55.0);
        let holders: Value = serde_json::from_str(&stdout(recorded.query().args([
            "--gil",
            "--format=json",
            "--frames=managed",
        ])))
        .unwrap();
        assert_eq!(holders["rows"][0]["name"], "spins");
        assert_in(
            "the waiting that it caused",
            holders["rows"][0]["self_ns"].as_f64().unwrap() / 1e9,
            0.7..1.3,
        );
    }
}

#[test]
fn a_storm_of_switches_is_counted_without_bias() {
    let scratch = Scratch::default();
    let program = scratch.compile("pingpong.c", "pingpong", &[]);
    for cpus in ["0", "0-1"] {
        // Or another process's turns on its CPU would be a few long waits among them, too rare to be sampled.
        let recorded = record_wall(&["nice", "-n-20", "taskset", "-c", cpus, &program, "2"]);
        let table = recorded.table(&[]);
        let steal = recorded.steal.seconds();
        let [play, waits, nap] = ["play", "waits", "nap"].map(|name| recorded.truth(name));
        let assert_near = |what, samples, truth: f64| {
            assert_in(what, table.seconds(samples), truth * 0.97 - steal..truth * 1.03 + steal);
        };
        let pid = recorded.table(&["--by=process", "--focus=^play$"]).rows[0].pid.unwrap();
        let states = recorded.table(&["--by=state", &format!("--pid={pid}")]);
        let after_the_gate = states.rows.iter().filter(|row| row.name != "stopped");
        assert_near("its lifetime", after_the_gate.map(|row| row.own).sum(), play + nap);
        assert_near("nap", table.row("nap").cumul, nap);
        let counted_waits = table.row("play").cumul - recorded.table(&["--mode=cpu"]).row("play").cumul;
        if cpus == "0" {
            assert_near("play", table.row("play").cumul, play);
            assert_near("its waits", counted_waits, waits);
        } else {
            // Here a process's own clock also counts the time from its waking until an idle CPU has switched to it,
            // so it finds too little waiting. And in a virtual machine a timer's tick seldom lands in so short a burst.
            assert_in("its waits", table.seconds(counted_waits), waits * 0.97 - steal..play);
        }
        assert_eq!(table.lost, 0);
    }
}

/// Each of the workload's threads has its lifetime, and each function its share.
fn assert_lifetimes(source: &impl Source, printed: &str, least_named: f64) {
    let truths: BTreeMap<String, f64> = serde_json::from_str(printed).unwrap();
    let (functions, threads) =
        (source.table(&["--mode=wall"]), source.table(&["--mode=wall", "--by=thread"]));
    let total: f64 = ["brief", "long", "busy"].map(|function| truths[function]).iter().sum();
    for (name, truth) in &truths {
        if let Ok(tid) = name.parse() {
            let row = threads.rows.iter().find(|row| row.tid == Some(tid)).unwrap();
            assert_in("a thread's wall time", threads.seconds(row.own), truth * 0.97..truth * 1.03);
        } else {
            let seconds = functions.seconds(functions.row(name).cumul);
            assert_in(name, seconds, least_named * truth - 0.02 * total..truth + 0.02 * total);
        }
    }
    assert_eq!(functions.lost, 0);
}

#[test]
fn a_threads_wall_time_is_its_lifetime_at_97_hz_on_a_busy_machine() {
    let scratch = Scratch::default();
    let spinner = scratch.compile_lives("spinner", &[]);
    let _load = [(); 4].map(|()| Background::spawn(Command::new(&spinner).args(["spin", "600"])));
    let command = Interpreter::conda("3.12").run("mixed_waits.py", &[]);
    let recorded = record_prepared_with(&["--mode=wall", "-F97"], &command);
    assert_lifetimes(&recorded, &recorded.printed, 1.0);

    let mut shell = Command::new("sh");
    shell
        .args(["-c", r#"read go; exec "$@""#, "sh"])
        .args(&command)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped());
    let mut target = Background::spawn(&mut shell);
    let daemon = Daemon::on(&target.pid(), &["--off-cpu"]);
    drop(target.0.stdin.take());
    let printed = std::io::read_to_string(target.0.stdout.take().unwrap()).unwrap();
    target.0.wait().unwrap();
    // History's census comes once a second, so a rare long wait may have no stack.
    assert_lifetimes(&daemon, &printed, 0.7);
    let status = daemon.status();
    assert_eq!(status["taken"], status["stored"]);
}

#[test]
fn threads_that_were_running_have_the_whole_span_of_each_recording() {
    let (command, scratch) = (Interpreter::conda("3.12").run("handover.py", &[]), Scratch::default());
    let mut target = Command::new(&command[0]);
    let mut target =
        Background::spawn(target.args(&command[1..]).stdin(Stdio::piped()).stdout(Stdio::piped()));
    let (daemon, saved) = (Daemon::on(&target.pid(), &[]), Saved(scratch.path("profile.pb.gz")));
    let mut lines = BufReader::new(target.0.stdout.take().unwrap()).lines();
    lines.next().unwrap().unwrap();
    for _ in 0..2 {
        let mut recording =
            start_recording(daemon.profctl(), &["--mode=wall", "-o", &saved.0, "--pid", &target.pid()]);
        target.0.stdin.as_ref().unwrap().write_all(b"x").unwrap();
        lines.next().unwrap().unwrap();
        recording.signal(rustix::process::Signal::INT);
        assert!(recording.0.wait().unwrap().success());
        let table: Value =
            serde_json::from_str(&stdout(saved.query().args(["--format=json", "--by=thread"]))).unwrap();
        let span_ns =
            (table["end_unix_ns"].as_i64().unwrap() - table["start_unix_ns"].as_i64().unwrap()) as f64;
        let rows = table["rows"].as_array().unwrap();
        assert_eq!(rows.len(), 2);
        for row in rows {
            assert_in("a thread's share of the span", row["self_ns"].as_f64().unwrap() / span_ns, 0.97..1.03);
        }
    }
}

fn scheduler_links(daemon: &Daemon) -> usize {
    let files = std::fs::read_dir(format!("/proc/{}/fdinfo", daemon.process.pid())).unwrap();
    let texts = files.filter_map(|file| std::fs::read_to_string(file.ok()?.path()).ok());
    texts.filter(|text| text.contains("sched_switch") || text.contains("sched_wakeup")).count()
}

#[test]
fn history_has_the_part_of_a_wait_that_lies_in_its_span() {
    let (target, scratch) = (deadlocked(&Interpreter::debian()), Scratch::default());
    let folder = format!("--data-dir={}", scratch.path("history"));
    let mut plain = Daemon::on(&target.pid(), &[&folder]);
    assert!(stdout(plain.profctl().args(["dump", "--pid", &target.pid()])).contains("right ("));
    wait_until("the scheduler is let go", || scheduler_links(&plain) == 0);
    assert!(plain.table(&["--mode=wall"]).missing[0].contains("--off-cpu"));
    plain.process.signal(rustix::process::Signal::TERM);
    plain.process.0.wait().unwrap();

    let started = std::time::Instant::now();
    let daemon = Daemon::on(&target.pid(), &[&folder, "--off-cpu"]);
    let ready = std::time::Instant::now();
    assert_eq!(scheduler_links(&daemon), 2);
    wait_until("a window is on the disk", || daemon.status()["history_bytes"].as_u64() > Some(0));
    std::thread::sleep(std::time::Duration::from_millis(500));
    let least = ready.elapsed().as_secs_f64();
    let table = daemon.table(&["--state=lock-wait"]);
    for function in ["left", "right"] {
        assert_in(
            function,
            table.seconds(table.row(function).cumul),
            least - 0.02..started.elapsed().as_secs_f64(),
        );
    }
    assert_eq!(daemon.table(&[]).samples, 0);
    let status = daemon.status();
    assert_eq!(status["taken"], status["stored"]);
}

#[test]
fn a_task_is_a_label_and_lies_under_those_that_await_it() {
    in_pairs(["3.11", "3.12", "3.13t", "3.14", "3.14t", "3.15"], |version| {
        let recorded = record_prepared(&Interpreter::conda(version).run("tasks.py", &[]));
        let tasks = recorded.table(&["--by=task", "--focus=^work$"]);
        assert_in("the named task's share", tasks.percent(tasks.row("größe ☃").own), 35.0..65.0);
        let stacks = recorded.folded(&["--async", "--frames=managed"]);
        // Up to 3.12 a task that is given a name takes a number too.
        let unnamed = format!("[task Task-{}] work", if version < "3.13" { 4 } else { 2 });
        for task in ["[task größe ☃] work", &unnamed] {
            stacks.assert_nearly_all(task, 100, |stack| {
                stack[..3] == ["[task Task-1] main", "[task fan] fan_out", task]
            });
        }
        assert!(stacks.count(|stack| stack.get(3).is_some_and(|frame| frame == "work")) > 250);
    });
}

#[test]
fn cpu_and_wall_time_are_never_mixed_up() {
    let (wall, cpu) = (
        record_wall(&["sleep", "0.2"]),
        record(&["dd", "if=/dev/zero", "of=/dev/null", "count=99999", "status=none"]),
    );
    for format in [
        "table",
        "json",
        "csv",
        "flamegraph",
        "speedscope",
        "firefox",
        "callgrind",
        "tachyon",
        "statprof",
        "folded",
    ] {
        let output = wall.query().args(["--format", format, "--by=line"]).output().unwrap();
        assert!(
            String::from_utf8([output.stdout, output.stderr].concat()).unwrap().contains("wall"),
            "{format}"
        );
    }
    assert!(wall.folded(&["--by=state"]).count(|stack| stack[0] == "[asleep]") > 190);
    assert!(failure(cpu.query().arg("--mode=wall")).contains("--mode wall"));
    assert!(failure(wall.query().args(["--input", &cpu.file])).contains("cannot be added to wall time"));
    assert!(failure(profctl().args(["diff", &cpu.file, &wall.file])).contains("wall time"));
    assert!(stdout(profctl().args(["diff", "--by=state", &wall.file, &wall.file])).contains("asleep"));
}

#[test]
fn a_holder_that_sleeps_answers_only_for_the_time_that_others_waited() {
    let recorded = record_wall(&Interpreter::conda("3.12").run("held.py", &[]));
    let waited_ns = recorded.table(&["--state=gil-wait"]).total_ns as f64;
    assert_in("the waiting", waited_ns / 1e9, 0.6..1.2);
    assert_in(
        "the holder's share",
        recorded.table(&["--gil", "--focus=^holds$"]).total_ns as f64 / waited_ns,
        0.7..1.1,
    );
}
