//! Real requests to real workers. This program is its own worker, as `profilerd` is.

use std::cell::Cell;
use std::fs::{self, File, Permissions};
use std::io::{BufRead, BufReader};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixDatagram;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use libtest_mimic::{Arguments, Trial};
use object::{Object, ObjectSymbol};
use profiler_common::record::PythonEntry;
use profiler_common::walk::WalkEnd;
use profiler_inspect::runtimes;
use profiler_inspect::worker::{self, Companion, Worker};
use profiler_model::inspection::{CodeToName, Facts, Failure, ProbeSpec, ReadCode, Reply, Request};
use profiler_model::record::RawSample;
use profiler_model::runtime::{Attach, LoadedBuild};
use profiler_model::{BinaryId, FileOffset};
use rustix::process::{Pid, Signal, kill_process};
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};
use xtask::shell::run;

const TRY_SANDBOX: &str = "--try-sandbox";

macro_rules! trials {
    ($($test:ident,)*) => {
        vec![$(Trial::test(stringify!($test), || { $test(); Ok(()) })),*]
    };
}

fn main() {
    match std::env::args().nth(1).as_deref() {
        Some(worker::ARGUMENT) => return worker::serve().unwrap(),
        Some(TRY_SANDBOX) => return try_sandbox(),
        _ => {}
    }
    let trials = trials![
        a_confined_worker_reads_this_program,
        names_come_with_lines_whoever_may_open_the_file,
        the_sandbox_refuses_sockets_new_files_and_programs,
        a_worker_goes_on_without_the_layers_that_are_refused,
        only_bad_contents_are_malformed,
        a_stopped_worker_is_stalled_and_replaced,
        a_worker_that_dies_is_given_the_file_once_more,
        a_blocked_python_is_walked_and_named,
    ];
    libtest_mimic::run(&Arguments::from_args(), trials).exit();
}

fn ask(worker: &mut Worker, request: Request, path: impl AsRef<Path>) -> Result<Reply, Failure> {
    worker.call(&request, Some(File::open(path).unwrap()), |_| None)
}

fn facts(worker: &mut Worker, path: impl AsRef<Path>) -> Facts {
    match ask(worker, Request::Inspect, path) {
        Ok(Reply::Facts(facts)) => facts,
        other => panic!("{other:?}"),
    }
}

fn offset_of(worker: &mut Worker, path: &Path, symbol: &str) -> FileOffset {
    let bytes = fs::read(path).unwrap();
    let elf = object::read::elf::ElfFile64::<object::LittleEndian>::parse(&*bytes).unwrap();
    facts(worker, path).segments.file_offset(elf.symbol_by_name(symbol).unwrap().address()).unwrap()
}

fn name_request(offset: FileOffset) -> Request {
    Request::NameOffsets { binary: BinaryId(1), module: "m".into(), offsets: vec![offset] }
}

/// Each site's innermost function and line.
fn named(reply: Result<Reply, Failure>) -> Vec<(String, u32)> {
    let Ok(Reply::Names(names)) = reply else { panic!("{reply:?}") };
    let frames = names.sites.iter().map(|site| site.last().unwrap());
    frames.map(|frame| (names.functions[frame.function].name.clone(), frame.line)).collect()
}

/// This thread's only child.
fn own_child() -> Pid {
    let own = rustix::thread::gettid().as_raw_pid();
    let children = fs::read_to_string(format!("/proc/self/task/{own}/children")).unwrap();
    Pid::from_raw(children.trim().parse().unwrap()).unwrap()
}

/// `twice` is at its line 2.
fn c_program(folder: &Path) -> PathBuf {
    let (source, program) = (folder.join("m.c"), folder.join("m"));
    fs::write(&source, "\nint twice(int n) { return 2 * n; }\nint main(int n) { return twice(n); }\n")
        .unwrap();
    run(Command::new("gcc").args(["-g", "-o"]).args([&program, &source])).unwrap();
    program
}

fn a_confined_worker_reads_this_program() {
    let (mut worker, own) = (Worker::default(), std::env::current_exe().unwrap());
    let main = offset_of(&mut worker, &own, "main");
    let status = fs::read_to_string(format!("/proc/{}/status", own_child().as_raw_pid())).unwrap();
    for line in ["Name:\tprofilerd-parse", "CapPrm:\t0000000000000000", "NoNewPrivs:\t1", "Seccomp:\t2"] {
        assert!(status.contains(line), "{status}");
    }
    let Ok(Reply::Rows(rows)) = ask(&mut worker, Request::CompileTable, &own) else { panic!("no table") };
    assert!(rows.len() > 1000 && rows.is_sorted_by_key(|row| row.file_offset));
    assert_eq!(named(ask(&mut worker, name_request(main), &own))[0].0, "main");
}

fn names_come_with_lines_whoever_may_open_the_file() {
    let folder = tempfile::tempdir().unwrap();
    let program = c_program(folder.path());
    for mode in [0o755, 0o700] {
        fs::set_permissions(&program, Permissions::from_mode(mode)).unwrap();
        let mut worker = Worker::default();
        let request = name_request(offset_of(&mut worker, &program, "twice"));
        assert_eq!(named(ask(&mut worker, request, &program)), [("twice".into(), 2)]);
        let mappings = fs::read_to_string(format!("/proc/{}/maps", own_child().as_raw_pid())).unwrap();
        assert!(mode == 0o700 || !mappings.contains("/memfd:"), "a file that anyone may read was copied");

        let spec = ProbeSpec { matches: vec!["twice".into()], ..ProbeSpec::default() };
        let plan = ask(&mut worker, Request::PlanProbes { module: "m".into(), spec }, &program);
        let Ok(Reply::Plan(plan)) = plan else { panic!("{plan:?}") };
        assert_eq!(
            Vec::from_iter(plan.sites.iter().map(|site| site.offset)),
            [offset_of(&mut worker, &program, "twice")]
        );
    }
}

/// In a folder where anyone may write.
fn try_sandbox() {
    worker::confine().unwrap();
    let errors = [
        UnixDatagram::unbound().err(),
        File::create("new").err(),
        fs::create_dir("folder").err(),
        fs::read_dir(".").err(),
        Command::new("/bin/true").status().err(),
    ];
    assert_eq!(errors.map(|error| error?.raw_os_error()), [Some(libc::EPERM); 5]);
    // This is how a worker says that it has run out of memory.
    std::process::abort();
}

fn the_sandbox_refuses_sockets_new_files_and_programs() {
    let folder = tempfile::tempdir().unwrap();
    fs::set_permissions(&folder, Permissions::from_mode(0o777)).unwrap();
    let status = Command::new("/proc/self/exe").arg(TRY_SANDBOX).current_dir(&folder).status().unwrap();
    assert_eq!(status.signal(), Some(libc::SIGABRT));
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 0);
}

/// As under the `@system-service` of systemd 252. The filter is one thread's, and its children's.
fn a_worker_goes_on_without_the_layers_that_are_refused() {
    let filtered = std::thread::spawn(|| {
        let refused =
            [libc::SYS_seccomp, libc::SYS_landlock_create_ruleset, libc::SYS_landlock_restrict_self];
        let (refuse, arch) =
            (SeccompAction::Errno(libc::EPERM as u32), std::env::consts::ARCH.try_into().unwrap());
        let filter = SeccompFilter::new(
            refused.map(|call| (call, Vec::new())).into(),
            SeccompAction::Allow,
            refuse,
            arch,
        );
        seccompiler::apply_filter(&BpfProgram::try_from(filter.unwrap()).unwrap()).unwrap();
        a_confined_worker_reads_this_program();
        the_sandbox_refuses_sockets_new_files_and_programs();
    });
    filtered.join().unwrap();
}

fn only_bad_contents_are_malformed() {
    let (mut worker, folder) = (Worker::default(), tempfile::tempdir().unwrap());
    let program = c_program(folder.path());
    let refusal = ask(&mut worker, Request::Inspect, folder.path().join("m.c"));
    assert!(
        matches!(&refusal, Err(Failure::Malformed(cause)) if cause.contains("not a well-formed")),
        "{refusal:?}"
    );

    let twice = offset_of(&mut worker, &program, "twice");
    for request in [Request::Inspect, Request::CompileTable, name_request(twice)] {
        let unreadable = File::options().write(true).open(&program).unwrap();
        let failure = worker.call(&request, Some(unreadable), |_| None);
        assert!(matches!(failure, Err(Failure::Unavailable(_))), "{failure:?}");
    }
    // Names that lack a debug file which could not be read are neither given nor kept.
    let debug_file = |_| File::options().write(true).open(&program).ok();
    let failure = worker.call(&name_request(twice), File::open(&program).ok(), debug_file);
    assert!(matches!(failure, Err(Failure::Unavailable(_))), "{failure:?}");
    assert_eq!(named(ask(&mut worker, name_request(twice), &program)), [("twice".into(), 2)]);
}

fn a_stopped_worker_is_stalled_and_replaced() {
    // The second request is too large for the socket's buffer.
    let large =
        Request::NameOffsets { binary: BinaryId(1), module: "m".repeat(4 << 20), offsets: Vec::new() };
    std::thread::scope(|threads| {
        for request in [Request::Inspect, large] {
            threads.spawn(|| {
                let mut worker = Worker::default();
                facts(&mut worker, "/bin/true");
                let stopped = own_child();
                kill_process(stopped, Signal::STOP).unwrap();
                let failure = ask(&mut worker, request, "/bin/true");
                assert!(matches!(failure, Err(Failure::Stalled)), "{failure:?}");
                worker.reap();
                assert!(!facts(&mut worker, "/bin/true").segments.0.is_empty());
                assert_ne!(own_child(), stopped);
            });
        }
    });
}

fn a_worker_that_dies_is_given_the_file_once_more() {
    let (mut worker, folder) = (Worker::default(), tempfile::tempdir().unwrap());
    let program = c_program(folder.path());
    let request = name_request(offset_of(&mut worker, &program, "twice"));
    let mut call_with_deaths = |deaths: u32| {
        let deaths = Cell::new(deaths);
        worker.call(&request, File::open(&program).ok(), |_: Companion| {
            let open =
                fs::read_dir("/proc/self/fd").unwrap().filter_map(|fd| fs::read_link(fd.ok()?.path()).ok());
            assert!(!Vec::from_iter(open).contains(&program), "a file that has been sent is still open");
            if deaths.replace(deaths.get().saturating_sub(1)) > 0 {
                kill_process(own_child(), Signal::KILL).unwrap();
            }
            None
        })
    };
    assert!(matches!(call_with_deaths(2), Err(Failure::Died(_))));
    assert_eq!(named(call_with_deaths(1)), [("twice".into(), 2)]);
}

/// It ends when its standard input is closed.
struct Target(Child);

impl Drop for Target {
    fn drop(&mut self) {
        let _ = self.0.wait();
    }
}

fn a_blocked_python_is_walked_and_named() {
    let folder = tempfile::tempdir().unwrap();
    let script = folder.path().join("app.py");
    let source = "import ctypes, os, threading
def wait():
    evaluator = ctypes.addressof(ctypes.c_char.in_dll(ctypes.pythonapi, '_PyEval_EvalFrameDefault'))
    print(threading.get_ident(), id(wait.__code__), evaluator, flush=True) or os.read(0, 1)
wait()
";
    fs::write(&script, source).unwrap();
    let python = xtask::tools::python_home("3.12").join("bin/python3");
    let mut target = Target(
        Command::new(&python).arg(&script).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap(),
    );
    let said = BufReader::new(target.0.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    let numbers: Vec<u64> = said.split(' ').map(|number| number.parse().unwrap()).collect();
    let [thread_pointer, code, evaluator] = numbers[..] else { panic!("{said}") };
    let in_proc = |name| format!("/proc/{}/{name}", target.0.id());
    // Until it reads descriptor 0.
    while !fs::read_to_string(in_proc("syscall")).unwrap().starts_with(&format!("{} 0x0 ", libc::SYS_read)) {
        std::thread::yield_now();
    }

    let mut worker = Worker::default();
    let build = facts(&mut worker, &python).builds.remove(0);
    let runtime = build.runtime;
    let line =
        profiler_model::inspection::CommandLine { runtime, bytes: fs::read(in_proc("cmdline")).unwrap() };
    let scripts = worker.call(
        &Request::NameScripts(vec![profiler_model::inspection::ProcessText::CommandLine(line)]),
        None,
        |_| None,
    );
    let script = profiler_model::inspection::Script::Named(script.to_str().unwrap().into());
    assert!(matches!(scripts, Ok(Reply::Scripts(names)) if names == [script]));
    let loaded = LoadedBuild { bias: evaluator - build.landmark, build };
    let Attach::Done(instance) = runtimes()[usize::from(runtime.0)].attach(&[loaded]) else {
        panic!("not attached")
    };

    let sample = RawSample { wait: None, header: bytemuck::zeroed(), words: Vec::new() };
    let request =
        Request::WalkThreads { instances: vec![*instance.clone()], threads: vec![(sample, thread_pointer)] };
    let Ok(Reply::Samples(samples, parts)) = ask(&mut worker, request, in_proc("mem")) else {
        panic!("not walked")
    };
    assert_eq!(samples[0].header.python_outcome, WalkEnd::Root as u32);
    let codes = samples[0].interpreted().iter().filter(|entry| entry.code != 0).map(|entry| CodeToName {
        parts: parts
            .iter()
            .filter(|part| part.header.code == entry.code)
            .map(|part| part.clone().into())
            .collect(),
        instructions: vec![Some(entry.instruction())],
    });
    let names = worker.call(&Request::NameCode { runtime, codes: codes.collect() }, None, |_| None);
    assert_eq!(named(names), [("wait".into(), 4), ("<module>".into(), 5)]);

    let entries =
        [(code, 0), (code, 1 << 32), (evaluator, 0)].map(|(code, position)| PythonEntry { code, position });
    let request = Request::ReadCode { instance, salt: 1, entries: entries.into() };
    let Ok(Reply::Code(codes, parts)) = ask(&mut worker, request, in_proc("mem")) else { panic!("not read") };
    let id = profiler_model::CodeId(parts[0].header.code);
    assert_eq!(
        codes,
        [ReadCode::Code { id, is_settled: true, function: None }, ReadCode::Unknown, ReadCode::Garbage]
    );
    assert_eq!((parts.len(), &parts[0].bytes[..]), (3, &b"wait"[..]));
}
