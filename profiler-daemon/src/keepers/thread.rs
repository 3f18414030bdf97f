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
use profiler_model::{BinaryId, Caller, FileOffset, Pid};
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
    AddTimer(Vec<File>),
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
    /// Until the session has stopped. Every attach is answered, with a keeper or without.
    pub(super) fn run(self, keeper: Result<Keeper, Refusal>) {
        self.inbox.send(Event::KeeperStarted(self.key, keeper.as_ref().map(drop).map_err(Refusal::clone)));
        let mut keeper = keeper.ok();
        loop {
            let attached = match (self.orders.recv_timeout(CHECK_EVERY), &mut keeper) {
                (Err(RecvTimeoutError::Disconnected), _) => return,
                (Ok(Order::Attach(order)), keeper) => {
                    let outcome =
                        keeper.as_mut().map_or(AttachOutcome::Skipped, |keeper| attach(keeper, &order));
                    Some(Event::ProbesAttached {
                        key: self.key,
                        pid: order.pid,
                        binary: order.binary,
                        outcome,
                    })
                }
                (Ok(Order::Detach(pid)), Some(keeper)) => {
                    keeper.detach(pid);
                    None
                }
                (Ok(Order::AddTimer(events)), Some(keeper)) => {
                    events.iter().for_each(|event| keeper.add_timer(event));
                    None
                }
                _ => None,
            };
            // The failure first, so that a session does not begin without its probes.
            let failed = keeper.take_if(|keeper| keeper.has_failed()).map(|_| Event::KeeperFailed(self.key));
            failed.into_iter().chain(attached).for_each(|event| self.inbox.send(event));
        }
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
