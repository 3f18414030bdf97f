//! Each mistake gets one sentence that names its cause.

use std::process::{Command, Stdio};

use profiler_tests::{Background, Daemon, Scratch, Source, Table, failure, profctl, program, record, stdout};

/// Above the kernel's greatest pid.
const NO_PID: &str = "5000000";

#[track_caller]
fn assert_fails(command: &mut Command, words: &str) {
    let sentence = failure(command);
    assert!(sentence.contains(words), "{sentence}");
}

fn as_nobody(scratch: &Scratch, name: &str) -> Command {
    std::fs::copy(program(name), scratch.path(name)).unwrap();
    let mut command = Command::new("setpriv");
    command.args(["--reuid=65534", "--regid=65534", "--clear-groups", &scratch.path(name)]);
    command.env("PROFCTL_SERVER", format!("unix:{}", scratch.path("none")));
    command
}

#[test]
fn a_missing_daemon() {
    let scratch = Scratch::default();
    for command in ["query", "status"] {
        assert_fails(
            profctl().args([&format!("--server=unix:{}", scratch.path("none")), command]),
            "no daemon is listening on",
        );
    }
}

#[test]
fn missing_privileges() {
    let scratch = Scratch::default();
    let advice = "needs the capabilities CAP_BPF and CAP_PERFMON: run it with sudo";
    assert_fails(
        as_nobody(&scratch, "profilerd").args(["--pid=1", "--socket", &scratch.path("socket")]),
        advice,
    );
    assert_fails(as_nobody(&scratch, "profctl").args(["record", "true"]), advice);
    let doctor = as_nobody(&scratch, "profctl").arg("doctor").output().unwrap();
    assert!(doctor.status.code() == Some(1) && String::from_utf8(doctor.stdout).unwrap().contains(advice));

    let idle = Background::spawn(Command::new("sleep").arg("600"));
    let daemon = Daemon::on(&idle.pid(), &[]);
    assert_fails(
        as_nobody(&scratch, "profctl").args([&format!("--server=unix:{}", daemon.socket), "query"]),
        "you may not open",
    );
    let doctor = stdout(daemon.profctl().arg("doctor"));
    assert!(doctor.contains("BPF programs    load") && doctor.contains("sampling at 97 Hz"), "{doctor}");
}

#[test]
fn a_missing_pid() {
    let scratch = Scratch::default();
    assert_fails(profctl().args(["record", "--pid", NO_PID]), "there is no process 5000000");
    let mut daemon = Command::new(program("profilerd"));
    assert_fails(
        daemon.args([
            "--data-dir",
            &scratch.path("history"),
            "--pid",
            NO_PID,
            "--socket",
            &scratch.path("socket"),
        ]),
        "there is no process 5000000",
    );
}

#[test]
fn a_socket_that_is_taken() {
    let idle = Background::spawn(Command::new("sleep").arg("600"));
    let daemon = Daemon::on(&idle.pid(), &[]);
    for (path, words) in [
        (daemon.socket.clone(), "another daemon is listening"),
        (daemon.scratch.path("log"), "is not a socket"),
    ] {
        assert_fails(
            Command::new(program("profilerd")).args(["--pid", &idle.pid(), "--socket", &path]),
            words,
        );
    }
    assert_eq!(daemon.status()["frequency_hz"], 97);
    assert!(daemon.log().contains("listening"));
}

#[test]
fn missing_and_corrupt_files() {
    let scratch = Scratch::default();
    let (file, kept) = (scratch.path("profile"), scratch.path("kept"));
    std::fs::write(&kept, "an earlier result").unwrap();
    let query = || {
        let mut query = profctl();
        query.args(["query", "--input", &file, "-o", &kept]);
        query
    };
    assert_fails(&mut query(), "No such file");
    let whole = std::fs::read(&record(&["true"]).file).unwrap();
    for (bytes, words) in [
        (&b""[..], "it is empty"),
        (b"main;work 3\nmain;wo", "line 2 is not a folded stack"),
        (b"\x7fELF\0\0", "neither a whole pprof file nor folded text"),
        (&whole[..whole.len() - 5], "it is not a whole gzip file"),
    ] {
        std::fs::write(&file, bytes).unwrap();
        assert_fails(&mut query(), words);
    }
    std::fs::File::create(&file).unwrap().set_len(2 << 30).unwrap();
    assert_fails(&mut query(), "more than 1 GiB");
    assert_fails(profctl().args(["record", "-o", &kept, "--", &scratch.path("absent")]), "cannot run");
    assert_eq!(std::fs::read_to_string(&kept).unwrap(), "an earlier result");

    let ran = scratch.path("ran");
    assert_fails(
        profctl().args(["record", "-o", &scratch.path("absent/out"), "--", "touch", &ran]),
        "cannot write",
    );
    assert!(!std::fs::exists(ran).unwrap());
}

#[test]
fn a_small_file_that_repeats_a_field_is_refused_in_little_memory() {
    let scratch = Scratch::default();
    let file = scratch.path("profile");
    let gzipped = |bytes: &[u8]| {
        std::fs::write(&file, bytes).unwrap();
        Command::new("gzip").args(["-c", &file]).output().unwrap().stdout
    };
    let pprof = b"\x0a\x02\x08\x01\x32\x00\x32\x01f";
    // A field of 40 MiB, whose key comes first.
    let within = |key: u8| [&pprof[..], &[key, 0x80, 0x80, 0x80, 20]].concat();
    let cases: [(&[u8], &[u8]); 12] = [
        (pprof, b"\x0a\x00"),
        (pprof, b"\x12\x00"),
        (pprof, b"\x1a\x00"),
        (pprof, b"\x22\x00"),
        (pprof, b"\x2a\x00"),
        (pprof, b"\x32\x00"),
        (pprof, b"\x68\x00"),
        (pprof, b"\xca\x3e\x02\x32\x00"),
        (&within(0x12), b"\x1a\x00"),
        (&within(0x22), b"\x22\x00"),
        (b"", b"f;"),
        (br#"{"contexts":["#, br#"{"profile":[]},"#),
    ];
    for (start, repeated) in cases {
        let megabyte = gzipped(&repeated.repeat((1 << 20) / repeated.len()));
        std::fs::write(&file, [gzipped(start), megabyte.repeat(40)].concat()).unwrap();
        let mut query = Command::new("prlimit");
        query.arg("--data=200000000").arg(program("profctl")).args(["query", "--input", &file]);
        assert_fails(&mut query, "cannot read the profile");
    }
}

#[test]
fn a_malformed_elf_file_costs_only_its_own_frames() {
    let scratch = Scratch::default();
    let (sound, broken) =
        (scratch.compile("split.c", "sound", &[]), scratch.compile("split.c", "broken", &[]));
    // The loader never reads the section headers, so the program runs with their offset out of range.
    let mut bytes = std::fs::read(&broken).unwrap();
    bytes[0x28..0x30].fill(0x7f);
    std::fs::write(&broken, bytes).unwrap();

    let script = format!("{broken} 3 >/dev/null; {sound} 3 >/dev/null");
    let output = profctl().args(["record", "--format=json", "--", "sh", "-c", &script]).output().unwrap();
    let note = String::from_utf8(output.stderr).unwrap();
    assert!(note.contains(&format!("{broken} cannot be fully profiled: it is not a well-formed")), "{note}");
    assert_eq!((output.status.code(), note.matches("cannot be fully profiled").count()), (Some(0), 1));
    let table: Table = serde_json::from_slice(&output.stdout).unwrap();
    assert!(table.row("sixty").cumul > 150 && table.incomplete > 250 && table.samples > 550);
}

#[test]
fn usage_errors_exit_with_2() {
    for arguments in [
        &["record"][..],
        &["record", "-F0", "true"],
        &["query", "--focus=("],
        &["query", "--since=soon"],
        &["query", "--since=9999-12-31 08:00"],
        &["query", "--until=9999-12-31 08:00"],
        &["diff", "9999-12-31 08:00..", "1h.."],
        &["query", "--since=1h", "--until=2h"],
        &["query", "--tree", "-fpprof"],
        &["query", "-opage.html"],
        &["diff", "soon..", "1h.."],
        &["calls", "--stacks", "-fjson", "true"],
        &["top"],
    ] {
        assert_eq!(profctl().args(arguments).output().unwrap().status.code(), Some(2), "{arguments:?}");
    }
}

#[test]
fn a_closed_pipe_is_no_error() {
    let recorded = record(&["true"]);
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    assert!(recorded.query().stdout(writer).stderr(Stdio::null()).status().unwrap().success());
}
