//! Which processes may be probed.

use std::os::unix::fs::MetadataExt;

use procfs::process::Process;
use profiler_kernel::host::proc::{number, status_field};

use crate::engine::Caller;

/// False too for a process that is exiting.
pub(super) fn exists(pid: u32) -> bool {
    std::fs::read_link(format!("/proc/{pid}/exe")).is_ok()
}

/// As for ptrace: every one of its user ids is the caller's, and it has gained no privileges.
pub(super) fn may_probe(caller: &Caller, pid: u32) -> bool {
    let is_theirs = |uid| {
        let status = Process::new(pid as i32).ok()?.status().ok()?;
        // The kernel gives this file to root if the process is not dumpable.
        let memory_owner = std::fs::metadata(format!("/proc/{pid}/mem")).ok()?.uid();
        Some([status.ruid, status.euid, status.suid, memory_owner] == [uid; 4] && status.capprm == 0)
    };
    caller.uid().map_or(caller.is_trusted, |uid| uid == 0 || is_theirs(uid) == Some(true))
}

/// The process that traces one of its threads. A debugger would take a probe's breakpoint for the
/// program's own instruction, and put it back after the probe had gone.
pub(super) fn tracer_of(pid: u32) -> Option<u32> {
    let mut threads = std::fs::read_dir(format!("/proc/{pid}/task")).ok()?.flatten();
    let tracer = threads.find_map(|thread| {
        number::<u32>(thread.path().join("status"), "TracerPid:").filter(|tid| *tid != 0)
    })?;
    status_field(tracer, "Tgid:")
}
