//! ClickHouse: Debian's servers as two shards, and today's engine.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::ops::Range;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

use profiler_proto::v1::{Filter, Timeline};
use profiler_report::{Profile, Thread, WALL};
use profiler_tests::simulated::{SECOND, date, now_s, random, window_of, write_history};
use profiler_tests::{
    Authority, Background, Daemon, Fleet, Interpreter, Scratch, Shards, Source, failure, free_port, profctl,
    program, stdout, wait_until,
};
use rustix::process::Signal;
use serde_json::{Value, json};

const HOSTILE: &str = "x'); DROP TABLE profilerd.samples; --\\ é\t{y}";

/// What must not depend on who is asked.
fn answer(command: &mut Command, arguments: &[&str]) -> Vec<String> {
    let text = stdout(command.args(arguments));
    let mut parts: Vec<String> = match serde_json::from_str::<Value>(&text) {
        Ok(table) => {
            let totals =
                ["samples", "total_ns", "lost", "incomplete"].map(|key| format!("{key} {}", table[key]));
            table["rows"].as_array().unwrap().iter().map(Value::to_string).chain(totals).collect()
        }
        Err(_) => text.lines().map(String::from).collect(),
    };
    parts.sort();
    parts
}

fn of_all<'a>(daemons: impl IntoIterator<Item = &'a Daemon>, command: &str) -> Command {
    let mut all = profctl();
    all.args(daemons.into_iter().map(|daemon| format!("--server=unix:{}", daemon.socket))).arg(command);
    all
}

fn exporter(daemon: &Daemon) -> Value {
    daemon.status()["exporters"][0].clone()
}

fn await_export(daemon: &Daemon) {
    wait_until("all is exported", || {
        let status = exporter(daemon);
        assert_eq!(status["failure"], "");
        status["backlog_ns"] == 0
    });
}

fn stop(mut daemon: Daemon) {
    daemon.process.signal(Signal::TERM);
    assert!(daemon.process.0.wait().unwrap().success(), "{}", daemon.log());
}

/// Stands before a shard. Once it is given a table, it keeps back the answer to the next insert there.
struct Tap {
    url: String,
    table: Arc<Mutex<Option<String>>>,
    kept_back: mpsc::Receiver<TcpStream>,
}

impl Tap {
    fn before(port: u16) -> Self {
        let (listener, (keep, kept_back)) = (TcpListener::bind("127.0.0.1:0").unwrap(), mpsc::channel());
        let tap = Self {
            url: format!("http://{}", listener.local_addr().unwrap()),
            table: Arc::default(),
            kept_back,
        };
        let table = tap.table.clone();
        std::thread::spawn(move || {
            for mut client in listener.incoming().flatten() {
                let Ok(mut server) = TcpStream::connect(("127.0.0.1", port)) else { continue };
                let (mut from, mut to) = (client.try_clone().unwrap(), server.try_clone().unwrap());
                let (table, keep, is_hit) = (table.clone(), keep.clone(), Arc::new(AtomicBool::new(false)));
                let hit = is_hit.clone();
                std::thread::spawn(move || {
                    let mut bytes = [0; 1 << 16];
                    while let Ok(length @ 1..) = from.read(&mut bytes) {
                        let text = String::from_utf8_lossy(&bytes[..length]);
                        let is_wanted =
                            |table: &mut String| text.contains(&format!("INSERT INTO profilerd.{table}"));
                        hit.fetch_or(table.lock().unwrap().take_if(is_wanted).is_some(), SeqCst);
                        let _ = to.write_all(&bytes[..length]);
                    }
                    to.shutdown(Shutdown::Both)
                });
                std::thread::spawn(move || {
                    let mut bytes = [0; 1 << 16];
                    while let Ok(length @ 1..) = server.read(&mut bytes) {
                        if is_hit.load(SeqCst) {
                            return keep.send(client).unwrap();
                        }
                        let _ = client.write_all(&bytes[..length]);
                    }
                    let _ = client.shutdown(Shutdown::Both);
                });
            }
        });
        tap
    }

    /// Runs `kill` when the shard has stored an insert, and the daemon does not yet know.
    fn amid_writing(&self, table: &str, kill: impl FnOnce()) {
        *self.table.lock().unwrap() = Some(table.into());
        let client = self.kept_back.recv_timeout(Duration::from_secs(60)).unwrap();
        kill();
        let _ = client.shutdown(Shutdown::Both);
    }
}

#[test]
fn the_fleet_is_the_sum_of_its_daemons_after_kills_amid_writes() {
    let (mut shards, scratch) = (Shards::start(), Scratch::default());
    let taps = [0, 1].map(|shard| Tap::before(shards.ports[shard][0]));
    let programs = [("highlight.py", &["600"][..]), ("deep.py", &["40", "600"]), ("deep.py", &["9", "600"])];
    let targets = programs.map(|(name, arguments)| {
        Background::spawn(Command::new("nice").args(Interpreter::debian().run(name, arguments)))
    });
    std::fs::write(scratch.path("password"), format!("\u{feff}{}\r\n", Shards::PASSWORD)).unwrap();
    let (secure, authority) =
        (format!("https://localhost:{}", shards.ports[0][1]), shards.authority.certificate());
    let metrics = format!("127.0.0.1:{}", free_port());
    let start = |host: usize| {
        let mut command = Command::new(program("profilerd"));
        command.args(["--pid", &targets[host].pid(), "--data-dir", &scratch.path(&host.to_string())]);
        command.args([
            "--clickhouse",
            [&taps[0].url, &taps[1].url, &secure][host],
            "--clickhouse-cluster=fleet",
        ]);
        command.args(["--clickhouse-user=writer", "--clickhouse-password-file", &scratch.path("password")]);
        command
            .arg(format!("--label=node=n{host}"))
            .args((host == 2).then(|| format!("--clickhouse-ca={authority}")));
        // The last sends only as it stops.
        command.arg(if host == 2 { "--export-interval=1h" } else { "--export-interval=1s" });
        command.args((host == 1).then(|| format!("--metrics-listen={metrics}")));
        Daemon::start(command.arg(format!("--label=note={}", if host == 0 { HOSTILE } else { "plain" })))
    };
    let (mut daemons, fleet) = ([0, 1, 2].map(start), shards.at(0));

    taps[0].amid_writing("windows", || daemons[0].process.signal(Signal::KILL));
    daemons[0].process.0.wait().unwrap();
    daemons[0] = start(0);
    taps[1].amid_writing("samples", || shards.kill(1));
    let complaint = failure(&mut fleet.query());
    assert!(complaint.contains(&shards.ports[1][2].to_string()), "{complaint}");
    wait_until("the failure shows", || exporter(&daemons[1])["failure"] != "");
    let text =
        stdout(Command::new("curl").args(["-s", "--noproxy", "*", &format!("http://{metrics}/metrics")]));
    for name in ["backlog_seconds", "failures_total"] {
        let value =
            profiler_tests::field(&text, &format!("profilerd_export_{name}{{exporter=\"clickhouse\"}}"));
        assert!(value > Some(0.0), "{text}");
    }
    shards.revive(1);
    drop(targets);

    let (label, json) = (format!("--label=note={HOSTILE}"), "--format=json");
    let questions: [&[&str]; 9] = [
        &[json],
        &[json, "--by=node"],
        &[json, "--by=thread"],
        &[json, "--by=note"],
        &[json, &label, "--by=line"],
        &[json, "--comm=deep.py", "--focus=bottom", "--by=process"],
        &[json, "--callers=descend"],
        &[json, "--frames=app", "--focus-module=deep", "--ignore-module=kernel"],
        &["--format=folded", "--frames=all"],
    ];
    let local = questions.map(|question| answer(&mut of_all(&daemons, "query"), question));
    let comparison = ["node=n1", "node=n2", json];
    let change = |command: &mut Command| {
        serde_json::from_str::<Value>(&stdout(command.args(comparison))).unwrap()["rows"].clone()
    };
    let local_change = change(&mut of_all(&daemons, "diff"));
    assert!(daemons.iter().all(|daemon| !daemon.log().contains(Shards::PASSWORD)));
    daemons.into_iter().for_each(stop);
    for (question, local) in questions.iter().zip(local) {
        assert!(local.len() > 4);
        assert_eq!(answer(&mut fleet.query(), question), local, "{question:?}");
    }
    assert_eq!(change(profctl().args(["diff", "--clickhouse", &fleet.0])), local_change);
    assert_eq!(fleet.table(&["--by=node"]).rows.len(), 3);
    assert_ne!(fleet.sql("SELECT count() - uniqExact(run, id) FROM profilerd.windows"), "0");
    let unfinished =
        "SELECT count() FROM profilerd.samples WHERE attempt NOT IN (SELECT attempt FROM profilerd.windows)";
    assert_ne!(shards.at(1).sql(unfinished), "0");

    assert!(!failure(&mut Fleet("http://me:hunter2@127.0.0.1:1".into()).query()).contains("hunter2"));
    let complaint = failure(fleet.query().arg("--clickhouse-user=writer"));
    assert!(complaint.contains("assword"), "{complaint}");
    assert!(failure(&mut Fleet(secure).query()).contains("certificate"));
}

/// Three hours that are two days old, and three that end an hour ago. The last host measured no waits.
fn past(host: usize, hours: [i64; 2], random: &mut impl FnMut() -> u64) -> Vec<Profile> {
    let node = format!("n{host}");
    let thread = |pid, process_name: &str, comm: &str, labels: &[(&str, &str)]| Thread {
        pid,
        tid: pid + 10,
        process_name: process_name.into(),
        comm: comm.into(),
        name: format!("t{}", pid % 2),
        labels: labels
            .iter()
            .chain(&[("node", &*node)])
            .map(|(key, value)| (key.to_string(), value.to_string()))
            .collect(),
        ..Thread::default()
    };
    let threads = [
        thread(
            1,
            "python3 srv/app.py",
            "python3",
            &[
                ("unit", "web.service"),
                ("cgroup", "/a/web.service"),
                ("state", "gc"),
                ("ancestors", "12,2,0"),
            ],
        ),
        thread(
            2,
            "python3 -m http.server",
            "python3",
            &[("cgroup", "/ab"), ("container", "db"), ("container_id", "abcdef012"), ("thread_comm", "old")],
        ),
        thread(
            3,
            HOSTILE,
            "x",
            &[(HOSTILE, HOSTILE), ("unit", ""), ("ancestors", "12,0"), ("untitled_name", "x bin/shop")],
        ),
        thread(
            4,
            "redis",
            "redis",
            &[("cgroup", "/a"), ("state", if host == 2 { "kernel" } else { "io-wait" })],
        ),
    ];
    let seconds = hours.into_iter().flat_map(|hour| (hour..hour + 3 * 3600).step_by(600));
    let windows = seconds.map(|second| {
        let mut pick = |count: usize| random() as usize % count;
        let samples = [(); 8].map(|()| {
            let root = ["main", "main", "[truncated]"][pick(3)];
            let rest: Vec<&str> = (0..pick(4)).map(|_| ["a", "b", HOSTILE][pick(3)]).collect();
            (&threads[pick(4)], [vec![root], rest].concat(), 1 + pick(9) as u64)
        });
        let mut window = window_of(second + 5 * pick(100) as i64, 1_000_000 * (1 + host as u64), &samples);
        window.coverage.lost.insert("ring_full".into(), pick(3) as u64);
        window.coverage.measure = if host == 2 { "" } else { WALL }.into();
        window
    });
    let mut windows: Vec<Profile> = windows.collect();
    // Late windows: within an old hour, within a recent one, and after the next hour has begun.
    for (span_of, after) in [(29, 31), (19, 21), (7, 9)] {
        windows.insert(after + 1, windows[span_of].clone());
    }
    windows
}

/// The options of a query.
struct Reader<'a>(&'a [&'a str]);

impl Source for Reader<'_> {
    fn query(&self) -> Command {
        let mut query = profctl();
        query.arg("query").args(self.0);
        query
    }
}

/// Four days ago, one host was down for half an hour. Later it was idle for as long, while another was down.
fn downtime_is_a_hole(scratch: &Scratch, idle: &Background, writer: &[&str], reader: &[&str]) {
    let (hour, thread) = ((now_s() / 3600 - 96) * 3600, Thread::default());
    let busy = |seconds: Range<i64>| {
        seconds.step_by(300).map(|second| {
            let mut window = window_of(hour + second, 1000, &[(&thread, vec!["main"], 300)]);
            window.coverage.end_unix_ns = (hour + second + 300) * SECOND;
            window
        })
    };
    let quiet = |seconds| busy(seconds).map(|window| Profile::covering(window.coverage));
    let folders = ["restarted", "other"].map(|node| (node, scratch.path(node)));
    write_history(&folders[0].1, busy(0..900));
    write_history(&folders[0].1, busy(2700..7200).chain(quiet(7200..9000)).chain(busy(9000..10_800)));
    write_history(&folders[1].1, busy(7200..7500));
    write_history(&folders[1].1, busy(8700..10_800));
    for (node, folder) in folders {
        let options = ["--data-dir", &folder, "--clickhouse-cluster=fleet", &format!("--label=node={node}")];
        stop(Daemon::on(&idle.pid(), &[&options, writer].concat()));
    }
    let span = |index: i64| format!("{}..{}", date(hour + index * 3600), date(hour + (index + 1) * 3600));
    let compare = |before| {
        let json =
            stdout(profctl().arg("diff").args(reader).args([&span(before), &span(1), "--format=json"]));
        serde_json::from_str::<Value>(&json).unwrap()
    };
    let (down, hole) = (compare(0), [900, 2700].map(|second| (hour + second) * SECOND));
    assert_eq!(
        down["before"]["holes"],
        json!([{"start_unix_ns": hole[0], "end_unix_ns": hole[1]}]),
        "{down}"
    );
    assert_eq!((&down["scale"], &down["total"]["before_ns"]), (&json!(2.0), &down["total"]["after_ns"]));
    assert!(down["before"]["missing"].to_string().contains("no host has sent"), "{down}");
    let partly = compare(2);
    assert_eq!((&partly["scale"], &partly["before"]["holes"]), (&json!(1.0), &json!([])), "{partly}");
    assert!(
        partly["before"]["missing"].to_string().contains("within the span from 1 of 2 hosts"),
        "{partly}"
    );
}

/// `writer` and `reader` are the options with which daemons and queries reach the servers.
fn agrees_with_the_daemons(servers: &[Fleet], writer: &[&str], reader: &[&str]) {
    let (scratch, mut random, fleet) = (Scratch::default(), random(), Reader(reader));
    let hours = [50, 4].map(|ago| (now_s() / 3600 - ago) * 3600);
    let idle = Background::spawn(Command::new("sleep").arg("600"));
    let start = |host: usize, options: &[&str]| {
        let folder = scratch.path(&host.to_string());
        let exporting = ["--data-dir", &folder, "--clickhouse-cluster=fleet", "--off-cpu"];
        let daemon = Daemon::on(
            &idle.pid(),
            &[&exporting, writer, options, &[&format!("--label=node=n{host}")]].concat(),
        );
        await_export(&daemon);
        daemon
    };
    assert!(failure(&mut fleet.query()).contains("has no profiles"));
    let mut daemons = Vec::from([0, 1, 2].map(|host| {
        write_history(&scratch.path(&host.to_string()), past(host, hours, &mut random));
        start(host, &[])
    }));
    // Without its cursor it sends everything again. Its short retention costs the others nothing.
    stop(daemons.remove(0));
    std::fs::remove_file(scratch.path("0/clickhouse.cursor")).unwrap();
    daemons.push(start(0, &["--clickhouse-retention=1s"]));

    // Until then, sums are not used.
    std::thread::sleep(Duration::from_secs(3));
    let (comm, label) = (format!("--comm={HOSTILE}"), format!("--label={HOSTILE}={HOSTILE}"));
    let filters = [
        "--frames=all",
        "--frames=app",
        "--mode=wall",
        "--state=io-wait",
        "--pid=2",
        "--pid=2 --children",
        "--thread=old",
        "--comm=shop",
        "--thread=t1",
        "--thread=13",
        "--comm=app.py",
        "--comm=srv/app.py",
        "--comm=http.server",
        "--comm=python3",
        "--comm=app",
        &comm,
        &label,
        "--unit=web",
        "--label=unit=",
        "--label=cgroup=/a/",
        "--label=cgroup=/",
        "--container=abcdef",
        "--container=abc",
        "--container=db",
        "--label=node=n1",
        "--focus=^a$",
        "--ignore=b",
    ];
    let keys =
        ["--by=function", "--by=line", "--by=node", "--by=unit", "--by=comm", "--by=process", "--by=thread"];
    for (turn, filter) in filters.iter().cycle().take(2 * filters.len()).enumerate() {
        let since = hours[turn / 2 % 2] + random() as i64 % 5400;
        let until = (since + 600 + random() as i64 % 7200).max(hours[turn % 2] + 3600 * (turn as i64 % 3));
        let (since, until) = (date(since), date(until.min(hours[1] + 3 * 3600)));
        let filter =
            if filter.ends_with(" --children") { filter.split(' ').collect() } else { vec![*filter] };
        let rest = [keys[turn % keys.len()], "--format=json", "--since", &since, "--until", &until];
        let question = [&filter[..], &rest].concat();
        assert_eq!(
            answer(&mut fleet.query(), &question),
            answer(&mut of_all(&daemons, "query"), &question),
            "{question:?}"
        );
    }
    let whole = ["--since=3d", "--until=30m"];
    let table = fleet.table(&[&whole[..], &["--mode=wall"]].concat());
    assert!(table.samples > 2000 && table.missing.contains(&profiler_history::NO_WAITS.into()), "{table:?}");

    let family = [&whole[..], &["--pid=2", "--children", "--by=process"]].concat();
    let [ours, theirs] = [fleet.query(), of_all(&daemons, "query")]
        .map(|mut query| stdout(query.arg("--format=json").args(&family)));
    let pids =
        std::collections::BTreeSet::from_iter(fleet.table(&family).rows.iter().filter_map(|row| row.pid));
    assert!(
        pids == [1, 2].into() && [&ours, &theirs].iter().all(|json| json.contains("--children has left out")),
        "{ours}"
    );

    // Over an hour before the daemons' own windows, which show that a host does not lag once it sends one.
    let table = fleet.table(&["--since=3d", "--until", &date(hours[1] + 3 * 3600)]);
    assert!(table.missing[0].contains("of 3 hosts, which have not sent it yet"), "{:?}", table.missing);

    let options = <profiler_export::Access as clap::Args>::augment_args(clap::Command::new(""));
    let access = clap::FromArgMatches::from_arg_matches(&options.get_matches_from([""])).unwrap();
    let direct = profiler_export::Fleet::open(&servers[0].0, &access).unwrap();
    for step_s in [300, 3600] {
        let span = hours[0] * SECOND..(hours[1] + 3 * 3600) * SECOND;
        let Timeline { steps, holes, .. } =
            direct.timeline(span, Filter::default(), step_s * SECOND as u64).unwrap();
        assert!(
            holes.iter().any(|hole| hole.end_unix_ns - hole.start_unix_ns >= 43 * 3600 * SECOND),
            "{holes:?}"
        );
        assert_eq!(steps.iter().map(|step| step.time_ns).sum::<u64>(), fleet.table(&whole).total_ns);
        assert_eq!(steps.len() == 6, step_s == 3600);
    }

    // Once nobody wants the oldest days, they go.
    let kept = fleet.table(&["--since=5h", "--until=30m"]).samples;
    servers.iter().for_each(|server| _ = server.sql("TRUNCATE TABLE profilerd.retention"));
    daemons.drain(..).for_each(stop);
    for host in 0..3 {
        let daemon = start(host, &["--clickhouse-retention=1s"]);
        stop(daemon);
    }
    assert_eq!(fleet.table(&whole).samples, kept);

    downtime_is_a_hole(&scratch, &idle, writer, reader);

    servers[0].sql("INSERT INTO profilerd.meta VALUES (2, 1, '', 0)");
    assert!(failure(&mut fleet.query()).contains("needs a newer release"));
}

#[test]
fn shards_agree_with_the_daemons_on_any_span_and_filter() {
    let misleading = "<distributed_group_by_no_merge>1</distributed_group_by_no_merge>\
        <empty_result_for_aggregation_by_empty_set>1</empty_result_for_aggregation_by_empty_set>";
    let shards = Shards::start_with("", misleading);
    let [first, second] = [0, 1].map(|shard| shards.at(shard).0);
    let servers = [0, 1].map(|shard| shards.at(shard));
    agrees_with_the_daemons(
        &servers,
        &["--clickhouse", &format!("{first},{second}")],
        &["--clickhouse", &first],
    );
}

#[test]
fn an_old_server_empties_a_day_too_large_to_drop_and_cuts_no_answer_short() {
    let guard = "<max_partition_size_to_drop>10000</max_partition_size_to_drop>";
    let limit = "<max_rows_to_group_by>100</max_rows_to_group_by><group_by_overflow_mode>any</group_by_overflow_mode>";
    let (shards, scratch) = (Shards::start_with(guard, limit), Scratch::default());
    let (fleet, idle) = (shards.at(0), Background::spawn(Command::new("sleep").arg("600")));
    let (thread, names) = (Thread::default(), Vec::from_iter((0..5000).map(|number| number.to_string())));
    let stacks = Vec::from_iter(names.iter().map(|name| (&thread, vec![&**name], 1)));
    let windows = [(3 * 86400, &stacks[..]), (60, &stacks[..7])];
    write_history(
        &scratch.path("history"),
        windows.map(|(ago, stacks)| window_of(now_s() / 5 * 5 - ago, 1000, stacks)),
    );
    let options =
        ["--data-dir", &scratch.path("history"), "--clickhouse", &fleet.0, "--clickhouse-retention=1s"];
    let run_daemon = || stop(Daemon::on(&idle.pid(), &options));
    run_daemon();
    let complaint = failure(fleet.query().arg("--since=4d"));
    assert!(complaint.contains("Limit for rows to GROUP BY exceeded"), "{complaint}");

    let old_parts = format!(
        "SELECT count() > 0, sum(rows) > 0 FROM system.parts WHERE table = 'samples' AND active AND toUInt16OrZero(partition) < {}",
        now_s() / 86400 - 1
    );
    assert_eq!(fleet.sql(&old_parts), "1\t1");
    run_daemon();
    wait_until("the day is empty", || fleet.sql(&old_parts) == "1\t0");
    run_daemon();
    assert_eq!(fleet.sql(&old_parts), "0\t0");
    assert_eq!(fleet.table(&["--since=4d", "--pid=0"]).samples, 7);
}

/// Its users have the grants that the manual gives, and profiles that would mislead.
#[test]
fn todays_engine_agrees_too() {
    let manual = std::fs::read_to_string(xtask::workspace().join("docs/fleet.md")).unwrap();
    let grants: String = manual.lines().filter(|line| line.starts_with("GRANT ")).collect();
    let misleading = "SETTINGS prefer_global_in_and_join = 1, limit = 2, use_query_cache = 1, \
        data_type_default_nullable = 1, aggregate_functions_null_for_empty = 1, prefer_column_name_to_alias = 1";
    let setup = format!(
        "CREATE ROLE profilerd_writer, profilerd_reader; {grants} \
         CREATE USER daemon_by_certificate DEFAULT ROLE profilerd_writer {misleading}; \
         CREATE USER viewer DEFAULT ROLE profilerd_reader {misleading}, readonly = 2"
    );
    let (scratch, authority, ports) = (Scratch::default(), Authority::default(), [free_port(), free_port()]);
    let mut python = Command::new(xtask::tools::python_home("3.11").join("bin/python"));
    python
        .env("PYTHONPATH", xtask::tools::python_packages("fleet"))
        .arg(profiler_tests::workload("engine.py"));
    python.args(ports.map(|port| port.to_string())).args([scratch.path(""), setup, authority.certificate()]);
    let _engine = Background::spawn(python.args(authority.issue(&["localhost"])));
    wait_until("the engine listens", || TcpStream::connect(("127.0.0.1", ports[0])).is_ok());

    // The viewer's certificate is only for TLS.
    let [writer, reader] = ["daemon_by_certificate", "viewer"].map(|user| {
        let [certificate, key] = authority.issue(&[user]);
        [
            format!("--clickhouse=https://localhost:{}", ports[1]),
            format!("--clickhouse-user={user}"),
            format!("--clickhouse-ca={}", authority.certificate()),
            format!("--clickhouse-cert={certificate}"),
            format!("--clickhouse-key={key}"),
        ]
    });
    let [writer, reader] = [&writer, &reader].map(|options| options.each_ref().map(String::as_str));
    agrees_with_the_daemons(&[Fleet(format!("http://127.0.0.1:{}", ports[0]))], &writer, &reader);
}

#[test]
fn a_host_without_its_cursor_finds_its_shard_again() {
    let (shards, scratch) = (Shards::start(), Scratch::default());
    let idle = Background::spawn(Command::new("sleep").arg("600"));
    let both = format!("{},{}", shards.at(0).0, shards.at(1).0);
    // Each shard is once the home of a host of one name, so one of them is not where the name would lead.
    for home in [0, 1] {
        let (folder, database) = (scratch.path(&home.to_string()), format!("--clickhouse-database=d{home}"));
        write_history(
            &folder,
            [window_of(now_s() / 5 * 5 - 60, 1000, &[(&Thread::default(), vec!["main"], 7)])],
        );
        for urls in [&shards.at(home).0, &both] {
            let options =
                ["--data-dir", &folder, "--clickhouse", urls, "--clickhouse-cluster=fleet", &database];
            stop(Daemon::on(&idle.pid(), &options));
            std::fs::write(format!("{folder}/clickhouse.cursor"), "damaged").unwrap();
        }
        assert_eq!(shards.at(0).table(&[&database]).samples, 7);
    }
}
