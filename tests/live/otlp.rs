//! OTLP, against a receiver made of OpenTelemetry's own stubs.

use std::collections::{BTreeMap, HashSet};
use std::process::Command;

use profiler_report::Thread;
use profiler_tests::simulated::{now_s, window_of, write_history};
use profiler_tests::{
    Authority, Background, Daemon, Interpreter, Scratch, Source, free_port, program, wait_until, workload,
};
use rustix::process::Signal;
use serde::Deserialize;

#[derive(Deserialize)]
struct Received {
    id: String,
    #[serde(rename = "type")]
    kind: String,
    resource: serde_json::Value,
    /// Names and types from the leaf, and nanoseconds.
    samples: Vec<(Vec<(String, String)>, u64)>,
}

#[test]
fn a_receiver_gets_the_same_totals_after_outages_and_a_restart() {
    let (scratch, authority, port) = (Scratch::default(), Authority::default(), free_port());
    let (thread, now) = (Thread { pid: 1, ..Thread::default() }, now_s() / 5 * 5);
    let names: Vec<String> = (0..6000).map(|number| format!("{number:f>1000}")).collect();
    let large: Vec<_> = names.iter().map(|name| (&thread, vec!["main", name], 1)).collect();
    let small = |ago, name| window_of(now - ago, 1000, &[(&thread, vec!["main", name], 7)]);
    let past = [small(200_000, "summed"), small(900, "unwelcome"), window_of(now - 600, 1000, &large)];
    write_history(&scratch.path("history"), past);

    let [certificate, key] = authority.issue(&["localhost"]);
    let receive = || {
        let mut python = Command::new(xtask::tools::python_home("3.11").join("bin/python"));
        python.env("PYTHONPATH", xtask::tools::python_packages("fleet")).arg(workload("receiver.py"));
        Background::spawn(python.args([
            &port.to_string(),
            &scratch.path("log"),
            &authority.certificate(),
            &certificate,
            &key,
        ]))
    };
    let target =
        Background::spawn(Command::new("nice").args(Interpreter::debian().run("highlight.py", &["600"])));
    let start = || {
        let mut command = Command::new(program("profilerd"));
        command.args([
            "--pid",
            &target.pid(),
            "--data-dir",
            &scratch.path("history"),
            "--export-interval=1s",
        ]);
        command.args([
            "--otlp-endpoint",
            &format!("https://localhost:{port}"),
            "--otlp-ca",
            &authority.certificate(),
        ]);
        command.args([
            "--otlp-cert",
            &certificate,
            "--otlp-key",
            &key,
            "--label=node=here",
            "--label=zone=a",
        ]);
        Daemon::start(command.args(["--otlp-authorization-file", &scratch.path("token")]))
    };
    let await_that = |daemon: &Daemon, what: &str, is_so: fn(&serde_json::Value) -> bool| {
        wait_until(what, || is_so(&daemon.status()["exporters"][0]));
    };

    std::fs::write(scratch.path("token"), "Bearer wrong\n").unwrap();
    let (receiver, mut daemon) = (receive(), start());
    await_that(&daemon, "it is turned away", |status| {
        status["failure"].as_str().unwrap().contains("who is there?")
    });
    std::fs::write(scratch.path("token"), "Bearer right\r\n").unwrap();
    await_that(&daemon, "it has sent", |status| {
        status["sent"].as_u64() > Some(6007) && status["backlog_ns"] == 0
    });
    assert_eq!(daemon.status()["exporters"][0]["refused"], 7);
    drop(receiver);
    await_that(&daemon, "the outage shows", |status| status["failure"] != "" && status["backlog_ns"] != 0);
    daemon.process.signal(Signal::KILL);
    daemon.process.0.wait().unwrap();
    daemon = start();
    let _receiver = receive();
    drop(target);
    let question = ["--since=3d", "--frames=all", "--ignore=unwelcome"];
    let (table, folded) = (daemon.table(&question), daemon.folded(&["--frames=all"]));
    daemon.process.signal(Signal::TERM);
    assert!(daemon.process.0.wait().unwrap().success() && !daemon.log().contains("right"));

    let log = std::fs::read_to_string(scratch.path("log")).unwrap();
    let profiles: Vec<Received> = log.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert_eq!(profiles.iter().map(|profile| &profile.id).collect::<HashSet<_>>().len(), profiles.len());
    let samples = profiles.iter().flat_map(|profile| &profile.samples);
    assert_eq!(samples.map(|(_, ns)| ns).sum::<u64>(), table.total_ns);

    let (mut theirs, mut ours) = (BTreeMap::<Vec<String>, u64>::new(), BTreeMap::<Vec<String>, u64>::new());
    for Received { kind, resource, samples, .. } in
        profiles.iter().filter(|each| each.resource["process.pid"] != 1)
    {
        assert!(kind == "cpu" && resource["host.name"] == "here" && resource["zone"] == "a", "{resource}");
        for (frames, ns) in samples {
            assert!(frames.iter().all(|(name, kind)| (name == "<module>") <= (kind == "cpython")));
            let name = |(name, kind): &(String, String)| {
                name.replace(';', ":") + if kind == "kernel" { "_[k]" } else { "" }
            };
            *theirs.entry(frames.iter().rev().map(name).collect()).or_default() += ns / (1_000_000_000 / 97);
        }
    }
    folded.0.into_iter().for_each(|(stack, count)| *ours.entry(stack).or_default() += count);
    assert!(ours.len() > 20);
    assert_eq!(theirs, ours);
}
