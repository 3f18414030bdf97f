//! Other profilers' files.

use std::process::Command;

use profiler_tests::{Interpreter, Saved, Scratch, Source, assert_in, failure, stdout};
use xtask::tools::tool;

use crate::formats::by_go_pprof;

#[test]
fn py_spys_and_tachyons_lines_are_counted_once_for_their_function() {
    let scratch = Scratch::default();
    let [py_spy, tachyon] = ["py-spy", "tachyon"].map(|name| Saved(scratch.path(name)));
    let workload = Interpreter::debian().run("recursion.py", &["1", "0"]);
    // It sometimes exits with an error after it has written the profile.
    Command::new(tool("py-spy"))
        .args(["record", "--format=raw", "-o", &py_spy.0, "--"])
        .args(&workload)
        .output()
        .unwrap();
    let mut sampling = Command::new(Interpreter::conda("3.15").program);
    sampling.args(["-m", "profiling.sampling", "run", "--collapsed", "-o", &tachyon.0]);
    stdout(sampling.args(&workload[workload.len() - 3..]).current_dir(scratch.path("")));

    for file in [&py_spy, &tachyon] {
        let text = std::fs::read_to_string(&file.0).unwrap();
        let counts = |with: &str| -> u64 {
            let lines = text.lines().filter(|line| line.contains(with));
            lines.map(|line| line.rsplit(' ').next().unwrap().parse::<u64>().unwrap()).sum()
        };
        let table = file.table(&[]);
        let foo = table.row("foo");
        assert_eq!(
            (table.samples, foo.cumul, foo.kind.as_deref()),
            (counts(""), counts("foo"), Some("python"))
        );
        assert_in("its mean depth", foo.frames as f64 / foo.cumul as f64, 50.0..);
        assert_eq!(table.total_ns, 0, "the file does not say how long a sample is");
    }
    let timed = py_spy.table(&["--frequency=100"]);
    assert_eq!(timed.total_ns, timed.samples * 10_000_000);
    assert!(failure(py_spy.query().args(["-o", &scratch.path("out.pstats")])).contains("--frequency"));
}

#[test]
fn gos_own_profile_has_the_counts_that_pprof_gives() {
    let scratch = Scratch::default();
    let (file, goroot) =
        (Saved(scratch.path("cpu")), stdout(Command::new(tool("go")).args(["env", "GOROOT"])));
    stdout(Command::new(tool("gofmt")).args([
        "-l",
        "-cpuprofile",
        &file.0,
        &format!("{}/src/cmd/compile/internal/ssa", goroot.trim()),
    ]));
    let (table, (counts, total)) = (file.table(&["--sort=cumul"]), by_go_pprof(&file.0));
    assert_eq!((table.samples, table.period_ns), (total, 10_000_000));
    assert!(total > 10 && table.rows.iter().any(|row| row.recursive > 0));
    for row in table.rows.iter().filter(|row| row.name.starts_with("go/") && !row.name.contains('[')).take(20)
    {
        assert_eq!(counts(&row.name), [row.own, row.cumul], "{}", row.name);
    }

    std::fs::write(scratch.path("folded"), "main 3").unwrap();
    assert!(
        failure(file.query().args(["-i", &scratch.path("folded")])).contains("cannot be added to CPU time")
    );
}
