//! Opening the very file that a process has mapped, whatever its path leads to by now.

use std::fs::{File, Metadata};
use std::io::{self, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use nix::unistd::{setfsgid, setfsuid};
use procfs::process::{MMapPath, Process};
use rustix::fs::{AtFlags, MemfdFlags, Mode, OFlags, ResolveFlags, StatxFlags};
use rustix::process::Gid;
use rustix::thread::{self, CapabilitySet, CapabilitySets};

use crate::clock::SECOND;
use crate::process::Mapped;
use crate::worker::NOBODY;

pub(super) const VDSO: &str = "[vdso]";
const ANOTHER_FILE: &str = "another file lies at its path";

/// `mapped_unix_ns` is a time at which the process had it mapped.
pub(super) fn mapped_file(tid: u32, mapped: &Mapped, mapped_unix_ns: i64) -> io::Result<File> {
    let link =
        PathBuf::from(format!("/proc/{tid}/map_files/{:x}-{:x}", mapped.range.start, mapped.range.end));
    // Before 6.8, a mapping on overlayfs shows the inode of the layer below, which `stat` may not.
    let is_overlaid = || {
        rustix::fs::statfs(&link).is_ok_and(|system| system.f_type == libc::OVERLAYFS_SUPER_MAGIC)
            && std::fs::read_link(&link).is_ok_and(|path| path == mapped.path)
    };
    // A file that took the place of a deleted one often gets its inode too.
    let is_unchanged = |stat: &Metadata| {
        let changed_ns = stat.ctime().saturating_mul(SECOND as i64).saturating_add(stat.ctime_nsec());
        stat.ino() == mapped.inode && !(mapped_unix_ns..=crate::clock::unix_ns()).contains(&changed_ns)
    };
    // The process may have put anything at the path by now, and chosen its own file's inode to match.
    // So only the very file is opened with our rights. The kernel's path for it has no links.
    let by_path = |root: &str| -> io::Result<File> {
        let handle = resolve(&open_root(root)?, &mapped.path, ResolveFlags::NO_SYMLINKS)?;
        let stat = handle.metadata()?;
        if !is_unchanged(&stat) || is_on_device(&handle, &stat, mapped.device) {
            return reopen(&handle, is_unchanged);
        }
        let origin = Origin::of_binary(tid)?;
        let file = origin.open(&mapped.path)?;
        let is_likely = (root != "/" || hides_devices(&file)) && is_unchanged(&file.metadata()?);
        if is_likely { Ok(file) } else { Err(io::Error::other(ANOTHER_FILE)) }
    };
    // The link is gone once the mapping is split, and the root once the process has exited.
    regular_file(&link, |stat| stat.ino() == mapped.inode || is_overlaid())
        .or_else(|_| by_path(&format!("/proc/{tid}/root")))
        .or_else(|_| by_path("/"))
}

/// These two give a file another device in `stat` than in its mapping.
fn hides_devices(file: &File) -> bool {
    rustix::fs::fstatfs(file)
        .is_ok_and(|system| [libc::BTRFS_SUPER_MAGIC, libc::OVERLAYFS_SUPER_MAGIC].contains(&system.f_type))
}

/// `device` is a mapping's: the minor number above the major.
fn is_on_device(file: &File, stat: &Metadata, device: u64) -> bool {
    let numbers = (device as u32, (device >> 32) as u32);
    let of_its_mount = || {
        let id = rustix::fs::statx(file, "", AtFlags::EMPTY_PATH, StatxFlags::MNT_ID).ok()?.stx_mnt_id;
        let mounts = std::fs::read("/proc/self/mountinfo").ok()?;
        let start = format!("{id} ");
        let line = mounts.split(|byte| *byte == b'\n').find(|line| line.starts_with(start.as_bytes()))?;
        let (major, minor) =
            str::from_utf8(line.split(|byte| *byte == b' ').nth(2)?).ok()?.split_once(':')?;
        Some((major.parse().ok()?, minor.parse().ok()?))
    };
    (rustix::fs::major(stat.dev()), rustix::fs::minor(stat.dev())) == numbers
        || hides_devices(file) && of_its_mount() == Some(numbers)
}

/// Where, and as whom, a binary's companions are looked for: its debug file and generated source.
/// The binary chooses their paths, so it gets no file that its process could not read.
pub(crate) struct Origin {
    root: OwnedFd,
    user: User,
}

/// The real ids: a process can gain other effective ones, after it has named a path, by running a set-user-ID program.
#[derive(Debug, PartialEq)]
struct User {
    uid: u32,
    gid: u32,
    groups: Vec<u32>,
}

impl User {
    fn parse(status: &[u8]) -> Option<Self> {
        let ids = |name| profiler_kernel::host::proc::numbers_in::<u32>(status, name);
        Some(Self { uid: *ids("Uid:")?.first()?, gid: *ids("Gid:")?.first()?, groups: ids("Groups:")? })
    }

    /// Leaves this thread, for good, no right to a file that the user lacks.
    fn become_on_this_thread(&self) -> io::Result<()> {
        let groups: Vec<Gid> = self.groups.iter().map(|gid| Gid::from_raw(*gid)).collect();
        let has_groups = thread::set_thread_groups(&groups).is_ok();
        let (uid, gid) = (self.uid.into(), self.gid.into());
        // These report only the previous value.
        let _ = (setfsgid(gid), setfsuid(uid));
        let is_user = has_groups && setfsgid(gid) == gid && setfsuid(uid) == uid;
        // A daemon that cannot change its user may still serve its own.
        if !is_user && rustix::process::geteuid().as_raw() != self.uid {
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        if self.uid != 0 {
            let none = CapabilitySet::empty();
            thread::set_capabilities(
                None,
                CapabilitySets { effective: none, permitted: none, inheritable: none },
            )?;
        }
        Ok(())
    }
}

impl Origin {
    pub(crate) fn of_process(tid: u32) -> io::Result<Self> {
        let root = open_root(&format!("/proc/{tid}/root"))?;
        let user = User::parse(&std::fs::read(format!("/proc/{tid}/status"))?);
        Ok(Self { root, user: user.ok_or(io::ErrorKind::InvalidData)? })
    }

    pub(super) fn of_binary(tid: u32) -> io::Result<Self> {
        // If the process has gone, so has all knowledge of what it could read.
        let nobody = User { uid: NOBODY, gid: NOBODY, groups: Vec::new() };
        Self::of_process(tid).or_else(|_| Ok(Self { root: open_root("/")?, user: nobody }))
    }

    pub(crate) fn trusts(&self, file: &Metadata) -> bool {
        [0, self.user.uid].contains(&file.uid())
    }

    pub(crate) fn open(&self, path: &Path) -> io::Result<File> {
        let open = || {
            self.user.become_on_this_thread()?;
            reopen(&resolve(&self.root, path, ResolveFlags::NO_MAGICLINKS)?, |_| true)
        };
        // On a thread of its own, so that nothing has to be undone.
        std::thread::scope(|scope| {
            let opener = std::thread::Builder::new().name("open-as-user".into()).spawn_scoped(scope, open)?;
            opener.join().expect("a panic ends the daemon")
        })
    }
}

fn open_root(path: &str) -> io::Result<OwnedFd> {
    Ok(rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?)
}

/// A handle to what lies at `path`, which cannot lead out of `root`.
fn resolve(root: &OwnedFd, path: &Path, links: ResolveFlags) -> io::Result<File> {
    let flags = OFlags::PATH | OFlags::CLOEXEC;
    Ok(rustix::fs::openat2(root, path, flags, Mode::empty(), ResolveFlags::IN_ROOT | links)?.into())
}

fn regular_file(path: &Path, is_the_one: impl Fn(&Metadata) -> bool) -> io::Result<File> {
    let handle = rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
    reopen(&handle.into(), is_the_one)
}

/// Looks before it opens: opening a FIFO blocks, and opening a device may act on it.
fn reopen(handle: &File, is_the_one: impl Fn(&Metadata) -> bool) -> io::Result<File> {
    let stat = handle.metadata()?;
    if !stat.is_file() || !is_the_one(&stat) {
        return Err(io::Error::other(ANOTHER_FILE));
    }
    // Its owner could hold us up for 45 seconds with a lease.
    File::options()
        .read(true)
        .custom_flags(libc::O_NONBLOCK)
        .open(format!("/proc/self/fd/{}", handle.as_raw_fd()))
}

/// A copy of our own vDSO, which is every 64-bit process's.
pub(super) fn vdso() -> io::Result<File> {
    let maps = Process::myself().and_then(|myself| myself.maps()).map_err(io::Error::other)?;
    let (start, end) =
        maps.iter().find(|map| map.pathname == MMapPath::Vdso).ok_or(io::ErrorKind::NotFound)?.address;
    let mut image = vec![0; (end - start) as usize];
    File::open("/proc/self/mem")?.read_exact_at(&mut image, start)?;
    let mut file = File::from(rustix::fs::memfd_create("vdso", MemfdFlags::CLOEXEC)?);
    file.write_all(&image)?;
    Ok(file)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_link_to_another_file_with_the_mappings_inode_is_not_followed() {
        let folder = tempfile::tempdir().unwrap();
        let [other, link] = ["other", "link"].map(|name| folder.path().canonicalize().unwrap().join(name));
        let stat = File::create(&other).unwrap().metadata().unwrap();
        std::os::unix::fs::symlink(&other, &link).unwrap();
        let open = |path: &Path, device| {
            let mapped = Mapped { range: 0..1, file_offset: 0, device, inode: stat.ino(), path: path.into() };
            mapped_file(std::process::id(), &mapped, i64::MAX).map(|file| file.metadata().unwrap().ino()).ok()
        };
        let device =
            u64::from(rustix::fs::major(stat.dev())) | u64::from(rustix::fs::minor(stat.dev())) << 32;
        assert_eq!([open(&other, device), open(&link, device + 1)], [Some(stat.ino()), None]);
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn reads_the_real_ids_under_any_name(name in prop::collection::vec(11..=255u8, 0..16), uid: u32, gid: u32, groups: Vec<u32>) {
            let list: String = groups.iter().map(|gid| format!("{gid} ")).collect();
            let ids = format!("\nUid:\t{uid}\t0\t0\t0\nGid:\t{gid}\t0\t0\t0\nGroups:\t{list}\n");
            let status = [b"Name:\t", &name[..], ids.as_bytes()].concat();
            prop_assert_eq!(User::parse(&status), Some(User { uid, gid, groups }));
        }
    }
}
