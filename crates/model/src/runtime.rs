//! The one interface of a language's runtime, as the pipeline sees it.
//!
//! A runtime *recognises* a file and gives a [`Build`], *attaches* to a process and gives an [`Instance`], has its
//! stacks *walked* in the kernel and merged by [`Attached::merge`], and *names* its frames. Recognising and naming
//! parse a target's bytes, so they are requests to a worker: see [`crate::inspection`]. The traits here read none.

use std::ops::Range;

use profiler_common::arch::ThreadLocal;
use profiler_common::runtime::python::{Interpreter, Layout};
use profiler_common::runtime::{Vm, VmFrame};
use profiler_common::walk::WalkEnd;
use serde::{Deserialize, Serialize};

use crate::bytes::pod;
use crate::function::Function;
use crate::id::{CodeId, FileOffset, RuntimeId};
use crate::record::RawSample;

/// What a runtime has to do with one binary.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Build {
    pub runtime: RuntimeId,
    /// One of the linker's addresses in its code, which tells where it was loaded. Zero if that does not matter.
    pub landmark: u64,
    /// Whether the mixed view hides all the binary's frames.
    pub is_plumbing: bool,
    /// Whether it is a program whose command line names the script that it runs.
    pub is_launcher: bool,
    /// Of the binary's frames, but for those in the next two.
    pub role: Role,
    pub per_call_evaluator: Vec<Range<FileOffset>>,
    /// An interpreter that is linked into a binary with another role.
    pub linked_interpreter: Vec<Range<FileOffset>>,
    /// Where the function begins that a [`Place::Evaluator`] in this binary is shown as.
    pub evaluator: Option<FileOffset>,
    /// For the runtime alone.
    #[serde(with = "serde_bytes")]
    pub details: Vec<u8>,
}

impl Build {
    #[inline]
    pub fn role_at(&self, offset: FileOffset) -> Role {
        let is_in = |pieces: &[Range<FileOffset>]| pieces.iter().any(|piece| piece.contains(&offset));
        if is_in(&self.per_call_evaluator) {
            Role::PerCallEvaluator
        } else if is_in(&self.linked_interpreter) {
            Role::Interpreter
        } else {
            self.role
        }
    }

    #[inline]
    pub fn has_one_role(&self) -> bool {
        self.per_call_evaluator.is_empty() && self.linked_interpreter.is_empty()
    }
}

/// A build in one process.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LoadedBuild {
    pub build: std::sync::Arc<Build>,
    /// What the loader added to the linker's addresses. Zero for a build without a landmark.
    pub bias: u64,
}

/// A runtime in one process.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Instance {
    pub runtime: RuntimeId,
    pub walker: Walker,
    /// For the runtime alone.
    #[serde(with = "serde_bytes")]
    pub details: Vec<u8>,
}

/// What the kernel needs to walk an instance's stacks. A process has at most one of each.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[expect(clippy::large_enum_variant, reason = "an instance is made once, and shared")]
pub enum Walker {
    /// The kernel sends each code object's names when it first meets it. Its frames are [`Place::Code`].
    Interpreter(#[serde(with = "pod")] Interpreter, #[serde(with = "pod")] Layout),
    /// A worker reads the names from the process. Its frames are [`Place::Vm`].
    Vm(#[serde(with = "pod")] Vm),
    /// OpenTelemetry's, which has labels and no frames.
    ThreadContext(#[serde(with = "pod")] ThreadLocal),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Attach {
    /// The builds hold no interpreter, only its libraries.
    Nothing,
    Done(Box<Instance>),
    /// A worker must read the process's memory; from a worker, it must do so again later. Until then the kernel
    /// does not follow frame pointers through generated code.
    Starting,
    /// The cause completes a sentence about the binary.
    Refused(String),
}

/// By [`RuntimeId`].
pub type Registry = std::rc::Rc<[&'static dyn Runtime]>;

pub trait Runtime: Sync {
    /// `builds` are all of this runtime's in one process. It is called again whenever they change.
    fn attach(&self, builds: &[LoadedBuild]) -> Attach;

    /// `None` if the instance's details are damaged.
    fn open(&self, instance: &Instance) -> Option<Box<dyn Attached>>;
}

/// An [`Instance`], ready to merge stacks.
pub trait Attached {
    /// Puts the runtime's frames from `sample` among `frames`, which run from the leaf and end as `end` says. Returns
    /// how the whole ends. A VM merges before an interpreter does. It runs for each sample, so it allocates little.
    fn merge(&mut self, sample: &RawSample, frames: &mut Vec<WalkedFrame>, end: WalkEnd) -> WalkEnd;

    /// Whether a frame may come to mean another function, once code has been unloaded.
    fn is_perishable(&self, _frame: VmFrame) -> bool {
        false
    }

    /// What a frame is shown as if its names cannot be read.
    fn unknown_function(&self) -> Function;
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct WalkedFrame {
    pub place: Place,
    /// Of a native frame. Any other has that of its callee, or zero.
    pub sp: u64,
    pub role: Role,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Place {
    /// An address in a binary or in generated code.
    Native(u64),
    /// A native frame that runs interpreted ones. It is shown without its line and inlined calls, which come after
    /// those frames and would make a new copy of the stack for each of its instructions.
    Evaluator(u64),
    /// Without an instruction it has no line.
    Code(CodeId, Option<i32>),
    Vm(VmFrame),
}

/// What a native frame means to a merge.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Role {
    #[default]
    Other,
    Interpreter,
    /// An evaluator that runs one interpreted frame, as CPython's did up to 3.10.
    PerCallEvaluator,
    /// Code that keeps frames in the interpreter's chain without an evaluator, as Nuitka's does.
    Compiled,
    /// It switches between stacks, as greenlet does. What lies beyond it may be another coroutine's.
    StackSwitch,
    /// Code without a file.
    Generated,
}
