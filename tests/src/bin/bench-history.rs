//! bench-history [HOURS]: the store on a simulated busy host, with the stacks of five real programs.

use std::process::Command;
use std::time::Instant;

use profiler_history::{History, Importer, Limits, Uptime};
use profiler_tests::simulated::{SECOND, programs, random, window};
use profiler_tests::{Background, Daemon, Scratch, Source, stdout};

const DAY: i64 = 86_400 * SECOND;
const SERVICES: usize = 50;
const BUSY_CPUS: usize = 16;

fn main() {
    let hours: i64 = std::env::args().nth(1).map_or(24, |hours| hours.parse().expect("a number of hours"));
    let (programs, span_ns) = (programs("4"), hours * DAY / 24);
    let scratch = Scratch::default();
    let limits = Limits { retention_ns: 7 * DAY as u64, disk_bytes: 1 << 30, definition_bytes: 128 << 20 };
    let open = || {
        History::open(scratch.path("").as_ref(), limits, &Uptime { boot_id: "simulated".into(), ns: 0 })
            .unwrap()
    };
    let now_ns = std::time::UNIX_EPOCH.elapsed().unwrap().as_secs() as i64 / 5 * 5 * SECOND;
    let mut random = random();

    let (mut history, mut writing, mut samples) = (Importer::from(open()), std::time::Duration::ZERO, 0);
    std::thread::scope(|scope| {
        let (made, windows) = std::sync::mpsc::sync_channel(2);
        scope.spawn(|| {
            let made = made;
            (0..span_ns).step_by(5 * SECOND as usize).for_each(|ns| {
                made.send((ns, window(&programs, 0..SERVICES, BUSY_CPUS, now_ns - span_ns + ns, &mut random)))
                    .unwrap()
            });
        });
        for (uptime_ns, window) in windows {
            let (window, threads) = history.window_of(&window);
            let start = Instant::now();
            history.append(&window, &threads, uptime_ns).and_then(|()| history.tidy(uptime_ns)).unwrap();
            (writing, samples) = (writing + start.elapsed(), samples + window.samples());
        }
    });
    history.close().and_then(|()| history.tidy(span_ns)).unwrap();
    let whole_bytes = history.bytes() as f64;
    println!(
        "{hours} hours: {samples} samples in {:.0} MiB, {:.2} bytes and {:.2} µs of writing a sample",
        whole_bytes / 1048576.0,
        whole_bytes / samples as f64,
        writing.as_secs_f64() * 1e6 / samples as f64
    );
    drop(history);

    let idle = Background::spawn(Command::new("sleep").arg("600"));
    let daemon = Daemon::on(&idle.pid(), &["--data-dir", &scratch.path("")]);
    for (what, options) in [
        ("an hour of one service", &["--since=150m", "--until=90m", "--unit=s0"][..]),
        ("all of it", &["--since=24h"]),
    ] {
        let mut times = [(); 5].map(|()| {
            let start = Instant::now();
            (stdout(daemon.query().args(options)), start.elapsed())
        });
        times.sort_by_key(|(_, time)| *time);
        println!("{what}: {:.0?} (median of 5) for {}", times[2].1, times[2].0.lines().next().unwrap());
    }
    let status = std::fs::read_to_string(format!("/proc/{}/status", daemon.process.pid())).unwrap();
    println!("the daemon's peak: {}", status.lines().find(|line| line.starts_with("VmHWM")).unwrap());
    drop(daemon);

    let mut history = open();
    (0..200).for_each(|_| history.tidy(span_ns + 2 * DAY).unwrap());
    let summed_bytes = history.bytes() as f64;
    println!(
        "as sums: {:.0} MiB, {:.2} bytes a sample",
        summed_bytes / 1048576.0,
        summed_bytes / samples as f64
    );
    println!(
        "so a week, of one such day and six as sums: {:.0} MiB",
        (whole_bytes + 6.0 * summed_bytes) * 24.0 / hours as f64 / 1048576.0
    );
}
