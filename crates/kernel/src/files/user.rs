//! Opening a file with no more than a user's rights.

use std::fs::File;
use std::io;

use nix::unistd::{setfsgid, setfsuid};
use rustix::process::Gid;
use rustix::thread::{self, CapabilitySet, CapabilitySets};

const NOBODY: u32 = 65534;

/// The real ids: a process can gain other effective ones, after it has named a path, by running a set-user-ID program.
#[derive(Debug, PartialEq)]
pub(super) struct User {
    pub(super) uid: u32,
    gid: u32,
    groups: Vec<u32>,
}

impl User {
    pub(super) const NOBODY: Self = Self { uid: NOBODY, gid: NOBODY, groups: Vec::new() };

    pub(super) fn parse(status: &[u8]) -> Option<Self> {
        let ids = |name| crate::host::proc::numbers_in::<u32>(status, name);
        Some(Self { uid: *ids("Uid:")?.first()?, gid: *ids("Gid:")?.first()?, groups: ids("Groups:")? })
    }

    /// On a thread of its own, so that nothing has to be undone.
    pub(super) fn open(&self, open: impl FnOnce() -> io::Result<File> + Send) -> io::Result<File> {
        let open = || self.become_on_this_thread().and_then(|()| open());
        std::thread::scope(|scope| {
            let opener = std::thread::Builder::new().name("open-as-user".into()).spawn_scoped(scope, open)?;
            opener.join().expect("a panic ends the daemon")
        })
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
