//! `profctl calls`.

use std::collections::{BTreeMap, HashSet};
use std::io::{BufRead, BufReader, Read, Write};
use std::process::{Command, Stdio};

use profiler_tests::{
    Background, Built, Counted, Daemon, Interpreter, Scratch, Steal, WITH_DWARF, WITHOUT_DWARF, assert_in,
    count_calls, failure, in_pairs, profctl, program, stdout, wait_until,
};
use rustix::process::Signal;
use xtask::tools::{python_packages, tool};

fn command(words: &[String]) -> Command {
    let mut command = Command::new(&words[0]);
    command.args(&words[1..]);
    command
}

fn compare_with_cprofile(builds: fn(&Scratch) -> Vec<Interpreter>) {
    let scratch = Scratch::default();
    in_pairs(builds(&scratch), |python| {
        let results = Scratch::default();
        let (theirs, ours) = (results.path("theirs"), results.path("ours.pstats"));
        let python = python.with("PYTHONHASHSEED", "0");
        stdout(&mut command(&python.run("counted.py", &[&theirs])));
        let counted =
            profctl().args(["calls", "-o", &ours, "--"]).args(python.run("counted.py", &[])).output();
        let notes = String::from_utf8(counted.unwrap().stderr).unwrap();
        // compare_stats.py sees to it that these are only about builtins.
        let is_of_builtins = |line: &str| line.contains("builtin") || line.contains("inlines it");
        assert!(
            notes.lines().filter(|line| !is_of_builtins(line)).eq(["Counted until the target exited."]),
            "{notes}"
        );
        let agreeing = stdout(&mut command(&python.run("compare_stats.py", &[&theirs, &ours])));
        assert_in("the functions compared", agreeing.trim().parse().unwrap(), 25.0..);
    });
}

#[test]
fn every_cpython_agrees_with_cprofile() {
    compare_with_cprofile(Interpreter::some_builds);
}

#[test]
#[ignore = "slow"]
fn every_build_agrees_with_cprofile() {
    compare_with_cprofile(Interpreter::builds);
}

#[test]
fn counts_are_the_same_while_cprofile_runs_too() {
    in_pairs(Interpreter::versions(), |python| {
        let scratch = Scratch::default();
        let counted =
            count_calls(&["--match=counted.*"], &python.run("counted.py", &[&scratch.path("theirs")]));
        counted.assert_exactly("recurse", 501 + 600, 201);
        counted.assert_exactly("key", 500, 500);
    });
}

#[test]
fn threads_and_children_are_counted_from_their_first_call() {
    in_pairs(Interpreter::versions(), |python| {
        let counted = count_calls(&[], &python.run("crowd.py", &[]));
        let calls = counted.printed.lines().last().unwrap().parse().unwrap();
        counted.assert_exactly("called", calls, calls);
        counted.assert_exactly("caller", 6, 6);
        assert_eq!(counted.status, Some(3));
    });
}

fn with_greenlet(python: Interpreter) -> Interpreter {
    let packages = python_packages(&format!("greenlet-{}", python.version));
    python.with("PYTHONPATH", packages)
}

/// `folded` must have each call of `note` under the stack that ancestry.py printed for it, and no other.
fn assert_stacks_of_note(folded: &str, printed: &str) {
    let mut stacks = BTreeMap::<String, [u64; 2]>::new();
    printed
        .lines()
        .filter(|line| line.ends_with(";note"))
        .for_each(|stack| stacks.entry(stack.into()).or_default()[0] += 1);
    // The workload has functions of the same names.
    let is_builtin = |name: &str| {
        ["generator.", "coroutine.", "greenlet.", "Context."].iter().any(|class| name.starts_with(class))
    };
    let python: HashSet<&str> = printed.lines().flat_map(|stack| stack.split(';')).collect();
    for (stack, calls) in folded.lines().filter_map(|line| line.rsplit_once(' ')) {
        let mut names: Vec<&str> = stack
            .split(';')
            .skip(1)
            .filter(|name| !is_builtin(name))
            .filter_map(|name| name.rsplit('.').next())
            .collect();
        if names.last() == Some(&"note") {
            names.retain(|name| python.contains(name));
            stacks.entry(names.join(";")).or_default()[1] += calls.parse::<u64>().unwrap();
        }
    }
    assert!(stacks.len() > 500, "{printed}");
    let wrong: Vec<_> = stacks.iter().filter(|(_, [theirs, ours])| theirs != ours).take(5).collect();
    assert!(wrong.is_empty(), "{wrong:#?}");
}

fn count_stacks_of_note(python: Interpreter, options: &[&str]) {
    let command = with_greenlet(python).run("ancestry.py", &[]);
    let output =
        profctl().args(["calls", "--stacks"]).args(options).arg("--").args(command).output().unwrap();
    let [folded, printed] = [output.stdout, output.stderr].map(|text| String::from_utf8(text).unwrap());
    assert_stacks_of_note(&folded, &printed);
}

#[test]
fn each_call_has_the_stack_that_the_interpreter_sees() {
    in_pairs(Interpreter::versions(), |python| count_stacks_of_note(python, &[]));
}

#[test]
fn each_call_has_its_stack_while_native_functions_are_counted_too() {
    in_pairs([Interpreter::conda("3.12"), Interpreter::conda("3.14")], |python| {
        count_stacks_of_note(python, &["--match=ancestry.*", "--match=made_*", "--match=Py_FinalizeEx"])
    });
}

#[test]
fn calls_from_frames_that_are_older_than_the_probes_have_their_stacks() {
    in_pairs([Interpreter::conda("3.9"), Interpreter::conda("3.13")], |python| {
        let mut target = command(&with_greenlet(python).run("ancestry.py", &["wait"]));
        let mut target =
            Background::spawn(target.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()));
        target.0.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
        let daemon = Daemon::on(&target.pid(), &[]);
        let mut calls =
            start_probing(&daemon, &["calls", "--stacks", "--budget=60s", "--pid", &target.pid()]);
        writeln!(target.0.stdin.as_mut().unwrap()).unwrap();
        let printed = std::io::read_to_string(target.0.stderr.take().unwrap()).unwrap();
        assert_stacks_of_note(&std::io::read_to_string(calls.0.stdout.take().unwrap()).unwrap(), &printed);
    });
}

#[test]
fn native_calls_inside_the_evaluator_are_not_pythons() {
    let counted = count_calls(&["--match=call*"], &Interpreter::conda("3.9").run("crowd.py", &["child"]));
    counted.assert_exactly("caller", 1, 1);
    assert!(counted.row("call_function").ncalls >= 3000);
}

const RECURSIVE: &str =
    "from recursive import *\nfor _ in range(5): f(2); plain(1); list(generate()); loop(2)";

#[test]
fn a_cpdef_and_its_wrapper_are_counted_apart() {
    in_pairs(["wheels", "old-cython"], |packages| {
        for (binding, profile) in [(true, true), (true, false), (false, true), (false, false)] {
            let directives = format!("binding={binding},profile={profile}")
                .replace("true", "True")
                .replace("false", "False");
            let built = Built::new(
                WITH_DWARF,
                packages,
                "recursive.pyx",
                &["-m", "Cython.Build.Cythonize", "-i", "-X", &directives],
            );
            let counted = count_calls(&[], &built.python().command_line(&["-c", RECURSIVE]));
            counted.assert_exactly("f (wrapper)", 5, 5);
            counted.assert_exactly("f", 15, 5);
            let callers = counted.row("f").callers.iter().map(|caller| (caller.name.as_str(), caller.ncalls));
            assert_eq!(callers.collect::<BTreeMap<_, _>>(), [("f", 10), ("f (wrapper)", 5)].into());
            counted.assert_exactly("plain", 5, 5);
            counted.assert_exactly("plain.<locals>.closure", 5, 5);
            counted.assert_exactly("generate", 15, 15);
            let looped = counted.row("looped");
            assert!(!looped.exact || looped.ncalls == 15, "{looped:?}");
        }
    });
}

#[test]
fn without_dwarf_only_what_python_calls_is_exact() {
    let built = Built::new(WITHOUT_DWARF, "wheels", "recursive.pyx", &["-m", "Cython.Build.Cythonize", "-i"]);
    let command = built.python().command_line(&["-c", RECURSIVE]);
    let counted = count_calls(&[], &command);
    counted.assert_exactly("f (wrapper)", 5, 5);
    counted.assert_inexact("f", "build it with -g");
    let table = stdout(profctl().args(["calls", "--match=f", "--"]).args(&command));
    assert!(
        table.contains("~15/5") && table.contains("recursive.pyx(f) [1]") && table.contains("CPU time"),
        "{table}"
    );
    let stacks = stdout(profctl().args(["calls", "--stacks", "--match=f", "--"]).args(&command));
    assert!(stacks.contains("python;<module>;f (wrapper);f;f;f 5\n"), "{stacks}");
}

#[test]
fn native_functions_are_counted_when_matched() {
    let scratch = Scratch::default();
    let program = scratch.compile("counted.c", "counted", &["-g"]);
    assert!(count_calls(&[], &[&program]).rows.is_empty());
    let counted = count_calls(&["--match=recurse", "--match=small", "--match=loop*"], &[&program, "3"]);
    counted.assert_exactly("recurse", 3000, 600);
    counted.assert_exactly("small", 3000, 3000);
    counted.assert_inexact("looped", "-fno-optimize-sibling-calls");
    assert!(
        counted
            .row("recurse")
            .callers
            .iter()
            .any(|caller| (caller.name.as_str(), caller.ncalls) == ("work", 600))
    );

    count_calls(&["--match=squared"], &[&program]).assert_exactly("squared", 101, 101);
    let program = scratch.compile("counted.c", "counted", &["-g", "-O3"]);
    count_calls(&["--match=squared"], &[&program]).assert_inexact("squared", "-fno-inline");
    let program = scratch.compile("counted.c", "counted", &["-g", "-fno-optimize-sibling-calls"]);
    count_calls(&["--match=looped"], &[program]).assert_exactly("looped", 1000, 200);
}

#[test]
fn a_library_loaded_with_the_hold_signal_blocked_is_not_exact() {
    let built = Built::new(WITH_DWARF, "wheels", "recursive.pyx", &["-m", "Cython.Build.Cythonize", "-i"]);
    let code = "import signal, time
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGURG])
from recursive import f
for _ in range(200): f(0); time.sleep(0.005)";
    count_calls(&[], &built.python().command_line(&["-c", code])).assert_inexact("f", "before it was probed");
}

#[test]
fn code_that_the_kernel_cannot_read_is_named_before_it_is_freed() {
    let counted = count_calls(&[], &Interpreter::debian().run("fleeting.py", &[]));
    (0..100).for_each(|index| counted.assert_exactly(&format!("once_{index}"), 1, 1));
}

#[test]
fn an_exec_from_another_thread_is_not_exact() {
    let code = "import os, threading
def f(): pass
f()
threading.Thread(target=os.execv, args=('/usr/bin/python3', ['python3', '-c', ''])).start()";
    count_calls(&[], &Interpreter::debian().command_line(&["-c", code]))
        .assert_inexact("f", "without its first thread");
}

#[test]
fn the_jit_makes_counts_inexact() {
    let python = Interpreter::conda("3.14").with("PYTHON_JIT", "1");
    count_calls(&[], &python.run("timed.py", &[])).assert_inexact("empty", "PYTHON_JIT=0");
}

#[test]
fn times_leave_out_the_probes() {
    for python in [Interpreter::debian(), Interpreter::conda("3.13")] {
        let steal = Steal::start();
        // Its own figure would include the probe in its clock.
        let counted = count_calls(&["--no-builtins"], &python.run("timed.py", &[]));
        let truth = counted.printed.trim().parse().unwrap();
        counted.assert_exactly("empty", 100_000, 100_000);
        steal.assert_seconds("its time", counted.row("working").tottime_ns as f64 / 1e9, truth, 0.9..1.1);
        assert!(counted.row("empty").cumtime_ns < counted.overhead_ns / 4, "{:?}", counted.row("empty"));
    }
}

pub(crate) struct Server(pub(crate) Background, BufReader<std::process::ChildStdout>);

impl Server {
    pub(crate) fn start() -> Self {
        let mut server = Background::spawn(
            command(&Interpreter::debian().run("serve.py", &[])).stdin(Stdio::piped()).stdout(Stdio::piped()),
        );
        let mut answers = BufReader::new(server.0.stdout.take().unwrap());
        answers.read_line(&mut String::new()).unwrap();
        Self(server, answers)
    }

    pub(crate) fn call(&mut self, times: i32) {
        writeln!(self.0.0.stdin.as_mut().unwrap(), "{times}").unwrap();
        if times >= 0 {
            self.1.read_line(&mut String::new()).unwrap();
        }
    }
}

/// Whether its code differs from the file's, as it does while it holds a breakpoint.
pub(crate) fn is_probed(process: &Background) -> bool {
    use std::os::unix::fs::FileExt;
    let maps = std::fs::read_to_string(format!("/proc/{}/maps", process.pid())).unwrap();
    let fields: Vec<&str> =
        maps.lines().find(|line| line.contains("r-xp")).unwrap().split([' ', '-']).collect();
    let [start, end, offset] = [0, 1, 4].map(|index| u64::from_str_radix(fields[index], 16).unwrap());
    let read = |path: String, at| {
        let mut bytes = vec![0; (end - start) as usize];
        std::fs::File::open(path).unwrap().read_exact_at(&mut bytes, at).unwrap();
        bytes
    };
    read(format!("/proc/{}/mem", process.pid()), start)
        != read(format!("/proc/{}/exe", process.pid()), offset)
}

/// Returns once the probes are in.
pub(crate) fn start_probing(daemon: &Daemon, arguments: &[&str]) -> Background {
    let mut probing =
        Background::spawn(daemon.profctl().args(arguments).stdout(Stdio::piped()).stderr(Stdio::piped()));
    let mut line = [0; "Probing. Ctrl-C stops.\n".len()];
    probing.0.stderr.as_mut().unwrap().read_exact(&mut line).unwrap();
    assert!(line.starts_with(b"Probing"), "{}", line.escape_ascii());
    probing
}

fn start_counting(daemon: &Daemon, server: &Server) -> Background {
    start_probing(daemon, &["calls", "-fjson", "--pid", &server.0.pid()])
}

#[test]
fn a_running_process_alone_is_probed_until_the_client_or_the_daemon_goes() {
    let (mut server, bystander) = (Server::start(), Server::start());
    let daemon = Daemon::on(&server.0.pid(), &[]);
    server.call(7);
    let mut calls = start_counting(&daemon, &server);
    assert!(is_probed(&server.0) && !is_probed(&bystander.0));
    server.call(1000);
    calls.signal(Signal::INT);
    serde_json::from_reader::<_, Counted>(calls.0.stdout.take().unwrap())
        .unwrap()
        .assert_exactly("served", 1000, 1000);
    wait_until("the probes have gone", || !is_probed(&server.0));

    drop(start_counting(&daemon, &server));
    wait_until("a killed client's probes have gone", || !is_probed(&server.0));
    let _calls = start_counting(&daemon, &server);
    drop(daemon);
    wait_until("a killed daemon's probes have gone", || !is_probed(&server.0));
    server.call(1);
}

#[test]
fn a_pid_is_probed_only_within_its_budget() {
    let mut server = Server::start();
    server.call(-1);
    let counted: Counted =
        serde_json::from_str(&stdout(profctl().args(["calls", "-fjson", "--pid", &server.0.pid()]))).unwrap();
    assert_eq!(counted.ended, "the probes had cost their budget");
    assert_in("the cost in seconds", counted.overhead_ns as f64 / 1e9, 1.0..1.3);
}

#[test]
fn a_session_is_read_and_cleared_through_the_api() {
    let mut server = Server::start();
    let daemon = Daemon::on(&server.0.pid(), &[]);
    let _calls = start_counting(&daemon, &server);
    let call = |method: &str| {
        let mut grpcurl = Command::new(tool("grpcurl"));
        grpcurl.args(["-plaintext", "-d", r#"{"id": 1}"#, &format!("unix://{}", daemon.socket)]);
        stdout(grpcurl.arg(format!("profiler.v1.Profiler/{method}")))
    };
    server.call(123);
    assert!(call("ReadCalls").contains(r#""ncalls": "123""#));
    call("ClearCalls");
    server.call(45);
    assert!(call("ReadCalls").contains(r#""ncalls": "45""#));
}

#[test]
fn a_user_may_probe_only_their_own_processes() {
    let scratch = Scratch::default();
    std::fs::copy(program("profctl"), scratch.path("profctl")).unwrap();
    let nobody = |program: &str| {
        let mut command = Command::new("setpriv");
        command.args(["--reuid=65534", "--regid=65534", "--clear-groups", program]);
        command
    };
    let roots = Server::start();
    let mut theirs = Background::spawn(
        nobody("/usr/bin/python3")
            .args(["-uc", "print(); input()"])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped()),
    );
    BufReader::new(theirs.0.stdout.as_mut().unwrap()).read_line(&mut String::new()).unwrap();
    let daemon = Daemon::on(&roots.0.pid(), &["--pid", &theirs.pid(), "--socket-group=nogroup"]);
    let calls = |pid: String| {
        let mut calls = nobody(&scratch.path("profctl"));
        calls.args([&format!("--server=unix:{}", daemon.socket), "calls", "-d0.1s", "--pid", &pid]);
        calls
    };
    assert!(failure(&mut calls(roots.0.pid())).contains("is not yours"));
    assert!(stdout(&mut calls(theirs.pid())).contains("until its time was up"));
}
