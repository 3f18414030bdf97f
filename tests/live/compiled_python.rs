//! Python whose native frames are unusual: under perf's trampolines, linked into a program, or compiled by Nuitka or numba.

use std::process::Command;

use profiler_tests::{
    Built, Folded, Interpreter, Recorded, Scratch, Source, WITH_DWARF, in_pairs, record_prepared, stdout,
    workload,
};
use xtask::tools::python_packages;

/// The mixed view up to `leaf`, without what starts a process, and without builtins.
fn paths_to(recorded: &Recorded, leaf: &str) -> Folded {
    let table = recorded.table(&[]);
    let builtins = table.rows.iter().filter(|row| row.kind.as_deref() == Some("builtin"));
    let builtins: Vec<&str> = builtins.map(|row| row.name.as_str()).collect();
    let is_kept = |frame: &String| {
        !builtins.contains(&frame.as_str()) && frame != "_start" && !frame.starts_with("__libc_start")
    };
    let stacks = recorded.folded(&[]).0.into_iter().map(|(mut stack, count)| {
        stack.truncate(stack.iter().rposition(|frame| frame == leaf).map_or(usize::MAX, |at| at + 1));
        (stack.into_iter().filter(is_kept).collect(), count)
    });
    Folded(stacks.collect())
}

/// The line of a workload whose comment is a function's name.
fn marked_line(script: &str, name: &str) -> Option<u32> {
    let source = std::fs::read_to_string(workload(script)).unwrap();
    Some(source.lines().zip(1..).find(|(text, _)| text.ends_with(&format!("  # {name}"))).unwrap().1)
}

fn assert_two_paths(recorded: &Recorded, kind: &str) {
    let paths = paths_to(recorded, "burn");
    let (light, heavy) =
        (["<module>", "main", "light", "burn"], ["<module>", "main", "heavy", "key", "burn"]);
    paths.assert_nearly_all("burn", 200, |stack| stack == light || stack == heavy);
    assert!(paths.count(|stack| stack == light) >= 50 && paths.count(|stack| stack == heavy) >= 100);
    let lines = recorded.table(&["--by=line", "--sort=cumul"]);
    for name in ["light", "key", "heavy"] {
        let row = lines.row(name);
        assert_eq!(
            (row.kind.as_deref(), row.line),
            (Some(kind), marked_line("two_paths.py", name)),
            "{name}"
        );
        assert!(row.file.as_ref().is_some_and(|file| file.ends_with("two_paths.py")), "{row:?}");
    }
    assert!(lines.row("burn").line.is_some());
    assert_eq!(lines.missing, [""; 0]);
}

#[derive(Clone, Copy)]
enum Switch {
    Option(&'static str),
    Variable,
    Call,
}

fn run_with_trampolines(cases: Vec<(&'static str, Switch)>) {
    in_pairs(cases, |(version, switch)| {
        // CPython writes these files, and leaves them.
        let tidy = "import atexit, os, sys; pid = os.getpid(); \
            atexit.register(os.system, f'rm -f /tmp/perf-{pid}.map /tmp/jit-{pid}.dump')";
        let run = "assert sys.is_stack_trampoline_active(); import two_paths; two_paths.main()";
        let python = Interpreter::conda(version).with("PYTHONPATH", workload(""));
        let command = match switch {
            Switch::Option(option) => python.command_line(&["-X", option, "-c", &format!("{tidy}; {run}")]),
            Switch::Variable => {
                python.with("PYTHONPERFSUPPORT", "1").command_line(&["-c", &format!("{tidy}; {run}")])
            }
            Switch::Call => {
                python.command_line(&["-c", &format!("{tidy}; sys.activate_stack_trampoline('perf'); {run}")])
            }
        };
        assert_two_paths(&record_prepared(&command), "python");
    });
}

#[test]
fn perfs_trampolines_change_no_stack() {
    run_with_trampolines(vec![
        ("3.12", Switch::Option("perf")),
        ("3.12", Switch::Call),
        ("3.13", Switch::Variable),
        ("3.14", Switch::Option("perf_jit")),
    ]);
}

#[test]
#[ignore = "slow"]
fn perfs_trampolines_change_no_stack_on_any_version() {
    let switches = [Switch::Option("perf"), Switch::Option("perf_jit"), Switch::Variable, Switch::Call];
    let versions = ["3.13", "3.13t", "3.14", "3.14t", "3.15"];
    let cases = versions.into_iter().flat_map(|version| switches.map(|switch| (version, switch)));
    run_with_trampolines(cases.chain([("3.12", Switch::Variable)]).collect());
}

#[test]
fn a_program_that_links_the_interpreter_in_keeps_its_own_frames() {
    let scratch = Scratch::default();
    let flags = "-I/usr/include/python3.11 -no-pie -rdynamic -fno-lto -l:libpython3.11.a -lexpat -lz -lm";
    let program = scratch.compile("host.c", "host", &Vec::from_iter(flags.split(' ')));
    let code = "import host\ndef key(_): host.work()\nsorted([1], key=key)";
    let expected = ["main", "host_run", "<module>", "key", "host_work", "host_spin"];
    paths_to(&record_prepared(&[&program, code]), "host_spin")
        .assert_nearly_all("host_spin", 150, |stack| stack == expected);

    // Its own frames have no names now, and are still there.
    stdout(Command::new("strip").arg(&program));
    paths_to(&record_prepared(&[&program, code]), "").assert_nearly_all("key", 150, |stack| {
        let own = |frames: &[String]| frames.iter().filter(|frame| frame.starts_with("host+0x")).count();
        stack.len() > 4 && stack[0] == "main" && stack[2..4] == ["<module>", "key"] && own(&stack[4..]) > 0
    });
}

#[test]
fn a_parallel_loop_is_its_function() {
    let built = Built::new(WITH_DWARF, "wheels", "parallel.pyx", &["-m", "Cython.Build.Cythonize", "-i"]);
    let code = "import parallel, time\nwhile time.process_time() < 0.4: parallel.total(20_000_000)";
    let record = || {
        let python = built.python().with("OMP_WAIT_POLICY", "passive");
        let recorded = record_prepared(&python.command_line(&["-c", code]));
        let stacks = recorded.folded(&["--frames=managed"]);
        let (first, second) = (["<module>", "total"], ["total"]);
        stacks.assert_nearly_all("total", 200, |stack| stack == first || stack == second);
        assert!(stacks.count(|stack| stack == first) >= 50 && stacks.count(|stack| stack == second) >= 50);
        recorded.table(&["--by=line", "--frames=managed"]).rows.swap_remove(0)
    };
    let hottest = record();
    assert_eq!((&*hottest.name, hottest.kind.as_deref()), ("total", Some("cython")));
    assert_eq!((hottest.file.as_deref(), hottest.line), (Some("parallel.pyx"), Some(built.marked()[0].1)));
    built.strip("--strip-all");
    assert_eq!(record().name, "total");
}

/// Builds `two_paths.py` in a folder of its own.
fn nuitka(python: Interpreter, options: &[&str]) -> Scratch {
    let scratch = Scratch::default();
    std::fs::copy(workload("two_paths.py"), scratch.path("two_paths.py")).unwrap();
    let command = python
        .with("PYTHONPATH", python_packages("nuitka"))
        .with("NUITKA_CACHE_DIR", scratch.path("cache"))
        .command_line(&[&["-m", "nuitka", "--quiet"], options, &["two_paths.py"]].concat());
    stdout(Command::new(&command[0]).args(&command[1..]).current_dir(scratch.path("")));
    scratch
}

fn run_nuitkas_module(python: impl Fn() -> Interpreter) {
    let built = nuitka(python().with("CFLAGS", "-O0"), &["--module", "--lto=no"]);
    let code = "import two_paths; assert two_paths.__compiled__; two_paths.main()";
    let command = python().with("PYTHONPATH", built.path("")).command_line(&["-c", code]);
    assert_two_paths(&record_prepared(&command), "nuitka");
}

#[test]
fn a_module_of_nuitkas_has_each_function_once() {
    run_nuitkas_module(Interpreter::debian);
}

#[test]
#[ignore = "slow"]
fn a_module_of_nuitkas_has_each_function_once_on_other_versions() {
    in_pairs(["3.8", "3.10", "3.12", "3.13", "3.14"], |version| {
        run_nuitkas_module(|| Interpreter::conda(version))
    });
}

fn run_nuitkas_program(python: Interpreter, options: &[&str]) {
    let built = nuitka(python, options);
    assert_two_paths(&record_prepared(&[built.path("two_paths.bin")]), "nuitka");
}

#[test]
fn a_program_of_nuitkas_has_each_function_once() {
    run_nuitkas_program(Interpreter::debian().with("CFLAGS", "-O0"), &["--static-libpython=yes", "--lto=no"]);
}

#[test]
#[ignore = "slow"]
fn a_program_of_nuitkas_has_each_function_once_when_optimised() {
    in_pairs(["--static-libpython=yes", "--static-libpython=no"], |linking| {
        run_nuitkas_program(Interpreter::debian(), &[linking])
    });
}

#[test]
fn numbas_functions_have_names_and_whole_stacks() {
    let python =
        Interpreter::debian().with("PYTHONPATH", python_packages("numba")).with("OPENBLAS_NUM_THREADS", "1");
    let recorded = record_prepared(&python.run("numba_loop.py", &[]));
    let stacks = recorded.folded(&["--frames=managed"]);
    let is_direct = |stack: &[String]| stack == ["<module>", "caller", "work"];
    // LLVM inlines `work` there, and may inline a level of the recursion.
    let is_recursion = |stack: &[String]| {
        stack.len() > 3 && stack[..2] == ["<module>", "caller"] && stack[2..4] == ["descend", "descend"]
    };
    stacks.assert_nearly_all("work", 200, |stack| is_direct(stack) || is_recursion(stack));
    stacks.assert_nearly_all("descend", 200, is_recursion);
    let lines = recorded.table(&["--by=line", "--sort=cumul", "--focus=^work$"]);
    let work = lines.row("work");
    assert_eq!((work.kind.as_deref(), work.module.as_deref()), (Some("numba"), Some("__main__")));
    assert_eq!(lines.row("caller").line, marked_line("numba_loop.py", "caller"));
}
