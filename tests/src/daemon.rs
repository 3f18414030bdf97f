//! A `profilerd` for one test.

use std::fs::File;
use std::os::unix::net::UnixStream;
use std::process::Command;

use serde_json::Value;

use crate::{Background, Scratch, Source, profctl, program, stdout, wait_until};

pub struct Daemon {
    pub process: Background,
    pub socket: String,
    pub scratch: Scratch,
}

impl Daemon {
    /// Samples one process and its descendants.
    pub fn on(pid: &str, arguments: &[&str]) -> Self {
        Self::start(Command::new(program("profilerd")).args(["--pid", pid]).args(arguments))
    }

    /// Samples a PID namespace of its own, in which `script` runs and must end with `exec "$@"`.
    pub fn system_wide(script: &str, arguments: &[&str]) -> Self {
        let mut unshare = Command::new("unshare");
        unshare.args(["--pid", "--fork", "--kill-child", "--mount-proc", "sh", "-c", script, "sh"]);
        Self::start(unshare.arg(program("profilerd")).args(arguments))
    }

    fn start(command: &mut Command) -> Self {
        let scratch = Scratch::default();
        let socket = scratch.path("socket");
        let process = Background::spawn(
            command.args(["--socket", &socket]).stderr(File::create(scratch.path("log")).unwrap()),
        );
        let mut daemon = Self { process, socket, scratch };
        wait_until("the daemon listens", || {
            assert!(daemon.process.0.try_wait().unwrap().is_none(), "the daemon exited: {}", daemon.log());
            UnixStream::connect(&daemon.socket).is_ok()
        });
        daemon
    }

    pub fn log(&self) -> String {
        std::fs::read_to_string(self.scratch.path("log")).unwrap()
    }

    pub fn profctl(&self) -> Command {
        let mut command = profctl();
        command.arg(format!("--server=unix:{}", self.socket));
        command
    }

    pub fn status(&self) -> Value {
        serde_json::from_str(&stdout(self.profctl().args(["status", "--format=json"]))).unwrap()
    }

    /// A command that runs in the PID namespace of a system-wide daemon.
    pub fn inside(&self, program: &str) -> Command {
        let mut nsenter = Command::new("nsenter");
        nsenter.arg(format!("--pid=/proc/{}/ns/pid_for_children", self.process.pid())).arg(program);
        nsenter
    }
}

impl Source for Daemon {
    fn query(&self) -> Command {
        let mut query = self.profctl();
        query.arg("query");
        query
    }
}
