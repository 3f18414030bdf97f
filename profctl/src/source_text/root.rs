//! Finding the root folder that a target had, and a file below it.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use profiler_kernel::host::proc::{number, numbers_in};
use profiler_report::Coverage;
use profiler_report::label::FileAccess;
use rustix::fs::{Mode, OFlags};
use rustix::time::{ClockId, clock_gettime};

use super::rights::{READ, Reader, SEARCH, groups_of};
use crate::time::now_unix_ns;

/// The kernel's own limit.
const MOST_LINKS: u32 = 40;

pub(super) struct Root {
    folder: File,
    /// Where relative paths start.
    working_folder: PathBuf,
}

pub(super) fn descriptor_path(handle: &File) -> String {
    format!("/proc/self/fd/{}", handle.as_raw_fd())
}

pub(super) fn reopen(handle: &File) -> io::Result<File> {
    // Its owner could hold us up with a lease.
    File::options().read(true).custom_flags(libc::O_NONBLOCK).open(descriptor_path(handle))
}

fn started_unix_ns(pid: u32) -> Option<i64> {
    let stat = std::fs::read(format!("/proc/{pid}/stat")).ok()?;
    let stat = String::from_utf8_lossy(&stat);
    let ticks: u64 = stat.rsplit(')').next()?.split_whitespace().nth(19)?.parse().ok()?;
    let up = clock_gettime(ClockId::Boottime);
    let booted_ns = now_unix_ns() - up.tv_sec * 1_000_000_000 - up.tv_nsec;
    Some(booted_ns + (ticks * (1_000_000_000 / rustix::param::clock_ticks_per_second())) as i64)
}

impl Root {
    pub(super) fn at(path: &Path) -> Result<Self> {
        let folder =
            rustix::fs::open(path, OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty());
        let folder = folder.with_context(|| format!("cannot open {}", path.display()))?.into();
        let working_folder =
            if path == "/" { std::env::current_dir().unwrap_or_default() } else { "/".into() };
        Ok(Self { folder, working_folder })
    }

    /// That of a process, if it is the one in `access`.
    fn of_process(pid: impl std::fmt::Display, access: &FileAccess) -> Option<Self> {
        let Self { folder, .. } = Self::at(format!("/proc/{pid}/root").as_ref()).ok()?;
        // Unlike `stat`, this gives the kernel's own numbers on every file system.
        let info = format!("/proc/self/fdinfo/{}", folder.as_raw_fd());
        let is_it = [number::<u64>(&info, "mnt_id:")?, number(&info, "ino:")?]
            == [access.root_mount, access.root_inode];
        let link = |name| std::fs::read_link(format!("/proc/{pid}/{name}")).unwrap_or_default();
        let working_folder =
            Path::new("/").join(link("cwd").strip_prefix(link("root")).unwrap_or("".as_ref()));
        is_it.then_some(Self { folder, working_folder })
    }

    /// The root that `pids` had, and their groups. A container's is reached through a process that still runs in it.
    pub(super) fn of(
        access: &FileAccess,
        pids: &BTreeSet<u32>,
        coverage: &Coverage,
    ) -> Result<(Self, Vec<u32>)> {
        let began_before = |pid: u32, unix_ns| started_unix_ns(pid).is_some_and(|started| started <= unix_ns);
        // A later process may have the pid, and a later container the root's numbers.
        let alive: Vec<u32> =
            pids.iter().copied().filter(|pid| began_before(*pid, coverage.end_unix_ns)).collect();
        let older = || {
            let all = std::fs::read_dir("/proc").ok()?.flatten();
            let all = all.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
            all.filter(|pid| began_before(*pid, coverage.start_unix_ns))
                .find_map(|pid| Self::of_process(pid, access))
        };
        let ours = Self::of_process("self", access);
        let groups = alive.iter().find_map(|pid| {
            let status = std::fs::read(format!("/proc/{pid}/status")).ok()?;
            let is_its_user = numbers_in::<u32>(&status, "Uid:")?.first() == Some(&access.uid);
            numbers_in::<u32>(&status, "Groups:").filter(|_| is_its_user)
        });
        let mut groups = match groups {
            Some(groups) => groups,
            None if ours.is_some() => groups_of(access.uid),
            None => Vec::new(),
        };
        groups.push(access.gid);
        let root = alive.iter().find_map(|pid| Self::of_process(pid, access)).or(ours).or_else(older);
        let root = root.context(if alive.is_empty() {
            "it ran in a container or sandbox that has gone; --source-root DIR shows your own copy"
        } else {
            "it runs in a container or sandbox that you may not enter; try sudo"
        })?;
        Ok((root, groups))
    }

    /// A handle to a file that we and all of `readers` may reach and read. The kernel checks only our
    /// own rights, so this follows the path and its links step by step.
    pub(super) fn open(&self, path: &Path, readers: &[Reader]) -> Result<File> {
        let (mut rest, mut handles, mut links) = (Vec::new(), vec![self.folder.try_clone()?], 0);
        push_steps(&mut rest, &self.working_folder.join(path));
        while let Some(step) = rest.pop() {
            let folder = handles.last().expect("the root stays");
            if step == "/" {
                handles.truncate(1);
                continue;
            }
            readers.iter().try_for_each(|reader| reader.require(folder, SEARCH))?;
            if step == ".." {
                handles.truncate(handles.len().max(2) - 1);
                continue;
            }
            let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
            let next =
                File::from(rustix::fs::openat(folder, step, flags, Mode::empty()).map_err(io::Error::from)?);
            if next.metadata()?.is_symlink() {
                links += 1;
                ensure!(links <= MOST_LINKS, "it leads through too many links");
                let target = rustix::fs::readlinkat(&next, "", Vec::new())?;
                push_steps(&mut rest, OsString::from_vec(target.into_bytes()).as_ref());
            } else {
                handles.push(next);
            }
        }
        let file = handles.pop().expect("the root stays");
        readers.iter().try_for_each(|reader| reader.require(&file, READ)).map(|()| file)
    }
}

/// The first step goes on top.
fn push_steps(steps: &mut Vec<OsString>, path: &Path) {
    let parts = path.components().filter(|part| *part != Component::CurDir);
    steps.extend(parts.rev().map(|part| part.as_os_str().to_owned()));
}
