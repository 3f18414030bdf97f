//! Workers that are paused, and what a worker may do.

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader};
use std::process::Command;
use std::time::{Duration, Instant};

use profiler_tests::{
    Background, Daemon, Folded, Interpreter, Scratch, Source, Steal, assert_in, program, wait_until,
};
use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};

use super::support::{DEFAULT_BUDGET_MIB, Target, assert_nothing_is_lost, assert_peak_is_within, daemon_on};
use crate::calls::start_probing;

const RECOVERY: Duration = Duration::from_secs(15);
const UNNAMED: &str = "[names not yet read]";
/// The callers of `early` and `late` in `turning.c`, from `main`.
const CALLERS: [&str; 3] = ["main", "outer", "middle"];

fn workers(daemon: &Daemon) -> Vec<Pid> {
    let is_worker = |pid: &Pid| {
        let words = std::fs::read_to_string(format!("/proc/{}/cmdline", pid.as_raw_pid()));
        words.is_ok_and(|words| words.contains("--parse-worker"))
    };
    daemon.workers().into_iter().map(|(pid, _)| pid).filter(is_worker).collect()
}

/// A daemon whose workers can all be paused, even those that it has yet to start.
struct Pausable {
    daemon: Daemon,
    scratch: Scratch,
}

impl Pausable {
    fn start(options: &[String]) -> Self {
        let scratch = Scratch::default();
        let flag = format!("-DFLAG={:?}", scratch.path("paused"));
        let gate = scratch.compile("worker_gate.c", "gate.so", &["-shared", "-fPIC", &flag]);
        // Workers get no environment, so the gate is preloaded from the /etc of a mount namespace.
        let script = format!(
            "mkdir {etc}; echo {gate} >{etc}/ld.so.preload; mount -t overlay overlay -o lowerdir={etc}:/etc /etc; exec \"$@\"",
            etc = scratch.path("etc")
        );
        let mut command = Command::new("unshare");
        command.args(["--mount", "sh", "-ec", &script, "sh"]).arg(program("profilerd"));
        Self { daemon: Daemon::start(command.args(options)), scratch }
    }

    fn pause(&self) {
        std::fs::write(self.scratch.path("paused"), "").unwrap();
        self.signal_workers(Signal::STOP);
    }

    fn resume(&self) {
        std::fs::remove_file(self.scratch.path("paused")).unwrap();
        self.signal_workers(Signal::CONT);
    }

    fn signal_workers(&self, signal: Signal) {
        // The daemon may have ended one just now.
        workers(&self.daemon).into_iter().for_each(|pid| kill_process(pid, signal).unwrap_or(()));
    }
}

fn is_whole_c(stack: &[String]) -> bool {
    stack[0] == "_start" && stack.windows(CALLERS.len()).any(|frames| frames == CALLERS)
}

fn is_whole_python(stack: &[String]) -> bool {
    let expected = ["<module>", "descend", "descend", "descend", "bottom"];
    !stack[0].starts_with('[') && stack.windows(expected.len()).any(|frames| frames == expected)
}

fn has(stack: &[String], frame: &str) -> bool {
    stack.iter().any(|other| other == frame)
}

fn share(stacks: &Folded, test: impl Fn(&[String]) -> bool) -> f64 {
    stacks.count(test) as f64 / stacks.count(|_| true) as f64
}

fn print_commonest(what: &str, stacks: &Folded) {
    let mut stacks: Vec<_> = stacks.0.iter().collect();
    stacks.sort_by_key(|(_, count)| std::cmp::Reverse(count));
    stacks.iter().take(5).for_each(|(stack, count)| println!("{what}: {count} {}", stack.join(";")));
}

/// `known` has its unwind table before the pause, and lacks only names. The others start in it, or after it.
fn pause_workers(pause: Duration) {
    let scratch = Scratch::default();
    let known_program = scratch.compile("turning.c", "known", &[]);
    let new_program = scratch.compile("turning.c", "new", &["-O1"]);
    let python_command = Interpreter::conda("3.12").run("deep.py", &["3", "600"]);
    let [mut known, mut new, mut python, mut later_python] = [(); 4].map(|()| Target::new());
    let pausable = Pausable::start(&[&known, &new, &python, &later_python].map(Target::option));
    let (daemon, steal) = (&pausable.daemon, Steal::start());
    let stacks = |target: &Target| daemon.folded(&[&target.option()]);
    known.start(&[known_program]);
    wait_until("the first program has whole stacks", || stacks(&known).count(is_whole_c) > 20);

    pausable.pause();
    let paused = Instant::now();
    known.0.signal(Signal::USR1);
    new.start(&[new_program]);
    python.start(&python_command);
    [&known, &new, &python].iter().for_each(|target| target.run_for(1.0));
    let meanwhile = std::thread::scope(|scope| {
        [&known, &new, &python]
            .map(|target| scope.spawn(move || stacks(target)))
            .map(|query| query.join().unwrap())
    });
    std::thread::sleep(pause.saturating_sub(paused.elapsed()));
    pausable.resume();

    let resumed = Instant::now();
    let is_late = |stack: &[String]| is_whole_c(stack) && has(stack, "late");
    let has_recovered = || {
        stacks(&python).count(is_whole_python) > 0
            && stacks(&new).count(is_whole_c) > 0
            && stacks(&known).count(is_late) > 0
            && daemon.folded(&[]).count(|stack| has(stack, UNNAMED)) == 0
    };
    wait_until("it has recovered", || has_recovered() || resumed.elapsed() > RECOVERY);
    let recovery = resumed.elapsed();
    known.stop();
    let recovered = [&new, &python].map(stacks);
    later_python.start(&python_command);
    later_python.run_for(2.0);
    [&new, &python, &later_python].iter().for_each(|target| target.stop());

    let end = [&known, &new, &python, &later_python].map(stacks);
    println!("it took {recovery:?} to recover");
    for (when, all) in [("in the pause", &meanwhile[..]), ("at the end", &end)] {
        for (name, stacks) in ["known", "new", "python", "later"].iter().zip(all) {
            print_commonest(&format!("{name}, {when}"), stacks);
        }
    }
    assert!(recovery < RECOVERY, "it has not recovered");
    assert_marked(&meanwhile);
    let [known_end, new_end, python_end, later_end] = &end;
    assert_whole_since(&recovered[0], new_end, is_whole_c);
    assert_whole_since(&recovered[1], python_end, is_whole_python);
    // The rest are of its start.
    assert_in("the later Python's whole share", share(later_end, is_whole_python), 0.9..);
    assert_no_false_caller(new_end);
    let is_named = |stack: &[String]| is_whole_c(stack) && (has(stack, "early") || has(stack, "late"));
    assert_in("the share with real names", share(known_end, is_named), 0.99..);
    let rows = daemon.table(&[&known.option()]).rows;
    assert_eq!(rows.iter().filter(|row| row.name == "late" || row.name.starts_with("known+")).count(), 1);
    let sampled = daemon.table(&[]).total_ns as f64 / 1e9;
    let truth = [&known, &new, &python, &later_python].map(|target| target.0.cpu_seconds()).iter().sum();
    steal.assert_seconds("their time", sampled, truth, 0.95..1.05);
    assert_nothing_is_lost(daemon);
}

fn assert_marked([known, new, python]: &[Folded; 3]) {
    assert!(known.count(|stack| has(stack, UNNAMED)) > 50 && known.count(|stack| has(stack, "late")) == 0);
    let is_marked =
        |stack: &[String]| ["[unwind table not ready]", "[interpreter not yet known]"].contains(&&*stack[0]);
    // The rest are of their start, in the shell and the loader.
    assert_in("the C program's marked share", share(new, is_marked), 0.95..);
    assert_in("the Python's marked share", share(python, is_marked), 0.95..);
}

#[track_caller]
fn assert_whole_since(before: &Folded, after: &Folded, is_whole: fn(&[String]) -> bool) {
    let added = |test: fn(&[String]) -> bool| (after.count(test) - before.count(test)) as f64;
    assert_in("the samples since it recovered", added(|_| true), 50.0..);
    assert_in("their whole share", added(is_whole) / added(|_| true), 0.98..);
}

/// A stack may be cut short if it is marked, but each caller that it has is the true one.
fn assert_no_false_caller(stacks: &Folded) {
    for (stack, _) in &stacks.0 {
        let Some(leaf) = stack.iter().position(|frame| frame == "early") else { continue };
        let is_cut = stack[0].starts_with('[');
        let callers = stack[usize::from(is_cut)..leaf].iter().rev();
        let are_true = callers.zip(CALLERS.iter().rev()).all(|(found, truth)| found == truth);
        assert!(are_true && (is_cut || is_whole_c(stack)), "{stack:?}");
    }
}

#[test]
fn all_recovers_from_a_pause_of_the_workers() {
    pause_workers(Duration::from_secs(12));
}

#[test]
#[ignore = "slow"]
fn all_recovers_from_a_long_pause_of_the_workers() {
    pause_workers(Duration::from_secs(25));
}

#[test]
fn a_trace_whose_names_are_late_has_a_gap_and_bounded_memory() {
    const CALLS: usize = 2_000_000;
    let scratch = Scratch::default();
    let target = Background::spawn(
        Command::new(scratch.compile("chatter.c", "chatter", &["-g"])).arg(CALLS.to_string()),
    );
    let await_stop = || {
        let (_, status) = waitpid(Some(Pid::from_child(&target.0)), WaitOptions::UNTRACED).unwrap().unwrap();
        assert!(status.stopped(), "{status:?}");
    };
    await_stop();
    let option = format!("--pid={}", target.pid());
    let pausable = Pausable::start(std::slice::from_ref(&option));
    let mut trace = start_probing(&pausable.daemon, &["trace", "--match=called", "--budget=10m", &option]);
    // The trace is read all along, so that no gap is the reader's fault.
    let lines = BufReader::new(trace.0.stdout.take().unwrap()).lines().map(Result::unwrap);
    let reader = std::thread::spawn(|| {
        let (mut shown, mut gaps) = (0, Vec::new());
        for line in lines {
            shown += usize::from(line.ends_with(":descend:Call(called)"));
            gaps.extend(line.strip_prefix("[trace] --- gap: ").map(String::from));
        }
        (shown, gaps)
    });

    pausable.pause();
    target.signal(Signal::CONT);
    await_stop();
    assert_peak_is_within(DEFAULT_BUDGET_MIB, &pausable.daemon);
    pausable.resume();
    trace.signal(Signal::INT);
    let (shown, gaps) = reader.join().unwrap();
    let missing: usize = gaps.iter().filter_map(|gap| gap.split(' ').next()?.parse::<usize>().ok()).sum();
    println!("{shown} shown, and {missing} missing in {} gaps such as {:?}", gaps.len(), gaps.first());
    assert!(missing > 0 && shown + missing == CALLS);
    assert_peak_is_within(DEFAULT_BUDGET_MIB, &pausable.daemon);
}

#[test]
fn workers_are_confined_and_have_one_socket() {
    let mut python = Target::new();
    let daemon = daemon_on(&[&python], &[]);
    python.start(&Interpreter::debian().run("deep.py", &["3", "600"]));
    wait_until("it has whole stacks", || daemon.folded(&[]).count(is_whole_python) > 10);
    python.stop();
    // Once this is answered, no worker is only starting.
    daemon.table(&[]);

    let (workers, local_sockets) = (workers(&daemon), std::fs::read_to_string("/proc/net/unix").unwrap());
    assert!(!workers.is_empty());
    for folder in workers.iter().map(|pid| format!("/proc/{}", pid.as_raw_pid())) {
        let status = std::fs::read_to_string(format!("{folder}/status")).unwrap();
        assert!(status.contains("\nSeccomp:\t2\n") && status.contains("\nNoNewPrivs:\t1\n"), "{status}");
        let files = std::fs::read_dir(format!("{folder}/fd")).unwrap();
        let files = files.filter_map(|file| std::fs::read_link(file.ok()?.path()).ok());
        let inodes: BTreeSet<String> = files
            .filter_map(|link| Some(link.to_str()?.strip_prefix("socket:[")?.strip_suffix(']')?.into()))
            .collect();
        let is_local =
            |inode: &String| local_sockets.lines().any(|line| line.split_whitespace().nth(6) == Some(inode));
        assert!(inodes.len() == 1 && inodes.iter().all(is_local), "{inodes:?}");
    }
}
