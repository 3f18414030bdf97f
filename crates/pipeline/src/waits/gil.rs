//! Who waits for each GIL, and who waits while holding it.

use foldhash::HashMap;
use profiler_model::{Pid, TaskId};

use super::open::OpenWait;

/// A GIL is known by its process and its address.
#[derive(Default)]
pub(super) struct Gils {
    waiters: HashMap<(Pid, u64), u32>,
    /// The task that waits while it holds each.
    holders: HashMap<(Pid, u64), TaskId>,
}

impl Gils {
    pub(super) fn waiters(&self, gil: (Pid, u64)) -> u32 {
        self.waiters.get(&gil).copied().unwrap_or(0)
    }

    /// How many wait for the GIL that a waiting thread holds, if it holds one.
    pub(super) fn held_up_by(&self, wait: Option<&OpenWait>) -> Option<u32> {
        wait.filter(|wait| wait.holds_gil).map(|wait| self.waiters(wait.gil()))
    }

    /// The task that holds the GIL which `wait` is for, if that task waits too.
    pub(super) fn holder_for(&self, wait: &OpenWait) -> Option<TaskId> {
        self.holders.get(&wait.awaited_gil()?).copied()
    }

    pub(super) fn begin(&mut self, task: TaskId, wait: &OpenWait) {
        if let Some(gil) = wait.awaited_gil() {
            *self.waiters.entry(gil).or_default() += 1;
        }
        if wait.holds_gil {
            self.holders.insert(wait.gil(), task);
        }
    }

    pub(super) fn end(&mut self, task: TaskId, wait: &OpenWait) {
        if let Some(gil) = wait.awaited_gil() {
            match self.waiters(gil) {
                0 | 1 => self.waiters.remove(&gil),
                count => self.waiters.insert(gil, count - 1),
            };
        }
        if self.holders.get(&wait.gil()) == Some(&task) {
            self.holders.remove(&wait.gil());
        }
    }
}
