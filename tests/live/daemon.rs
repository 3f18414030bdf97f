//! The always-on daemon.

use std::os::unix::fs::MetadataExt;
use std::process::Command;

use profiler_tests::{
    Background, Daemon, Interpreter, Scratch, Source, Steal, assert_in, failure, stdout, wait_until, workload,
};
use rustix::process::Signal;

#[test]
fn system_wide_it_finds_processes_from_before_and_after_it() {
    let scratch = Scratch::default();
    let earlier = Interpreter::debian().run("deep.py", &["3", "600"]).join(" ");
    let outsider =
        Background::spawn(Command::new(scratch.compile("deep.c", "outsider", &[])).args(["1", "600"]));
    let has_started = r#"read name </proc/$!/comm && test "$name" = python3"#;
    let daemon =
        Daemon::system_wide(&format!(r#"{earlier} & until {has_started}; do :; done; exec "$@""#), &[]);
    wait_until("the outsider has run beside it", || outsider.cpu_seconds() > 1.0);
    drop(outsider);

    // A level deeper still, where it has another pid than the daemon sees.
    let later = scratch.compile("split.c", "later", &[]);
    let steal = Steal::start();
    let printed = stdout(daemon.inside("unshare").args(["--pid", "--fork", &later, "40"]));
    let truth: serde_json::Value = serde_json::from_str(&printed).unwrap();
    let table = daemon.table(&["--comm=later"]);
    steal.assert_seconds(
        "its time",
        table.seconds(table.samples),
        truth["total"].as_f64().unwrap(),
        0.9..1.1,
    );
    assert_in("sixty's share", table.percent(table.row("sixty").cumul), 53.0..67.0);

    let processes = daemon.table(&["--by=process"]);
    assert!(processes.row("later").pid.is_some_and(|pid| (3..100).contains(&pid)));
    assert!(processes.rows.iter().all(|row| row.name != "outsider"));
    let is_whole = |stack: &[String]| stack == ["<module>", "descend", "descend", "descend", "bottom"];
    daemon.folded(&["--pid=2", "--frames=managed"]).assert_nearly_all("bottom", 100, is_whole);
}

#[test]
fn the_kernels_log_reaches_the_daemons() {
    let target = Background::spawn(Command::new("sh").args(["-c", "while :; do :; done"]));
    let daemon = Daemon::on(&target.pid(), &["--log=debug"]);
    let is_from_kernel = |line: &str| line.contains("DEBUG profiler_ebpf::sampler: first sample on CPU");
    wait_until("the kernel's message is logged", || daemon.log().lines().any(is_from_kernel));
}

#[test]
fn files_are_parsed_without_privileges_by_workers_that_may_die() {
    let target = Background::spawn(Command::new("/usr/bin/python3").args([&workload("deep.py"), "1", "600"]));
    let daemon = Daemon::on(&target.pid(), &["--pid", &std::process::id().to_string()]);
    wait_until("there are samples", || daemon.table(&[]).samples > 0);

    let workers = daemon.workers();
    assert!(workers.len() >= 3);
    for (pid, status) in workers {
        for line in ["Uid:\t65534\t65534\t65534", "CapPrm:\t0000000000000000", "NoNewPrivs:\t1"] {
            assert!(status.contains(line), "{status}");
        }
        rustix::process::kill_process(pid, Signal::KILL).unwrap();
    }

    let scratch = Scratch::default();
    let next = Background::spawn(Command::new(scratch.compile("deep.c", "deep", &[])).args(["1", "600"]));
    let table = stdout(daemon.profctl().args(["record", "-d", "0.5s", "--pid", &next.pid()]));
    assert!(table.contains("bottom (deep)") && table.contains("incomplete: 0"), "{table}");
}

#[test]
fn the_socket_is_private_and_goes_at_sigterm() {
    let idle = Background::spawn(Command::new("sleep").arg("600"));
    let mut daemon = Daemon::on(&idle.pid(), &["--socket-group=nogroup"]);
    let socket = std::fs::metadata(&daemon.socket).unwrap();
    assert_eq!((socket.mode() & 0o777, socket.uid(), socket.gid()), (0o660, 0, 65534));
    daemon.process.signal(Signal::TERM);
    assert!(daemon.process.0.wait().unwrap().success());
    assert!(!std::fs::exists(&daemon.socket).unwrap());
}

#[test]
fn a_daemon_on_some_pids_records_no_others() {
    let [inside, outside] = [(); 2].map(|()| Background::spawn(Command::new("sleep").arg("600")));
    let daemon = Daemon::on(&inside.pid(), &[]);
    assert!(
        failure(daemon.profctl().args(["record", "--pid", &outside.pid()])).contains("started with --pid")
    );
}
