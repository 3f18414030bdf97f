//! History on disk, through stops, kills and mishaps.

use std::ops::Range;
use std::process::Command;
use std::time::Duration;

use profiler_history::{History, Importer, Limit, Limits, Query, Shape, Uptime};
use profiler_report::{Coverage, Frame, Function, Profile, StackId, Thread, Weight};
use profiler_tests::{
    Background, Daemon, Page, Scratch, Source, Steal, Table, assert_in, browse, failure, guest, in_pairs,
    program, stdout, wait_until,
};
use rustix::process::Signal;
use serde_json::Value;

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

fn now_ns() -> i64 {
    std::time::UNIX_EPOCH.elapsed().unwrap().as_nanos() as i64
}

fn json(command: &mut Command) -> Value {
    serde_json::from_str(&stdout(command.arg("--format=json"))).unwrap()
}

fn span(of: &Value) -> Range<i64> {
    of["start_unix_ns"].as_i64().unwrap()..of["end_unix_ns"].as_i64().unwrap()
}

fn holes(table: &Value) -> Vec<Range<i64>> {
    table["holes"].as_array().unwrap().iter().map(span).collect()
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
    let covered_from = json(&mut daemon.query());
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
fn downtime_is_a_hole_in_every_interface_and_idle_time_is_none() {
    let scratch = Scratch::default();
    let (target, folder) = (spinner(&scratch), format!("--data-dir={}", scratch.path("history")));
    let (daemon, saved) = (Daemon::on(&target.pid(), &[&folder]), scratch.path("first.pb.gz"));
    wait_until("it has samples", || daemon.table(&[]).samples > 20);
    target.signal(Signal::STOP);
    stdout(daemon.query().args(["-o", &saved]));
    let stopping_ns = now_ns();
    stop(daemon);
    let stopped_ns = now_ns();
    std::thread::sleep(Duration::from_secs(1));
    let starting_ns = now_ns();
    let daemon = Daemon::on(&target.pid(), &[&folder]);
    let started_ns = now_ns();

    let table = json(&mut daemon.query());
    let [hole] = &holes(&table)[..] else { panic!("{table}") };
    assert!((stopping_ns..stopped_ns).contains(&hole.start) && (starting_ns..started_ns).contains(&hole.end));
    let words = format!("missing: {:.2} s of the span", (hole.end - hole.start) as f64 / 1e9);
    let text = stdout(&mut daemon.query());
    assert!(text.contains(&words) && text.contains("\nholes: from "), "{text}");
    for (method, holes) in
        [("GetTable", "/coverage/holes"), ("GetProfile", "/coverage/holes"), ("GetTimeline", "/holes")]
    {
        let mut grpcurl = Command::new(xtask::tools::tool("grpcurl"));
        grpcurl.args([
            "-plaintext",
            &format!("unix://{}", daemon.socket),
            &format!("profiler.v1.Profiler/{method}"),
        ]);
        let answer: Value = serde_json::from_str(&stdout(&mut grpcurl)).unwrap();
        let expected =
            serde_json::json!([{"startUnixNs": hole.start.to_string(), "endUnixNs": hole.end.to_string()}]);
        assert_eq!(answer.pointer(holes), Some(&expected), "{method}");
    }
    let range = format!("{}-{}", hole.start / 1_000_000 - 500, hole.end / 1_000_000 + 500);
    browse("hole", &[&Page::serve(daemon.profctl().arg("ui")).address, &range]);

    // A daemon that began later knows nothing of the hole either.
    let later = Daemon::on(&target.pid(), &[]);
    let mut both = profiler_tests::profctl();
    both.args([&daemon, &later].map(|each| format!("--server=unix:{}", each.socket)));
    browse("hole", &[&Page::serve(both.arg("ui")).address, &range]);

    // Neither the hole nor the future is time in which the program was idle.
    let diff = json(daemon.profctl().args(["diff", &saved, "1h..2200-01-01"]));
    let length = |span: &Range<i64>| (span.end - span.start) as f64;
    let (before, after) = (span(&diff["before"]), span(&diff["after"]));
    assert!(after.end < now_ns() && holes(&diff["after"]) == holes(&table), "{diff}");
    let scale = (length(&after) - length(hole)) / length(&before);
    assert_in("the scale's error", diff["scale"].as_f64().unwrap() - scale, -1e-9..1e-9);

    // Time without waits is a hole in wall time, but the daemon was sampling in it.
    stop(daemon);
    let daemon = Daemon::on(&target.pid(), &[&folder, "--off-cpu"]);
    let [cpu, wall] = ["--mode=cpu", "--mode=wall"].map(|mode| json(daemon.query().arg(mode)));
    assert_eq!(wall["missing"], serde_json::json!([profiler_history::NO_WAITS, cpu["missing"][0]]));
    assert_eq!(holes(&wall), std::slice::from_ref(&(span(&cpu).start..holes(&cpu)[1].end)));
}

#[test]
fn a_truncated_file_and_a_removed_folder_leave_holes() {
    let scratch = Scratch::default();
    let (target, folder) = (spinner(&scratch), scratch.path("history"));
    let daemon = Daemon::on(&target.pid(), &["--data-dir", &folder]);
    wait_until("a window is on the disk", || daemon.status()["history_bytes"].as_u64() > Some(0));
    let whole = json(&mut daemon.query());
    assert_eq!((holes(&whole), &whole["missing"]), (Vec::new(), &serde_json::json!([])));
    let assert_hole_at_start = || {
        let table = json(&mut daemon.query());
        assert_eq!(holes(&table).first().map(|hole| hole.start), Some(span(&whole).start), "{table}");
    };

    let file = std::fs::File::options().write(true).open(format!("{folder}/history-00000001.sqlite"));
    file.unwrap().set_len(8192).unwrap();
    assert_hole_at_start();
    wait_until("the file is set aside", || said(&daemon, "problems", "is damaged"));
    assert_hole_at_start();

    wait_until("the folder is removed", || std::fs::remove_dir_all(&folder).is_ok());
    let removed_ns = now_ns();
    let has_file = |mut files: std::fs::ReadDir| {
        files.any(|file| file.unwrap().path().extension() == Some("sqlite".as_ref()))
    };
    wait_until("history is written again", || std::fs::read_dir(&folder).is_ok_and(has_file));
    assert_hole_at_start();
    assert!(holes(&json(&mut daemon.query())).iter().all(|hole| hole.end < removed_ns));
    let mut second = Command::new(program("profilerd"));
    second.args(["--data-dir", &folder, "--pid", &target.pid(), "--socket", &scratch.path("other")]);
    assert!(failure(&mut second).contains("another daemon keeps its history in"));
}

#[test]
fn a_folder_that_is_removed_for_good_ends_the_daemon() {
    let idle = Background::spawn(Command::new("sleep").arg("600"));
    // As under the systemd unit, and as in a pod.
    let cases = [
        (
            "mount --bind host host; mount --bind host/data host/data; mount -o remount,bind,ro host",
            "host/data",
            "Read-only",
        ),
        ("mount --bind host/data pod", "pod", "still mounted"),
    ];
    in_pairs(cases, |(mounts, folder, cause)| {
        let scratch = Scratch::default();
        let script = format!("cd {}; mkdir -p host/data pod; {mounts}; exec \"$@\"", scratch.path(""));
        let mut command = Command::new("unshare");
        command.args(["--mount", "sh", "-ec", &script, "sh"]).arg(program("profilerd"));
        let mut daemon =
            Daemon::start(command.args(["--pid", &idle.pid(), "--data-dir", &scratch.path(folder)]));
        wait_until("the folder is removed", || std::fs::remove_dir_all(scratch.path("host/data")).is_ok());
        wait_until("the daemon exits", || daemon.process.0.try_wait().unwrap().is_some());
        let log = daemon.log();
        let last = log.lines().last().unwrap();
        assert!(last.contains("was removed and cannot be made again") && last.contains(cause), "{log}");
        assert_eq!(daemon.process.0.wait().unwrap().code(), Some(1));
    });
}

#[test]
fn what_a_full_disk_drops_at_a_stop_counts_as_lost() {
    let scratch = Scratch::default();
    let (target, disk) = (spinner(&scratch), scratch.path("disk"));
    let script = format!(
        "mkdir {disk}; mount -t tmpfs -o size=1m none {disk}; cat /dev/zero >{disk}/filler; mkdir {disk}/history; sleep 600"
    );
    let holder = Background::spawn(
        Command::new("unshare").args(["--mount", "sh", "-c", &script]).stderr(std::process::Stdio::null()),
    );
    let disk = format!("/proc/{}/root{disk}", holder.pid());
    let folder = format!("{disk}/history");
    wait_until("the disk is full", || std::fs::exists(&folder).unwrap());
    let daemon = Daemon::on(&target.pid(), &["--data-dir", &folder]);
    wait_until("it has samples", || daemon.table(&[]).samples > 20);
    target.signal(Signal::STOP);
    let before = json(&mut daemon.query());
    stop(daemon);
    // While the disk stays full, neither a kill nor a stop changes the count.
    drop(Daemon::on(&target.pid(), &["--data-dir", &folder]));
    stop(Daemon::on(&target.pid(), &["--data-dir", &folder]));

    std::fs::remove_file(format!("{disk}/filler")).unwrap();
    // The second start reads from the disk what the first was told.
    for _ in 0..2 {
        let daemon = Daemon::on(&target.pid(), &["--data-dir", &folder]);
        let after = json(&mut daemon.query());
        assert_eq!((&after["samples"], &after["lost"]), (&0.into(), &before["samples"]));
        assert!(
            span(&after).start == span(&before).start && holes(&after)[0].start < span(&before).end,
            "{after}"
        );
        stop(daemon);
    }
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
        shape: &Shape::Profile,
        limit: Limit::NONE,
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
    let mut history = Importer::from(
        History::open(folder.as_ref(), LIMITS, &Uptime { boot_id: "a".into(), ns: 0 }).unwrap(),
    );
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
        history.import(&profile, uptime_ns).unwrap();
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
        let third = lines.nth(2);
        std::thread::sleep(Duration::from_micros(kill * 7919 % 40_000));
        drop(writer);
        committed = lines.last().or(third).unwrap().parse().unwrap();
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
            table.samples + 1000 >= kept
                && table.missing.iter().all(|missing| missing.contains("not sampling"))
                && !said(&daemon, "problems", "damaged")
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
    let printed = guest::run(guest::Guest::Linux6_1, 2, JUMPS, &[scratch.compile("deep.c", "deep", &[])]);
    let (status, table) = printed.split_once('\n').unwrap_or_else(|| panic!("{printed}"));
    assert!(status.contains("s ahead") && status.contains("s back"), "{status}");
    let skipped: Vec<_> =
        holes(&serde_json::from_str(table).unwrap()).iter().map(|hole| hole.end - hole.start).collect();
    let [back, ahead] = skipped[..] else { panic!("{table}") };
    assert_in("the seconds skipped by the jump ahead", ahead as f64 / 1e9 - 315_360_000.0, -2.0..2.0);
    assert_in("the seconds left by the jump back", back as f64 / 1e9, 9000.0..10_000.0);
    assert_in("its seconds", serde_json::from_str::<Table>(table).unwrap().total_ns as f64 / 1e9, 2.6..3.4);
}
