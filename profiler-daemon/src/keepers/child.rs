//! The keeper's side. It stays the daemon's user, so that no other can stop it, and reads nothing of a target's.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::net::UnixStream;
use std::sync::{Mutex, MutexGuard};
use std::thread::Scope;
use std::time::Duration;

use anyhow::{Context, Result};
use profiler_common::maps::SessionKey;
use profiler_common::probe::{Probe, ProbeKind, ProbeStop};
use profiler_common::watch::WatchCounters;
use profiler_inspect::worker::wire;
use profiler_kernel::bpf::{
    Attached, KeeperFiles, LeaseMaps, UprobeProgram, WatchError, disable_timer_event,
};
use profiler_kernel::clock;
use profiler_model::Pid;
use rustix::io::Errno;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::process::{Greeting, Request, WatchAnswer};
use super::watchpoints::Watchpoints;

/// A debugger takes tens of milliseconds from attaching to its first breakpoint.
const CHECK_EVERY: Duration = Duration::from_millis(1);

#[derive(Default)]
struct Kept {
    /// With the process of each.
    probes: Vec<(u32, Attached)>,
    /// Those for new code, which go with the process's watchpoints.
    new_code_probes: Vec<(u32, Attached)>,
    timer_events: Vec<File>,
    is_over: bool,
}

struct State {
    kept: Mutex<Kept>,
    /// Setting one takes a while, so they have a lock of their own. `None` once the session is over.
    watchpoints: Mutex<Option<Watchpoints>>,
}

pub fn serve() -> Result<()> {
    rustix::thread::set_name(c"probe-keeper")?;
    let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let Greeting { session, is_multi } = wire::receive(&socket)?;
    let file = || wire::receive_file(&socket)?.context("the daemon has gone");
    let (program, maps) =
        KeeperFiles { is_multi, files: [file()?, file()?, file()?, file()?, file()?] }.open()?;
    // A watchpoint takes a descriptor for each thread.
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?;
    let (session, watchpoints) = (SessionKey(session), Mutex::new(Some(Watchpoints::default())));
    let (state, earlier_runs) =
        (&State { kept: Mutex::default(), watchpoints }, maps.watch_counters(session.slot()).runs);
    std::thread::scope(|scope| {
        scope.spawn(move || {
            state.await_end(session, &maps);
            state.end(scope);
            if let Some(traps) = state.watchpoints().take().and_then(Watchpoints::remove_all) {
                let runs = maps.watch_counters(session.slot()).runs;
                let missed = traps.saturating_sub(runs - earlier_runs);
                maps.set_watch_counters(session.slot(), WatchCounters { runs, missed, audited: session.0 });
            }
        });
        // It fails once the daemon has ended the session, or died.
        while state.obey(&socket, &program, scope).is_ok() {}
        state.end(scope);
    });
    Ok(())
}

/// Closing a link waits for the kernel's grace periods, so each binary's are closed on a thread of their own.
fn close<'scope>(probes: impl Iterator<Item = (u32, Attached)>, scope: &'scope Scope<'scope, '_>) {
    probes.for_each(|probes| drop(std::thread::Builder::new().spawn_scoped(scope, || drop(probes))));
}

impl State {
    fn kept(&self) -> MutexGuard<'_, Kept> {
        self.kept.lock().expect("nothing panics with the lock")
    }

    fn watchpoints(&self) -> MutexGuard<'_, Option<Watchpoints>> {
        self.watchpoints.lock().expect("nothing panics with the lock")
    }

    /// True if one has trapped since the process last got uprobes.
    fn unwatch<'scope>(&self, pid: Pid, scope: &'scope Scope<'scope, '_>) -> bool {
        close(self.kept().new_code_probes.extract_if(.., |(of, _)| *of == pid.0), scope);
        self.watchpoints().as_mut().is_some_and(|watchpoints| watchpoints.remove(pid))
    }

    fn obey<'scope>(
        &self,
        socket: &UnixStream,
        program: &UprobeProgram,
        scope: &'scope Scope<'scope, '_>,
    ) -> Result<()> {
        let file = || wire::receive_file(socket)?.context("the daemon has gone");
        match wire::receive(socket)? {
            Request::Attach { pid, probes } => {
                let attached = self.attach(program, &file()?, pid, probes);
                wire::send(
                    socket,
                    &attached.map_or_else(
                        |error| error.raw_os_error().unwrap_or(Errno::IO.raw_os_error()),
                        |()| 0,
                    ),
                )?;
            }
            Request::Detach { pid } => {
                close(self.kept().probes.extract_if(.., |(of, _)| *of == pid), scope);
                self.unwatch(Pid(pid), scope);
            }
            Request::Watch { pid, program, wanted } => {
                let kernel_program = file()?;
                let set = self
                    .watchpoints()
                    .as_mut()
                    .map(|all| all.set(kernel_program.as_fd(), (pid, program), &wanted));
                let answer: WatchAnswer = set
                    .unwrap_or(Err(WatchError::Gone))
                    .map_err(|error| (!matches!(error, WatchError::Gone)).then(|| error.to_string()));
                wire::send(socket, &answer)?;
            }
            Request::Unwatch { pid } => wire::send(socket, &self.unwatch(pid, scope))?,
            Request::Timer => {
                let event = file()?;
                self.kept().timer_events.push(event);
            }
        }
        if self.kept().is_over {
            self.end(scope);
        }
        Ok(())
    }

    fn attach(
        &self,
        program: &UprobeProgram,
        binary: &File,
        pid: u32,
        probes: Vec<(u64, u64)>,
    ) -> io::Result<()> {
        if self.kept().is_over {
            return Ok(());
        }
        self.watchpoints().iter_mut().for_each(|watchpoints| watchpoints.note_uprobes(Pid(pid)));
        let probes = probes.into_iter().map(|(offset, cookie)| (offset, Probe(cookie)));
        let (new_code, others): (Vec<_>, Vec<_>) =
            probes.partition(|(_, probe)| probe.is(ProbeKind::NewCode));
        let attach = |probes: Vec<_>| {
            let path = format!("/proc/self/fd/{}", binary.as_raw_fd());
            (!probes.is_empty())
                .then(|| program.attach(&path, pid, &probes).map(|attached| (pid, attached)))
                .transpose()
        };
        let new_code = attach(new_code)?;
        self.kept().new_code_probes.extend(new_code);
        let others = attach(others)?;
        self.kept().probes.extend(others);
        Ok(())
    }

    fn await_end(&self, session: SessionKey, maps: &LeaseMaps) {
        while !self.kept().is_over
            && maps.last_stop(session.slot()).session != session.0
            && let Some(lease) = maps.lease(session)
        {
            let ns = clock::monotonic_ns();
            if let Some(cause) = lease.expiry(ns, || maps.ticks(session)) {
                return maps.set_stop(ProbeStop { cause: cause as u64, ns, session: session.0 });
            }
            std::thread::sleep(CHECK_EVERY);
        }
    }

    fn end<'scope>(&self, scope: &'scope Scope<'scope, '_>) {
        let kept = std::mem::replace(&mut *self.kept(), Kept { is_over: true, ..Kept::default() });
        close(kept.probes.into_iter().chain(kept.new_code_probes), scope);
        kept.timer_events.iter().for_each(disable_timer_event);
    }
}
