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
    self_ns: u64,
    cumul_ns: u64,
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
        let json = stdout(daemon.query().current_dir(VERSION_1).arg("--format=json").args(&query));
        let table: Table = serde_json::from_str(&json).unwrap();
        let mut given: Vec<_> =
            table.rows.into_iter().map(|row| (row.name, row.self_ns, row.cumul_ns)).collect();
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
