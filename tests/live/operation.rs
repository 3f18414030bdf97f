//! Configuration, logs, metrics and health.

use std::process::Command;

use nix::sys::ptrace;
use profiler_tests::{
    Background, Daemon, Scratch, assert_in, failure, field, free_port, program, stdout, wait_until,
};
use xtask::tools::tool;

#[test]
fn a_flag_beats_a_variable_which_beats_the_file() {
    let (scratch, idle) = (Scratch::default(), Background::spawn(Command::new("sleep").arg("600")));
    let file = scratch.path("profilerd.toml");
    std::fs::write(&file, format!("pid = [{}]\nfrequency = 11\nlog-format = 'json'\n", idle.pid())).unwrap();
    let profilerd = || {
        let mut command = Command::new(program("profilerd"));
        command.args(["--config", &file]);
        command
    };
    for (command, hz) in [
        (&mut profilerd(), 11),
        (profilerd().env("PROFILERD_FREQUENCY", "13"), 13),
        (profilerd().env("PROFILERD_FREQUENCY", "13").arg("--frequency=17"), 17),
    ] {
        let daemon = Daemon::start(command);
        assert_eq!(
            (&daemon.status()["frequency_hz"], &daemon.status()["processes"]),
            (&hz.into(), &1.into())
        );
        let line: serde_json::Value = serde_json::from_str(daemon.log().lines().next().unwrap()).unwrap();
        assert_eq!(line["level"], "INFO");
    }
    std::fs::write(&file, "\n\nmax-disk = 'lots'").unwrap();
    assert!(
        failure(&mut profilerd())
            .ends_with("profilerd.toml, line 3, max-disk: it is not a size such as 1GiB")
    );
}

#[test]
fn metrics_follow_the_books_and_health_fails_while_sampling_has_stalled() {
    let target = Background::spawn(Command::new("sh").args(["-c", "while :; do :; done"]));
    let address = format!("127.0.0.1:{}", free_port());
    let started = std::time::Instant::now();
    let daemon = Daemon::on(&target.pid(), &["--metrics-listen", &address]);
    let get = |path: &str| {
        stdout(Command::new("curl").args([
            "-s",
            "--noproxy",
            "*",
            "-w%{http_code}",
            &format!("http://{address}/{path}"),
        ]))
    };
    let grpc_health = || {
        stdout(Command::new(tool("grpcurl")).args([
            "-plaintext",
            &format!("unix://{}", daemon.socket),
            "grpc.health.v1.Health/Check",
        ]))
    };
    wait_until("it has samples", || daemon.status()["stored"].as_u64() > Some(10));
    target.signal(rustix::process::Signal::STOP);
    let own_seconds = daemon.process.cpu_seconds();
    let (taken, metrics) = (daemon.status()["taken"].clone(), get("metrics"));
    for line in [
        &*format!("samples_taken_total {taken}\n"),
        "samples_lost_total{reason=\"ring_buffer_full\"} 0\n",
        "memory_bytes ",
        "history_bytes ",
    ] {
        assert!(metrics.contains(&format!("\nprofilerd_{line}")), "{metrics}");
    }
    let cpus = std::thread::available_parallelism().unwrap().get() as f64;
    let cpu_seconds = field(&metrics, "profilerd_cpu_seconds_total").unwrap();
    assert_in("its CPU time", cpu_seconds, own_seconds..=cpus * started.elapsed().as_secs_f64());
    assert_eq!(get("healthz"), "ok\n200");

    let threads = std::fs::read_dir(format!("/proc/{}/task", daemon.process.pid()))
        .unwrap()
        .map(|entry| entry.unwrap());
    let mut drivers =
        threads.filter(|thread| std::fs::read_to_string(thread.path().join("comm")).unwrap() == "driver\n");
    let driver =
        nix::unistd::Pid::from_raw(drivers.next().unwrap().file_name().to_str().unwrap().parse().unwrap());
    ptrace::seize(driver, ptrace::Options::empty()).and_then(|()| ptrace::interrupt(driver)).unwrap();
    nix::sys::wait::waitpid(driver, Some(nix::sys::wait::WaitPidFlag::__WALL)).unwrap();
    wait_until("health fails", || {
        std::thread::sleep(std::time::Duration::from_millis(200));
        get("healthz").ends_with("503") && grpc_health().contains("NOT_SERVING")
    });
    ptrace::detach(driver, None).unwrap();
    wait_until("health is back", || get("healthz").ends_with("200"));
}
