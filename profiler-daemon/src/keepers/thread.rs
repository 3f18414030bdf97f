//! The thread that talks to one session's keeper. Attaching reads the target's file, which may never answer.

use std::fs::File;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::Duration;

use profiler_common::maps::SessionKey;
use profiler_common::probe::Probe;
use profiler_kernel::bpf::KeeperFiles;
use profiler_kernel::proc;
use profiler_model::{BinaryId, Caller, FileOffset, Pid, ProgramId};
use profiler_pipeline::{AttachOutcome, Event, Refusal};
use rustix::io::Errno;

use super::process::Keeper;
use crate::binaries::BinaryFile;
use crate::inbox::Inbox;

pub(super) const CANNOT_START: &str = "cannot start the keeper of the probes";
/// How soon a keeper's death is noticed.
const CHECK_EVERY: Duration = Duration::from_millis(10);

pub(super) enum Order {
    Attach(Attach),
    Detach(Pid),
    Watch(Watch),
    Unwatch(Pid),
    AddTimer(Vec<File>),
}

impl Order {
    /// The event that it gives, if no keeper carries it out.
    pub(super) fn unanswered(&self, key: SessionKey) -> Option<Event> {
        let outcome = AttachOutcome::Skipped;
        match *self {
            Self::Attach(Attach { pid, binary, .. }) => {
                Some(Event::ProbesAttached { key, pid, binary, outcome })
            }
            Self::Watch(Watch { pid, program, .. }) => Some(Event::Watched { key, pid, program, outcome }),
            Self::Unwatch(pid) => Some(Event::Unwatched { key, pid, has_overlapped: false }),
            Self::Detach(_) | Self::AddTimer(_) => None,
        }
    }
}

pub(super) struct Watch {
    pub(super) pid: Pid,
    pub(super) program: ProgramId,
    pub(super) caller: Caller,
    pub(super) kernel_program: File,
    pub(super) watchpoints: Vec<(u64, Probe)>,
}

pub(super) struct Attach {
    pub(super) pid: Pid,
    pub(super) caller: Caller,
    pub(super) binary: BinaryId,
    pub(super) file: Arc<BinaryFile>,
    pub(super) probes: Vec<(FileOffset, Probe)>,
}

/// Fails if anyone but `holder` traces one of `pids`.
pub(super) fn start(
    key: SessionKey,
    pids: &[Pid],
    holder: Option<Pid>,
    files: KeeperFiles,
    sockets: [UnixStream; 2],
) -> Result<Keeper, Refusal> {
    for &pid in pids {
        if let Some(tracer) = proc::tracer_of(pid).filter(|tracer| Some(*tracer) != holder) {
            return Err(Refusal::Traced { pid, tracer });
        }
    }
    Keeper::spawn(key, files, sockets).map_err(|error| Refusal::Kernel(format!("{CANNOT_START}: {error}")))
}

pub(super) struct KeeperThread {
    pub(super) key: SessionKey,
    pub(super) orders: Receiver<Order>,
    pub(super) inbox: Inbox,
}

impl KeeperThread {
    /// Until the session has stopped. Every order is answered, with a keeper or without.
    pub(super) fn run(self, keeper: Result<Keeper, Refusal>) {
        self.inbox.send(Event::KeeperStarted(self.key, keeper.as_ref().map(drop).map_err(Refusal::clone)));
        let mut keeper = keeper.ok();
        loop {
            let answer = match (self.orders.recv_timeout(CHECK_EVERY), &mut keeper) {
                (Err(RecvTimeoutError::Disconnected), _) => return,
                (Err(RecvTimeoutError::Timeout), _) => None,
                (Ok(order), Some(keeper)) => carry_out(self.key, order, keeper),
                (Ok(order), None) => order.unanswered(self.key),
            };
            // The failure first, so that a session does not begin without its probes.
            let failed = keeper.take_if(|keeper| keeper.has_failed()).map(|_| Event::KeeperFailed(self.key));
            failed.into_iter().chain(answer).for_each(|event| self.inbox.send(event));
        }
    }
}

fn carry_out(key: SessionKey, order: Order, keeper: &mut Keeper) -> Option<Event> {
    match order {
        Order::Attach(order) => {
            return Some(Event::ProbesAttached {
                key,
                pid: order.pid,
                binary: order.binary,
                outcome: attach(keeper, &order),
            });
        }
        Order::Watch(order) => {
            return Some(Event::Watched {
                key,
                pid: order.pid,
                program: order.program,
                outcome: watch(keeper, &order),
            });
        }
        Order::Unwatch(pid) => {
            return Some(Event::Unwatched { key, pid, has_overlapped: keeper.unwatch(pid) });
        }
        Order::Detach(pid) => keeper.detach(pid),
        Order::AddTimer(events) => events.iter().for_each(|event| keeper.add_timer(event)),
    }
    None
}

fn watch(
    keeper: &mut Keeper,
    Watch { pid, program, caller, kernel_program, watchpoints }: &Watch,
) -> AttachOutcome {
    if !proc::may_probe(caller, *pid) {
        return AttachOutcome::Skipped;
    }
    match keeper.watch(kernel_program, (*pid, *program), watchpoints) {
        Ok(()) => AttachOutcome::Attached,
        Err(reason) => reason.map_or(AttachOutcome::Skipped, AttachOutcome::Refused),
    }
}

fn attach(keeper: &mut Keeper, Attach { pid, caller, file, probes, .. }: &Attach) -> AttachOutcome {
    if !proc::may_probe(caller, *pid) {
        return AttachOutcome::Skipped;
    }
    match keeper.attach(file.handle(), *pid, probes) {
        Ok(()) => AttachOutcome::Attached,
        Err(error) if Errno::from_io_error(&error) == Some(Errno::SRCH) || keeper.has_failed() => {
            AttachOutcome::Skipped
        }
        Err(error) => AttachOutcome::Refused(error.to_string()),
    }
}
