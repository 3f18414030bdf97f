//! How the service and the workers reach the engine's thread.

use std::io;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, mpsc};

use profiler_common::native::Row;
use profiler_proto::v1::Status;
use rustix::event::{EventfdFlags, eventfd};
use tokio::sync::oneshot;

use super::probing::{Order, ProbingRequest};
use super::sessions::Caller;
use crate::binary::{Facts, FileKey};
use crate::clock::{self, SECOND};
use crate::probe::Plan;
use crate::process::Targets;
use crate::store::{Past, Snapshot};
use crate::worker::Failure;

const STALL_NS: u64 = 10 * SECOND;

pub(crate) enum Message {
    /// Answered once every sample taken until now is stored and named.
    Ask(Question),
    Record(RecordingRequest),
    StopRecording(u32, Caller, oneshot::Sender<Result<(), Refusal>>),
    Probe(ProbingRequest),
    /// Ends all sampling and probing. The sender is dropped once history is on the disk.
    Stop(oneshot::Sender<()>),
    /// A session's id, and a binary's id and path.
    Planned(u32, u64, String, Result<Plan, Failure>),
    Inspected(FileKey, Result<Facts, Failure>),
    Compiled(FileKey, Result<Vec<Row>, Failure>),
    Unnameable(u64, String),
}

pub(crate) enum Question {
    /// Of a span of Unix time. `None` if the daemon keeps no history.
    History(Range<i64>, oneshot::Sender<Option<Past>>),
    Close(oneshot::Sender<()>),
    Status(oneshot::Sender<Status>),
    /// With a probing session's id.
    Probing(u32, Caller, Order),
}

pub(crate) struct RecordingRequest {
    pub(crate) caller: Caller,
    pub(crate) targets: Targets,
    pub(crate) frequency_hz: u32,
    pub(crate) has_waits: bool,
    pub(crate) duration_ns: Option<u64>,
    /// Gets the recording's id, and the rate that it was granted.
    pub(crate) started: oneshot::Sender<Result<(u32, u32), Refusal>>,
    /// Dropping its receiver cancels the recording.
    pub(crate) finished: oneshot::Sender<Snapshot>,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum Refusal {
    #[error("there is no process {0} in the daemon's PID namespace")]
    NoSuchProcess(u32),
    #[error(
        "the daemon already runs {0} recordings and probing sessions, which is its limit; try again when one has ended"
    )]
    TooMany(usize),
    #[error("this daemon was started with --pid, and profiles only those processes and their descendants")]
    OutOfScope,
    #[error("process {0} is not yours: use sudo to probe it")]
    NotYours(u32),
    #[error(
        "process {pid} is being traced by process {tracer}, and a probe under a debugger can crash it: detach that first"
    )]
    Traced { pid: u32, tracer: u32 },
    #[error("the probes were removed before they had begun to count: {0}")]
    EndedEarly(&'static str),
    #[error("no recording {0} is running")]
    NoSuchRecording(u32),
    #[error("there is no probing session {0}")]
    NoSuchSession(u32),
    #[error("session {0} belongs to {1}, and only its owner or root may use it")]
    NotOwner(u32, String),
    #[error("{0:#}")]
    Kernel(anyhow::Error),
}

#[derive(Clone)]
pub(crate) struct Inbox {
    messages: mpsc::Sender<Message>,
    pub(super) bell: Arc<OwnedFd>,
    /// When the engine last made a round with its timer running.
    beat_ns: Arc<AtomicU64>,
}

impl Inbox {
    pub(crate) fn new() -> io::Result<(Self, mpsc::Receiver<Message>)> {
        let (messages, received) = mpsc::channel();
        let bell = Arc::new(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?);
        Ok((Self { messages, bell, beat_ns: Arc::new(clock::monotonic_ns().into()) }, received))
    }

    pub(super) fn beat(&self, now_ns: u64) {
        self.beat_ns.store(now_ns, Ordering::Relaxed);
    }

    pub(crate) fn has_stalled(&self) -> bool {
        self.beat_ns.load(Ordering::Relaxed) + STALL_NS < clock::monotonic_ns()
    }

    /// If the engine has gone, the sender learns it from its dropped reply channel.
    pub(crate) fn send(&self, message: Message) {
        let _ = self.messages.send(message);
        let _ = rustix::io::write(&*self.bell, &1u64.to_ne_bytes());
    }
}
