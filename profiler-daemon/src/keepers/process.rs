//! The daemon's end of a keeper's socket. Any call may wait long for the keeper.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use profiler_common::maps::SessionKey;
use profiler_common::probe::Probe;
use profiler_inspect::worker::wire;
use profiler_kernel::bpf::KeeperFiles;
use profiler_kernel::files::PathHandle;
use profiler_model::{FileOffset, Pid, ProgramId};
use rustix::process::{Signal, kill_process};
use serde::{Deserialize, Serialize};

use super::watchpoints::Wanted;

/// The argument that makes `profilerd` run as a keeper.
pub const ARGUMENT: &str = "--probe-keeper";
/// Kernels before 6.6 attach one probe at a time.
const SLOWEST_ANSWER: Duration = Duration::from_secs(120);

/// Comes first, and is followed by the [`KeeperFiles`].
#[derive(Serialize, Deserialize)]
pub(super) struct Greeting {
    pub(super) session: u64,
    pub(super) is_multi: bool,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Request {
    /// File offsets and cookies. It is followed by the binary, and answered with zero or an `errno`.
    Attach {
        pid: u32,
        probes: Vec<(u64, u64)>,
    },
    Detach {
        pid: u32,
    },
    /// Makes these the process's watchpoints. It is followed by their program, and answered with a [`WatchAnswer`].
    Watch {
        pid: Pid,
        program: ProgramId,
        wanted: Vec<Wanted>,
    },
    /// Removes those, and the probes for new code. The answer tells whether one has trapped since the last `Attach`.
    Unwatch {
        pid: Pid,
    },
    /// Followed by one of the events of the session's timer, which stops with the probes.
    Timer,
}

/// The error says why not, unless the process has gone.
pub(super) type WatchAnswer = Result<(), Option<String>>;

/// Dropping it takes the probes out.
pub(super) struct Keeper {
    /// `None` once it has failed.
    child: Option<Child>,
    socket: UnixStream,
}

impl Keeper {
    /// The session's lease must be in place. The second of the pair of sockets is for the child.
    pub(super) fn spawn(
        session: SessionKey,
        files: KeeperFiles,
        [socket, childs]: [UnixStream; 2],
    ) -> io::Result<Self> {
        socket.set_read_timeout(Some(SLOWEST_ANSWER))?;
        socket.set_write_timeout(Some(SLOWEST_ANSWER))?;
        let mut command = Command::new("/proc/self/exe");
        // In a group of its own, so that Ctrl-Z does not stop it with the daemon.
        command.arg0("probe-keeper").arg(ARGUMENT).env_clear().current_dir("/").process_group(0);
        let child = command.stdin(OwnedFd::from(childs)).stdout(Stdio::null()).spawn()?;
        drop(command);
        let keeper = Self { child: Some(child), socket };
        wire::send(&keeper.socket, &Greeting { session: session.0, is_multi: files.is_multi })?;
        files.files.iter().try_for_each(|file| wire::send_file(&keeper.socket, Some(file)))?;
        Ok(keeper)
    }

    /// Attaches at offsets in the binary, for one process alone.
    pub(super) fn attach(
        &mut self,
        binary: &PathHandle,
        Pid(pid): Pid,
        probes: &[(FileOffset, Probe)],
    ) -> io::Result<()> {
        let probes = probes.iter().map(|(offset, probe)| (offset.0, probe.0)).collect();
        let errno = self.talk(|socket| {
            wire::send(socket, &Request::Attach { pid, probes })?;
            wire::send_file(socket, Some(binary.as_file()))?;
            wire::receive(socket)
        })?;
        if errno == 0 { Ok(()) } else { Err(io::Error::from_raw_os_error(errno)) }
    }

    pub(super) fn detach(&mut self, Pid(pid): Pid) {
        let _ = self.talk(|socket| wire::send(socket, &Request::Detach { pid }));
    }

    pub(super) fn watch(
        &mut self,
        kernel_program: &File,
        (pid, program): (Pid, ProgramId),
        wanted: &[(u64, Probe)],
    ) -> WatchAnswer {
        let wanted = wanted.iter().map(|(address, probe)| (*address, probe.0)).collect();
        let answer = self.talk(|socket| {
            wire::send(socket, &Request::Watch { pid, program, wanted })?;
            wire::send_file(socket, Some(kernel_program))?;
            wire::receive(socket)
        });
        answer.unwrap_or(Err(None))
    }

    /// True if one of them has trapped since the process last got uprobes.
    pub(super) fn unwatch(&mut self, pid: Pid) -> bool {
        self.talk(|socket| wire::send(socket, &Request::Unwatch { pid }).and_then(|()| wire::receive(socket)))
            .unwrap_or(false)
    }

    pub(super) fn add_timer(&mut self, event: &File) {
        let _ = self.talk(|socket| {
            wire::send(socket, &Request::Timer).and_then(|()| wire::send_file(socket, Some(event)))
        });
    }

    /// If it has, its probes have gone with it.
    pub(super) fn has_failed(&mut self) -> bool {
        self.child.take_if(|child| !matches!(child.try_wait(), Ok(None)));
        self.child.is_none()
    }

    fn talk<T>(&mut self, exchange: impl FnOnce(&UnixStream) -> io::Result<T>) -> io::Result<T> {
        self.child.as_ref().ok_or(io::ErrorKind::BrokenPipe)?;
        exchange(&self.socket).inspect_err(|_| self.dismiss(Signal::KILL))
    }

    fn dismiss(&mut self, signal: Signal) {
        let Some(mut child) = self.child.take() else { return };
        let _ = kill_process(rustix::process::Pid::from_child(&child), signal);
        // Its exit waits for the kernel's grace periods, and the session must be seen to end before that.
        let _ = std::thread::Builder::new().name("reap".into()).spawn(move || child.wait());
    }
}

impl Drop for Keeper {
    /// It exits when the socket closes, unless somebody has stopped it.
    fn drop(&mut self) {
        self.dismiss(Signal::CONT);
    }
}
