//! Windows of simulated hosts, with the stacks of five real programs.

use std::collections::HashMap;
use std::ops::Range;

use profiler_history::{History, Importer, Limits, Uptime, distinct_label};
use profiler_model::{Interner, SampleType, SampleTypes, ThreadLabel, Window};
use profiler_report::{
    Coverage, Frame, FrameId, FrameRef, Function, Kind, Profile, StackId, Thread, Weight, input,
};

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

impl Program {
    pub fn record(command: &[String]) -> Self {
        let profile = input::read(&std::fs::read(&record(command).file).unwrap(), None).unwrap();
        let samples: Vec<_> = profile
            .samples()
            .flat_map(|(_, stack, weight)| (0..weight.samples).map(move |_| stack))
            .collect();
        println!("  {} samples of {} distinct stacks", samples.len(), profile.samples().count());
        Self { calls: profile.stacks().map(|(_, caller, frame)| (caller, frame)).collect(), samples, profile }
    }

    /// A frame, as one service has it.
    fn frame_of(&self, service: usize, id: FrameId) -> (Function, String, u32) {
        let (function, frame) = (self.profile.function_of(id), self.profile.frame(id));
        (
            Function { module: format!("{}{service}", function.module), ..function.into() },
            frame.file.into(),
            frame.line,
        )
    }

    /// A recording of `generated_code.py`, replayed with new names for what it generated until it has that many samples.
    pub fn generated(&self, samples: u64) -> Profile {
        let (source, mut profile) = (&self.profile, Profile::covering(self.profile.coverage.clone()));
        let (length_ns, mut left) = (source.coverage.end_unix_ns - source.coverage.start_unix_ns, samples);
        for round in 0.. {
            let (mut copies, later_ns) = (Copies::default(), round * length_ns);
            for (thread, stack, weight) in source.samples() {
                let stack = copies.stack(self, stack, &mut profile, |profile, id| {
                    let (mut function, line) =
                        (Function::from(source.function_of(id)), source.frame(id).line);
                    if function.file.starts_with("<gen ") {
                        function.name = function.name.replacen('g', &format!("g{round}x"), 1);
                        function.file = function.file.replacen(' ', &format!(" {round}x"), 1);
                    }
                    let function = profile.add_function(function);
                    profile.add_frame_ref(FrameRef { function, line, ..source.frame(id) })
                });
                let mut thread = source.thread(thread).clone();
                (thread.start_unix_ns, thread.end_unix_ns) =
                    (thread.start_unix_ns + later_ns, thread.end_unix_ns + later_ns);
                let (thread, count) = (profile.add_thread(thread), weight.samples.min(left));
                profile.add_samples(thread, stack, Weight::of_ticks(count, source.coverage.period_ns));
                left -= count;
                if left == 0 {
                    profile.coverage.end_unix_ns += later_ns;
                    return profile;
                }
            }
        }
        unreachable!()
    }
}

pub fn programs(seconds: &str) -> Vec<Program> {
    let python = || Interpreter::debian().with("PYTHONPATH", xtask::tools::python_packages("wheels"));
    let wheels = ["mypy", "pandas", "lxml", "numpy"].map(|name| python().run("wheels.py", &[name, seconds]));
    let commands = wheels.into_iter().chain([Interpreter::debian().run("highlight.py", &[seconds])]);
    commands.map(|command| Program::record(&command)).collect()
}

trait CallTree {
    fn call(&mut self, caller: StackId, frame: FrameId) -> StackId;
}

impl CallTree for Profile {
    fn call(&mut self, caller: StackId, frame: FrameId) -> StackId {
        self.add_call(caller, frame)
    }
}

impl CallTree for Interner {
    fn call(&mut self, caller: StackId, frame: FrameId) -> StackId {
        Interner::call(self, caller, frame)
    }
}

/// What a program's stacks and frames have become in one tree.
#[derive(Default)]
struct Copies {
    stacks: Vec<StackId>,
    frames: HashMap<FrameId, FrameId>,
}

impl Copies {
    fn stack<Tree: CallTree>(
        &mut self,
        program: &Program,
        mut stack: StackId,
        tree: &mut Tree,
        copy_frame: impl Fn(&mut Tree, FrameId) -> FrameId,
    ) -> StackId {
        self.stacks.resize(program.calls.len() + 1, StackId::EMPTY);
        let mut path = Vec::new();
        while stack != StackId::EMPTY && self.stacks[stack.index()] == StackId::EMPTY {
            path.push(stack);
            stack = program.calls[stack.index() - 1].0;
        }
        path.into_iter().rfold(self.stacks[stack.index()], |caller, stack| {
            let id = program.calls[stack.index() - 1].1;
            let frame = *self.frames.entry(id).or_insert_with(|| copy_frame(tree, id));
            self.stacks[stack.index()] = tree.call(caller, frame);
            self.stacks[stack.index()]
        })
    }
}

fn thread_of(service: usize, tid: u32) -> Thread {
    let labels = [("unit".into(), format!("s{service}.service"))].into();
    Thread { pid: service as u32 + 1, tid, labels, ..Thread::default() }
}

/// Gives the windows that [`window`] would, as a pipeline does, and far more quickly.
pub struct Host<'a> {
    programs: &'a [Program],
    busy_cpus: usize,
    interner: Interner,
    services: Vec<(Copies, [ThreadLabel; THREADS as usize])>,
}

impl<'a> Host<'a> {
    pub fn new(programs: &'a [Program], services: usize, busy_cpus: usize) -> Self {
        let services =
            (0..services).map(|_| (Copies::default(), std::array::from_fn(|_| distinct_label()))).collect();
        Self { programs, busy_cpus, interner: Interner::default(), services }
    }

    /// With its threads, in its order.
    pub fn window(&mut self, start_unix_ns: i64, random: &mut impl FnMut() -> u64) -> (Window, Vec<Thread>) {
        let (span, definitions) =
            (start_unix_ns..start_unix_ns + 5 * SECOND, self.interner.definitions().clone());
        let (mut window, mut threads) =
            (Window::new(span, PERIOD_NS, SampleTypes::CPU, definitions), Vec::new());
        let samples = self.busy_cpus * 97 * 5 / self.services.len();
        for (service, (copies, labels)) in self.services.iter_mut().enumerate() {
            let program = &self.programs[service % self.programs.len()];
            for _ in 0..samples {
                let stack = program.samples[random() as usize % program.samples.len()];
                let stack = copies.stack(program, stack, &mut self.interner, |interner, id| {
                    let (function, file, line) = program.frame_of(service, id);
                    let function = interner.function(&function.into());
                    interner.frame(Frame { function, file, line })
                });
                let tid = random() % THREADS;
                window.add(
                    &labels[tid as usize],
                    stack,
                    SampleType::Cpu,
                    Weight { samples: 1, ns: PERIOD_NS },
                );
                if window.threads().len() > threads.len() {
                    threads.push(Thread {
                        process_name: format!("service{service}"),
                        ..thread_of(service, tid as u32)
                    });
                }
            }
        }
        (window, threads)
    }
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
        let mut copies = Copies::default();
        let threads: Vec<_> =
            (0..THREADS as u32).map(|tid| window.add_thread(thread_of(service, tid))).collect();
        for _ in 0..busy_cpus * 97 * 5 / services.len() {
            let stack = program.samples[random() as usize % program.samples.len()];
            let leaf = copies.stack(program, stack, &mut window, |window, id| {
                let (function, file, line) = program.frame_of(service, id);
                let function = window.add_function(function);
                window.add_frame(Frame { function, file, line })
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
