//! Other profilers, each attached to one of our own processes at about 1 kHz unless a rate is given.

use std::process::{Command, Stdio};
use std::time::Duration;

use profiler_tests::{Background, Folded, Interpreter, Scratch, stdout};
use rustix::process::Signal;
use xtask::tools::tool;

use crate::meter::{Cost, Reading, Use};

const SECONDS: f64 = 4.0;

/// What it uses between its start-up and its report.
fn watch(command: &mut Command, warm_up: f64) -> (Background, Use) {
    let peer = Background::spawn(command.stdout(Stdio::null()).stderr(Stdio::null()));
    std::thread::sleep(Duration::from_secs_f64(warm_up));
    let before = Reading::of(&[peer.pid()]);
    std::thread::sleep(Duration::from_secs_f64(SECONDS - 1.5));
    let used = before.until(Reading::of(&[peer.pid()]));
    (peer, used)
}

/// `command` samples into the file that follows it, for [`SECONDS`] or else until it gets `stop`.
fn polling(command: &mut Command, stop: Option<Signal>, count: fn(&str) -> u64) -> Cost {
    let scratch = Scratch::default();
    let (mut peer, used) = watch(command.arg(scratch.path("out")), 1.0);
    std::thread::sleep(Duration::from_millis(500));
    stop.into_iter().for_each(|signal| peer.signal(signal));
    peer.0.wait().unwrap();
    // A peer may have read a torn name.
    let samples = count(&String::from_utf8_lossy(&std::fs::read(scratch.path("out")).unwrap()));
    assert!(samples > 0, "{command:?} took no samples");
    Cost::of(used, samples as f64 / SECONDS)
}

fn sum_of_counts(folded: &str) -> u64 {
    Folded::parse(folded).count(|_| true)
}

/// It spins through the end of each pause, unless it is asked for more samples than it can take.
pub(crate) fn tachyon(pid: &str, rate: &str) -> Cost {
    let options = ["-m", "profiling.sampling", "attach", pid, "-r", rate, "-d4", "--collapsed", "-o"];
    polling(Command::new(Interpreter::conda("3.15").program).args(options), None, sum_of_counts)
}

/// With every suspended task.
pub(crate) fn tachyon_on_tasks(pid: &str, hz: u32) -> Use {
    let (scratch, mut command) = (Scratch::default(), Command::new(Interpreter::conda("3.15").program));
    command.args(["-m", "profiling.sampling", "attach", pid, "--async-aware", "--async-mode=all"]);
    command.args([&format!("-r{hz}"), "-d4", "--collapsed", "-o", &scratch.path("out")]);
    let (mut peer, used) = watch(&mut command, 1.0);
    assert!(peer.0.wait().unwrap().success(), "{command:?} failed");
    used
}

/// Without stopping the target, which is its cheapest way. Its own duration is a number of samples.
pub(crate) fn py_spy(pid: &str, hz: u32) -> Cost {
    let options = ["record", "--pid", pid, &format!("-r{hz}"), "--nonblocking", "-fraw", "-o"];
    polling(Command::new(tool("py-spy")).args(options), Some(Signal::INT), sum_of_counts)
}

pub(crate) fn austin(pid: &str) -> Cost {
    let count = |text: &str| text.lines().filter(|line| line.starts_with('P')).count() as u64;
    polling(Command::new(tool("austin")).args(["-p", pid, "-i1000", "-x4", "-o"]), None, count)
}

/// Recording and report together. The kernel's copying of each stack is charged to the target, and is left out.
pub(crate) fn perf(pid: &str, hz: u32) -> Cost {
    let scratch = Scratch::default();
    let script = format!(
        "perf record -q -F{hz} -ecpu-clock --call-graph=dwarf --no-buildid-cache -operf.data -p {pid} sleep {SECONDS}
        perf report -iperf.data --stdio --no-inline >/dev/null; times; perf script -iperf.data -Ftid -G | wc -l"
    );
    let printed = stdout(
        Command::new("sh").args(["-ec", &script]).current_dir(scratch.path("")).env("HOME", scratch.path("")),
    );
    let words: Vec<&str> = printed.split_whitespace().collect();
    let seconds = |time: &str| humantime::parse_duration(time).unwrap().as_secs_f64();
    Cost { user: (seconds(words[2]) + seconds(words[3])) * 1e6 / words[4].parse::<f64>().unwrap(), bpf: 0.0 }
}

/// Its BPF programs' time, if it is on the PATH. The target must keep one CPU busy.
pub(crate) fn lightswitch(pid: &str) -> Option<f64> {
    Command::new("lightswitch").arg("--help").output().ok()?;
    let (scratch, mut command) = (Scratch::default(), Command::new("unshare"));
    command.args([
        "--mount",
        "sh",
        "-ec",
        r#"mount -t debugfs none /sys/kernel/debug; exec lightswitch "$@""#,
        "sh",
    ]);
    command.args([
        "--pids",
        pid,
        "--sample-freq=997",
        "--duration=60",
        "--sender=none",
        "--cache-dir-base",
        &scratch.path(""),
    ]);
    let (mut peer, used) = watch(command.current_dir(scratch.path("")), 4.0);
    assert!(peer.0.try_wait().unwrap().is_none(), "{command:?} failed");
    Some(used.bpf / 997.0)
}
