//! `calls` and `trace` of a few Python functions, which hardware watchpoints count.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Write};
use std::process::{ChildStdout, Command, Stdio};

use profiler_tests::{
    Background, Counted, Daemon, Interpreter, Scratch, assert_in, count_calls, in_pairs, profctl, wait_until,
};
use rustix::process::Signal;

use crate::calls::start_probing;

#[track_caller]
fn assert_remarks(counted: &Counted, expected: &[&str]) {
    let are_expected = counted.remarks.iter().zip(expected).all(|(remark, text)| remark.contains(text));
    assert!(are_expected && counted.remarks.len() == expected.len(), "{:?}", counted.remarks);
}

const WATCHED: &str = "Hardware watchpoints";

/// Gives each row's calls, primitive calls and callers.
fn count_every_kind(python: &Interpreter, options: &[&str], remarks: &[&str]) -> BTreeMap<String, String> {
    let globs = ["--match=*watched_*_plain", "--match=*watched_*_traced", "--match=*watched_*_profiled"];
    let counted = count_calls(&[&globs, options].concat(), &python.run("watched.py", &[]));
    assert_remarks(&counted, remarks);
    let truth: BTreeMap<String, u64> =
        serde_json::from_str(&counted.printed).unwrap_or_else(|_| panic!("{}", counted.printed));
    let mut wrong = Vec::new();
    for (name, calls) in &truth {
        for name in ["plain", "traced", "profiled"].map(|mode| format!("{name}_{mode}")) {
            let rows = counted.rows.iter().filter(|row| row.name.ends_with(&name));
            let ours: u64 = rows.filter(|row| row.exact).map(|row| row.ncalls).sum();
            wrong.extend((ours != *calls).then(|| format!("{name}: {ours}, not {calls}")));
        }
    }
    assert!(wrong.is_empty() && truth.len() == 18, "{}: {wrong:#?} {:?}", python.program, counted.notes);
    counted.assert_exactly("watched_recursion_plain", 7 * 12, 3 * 12);
    let describe = |row: &profiler_tests::CallRow| {
        let callers = BTreeMap::from_iter(
            row.callers.iter().map(|caller| (&caller.name, (caller.ncalls, caller.primitive))),
        );
        (row.name.clone(), format!("{}/{} {callers:?}", row.ncalls, row.primitive))
    };
    counted.rows.iter().map(describe).collect()
}

#[test]
fn every_kind_of_call_is_counted_as_a_profiler_is_told_of_it() {
    let pythons = ["3.8", "3.12", "3.14t"].map(Interpreter::conda).into_iter().chain([Interpreter::debian()]);
    in_pairs(pythons, |python| drop(count_every_kind(&python, &[], &[WATCHED])));
}

#[test]
#[ignore = "slow"]
fn every_build_gives_the_answers_of_its_uprobes() {
    in_pairs(Interpreter::builds(&Scratch::default()), |python| {
        let expected = count_every_kind(&python, &["--uprobes"], &[]);
        assert_eq!(count_every_kind(&python, &[], &[WATCHED]), expected);
        // Now the native stack is walked too.
        count_every_kind(&python, &["--match=getpgrp"], &[WATCHED]);
    });
}

#[test]
fn threads_and_children_are_watched_from_their_first_call() {
    in_pairs([Interpreter::debian(), Interpreter::conda("3.14t")], |python| {
        let counted = count_calls(&["--match=crowd.call*"], &python.run("crowd.py", &[]));
        let calls = counted.printed.trim().parse().unwrap();
        counted.assert_exactly("called", calls, calls);
        counted.assert_exactly("caller", 6, 6);
        assert_remarks(&counted, &[WATCHED]);
    });
}

#[test]
fn frozen_code_a_hook_and_native_functions_are_counted_together() {
    let code = "import os, sys
def hook(event, _): event == 'ours' and os.path.expandvars('')
sys.addaudithook(hook)
for _ in range(7): sys.audit('ours'); os.getpgrp()";
    in_pairs([Interpreter::debian(), Interpreter::conda("3.14")], |python| {
        let counted = count_calls(
            &["--match=posixpath.expandvars", "--match=getpgrp"],
            &python.command_line(&["-c", code]),
        );
        counted.assert_exactly("expandvars", 7, 7);
        assert_eq!(
            counted.rows.iter().filter(|row| row.name.contains("getpgrp")).map(|row| row.ncalls).max(),
            Some(7)
        );
        assert_remarks(&counted, &[WATCHED]);
    });
}

#[test]
fn one_function_too_many_brings_uprobes_and_loses_no_call() {
    let code = "functions = []
for index in range(6):
    exec(f'def many_{index}(): pass\\nfunctions.append(many_{index})')
    for function in functions: function()";
    let counted = count_calls(&["--match=many_*"], &Interpreter::conda("3.12").command_line(&["-c", code]));
    (0..6).for_each(|index| counted.assert_exactly(&format!("many_{index}"), 6 - index, 6 - index));
    assert_remarks(&counted, &["more functions match than a thread has debug registers"]);
}

#[test]
fn times_add_up_while_the_timer_is_slow_and_once_uprobes_have_quickened_it() {
    let code = "import sys, time
def burn():
    start = time.thread_time()
    while time.thread_time() < start + 0.4: sum(range(20_000))
def spent_watched(): burn()
def spent_probed(): burn()
spent_watched()
exec('def spent_a(): pass\\ndef spent_b(): pass\\ndef spent_c(): pass')
spent_probed()";
    let counted = count_calls(&["--match=spent_*"], &Interpreter::debian().command_line(&["-c", code]));
    assert_remarks(&counted, &["more functions match"]);
    for name in ["spent_watched", "spent_probed"] {
        assert_in(name, counted.row(name).cumtime_ns as f64 / 0.4e9, 0.5..2.0);
    }
}

#[test]
fn a_trace_shows_each_call_and_says_what_it_leaves_out() {
    let code = "def f(): pass\ndef g(): f()\nf(); g()";
    let mut trace = profctl();
    let output = trace
        .args(["trace", "--match=f", "--"])
        .args(Interpreter::debian().command_line(&["-c", code]))
        .output()
        .unwrap();
    let [trace, said] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert_eq!(trace, "[trace] <string>:3:<module>:Call(f)\n[trace] <string>:2:g:Call(f)\n");
    assert!(said.contains(WATCHED) && said.contains("--uprobes"), "{said}");
}

/// Runs each line that it is given.
struct Shell(Background, BufReader<ChildStdout>);

impl Shell {
    fn start(python: &Interpreter) -> Self {
        let code = "import concurrent.futures, sys, threading
def one(): pass
def two(): pass
def three(): pass
def other(): pass
def repeat(function, times):
    for _ in range(times): function()
pool = concurrent.futures.ThreadPoolExecutor(1)
for line in sys.stdin: exec(line); print(flush=True)";
        let mut command = Command::new(&python.program);
        let mut process =
            Background::spawn(command.args(["-c", code]).stdin(Stdio::piped()).stdout(Stdio::piped()));
        let answers = BufReader::new(process.0.stdout.take().unwrap());
        let mut shell = Self(process, answers);
        shell.run("pool.submit(repeat, one, 50).result()");
        shell
    }

    fn send(&mut self, line: &str) {
        writeln!(self.0.0.stdin.as_mut().unwrap(), "{line}").unwrap();
    }

    fn run(&mut self, line: &str) {
        self.send(line);
        assert_eq!(self.1.read_line(&mut String::new()).unwrap(), 1);
    }

    fn count(&self, daemon: &Daemon, options: &[&str]) -> Background {
        start_probing(daemon, &[&["calls", "-fjson", "--pid", &self.0.pid()], options].concat())
    }
}

fn result(mut calls: Background) -> Counted {
    serde_json::from_reader(calls.0.stdout.take().unwrap()).unwrap()
}

fn stop(calls: Background) -> Counted {
    calls.signal(Signal::INT);
    result(calls)
}

#[test]
fn a_running_process_is_watched_in_old_and_new_threads_until_its_registers_run_out() {
    in_pairs([Interpreter::conda("3.9"), Interpreter::conda("3.14t")], |python| {
        let mut shell = Shell::start(&python);
        let daemon = Daemon::on(&shell.0.pid(), &[]);
        let three = ["--match=one", "--match=two", "--match=three"];
        let sessions = [&three[..], &three[..1], &three[..]].map(|options| shell.count(&daemon, options));
        shell.run("one(); pool.submit(repeat, one, 20).result(); t = threading.Thread(target=repeat, args=(one, 300)); t.start(); t.join()");
        for (counted, remark) in
            sessions.map(stop).iter().zip([WATCHED, WATCHED, "its debug registers are taken"])
        {
            counted.assert_exactly("one", 321, 321);
            assert_remarks(counted, &[remark]);
        }
    });
}

/// How many the daemon's keepers hold: one for each watchpoint and thread, and those of their timers.
fn perf_events(daemon: &Daemon) -> usize {
    let keepers =
        daemon.workers().into_iter().filter(|(_, status)| status.starts_with("Name:\tprobe-keeper"));
    let files = keepers.flat_map(|(pid, _)| {
        std::fs::read_dir(format!("/proc/{}/fd", pid.as_raw_pid())).into_iter().flatten()
    });
    files
        .filter_map(|file| std::fs::read_link(file.ok()?.path()).ok())
        .filter(|link| link.ends_with("anon_inode:[perf_event]"))
        .count()
}

#[test]
fn other_calls_cost_nothing_and_a_function_that_is_defined_meanwhile_is_not_exact() {
    let mut shell = Shell::start(&Interpreter::debian());
    let daemon = Daemon::on(&shell.0.pid(), &[]);
    // With uprobes these calls would spend the budget many times over.
    let calls = shell.count(&daemon, &["--match=one", "--match=late", "--match=getpgrp", "--budget=300ms"]);
    shell.run("repeat(other, 5_000_000); one()");
    let before = perf_events(&daemon);
    shell.run("def late(): pass");
    wait_until("both threads watch it", || perf_events(&daemon) >= before + 2);
    shell.run("late()");
    let counted = stop(calls);
    assert_eq!((&*counted.ended, counted.row("one").ncalls), ("it was stopped", 1));
    counted.assert_inexact("late", "before it had a watchpoint");
}

#[test]
#[ignore = "slow"]
fn watchpoints_come_out_while_the_daemon_is_stopped() {
    let mut shell = Shell::start(&Interpreter::debian());
    let daemon = Daemon::on(&shell.0.pid(), &[]);
    let calls = shell.count(&daemon, &["--match=one", "-d3s"]);
    daemon.process.signal(Signal::STOP);
    shell.run("one()");
    assert!(perf_events(&daemon) > 0);
    wait_until("the watchpoints have gone", || perf_events(&daemon) == 0);
    shell.run("one()");
    daemon.process.signal(Signal::CONT);
    result(calls).assert_exactly("one", 1, 1);
}

#[test]
fn watchpoints_spend_the_budget() {
    // One links a frame in before it fetches the first instruction, and the other afterwards.
    in_pairs([Interpreter::debian(), Interpreter::conda("3.14")], |python| spend_budget(&python));
}

fn spend_budget(python: &Interpreter) {
    let mut shell = Shell::start(python);
    let daemon = Daemon::on(&shell.0.pid(), &[]);
    shell.send("repeat(one, 10**12)");
    let counted = result(shell.count(&daemon, &["--match=one", "--budget=300ms"]));
    assert_eq!(counted.ended, "the probes had cost their budget");
    assert_remarks(&counted, &[WATCHED]);
    // Nearly all that the loop takes is the watchpoint's cost, and not the function's time.
    assert_in(
        "the function's share",
        counted.row("one").cumtime_ns as f64 / counted.overhead_ns as f64,
        ..0.2,
    );
}
