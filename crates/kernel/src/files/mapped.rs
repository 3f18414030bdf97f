//! Opening the very file that a process has mapped, whatever its path leads to by now.

use std::fs::{File, Metadata};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};

use procfs::process::{MMapPath, Process};
use profiler_model::Tid;
use profiler_model::process::Mapped;
use profiler_model::time::SECOND;
use rustix::fs::{AtFlags, MemfdFlags, ResolveFlags, StatxFlags};

use super::handle::{ANOTHER_FILE, PathHandle};
use super::origin::Origin;

/// `mapped_unix_ns` is a time at which the process had it mapped.
pub fn mapped_file(tid: Tid, mapped: &Mapped, mapped_unix_ns: i64) -> io::Result<(PathHandle, Metadata)> {
    let by_link = || -> io::Result<_> {
        let link = format!("/proc/{tid}/map_files/{:x}-{:x}", mapped.range.start, mapped.range.end);
        let handle = PathHandle::open(&link)?;
        // Before 6.8, a mapping on overlayfs shows the inode of the layer below, which `stat` may not.
        let is_overlaid = || {
            handle.file_system().is_among(&[libc::OVERLAYFS_SUPER_MAGIC])
                && std::fs::read_link(&link).is_ok_and(|path| path == *mapped.path)
        };
        handle.check(|stat| stat.ino() == mapped.inode || is_overlaid()).map(|stat| (handle, stat))
    };
    // A file that took the place of a deleted one often gets its inode too.
    let is_unchanged = |stat: &Metadata| {
        stat.ino() == mapped.inode
            && !(mapped_unix_ns..=crate::clock::unix_ns()).contains(&changed_unix_ns(stat))
    };
    // The process may have put anything at the path by now, and chosen its own file's inode to match.
    // So only the very file is opened with our rights. The kernel's path for it has no links.
    let by_path = |root: &str| -> io::Result<_> {
        let handle = PathHandle::open(root)?.resolve(&mapped.path, ResolveFlags::NO_SYMLINKS)?;
        let stat = handle.check(is_unchanged)?;
        if is_on_device(&handle, &stat, mapped.device) {
            return Ok((handle, stat));
        }
        let handle = Origin::of_binary(tid)?.find(&mapped.path)?;
        let stat = handle.check(is_unchanged)?;
        if root != "/" || !handle.file_system().has_true_devices() {
            Ok((handle, stat))
        } else {
            Err(io::Error::other(ANOTHER_FILE))
        }
    };
    // The link is gone once the mapping is split, and the root once the process has exited.
    by_link().or_else(|_| by_path(&format!("/proc/{tid}/root"))).or_else(|_| by_path("/"))
}

pub fn changed_unix_ns(stat: &Metadata) -> i64 {
    stat.ctime().saturating_mul(SECOND as i64).saturating_add(stat.ctime_nsec())
}

/// `device` is a mapping's: the minor number above the major.
fn is_on_device(file: &PathHandle, stat: &Metadata, device: u64) -> bool {
    let numbers = (device as u32, (device >> 32) as u32);
    let of_its_mount = || {
        let id =
            rustix::fs::statx(file.as_file(), "", AtFlags::EMPTY_PATH, StatxFlags::MNT_ID).ok()?.stx_mnt_id;
        let mounts = std::fs::read("/proc/self/mountinfo").ok()?;
        let start = format!("{id} ");
        let line = mounts.split(|byte| *byte == b'\n').find(|line| line.starts_with(start.as_bytes()))?;
        let (major, minor) =
            str::from_utf8(line.split(|byte| *byte == b' ').nth(2)?).ok()?.split_once(':')?;
        Some((major.parse().ok()?, minor.parse().ok()?))
    };
    (rustix::fs::major(stat.dev()), rustix::fs::minor(stat.dev())) == numbers
        || !file.file_system().has_true_devices() && of_its_mount() == Some(numbers)
}

/// A copy of our own vDSO, which is every 64-bit process's.
pub fn vdso() -> io::Result<PathHandle> {
    let maps = Process::myself().and_then(|myself| myself.maps()).map_err(io::Error::other)?;
    let (start, end) =
        maps.iter().find(|map| map.pathname == MMapPath::Vdso).ok_or(io::ErrorKind::NotFound)?.address;
    let mut image = vec![0; (end - start) as usize];
    File::open("/proc/self/mem")?.read_exact_at(&mut image, start)?;
    let file = File::from(rustix::fs::memfd_create("vdso", MemfdFlags::CLOEXEC)?);
    file.write_all_at(&image, 0)?;
    PathHandle::of(&file)
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;

    #[test]
    fn a_link_to_another_file_with_the_mappings_inode_is_not_followed() {
        let folder = tempfile::tempdir().unwrap();
        let [other, link] = ["other", "link"].map(|name| folder.path().canonicalize().unwrap().join(name));
        let stat = File::create(&other).unwrap().metadata().unwrap();
        std::os::unix::fs::symlink(&other, &link).unwrap();
        let open = |path: &Path, device| {
            let mapped = Mapped { range: 0..1, file_offset: 0, device, inode: stat.ino(), path: path.into() };
            mapped_file(Tid(std::process::id()), &mapped, i64::MAX).map(|(_, stat)| stat.ino()).ok()
        };
        let device =
            u64::from(rustix::fs::major(stat.dev())) | u64::from(rustix::fs::minor(stat.dev())) << 32;
        assert_eq!([open(&other, device), open(&link, device + 1)], [Some(stat.ino()), None]);
    }
}
