//! A `profilerd` for one test.

use std::fs::File;
use std::os::unix::net::UnixStream;
use std::process::Command;

use rustix::process::Pid;
use serde_json::Value;

use crate::{Background, Scratch, Source, profctl, program, stdout, wait_until};

pub struct Daemon {
    pub process: Background,
    pub socket: String,
    pub scratch: Scratch,
}

/// The number after `name`, in a file of `/proc`.
pub fn field(text: &str, name: &str) -> Option<f64> {
    text.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse().ok())
}

fn children_of(parent: &str) -> Vec<(Pid, String)> {
    let processes = std::fs::read_dir("/proc").unwrap().filter_map(|entry| {
        let entry = entry.ok()?;
        let pid = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)?;
        Some((pid, std::fs::read_to_string(entry.path().join("status")).ok()?))
    });
    processes.filter(|(_, status)| status.contains(&format!("\nPPid:\t{parent}\n"))).collect()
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

    /// `command` ends with the daemon and its options.
    pub fn start(command: &mut Command) -> Self {
        Self::try_start(command).unwrap_or_else(|log| panic!("the daemon exited: {log}"))
    }

    /// The error is its log.
    pub fn try_start(command: &mut Command) -> Result<Self, String> {
        let scratch = Scratch::default();
        let socket = scratch.path("socket");
        command.args(["--socket", &socket]).env("PROFILERD_DATA_DIR", scratch.path("history"));
        let process = Background::spawn(command.stderr(File::create(scratch.path("log")).unwrap()));
        let (mut daemon, mut has_exited) = (Self { process, socket, scratch }, false);
        wait_until("the daemon listens", || {
            has_exited = daemon.process.0.try_wait().unwrap().is_some();
            has_exited || UnixStream::connect(&daemon.socket).is_ok()
        });
        if has_exited { Err(daemon.log()) } else { Ok(daemon) }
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

    /// Its own pid, which under `unshare` is not the one that was started, and then its workers'.
    pub fn pids(&self) -> Vec<String> {
        let pid = |(pid, _): &(Pid, String)| pid.as_raw_pid().to_string();
        let children = children_of(&self.process.pid());
        let own = children
            .iter()
            .find(|(_, status)| status.starts_with("Name:\tprofilerd\n"))
            .map_or(self.process.pid(), pid);
        let workers =
            children_of(&own).into_iter().filter(|(_, status)| status.starts_with("Name:\tprofilerd-parse"));
        std::iter::once(own.clone()).chain(workers.map(|worker| pid(&worker))).collect()
    }

    /// Each child's pid and the text of its status.
    pub fn workers(&self) -> Vec<(Pid, String)> {
        children_of(&self.process.pid())
    }

    /// The megabytes of its own, its workers' and its BPF maps' memory, and its open files.
    pub fn footprint(&self) -> (f64, usize) {
        let pids = self.pids();
        let statuses =
            pids.iter().filter_map(|pid| std::fs::read_to_string(format!("/proc/{pid}/status")).ok());
        let private_kb: f64 = statuses.filter_map(|status| field(&status, "RssAnon:")).sum();
        let mappings = std::fs::read_to_string(format!("/proc/{}/smaps", pids[0])).unwrap();
        let code = mappings
            .split("VmFlags")
            .filter(|mapping| mapping.contains("/profilerd\n") || mapping.contains(".so"));
        let code_bytes = 1024.0 * code.filter_map(|mapping| field(mapping, "Rss:")).sum::<f64>();
        let files = std::fs::read_dir(format!("/proc/{}/fdinfo", pids[0])).unwrap();
        let files: Vec<String> =
            files.filter_map(|file| std::fs::read_to_string(file.ok()?.path()).ok()).collect();
        let maps =
            files.iter().filter_map(|info| Some((field(info, "map_id:")? as u64, field(info, "memlock:")?)));
        let map_bytes: f64 = maps.collect::<std::collections::HashMap<_, _>>().values().sum();
        ((private_kb * 1024.0 + code_bytes + map_bytes) / 1e6, files.len())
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
