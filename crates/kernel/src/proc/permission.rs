//! Which processes may be probed.

use std::os::unix::fs::MetadataExt;

use procfs::process::Process;
use profiler_model::{Caller, Pid, Tid};

use crate::host::proc::number;

/// False too for a process that is exiting.
pub fn exists(pid: Pid) -> bool {
    std::fs::read_link(format!("/proc/{pid}/exe")).is_ok()
}

/// As for ptrace: every one of its user ids is the caller's, and it has gained no privileges.
pub fn may_probe(caller: &Caller, pid: Pid) -> bool {
    let is_theirs = |uid| {
        let status = Process::new(pid.0 as i32).ok()?.status().ok()?;
        // The kernel gives this file to root if the process is not dumpable.
        let memory_owner = std::fs::metadata(format!("/proc/{pid}/mem")).ok()?.uid();
        Some([status.ruid, status.euid, status.suid, memory_owner] == [uid; 4] && status.capprm == 0)
    };
    caller.uid().map_or(caller.is_trusted, |uid| uid == 0 || is_theirs(uid) == Some(true))
}

/// The process that traces one of its threads. A debugger would take a probe's breakpoint for the
/// program's own instruction, and put it back after the probe had gone.
pub fn tracer_of(pid: Pid) -> Option<Pid> {
    let tracer =
        |tid| number(format!("/proc/{pid}/task/{tid}/status"), "TracerPid:").filter(|tracer| *tracer != 0);
    super::leader(Tid(super::tids(pid).find_map(tracer)?))
}
