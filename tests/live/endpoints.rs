//! Suspended tasks, endpoints, steps of time and trace ids, in a history whose every sample is known.

use std::process::Command;

use profiler_report::{Profile, Thread, WALL};
use profiler_tests::simulated::{date, now_s, window_of, write_history};
use profiler_tests::{
    Background, Daemon, Page, Saved, Scratch, Shards, Source, browse, profctl, stdout, wait_until,
};
use serde_json::{Value, json};

const MS: u64 = 1_000_000;
const TRACE: &str = "4bf92f3577b34da6a3ce929d0e0e4736";

fn thread(labels: &[(&str, &str)]) -> Thread {
    let labels = labels.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect();
    Thread { pid: 7, tid: 7, process_name: "shop".into(), labels, ..Thread::default() }
}

/// `cart` runs for 100 ms and awaits for 2 s, and in the third window `search` runs for 3 s.
fn window(start_s: i64, index: i64) -> Profile {
    let running = thread(&[("state", "with-gil"), ("tenant", "acme"), ("endpoint", "/cart")]);
    let (traced, waiting) =
        (thread(&[("state", "with-gil"), ("trace_id", TRACE)]), thread(&[("state", "io-wait")]));
    let awaiting =
        thread(&[("state", "awaiting"), ("task", "Task-N"), ("task_chain", r#"[["Task-N","serve"]]"#)]);
    let mut samples = vec![
        (&running, vec!["main", "serve", "cart", "total"], 100),
        (&waiting, vec!["main", "poll"], 1000),
        (&awaiting, vec!["serve", "cart", "fetch"], 2000),
        (&awaiting, vec!["keep_alive"], 5000),
    ];
    samples.extend((index == 2).then(|| (&traced, vec!["main", "serve", "search"], 3000)));
    let mut window = window_of(start_s + 5 * index, MS, &samples);
    window.coverage.measure = WALL.into();
    window
}

/// Four windows, a hole of two, and two more.
struct Shop {
    daemon: Daemon,
    /// The options for its span and for its rules.
    options: [String; 3],
    start_s: i64,
    scratch: Scratch,
    _idle: Background,
}

impl Shop {
    fn open(options: &[&str]) -> Self {
        let (scratch, start_s) = (Scratch::default(), (now_s() / 60 - 3) * 60);
        let (folder, rules) = (scratch.path("history"), scratch.path("rules"));
        [0..4, 6..8]
            .into_iter()
            .for_each(|run| write_history(&folder, run.map(|index| window(start_s, index))));
        std::fs::write(&rules, "\u{feff}calls a.py serve\r\n").unwrap();
        let idle = Background::spawn(Command::new("sleep").arg("600"));
        let daemon = Daemon::on(&idle.pid(), &[&["--data-dir", &folder, "--off-cpu"], options].concat());
        let options = [
            format!("--since={}", date(start_s)),
            format!("--until={}", date(start_s + 40)),
            format!("--endpoint-rules={rules}"),
        ];
        Self { daemon, options, start_s, scratch, _idle: idle }
    }
}

struct Asking<'a>(&'a dyn Source, &'a [String]);

impl Source for Asking<'_> {
    fn query(&self) -> Command {
        let mut query = self.0.query();
        query.args(self.1);
        query
    }
}

fn words(line: &str) -> Vec<&str> {
    line.split_whitespace().collect()
}

/// Milliseconds by name.
fn rows(source: &dyn Source, arguments: &str) -> Value {
    source.table(&words(arguments)).rows.into_iter().map(|row| (row.name, row.self_ns / MS)).collect()
}

fn assert_tables(source: &dyn Source) {
    let totals = |arguments| {
        let table = source.table(&words(arguments));
        [table.total_ns, table.tasks_ns, table.awaiting_ns].map(|ns| ns / MS)
    };
    assert_eq!(totals("--mode=cpu --async"), [3600, 0, 0]);
    assert_eq!(totals("--mode=wall"), [9600, 0, 42_000]);
    assert_eq!(totals("--mode=wall --endpoint=cart"), [600, 0, 12_000]);
    assert_eq!(totals("--mode=wall --async"), [51_600, 42_000, 0]);
    assert_eq!(totals("--mode=wall --async --by=comm --endpoint=cart"), [12_600, 12_000, 0]);
    assert_eq!(totals("--state=awaiting"), [42_000, 42_000, 0]);
    assert_eq!(rows(source, "--mode=cpu --by=endpoint"), json!({"cart": 600, "search": 3000}));
    let endpoints = json!({"cart": 12_600, "search": 3000, "[none]": 36_000});
    assert_eq!(rows(source, "--mode=wall --async --by=endpoint"), endpoints);
    assert_eq!(rows(source, "--mode=cpu --by=tenant"), json!({"acme": 600, "[none]": 3000}));
    assert_eq!(rows(source, "--by=label=endpoint --label=tenant=acme"), json!({"/cart": 600}));
    assert_eq!(
        rows(source, &format!("--by=endpoint --trace-id={}", TRACE.to_uppercase())),
        json!({"search": 3000})
    );

    let text = |arguments| stdout(source.query().args(words(arguments)));
    assert_eq!(
        text("--mode=wall").matches("42.00 s of suspended tasks' time is not shown: --async").count(),
        1
    );
    let both = text("--mode=wall --async --by=endpoint");
    assert!(both.contains("9.60 s of threads' time and 42.00 s of suspended tasks' time"), "{both}");
    assert!(both.contains("awaiting 95%, on a CPU 5%"), "{both}");
    let csv = text("--mode=wall --async --by=endpoint --endpoint=cart --format=csv");
    assert!(csv.contains(",self_awaiting_ns\n") && csv.ends_with(",12000000000\n"), "{csv}");
    let stacks = text("--mode=wall --async --format=folded");
    assert!(stacks.contains("shop;[awaiting];[task Task-N] serve;serve;cart;fetch 12000\n"), "{stacks}");
    assert!(stacks.contains("shop;main;poll 6000\n"), "{stacks}");
}

fn assert_steps(source: &dyn Source) {
    let steps = |arguments: &str, field: &str| {
        let text = stdout(source.query().args(["--by=time", "--format=json"]).args(words(arguments)));
        let table: Value = serde_json::from_str(&text).unwrap();
        Vec::from_iter(table["rows"].as_array().unwrap().iter().map(|row| row[field].as_u64().unwrap() / MS))
    };
    assert_eq!(steps("", "self_ns"), [100, 100, 3100, 100, 0, 100, 100]);
    assert_eq!(steps("", "hole_ns"), [0, 0, 0, 0, 10_000, 0, 0]);
    assert_eq!(steps("--step=20s --focus=search", "self_ns"), [3000, 0]);
    assert_eq!(steps("--step=20s --mode=wall", "self_ns"), [7400, 2200]);
    assert_eq!(steps("--step=20s --mode=wall --async --endpoint=cart", "tasks_ns"), [8000, 4000]);
    assert_eq!(steps("--step=20s --mode=wall --async --endpoint=cart", "threads_ns"), [400, 200]);
}

#[test]
fn a_daemon_and_its_files_keep_suspended_tasks_apart_and_find_endpoints() {
    let shop = Shop::open(&[]);
    let daemon = Asking(&shop.daemon, &shop.options);
    assert_tables(&daemon);
    assert_steps(&daemon);

    let [with, without] = ["with.pb.gz", "without.pb.gz"].map(|name| Saved(shop.scratch.path(name)));
    stdout(daemon.query().args(["--mode=wall", "--async", "-o", &with.0]));
    stdout(daemon.query().args(["--mode=wall", "-o", &without.0]));
    assert_tables(&Asking(&with, &shop.options[2..]));
    assert_eq!((with.table(&[]).total_ns, with.table(&["--async"]).total_ns), (9600 * MS, 51_600 * MS));
    assert!(
        stdout(without.query().arg("--async")).contains("saved without 42.00 s of suspended tasks' time")
    );

    let uneven = profctl().args(["diff", "--async", &without.0, &with.0]).output().unwrap();
    assert!(String::from_utf8(uneven.stderr).unwrap().contains("saved without its suspended tasks"));

    let [early, late] = [(0, 10), (30, 40)]
        .map(|(from, to)| format!("{}..{}", date(shop.start_s + from), date(shop.start_s + to)));
    for (flags, expected_ms) in [("--mode=wall", 200), ("--mode=wall --async", 4200)] {
        let mut diff = shop.daemon.profctl();
        diff.args(["diff", "--by=endpoint", "--format=json", &shop.options[2], &early]);
        let diff: Value =
            serde_json::from_str(&stdout(diff.arg(format!("{late},endpoint=cart")).args(words(flags))))
                .unwrap();
        let cart = diff["rows"].as_array().unwrap().iter().find(|row| row["name"] == "cart").unwrap();
        assert_eq!(
            [&cart["before_ns"], &cart["after_ns"], &diff["total"]["after_ns"]],
            [expected_ms * MS; 3]
        );
    }

    let complaint = |arguments: &str| {
        let output = daemon.query().args(words(arguments)).output().unwrap();
        (output.status.code().unwrap(), String::from_utf8(output.stderr).unwrap())
    };
    for (arguments, code, expected) in [
        (&*format!("--trace-id={}", "1".repeat(32)), 0, "--by trace_id lists"),
        ("--trace-id=4bf9", 2, "32 hexadecimal digits"),
        ("--endpoint=nothing", 0, "--by endpoint lists"),
        ("--by=time --format=folded", 2, "only as table, json, csv"),
    ] {
        let said = complaint(arguments);
        assert!(said.0 == code && said.1.contains(expected), "{arguments}: {said:?}");
    }
    let page = Page::serve(profctl().args(["ui", "--input", &with.0, &shop.options[2]]));
    browse("endpoints", &[&page.address]);
}

#[test]
fn clickhouse_does_too_and_hides_them_from_an_older_reader() {
    let shards = Shards::start();
    let fleet = shards.at(0);
    let shop = Shop::open(&["--clickhouse", &fleet.0]);
    let sum =
        |condition: &str| fleet.sql(&format!("SELECT sum(samples) FROM profilerd.samples WHERE {condition}"));
    wait_until("all is exported", || shop.daemon.status()["exporters"][0]["backlog_ns"] == 0);
    assert_tables(&Asking(&fleet, &shop.options));
    assert_steps(&Asking(&fleet, &shop.options));
    // As the first release chooses its rows.
    assert_eq!(sum(&format!("slot = {0} AND start_s < {1}", shop.start_s / 300, shop.start_s + 40)), "9600");
}
