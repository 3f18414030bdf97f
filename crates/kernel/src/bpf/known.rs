//! The direct-mapped sets of what the kernel's programs need not describe again.

use profiler_common::maps::CGROUP_IGNORED;
use profiler_model::CodeId;

use super::shared::SharedArray;

pub struct KnownIds {
    pub(super) code: SharedArray<u64>,
    pub(super) cgroups: SharedArray<u64>,
}

fn slot(set: &SharedArray<u64>, id: u64) -> u32 {
    id as u32 % set.len()
}

impl KnownIds {
    pub fn know_code(&self, CodeId(id): CodeId) {
        self.code.set(slot(&self.code, id), id);
    }

    pub fn forget_code(&self, CodeId(id): CodeId) {
        let slot = slot(&self.code, id);
        if self.code.get(slot) == Some(id) {
            self.code.set(slot, 0);
        }
    }

    /// The always-on timer passes over it from now on.
    pub fn ignore_cgroup(&self, id: u64) {
        self.cgroups.set(slot(&self.cgroups, id), id | CGROUP_IGNORED);
    }

    pub fn forget_cgroup(&self, id: u64) {
        let slot = slot(&self.cgroups, id);
        if self.cgroups.get(slot).is_some_and(|held| held & !CGROUP_IGNORED == id) {
            self.cgroups.set(slot, 0);
        }
    }
}
