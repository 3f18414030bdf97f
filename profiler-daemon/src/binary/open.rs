//! Opening the very file that a process has mapped, whatever its path leads to by now.

use std::fs::{File, Metadata};
use std::io::{self, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use nix::unistd::{Gid, Uid, setfsgid, setfsuid};
use procfs::process::{MMapPath, Process};
use rustix::fs::{MemfdFlags, Mode, OFlags, ResolveFlags};

use crate::clock::SECOND;
use crate::process::Mapped;
use crate::worker::NOBODY;

pub(super) const VDSO: &str = "[vdso]";

/// `mapped_unix_ns` is a time at which the process had it mapped.
pub(super) fn mapped_file(tid: u32, mapped: &Mapped, mapped_unix_ns: i64) -> io::Result<File> {
    let link =
        PathBuf::from(format!("/proc/{tid}/map_files/{:x}-{:x}", mapped.range.start, mapped.range.end));
    let mut in_its_root = PathBuf::from(format!("/proc/{tid}/root"));
    in_its_root.as_mut_os_string().push(&mapped.path);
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
    // These two give a file another device in `stat` than in its mapping.
    let is_same_device = |stat: &Metadata| {
        u64::from(rustix::fs::major(stat.dev())) | u64::from(rustix::fs::minor(stat.dev())) << 32
            == mapped.device
            || rustix::fs::statfs(&mapped.path).is_ok_and(|system| {
                [libc::BTRFS_SUPER_MAGIC, libc::OVERLAYFS_SUPER_MAGIC].contains(&system.f_type)
            })
    };
    // The link is gone once the mapping is split, and the root once the process has exited.
    regular_file(&link, |stat| stat.ino() == mapped.inode || is_overlaid())
        .or_else(|_| regular_file(&in_its_root, is_unchanged))
        .or_else(|_| regular_file(&mapped.path, |stat| is_unchanged(stat) && is_same_device(stat)))
}

/// Where, and as whom, a binary's companions are looked for: its debug file and generated source.
/// The binary chooses their paths, so it gets no file that its process could not read.
pub(crate) struct Origin {
    root: OwnedFd,
    user: (Uid, Gid),
}

impl Origin {
    pub(crate) fn of_process(tid: u32) -> io::Result<Self> {
        let owner = std::fs::metadata(format!("/proc/{tid}"))?;
        Self::new(&format!("/proc/{tid}/root"), owner.uid(), owner.gid())
    }

    pub(super) fn of_binary(tid: u32) -> io::Result<Self> {
        // If the process has gone, so has all knowledge of what it could read.
        Self::of_process(tid).or_else(|_| Self::new("/", NOBODY, NOBODY))
    }

    fn new(root: &str, uid: u32, gid: u32) -> io::Result<Self> {
        let root = rustix::fs::open(root, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
        Ok(Self { root, user: (uid.into(), gid.into()) })
    }

    pub(crate) fn trusts(&self, file: &Metadata) -> bool {
        [0, self.user.0.as_raw()].contains(&file.uid())
    }

    pub(crate) fn open(&self, path: &Path) -> io::Result<File> {
        // These change only this thread, and report only the previous value.
        let ours = (setfsuid(self.user.0), setfsgid(self.user.1));
        let file = if setfsuid(self.user.0) == self.user.0 {
            let resolve = ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS;
            rustix::fs::openat2(&self.root, path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty(), resolve)
                .map_err(io::Error::from)
                .and_then(|handle| reopen(&handle.into(), |_| true))
        } else {
            Err(io::ErrorKind::PermissionDenied.into())
        };
        setfsuid(ours.0);
        setfsgid(ours.1);
        file
    }
}

fn regular_file(path: &Path, is_the_one: impl Fn(&Metadata) -> bool) -> io::Result<File> {
    let handle = rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
    reopen(&handle.into(), is_the_one)
}

/// Looks before it opens: opening a FIFO blocks, and opening a device may act on it.
fn reopen(handle: &File, is_the_one: impl Fn(&Metadata) -> bool) -> io::Result<File> {
    let stat = handle.metadata()?;
    if !stat.is_file() || !is_the_one(&stat) {
        return Err(io::Error::other("another file lies at its path"));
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
