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
use profiler_common::probe::{Probe, ProbeStop};
use profiler_inspect::worker::wire;
use profiler_kernel::bpf::{Attached, KeeperFiles, LeaseMaps, UprobeProgram, disable_timer_event};
use profiler_kernel::clock;
use rustix::io::Errno;

use super::process::{Greeting, Request};

/// A debugger takes tens of milliseconds from attaching to its first breakpoint.
const CHECK_EVERY: Duration = Duration::from_millis(1);

#[derive(Default)]
struct Kept {
    /// With the process of each.
    probes: Vec<(u32, Attached)>,
    timer_events: Vec<File>,
    is_over: bool,
}

#[derive(Default)]
struct State(Mutex<Kept>);

pub fn serve() -> Result<()> {
    rustix::thread::set_name(c"probe-keeper")?;
    let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let Greeting { session, is_multi } = wire::receive(&socket)?;
    let file = || wire::receive_file(&socket)?.context("the daemon has gone");
    let (program, maps) = KeeperFiles { is_multi, files: [file()?, file()?, file()?, file()?] }.open()?;
    let state = &State::default();
    std::thread::scope(|scope| {
        scope.spawn(move || {
            state.await_end(SessionKey(session), &maps);
            state.end(scope);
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
        self.0.lock().expect("nothing panics with the lock")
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
            Request::Detach { pid } => close(self.kept().probes.extract_if(.., |(of, _)| *of == pid), scope),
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
        let probes: Vec<_> = probes.into_iter().map(|(offset, cookie)| (offset, Probe(cookie))).collect();
        let attached = program.attach(&format!("/proc/self/fd/{}", binary.as_raw_fd()), pid, &probes);
        attached.map(|attached| self.kept().probes.push((pid, attached)))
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
        close(kept.probes.into_iter(), scope);
        kept.timer_events.iter().for_each(disable_timer_event);
    }
}
