//! Opening a path as a process would.

use std::fs::{File, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use nix::unistd::{setfsgid, setfsuid};
use profiler_model::Tid;
use rustix::fs::ResolveFlags;
use rustix::process::Gid;
use rustix::thread::{self, CapabilitySet, CapabilitySets};

use super::handle::PathHandle;

const NOBODY: u32 = 65534;

/// Where, and as whom, a binary's companions are looked for: its debug file and generated source.
/// The binary chooses their paths, so it gets no file that its process could not read.
pub struct Origin {
    root: PathHandle,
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
        let ids = |name| crate::host::proc::numbers_in::<u32>(status, name);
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
    pub(super) fn of_process(tid: Tid) -> io::Result<Self> {
        let root = PathHandle::open(format!("/proc/{tid}/root"))?;
        let user = User::parse(&std::fs::read(format!("/proc/{tid}/status"))?);
        Ok(Self { root, user: user.ok_or(io::ErrorKind::InvalidData)? })
    }

    pub fn of_binary(tid: Tid) -> io::Result<Self> {
        // If the process has gone, so has all knowledge of what it could read.
        let nobody = User { uid: NOBODY, gid: NOBODY, groups: Vec::new() };
        Self::of_process(tid).or_else(|_| Ok(Self { root: PathHandle::open("/")?, user: nobody }))
    }

    pub(super) fn trusts(&self, file: &Metadata) -> bool {
        [0, self.user.uid].contains(&file.uid())
    }

    /// A regular file that the user may read.
    pub(super) fn find(&self, path: &Path) -> io::Result<PathHandle> {
        PathHandle::of(&self.open(path)?)
    }

    pub fn open(&self, path: &Path) -> io::Result<File> {
        let open = || {
            self.user.become_on_this_thread()?;
            let handle = self.root.resolve(path, ResolveFlags::NO_MAGICLINKS)?;
            handle.check(|_| true).and_then(|_| handle.reopen())
        };
        // On a thread of its own, so that nothing has to be undone.
        std::thread::scope(|scope| {
            let opener = std::thread::Builder::new().name("open-as-user".into()).spawn_scoped(scope, open)?;
            opener.join().expect("a panic ends the daemon")
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(profiler_testing::seeded())]

        #[test]
        fn reads_the_real_ids_under_any_name(name in prop::collection::vec(11..=255u8, 0..16), uid: u32, gid: u32, groups: Vec<u32>) {
            let list: String = groups.iter().map(|gid| format!("{gid} ")).collect();
            let ids = format!("\nUid:\t{uid}\t0\t0\t0\nGid:\t{gid}\t0\t0\t0\nGroups:\t{list}\n");
            let status = [b"Name:\t", &name[..], ids.as_bytes()].concat();
            prop_assert_eq!(User::parse(&status), Some(User { uid, gid, groups }));
        }
    }
}
