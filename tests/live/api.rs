//! Other people's clients: grpcurl on the API.

use std::process::Command;

use profiler_tests::{Background, Daemon, Scratch, Source, stdout, wait_until};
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
    let timeline = call("profiler.v1.Profiler/GetTimeline", "{}");
    let steps = timeline["steps"].as_array().unwrap().iter().map(|step| step["timeNs"].as_str().unwrap());
    assert_eq!(steps.map(|ns| ns.parse::<u64>().unwrap()).sum::<u64>(), ours.total_ns);
    let profile = call("profiler.v1.Profiler/GetProfile", "{}");
    let counts =
        profile["samples"].as_array().unwrap().iter().map(|sample| sample["count"].as_str().unwrap());
    assert_eq!(counts.map(|count| count.parse::<u64>().unwrap()).sum::<u64>(), ours.samples);
}
