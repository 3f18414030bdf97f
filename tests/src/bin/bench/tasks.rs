//! What suspended tasks cost history, and how long a dump of them takes.

use std::process::Command;
use std::time::Instant;

use profiler_tests::{Daemon, Interpreter, Talking, stdout};
use xtask::tools::python_packages;

use crate::meter::{WINDOW, median, steady};
use crate::peers;
use crate::sections::heading;

/// About as often as history reads a few tasks.
const TACHYON_HZ: u32 = 5;

fn seconds(command: &mut Command) -> f64 {
    median([(); 5].map(|()| {
        let start = Instant::now();
        stdout(command);
        start.elapsed().as_secs_f64()
    }))
}

pub(crate) fn suspended() {
    heading(
        "Suspended on Python 3.15, with --off-cpu",
        &["Program", "Of one core", &format!("Tachyon at {TACHYON_HZ} Hz"), "`dump`, s", "`asyncio ps`, s"],
    );
    let python = Interpreter::conda("3.15").with("PYTHONPATH", python_packages("greenlet-3.15"));
    for (kind, count) in ["tasks", "greenlets"].into_iter().flat_map(|kind| [(kind, 1000), (kind, 10_000)]) {
        let mut target = Talking::start(&python.run("suspended.py", &[kind, &count.to_string(), "plain"]));
        target.hear();
        let (pid, daemon) = (target.pid(), Daemon::on(&target.pid(), &["--off-cpu"]));
        let used = steady(&daemon, WINDOW, 6 * WINDOW).used;
        let percent = (used.bpf + used.cpu) / 1e4;
        let dump = seconds(daemon.profctl().args(["dump", "--pid", &pid]));
        let [tachyon, ps] = if kind == "tasks" {
            let tachyon = peers::tachyon_on_tasks(&pid, TACHYON_HZ).cpu / 1e4;
            let ps = seconds(Command::new(&python.program).args(["-m", "asyncio", "ps", &pid]));
            [format!("{tachyon:.2}% ({:.1})", tachyon / percent), format!("{ps:.2} ({:.1})", ps / dump)]
        } else {
            Default::default()
        };
        println!("| {count} {kind} | {percent:.2}% | {tachyon} | {dump:.2} | {ps} |");
    }
}
