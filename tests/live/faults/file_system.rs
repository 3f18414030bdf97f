//! Targets whose files and pages lie on a file system that is slow, or hangs.

use std::fs::File;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use profiler_tests::{Background, Daemon, Interpreter, Scratch, Source, Steal, stdout, wait_until};

use super::support::{Neighbour, Target, assert_nothing_is_lost, daemon_on, profctl_within};

/// The user whose requests never hang.
const SERVED_UID: &str = "1";

/// `stalling_fs.py`. Dropping it aborts every request, so make it after all that could wait on it.
struct StallingFs {
    server: Background,
    scratch: Scratch,
}

impl StallingFs {
    fn mount() -> Self {
        let scratch = Scratch::default();
        let (folder, program) = (scratch.path("mounted"), scratch.compile_lives("victim", &["-g3"]));
        std::fs::create_dir(&folder).unwrap();
        let mut server = Command::new("unshare");
        server
            .arg("--mount")
            .args(Interpreter::debian().run("stalling_fs.py", &[&folder, &program, SERVED_UID]));
        server.stdin(Stdio::piped()).stdout(File::create(scratch.path("said")).unwrap());
        let mut fs = Self { server: Background::spawn(&mut server), scratch };
        wait_until("it is mounted", || {
            assert!(fs.server.0.try_wait().unwrap().is_none(), "the file system's server exited");
            fs.has_said("mounted")
        });
        fs
    }

    fn has_said(&self, word: &str) -> bool {
        std::fs::read_to_string(self.scratch.path("said")).unwrap().lines().any(|line| line == word)
    }

    fn path(&self, name: &str) -> String {
        self.scratch.path(&format!("mounted/{name}"))
    }

    /// The command line that runs this one in the file system's mount namespace.
    fn enter(&self, uid: &str, command: &[String]) -> Vec<String> {
        let nsenter =
            ["nsenter", "--mount", "--target", &self.server.pid(), "--setuid", uid].map(String::from);
        [&nsenter, command].concat()
    }
}

/// Asks for the status again and again, until that is so.
#[track_caller]
fn watch_until(daemon: &Daemon, what: &str, mut is_so: impl FnMut() -> bool) {
    wait_until(what, || {
        let asked = Instant::now();
        // After 10 seconds the daemon itself would call it a stall.
        stdout(profctl_within(10, daemon).arg("status"));
        std::thread::sleep(Duration::from_millis(200).saturating_sub(asked.elapsed()));
        is_so()
    });
}

/// Starts a Python with slow names if `has_slow_names`, and a program for each request that `hangs`.
fn stall(has_slow_names: bool, hangs: &[&str], seconds: f64) {
    let scratch = Scratch::default();
    let mut neighbour = Neighbour::new(&scratch, "neighbour", "-O2");
    let mut newcomer = Neighbour::new(&scratch, "newcomer", "-O1");
    let (mut python, mut victims) = (Target::new(), Vec::from_iter(hangs.iter().map(|_| Target::new())));
    let all: Vec<&Target> =
        [&neighbour.target, &newcomer.target, &python].into_iter().chain(&victims).collect();
    let (daemon, steal) = (daemon_on(&all, &["--frequency=997"]), Steal::start());
    let fs = StallingFs::mount();
    neighbour.start();
    neighbour.target.run_for(0.3);

    if has_slow_names {
        python.start(&fs.enter("0", &Interpreter::debian().run("slow_names.py", &[&fs.path("names")])));
        watch_until(&daemon, "the daemon reads a slow name", || fs.has_said("names"));
    }
    for (victim, name) in victims.iter_mut().zip(hangs) {
        victim.start(&fs.enter(SERVED_UID, &[fs.path(name), "spin".into(), "600".into()]));
        victim.run_for(0.2);
        victim.stop();
    }
    // A daemon can do without `getattr` and `flush`.
    for name in hangs.iter().filter(|name| ["open", "read"].contains(name)) {
        watch_until(&daemon, &format!("the daemon's {name} hangs"), || fs.has_said(name));
    }
    let end = neighbour.target.0.cpu_seconds() + seconds;
    watch_until(&daemon, "the neighbour has run", || neighbour.target.0.cpu_seconds() > end);
    neighbour.target.stop();
    newcomer.start();
    watch_until(&daemon, "the newcomer has run", || newcomer.target.0.cpu_seconds() > 2.0);
    newcomer.target.stop();
    python.stop();
    println!("these hung: {:?}", Vec::from_iter(hangs.iter().filter(|name| fs.has_said(name))));

    neighbour.assert_unharmed(&daemon, &steal);
    newcomer.assert_unharmed(&daemon, &steal);
    assert_nothing_is_lost(&daemon);
    for victim in &victims {
        assert!(daemon.table(&[&victim.option()]).samples > 150, "a victim's time was not kept");
    }
}

const REQUESTS: [&str; 4] = ["flush", "read", "getattr", "open"];

/// It outlasts the time after which a worker that waits is replaced.
#[test]
fn slow_pages_and_a_file_system_that_hangs_cost_no_other_process() {
    stall(true, &REQUESTS, 6.0);
}

#[test]
#[ignore = "slow"]
fn slow_pages_alone_cost_no_other_process() {
    stall(true, &[], 35.0);
}

#[test]
#[ignore = "slow"]
fn each_request_that_hangs_alone_costs_no_other_process() {
    for request in REQUESTS {
        println!("with {request}");
        stall(false, &[request], 20.0);
    }
}
