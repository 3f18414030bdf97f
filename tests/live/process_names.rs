//! The names of processes that set a title, and of `multiprocessing`'s workers.

use std::collections::BTreeSet;

use profiler_tests::{Daemon, Interpreter, Source, Talking, in_pairs, record, wait_until, workload};
use xtask::tools::python_packages;

fn names(source: &impl Source, filters: &[&str]) -> BTreeSet<String> {
    source.table(&[&["--by=comm"], filters].concat()).rows.into_iter().map(|row| row.name).collect()
}

#[test]
fn a_title_keeps_what_tells_a_process_apart_and_no_argument() {
    let titles =
        ["gunicorn: worker [shop]", "gunicorn: worker [blog] --key secret", "a-shop --password secret"];
    let python = Interpreter::debian().with("PYTHONPATH", python_packages("setproctitle"));
    let gate = ["sh", "-c", "read line; exec \"$@\"", "sh"].map(String::from);
    let mut target = Talking::start(&[&gate[..], &python.run("titled.py", &titles)].concat());
    let start = |target: &Talking| Daemon::on(&target.pid(), &["--frequency=997"]);
    let early = start(&target);
    target.say("go");
    titles.iter().for_each(|_| drop(target.hear()));
    let late = start(&target);

    let kept = ["gunicorn: worker [shop]", "gunicorn: worker [blog]"].map(String::from).into();
    for daemon in [&early, &late] {
        wait_until("all have been sampled", || {
            names(daemon, &["--comm=gunicorn: worke"]).is_superset(&kept)
                && !names(daemon, &["--comm=a-shop --passwo"]).is_empty()
        });
        assert!(names(daemon, &[]).iter().all(|name| !name.contains("secret") && !name.contains("password")));
        assert_eq!(names(daemon, &["--comm", titles[0]]), [titles[0].into()].into());
    }
    assert!(names(&early, &["--comm=titled.py"]).is_superset(&kept));
}

fn check_workers(versions: Vec<Interpreter>) {
    let cases = Vec::from_iter(
        versions.iter().flat_map(|python| ["spawn", "forkserver"].map(|method| (python, method))),
    );
    in_pairs(cases, |(python, method)| {
        let recorded = record(&python.run("spawning.py", &[method, "secret"]));
        let program = python.program.rsplit('/').next().unwrap();
        let worker = names(&recorded, &["--focus=^burn$", "--pid", recorded.printed.trim()]);
        assert_eq!(worker, [format!("{program} {}", workload("spawning.py"))].into(), "{method}");
    });
}

#[test]
fn workers_of_multiprocessing_are_known_by_their_script() {
    check_workers(vec![Interpreter::debian(), Interpreter::conda("3.15")]);
}

#[test]
#[ignore = "slow"]
fn workers_of_multiprocessing_are_known_by_their_script_on_every_version() {
    check_workers(Interpreter::versions());
}
