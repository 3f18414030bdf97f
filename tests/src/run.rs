//! Running our programs and the workloads.

use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process, kill_process_group};

pub fn program(name: &str) -> PathBuf {
    assert!(xtask::shell::is_root(), "the live tests need root: run `cargo xtask test`");
    xtask::target_dir().join("release").join(name)
}

pub fn profctl() -> Command {
    let mut command = Command::new(program("profctl"));
    // Under sudo, `record` would run the workloads as a user who cannot write to the scratch folder.
    command.env_remove("SUDO_UID").env_remove("PROFCTL_SERVER");
    command
}

/// What a command that must succeed prints.
#[track_caller]
pub fn stdout(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    assert!(
        output.status.success(),
        "{command:?}: {}\n{}",
        output.status,
        String::from_utf8_lossy(&output.stderr)
    );
    String::from_utf8_lossy(&output.stdout).into()
}

/// The one line with which a command must fail.
#[track_caller]
pub fn failure(command: &mut Command) -> String {
    let output = command.output().unwrap();
    let complaint = String::from_utf8(output.stderr).unwrap();
    assert_eq!((output.status.code(), complaint.lines().count()), (Some(1), 1), "{command:?}: {complaint}");
    complaint.trim_end().into()
}

#[track_caller]
pub fn wait_until(what: &str, mut is_so: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(120);
    while !is_so() {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

pub fn free_port() -> u16 {
    std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}

/// A process that dies with its guard, and takes its process group along.
pub struct Background(pub Child);

impl Background {
    pub fn spawn(command: &mut Command) -> Self {
        Self(command.process_group(0).spawn().unwrap())
    }

    pub fn pid(&self) -> String {
        self.0.id().to_string()
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.0), signal).unwrap();
    }

    /// Its time on a CPU so far.
    pub fn cpu_seconds(&self) -> f64 {
        self.sum_of_times(2)
    }

    /// The same, with the children that it has waited for.
    pub fn family_cpu_seconds(&self) -> f64 {
        self.sum_of_times(4)
    }

    fn sum_of_times(&self, count: usize) -> f64 {
        let stat = std::fs::read_to_string(format!("/proc/{}/stat", self.pid())).unwrap();
        let fields = stat.rsplit(')').next().unwrap().split_whitespace();
        let ticks: f64 = fields.skip(11).take(count).map(|ticks| ticks.parse::<f64>().unwrap()).sum();
        ticks / rustix::param::clock_ticks_per_second() as f64
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        // Once it has been reaped, its id may be another's.
        if matches!(self.0.try_wait(), Ok(None)) {
            let _ = kill_process_group(Pid::from_child(&self.0), Signal::KILL);
            let _ = self.0.wait();
        }
    }
}

/// Checks each case, two at a time. It is for tests whose daemons have little to do.
pub fn in_pairs<T: Send>(cases: impl IntoIterator<Item = T, IntoIter: Send>, check: impl Fn(T) + Sync) {
    let cases = std::sync::Mutex::new(cases.into_iter());
    let work = || std::iter::from_fn(|| cases.lock().unwrap().next()).for_each(&check);
    std::thread::scope(|scope| {
        scope.spawn(work);
        work();
    });
}
