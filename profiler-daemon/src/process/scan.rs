//! What `/proc` says of processes that began before we looked, or whose events were lost.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use procfs::process::{Process, StatFlags};

use super::Mapped;

pub(super) struct Scanned {
    pub(super) name: String,
    /// A thread that still has the address space: the leader may have exited.
    pub(super) tid: u32,
    pub(super) mappings: Vec<Mapped>,
}

pub(super) fn process(pid: u32) -> Option<Scanned> {
    let comm = std::fs::read(format!("/proc/{pid}/comm")).ok()?;
    let name = String::from_utf8_lossy(comm.strip_suffix(b"\n").unwrap_or(&comm)).into_owned();
    let with_maps =
        |tid| Some((tid, std::fs::read(format!("/proc/{tid}/maps")).ok().filter(|maps| !maps.is_empty())?));
    let (tid, maps) = with_maps(pid)
        .or_else(|| numbered_entries(&format!("/proc/{pid}/task")).find_map(with_maps))
        .unwrap_or_default();
    Some(Scanned {
        name,
        tid,
        mappings: maps.split(|byte| *byte == b'\n').filter_map(executable_mapping).collect(),
    })
}

/// One line of `maps`. The procfs crate rejects the whole file over one path that is not UTF-8.
fn executable_mapping(line: &[u8]) -> Option<Mapped> {
    let mut fields = line.splitn(6, |byte| *byte == b' ');
    let mut text = || str::from_utf8(fields.next()?).ok();
    let hex = |digits: &str| u64::from_str_radix(digits, 16).ok();
    let ((start, end), permissions, offset, (major, minor), inode) =
        (text()?.split_once('-')?, text()?, text()?, text()?.split_once(':')?, text()?);
    // The vsyscall page lies among the kernel's addresses, which the search for a mapping cannot order.
    (permissions.contains('x') && hex(start)? < 1 << 63).then_some(Mapped {
        range: hex(start)?..hex(end)?,
        file_offset: hex(offset)?,
        device: hex(major)? | hex(minor)? << 32,
        inode: inode.parse().ok()?,
        path: OsStr::from_bytes(fields.next().unwrap_or_default().trim_ascii_start()).into(),
    })
}

pub(super) fn numbered_entries(folder: &str) -> impl Iterator<Item = u32> + use<> {
    std::fs::read_dir(folder)
        .into_iter()
        .flatten()
        .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
}

pub(super) fn pids() -> impl Iterator<Item = u32> {
    numbered_entries("/proc")
}

pub(super) fn parent(pid: u32) -> Option<u32> {
    Some(Process::new(pid as i32).ok()?.stat().ok()?.ppid as u32)
}

/// The process that a thread belongs to.
pub(super) fn leader(tid: u32) -> Option<u32> {
    profiler_kernel::host::proc::status_field(tid, "Tgid:")
}

#[derive(PartialEq)]
pub(super) enum Life {
    Alive,
    /// Its leader is exiting or has exited, and some thread can still run.
    Dying,
    Dead,
}

pub(super) fn life(pid: u32) -> Life {
    match Process::new(pid as i32).and_then(|process| process.stat()) {
        Ok(stat) if stat.flags & StatFlags::PF_EXITING.bits() == 0 => Life::Alive,
        Ok(stat) if !matches!(stat.state, 'Z' | 'X') || stat.num_threads > 1 => Life::Dying,
        _ => Life::Dead,
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn reads_any_path(start in 0..1u64 << 47, inode: u64, name in prop::collection::vec(11..=255u8, 0..40)) {
            let path = [b"/", &name[..]].concat();
            let line = |permissions| {
                [format!("{start:08x}-{:08x} {permissions} 00026000 fe:00 {inode}     ", start + 1).as_bytes(), &path].concat()
            };
            let mapped = Mapped { range: start..start + 1, file_offset: 0x26000, device: 0xfe, inode, path: OsStr::from_bytes(&path).into() };
            prop_assert_eq!(executable_mapping(&line("r-xp")), Some(mapped));
            prop_assert_eq!(executable_mapping(&line("rw-p")), None);
        }
    }

    #[test]
    fn finds_our_own_code() {
        let here = finds_our_own_code as fn() as usize as u64;
        let scanned = process(std::process::id()).unwrap();
        assert!(scanned.mappings.iter().all(|mapped| mapped.path != *"[vsyscall]"));
        let mapped = scanned.mappings.iter().find(|mapped| mapped.range.contains(&here)).unwrap();
        assert_eq!(mapped.path, std::env::current_exe().unwrap());
    }
}
