//! What a sample can wait for.

use std::rc::Rc;

use crate::binaries::{Binary, MappedFile};
use crate::processes::Program;
use crate::protocol::OpenId;
use profiler_model::{BinaryId, ProgramId};

pub(crate) enum Blocker {
    Scan(Rc<Program>),
    Open(Rc<MappedFile>),
    Facts(Rc<Binary>),
    Table(Rc<Binary>),
    Attach(Rc<Program>),
    /// A worker must read the process's memory.
    Read(Read, Rc<Program>),
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Read {
    /// Code objects that the kernel could not read: a page was not resident, or a part is very long.
    Code,
    /// The native walk has come to a VM's code.
    VmFrames,
    /// It has come to code that the process may list through GDB's JIT interface.
    JitCode,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum BlockerKey {
    Scan(ProgramId),
    Open(OpenId),
    Facts(BinaryId),
    Table(BinaryId),
    Attach(ProgramId),
    Read(Read, ProgramId),
}

impl Blocker {
    pub(super) fn key(&self) -> BlockerKey {
        match self {
            Self::Scan(program) => BlockerKey::Scan(program.id),
            Self::Open(file) => BlockerKey::Open(file.id),
            Self::Facts(binary) => BlockerKey::Facts(binary.id()),
            Self::Table(binary) => BlockerKey::Table(binary.id()),
            Self::Attach(program) => BlockerKey::Attach(program.id),
            Self::Read(read, program) => BlockerKey::Read(*read, program.id),
        }
    }

    /// False once it has come, and also once it has failed or seems to hang.
    pub(super) fn is_expected(&self, now_ns: u64) -> bool {
        match self {
            Self::Scan(program) => program.awaits_scan(now_ns),
            Self::Open(file) => file.awaits_open(now_ns),
            Self::Facts(binary) => binary.awaits_facts(),
            Self::Table(binary) => binary.awaits_table(),
            Self::Attach(program) => program.is_settling(now_ns),
            Self::Read(..) => true,
        }
    }
}

/// Decides whether a sample waits or goes on without what it lacks.
#[derive(Clone, Copy)]
pub(super) struct Patience {
    pub(super) may_wait: bool,
    pub(super) now_ns: u64,
}

impl Patience {
    pub(super) fn wait_for(self, blocker: Blocker) -> Result<(), Blocker> {
        if self.may_wait && blocker.is_expected(self.now_ns) { Err(blocker) } else { Ok(()) }
    }
}
