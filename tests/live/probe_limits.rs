//! Probes come out for a debugger, and in time although the daemon is stopped.

use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};

use profiler_tests::{Background, Counted, Daemon, Scratch, failure, field, profctl, stdout, wait_until};
use rustix::process::{Pid, Signal, kill_process};

use crate::calls::{Server, is_probed, start_probing};

fn counted(mut calls: Background) -> Counted {
    serde_json::from_reader(calls.0.stdout.take().unwrap()).unwrap()
}

fn gdb(target: &Background) -> Command {
    let mut gdb = Command::new("gdb");
    // Without reading debug files, it is at its quickest.
    gdb.args(["-nx", "-q", "-readnever", "-iex", "set debuginfod enabled off", "-p", &target.pid()]);
    gdb
}

fn start_debugged(scratch: &Scratch) -> Background {
    Background::spawn(Command::new(scratch.compile("debugged.c", "debugged", &[])).stdin(Stdio::piped()))
}

#[test]
fn a_target_outlives_a_debugger_that_breaks_on_a_probed_function() {
    let scratch = Scratch::default();
    let mut target = start_debugged(&scratch);
    let daemon = Daemon::on(&target.pid(), &[]);
    for command in ["calls", "trace"] {
        let mut probing = start_probing(&daemon, &[command, "--match=late", "--pid", &target.pid()]);
        assert!(is_probed(&target));
        // The daemon has no part in it.
        daemon.process.signal(Signal::STOP);
        let script =
            ["x/bx late", "break *late", "continue", "detach"].into_iter().flat_map(|line| ["-ex", line]);
        let printed = stdout(gdb(&target).arg("-batch").args(script));
        assert!(
            printed.contains("<late>:\t0x")
                && !printed.contains("\t0xcc")
                && printed.contains("Breakpoint 1, "),
            "{printed}"
        );
        assert!(!is_probed(&target));
        daemon.process.signal(Signal::CONT);
        let [out, notes] = [
            probing.0.stdout.take().map(std::io::read_to_string),
            probing.0.stderr.take().map(std::io::read_to_string),
        ]
        .map(|text| text.unwrap().unwrap());
        assert!((out + &notes).contains("until a debugger or another tracer attached"), "{notes}");
    }
    drop(target.0.stdin.take());
    assert!(target.0.wait().unwrap().success());
}

#[test]
fn a_process_under_a_debugger_is_refused() {
    let scratch = Scratch::default();
    let target = start_debugged(&scratch);
    let daemon = Daemon::on(&target.pid(), &[]);
    let debugger = Background::spawn(gdb(&target).stdin(Stdio::piped()).stdout(Stdio::null()));
    let status = || std::fs::read_to_string(format!("/proc/{}/status", target.pid())).unwrap();
    wait_until("it is traced", || field(&status(), "TracerPid:") != Some(0.0));
    for command in ["calls", "trace"] {
        let complaint = failure(daemon.profctl().args([command, "--match=late", "--pid", &target.pid()]));
        assert!(complaint.contains(&format!("is being traced by process {}", debugger.pid())), "{complaint}");
    }
    assert_eq!(daemon.status()["sessions"], serde_json::json!([]));
}

#[test]
fn the_duration_and_the_budget_hold_while_the_daemon_is_stopped() {
    let mut server = Server::start();
    let daemon = Daemon::on(&server.0.pid(), &[]);
    let mut count = |limit: &str, times| {
        let calls = start_probing(&daemon, &["calls", "-fjson", limit, "--pid", &server.0.pid()]);
        daemon.process.signal(Signal::STOP);
        server.call(times);
        wait_until("the probes have gone", || !is_probed(&server.0));
        if times >= 0 {
            server.call(1000);
        }
        daemon.process.signal(Signal::CONT);
        counted(calls)
    };
    let timed = count("-d3s", 7);
    assert_eq!(timed.ended, "its time was up");
    timed.assert_exactly("served", 7, 7);

    let budgeted = count("--budget=300ms", -1);
    assert_eq!(budgeted.ended, "the daemon stopped answering, and the probes may have cost their budget");
    profiler_tests::assert_in("the cost in seconds", budgeted.overhead_ns as f64 / 1e9, 0.1..0.39);
}

#[test]
fn a_held_command_goes_on_while_the_daemon_is_stopped() {
    let mut calls = profctl();
    calls.args([
        "calls",
        "-fjson",
        "--",
        "sh",
        "-c",
        "echo >&2; read line; python3 -c ''; echo done >&2; exit 3",
    ]);
    let mut calls =
        Background::spawn(calls.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()));
    let mut notes = BufReader::new(calls.0.stderr.take().unwrap()).lines().map(Result::unwrap);
    notes.next();
    let children = std::fs::read_to_string(format!("/proc/{0}/task/{0}/children", calls.pid())).unwrap();
    let is_daemon = |pid: &&str| std::fs::read(format!("/proc/{pid}/comm")).unwrap() == b"profilerd\n";
    let daemon =
        Pid::from_raw(children.split_whitespace().find(is_daemon).unwrap().parse().unwrap()).unwrap();
    kill_process(daemon, Signal::STOP).unwrap();
    writeln!(calls.0.stdin.as_mut().unwrap()).unwrap();
    let (send, before_done) = std::sync::mpsc::channel();
    std::thread::spawn(move || {
        send.send((notes.by_ref().take_while(|line| line != "done").collect::<Vec<_>>(), notes))
    });
    let before_done = before_done.recv_timeout(std::time::Duration::from_secs(120));
    kill_process(daemon, Signal::CONT).unwrap();
    let (said, _notes) = before_done.expect("the command stayed stopped");
    assert!(said.iter().any(|line| line.contains("the command goes on without it")), "{said:?}");
    assert_eq!(calls.0.wait().unwrap().code(), Some(3));
    assert_eq!(counted(calls).ended, "the daemon stopped answering");
}

#[test]
fn a_session_whose_keeper_is_killed_ends_and_says_so() {
    let mut server = Server::start();
    let daemon = Daemon::on(&server.0.pid(), &[]);
    let calls = start_probing(&daemon, &["calls", "-fjson", "--pid", &server.0.pid()]);
    server.call(5);
    let (keeper, _) =
        daemon.workers().into_iter().find(|(_, status)| status.starts_with("Name:\tprobe-keeper")).unwrap();
    kill_process(keeper, Signal::KILL).unwrap();
    let counted = counted(calls);
    assert_eq!(counted.ended, "the process that kept its probes failed");
    counted.assert_inexact("served", "before that was noticed");
}
