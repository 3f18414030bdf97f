//! The threads that a process has, for a dump to leave none out.

use procfs::process::{Process, Stat};
use profiler_common::wait::KERNEL_THREAD_FLAGS;
use profiler_proto::v1::{ListedThread, ThreadList};

use super::scan;

/// A process, and the threads that it had when a recording began.
pub(crate) struct RollCall {
    pid: u32,
    tids: Vec<u32>,
}

/// In order.
fn tids(pid: u32) -> Vec<u32> {
    let mut tids: Vec<u32> = scan::numbered_entries(&format!("/proc/{pid}/task")).collect();
    tids.sort_unstable();
    tids
}

impl RollCall {
    /// `tid` may be any thread's.
    pub(crate) fn begin(tid: u32) -> Self {
        let pid = scan::leader(tid).unwrap_or(tid);
        Self { pid, tids: tids(pid) }
    }

    /// The threads that exist now.
    pub(crate) fn finish(&self) -> ThreadList {
        let listed = |tid: u32| {
            let stat = Process::new(self.pid as i32).ok()?.task_from_tid(tid as i32).ok()?.stat().ok()?;
            Some(ListedThread { tid, no_stack: self.reason_for_no_stack(tid, &stat).into(), name: stat.comm })
        };
        let threads = tids(self.pid).into_iter().filter_map(listed);
        let is_alive = scan::life(self.pid) != scan::Life::Dead;
        ThreadList { pid: self.pid, threads: threads.filter(|_| is_alive).collect() }
    }

    fn reason_for_no_stack(&self, tid: u32, stat: &Stat) -> &'static str {
        if stat.flags & procfs::process::StatFlags::PF_EXITING.bits() != 0 {
            "it has exited"
        } else if stat.flags & KERNEL_THREAD_FLAGS != 0 {
            "it runs only in the kernel"
        } else if self.tids.binary_search(&tid).is_err() {
            "it has only just started"
        } else {
            ""
        }
    }
}
