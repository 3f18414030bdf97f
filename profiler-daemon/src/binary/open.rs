//! Opening the very file that a process has mapped, whatever its path leads to by now.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use nix::unistd::{Gid, Uid, setfsgid, setfsuid};
use procfs::process::{MMapPath, Process};
use rustix::fs::{MemfdFlags, Mode, OFlags, ResolveFlags};

use crate::process::Mapped;

pub(super) const VDSO: &str = "[vdso]";

pub(super) fn mapped_file(tid: u32, mapped: &Mapped) -> io::Result<File> {
    let link = format!("/proc/{tid}/map_files/{:x}-{:x}", mapped.range.start, mapped.range.end);
    let mut in_its_root = PathBuf::from(format!("/proc/{tid}/root"));
    in_its_root.as_mut_os_string().push(&mapped.path);
    // The link is gone once the mapping is split, and the root once the process has exited.
    regular_file(Path::new(&link), mapped.inode)
        .or_else(|_| regular_file(&in_its_root, mapped.inode))
        .or_else(|_| regular_file(&mapped.path, mapped.inode))
}

/// Where, and as whom, a binary's companions are looked for: its debug file and generated source.
/// The binary chooses their paths, so it gets no file that its process could not read.
pub(super) struct Origin {
    root: OwnedFd,
    user: (Uid, Gid),
}

impl Origin {
    pub(super) fn of(tid: u32, binary: &File) -> io::Result<Self> {
        let open = |path: &str| rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty());
        let (root, owner) =
            match (open(&format!("/proc/{tid}/root")), std::fs::metadata(format!("/proc/{tid}"))) {
                (Ok(root), Ok(process)) => (root, process),
                // The process has gone, so the binary was found by its path in our own root.
                _ => (open("/")?, binary.metadata()?),
            };
        Ok(Self { root, user: (owner.uid().into(), owner.gid().into()) })
    }

    pub(super) fn open(&self, path: &Path) -> io::Result<File> {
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

fn regular_file(path: &Path, inode: u64) -> io::Result<File> {
    let handle = rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
    reopen(&handle.into(), |found| found == inode)
}

/// Looks before it opens: opening a FIFO blocks, and opening a device may act on it.
fn reopen(handle: &File, is_its_inode: impl Fn(u64) -> bool) -> io::Result<File> {
    let stat = handle.metadata()?;
    if !stat.is_file() || !is_its_inode(stat.ino()) {
        return Err(io::Error::other("another file lies at its path"));
    }
    File::open(format!("/proc/self/fd/{}", handle.as_raw_fd()))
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
