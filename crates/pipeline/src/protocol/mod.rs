//! All that crosses the pipeline's edge.

mod client;
mod command;
mod event;

use std::path::PathBuf;

use profiler_common::maps::SessionKey;
use profiler_common::native::Rule;
use profiler_model::budget::Budget;
use profiler_model::runtime::Runtime;
use profiler_model::time::Moment;
use profiler_model::{BinaryId, FileOffset, Pid, ProgramId, RuntimeId};

pub use self::client::*;
pub use self::command::*;
pub use self::event::*;

pub struct Config {
    pub budget: Budget,
    /// If there are any, history holds only these and what lies below them.
    pub cgroups: Vec<PathBuf>,
    /// By [`RuntimeId`].
    pub runtimes: Vec<&'static dyn Runtime>,
    pub rules: Box<dyn UnwindRules>,
    /// Whether the kernel can walk a process that has not been published.
    pub makes_own_views: bool,
    /// The keys that no label of a program's may have.
    pub reserved_keys: Vec<String>,
}

/// The unwind tables that the kernel has. They lie in shared memory, so reading them is no I/O.
pub trait UnwindRules {
    /// The rule that the kernel would find.
    fn rule(&self, slot: TableSlot, offset: FileOffset) -> Rule;
}

/// The time of one round. Read it before the rings are drained, and after the other events are collected.
#[derive(Clone, Copy, Debug)]
pub struct Clock {
    pub now: Moment,
    /// Unlike monotonic time, it runs on while the machine sleeps.
    pub uptime_ns: i64,
}

/// An index in the kernel's array of unwind tables.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TableSlot(pub u32);

/// For code that has no file.
pub const NO_TABLE_SLOT: TableSlot = TableSlot(0);

/// One process's mappings at one moment. Forks share it. Never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SpaceId(pub u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct OpenId(pub u64);

/// Where the names of some sites come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Source {
    Kernel,
    Binary(BinaryId),
    /// A program's perf map.
    Generated(ProgramId),
    /// The code objects that the kernel has sent.
    Code(RuntimeId),
    /// The memory of a program's VM.
    Vm(ProgramId),
}

/// Why a worker is asked. It comes back with the answer, and only the pipeline looks inside.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Ticket {
    Facts(BinaryId),
    Table(BinaryId),
    Names(Source),
    Plan(SessionKey, BinaryId),
    Attach(Pid, ProgramId),
    Scripts,
    ThreadNames(Pid, ProgramId),
    AttributeKeys(Pid, ProgramId),
    ReadCode(ProgramId),
    StepThroughVm(ProgramId),
    ReadJitCode(ProgramId),
    WalkThreads(Pid),
    ReadTasks(Pid, ProgramId),
    CheckCounting(SessionKey, Pid),
    FindCode(SessionKey, Pid, ProgramId),
}
