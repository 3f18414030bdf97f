//! What the tests of faults share.

use std::io::Write;
use std::process::{Command, Stdio};

use profiler_tests::{Background, Daemon, Scratch, Source, Steal, assert_in, field, wait_until};
use rustix::process::Signal;

use crate::native::depth;

pub(super) const DEFAULT_BUDGET_MIB: f64 = 512.0;

/// A process that a daemon can be told of before it runs its program, so that all of its time is sampled.
pub(super) struct Target(pub(super) Background);

impl Target {
    pub(super) fn new() -> Self {
        let script = r#"while read -r word; do set -- "$@" "$word"; done; exec "$@""#;
        Self(Background::spawn(Command::new("sh").args(["-c", script]).stdin(Stdio::piped())))
    }

    pub(super) fn start(&mut self, command: &[impl AsRef<str>]) {
        let mut input = self.0.0.stdin.take().unwrap();
        command.iter().for_each(|word| writeln!(input, "{}", word.as_ref()).unwrap());
    }

    /// The option that chooses it, for the daemon and for `profctl`.
    pub(super) fn option(&self) -> String {
        format!("--pid={}", self.0.pid())
    }

    /// Returns once it has had this much more CPU time.
    #[track_caller]
    pub(super) fn run_for(&self, seconds: f64) {
        let end = self.0.cpu_seconds() + seconds;
        wait_until("a target has run", || self.0.cpu_seconds() >= end);
    }

    pub(super) fn stop(&self) {
        self.0.signal(Signal::STOP);
    }

    /// It must be stopped.
    #[track_caller]
    pub(super) fn assert_time_is_kept(&self, what: &str, daemon: &Daemon, steal: &Steal) {
        let sampled = daemon.table(&[&self.option(), "--since=1h", "--by=process"]).total_ns as f64 / 1e9;
        println!("{what}: {sampled:.2} s sampled of {:.2}", self.0.cpu_seconds());
        steal.assert_seconds(what, sampled, self.0.cpu_seconds(), 0.95..1.05);
    }
}

/// A well-behaved program, which no other's fault may cost anything.
pub(super) struct Neighbour {
    pub(super) target: Target,
    program: String,
}

impl Neighbour {
    const DEPTH: usize = 20;

    /// Each has a file and an unwind table of its own.
    pub(super) fn new(scratch: &Scratch, name: &str, optimisation: &str) -> Self {
        Self { target: Target::new(), program: scratch.compile("deep.c", name, &[optimisation]) }
    }

    pub(super) fn start(&mut self) {
        self.target.start(&[&*self.program, &Self::DEPTH.to_string(), "6000"]);
    }

    /// It must be stopped.
    #[track_caller]
    pub(super) fn assert_unharmed(&self, daemon: &Daemon, steal: &Steal) {
        self.target.assert_time_is_kept(&self.program, daemon, steal);
        let stacks = daemon.folded(&[&self.target.option()]);
        let whole = stacks.count(|stack| stack[0] == "_start" && depth(stack) == Self::DEPTH);
        assert_in("its share of whole stacks", whole as f64 / stacks.count(|_| true) as f64, 0.99..);
    }
}

pub(super) fn daemon_on(targets: &[&Target], options: &[&str]) -> Daemon {
    let mut daemon = Command::new(profiler_tests::program("profilerd"));
    Daemon::start(daemon.args(targets.iter().map(|target| target.option())).args(options))
}

/// `profctl`, which fails if it takes longer.
pub(super) fn profctl_within(seconds: u32, daemon: &Daemon) -> Command {
    let (profctl, mut command) = (daemon.profctl(), Command::new("timeout"));
    command.args(["--verbose", &seconds.to_string()]).arg(profctl.get_program()).args(profctl.get_args());
    command
}

#[track_caller]
pub(super) fn assert_nothing_is_lost(daemon: &Daemon) {
    let status = daemon.status();
    println!("{} samples taken, {} stored, and lost {}", status["taken"], status["stored"], status["lost"]);
    assert_eq!(status["taken"], status["stored"], "{status}");
}

#[track_caller]
pub(super) fn assert_peak_is_within(budget_mib: f64, daemon: &Daemon) {
    let status = std::fs::read_to_string(format!("/proc/{}/status", daemon.process.pid())).unwrap();
    let peak_mib = field(&status, "VmHWM:").unwrap() / 1024.0;
    println!("the daemon's peak is {peak_mib:.0} MiB");
    assert_in("the daemon's peak in MiB", peak_mib, ..budget_mib);
}
