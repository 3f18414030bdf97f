//! The history of a busy host, whose services replay the stacks of five real programs.

use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use profiler_history::{History, Limits, Uptime};
use profiler_tests::simulated::{Host, SECOND, now_s, programs, random};
use profiler_tests::{Scratch, Source, stdout};

use crate::commands::{self, Input, Server};
use crate::meter::{heading, row};

const HOUR_S: i64 = 3600;
const DAY: i64 = 24 * HOUR_S * SECOND;
const BUSY_CPUS: usize = 16;
const MIB: f64 = 1048576.0;

/// With the daemon's default limits.
pub(crate) fn open(folder: &str) -> History {
    let limits = Limits { retention_ns: 7 * DAY as u64, disk_bytes: 1 << 30, definition_bytes: 128 << 20 };
    History::open(folder.as_ref(), limits, &Uptime { boot_id: "simulated".into(), ns: 0 }).unwrap()
}

/// Up to now. It prints what the store costs.
fn write(folder: &str, hours: i64, services: usize) {
    let (programs, span_ns, mut random) = (programs("4"), hours * DAY / 24, random());
    let (mut history, mut host) = (open(folder), Host::new(&programs, services, BUSY_CPUS));
    let (start_ns, mut writing, mut samples) = (now_s() / 5 * 5 * SECOND - span_ns, Duration::ZERO, 0.0);
    for uptime_ns in (0..span_ns).step_by(5 * SECOND as usize) {
        if history.take_file_full() {
            host = Host::new(&programs, services, BUSY_CPUS);
        }
        let ((window, threads), start) = (host.window(start_ns + uptime_ns, &mut random), Instant::now());
        history.append(&window, &threads, uptime_ns).and_then(|()| history.tidy(uptime_ns)).unwrap();
        (writing, samples) = (writing + start.elapsed(), samples + window.samples() as f64);
    }
    history.close().and_then(|()| history.tidy(span_ns)).unwrap();
    let (whole_bytes, writing_us) = (history.bytes() as f64, writing.as_secs_f64() * 1e6);
    println!(
        "{hours} hours: {samples} samples in {:.0} MiB, {:.2} bytes and {:.2} µs of writing a sample",
        whole_bytes / MIB,
        whole_bytes / samples,
        writing_us / samples
    );

    let copy = Scratch::default();
    stdout(Command::new("cp").args(["-r", folder, &copy.path("history")]));
    let mut history = open(&copy.path("history"));
    (0..200).for_each(|_| history.tidy(span_ns + 2 * DAY).unwrap());
    let summed_bytes = history.bytes() as f64;
    println!("as sums: {:.0} MiB, {:.2} bytes a sample", summed_bytes / MIB, summed_bytes / samples);
    let week_bytes = (whole_bytes + 6.0 * summed_bytes) * 24.0 / hours as f64;
    println!("so a week, of one such day and six as sums: {:.0} MiB", week_bytes / MIB);
}

pub(crate) fn run(folder: &str, hours: i64, services: usize) {
    let folder = &format!("{folder}/{services}-services-{hours}-hours");
    if !Path::new(folder).exists() {
        write(folder, hours, services);
    }
    let end = open(folder).view().end_unix_ns().unwrap() / SECOND;
    let Server { daemon, .. } = &Server::on(folder);

    // In the middle of an hour no sum helps.
    let whole_hour = end / HOUR_S * HOUR_S - HOUR_S;
    let starts = [whole_hour, whole_hour - HOUR_S / 2, now_s() - HOUR_S];
    let spans = starts.map(|start| Input::History(daemon, start..start + HOUR_S));
    heading("An hour of one service", &["aligned", "from half past", "up to now"].map(String::from));
    for options in ["--format=table", "--tree", "--format=flamegraph"] {
        row(&format!("one service {options}"), &spans, |span| span.query(&format!("--unit=s0 {options}")));
    }

    let lengths = [hours * HOUR_S / 10, hours * HOUR_S];
    let spans = lengths.map(|length| Input::History(daemon, end - length..end));
    heading(
        &format!("All {services} services"),
        &lengths.map(|length| format!("{:.1} hours", length as f64 / 3600.0)),
    );
    commands::of_any_input(&spans, "<module>");
    commands::of_history(&spans, "service0");
    let table = stdout(daemon.query().args([&format!("--since={}h", hours + 24), "--limit=1"]));
    println!("\n{}", table.lines().take(2).collect::<Vec<_>>().join("; "));
}
