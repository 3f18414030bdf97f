//! Who gets an answer, and what the daemon itself needs.

use std::io::{Read, Write};
use std::process::Command;

use profiler_tests::{
    Authority, Background, Daemon, Scratch, Source, Table, failure, free_port, profctl, program,
    start_recording, stdout, wait_until,
};
use rustix::process::Signal;
use xtask::tools::tool;

use crate::sessions::{sessions, status_code};

const TOKEN: &str = "correct-horse-battery-staple";

fn spinner(scratch: &Scratch, name: &str) -> Background {
    Background::spawn(Command::new(scratch.compile_lives(name, &[])).args(["spin", "600"]))
}

struct Remote {
    daemon: Daemon,
    address: String,
}

impl Remote {
    fn start(target: &Background, authority: &Authority, options: &[&str]) -> Self {
        let ([certificate, key], address) =
            (authority.issue(&["127.0.0.1"]), format!("127.0.0.1:{}", free_port()));
        let tls = ["--listen", &address, "--tls-cert", &certificate, "--tls-key", &key, "--log=trace"];
        let daemon = Daemon::on(&target.pid(), &[&tls, options].concat());
        wait_until("it has samples", || daemon.status()["stored"].as_u64() > Some(10));
        Self { daemon, address }
    }

    fn profctl(&self, authority: &Authority) -> Command {
        let mut command = profctl();
        command.args([
            format!("--server=https://{}", self.address),
            format!("--tls-ca={}", authority.certificate()),
        ]);
        command
    }
}

#[test]
fn tcp_is_refused_without_tls_and_a_way_to_know_clients() {
    let (scratch, authority) = (Scratch::default(), Authority::default());
    let [certificate, key] = authority.issue(&["127.0.0.1"]);
    std::fs::write(scratch.path("short"), "hunter2").unwrap();
    let tls = ["--tls-cert", &certificate, "--tls-key", &key];
    for (options, words) in [
        (&[][..], "needs TLS"),
        (&tls, "--token-file or --client-ca"),
        (&[&tls[..], &["--token-file", &scratch.path("short")]].concat(), "16 or more"),
        (&[&tls[..], &["--client-ca", &scratch.path("short")]].concat(), "must be PEM files"),
    ] {
        let mut daemon = Command::new("timeout");
        daemon.arg("60").arg(program("profilerd")).args([
            "--pid",
            &std::process::id().to_string(),
            "--listen=127.0.0.1:0",
        ]);
        let complaint = failure(
            daemon.args(["--socket", &scratch.path("socket"), "--data-dir", &scratch.path("")]).args(options),
        );
        assert!(complaint.contains(words) && !complaint.contains("hunter2"), "{complaint}");
    }
}

#[test]
fn a_client_without_the_token_gets_nothing() {
    let (scratch, authority) = (Scratch::default(), Authority::default());
    let (target, token, wrong) = (spinner(&scratch, "spinner"), scratch.path("token"), scratch.path("wrong"));
    std::fs::write(&token, format!("\u{feff}{TOKEN}\r\n")).unwrap();
    std::fs::write(&wrong, TOKEN.to_uppercase()).unwrap();
    let remote = Remote::start(&target, &authority, &["--token-file", &token]);
    assert!(stdout(remote.profctl(&authority).args(["--token-file", &token, "query"])).contains("spinner"));
    for credentials in [&[][..], &["--token-file", &wrong]] {
        assert!(
            failure(remote.profctl(&authority).args(credentials).arg("query")).contains("needs its token")
        );
    }
    assert!(
        failure(remote.profctl(&Authority::default()).args(["--token-file", &token, "query"]))
            .contains("certificate")
    );
    let listed = Command::new(tool("grpcurl"))
        .args(["-cacert", &authority.certificate(), &remote.address, "list"])
        .output()
        .unwrap();
    assert!(listed.stdout.is_empty() && String::from_utf8_lossy(&listed.stderr).contains("Unauthenticated"));
    let (mut plain, mut answer) = (std::net::TcpStream::connect(&remote.address).unwrap(), Vec::new());
    plain.write_all(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n").unwrap();
    let _ = plain.read_to_end(&mut answer);
    assert!(answer.len() <= 7, "more than a TLS alert");

    let calls = ["--token-file", &token, "calls", "-d0.1s", "--pid", &target.pid()];
    assert!(failure(remote.profctl(&authority).args(calls)).contains("--allow-remote-probes"));
    assert!(!remote.daemon.log().to_lowercase().contains(TOKEN));
}

#[test]
fn a_client_needs_a_certificate_from_the_daemons_authority() {
    let (scratch, authority, stranger) = (Scratch::default(), Authority::default(), Authority::default());
    let target = spinner(&scratch, "spinner");
    let remote = Remote::start(
        &target,
        &authority,
        &["--client-ca", &authority.certificate(), "--allow-remote-probes"],
    );
    let with = |[certificate, key]: [String; 2]| {
        let mut command = remote.profctl(&authority);
        command.args(["--tls-cert", &certificate, "--tls-key", &key]);
        command
    };
    let calls = stdout(with(authority.issue(&["client"])).args([
        "calls",
        "-d0.2s",
        "-mclock_gettime",
        "--pid",
        &target.pid(),
    ]));
    assert!(calls.contains("clock_gettime"), "{calls}");
    for mut command in [with(stranger.issue(&["client"])), remote.profctl(&authority)] {
        let complaint = failure(command.arg("query"));
        assert!(complaint.contains("certificate"), "{complaint}");
    }
}

#[test]
fn a_remote_client_may_end_only_its_own_recording() {
    let (scratch, authority) = (Scratch::default(), Authority::default());
    let (target, token) = (spinner(&scratch, "spinner"), scratch.path("token"));
    std::fs::write(&token, TOKEN).unwrap();
    let remote = Remote::start(
        &target,
        &authority,
        &["--token-file", &token, "--client-ca", &authority.certificate()],
    );
    let ([certificate, key], [other_certificate, other_key]) =
        (authority.issue(&["one"]), authority.issue(&["other"]));
    let record = |credentials: &[&str]| {
        start_recording(
            remote.profctl(&authority),
            &[credentials, &["-F5000", "--pid", &target.pid()]].concat(),
        )
    };
    let _recordings = [
        start_recording(remote.daemon.profctl(), &["--pid", &target.pid()]),
        record(&["--token-file", &token]),
        record(&["--tls-cert", &certificate, "--tls-key", &key]),
    ];
    let digest = "sed '/-----/d' \"$0\" | base64 -d | sha256sum";
    let fingerprint =
        format!("certificate {}", &stdout(Command::new("sh").args(["-c", digest, &certificate]))[..64]);
    assert_eq!(
        sessions(&remote.daemon, &["owner", "frequency_hz"]),
        serde_json::json!([["uid 0", 997], ["token", 997], [fingerprint, 97]])
    );
    let stop = |credentials: &[&str], id| {
        let mut grpcurl = Command::new(tool("grpcurl"));
        grpcurl.args(["-cacert", &authority.certificate()]).args(credentials);
        status_code(grpcurl, &remote.address, "StopRecording", id)
    };
    let bearer = ["-H", &format!("authorization: Bearer {TOKEN}")];
    let (one, other) =
        (["-cert", &certificate, "-key", &key], ["-cert", &other_certificate, "-key", &other_key]);
    assert_eq!([stop(&bearer, 1), stop(&bearer, 3), stop(&one, 2), stop(&other, 3)], ["PermissionDenied"; 4]);
    assert_eq!([stop(&bearer, 2), stop(&one, 3)], ["OK"; 2]);
}

#[test]
fn several_daemons_are_merged_and_a_silent_one_is_named() {
    let scratch = Scratch::default();
    let targets = ["east", "west"].map(|name| (name, spinner(&scratch, name)));
    let daemons = targets
        .each_ref()
        .map(|(name, target)| Daemon::on(&target.pid(), &[&format!("--label=node={name}")]));
    wait_until("both have samples", || daemons.iter().all(|daemon| daemon.table(&[]).samples > 10));
    targets.iter().for_each(|(_, target)| target.signal(Signal::STOP));
    let each = daemons.each_ref().map(|daemon| daemon.table(&[]).samples);
    let servers = [&daemons[0].socket, &daemons[1].socket, &daemons[1].socket, &scratch.path("gone")];
    let servers = servers.map(|socket| format!("--server=unix:{socket}"));
    let merged: Table =
        serde_json::from_str(&stdout(profctl().args(&servers).args(["query", "-fjson", "--by=node"])))
            .unwrap();
    assert_eq!([merged.row("east").cumul, merged.row("west").cumul], each);
    assert!(matches!(&merged.missing[..], [gone] if gone.contains("gone did not answer")), "{merged:?}");
}

/// Those of the unit. Each is dropped in turn, and something must break.
#[test]
fn each_capability_is_needed_and_together_they_are_enough() {
    let unit = std::fs::read_to_string(xtask::workspace().join("deploy/profilerd.service")).unwrap();
    let mut all: Vec<&str> = unit
        .lines()
        .find_map(|line| line.strip_prefix("CapabilityBoundingSet="))
        .unwrap()
        .split(' ')
        .collect();
    let manifests = std::fs::read_to_string(xtask::workspace().join("deploy/kubernetes.yaml")).unwrap();
    // A pod cannot lift its limit on locked memory, as the unit does, so it has a capability for that.
    let of_pod = serde_json::to_string(&all)
        .unwrap()
        .replace("CAP_", "")
        .replace("\"SYS_ADMIN", "\"IPC_LOCK\",\"SYS_ADMIN");
    assert!(manifests.contains(&format!("add: {of_pod}")));

    // The guest's kernel needs it, and this one must not.
    assert_eq!(all.pop(), Some("CAP_SYS_ADMIN"));

    // Another user's deleted program, that spends time in the kernel.
    let scratch = Scratch::default();
    let private = scratch.compile_lives("private", &[]);
    let mut nobody = Command::new("setpriv");
    let target =
        Background::spawn(nobody.args(["--reuid=1", "--regid=1", "--clear-groups", &private, "spin", "600"]));
    wait_until("it runs", || target.cpu_seconds() > 0.05);
    std::fs::remove_file(private).unwrap();
    let check = |without: &str| -> Result<(), &str> {
        let kept =
            all.iter().filter(|name| **name != without).map(|name| format!(",+{}", name[4..].to_lowercase()));
        let mut command = Command::new("setpriv");
        command.arg(format!("--bounding-set=-all{}", kept.collect::<String>())).arg(program("profilerd"));
        let daemon = Daemon::try_start(command.args(["--pid", &target.pid(), "--frequency=4999"]))
            .map_err(|_| "it does not start")?;
        wait_until("it has samples", || daemon.status()["stored"].as_u64() > Some(2000));
        let rows = daemon.table(&[]).rows;
        rows.iter().find(|row| row.name == "private").ok_or("no names")?;
        rows.iter().find(|row| row.name == "do_syscall_64").ok_or("no kernel names")?;
        let calls = daemon
            .profctl()
            .args(["calls", "-d0.1s", "-mclock_gettime", "--pid", &target.pid()])
            .output()
            .unwrap();
        String::from_utf8_lossy(&calls.stdout).contains("(clock_gettime)").then_some(()).ok_or("no calls")
    };
    assert_eq!(check(""), Ok(()));
    for name in &all {
        let outcome = check(name);
        println!("without {name}: {outcome:?}");
        assert!(outcome.is_err(), "{name} is not needed");
    }
}
