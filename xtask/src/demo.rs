//! The main job in miniature: a daemon, a program, and a query.

use std::io::Write;
use std::os::unix::net::UnixStream;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use xtask::shell::{self, as_root, output};
use xtask::{target_dir, workspace};

pub(crate) fn run() -> Result<()> {
    let programs = target_dir().join("release");
    let socket = std::env::temp_dir().join(format!("profilerd-demo-{}.sock", std::process::id()));

    // A shell holds the example back, so that the daemon can be told its pid and sample nothing else.
    let mut example = Command::new("sh");
    example.args(["-c", "read go && exec python3 examples/recursion.py"]).current_dir(workspace());
    let mut example = example.stdin(Stdio::piped()).spawn().context("cannot run sh")?;
    let pid = example.id().to_string();

    let mut daemon = as_root(programs.join("profilerd"), "start the daemon, which loads BPF programs");
    daemon.args(["--frequency=997", "--log=warn", "--pid", &pid, "--socket"]).arg(&socket);
    let mut daemon = daemon.arg("--socket-group").arg(output(Command::new("id").arg("-gn"))?).spawn()?;
    while UnixStream::connect(&socket).is_err() {
        ensure!(daemon.try_wait()?.is_none(), "the daemon did not start");
        std::thread::sleep(Duration::from_millis(20));
    }

    let result = (|| {
        eprintln!("Running examples/recursion.py for 3 seconds.");
        example.stdin.take().context("no pipe to the example")?.write_all(b"\n")?;
        ensure!(example.wait()?.success(), "the example failed");
        eprintln!("\n$ profctl query --pid {pid} --limit 10");
        let mut query = Command::new(programs.join("profctl"));
        query.env("PROFCTL_SERVER", format!("unix:{}", socket.display()));
        shell::run(query.args(["query", "--pid", &pid, "--limit=10"]))
    })();
    shell::run(as_root("sh", "stop the daemon").args(["-c", &format!("kill {}", daemon.id())]))?;
    daemon.wait()?;
    result
}
