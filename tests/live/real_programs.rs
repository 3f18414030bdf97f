//! Programs that others wrote, through the daemon, beside other profilers watching the same run.

use std::collections::HashMap;
use std::path::Path;
use std::process::Command;

use profiler_tests::{
    Daemon, Folded, Interpreter, Scratch, Source, Table, assert_in, record, stdout, workload,
};
use xtask::tools::tool;

/// Samples whatever this test starts from now on.
fn daemon() -> Daemon {
    Daemon::on(&std::process::id().to_string(), &["--frequency=997"])
}

/// Each of the five hottest functions on either side must have much the same share on the other.
fn assert_agree(ours: &Table, key: fn(&str) -> &str, theirs: &HashMap<String, f64>, points: f64) {
    let mut shares = HashMap::<String, f64>::new();
    ours.rows
        .iter()
        .for_each(|row| *shares.entry(key(&row.name).into()).or_default() += ours.percent(row.own));
    for side in [&shares, theirs] {
        let mut hottest: Vec<_> = side.iter().collect();
        hottest.sort_by(|a, b| b.1.total_cmp(a.1));
        for (name, _) in &hottest[..5] {
            let [ours, theirs] = [&shares, theirs].map(|side| side.get(*name).copied().unwrap_or(0.0));
            println!("{ours:5.1}% {theirs:5.1}%  {name}");
            assert!(
                ours > 0.0 && theirs > 0.0 && (ours - theirs).abs() <= points,
                "{name}: {ours} against {theirs}"
            );
        }
    }
}

#[test]
fn pygments_on_debians_python_agrees_with_py_spy() {
    let (daemon, scratch) = (daemon(), Scratch::default());
    let mut py_spy = Command::new(tool("py-spy"));
    py_spy.args(["record", "--rate=250", "--format=raw", "--nolineno", "-o", &scratch.path("raw"), "--"]);
    // It sometimes exits with an error after it has written the profile.
    py_spy.args(Interpreter::debian().run("highlight.py", &["12"])).output().unwrap();
    let raw = std::fs::read_to_string(scratch.path("raw")).unwrap();
    let theirs = Folded::parse(&raw.lines().map(|line| format!("python;{line}\n")).collect::<String>());
    let (total, mut shares) = (theirs.count(|_| true) as f64, HashMap::new());
    for (stack, count) in &theirs.0 {
        *shares.entry(stack.last().unwrap().split(' ').next().unwrap().into()).or_default() +=
            100.0 * *count as f64 / total;
    }

    let mut ours = daemon.table(&["--comm=python3", "--frames=managed"]);
    // py-spy has no builtins, and gives their time to their callers.
    let builtins = ours.rows.extract_if(.., |row| row.kind.as_deref() == Some("builtin")).map(|row| row.name);
    let builtins: Vec<String> = builtins.collect();
    for (stack, count) in daemon.folded(&["--comm=python3", "--frames=managed"]).0 {
        if let [.., caller, leaf] = &stack[..]
            && builtins.contains(leaf)
            && let Some(row) = ours.rows.iter_mut().find(|row| row.name == *caller)
        {
            row.own += count;
        }
    }
    assert!(ours.samples > 10_000);
    assert_in("the incomplete share", ours.percent(ours.incomplete), ..=1.0);
    // py-spy's names are not qualified.
    assert_agree(&ours, |name| name.rsplit('.').next().unwrap(), &shares, 5.0);
}

#[test]
fn rustc_agrees_with_perf() {
    let metadata = stdout(xtask::shell::cargo().args([
        "metadata",
        "--format-version=1",
        "--filter-platform=host-tuple",
        "--locked",
    ]));
    let metadata: serde_json::Value = serde_json::from_str(&metadata).unwrap();
    let package = metadata["packages"]
        .as_array()
        .unwrap()
        .iter()
        .find(|package| package["name"] == "regex-syntax")
        .unwrap();
    let rustc = Path::new(&std::env::var("CARGO").unwrap()).with_file_name("rustc");

    let (daemon, scratch) = (daemon(), Scratch::default());
    let perf = || {
        let mut perf = Command::new("perf");
        perf.current_dir(scratch.path("")).env("HOME", scratch.path(""));
        perf
    };
    let mut compile = perf();
    compile.args(["record", "-q", "-F1009", "-ecpu-clock", "--no-buildid", "-operf.data", "--"]);
    compile.args(Interpreter::debian().run("repeat.py", &["3"])).arg(&rustc);
    let options = [
        "-O",
        "--crate-type=lib",
        "--edition=2021",
        "--cap-lints=allow",
        "--cfg=feature=\"std\"",
        "-Ccodegen-units=1",
        package["targets"][0]["src_path"].as_str().unwrap(),
    ];
    // At ten times the default rate, copies of its stack fill the backlog before a slow disk has given its libraries' tables.
    let preparing = scratch.path("preparing");
    std::os::unix::fs::symlink(&rustc, &preparing).unwrap();
    Command::new("timeout")
        .args(["1.5", &preparing])
        .args(options)
        .current_dir(scratch.path(""))
        .status()
        .unwrap();
    assert!(daemon.table(&["--comm=preparing"]).samples > 0);
    stdout(compile.args(options));

    let ours = daemon.table(&["--comm=rustc"]);
    assert!(ours.samples > 2000);
    assert_in("the incomplete share", ours.percent(ours.incomplete), ..=1.0);
    let report = stdout(perf().args(["report", "-iperf.data", "--stdio", "-q", "--sort=symbol", "-t\t"]));
    let mut shares = HashMap::new();
    for (share, symbol) in report.lines().filter_map(|line| line.split_once('%')) {
        // This perf does not know Rust's mangling.
        let name =
            format!("{:#}", rustc_demangle::demangle(symbol.trim()[4..].split('\t').next().unwrap().trim()));
        *shares.entry(as_perf_names_it(&name).into()).or_default() += share.trim().parse::<f64>().unwrap();
    }
    assert_agree(&ours, as_perf_names_it, &shares, 1.0);
}

/// perf leaves parameters out, and picks another of `memcpy`'s aliases.
fn as_perf_names_it(name: &str) -> &str {
    if name.starts_with("__memcpy_") || name.starts_with("__memmove_") {
        return "memcpy";
    }
    name.trim_start_matches("(anonymous namespace)").split('(').next().unwrap()
}

#[test]
#[ignore = "it installs PyTorch"]
fn large_libraries_fit_the_default_unwind_memory_together() {
    let python = Interpreter::debian().with("PYTHONPATH", xtask::tools::install_large_wheels().unwrap());
    let daemon = Daemon::on(&std::process::id().to_string(), &[]);
    for libraries in ["data", "torch"] {
        let command = python.run("libraries.py", &[libraries]);
        stdout(Command::new(&command[0]).args(&command[1..]));
    }
    let (table, status) = (daemon.table(&[]), daemon.status());
    println!(
        "{:.1}% of {} stacks are whole, with {} bytes of tables, in {:.0} MB",
        100.0 - table.percent(table.incomplete),
        table.samples,
        status["unwind_table_bytes"],
        daemon.footprint().0
    );
    assert!(table.samples > 700 && table.rows.iter().all(|row| row.name != "[unwind tables full]"));
    assert_in("the incomplete share", table.percent(table.incomplete), ..2.0);
    assert_eq!(table.lost, 0);
}

/// The percentage of perf's user stacks that reach a root, or libc's frames just above one.
fn whole_by_perf(scratch: &Scratch, comm: &str) -> f64 {
    const ROOTS: [&str; 9] = [
        "_start",
        "clone",
        "clone3",
        "_dl_start_user",
        "runtime.goexit",
        "runtime.mstart",
        "runtime.mcall",
        "runtime.rt0_go",
        "runtime.morestack",
    ];
    let mut script = Command::new("perf");
    script
        .args([
            "script",
            "--no-inline",
            "--max-stack=8192",
            "-Fcomm,ip,sym",
            "-i",
            &scratch.path("perf.data"),
        ])
        .env("HOME", scratch.path(""));
    let printed = stdout(&mut script);
    let stacks = printed.split("\n\n").filter(|stack| stack.starts_with(comm));
    let is_root = |name: &str| {
        let name = name.trim_start_matches("__GI_").trim_start_matches("__").trim_end_matches(".abi0");
        ROOTS.contains(&name) || name.starts_with("libc_start_") || name == "start_thread"
    };
    let whole: Vec<bool> = stacks.map(|stack| stack.split_whitespace().any(is_root)).collect();
    100.0 * whole.iter().filter(|is_whole| **is_whole).count() as f64 / whole.len() as f64
}

#[test]
#[ignore = "slow"]
fn a_real_mix_reaches_its_roots_beside_perf() {
    let scratch = Scratch::default();
    let (repository, packages) = (xtask::workspace().display(), xtask::tools::python_packages("wheels"));
    let (numpy, goroot) = (
        Interpreter::debian().with("PYTHONPATH", packages).run("wheels.py", &["numpy"]).join(" "),
        stdout(Command::new(tool("go")).args(["env", "GOROOT"])),
    );
    let redis = "redis-server --port 0 --unixsocket socket --save '' & until test -S socket; do sleep 0.05; done; redis-benchmark -s socket -n 20000 -P 8 -q; redis-cli -s socket shutdown";
    let repeat = Interpreter::debian().run("repeat.py", &["3"]).join(" ");
    let programs = [
        ("cc1", format!("{repeat} gcc -O2 -g -c {}", workload("irregular.c"))),
        ("git", format!("{repeat} git -c safe.directory='*' -C {repository} log -p")),
        ("python3", numpy),
        (
            "gofmt",
            format!("{repeat} {} -l {}/src/cmd/compile/internal/ssa", tool("gofmt").display(), goroot.trim()),
        ),
        ("rustc", format!("{repeat} rustc -O {}", workload("chain.rs"))),
        ("redis-server", redis.into()),
    ];
    let results = programs.map(|(comm, script)| {
        let script = format!("cd {}; PATH=$PATH:{}; {script}", scratch.path(""), tool("").display());
        let table = record(&["sh", "-c", &script]).table(&[&format!("--comm={comm}")]);
        let mut perf = Command::new("perf");
        perf.args([
            "record",
            "-q",
            "-F199",
            "-ecpu-clock",
            "--call-graph=dwarf",
            "--no-buildid-cache",
            "-o",
            &scratch.path("perf.data"),
        ]);
        stdout(perf.args(["--", "sh", "-c", &script]));
        let whole = 100.0 - table.percent(table.incomplete);
        println!(
            "{comm}: {whole:.2}% of {} samples whole; perf {:.1}%",
            table.samples,
            whole_by_perf(&scratch, comm)
        );
        (comm, whole)
    });
    results.into_iter().for_each(|(comm, whole)| assert_in(comm, whole, 99.5..));
}
