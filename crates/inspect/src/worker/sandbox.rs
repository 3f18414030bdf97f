//! What a worker gives up before it reads a byte of a target's.
//!
//! It can still open a file for reading, if its user may. blazesym takes only paths, and so reopens each binary as
//! `/proc/self/fd/N`. Landlock judges that by the real path, which for a container's file is in another mount
//! namespace, where no rule can allow it. Denying reads would therefore mean copying every binary into memory.

use std::collections::BTreeMap;
use std::io;

use landlock::{ABI, Access, AccessFs, AccessNet, Ruleset, RulesetAttr, RulesetError, RulesetStatus, Scope};
use rustix::process::{Gid, Resource, Rlimit, Uid, setrlimit};
use rustix::thread::{self, CapabilitySet, CapabilitySets};
use seccompiler::{
    BackendError, BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule,
};

use crate::arch;

/// The user and group of a worker of root's.
pub const NOBODY: u32 = 65534;
/// A child takes it as soon as it runs.
pub(super) const NAME: &std::ffi::CStr = c"profilerd-parse";
const MEMORY_LIMIT_BYTES: u64 = 4 << 30;

/// With any arguments.
const SYSTEM_CALLS: &[i64] = &[
    // The socket, and the files that came through it.
    libc::SYS_read,
    libc::SYS_pread64,
    libc::SYS_lseek,
    libc::SYS_write,
    libc::SYS_recvfrom,
    libc::SYS_recvmsg,
    libc::SYS_sendto,
    libc::SYS_close,
    libc::SYS_fstat,
    // Reopening a binary, or else copying it.
    libc::SYS_statx,
    libc::SYS_newfstatat,
    libc::SYS_readlinkat,
    libc::SYS_memfd_create,
    libc::SYS_sendfile,
    // Memory.
    libc::SYS_brk,
    libc::SYS_munmap,
    libc::SYS_mremap,
    libc::SYS_madvise,
    // The standard library's needs, ending included.
    libc::SYS_clock_gettime,
    libc::SYS_futex,
    libc::SYS_getrandom,
    libc::SYS_getpid,
    libc::SYS_gettid,
    libc::SYS_restart_syscall,
    libc::SYS_rt_sigaction,
    libc::SYS_rt_sigprocmask,
    libc::SYS_rt_sigreturn,
    libc::SYS_sigaltstack,
    libc::SYS_exit,
    libc::SYS_exit_group,
];

/// Confines the calling thread, which is all that a worker has, for good.
pub fn confine() -> io::Result<()> {
    thread::set_name(NAME)?;
    // Before Linux 6.4 its first use reads /proc/self/auxv, which changing the user forbids.
    procfs::page_size();
    drop_privileges()?;
    // The kernel may lack either layer, or a service manager's own filter may refuse it.
    let _ = restrict_paths();
    let _ = install(&system_call_filter().map_err(io::Error::other)?);
    Ok(())
}

fn drop_privileges() -> io::Result<()> {
    if rustix::process::geteuid().is_root() {
        let (uid, gid) = (Uid::from_raw(NOBODY), Gid::from_raw(NOBODY));
        thread::set_thread_groups(&[])?;
        thread::set_thread_res_gid(gid, gid, gid)?;
        thread::set_thread_res_uid(uid, uid, uid)?;
    }
    let none = CapabilitySet::empty();
    thread::set_capabilities(None, CapabilitySets { effective: none, permitted: none, inheritable: none })?;
    thread::set_no_new_privs(true)?;
    rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::KILL))?;
    for (resource, limit) in [(Resource::Data, MEMORY_LIMIT_BYTES), (Resource::Nproc, 0), (Resource::Core, 0)]
    {
        let limit = Some(rustix::process::getrlimit(resource).maximum.map_or(limit, |most| most.min(limit)));
        setrlimit(resource, Rlimit { current: limit, maximum: limit })?;
    }
    Ok(())
}

/// Denies every use of a path but reading a file, and TCP, and signals to other processes, as far as the kernel can.
fn restrict_paths() -> Result<RulesetStatus, RulesetError> {
    let abi = ABI::V6;
    Ruleset::default()
        .handle_access(AccessFs::from_all(abi) & !AccessFs::ReadFile)?
        .handle_access(AccessNet::from_all(abi))?
        .scope(Scope::from_all(abi))?
        .create()?
        .restrict_self()
        .map(|status| status.ruleset)
}

/// Any other call fails with `EPERM`.
fn system_call_filter() -> Result<BpfProgram, BackendError> {
    let rule = |argument, comparison, value: i32| {
        SeccompRule::new(vec![SeccompCondition::new(
            argument,
            SeccompCmpArgLen::Dword,
            comparison,
            value as u64,
        )?])
    };
    let is = |argument, value| rule(argument, SeccompCmpOp::Eq, value);
    let lacks = |argument, flags: i32| rule(argument, SeccompCmpOp::MaskedEq(flags as u64), 0);
    let always = SYSTEM_CALLS.iter().chain(arch::LEGACY_SYSTEM_CALLS);
    let mut rules: BTreeMap<_, _> = always.map(|call| (*call, Vec::new())).collect();
    rules.extend([
        (
            libc::SYS_openat,
            vec![lacks(2, libc::O_ACCMODE | libc::O_CREAT | libc::O_TRUNC | libc::O_DIRECTORY)?],
        ),
        (libc::SYS_mmap, vec![lacks(2, libc::PROT_EXEC)?]),
        (libc::SYS_mprotect, vec![lacks(2, libc::PROT_EXEC)?]),
        (
            libc::SYS_fcntl,
            vec![is(1, libc::F_GETFD)?, is(1, libc::F_DUPFD_CLOEXEC)?, is(1, libc::F_GET_SEALS)?],
        ),
        // Its own limits, and its own abort.
        (libc::SYS_prlimit64, vec![is(0, 0)?]),
        (libc::SYS_tgkill, vec![is(0, std::process::id() as i32)?]),
    ]);
    let refuse = SeccompAction::Errno(libc::EPERM as u32);
    SeccompFilter::new(rules, refuse, SeccompAction::Allow, arch::SECCOMP_TARGET)?.try_into()
}

#[expect(unsafe_code, reason = "seccompiler calls seccomp(2), which systemd's @system-service may refuse")]
fn install(filter: &BpfProgram) -> io::Result<()> {
    let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_ptr().cast_mut().cast() };
    // SAFETY: both crates lay an instruction out as the kernel does, and the kernel only copies the program.
    let result = unsafe {
        libc::prctl(libc::PR_SET_SECCOMP, libc::c_ulong::from(libc::SECCOMP_MODE_FILTER), &raw const program)
    };
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

#[cfg(test)]
mod tests {
    use std::fs::{self, File};

    use super::*;

    /// The filter of system calls would refuse these first, so this layer is tried alone, in a thread of its own.
    #[test]
    fn landlock_leaves_only_reading_where_the_kernel_has_it() {
        let folder = tempfile::tempdir().unwrap();
        let (old, new) = (folder.path().join("old"), folder.path().join("new"));
        fs::write(&old, "text").unwrap();
        let restricted = std::thread::spawn(move || {
            let is_enforced = restrict_paths().unwrap() != RulesetStatus::NotEnforced;
            assert_eq!(fs::read(&old).unwrap(), b"text");
            assert_eq!([File::create(new).is_err(), fs::remove_file(old).is_err()], [is_enforced; 2]);
        });
        restricted.join().unwrap();
    }
}
