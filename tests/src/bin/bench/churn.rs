//! Hosts that start many short processes, at the default settings.

use std::process::Command;

use profiler_tests::{Daemon, Scratch, field, stdout, workload};

use crate::meter::{WINDOW, median, steady};
use crate::peers;
use crate::sections::{cpus, heading};
use crate::targets::{crowd, spawn};

const ROUNDS: usize = 15;

fn processes_started() -> f64 {
    field(&std::fs::read_to_string("/proc/stat").unwrap(), "processes").unwrap()
}

pub(crate) fn builds() {
    let scratch = Scratch::default();
    let script = crowd(&[(cpus(), format!("{} {}", workload("build.sh"), scratch.path("")))]);
    let daemon = Daemon::system_wide(&format!("{script} exec \"$@\""), &[]);
    let before = processes_started();
    let ours = steady(&daemon, 6 * WINDOW, 4 * WINDOW);
    let processes_a_second = (processes_started() - before) / (10 * WINDOW).as_secs_f64();
    drop(daemon);
    let load = spawn(&["sh", "-c", &(script + "wait")]);
    std::thread::sleep(WINDOW / 50);
    let children = std::fs::read_to_string(format!("/proc/{0}/task/{0}/children", load.pid())).unwrap();
    let perf = peers::perf(&children.trim().replace(' ', ","), 97).total();

    let of_machine = |cost: f64| cost * ours.samples_a_second / 1e4 / cpus() as f64;
    heading(
        "Every core on gcc, shells and short Pythons",
        &["Processes a second", "BPF + daemon, µs a sample", "Whole", "Of the machine", "perf"],
    );
    println!(
        "| {processes_a_second:.0} | {:.0} + {:.0} | {:.1}% | {:.2}% | {:.1}% ({:.0}×) |",
        ours.cost.bpf,
        ours.cost.user,
        ours.whole_percent,
        of_machine(ours.cost.total()),
        of_machine(perf),
        perf / ours.cost.total()
    );
}

/// Every core is busy, so the daemon's own time counts too.
pub(crate) fn exec_loop() {
    let scratch = Scratch::default();
    let program = scratch.compile("respawn.c", "respawn", &[]);
    let script = format!("for _ in $(seq {}); do {program} 1.5 & done; wait", cpus());
    let time = |shell: &mut Command| {
        stdout(shell.args(["-c", &script])).lines().map(|line| line.parse::<f64>().unwrap()).sum::<f64>()
            / cpus() as f64
    };
    // The daemon's run needs one, and it slows a fork.
    let in_pid_namespace = |program| {
        let mut unshare = Command::new("unshare");
        unshare.args(["--pid", "--fork", "--mount-proc", program]);
        unshare
    };
    let rounds = [(); ROUNDS].map(|()| {
        let alone = time(&mut in_pid_namespace("sh"));
        let daemon = Daemon::system_wide("exec \"$@\"", &[]);
        time(&mut daemon.inside("sh"));
        let ours = time(&mut daemon.inside("sh"));
        drop(daemon);
        let options = ["record", "-q", "-F97", "-ecpu-clock", "--call-graph=dwarf", "-N", "-o"];
        let perf = time(in_pid_namespace("perf").args(options).args([&scratch.path("perf.data"), "sh"]));
        [alone, 100.0 * (ours / alone - 1.0), 100.0 * (perf / alone - 1.0)]
    });
    let [alone, ours, perf] = [0, 1, 2].map(|column| median(rounds.map(|round| round[column])));
    heading("vfork and exec in a loop on every core", &["Alone, µs", "Ours", "perf record"]);
    println!("| {alone:.0} | {ours:+.1}% | {perf:+.1}% |");
}
