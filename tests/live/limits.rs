//! The daemon stays small, and its books balance, whatever the host does.

use std::process::Command;
use std::time::{Duration, SystemTime};

use profiler_tests::{
    Background, Daemon, Interpreter, Scratch, Source, Steal, assert_in, record_prepared, stdout, wait_until,
};
use rustix::process::Signal;

fn run(words: &[String]) -> String {
    stdout(Command::new(&words[0]).args(&words[1..]))
}

/// Runs batches of distinct binaries. Gives the daemon's memory and open files after each.
fn churn(batches: &[u32]) -> Vec<(f64, usize)> {
    let scratch = Scratch::default();
    let program = scratch.compile_lives("placeholder", &["-g"]);
    let daemon = Daemon::on(&std::process::id().to_string(), &[]);
    let lasting =
        Background::spawn(Command::new(scratch.compile_lives("lasting", &[])).args(["spin", "6000"]));
    lasting.signal(Signal::STOP);
    let (idle_files, mut first) = (daemon.footprint().1, 0);
    let footprints = batches.iter().map(|count| {
        run(&Interpreter::debian().run("distinct.py", &[&program, &first.to_string(), &count.to_string()]));
        first += count;
        wait_until("the unused files are closed", || daemon.footprint().1 < idle_files + 400);
        println!("after {first}: {:?}", daemon.footprint());
        daemon.footprint()
    });
    let footprints = footprints.collect();
    lasting.signal(Signal::CONT);
    wait_until("the lasting process has samples", || daemon.table(&["--comm=lasting"]).samples > 10);
    daemon.folded(&["--comm=lasting"]).assert_nearly_all("lasting", 10, |stack| stack[0] == "_start");
    let copies =
        daemon.table(&["--focus=^copy_"]).rows.into_iter().filter(|row| row.name.starts_with("copy_0"));
    assert!(
        copies
            .into_iter()
            .all(|row| row.module.unwrap().ends_with(&format!("-{}", row.name[5..].parse::<u32>().unwrap())))
    );
    footprints
}

#[test]
fn two_thousand_distinct_binaries_leave_it_small() {
    assert_in("its megabytes", churn(&[2000])[0].0, ..150.0);
}

#[test]
#[ignore = "slow"]
fn ten_times_as_many_binaries_leave_it_no_larger() {
    let [(early, _), (late, _)] = churn(&[2000, 20_000])[..] else { unreachable!() };
    assert_in("its megabytes", late, ..150f64.min(early + 10.0));
}

#[test]
fn by_default_unwind_tables_larger_than_pytorchs_fit_and_cost_an_idle_host_nothing() {
    let scratch = Scratch::default();
    // 112 MiB of rows, where PyTorch with CUDA has 99.
    let vast = scratch.compile("vast.c", "vast", &["-DROWS=14680064"]);
    let recorded = record_prepared(&[&vast, "0.3"]);
    recorded
        .folded(&[])
        .assert_nearly_all("vast", 250, |stack| stack[0] == "_start" && stack.contains(&"main".into()));

    let idle = Background::spawn(Command::new("sleep").arg("600"));
    let [default, least] =
        [&[][..], &["--unwind-memory=4MiB"]].map(|options| Daemon::on(&idle.pid(), options).footprint().0);
    assert_in("the megabytes that the default costs", default - least, ..3.0);
}

/// Pauses the daemon beside a deep stack, and a stream of new programs that overflows perf's rings.
/// Samples are lost only once thousands of shortened ones have filled the ring buffer.
fn pause(seconds: f64, frequency: &str) {
    let scratch = Scratch::default();
    let (deep, brief) =
        (scratch.compile("deep.c", "deep", &[]), scratch.compile_lives("brief", &["-no-pie"]));
    let target = Background::spawn(Command::new(deep).args(["2000", "600"]));
    let other = scratch.compile_lives("other", &["-no-pie"]);
    let script = format!("read go; while :; do {brief} spin 0 {other} spin 0 || exit; done");
    let mut churning =
        Background::spawn(Command::new("sh").args(["-c", &script]).stdin(std::process::Stdio::piped()));
    let daemon = Daemon::on(&target.pid(), &["--pid", &churning.pid(), frequency]);
    let (start, steal) = (target.cpu_seconds(), Steal::start());
    daemon.process.signal(Signal::STOP);
    drop(churning.0.stdin.take());
    wait_until("the pause is over", || target.cpu_seconds() > start + seconds);
    assert!(churning.0.try_wait().unwrap().is_none(), "a target failed");
    [&target, &churning].iter().for_each(|process| process.signal(Signal::STOP));
    let cpu_seconds = target.cpu_seconds() - start + churning.family_cpu_seconds();
    let resumed = SystemTime::now();
    daemon.process.signal(Signal::CONT);

    let (table, status) = (daemon.table(&[]), daemon.status());
    println!("{} stored and {} lost, for {cpu_seconds:.2} s", table.samples, table.lost);
    assert_eq!(
        (&status["taken"], &status["stored"]),
        (&(table.lost + table.samples).into(), &table.samples.into())
    );
    assert_eq!(status["lost"]["ring_buffer_full"], table.lost);
    steal.assert_seconds("taken", table.seconds(table.lost + table.samples), cpu_seconds, 0.95..1.07);
    assert!(table.lost > table.samples && table.samples > 50);
    assert!(stdout(&mut daemon.query()).contains(&format!("lost: {} (ring_buffer_full", table.lost)));
    assert!(daemon.table(&["--comm=brief"]).rows.iter().all(|row| row.module.as_deref() != Some("other")));
    if seconds > 20.0 {
        let ago = (resumed.elapsed().unwrap() + Duration::from_secs(15)).as_secs();
        let middle = daemon.table(&[&format!("--since={}s", ago + 1), &format!("--until={ago}s")]);
        assert!(middle.samples == 0 && middle.lost > 400, "{middle:?}");
    }
}

#[test]
fn a_short_pause_costs_a_deep_stack_its_callers_and_no_one_their_time() {
    let scratch = Scratch::default();
    let program = scratch.compile("deep.c", "deep", &[]);
    let [deep, shallow] =
        ["8000", "5"].map(|depth| Background::spawn(Command::new(&program).args([depth, "600"])));
    let daemon = Daemon::on(&deep.pid(), &["--pid", &shallow.pid(), "--frequency=997"]);
    let stacks = |target: &Background| daemon.folded(&["--pid", &target.pid()]);
    wait_until("the tables are loaded", || daemon.status()["stored"].as_u64() > Some(200));
    daemon.process.signal(Signal::STOP);
    // 64 MB of samples.
    let start = deep.cpu_seconds();
    wait_until("the pause is over", || deep.cpu_seconds() > start + 0.5);
    [&deep, &shallow].iter().for_each(|process| process.signal(Signal::STOP));
    daemon.process.signal(Signal::CONT);

    assert_eq!(daemon.table(&[]).lost, 0);
    assert!(stacks(&deep).count(|stack| stack == ["[stack too costly]", "bottom"]) > 0);
    assert_eq!(stacks(&shallow).count(|stack| stack[0] == "[stack too costly]"), 0);
}

#[test]
fn a_paused_daemon_reports_what_it_lost() {
    pause(3.0, "--frequency=4999");
}

#[test]
#[ignore = "slow"]
fn a_pause_of_30_seconds_is_reported_where_it_happened() {
    pause(30.0, "--frequency=997");
}

#[test]
fn status_names_the_processes_whose_stacks_are_incomplete() {
    let scratch = Scratch::default();
    let target =
        Background::spawn(Command::new(scratch.compile("deep.c", "deep", &[])).args(["9000", "600"]));
    let daemon = Daemon::on(&target.pid(), &[]);
    wait_until("it has samples", || daemon.status()["stored"].as_u64() > Some(10));
    let status = stdout(daemon.profctl().arg("status"));
    assert!(
        status
            .lines()
            .any(|line| line.contains(&format!("deep (pid {})", target.pid())) && line.contains("truncated")),
        "{status}"
    );
}
