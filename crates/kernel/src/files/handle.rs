//! Holding a file without having it open.

use std::fs::{File, Metadata};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::Arc;

use rustix::fs::{Mode, OFlags, ResolveFlags};

use super::user::User;

pub(super) const ANOTHER_FILE: &str = "another file lies at its path";

/// An `O_PATH` descriptor. Closing an ordinary one waits for a FUSE server, and each child closes them all at its exec.
pub struct PathHandle {
    file: File,
    /// Whose rights it is reopened with, if not ours.
    reader: Option<Arc<User>>,
}

impl PathHandle {
    pub(super) fn open(path: impl AsRef<Path>) -> io::Result<Self> {
        Ok(Self::new(rustix::fs::open(path.as_ref(), OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?))
    }

    pub(super) fn of(file: &File) -> io::Result<Self> {
        Self::open(link_to(file))
    }

    fn new(descriptor: OwnedFd) -> Self {
        Self { file: descriptor.into(), reader: None }
    }

    pub(super) fn read_as(self, reader: Arc<User>) -> Self {
        Self { reader: Some(reader), ..self }
    }

    /// What lies at `path`, which cannot lead out of this folder.
    pub(super) fn resolve(&self, path: &Path, links: ResolveFlags) -> io::Result<Self> {
        let flags = OFlags::PATH | OFlags::CLOEXEC;
        Ok(Self::new(rustix::fs::openat2(
            &self.file,
            path,
            flags,
            Mode::empty(),
            ResolveFlags::IN_ROOT | links,
        )?))
    }

    /// The descriptor itself, which cannot be read.
    pub fn as_file(&self) -> &File {
        &self.file
    }

    pub fn metadata(&self) -> io::Result<Metadata> {
        self.file.metadata()
    }

    /// Fails unless it is a regular file. Opening a FIFO blocks, and opening a device may act on it.
    pub(super) fn check(&self, is_the_one: impl Fn(&Metadata) -> bool) -> io::Result<Metadata> {
        let stat = self.metadata()?;
        if stat.is_file() && is_the_one(&stat) { Ok(stat) } else { Err(io::Error::other(ANOTHER_FILE)) }
    }

    /// Opens a regular file for reading.
    pub fn reopen(&self) -> io::Result<File> {
        // Its owner could hold us up for 45 seconds with a lease.
        let open = || File::options().read(true).custom_flags(libc::O_NONBLOCK).open(link_to(&self.file));
        self.reader.as_ref().map_or_else(open, |reader| reader.open(open))
    }

    pub fn file_system(&self) -> FileSystem {
        FileSystem(rustix::fs::fstatfs(&self.file).ok().map(|system| system.f_type))
    }
}

/// The type of a file system, if it could be read.
#[derive(Clone, Copy)]
pub struct FileSystem(Option<libc::c_long>);

impl FileSystem {
    /// Whether no other file can get the inode number of one that is held. A server may reuse one.
    pub fn pins_inodes(self) -> bool {
        self.is_among(&[
            libc::EXT4_SUPER_MAGIC,
            libc::XFS_SUPER_MAGIC,
            libc::TMPFS_MAGIC,
            libc::OVERLAYFS_SUPER_MAGIC,
        ])
    }

    /// Whether a kernel vouches for a file's owner and times.
    pub fn has_true_metadata(self) -> bool {
        self.0.is_some_and(|magic| magic != libc::FUSE_SUPER_MAGIC)
    }

    /// Whether `stat` gives the device of the inode that is mapped.
    pub fn has_true_devices(self) -> bool {
        !self.is_among(&[libc::OVERLAYFS_SUPER_MAGIC, libc::BTRFS_SUPER_MAGIC])
    }

    pub(super) fn is_among(self, magics: &[libc::c_long]) -> bool {
        self.0.is_some_and(|magic| magics.contains(&magic))
    }
}

fn link_to(file: &File) -> String {
    format!("/proc/self/fd/{}", file.as_raw_fd())
}
