//! What earlier releases stored opens whole, and gives the numbers that they gave.

use std::process::Command;

use profiler_tests::{Background, Daemon, Scratch, Source, stdout};
use serde::Deserialize;

const VERSION_1: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/released/1");

#[derive(Deserialize)]
struct Answer {
    query: Vec<String>,
    /// Each row's name, self time and cumulative time, sorted.
    rows: Vec<(String, u64, u64)>,
}

#[derive(Deserialize)]
struct Table {
    missing: Vec<String>,
    rows: Vec<Row>,
}

#[derive(Deserialize)]
struct Row {
    name: String,
    file: Option<String>,
    line: Option<u32>,
    self_ns: u64,
    cumul_ns: u64,
}

/// Version 1 did not name the interpreter's phases, and gave their self time to their callers.
fn without_phases(rows: Vec<Row>, callers_of: impl Fn(&str) -> Vec<Row>) -> Vec<Row> {
    const PHASES: [&str; 4] =
        ["[interpreter start]", "[interpreter shutdown]", "[interpreter]", "[garbage collector]"];
    let (phases, mut rows): (Vec<_>, Vec<_>) = rows.into_iter().partition(|row| PHASES.contains(&&*row.name));
    for caller in phases.iter().flat_map(|phase| callers_of(&phase.name)).filter(|caller| caller.self_ns > 0)
    {
        let is_root = caller.name == "[no caller]" || PHASES.contains(&&*caller.name);
        let name = if is_root { "[no managed frames]" } else { &caller.name };
        let is_same = |row: &Row| (&*row.name, &row.file, row.line) == (name, &caller.file, caller.line);
        let index = rows.iter().position(is_same).unwrap_or_else(|| {
            rows.push(Row { name: name.into(), file: None, line: None, self_ns: 0, cumul_ns: 0 });
            rows.len() - 1
        });
        rows[index].self_ns += caller.self_ns;
        rows[index].cumul_ns += if is_root { caller.self_ns } else { 0 };
    }
    rows
}

#[test]
fn history_and_recordings_of_version_1_give_their_answers() {
    let scratch = Scratch::default();
    let history = scratch.path("history");
    stdout(Command::new("cp").args(["-r", "--no-preserve=mode", &format!("{VERSION_1}/history"), &history]));
    let idle = Background::spawn(Command::new("sleep").arg("600"));
    let daemon = Daemon::on(&idle.pid(), &["--data-dir", &history, "--retention=36500d"]);

    let answers = std::fs::read(format!("{VERSION_1}/answers.json")).unwrap();
    let answers: Vec<Answer> = serde_json::from_slice(&answers).unwrap();
    assert_eq!(answers.len(), 9);
    for Answer { query, rows } in answers {
        let ask = |more: &[&str]| -> Table {
            let mut command = daemon.query();
            command.current_dir(VERSION_1).arg("--format=json").args(&query).args(more);
            serde_json::from_str(&stdout(&mut command)).unwrap()
        };
        let table = ask(&[]);
        let given = without_phases(table.rows, |phase| ask(&["--callers", phase]).rows);
        let mut given: Vec<_> = given.into_iter().map(|row| (row.name, row.self_ns, row.cumul_ns)).collect();
        given.sort();
        assert_eq!(given, rows, "{query:?}");
        assert_eq!(table.missing, [""; 0], "{query:?}");
    }
    // They have no ancestors.
    for source in
        [&["--since=2027-01-02T08:59:00Z", "--until=2027-01-02T09:00:20Z"][..], &["--input=cpu.pb.gz"]]
    {
        let children = ["--format=json", "--pid=1", "--children"];
        let json = stdout(daemon.query().current_dir(VERSION_1).args(children).args(source));
        let Table { missing, .. } = serde_json::from_str(&json).unwrap();
        assert!(matches!(&missing[..], [note] if note.contains("--children has left out")), "{missing:?}");
    }
    assert_eq!(daemon.status()["problems"], serde_json::json!([]));
}
