//! Each prints one table.

use std::process::Command;
use std::time::{Duration, Instant};

use profiler_tests::{Daemon, Scratch, profctl, stdout, wait_until};

use crate::meter::{Cost, Steady, WINDOW, steady};
use crate::peers;
use crate::targets::{chain, crowd, python as in_python, spawn};

const SECOND: Duration = Duration::from_secs(1);

pub(crate) fn cpus() -> usize {
    std::thread::available_parallelism().unwrap().get()
}

pub(crate) fn ours(pid: &str, hz: u32) -> Steady {
    steady(&Daemon::on(pid, &[&format!("--frequency={hz}")]), SECOND + WINDOW, WINDOW)
}

pub(crate) fn cells(steady: &Steady) -> String {
    let Cost { user, bpf } = steady.cost;
    format!("{bpf:.1} + {user:.1} = {:.1} | {:.1}%", user + bpf, steady.whole_percent)
}

pub(crate) fn heading(title: &str, columns: &[&str]) {
    println!("\n## {title}\n\n| {} |\n|{}", columns.join(" | "), "---|".repeat(columns.len()));
}

pub(crate) fn times(theirs: f64, ours: f64) -> String {
    format!("{theirs:.0} ({:.1}×)", theirs / ours)
}

/// The pauses that a thread sees while the program returns at once, since its process is not chosen.
pub(crate) fn floor() {
    let idle = spawn(&["sleep", "600"]);
    let _daemon = Daemon::on(&idle.pid(), &["--frequency=4999"]);
    let (mut pauses, start) = (Vec::with_capacity(100_000), Instant::now());
    let mut last = start;
    while last - start < 2 * SECOND {
        let now = Instant::now();
        let pause_us = (now - std::mem::replace(&mut last, now)).as_secs_f64() * 1e6;
        pauses.extend((pause_us > 1.0).then_some(pause_us));
    }
    pauses.sort_by(f64::total_cmp);
    println!(
        "\nThe timer interrupt, with a program that returns at once: {:.1} µs (median).",
        pauses[pauses.len() / 2]
    );
}

pub(crate) fn native() {
    let scratch = Scratch::default();
    let recursive = vec![scratch.compile("deep.c", "deep", &[]), "150".into(), "600".into()];
    let distinct = [30, 150, 500].map(|depth| (format!("{depth} distinct"), vec![chain(&scratch, depth)]));
    heading(
        "C without frame pointers, µs a sample",
        &["Stack", "BPF + daemon", "Whole", "lightswitch's BPF", "perf"],
    );
    for (name, command) in distinct.into_iter().chain([("150 recursive".into(), recursive)]) {
        let target = spawn(&command);
        let ours = ours(&target.pid(), 997);
        // It stops at 200 frames, and perf at 127 or at 8 KiB of stack.
        let lightswitch = (!name.starts_with("500")).then(|| peers::lightswitch(&target.pid())).flatten();
        let lightswitch = lightswitch.map_or("not run".into(), |bpf| times(bpf, ours.cost.bpf));
        let perf = times(peers::perf(&target.pid(), 997).total(), ours.cost.total());
        println!("| {name} | {} | {lightswitch} | {perf} |", cells(&ours));
    }
}

/// The default settings, over a PID namespace of a hundred processes.
pub(crate) fn host() {
    let waiting = [
        (50, "sleep 600".into()),
        (15, "bash -c 'sleep 600; :'".into()),
        (15, "/usr/bin/python3 -c 'import json, ssl, time; time.sleep(600)'".into()),
        (5, "perl -e 'sleep 600'".into()),
    ];
    let busy = (cpus(), in_python("3.13", &["unparse.py"]).join(" "));
    heading(
        "100 processes at 97 Hz",
        &["Host", "BPF + daemon, µs a second", "Of one core", "Of the machine", "Memory"],
    );
    for (name, busy) in
        [("idle", None), ("every core busy", Some(busy.clone())), ("the same, with libc's DWARF", Some(busy))]
    {
        // The tests install it, and few hosts have it.
        let hide_dwarf = if name.contains("DWARF") { "" } else { "mount -t tmpfs none /usr/lib/debug;" };
        let script = crowd(&waiting.iter().cloned().chain(busy).collect::<Vec<_>>());
        let daemon = Daemon::system_wide(&format!("{hide_dwarf} {script} sleep 2; exec \"$@\""), &[]);
        let used = steady(&daemon, 3 * WINDOW, if name == "idle" { 8 * WINDOW } else { 2 * WINDOW }).used;
        let (percent, megabytes) = ((used.bpf + used.cpu) / 1e4, daemon.footprint().0);
        println!(
            "| {name} | {:.0} + {:.0} | {percent:.3}% | {:.3}% | {megabytes:.0} MB |",
            used.bpf,
            used.cpu,
            percent / cpus() as f64
        );
    }
}

pub(crate) fn rate() {
    let many_cpus_hz = (256 * 97 / cpus()).min(profiler_proto::MAX_FREQUENCY_HZ as usize);
    let cases: [(&str, usize, &[&str], usize); 3] = [
        ("10 kHz, every core, 30 deep", cpus(), &["chain.py", "30"], 10_000),
        ("10 kHz, one core, 500 deep", 1, &["chain.py", "500"], 10_000),
        ("The rate of 256 CPUs, over 32 real processes", 32, &["unparse.py"], many_cpus_hz),
    ];
    heading(
        "High rates",
        &[
            "Case",
            "Samples a second",
            "Lost (at the start)",
            "Throttled",
            "BPF + daemon",
            "Whole",
            "The daemon's cores",
        ],
    );
    for (name, count, workload, hz) in cases {
        let targets =
            spawn(&["sh", "-c", &(crowd(&[(count, in_python("3.15", workload).join(" "))]) + "wait")]);
        std::thread::sleep(SECOND * (1 + count as u32 / 10));
        let steady = ours(&targets.pid(), hz as u32);
        let Steady { samples_a_second, lost, lost_before, throttled, used, .. } = steady;
        println!(
            "| {name} | {samples_a_second:.0} | {lost} ({lost_before}) | {throttled} | {} | {:.2} |",
            cells(&steady),
            used.cpu / 1e6
        );
    }
}

pub(crate) fn start() {
    let median = |run: &dyn Fn() -> Duration| {
        let mut times = [(); 5].map(|()| run());
        times.sort();
        times[2].as_secs_f64()
    };
    let record = median(&|| {
        let start = Instant::now();
        stdout(profctl().args(["record", "true"]));
        start.elapsed()
    });
    let libraries =
        std::path::Path::new(stdout(Command::new("rustc").arg("--print=sysroot")).trim()).join("lib");
    let sizes = std::fs::read_dir(libraries)
        .unwrap()
        .flatten()
        .map(|entry| (entry.metadata().unwrap().len(), entry.path()));
    let (bytes, largest) = sizes.max().unwrap();
    let table = median(&|| {
        let target = spawn(&[
            "/usr/bin/python3",
            "-c",
            &format!("import ctypes, time; time.sleep(1); ctypes.CDLL({largest:?}); time.sleep(60)"),
        ]);
        let daemon = Daemon::on(&target.pid(), &[]);
        let table_bytes = || daemon.status()["unwind_table_bytes"].as_u64().unwrap();
        let maps = || std::fs::read_to_string(format!("/proc/{}/maps", target.pid())).unwrap();
        wait_until("ctypes is mapped", || maps().contains("libffi"));
        std::thread::sleep(SECOND / 4);
        let before = table_bytes();
        wait_until("it is mapped", || maps().contains(largest.to_str().unwrap()));
        let start = Instant::now();
        // No library that it needs has a table of a megabyte.
        wait_until("its table is loaded", || table_bytes() > before + (1 << 20));
        start.elapsed()
    });
    heading("Starting", &["", "Seconds"]);
    println!("| `profctl record -- true` | {record:.2} |");
    println!(
        "| The unwind table of {} ({} MB) | {table:.2} |",
        largest.file_name().unwrap().display(),
        bytes / 1_000_000
    );
}

pub(crate) fn scaling() {
    let scratch = Scratch::default();
    let wander = scratch.compile("wander.c", "wander", &[]);
    type Crowd<'a> = &'a dyn Fn(usize) -> (usize, String);
    let cases: [(&str, usize, Crowd); 4] = [
        ("processes", 10, &|count| (count, format!("{wander} 1 1"))),
        ("threads", 10, &|count| (1, format!("{wander} {count} 1"))),
        ("distinct stacks", 1000, &|count| (1, format!("{wander} 1 {count}"))),
        ("frames", 500, &|count| (1, in_python("3.15", &["chain.py", &count.to_string()]).join(" "))),
    ];
    heading(
        "Ten times the work, µs a sample",
        &["Of", "BPF + daemon", "Whole", "Ten times as many", "Whole", "Growth"],
    );
    for (name, fewer, command) in cases {
        let [small, large] = [fewer, 10 * fewer].map(|count| {
            let targets = spawn(&["sh", "-c", &(crowd(&[command(count)]) + "wait")]);
            std::thread::sleep(SECOND);
            ours(&targets.pid(), 997)
        });
        println!(
            "| {fewer} {name} | {} | {} | {:.1}× |",
            cells(&small),
            cells(&large),
            large.cost.total() / small.cost.total()
        );
    }
}
