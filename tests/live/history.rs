//! History on disk, through stops, kills and mishaps.

use std::process::Command;
use std::time::Duration;

use profiler_history::{History, Limits, Query, Uptime};
use profiler_report::{Coverage, Frame, Function, Profile, StackId, Thread, Weight};
use profiler_tests::{
    Background, Daemon, Scratch, Source, Steal, Table, assert_in, failure, guest, program, wait_until,
};
use rustix::process::Signal;

fn spinner(scratch: &Scratch) -> Background {
    Background::spawn(Command::new(scratch.compile_lives("spinner", &[])).args(["spin", "600"]))
}

fn stop(mut daemon: Daemon) {
    daemon.process.signal(Signal::TERM);
    assert!(daemon.process.0.wait().unwrap().success());
}

fn said(daemon: &Daemon, list: &str, words: &str) -> bool {
    daemon.status()[list].as_array().unwrap().iter().any(|line| line.as_str().unwrap().contains(words))
}

#[test]
fn history_outlives_the_daemon_the_binary_and_the_frequency() {
    let scratch = Scratch::default();
    let (target, folder) = (spinner(&scratch), format!("--data-dir={}", scratch.path("history")));
    let daemon = Daemon::on(&target.pid(), &[&folder, "--frequency=499", "--label=zone=a"]);
    let (start, steal) = (target.cpu_seconds(), Steal::start());
    // Whichever side of the disk a window is on at the moment, it counts once.
    wait_until("a window is on the disk", || {
        let (before, samples, after) =
            (daemon.status()["stored"].clone(), daemon.table(&[]).samples, daemon.status());
        assert!((before.as_u64()..=after["stored"].as_u64()).contains(&Some(samples)));
        after["history_bytes"].as_u64() > Some(0) && samples > 500
    });
    let second = Command::new(program("profilerd"))
        .args([&folder, "--pid", &target.pid(), "--socket", &scratch.path("other")])
        .output();
    assert!(
        String::from_utf8(second.unwrap().stderr).unwrap().contains("another daemon keeps its history in")
    );
    target.signal(Signal::STOP);
    let (first, mut seconds) = (daemon.table(&[]), target.cpu_seconds() - start);
    let covered_from =
        serde_json::from_str::<serde_json::Value>(&profiler_tests::stdout(daemon.query().arg("-fjson")))
            .unwrap();
    assert!(covered_from["start_unix_ns"].as_i64() >= daemon.status()["started_unix_ns"].as_i64());
    stop(daemon);
    std::fs::remove_file(scratch.path("spinner")).unwrap();

    let daemon = Daemon::on(&target.pid(), &[&folder, "--frequency=199"]);
    let again = daemon.table(&["--label=zone=a"]);
    assert_eq!((again.samples, again.row("spinner").cumul), (first.samples, first.row("spinner").cumul));
    assert!(said(&daemon, "events", "frequency changed from 499 Hz") && !said(&daemon, "events", "cut off"));
    let start = target.cpu_seconds();
    target.signal(Signal::CONT);
    wait_until("it has run on", || target.cpu_seconds() > start + 1.0);
    target.signal(Signal::STOP);
    seconds += target.cpu_seconds() - start;
    steal.assert_seconds(
        "the time at both frequencies",
        daemon.table(&[]).total_ns as f64 / 1e9,
        seconds,
        0.95..1.05,
    );
    assert_eq!(daemon.table(&["--by=zone"]).rows.len(), 2);
}

#[test]
fn a_kill_costs_at_most_ten_seconds_and_damage_only_its_own_windows() {
    let scratch = Scratch::default();
    let (target, folder) = (spinner(&scratch), format!("--data-dir={}", scratch.path("history")));
    let daemon = Daemon::on(&target.pid(), &[&folder]);
    wait_until("it has samples", || daemon.status()["stored"].as_u64() > Some(20));
    let stored = daemon.table(&[]).samples;
    std::thread::sleep(Duration::from_secs(10));
    drop(daemon);
    target.signal(Signal::STOP);
    let daemon = Daemon::on(&target.pid(), &[&folder]);
    let kept = daemon.table(&[]).samples;
    assert!(kept >= stored && said(&daemon, "events", "the last daemon was cut off"));
    stop(daemon);

    let broken = scratch.path("history/history-00000000.sqlite");
    std::fs::write(&broken, [0x5a; 9000]).unwrap();
    let daemon = Daemon::on(&target.pid(), &[&folder]);
    wait_until("the file is set aside", || {
        said(&daemon, "problems", "history-00000000.1.damaged is damaged")
    });
    assert_eq!(std::fs::read(broken.replace("sqlite", "1.damaged")).unwrap(), [0x5a; 9000]);
    assert_eq!(daemon.table(&[]).samples, kept);
}

#[test]
fn a_full_disk_loses_nothing_that_memory_can_hold() {
    let scratch = Scratch::default();
    let (target, disk) = (spinner(&scratch), scratch.path("disk"));
    let script = format!(
        "mkdir {disk}; mount -t tmpfs -o size=1m none {disk}; cat /dev/zero >{disk}/filler; exec \"$@\""
    );
    let mut command = Command::new("unshare");
    command.args(["--mount", "sh", "-c", &script, "sh"]).arg(program("profilerd"));
    let daemon = Daemon::start(command.args(["--pid", &target.pid(), "--data-dir", &disk]));
    wait_until("it says so", || said(&daemon, "problems", "history cannot be written"));
    target.signal(Signal::STOP);
    let samples = daemon.table(&[]).samples;
    std::fs::remove_file(format!("/proc/{}/root{disk}/filler", daemon.process.pid())).unwrap();
    wait_until("it writes again", || said(&daemon, "events", "being written again"));
    let status = daemon.status();
    assert!(
        status["history_bytes"].as_u64() > Some(0) && status["problems"] == serde_json::json!([]),
        "{status}"
    );
    assert_eq!((daemon.table(&[]).samples, &status["taken"]), (samples, &samples.into()));
}

#[test]
fn a_store_from_a_newer_version_is_refused() {
    let scratch = Scratch::default();
    let mut header = [&b"SQLite format 3\0"[..], &[0; 84]].concat();
    header[63] = 99;
    header[68..72].copy_from_slice(b"prfd");
    std::fs::write(scratch.path("history-00000001.sqlite"), header).unwrap();
    let mut daemon = Command::new(program("profilerd"));
    daemon.args([
        "--pid",
        &std::process::id().to_string(),
        "--socket",
        &scratch.path("socket"),
        "--data-dir",
        &scratch.path(""),
    ]);
    assert!(failure(&mut daemon).contains("has format version 99, which needs a newer profilerd"));
}

const LIMITS: Limits = Limits { retention_ns: u64::MAX, disk_bytes: 1 << 30, definition_bytes: 20_000 };

/// Window N has N samples in a function named N.
fn read_windows(history: &History) -> Vec<u64> {
    let (selector, mut profile) = (Default::default(), Profile::default());
    let query = Query {
        span: 0..i64::MAX,
        selector: &selector,
        keeps_threads: true,
        most_bytes: 1 << 30,
        is_cancelled: &false.into(),
    };
    history.view().read(&query, &mut profile).unwrap();
    assert_eq!((&profile.coverage.missing, history.files_set_aside()), (&Vec::new(), Vec::new()));
    let rows =
        profiler_report::table(&profile, profiler_report::GroupBy::Function, profiler_report::SortBy::Self_)
            .rows;
    rows.iter()
        .rev()
        .map(|row| row.name.parse().ok().filter(|number| *number == row.self_samples).unwrap())
        .collect()
}

/// Writes windows until it is killed, and prints each one's number once it is committed. They are ten
/// minutes apart, so that it is killed in sums, thinning and new files too.
fn write_for_ever(folder: &str) -> ! {
    let mut history = History::open(folder.as_ref(), LIMITS, &Uptime { boot_id: "a".into(), ns: 0 }).unwrap();
    let first = read_windows(&history).len() as u64 + 1;
    println!("ready");
    for number in first.. {
        let (start_unix_ns, uptime_ns) =
            (number as i64 * 600_000_000_000, (number - first) as i64 * 600_000_000_000);
        let mut profile = Profile::covering(Coverage {
            start_unix_ns,
            end_unix_ns: start_unix_ns + 1,
            period_ns: 1,
            ..Coverage::default()
        });
        let function = profile.add_function(Function { name: number.to_string(), ..Function::default() });
        let frame = profile.add_frame(Frame { function, file: String::new(), line: 0 });
        let (thread, stack) =
            (profile.add_thread(Thread::default()), profile.add_call(StackId::EMPTY, frame));
        profile.add_samples(thread, stack, Weight { samples: number, ns: number });
        history.append(&profile, uptime_ns).unwrap();
        println!("{number}");
        history.tidy(uptime_ns).unwrap();
    }
    unreachable!()
}

#[test]
fn a_hundred_kills_leave_every_committed_window() {
    use std::io::{BufRead, BufReader};
    if let Ok(folder) = std::env::var("WRITE_HISTORY_IN") {
        write_for_ever(&folder);
    }
    let (scratch, mut committed) = (Scratch::default(), 0);
    for kill in 0..100u64 {
        let mut writer = Command::new(std::env::current_exe().unwrap());
        writer.args(["--exact", "--nocapture", "history::a_hundred_kills_leave_every_committed_window"]);
        let mut writer = Background::spawn(
            writer.env("WRITE_HISTORY_IN", scratch.path("")).stdout(std::process::Stdio::piped()),
        );
        let mut lines = BufReader::new(writer.0.stdout.take().unwrap()).lines().map(Result::unwrap);
        assert!(lines.any(|line| line.ends_with("ready")), "the store did not open after kill {kill}");
        std::thread::sleep(Duration::from_micros(kill * 7919 % 40_000));
        drop(writer);
        committed = lines.last().map_or(committed, |last| last.parse().unwrap());
        let history =
            History::open(scratch.path("").as_ref(), LIMITS, &Uptime { boot_id: "a".into(), ns: 0 });
        let windows = read_windows(&history.unwrap());
        assert!(windows.len() as u64 >= committed && windows.iter().copied().eq(1..=windows.len() as u64));
    }
    assert!(committed > 200, "only {committed} windows were written");
}

#[test]
#[ignore = "slow"]
fn a_hundred_kills_of_the_daemon_itself() {
    let scratch = Scratch::default();
    let (target, folder) = (spinner(&scratch), format!("--data-dir={}", scratch.path("history")));
    let mut kept = 0;
    for kill in 0..100u64 {
        let daemon = Daemon::on(&target.pid(), &[&folder, "--frequency=997"]);
        let table = daemon.table(&["--since=1h"]);
        assert!(
            table.samples + 1000 >= kept && table.missing.is_empty() && !said(&daemon, "problems", "damaged")
        );
        kept = table.samples;
        // Windows are written just after each fifth second.
        let now_ms = std::time::UNIX_EPOCH.elapsed().unwrap().as_millis() as u64;
        let wait_ms = if kill % 4 == 0 { 5000 - now_ms % 5000 + kill * 37 % 300 } else { kill * 7919 % 500 };
        std::thread::sleep(Duration::from_millis(wait_ms));
    }
    assert!(kept > 20_000);
}

const JUMPS: &str = r#"
profilerd &
until profctl status >/dev/null 2>&1; do kill -0 $! || exit; sleep 0.2; done
for jump in 0 315360000 -315370000; do
    date -s @$(($(date +%s) + jump)) >/dev/null
    deep 3 1; sleep 3
done
profctl status --format json
profctl query --format json --since 2000-01-01 --until 2200-01-01 --comm deep
"#;

#[test]
fn a_jump_of_the_clock_loses_nothing() {
    let scratch = Scratch::default();
    let printed = guest::run(2, JUMPS, &[scratch.compile("deep.c", "deep", &[])]);
    let (status, table) = printed.split_once('\n').unwrap_or_else(|| panic!("{printed}"));
    assert!(status.contains("s ahead") && status.contains("s back"), "{status}");
    assert_in("its seconds", serde_json::from_str::<Table>(table).unwrap().total_ns as f64 / 1e9, 2.6..3.4);
}
