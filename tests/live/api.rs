//! Other people's clients: grpcurl on the API, and pprof on our files.

use std::process::Command;

use profiler_tests::{Background, Daemon, Interpreter, Scratch, Source, record_prepared, stdout, wait_until};
use rustix::process::Signal;
use serde_json::Value;
use xtask::tools::tool;

#[test]
fn grpcurl_lists_and_calls_the_api() {
    let scratch = Scratch::default();
    let target = Background::spawn(Command::new(scratch.compile("deep.c", "deep", &[])).args(["3", "600"]));
    let daemon = Daemon::on(&target.pid(), &["--frequency=997"]);
    wait_until("there are samples", || daemon.table(&[]).samples > 100);
    target.signal(Signal::STOP);
    let grpcurl = |request: &str, verb: &[&str]| {
        let mut command = Command::new(tool("grpcurl"));
        stdout(command.args(["-plaintext", "-d", request, &format!("unix://{}", daemon.socket)]).args(verb))
    };
    let call =
        |method: &str, request: &str| serde_json::from_str::<Value>(&grpcurl(request, &[method])).unwrap();

    assert!(grpcurl("", &["list"]).contains("profiler.v1.Profiler\n"));
    assert!(grpcurl("", &["describe", "profiler.v1.Profiler"]).contains("rpc GetProfile"));
    assert_eq!(
        call("grpc.health.v1.Health/Check", r#"{"service": "profiler.v1.Profiler"}"#)["status"],
        "SERVING"
    );

    let ours = daemon.table(&[]);
    let table = call("profiler.v1.Profiler/GetTable", r#"{"limit": 1}"#);
    assert_eq!(
        (&table["samples"], &table["rows"][0]["name"]),
        (&ours.samples.to_string().into(), &"bottom".into())
    );
    assert_eq!(table["rows"][0]["selfSamples"], ours.rows[0].own.to_string());
    let profile = call("profiler.v1.Profiler/GetProfile", "{}");
    let counts =
        profile["samples"].as_array().unwrap().iter().map(|sample| sample["count"].as_str().unwrap());
    assert_eq!(counts.map(|count| count.parse::<u64>().unwrap()).sum::<u64>(), ours.samples);
}

#[test]
fn go_pprof_reads_our_file_and_agrees() {
    let recorded = record_prepared(&Interpreter::debian().run("split.py", &["5"]));
    let scratch = Scratch::default();
    let mut pprof = Command::new(tool("go"));
    pprof
        .env("GOCACHE", xtask::cache().join("go-cache"))
        .env("GOTOOLCHAIN", "local")
        .env("HOME", scratch.path(""));
    let top = stdout(pprof.args(["tool", "pprof", "-top", "-sample_index=samples", &recorded.file]));

    let table = recorded.table(&["--frames=all"]);
    assert!(top.contains(&format!("of {} total", table.samples)), "{top}");
    for function in ["spin", "sixty", "thirty", "ten"] {
        let fields: Vec<&str> = top
            .lines()
            .find(|line| line.ends_with(&format!(" {function}")))
            .unwrap()
            .split_whitespace()
            .collect();
        let row = table.row(function);
        assert_eq!([fields[0], fields[3]], [row.own.to_string(), row.cumul.to_string()], "{top}");
    }
}
