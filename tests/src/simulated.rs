//! Windows of simulated hosts, with the stacks of five real programs.

use std::collections::HashMap;
use std::ops::Range;

use profiler_history::{History, Importer, Limits, Uptime};
use profiler_report::{Coverage, Frame, FrameId, Function, Kind, Profile, StackId, Thread, Weight, input};

use crate::{Interpreter, record};

pub const SECOND: i64 = 1_000_000_000;
const THREADS: u64 = 4;
const PERIOD_NS: u64 = SECOND as u64 / 97;

/// The same numbers each time.
pub fn random() -> impl FnMut() -> u64 {
    let mut state = 97u64;
    move || {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        state >> 33
    }
}

/// A recording, and the stack of each of its samples.
pub struct Program {
    profile: Profile,
    calls: Vec<(StackId, FrameId)>,
    samples: Vec<StackId>,
}

pub fn programs(seconds: &str) -> Vec<Program> {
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
pub fn window(
    programs: &[Program],
    services: Range<usize>,
    busy_cpus: usize,
    start_unix_ns: i64,
    random: &mut impl FnMut() -> u64,
) -> Profile {
    let coverage = Coverage {
        start_unix_ns,
        end_unix_ns: start_unix_ns + 5 * SECOND,
        period_ns: PERIOD_NS,
        ..Coverage::default()
    };
    let mut window = Profile::covering(coverage);
    for (service, program) in services.clone().map(|service| (service, &programs[service % programs.len()])) {
        let (mut stacks, mut frames) = (vec![None; program.calls.len() + 1], HashMap::new());
        stacks[0] = Some(StackId::EMPTY);
        let threads: Vec<_> = (0..THREADS as u32)
            .map(|tid| {
                let labels = [("unit".into(), format!("s{service}.service"))].into();
                window.add_thread(Thread { pid: service as u32 + 1, tid, labels, ..Thread::default() })
            })
            .collect();
        for _ in 0..busy_cpus * 97 * 5 / services.len() {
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

/// Each sample is a thread, the names of its stack from the root, and a count. A name in brackets is a marker.
pub fn window_of(second: i64, period_ns: u64, samples: &[(&Thread, Vec<&str>, u64)]) -> Profile {
    let (start_unix_ns, end_unix_ns) = (second * SECOND, (second + 5) * SECOND);
    let mut window =
        Profile::covering(Coverage { start_unix_ns, end_unix_ns, period_ns, ..Coverage::default() });
    for (thread, names, samples) in samples {
        let stack = names.iter().fold(StackId::EMPTY, |caller, name| {
            let kind = if name.starts_with('[') { Kind::Marker } else { Kind::Python }.into();
            let function =
                Function { name: name.to_string(), file: "a.py".into(), kind, ..Function::default() };
            let function = window.add_function(function);
            let frame =
                window.add_frame(Frame { function, file: String::new(), line: 1 + *samples as u32 % 2 });
            window.add_call(caller, frame)
        });
        let thread = window.add_thread((*thread).clone());
        window.add_samples(thread, stack, Weight { samples: *samples, ns: samples * period_ns });
    }
    window
}

/// Writes the history of a host that was up until now, so that windows over a day old are left as sums.
pub fn write_history(folder: &str, windows: impl IntoIterator<Item = Profile>) {
    let limits = Limits { retention_ns: u64::MAX, disk_bytes: 1 << 30, definition_bytes: 128 << 20 };
    let mut history = Importer::from(
        History::open(folder.as_ref(), limits, &Uptime { boot_id: folder.into(), ns: now_s() * SECOND })
            .unwrap(),
    );
    windows.into_iter().for_each(|window| history.import(&window, window.coverage.end_unix_ns).unwrap());
    history.close().unwrap();
    (0..30).for_each(|_| history.tidy(now_s() * SECOND).unwrap());
}

pub fn now_s() -> i64 {
    std::time::UNIX_EPOCH.elapsed().unwrap().as_secs() as i64
}

pub fn date(second: i64) -> String {
    humantime::format_rfc3339_seconds(std::time::UNIX_EPOCH + std::time::Duration::from_secs(second as u64))
        .to_string()
}
