//! How much memory the daemon's cgroup, and those above it, can still give.

use std::path::{Path, PathBuf};

use procfs::process::Process;

const MOST_RESERVE_BYTES: u64 = 128 << 20;

/// The folders of the memory controller, from this process's up to the highest that it can see.
pub(super) fn memory_folders() -> Vec<PathBuf> {
    let find = || {
        let myself = Process::myself().ok()?;
        let (cgroups, mounts) = (myself.cgroups().ok()?.0, myself.mountinfo().ok()?);
        let v1 = cgroups.iter().find(|cgroup| cgroup.controllers.iter().any(|name| name == "memory"));
        let own = Path::new(&v1.or(cgroups.iter().find(|cgroup| cgroup.hierarchy == 0))?.pathname);
        mounts.into_iter().find_map(|mount| {
            let is_of_memory = match v1 {
                Some(_) => mount.fs_type == "cgroup" && mount.super_options.contains_key("memory"),
                None => mount.fs_type == "cgroup2",
            };
            let below = own.strip_prefix(&mount.root).ok().filter(|_| is_of_memory)?;
            Some(below.ancestors().map(|path| mount.mount_point.join(path)).collect())
        })
    };
    find().unwrap_or_default()
}

/// The bytes until a limit is nearly used up by what the kernel cannot reclaim. The last eighth, or [`MOST_RESERVE_BYTES`]
/// of a large one, is for the daemon to grow in. `None` without a limit.
pub(super) fn free_bytes(folders: &[PathBuf]) -> Option<u64> {
    folders.iter().filter_map(|folder| free_in(folder)).min()
}

pub(super) fn limit_bytes(folders: &[PathBuf]) -> Option<u64> {
    folders.iter().filter_map(|folder| limit_in(folder)).min()
}

fn number(folder: &Path, name: &str) -> Option<u64> {
    std::fs::read_to_string(folder.join(name)).ok()?.trim().parse().ok()
}

fn limit_in(folder: &Path) -> Option<u64> {
    /// Version 1 writes "no limit" as a number near 2^63.
    const UNLIMITED: u64 = 1 << 62;
    let limit = number(folder, "memory.max").or_else(|| number(folder, "memory.limit_in_bytes"));
    limit.filter(|limit| *limit < UNLIMITED)
}

fn free_in(folder: &Path) -> Option<u64> {
    let (limit, stat) = (limit_in(folder)?, std::fs::read_to_string(folder.join("memory.stat")).ok()?);
    let sum = |keys: &[&str]| -> u64 {
        let wanted =
            stat.lines().filter_map(|line| line.split_once(' ')).filter(|(key, _)| keys.contains(key));
        wanted.filter_map(|(_, bytes)| bytes.parse::<u64>().ok()).sum()
    };
    let used = match number(folder, "memory.current") {
        Some(all) => all.saturating_sub(sum(&["active_file", "inactive_file", "slab_reclaimable"])),
        None => sum(&["total_rss", "total_shmem"]),
    };
    Some((limit - (limit / 8).min(MOST_RESERVE_BYTES)).saturating_sub(used))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn free(cgroups: &[&[(&str, &str)]]) -> Option<u64> {
        let folders: Vec<_> = cgroups.iter().map(|_| tempfile::tempdir().unwrap()).collect();
        for (folder, files) in folders.iter().zip(cgroups) {
            files.iter().for_each(|(name, text)| std::fs::write(folder.path().join(name), text).unwrap());
        }
        free_bytes(&folders.iter().map(|folder| folder.path().into()).collect::<Vec<_>>())
    }

    #[test]
    fn the_tightest_limit_counts_and_the_page_cache_does_not() {
        let stat =
            ("memory.stat", "anon 90\nfile 600\nactive_file 200\ninactive_file 300\nslab_reclaimable 50\n");
        let v2 = |limit| [("memory.max", limit), ("memory.current", "750\n"), stat];
        assert_eq!(free(&[&v2("max\n"), &[]]), None);
        assert_eq!(free(&[&v2("1600\n"), &v2("800\n"), &v2("max\n")]), Some(500));
        // A large slice that others have nearly filled still has room for a worker.
        let slice = [("memory.max", "68719476736"), ("memory.current", "64424509440"), ("memory.stat", "")];
        assert_eq!(free(&[&slice]), Some((4 << 30) - MOST_RESERVE_BYTES));
        let v1 = |limit| {
            [("memory.limit_in_bytes", limit), ("memory.stat", "rss 1\ntotal_rss 90\ntotal_shmem 10\n")]
        };
        assert_eq!(free(&[&v1("9223372036854771712\n")]), None);
        assert_eq!(free(&[&v1("800\n")]), Some(600));
    }

    proptest! {
        #![proptest_config(profiler_testing::seeded())]

        #[test]
        fn what_is_free_is_within_the_limit(limit: u32, current: u32, stat in "((anon|active_file|x)? ?[0-9]{0,12}\n){0,6}") {
            let (max, current) = (limit.to_string(), current.to_string());
            let free = free(&[&[("memory.max", &max), ("memory.current", &current), ("memory.stat", &stat)]]);
            prop_assert!(free.is_some_and(|free| free + u64::from(limit / 8).min(MOST_RESERVE_BYTES) <= u64::from(limit)));
        }
    }
}
