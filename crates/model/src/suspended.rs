//! One reading of a process's suspended tasks and greenlets, as a worker is asked for it and gives it.

use serde::{Deserialize, Serialize};

use crate::code_part::CodePartBytes;
use crate::id::CodeId;
use crate::runtime::Instance;
use crate::thread::Task;

/// They are on no thread, so each kind is listed as a thread of this name, with the id 0.
pub const TASKS: &str = "[tasks]";
pub const GREENLETS: &str = "[greenlets]";
/// The name of one task that stands for an unknown number.
pub const UNREAD_TASKS: &str = "[more tasks, which could not be read]";

#[derive(Debug, Serialize, Deserialize)]
pub struct TaskQuery {
    pub instance: Box<Instance>,
    /// Tells apart the code of different programs.
    pub salt: u64,
    /// As the last reading left them.
    #[serde(with = "serde_bytes")]
    pub hints: Vec<u8>,
    /// Their parts need not be sent.
    pub known_code: Vec<CodeId>,
    /// Whether to look through the whole heap for greenlets, and not only through its newest objects.
    pub searches_heap: bool,
    /// Otherwise tasks that are alike but for the numbers in their names are one group, and those of a loop that is not
    /// running are left out.
    pub is_listing: bool,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct TaskReading {
    pub stacks: Vec<SuspendedStack>,
    pub groups: Vec<TaskGroup>,
    pub parts: Vec<CodePartBytes>,
    /// For the runtime alone.
    #[serde(with = "serde_bytes")]
    pub hints: Vec<u8>,
    /// The worker's CPU time, less that of a search.
    pub cpu_ns: u64,
    /// That of a search of the whole heap, if there was one.
    pub search_ns: Option<u64>,
}

/// Without frames it could not be read.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct SuspendedStack {
    /// Each code object and instruction, from the root.
    pub frames: Vec<(CodeId, i32)>,
    /// Its outermost frames are left out.
    pub is_truncated: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct TaskGroup {
    pub kind: Waiter,
    pub count: u32,
}

/// What the members of a group have in common.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Waiter {
    pub is_greenlet: bool,
    /// An index in [`TaskReading::stacks`].
    pub stack: usize,
    /// The task, and then those that await it.
    pub tasks: Vec<Task>,
    pub labels: PublishedLabels,
}

/// The value of `profilerd.labels`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum PublishedLabels {
    #[default]
    None,
    Text(String),
    /// The reading had too many different ones.
    Folded,
}
