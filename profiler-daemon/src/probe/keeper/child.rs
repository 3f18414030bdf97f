//! The keeper's side. It stays the daemon's user, so that no other can stop it, and reads nothing of a target's.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard};
use std::thread::Scope;
use std::time::Duration;

use anyhow::{Context, Result};
use profiler_common::maps::SessionKey;
use profiler_common::probe::{Probe, ProbeStop};

use super::{Greeting, Request};
use crate::bpf::{Attached, KeeperFiles, LeaseMaps, Timer, UprobeProgram};
use crate::clock;
use crate::worker::wire;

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
struct State {
    kept: Mutex<Kept>,
    /// When the daemon last got an answer; the greatest number while it waits for one.
    answered_ns: AtomicU64,
}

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
        self.kept.lock().expect("nothing panics with the lock")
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
                    &attached.map_or_else(|error| error.raw_os_error().unwrap_or(libc::EIO), |()| 0),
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
        self.answered_ns.store(u64::MAX, Ordering::Relaxed);
        let attached = program.attach(&format!("/proc/self/fd/{}", binary.as_raw_fd()), pid, &probes);
        self.answered_ns.store(clock::monotonic_ns(), Ordering::Relaxed);
        attached.map(|attached| self.kept().probes.push((pid, attached)))
    }

    fn await_end(&self, session: SessionKey, maps: &LeaseMaps) {
        while !self.kept().is_over && maps.stop_of(session).is_none() {
            let Some(lease) = maps.leases.get(session.slot()).filter(|lease| lease.session == session.0)
            else {
                return;
            };
            let (ns, answered_ns) = (clock::monotonic_ns(), self.answered_ns.load(Ordering::Relaxed));
            if let Some(cause) = lease.expiry(ns, answered_ns, || maps.ticks(session)) {
                return maps
                    .stops
                    .set(session.slot(), ProbeStop { cause: cause as u64, ns, session: session.0 });
            }
            std::thread::sleep(CHECK_EVERY);
        }
    }

    fn end<'scope>(&self, scope: &'scope Scope<'scope, '_>) {
        let kept = std::mem::replace(&mut *self.kept(), Kept { is_over: true, ..Kept::default() });
        close(kept.probes.into_iter(), scope);
        kept.timer_events.iter().for_each(Timer::disable);
    }
}
