//! What profiling needs from the kernel and from the caller: `profctl doctor` lists it all, and
//! `profilerd` refuses to start without what is essential.

mod kernel;
pub mod proc;

use std::path::Path;

use rustix::thread::CapabilitySet as Can;

pub use self::kernel::{Kernel, Version};

pub const BTF_PATH: &str = "/sys/kernel/btf/vmlinux";
/// The variable that lets the daemon start on a kernel that [may lock up](Version::may_lock_up).
pub const ALLOW_UNSAFE_KERNEL: &str = "PROFILERD_ALLOW_UNSAFE_KERNEL";
const SUDO: &str = "run it with sudo";

pub struct Check {
    pub name: &'static str,
    /// What was found if all is well.
    pub outcome: Result<String, Problem>,
}

#[derive(Debug, thiserror::Error)]
#[error("{advice}")]
pub struct Problem {
    /// The cause and then the fix.
    pub advice: String,
    /// Whether nothing can be profiled, rather than some of it less well.
    pub fatal: bool,
}

fn check(name: &'static str, passes: bool, found: &str, cause: &str, fix: &str) -> Check {
    let problem = || Problem { advice: format!("{cause}: {fix}"), fatal: true };
    Check { name, outcome: passes.then(|| found.into()).ok_or_else(problem) }
}

impl Check {
    fn optional(self) -> Self {
        Self { outcome: self.outcome.map_err(|problem| Problem { fatal: false, ..problem }), ..self }
    }
}

/// The first problem that rules out profiling.
pub fn require() -> Result<(), Problem> {
    checks()
        .into_iter()
        .filter_map(|check| check.outcome.err())
        .find(|problem| problem.fatal)
        .map_or(Ok(()), Err)
}

pub fn checks() -> Vec<Check> {
    kernel_checks().into_iter().chain(privilege_checks()).collect()
}

fn setting(path: &str) -> String {
    std::fs::read_to_string(path).unwrap_or_default().trim().into()
}

fn perf_paranoia() -> i32 {
    setting("/proc/sys/kernel/perf_event_paranoid").parse().unwrap_or(2)
}

/// For this thread and those that it starts. Debian's and Ubuntu's kernels demand it for perf events,
/// and older ones may for the only uprobes that they have.
pub fn give_up_sys_admin_if_unneeded() -> std::io::Result<()> {
    let mut sets = rustix::thread::capabilities(None)?;
    let has_finer_ones =
        sets.effective.contains(Can::BPF | Can::PERFMON | Can::CHECKPOINT_RESTORE | Can::SYSLOG);
    if has_finer_ones && perf_paranoia() <= 2 && Kernel::running().version >= Version(6, 10, 0) {
        [&mut sets.effective, &mut sets.permitted, &mut sets.inheritable]
            .into_iter()
            .for_each(|set| set.remove(Can::SYS_ADMIN));
        rustix::thread::set_capabilities(None, sets)?;
    }
    Ok(())
}

fn kernel_checks() -> [Check; 5] {
    let proc_is_ours =
        std::fs::read_link("/proc/self").is_ok_and(|pid| pid == Path::new(&std::process::id().to_string()));
    [
        // What its BPF lacks shows when the programs are loaded.
        Check { name: "kernel", outcome: Ok(Kernel::running().to_string()) },
        check(
            "BTF",
            Path::new(BTF_PATH).exists(),
            BTF_PATH,
            &format!("{BTF_PATH} is missing"),
            "run `mount -t sysfs sysfs /sys`, or boot a kernel built with CONFIG_DEBUG_INFO_BTF=y",
        ),
        check(
            "/proc",
            proc_is_ours,
            "shows this PID namespace",
            "/proc is missing or shows another PID namespace",
            "run `mount -t proc proc /proc` in this one",
        ),
        check(
            "perf events",
            Path::new("/proc/sys/kernel/perf_event_paranoid").exists(),
            "available",
            "the kernel has no perf events",
            "boot one built with CONFIG_PERF_EVENTS=y",
        ),
        check(
            "lockdown",
            !setting("/sys/kernel/security/lockdown").contains("[confidentiality]"),
            "allows BPF",
            "kernel lockdown forbids BPF to read memory",
            "boot with lockdown=integrity",
        ),
    ]
}

fn privilege_checks() -> [Check; 6] {
    let held = rustix::thread::capabilities(None).map_or(Can::empty(), |sets| sets.effective);
    // Capabilities in a user namespace give no power over the kernel.
    let is_real =
        setting("/proc/self/uid_map").split_whitespace().last().is_none_or(|count| count == "4294967295");
    let paranoid = perf_paranoia();
    let hides_addresses = setting("/proc/sys/kernel/kptr_restrict") == "2";
    [
        check(
            "user namespace",
            is_real,
            "the host's",
            "BPF cannot be loaded from a user namespace",
            "run it with sudo on the host",
        ),
        check(
            "privileges",
            held.contains(Can::SYS_ADMIN) || held.contains(Can::BPF | Can::PERFMON),
            "may load BPF and open perf events",
            "profiling needs the capabilities CAP_BPF and CAP_PERFMON",
            SUDO,
        ),
        check(
            "parsers",
            !rustix::process::geteuid().is_root() || held.contains(Can::SETUID | Can::SETGID | Can::KILL),
            "can run without privileges",
            "as root it needs CAP_SETUID, CAP_SETGID and CAP_KILL, to run its parsers as nobody and to end them",
            "grant them, or run it as another user",
        ),
        check(
            "perf policy",
            paranoid <= 2 || held.contains(Can::SYS_ADMIN) || !held.contains(Can::PERFMON),
            "adds no restriction",
            &format!("kernel.perf_event_paranoid is {paranoid}, which may demand CAP_SYS_ADMIN"),
            "run `sudo sysctl kernel.perf_event_paranoid=2`",
        )
        .optional(),
        check(
            "other users",
            held.contains(Can::SYS_PTRACE) && held.intersects(Can::DAC_READ_SEARCH | Can::DAC_OVERRIDE),
            "may read their programs",
            "without CAP_SYS_PTRACE and CAP_DAC_READ_SEARCH, other users' processes get no names",
            SUDO,
        )
        .optional(),
        check(
            "kernel names",
            held.contains(Can::SYSLOG) && !hides_addresses,
            "readable",
            "kernel frames may get no names without CAP_SYSLOG, and get none if kernel.kptr_restrict is 2",
            if hides_addresses { "run `sudo sysctl kernel.kptr_restrict=1`" } else { SUDO },
        )
        .optional(),
    ]
}
