//! Whether another user may read a file. Only root could ask the kernel, so this applies its rules.

use std::ffi::CString;
use std::fs::File;
use std::os::unix::fs::MetadataExt;

use anyhow::{Result, ensure};
use nix::unistd::{User, getgrouplist};
use rustix::io::Errno;

use super::root::descriptor_path;

pub(super) const READ: u16 = 4;
pub(super) const SEARCH: u16 = 1;

/// The tags of an access control list's entries, from `<linux/posix_acl.h>`.
const NAMED_USER: u16 = 2;
const OWNING_GROUP: u16 = 4;
const NAMED_GROUP: u16 = 8;
/// `XATTR_SIZE_MAX`
const LONGEST_ACL: usize = 65536;

pub(super) struct Reader {
    pub(super) uid: u32,
    pub(super) groups: Vec<u32>,
    /// Completes "user 1000, …".
    pub(super) role: &'static str,
}

/// Those that this machine's databases give a user.
pub(super) fn groups_of(uid: u32) -> Vec<u32> {
    let user = User::from_uid(uid.into()).ok().flatten();
    let groups = user.and_then(|user| getgrouplist(&CString::new(user.name).ok()?, user.gid).ok());
    groups.into_iter().flatten().map(u32::from).collect()
}

struct Permissions {
    owner: u32,
    group: u32,
    mode: u16,
    /// The bytes of `system.posix_acl_access`, or none.
    acl: Vec<u8>,
}

impl Permissions {
    fn of(handle: &File) -> Result<Self> {
        let (stat, mut acl) = (handle.metadata()?, vec![0; LONGEST_ACL]);
        match rustix::fs::getxattr(descriptor_path(handle), "system.posix_acl_access", &mut acl[..]) {
            Err(Errno::NODATA | Errno::OPNOTSUPP) => acl.clear(),
            len => acl.truncate(len?),
        }
        Ok(Self { owner: stat.uid(), group: stat.gid(), mode: stat.mode() as u16, acl })
    }

    /// A tag, rights and an id each. With a list, the mode's bits for the group are its mask.
    fn entries(&self) -> Vec<(u16, u16, u32)> {
        let mask = self.mode >> 3 & 7;
        let Some(list) = self.acl.get(4..).filter(|_| mask != 0) else {
            return vec![(OWNING_GROUP, mask, 0)];
        };
        let entry = |&[tag, _, rights, _, a, b, c, d]: &[u8; 8]| {
            (u16::from(tag), u16::from(rights) & mask, u32::from_le_bytes([a, b, c, d]))
        };
        list.as_chunks().0.iter().map(entry).collect()
    }
}

impl Reader {
    pub(super) fn require(&self, handle: &File, right: u16) -> Result<()> {
        let is_allowed = self.uid == 0 || self.may(&Permissions::of(handle)?, right);
        ensure!(is_allowed, "user {}, {}, may not read it", self.uid, self.role);
        Ok(())
    }

    /// The first class that the user is in decides: the owner, a named user, the groups, the others.
    fn may(&self, file: &Permissions, right: u16) -> bool {
        let entries = file.entries();
        let class = |is_in: &dyn Fn(u16, u32) -> bool| {
            let matching = entries.iter().filter(|(tag, _, id)| is_in(*tag, *id));
            matching.map(|(_, rights, _)| *rights).reduce(|a, b| a | b)
        };
        let is_member = |tag, id| match tag {
            OWNING_GROUP => self.groups.contains(&file.group),
            _ => tag == NAMED_GROUP && self.groups.contains(&id),
        };
        let rights = (file.owner == self.uid).then_some(file.mode >> 6);
        let rights = rights.or_else(|| class(&|tag, id| tag == NAMED_USER && id == self.uid));
        rights.or_else(|| class(&is_member)).unwrap_or(file.mode) & right != 0
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn may_read(uid: u32, groups: &[u32], mode: u16, entries: &[(u16, u16, u32)]) -> bool {
        let entries = entries.iter().flat_map(|(tag, rights, id)| {
            [&tag.to_le_bytes()[..], &rights.to_le_bytes(), &id.to_le_bytes()].concat()
        });
        let acl: Vec<u8> = entries.collect();
        let acl = if acl.is_empty() { acl } else { [&[2, 0, 0, 0], &acl[..]].concat() };
        Reader { uid, groups: groups.into(), role: "" }
            .may(&Permissions { owner: 1, group: 10, mode, acl }, READ)
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn the_first_class_that_a_user_is_in_decides(mode in 0..0o1000u16, group in 0..8u16, user in 0..8u16, named in 0..8u16) {
            let [owner, mask, others] = [6, 3, 0].map(|shift| mode >> shift & READ != 0);
            prop_assert_eq!([may_read(1, &[10], mode, &[]), may_read(2, &[10], mode, &[]), may_read(2, &[], mode, &[])], [owner, mask, others]);

            prop_assume!(mode & 0o70 != 0);
            let acl = [(NAMED_USER, user, 3), (OWNING_GROUP, group, u32::MAX), (NAMED_GROUP, named, 11)];
            let [group, user, named] = [group, user, named].map(|rights| mask && rights & READ != 0);
            let found = [(1, &[11][..]), (3, &[10]), (2, &[10]), (2, &[10, 11]), (2, &[12])].map(|(uid, groups)| may_read(uid, groups, mode, &acl));
            prop_assert_eq!(found, [owner, user, group, group || named, others]);
        }
    }
}
