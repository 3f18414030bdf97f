//! The threads that a process has, for a dump to leave none out, and their ids.

use procfs::process::{Process, Stat};
use profiler_common::wait::KERNEL_THREAD_FLAGS;
use profiler_model::{Pid, Tid};

use crate::host::proc::numbers_in;

/// A process, and the threads that it had when a recording began.
pub struct RollCall {
    pub pid: Pid,
    tids: Vec<Tid>,
}

pub struct Thread {
    pub tid: Tid,
    pub name: String,
    /// Why it cannot have a stack. Empty if it can.
    pub no_stack: &'static str,
}

/// The id by which a living thread of that process knows itself, in its own PID namespace.
pub fn own_tid(pid: Pid, tid: Tid) -> Option<u32> {
    numbers_in(&std::fs::read(format!("/proc/{pid}/task/{tid}/status")).ok()?, "NSpid:")?.pop()
}

fn sorted_tids(pid: Pid) -> Vec<Tid> {
    let mut tids: Vec<Tid> = super::tids(pid).collect();
    tids.sort_unstable();
    tids
}

impl RollCall {
    /// `tid` may be any thread's.
    pub fn begin(tid: Tid) -> Self {
        let pid = super::leader(tid).unwrap_or(Pid(tid.0));
        Self { pid, tids: sorted_tids(pid) }
    }

    /// The threads that exist now.
    pub fn finish(&self) -> Vec<Thread> {
        let listed = |tid: Tid| {
            let stat = Process::new(self.pid.0 as i32).ok()?.task_from_tid(tid.0 as i32).ok()?.stat().ok()?;
            Some(Thread { tid, no_stack: self.reason_for_no_stack(tid, &stat), name: stat.comm })
        };
        let is_alive = !super::is_dead(self.pid);
        sorted_tids(self.pid).into_iter().filter(|_| is_alive).filter_map(listed).collect()
    }

    fn reason_for_no_stack(&self, tid: Tid, stat: &Stat) -> &'static str {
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
