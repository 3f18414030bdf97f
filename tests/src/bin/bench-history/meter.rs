//! The time and the peak memory of a command or a request, and the table that shows them.

use std::hash::{DefaultHasher, Hasher};
use std::io::{BufRead, BufReader, Read};
use std::process::{Command, Stdio};
use std::time::Instant;

use profiler_tests::{Scratch, field, stdout, workload};
use regex::Regex;

/// What is quicker than this is the median of five runs.
const QUICK_SECONDS: f64 = 0.15;

pub(crate) struct Cost {
    seconds: f64,
    client_kib: f64,
    daemon_kib: f64,
    /// A hash, or `None` if it failed.
    answer: Option<u64>,
}

fn hash(bytes: impl Read) -> u64 {
    let (mut bytes, mut hasher) = (BufReader::with_capacity(1 << 20, bytes), DefaultHasher::new());
    while let piece @ [_, ..] = bytes.fill_buf().unwrap() {
        hasher.write(piece);
        let len = piece.len();
        bytes.consume(len);
    }
    hasher.finish()
}

/// The most memory that a running process has while `work` is done.
fn with_peak_kib<T>(pid: Option<&str>, work: impl FnOnce() -> T) -> (T, f64) {
    let Some(pid) = pid else { return (work(), 0.0) };
    std::fs::write(format!("/proc/{pid}/clear_refs"), "5").unwrap();
    (work(), field(&std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap(), "VmHWM:").unwrap())
}

impl Cost {
    /// With `screen`, it runs in a terminal until that word is shown.
    pub(crate) fn of_command(command: &Command, screen: Option<&str>, daemon: Option<&str>) -> Self {
        let scratch = Scratch::default();
        let output = screen.map_or(scratch.path("output"), |word| format!("screen:{word}"));
        let mut peak = Command::new("python3");
        peak.args(["-IS", &workload("peak.py"), &output]).arg(command.get_program()).args(command.get_args());
        let (printed, daemon_kib) = with_peak_kib(daemon, || stdout(peak.stderr(Stdio::null())));
        let numbers: Vec<f64> = printed.split_whitespace().map(|number| number.parse().unwrap()).collect();
        let answer = (numbers[2] == 0.0).then(|| std::fs::File::open(&output).map_or(0, hash));
        Self { seconds: numbers[0], client_kib: numbers[1], daemon_kib, answer }
    }

    /// `ask` gives the answer, or a part of it that tells it from others.
    pub(crate) fn of_request(
        client: Option<&str>,
        daemon: Option<&str>,
        ask: impl FnOnce() -> Option<Vec<u8>>,
    ) -> Self {
        let timed = || {
            let start = Instant::now();
            (ask(), start.elapsed().as_secs_f64())
        };
        let (((answer, seconds), client_kib), daemon_kib) =
            with_peak_kib(daemon, || with_peak_kib(client, timed));
        Self { seconds, client_kib, daemon_kib, answer: answer.map(|answer| hash(&*answer)) }
    }
}

pub(crate) fn heading(title: &str, columns: &[String]) {
    println!("\n{title:<46}{}", columns.iter().map(|column| format!("{column:>32}")).collect::<String>());
    println!(
        "{:<46}{}",
        "",
        format!("{:>9} {:>7} {:>7} {:>6}", "ms", "client", "daemon", "hash").repeat(columns.len())
    );
}

/// Measures each case, and prints them side by side. Memory is in MiB.
pub(crate) fn row<Case>(name: &str, cases: &[Case], measure: impl Fn(&Case) -> Cost) {
    if std::env::var("PROFILERD_BENCH_ONLY").is_ok_and(|only| !Regex::new(&only).unwrap().is_match(name)) {
        return;
    }
    let cells = cases.iter().map(|case| {
        let mut costs = vec![measure(case)];
        if costs[0].seconds < QUICK_SECONDS {
            costs.extend((1..5).map(|_| measure(case)));
        }
        costs.sort_by(|a, b| a.seconds.total_cmp(&b.seconds));
        let Cost { seconds, client_kib, daemon_kib, answer } = costs[costs.len() / 2];
        let [client, daemon] = [client_kib, daemon_kib]
            .map(|kib| if kib == 0.0 { String::new() } else { format!("{:.0}", kib / 1024.0) });
        let answer = answer.map_or("FAILED".into(), |hash| format!("{:04x}", hash as u16));
        format!("{:>9.0} {client:>7} {daemon:>7} {answer:>6}", 1e3 * seconds)
    });
    println!("{name:<46}{}", cells.collect::<String>());
}
