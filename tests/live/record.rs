//! `profctl record`.

use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::process::Command;

use profiler_tests::{
    Background, Daemon, Scratch, Source, Steal, Table, assert_in, profctl, record, start_recording, stdout,
    wait_until,
};
use rustix::process::Signal;

#[test]
fn follows_threads_forks_and_execs_and_exits_as_the_command_did() {
    let scratch = Scratch::default();
    let mut command = profctl();
    command.args(["record", "--format=json", "--", &scratch.compile("family.c", "family", &[])]);
    let steal = Steal::start();
    let output = command.output().unwrap();
    assert_eq!(output.status.code(), Some(7));
    let table: Table = serde_json::from_slice(&output.stdout).unwrap();
    for function in ["in_thread", "in_fork", "after_exec"] {
        steal.assert_seconds(function, table.seconds(table.row(function).cumul), 0.4, 0.925..1.075);
    }
    assert_in("the incomplete share", table.percent(table.incomplete), ..1.0);
}

#[test]
fn filters_and_groups_a_saved_profile() {
    let scratch = Scratch::default();
    let recorded = record(&["sh", "-c", &format!("{} || true", scratch.compile("family.c", "family", &[]))]);
    let assert_seconds = |arguments: &[&str], truth: f64| {
        let table = recorded.table(arguments);
        recorded.steal.assert_seconds(arguments[0], table.seconds(table.samples), truth, 0.93..1.07);
    };
    let processes = recorded.table(&["--by=process", "--comm=family"]);
    assert_eq!(processes.rows.len(), 2);
    assert_seconds(&["--pid", &processes.rows[0].pid.unwrap().to_string()], 0.8);
    assert_seconds(&["--thread=helper"], 0.4);
    assert_seconds(&["--focus=^in_", "--ignore=fork"], 0.4);
    assert_eq!(recorded.table(&["--input", &recorded.file]).samples, 2 * recorded.table(&[]).samples);

    let nothing = recorded.query().arg("--comm=other").output().unwrap();
    let note = String::from_utf8(nothing.stderr).unwrap();
    assert!(
        nothing.status.success() && note.contains("match --comm other") && note.contains("family (pid"),
        "{note}"
    );
}

fn finish(mut recording: Background) -> Table {
    let table = serde_json::from_reader(recording.0.stdout.take().unwrap()).unwrap();
    assert!(recording.0.wait().unwrap().success());
    table
}

fn spinner(scratch: &Scratch) -> Background {
    Background::spawn(Command::new(scratch.compile("deep.c", "deep", &[])).args(["3", "600"]))
}

#[test]
fn a_target_that_exits_midway_still_yields_its_profile() {
    let scratch = Scratch::default();
    let target = spinner(&scratch);
    let recording = start_recording(profctl(), &["-fjson", "--pid", &target.pid(), "-d", "10m"]);
    let (start, steal) = (target.cpu_seconds(), Steal::start());
    wait_until("it has run", || target.cpu_seconds() > start + 1.0);
    std::fs::remove_file(scratch.path("deep")).unwrap();
    target.signal(Signal::KILL);
    let table = finish(recording);
    steal.assert_seconds("bottom", table.seconds(table.row("bottom").cumul), 1.0, 0.93..1.2);
    assert_eq!(table.incomplete, 0);
}

#[test]
fn a_running_daemon_records_apart_from_its_history() {
    let scratch = Scratch::default();
    let target = spinner(&scratch);
    let daemon = Daemon::on(&target.pid(), &[]);
    let (before, steal) = (target.cpu_seconds(), Steal::start());
    let timed =
        start_recording(daemon.profctl(), &["-fjson", "--pid", &target.pid(), "-d", "1s", "-F", "499"]);
    let interrupted = start_recording(daemon.profctl(), &["-fjson", "--pid", &target.pid()]);
    let timed = finish(timed);
    interrupted.signal(Signal::INT);
    let interrupted = finish(interrupted);
    assert_eq!((timed.period_ns, interrupted.period_ns), (1_000_000_000 / 499, 1_000_000_000 / 997));
    assert!((100..=510).contains(&timed.row("bottom").cumul) && interrupted.row("bottom").cumul > 200);

    wait_until("it has run", || target.cpu_seconds() > before + 3.0);
    let (used, history) = (target.cpu_seconds() - before, daemon.table(&[]));
    steal.assert_seconds("history", history.seconds(history.samples), used, 0.9..1.1);

    drop(start_recording(daemon.profctl(), &["-fjson", "--pid", &target.pid()]));
    wait_until("a killed client's recording ends", || daemon.status()["recordings"] == 0);
}

#[test]
fn under_sudo_the_command_and_the_file_are_the_callers() {
    let scratch = Scratch::default();
    std::fs::set_permissions(scratch.path(""), PermissionsExt::from_mode(0o777)).unwrap();
    let mut command = profctl();
    command.env("SUDO_UID", "65534").env("SUDO_GID", "65534");
    let file = scratch.path("out");
    assert_eq!(
        stdout(command.args(["record", "-o", &file, "--", "sh", "-c", "id -u; id -G"])),
        "65534\n65534\n"
    );
    assert_eq!(std::fs::metadata(file).unwrap().uid(), 65534);
}
