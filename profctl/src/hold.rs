//! Holding a command's processes back until their probes are attached, so that no call is missed.
//!
//! The command runs under ptrace, which stops it at each fork, exec and exit. Probes send it SIGURG,
//! which stops it too, for each new library, for each new function that may need a watchpoint, and whenever the daemon must catch up.
//! If we die, the kernel lets them all go, and if the daemon falls silent, we do.

use std::collections::HashSet;
use std::ffi::OsString;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{ExitCode, ExitStatus};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use nix::sys::ptrace::{self, Options};
use nix::unistd::Pid;
use profiler_kernel::host::proc::status_field;
use profiler_proto::v1::AwaitProbesRequest;
use rustix::process::WaitOptions;
use tokio::sync::{mpsc, oneshot};

use crate::client::{Client, Health};
use crate::command::{Caller, exit_code};
use crate::time::now_unix_ns;

/// The hidden subcommand that waits to be traced, and then becomes the command.
pub(crate) const GATE: &str = "exec-when-traced";
/// The calls that a JIT compiles pass no probe. These turn off those that are on by default, unless the user has set them.
const JITS_OFF: [(&str, &str); 1] = [("GUILE_JIT_THRESHOLD", "-1")];

/// A process that is stopped for its probes. It goes on when the sender is dropped.
type Stop = (u32, oneshot::Sender<()>);

pub(crate) fn gate(command: &[OsString]) -> Result<ExitCode> {
    let parent = std::os::unix::process::parent_id();
    while status_field("self", "TracerPid:") == Some(0) {
        anyhow::ensure!(std::os::unix::process::parent_id() == parent, "the command was never started");
        std::thread::sleep(Duration::from_millis(1));
    }
    let (program, arguments) = command.split_first().context("there is no command")?;
    let error = std::process::Command::new(program).args(arguments).exec();
    Err(anyhow!("cannot run {}: {error}", program.display()))
}

/// A command that does not start until it is released.
pub(crate) struct Held {
    pub(crate) pid: u32,
}

impl Held {
    pub(crate) fn spawn(caller: &Caller, command: &[OsString]) -> Result<Self> {
        let mut gate = caller.command("/proc/self/exe");
        gate.envs(JITS_OFF.map(|(name, off)| (name, std::env::var_os(name).unwrap_or(off.into()))));
        let gate = gate.arg0("profctl").arg(GATE).arg("--").args(command).spawn();
        Ok(Self { pid: gate.context("cannot start the command")?.id() })
    }

    /// Starts it, for the probing session `id`.
    pub(crate) fn release(self, client: Client, health: Health, id: u32) -> Running {
        let ((stops, received), (exited, exit)) = (mpsc::unbounded_channel(), oneshot::channel());
        let (root, let_go_unix_ns) = (Pid::from_raw(self.pid as i32), Arc::<OnceLock<i64>>::default());
        std::thread::spawn(move || exited.send(trace(root, &stops)));
        tokio::spawn(ask_for_probes(received, (client, health), id, let_go_unix_ns.clone()));
        Running { pid: self.pid, exit, let_go_unix_ns }
    }
}

pub(crate) struct Running {
    pub(crate) pid: u32,
    pub(crate) exit: oneshot::Receiver<Result<ExitCode>>,
    /// Set if we gave up on the daemon. Nothing has been held since.
    pub(crate) let_go_unix_ns: Arc<OnceLock<i64>>,
}

/// A task of its own, so that no other wait for the daemon keeps the command stopped.
async fn ask_for_probes(
    mut stops: mpsc::UnboundedReceiver<Stop>,
    (mut client, health): (Client, Health),
    id: u32,
    let_go_unix_ns: Arc<OnceLock<i64>>,
) {
    while let Some((pid, _release)) = stops.recv().await {
        let is_probed = tokio::select! {
            answer = client.await_probes(AwaitProbesRequest { id, pid }) => answer.is_ok(),
            () = health.clone().until_silent() => {
                eprintln!("The daemon does not answer, so the command goes on without it.");
                false
            }
        };
        if !is_probed {
            let_go_unix_ns.get_or_init(now_unix_ns);
            return;
        }
    }
}

fn trace(root: Pid, stops: &mpsc::UnboundedSender<Stop>) -> Result<ExitCode> {
    let options = Options::PTRACE_O_TRACEFORK
        | Options::PTRACE_O_TRACEVFORK
        | Options::PTRACE_O_TRACECLONE
        | Options::PTRACE_O_TRACEEXEC
        | Options::PTRACE_O_TRACEEXIT;
    ptrace::seize(root, options).context("cannot hold the command back with ptrace")?;
    let await_probes = |thread: Pid| {
        let (done, wait) = oneshot::channel();
        let _ = stops.send((status_field(thread, "Tgid:").unwrap_or(0), done));
        let _ = wait.blocking_recv();
    };
    let mut seen = HashSet::from([root]);
    loop {
        let every_thread = WaitOptions::from_bits_retain(libc::__WALL as u32);
        let Some((thread, status)) = rustix::io::retry_on_intr(|| rustix::process::wait(every_thread))?
        else {
            continue;
        };
        let thread = Pid::from_raw(thread.as_raw_pid());
        let Some(signal) = status.stopping_signal() else {
            seen.remove(&thread);
            if thread == root {
                return Ok(exit_code(ExitStatus::from_raw(status.as_raw())));
            }
            continue;
        };
        let event = status.as_raw() >> 16;
        let is_leader = || status_field(thread, "Tgid:") == Some(thread.as_raw() as u32);
        let is_new = seen.insert(thread) && is_leader();
        // The daemon may yet have to read names from its memory.
        let is_ending = event == libc::PTRACE_EVENT_EXIT && is_leader();
        let is_sent_by_probe = event == 0
            && signal == libc::SIGURG
            && ptrace::getsiginfo(thread).is_ok_and(|info| info.si_code == libc::SI_KERNEL);
        if is_new || is_ending || is_sent_by_probe || event == libc::PTRACE_EVENT_EXEC {
            await_probes(thread);
        }
        match event {
            // A stop by job control, which lasts until SIGCONT.
            libc::PTRACE_EVENT_STOP if signal != libc::SIGTRAP => resume(libc::PTRACE_LISTEN, thread, 0),
            0 if !is_sent_by_probe => resume(libc::PTRACE_CONT, thread, signal),
            _ => resume(libc::PTRACE_CONT, thread, 0),
        }
    }
}

/// It fails only if the thread has been killed meanwhile.
#[expect(unsafe_code, reason = "nix can pass on no real-time signal, and has no PTRACE_LISTEN")]
fn resume(request: libc::c_uint, thread: Pid, signal: i32) {
    // SAFETY: neither request reads or writes our memory.
    unsafe { libc::ptrace(request, thread.as_raw(), 0usize, signal as usize) };
}
