//! Opening the very file that a process has mapped, whatever its path leads to by now.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use procfs::process::{MMapPath, Process};
use rustix::fs::{MemfdFlags, Mode, OFlags};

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

/// Looks before it opens: opening a FIFO blocks, and opening a device may act on it.
fn regular_file(path: &Path, inode: u64) -> io::Result<File> {
    let handle = File::from(rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?);
    let stat = handle.metadata()?;
    if !stat.is_file() || stat.ino() != inode {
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
