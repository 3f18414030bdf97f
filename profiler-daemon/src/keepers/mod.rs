//! The child processes that attach a session's probes and watchpoints, and hold them.
//!
//! A uprobe stays in its target until its link is closed, and a daemon that is stopped closes nothing.
//! So the daemon holds no link. It renews a [`profiler_common::probe::ProbeLease`], and the keeper takes
//! the probes out when that runs out, when a tracer attaches, or when the daemon dies.

mod child;
mod process;
mod thread;
mod watchpoints;

use std::fs::File;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::mpsc;

use anyhow::{Context, Result};
use foldhash::HashMap;
use profiler_common::maps::SessionKey;
use profiler_common::probe::{ProbeControl, ProbeLease};
use profiler_kernel::bpf::{ProbeMaps, Timers, TracerWatch};
use profiler_kernel::clock;
use profiler_model::Pid;
use profiler_pipeline::{AttachOutcome, Event, ProbeCommand, Refusal};

pub use self::child::serve;
pub use self::process::ARGUMENT;
use self::thread::{Attach, CANNOT_START, KeeperThread, Order, Watch};
use crate::binaries::BinaryFile;
use crate::inbox::Inbox;

/// Dropping it lets the keeper go, even if its thread is waiting for an answer.
struct Session {
    orders: mpsc::Sender<Order>,
    socket: UnixStream,
    _tracers: Option<TracerWatch>,
}

impl Drop for Session {
    fn drop(&mut self) {
        let _ = self.socket.shutdown(Shutdown::Both);
    }
}

pub(crate) struct Keepers {
    sessions: HashMap<SessionKey, Session>,
    inbox: Inbox,
}

impl Keepers {
    pub(crate) fn new(inbox: Inbox) -> Self {
        Self { sessions: HashMap::default(), inbox }
    }

    pub(crate) fn execute(
        &mut self,
        key: SessionKey,
        command: ProbeCommand,
        maps: &mut ProbeMaps,
        timers: &Timers,
    ) {
        match command {
            ProbeCommand::StartKeeper { lease, pids, holder } => {
                match self.start(key, lease, pids, holder, maps) {
                    Ok(()) => self.share_timer(key, timers),
                    Err(error) => {
                        self.inbox.send(Event::KeeperStarted(key, Err(Refusal::Kernel(format!("{error:#}")))))
                    }
                }
            }
            ProbeCommand::RenewLease(lease) => {
                maps.leases.set_lease(key, ProbeLease { renewed_ns: clock::monotonic_ns(), ..lease });
            }
            ProbeCommand::SetControl(control) => maps.set_control(key, control),
            ProbeCommand::Attach { pid, caller, binary, file, probes } => {
                self.order(
                    key,
                    Order::Attach(Attach { pid, caller, binary, file: BinaryFile::of(&file), probes }),
                );
            }
            ProbeCommand::Detach(pid) => self.order(key, Order::Detach(pid)),
            ProbeCommand::SetWatchControl(control) => {
                // Verifying it could outlast a lease that has begun to run. `Watch` reports a refusal.
                drop(maps.watch_program());
                maps.set_watch_control(key, *control);
            }
            ProbeCommand::Watch { pid, program, caller, watchpoints, readers } => {
                watchpoints.first().into_iter().for_each(|(_, probe)| maps.set_readers(*probe, *readers));
                match maps.watch_program() {
                    Ok(kernel_program) => self.order(
                        key,
                        Order::Watch(Watch { pid, program, caller, kernel_program, watchpoints }),
                    ),
                    Err(error) => {
                        let outcome = AttachOutcome::Refused(error.describe());
                        self.inbox.send(Event::Watched { key, pid, program, outcome });
                    }
                }
            }
            ProbeCommand::Unwatch(pid) => self.order(key, Order::Unwatch(pid)),
            ProbeCommand::Stop => {
                maps.set_control(key, ProbeControl::default());
                maps.clear_watch_control(key);
                maps.leases.set_lease(key, ProbeLease::default());
                self.sessions.remove(&key);
            }
        }
    }

    /// Lets the session's keeper, if it has one, stop its timer with its probes.
    pub(crate) fn share_timer(&self, key: SessionKey, timers: &Timers) {
        if self.sessions.contains_key(&key) {
            self.order(key, Order::AddTimer(timers.events(key).iter().flat_map(File::try_clone).collect()));
        }
    }

    /// It is answered even if the session has no keeper.
    fn order(&self, key: SessionKey, order: Order) {
        let unsent = match self.sessions.get(&key) {
            Some(session) => session.orders.send(order).err().map(|error| error.0),
            None => Some(order),
        };
        unsent.and_then(|order| order.unanswered(key)).into_iter().for_each(|event| self.inbox.send(event));
    }

    fn start(
        &mut self,
        key: SessionKey,
        lease: ProbeLease,
        pids: Vec<Pid>,
        holder: Option<Pid>,
        maps: &mut ProbeMaps,
    ) -> Result<()> {
        let files = maps.keeper_files()?;
        if !files.is_multi {
            self.inbox.send(Event::ProbesDetachSlowly(key));
        }
        let _tracers = (lease.ends_at_tracer != 0).then(|| maps.watch_for_tracers()).transpose()?;
        // The kernel watches before the thread looks, so that no tracer falls between.
        maps.leases.set_lease(key, lease);
        let (socket, childs) = UnixStream::pair().context(CANNOT_START)?;
        let (sockets, (orders, received)) =
            ([socket.try_clone().context(CANNOT_START)?, childs], mpsc::channel());
        let thread = KeeperThread { key, orders: received, inbox: self.inbox.clone() };
        let run = move || thread.run(thread::start(key, &pids, holder, files, sockets));
        std::thread::Builder::new().name("keeper".into()).spawn(run).context(CANNOT_START)?;
        self.sessions.insert(key, Session { orders, socket, _tracers });
        Ok(())
    }
}
