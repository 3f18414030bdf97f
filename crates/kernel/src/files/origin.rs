//! Opening a path as a process would.

use std::fs::{File, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;

use profiler_model::Tid;
use rustix::fs::ResolveFlags;

use super::handle::PathHandle;
use super::user::User;

/// Where, and as whom, a binary's companions are looked for: its debug file and generated source.
/// The binary chooses their paths, so it gets no file that its process could not read.
pub struct Origin {
    root: PathHandle,
    user: Arc<User>,
}

impl Origin {
    pub(super) fn of_process(tid: Tid) -> io::Result<Self> {
        let root = PathHandle::open(format!("/proc/{tid}/root"))?;
        let user = User::parse(&std::fs::read(format!("/proc/{tid}/status"))?);
        Ok(Self { root, user: user.ok_or(io::ErrorKind::InvalidData)?.into() })
    }

    pub fn of_binary(tid: Tid) -> io::Result<Self> {
        // If the process has gone, so has all knowledge of what it could read.
        Self::of_process(tid)
            .or_else(|_| Ok(Self { root: PathHandle::open("/")?, user: User::NOBODY.into() }))
    }

    pub(super) fn trusts(&self, file: &Metadata) -> bool {
        [0, self.user.uid].contains(&file.uid())
    }

    /// A regular file that the user may read. It is reopened as that user too.
    pub(super) fn find(&self, path: &Path) -> io::Result<PathHandle> {
        Ok(PathHandle::of(&self.open(path)?)?.read_as(self.user.clone()))
    }

    pub fn open(&self, path: &Path) -> io::Result<File> {
        self.user.open(|| {
            let handle = self.root.resolve(path, ResolveFlags::NO_MAGICLINKS)?;
            handle.check(|_| true).and_then(|_| handle.reopen())
        })
    }
}

#[cfg(test)]
mod tests {
    use std::fs::Permissions;
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn a_file_that_the_user_may_no_longer_read_is_not_reopened() {
        let uid = rustix::process::geteuid();
        let own = || Origin::of_process(Tid(std::process::id())).unwrap();
        let origin = if uid.is_root() { Origin::of_binary(Tid(u32::MAX)).unwrap() } else { own() };
        let file = tempfile::NamedTempFile::new().unwrap();
        let allow = |mode| file.as_file().set_permissions(Permissions::from_mode(mode)).unwrap();
        allow(0o644);
        let handle = origin.find(file.path()).unwrap();
        handle.reopen().unwrap();
        allow(0);
        assert_eq!(handle.reopen().unwrap_err().kind(), io::ErrorKind::PermissionDenied);
    }
}
