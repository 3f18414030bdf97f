//! bench-history [HOURS]: the store on a simulated busy host, with the stacks of five real programs.

use std::collections::HashMap;
use std::process::Command;
use std::time::Instant;

use profiler_history::{History, Limits, Uptime};
use profiler_report::input;
use profiler_report::{Coverage, Frame, FrameId, Function, Profile, StackId, Thread, Weight};
use profiler_tests::{Background, Daemon, Interpreter, Scratch, Source, record, stdout};

const SECOND: i64 = 1_000_000_000;
const DAY: i64 = 86_400 * SECOND;
const SERVICES: usize = 50;
const THREADS: u64 = 4;
const WINDOW_SAMPLES: usize = 16 * 97 * 5;
const PERIOD_NS: u64 = SECOND as u64 / 97;

/// A recording, and the stack of each of its samples.
struct Program {
    profile: Profile,
    calls: Vec<(StackId, FrameId)>,
    samples: Vec<StackId>,
}

fn programs(seconds: &str) -> Vec<Program> {
    let python = || Interpreter::debian().with("PYTHONPATH", xtask::tools::python_packages("wheels"));
    let wheels = ["mypy", "pandas", "lxml", "numpy"].map(|name| python().run("wheels.py", &[name, seconds]));
    let commands = wheels.into_iter().chain([Interpreter::debian().run("highlight.py", &[seconds])]);
    let programs = commands.map(|command| {
        let profile = input::read(&std::fs::read(&record(&command).file).unwrap(), None).unwrap();
        let samples: Vec<_> = profile
            .samples()
            .flat_map(|(_, stack, weight)| (0..weight.samples).map(move |_| stack))
            .collect();
        println!("  {} samples of {} distinct stacks", samples.len(), profile.samples().count());
        Program {
            calls: profile.stacks().map(|(_, caller, frame)| (caller, frame)).collect(),
            samples,
            profile,
        }
    });
    programs.collect()
}

/// Each service replays one program, under names of its own, so that no two share a stack.
fn window(programs: &[Program], start_unix_ns: i64, random: &mut impl FnMut() -> u64) -> Profile {
    let coverage = Coverage {
        start_unix_ns,
        end_unix_ns: start_unix_ns + 5 * SECOND,
        period_ns: PERIOD_NS,
        ..Coverage::default()
    };
    let mut window = Profile::covering(coverage);
    for (service, program) in programs.iter().cycle().take(SERVICES).enumerate() {
        let (mut stacks, mut frames) = (vec![None; program.calls.len() + 1], HashMap::new());
        stacks[0] = Some(StackId::EMPTY);
        let threads: Vec<_> = (0..THREADS as u32)
            .map(|tid| {
                let labels = [("unit".into(), format!("s{service}.service"))].into();
                window.add_thread(Thread { pid: service as u32 + 1, tid, labels, ..Thread::default() })
            })
            .collect();
        for _ in 0..WINDOW_SAMPLES / SERVICES {
            let (mut stack, mut path) =
                (program.samples[random() as usize % program.samples.len()], Vec::new());
            while stacks[stack.index()].is_none() {
                path.push(stack);
                stack = program.calls[stack.index() - 1].0;
            }
            let leaf = path.into_iter().rev().fold(stacks[stack.index()].unwrap(), |caller, stack| {
                let id = program.calls[stack.index() - 1].1;
                let frame = *frames.entry(id).or_insert_with(|| {
                    let function = program.profile.function_of(id);
                    let function = window.add_function(Function {
                        module: format!("{}{service}", function.module),
                        ..function.clone()
                    });
                    window.add_frame(Frame { function, ..program.profile.frame(id).clone() })
                });
                *stacks[stack.index()].insert(window.add_call(caller, frame))
            });
            window.add_samples(
                threads[(random() % THREADS) as usize],
                leaf,
                Weight { samples: 1, ns: PERIOD_NS },
            );
        }
    }
    window
}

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
    let mut state = 97u64;
    let mut random = || {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        state >> 33
    };

    let (mut history, mut writing, mut samples) = (open(), std::time::Duration::ZERO, 0);
    std::thread::scope(|scope| {
        let (made, windows) = std::sync::mpsc::sync_channel(2);
        scope.spawn(|| {
            let made = made;
            (0..span_ns).step_by(5 * SECOND as usize).for_each(|ns| {
                made.send((ns, window(&programs, now_ns - span_ns + ns, &mut random))).unwrap()
            });
        });
        for (uptime_ns, window) in windows {
            let start = Instant::now();
            history.append(&window, uptime_ns).and_then(|()| history.tidy(uptime_ns)).unwrap();
            (writing, samples) = (writing + start.elapsed(), samples + window.total().samples);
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
