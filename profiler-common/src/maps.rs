//! The layouts of the BPF maps and globals through which the daemon steers the kernel programs.

use bytemuck::{Pod, Zeroable};

use crate::runtime::python::Interpreter;
use crate::search::last_at_most;

/// Timers that can run at once: the always-on one and the recordings.
pub const SESSION_SLOTS: u32 = 8;
pub const MAX_PROCESSES: u32 = 32 * 1024;
pub const MAX_PROCESS_MAPPINGS: u32 = 4096;
pub const MAX_TABLES: u32 = 16 * 1024;
/// The array of unwind rows grows by chunks of 4 MiB, up to 2 GiB.
pub const CHUNK_ROWS: usize = 1 << 19;
pub const MAX_ROW_CHUNKS: usize = 512;
pub const PYTHON_LAYOUTS: u32 = 64;
pub const MAX_VMS: u32 = 1024;
/// Slots in the direct-mapped set of code objects whose names the daemon holds.
pub const KNOWN_CODE_SLOTS: u32 = 64 * 1024;

/// Slots in the direct-mapped set of cgroups whose paths the daemon holds.
pub const KNOWN_CGROUP_SLOTS: u32 = 4096;
/// Set there on the id of a cgroup that the always-on timer passes over.
pub const CGROUP_IGNORED: u64 = 1 << 63;
pub const ALWAYS_ON_SLOT: u32 = 0;

/// One timer's identity, attached to its perf events as their BPF cookie.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SessionKey(pub u64);

impl SessionKey {
    const EVERYTHING: u64 = 1 << 8;

    pub fn new(slot: u32, serial: u32, samples_everything: bool) -> Self {
        Self(u64::from(serial) << 32 | u64::from(slot) | (Self::EVERYTHING * u64::from(samples_everything)))
    }

    #[inline(always)]
    pub fn slot(self) -> u32 {
        self.0 as u32 % SESSION_SLOTS
    }

    #[inline(always)]
    pub fn samples_everything(self) -> bool {
        self.0 & Self::EVERYTHING != 0
    }

    /// The value in the map of chosen processes for one whose children, but not itself, are sampled.
    /// For one that is sampled, the value is the session itself.
    #[inline(always)]
    pub fn children_only(self) -> u64 {
        self.0 | Self::CHILDREN_ONLY
    }

    pub const CHILDREN_ONLY: u64 = 1 << 9;
}

/// The key in the map of chosen processes.
#[inline(always)]
pub fn choice_key(pid: u32, slot: u32) -> u64 {
    u64::from(pid) << 32 | u64::from(slot)
}

/// Present in the map of chosen processes while some session samples everything.
pub const EVERYTHING_KEY: u64 = SESSION_SLOTS as u64;

/// Kept for each CPU and session slot, at `cpu * SESSION_SLOTS + slot`.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Counters {
    pub taken: u64,
    pub ring_full: u64,
}

/// What the daemon has told the kernel about one process.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct View {
    /// The view reflects every event until this time, so a later exec voids it.
    pub as_of_ns: u64,
    /// Never zero, and new whenever the mappings change: it keys the cache of rules.
    pub serial: u32,
    pub first_mapping: u32,
    pub mapping_count: u32,
    pub python_layout: u32,
    /// All zero in a process without one.
    pub python: Interpreter,
    /// The index of its [`crate::runtime::Vm`], or zero.
    pub vm: u64,
}

impl View {
    /// `mapping` reads the shared array.
    #[inline(always)]
    pub fn find_mapping<'a>(
        &self,
        address: u64,
        mapping: impl Fn(u32) -> Option<&'a Mapping>,
    ) -> Option<&'a Mapping> {
        if self.mapping_count == 0 {
            return None;
        }
        let start = |index: u32| mapping(index).map(|mapping| mapping.start);
        let index = last_at_most::<{ MAX_PROCESS_MAPPINGS.ilog2() }>(
            self.first_mapping,
            self.mapping_count,
            address,
            start,
        );
        mapping(index).filter(|mapping| mapping.start <= address && address < mapping.end)
    }
}

/// Executable memory. A process's mappings lie sorted and side by side in one shared array.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Mapping {
    pub start: u64,
    pub end: u64,
    pub file_offset: u64,
    /// The index of the file's [`crate::native::Table`].
    pub table: u64,
}

/// Byte offsets in the running kernel's structures, from its BTF.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct KernelLayout {
    pub task_group_leader: u32,
    pub task_thread_pid: u32,
    pub task_mm: u32,
    pub task_blocked: u32,
    pub task_comm: u32,
    pub task_state: u32,
    pub task_flags: u32,
    pub task_start_time: u32,
    pub task_runtime: u32,
    /// The same, when it last came to a CPU.
    pub task_earlier_runtime: u32,
    pub task_on_cpu: u32,
    /// Where the thread pointer is saved.
    pub task_fsbase: u32,
    pub task_cred: u32,
    pub cred_uid: u32,
    pub cred_gid: u32,
    pub task_fs: u32,
    pub fs_root_mount: u32,
    pub fs_root_dentry: u32,
    /// From a `vfsmount` to the id in the `mount` around it. It wraps if that lies before it.
    pub vfsmount_id: u32,
    pub dentry_inode: u32,
    pub inode_number: u32,
    pub task_cgroups: u32,
    pub css_set_unified: u32,
    /// The state of a controller that is mounted as cgroup v1. Zero if none is.
    pub css_set_controller: u32,
    pub css_cgroup: u32,
    pub cgroup_parent: u32,
    pub cgroup_serial: u32,
    pub cgroup_node: u32,
    pub node_name: u32,
    pub mm_end_code: u32,
    pub mm_start_stack: u32,
    pub pid_level: u32,
    pub pid_numbers: u32,
    pub upid_size: u32,
    pub upid_ns: u32,
    pub pid_namespace_inode: u32,
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn the_search_for_a_mapping_agrees_with_a_scan(starts in prop::collection::btree_set(0..500u64, 1..70), first in 0..5u32, target in 0..5010u64) {
            let mapping = |start: u64| Mapping { start, end: start + 5, file_offset: 0, table: 0 };
            let mappings: Vec<Mapping> = starts.iter().map(|start| mapping(start * 10)).collect();
            let view = View { first_mapping: first, mapping_count: mappings.len() as u32, ..bytemuck::zeroed() };
            let found = view.find_mapping(target, |index| Some(&mappings[(index - first) as usize]));
            prop_assert_eq!(found, mappings.iter().find(|mapping| (mapping.start..mapping.end).contains(&target)));
        }
    }
}
