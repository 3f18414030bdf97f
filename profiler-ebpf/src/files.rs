//! The files that processes run, and what the daemon has said of them.

use profiler_common::maps::{FileKey, KNOWN_CODE_SLOTS, KnownFile};
use profiler_common::record::mix;

use crate::helpers::{entry_mut, kernel_field};
use crate::maps::{FILES, KNOWN_CODE, offset};

/// Above its nanoseconds, a change time has a flag.
const NANOSECONDS: u32 = u32::MAX >> 1;
/// About half a minute. The daemon keeps an unused file open for longer, unless it has very many.
const REMEMBERED_NS: u64 = 1 << 35;

/// A `struct file`.
#[derive(Clone, Copy)]
pub(crate) struct File(pub(crate) u64);

impl File {
    #[inline(always)]
    pub(crate) fn executable(mm: u64) -> Self {
        Self(kernel_field(mm, offset!(mm_exe_file)))
    }

    #[inline(always)]
    pub(crate) fn key(self) -> FileKey {
        let inode: u64 = kernel_field(self.0, offset!(file_inode));
        FileKey {
            size: kernel_field(inode, offset!(inode_size)),
            inode: kernel_field(inode, offset!(inode_number)),
            owner: kernel_field(inode, offset!(inode_uid)),
            changed_seconds: kernel_field(inode, offset!(inode_changed_seconds)),
            distinction: FileKey::distinction(
                kernel_field::<u32>(inode, offset!(inode_changed_nanoseconds)) & NANOSECONDS,
                || kernel_field(kernel_field(inode, offset!(inode_super_block)), offset!(super_block_device)),
            ),
        }
    }
}

#[inline(always)]
pub(crate) fn known(key: &FileKey) -> Option<&'static KnownFile> {
    // SAFETY: an entry's memory outlives a program that found it.
    unsafe { FILES.get(key) }
}

/// Whether no process with this root has lately been seen with these files. Containers share their files' keys, but the
/// daemon opens each container's own, and can only while one of its processes lives.
#[inline(always)]
pub(crate) fn is_new_below(root_mount: u64, digest: u64, now_ns: u64) -> bool {
    let id = mix(mix(digest, root_mount), now_ns / REMEMBERED_NS);
    // SAFETY: other CPUs store to this word too; losing that race only wakes the daemon again.
    let known = unsafe { entry_mut(&KNOWN_CODE, id as u32 % KNOWN_CODE_SLOTS) };
    known.is_some_and(|known| core::mem::replace(known, id) != id)
}
