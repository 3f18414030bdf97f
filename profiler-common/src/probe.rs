//! What the daemon tells the uprobe program about each probe and each session.

use bytemuck::{Contiguous, Pod, Zeroable};

use crate::maps::{SESSION_SLOTS, Session};

/// Distinct stacks that the kernel counts. Past this, it sends every hit of the others.
pub const MAX_COUNTED_STACKS: u32 = 128 * 1024;
/// `SIGURG`: ignored by default, so harmless if its tracer has gone.
pub const HOLD_SIGNAL: i32 = 23;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Contiguous)]
#[repr(u32)]
pub enum ProbeKind {
    /// The entry of a compiled function.
    Function,
    /// A `RESUME` handler: the thread's current Python frame starts or resumes.
    Resume,
    /// The evaluator's entry up to 3.8, with the new frame as its first argument.
    EvaluateFirst,
    /// The same in 3.9 and 3.10, with the frame second.
    EvaluateSecond,
    /// The same from 3.11, where only a `throw` enters a frame without a `RESUME`.
    Throw,
    /// An operation to trace, which needs no stack.
    Operation,
    /// The loader has mapped a library: stop the thread for its tracer.
    Hold,
    /// A virtual machine enters a function: the leaf of its own stack.
    Enter,
}

/// One probe's identity, attached to it as its BPF cookie. From the top bit down: 32 bits of site,
/// 4 of the session's serial number, 22 of pid, 3 of kind and 3 of slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Probe(pub u64);

impl Probe {
    pub fn new(session: Session, pid: u32, kind: ProbeKind, site: u32) -> Self {
        let session = (session.0 >> 32 & 15) << 28 | u64::from(session.slot());
        Self(u64::from(site) << 32 | u64::from(pid) << 6 | (kind as u64) << 3 | session)
    }

    #[inline(always)]
    pub fn slot(self) -> u32 {
        self.0 as u32 % SESSION_SLOTS
    }

    #[inline(always)]
    pub fn is(self, kind: ProbeKind) -> bool {
        self.0 >> 3 & 7 == kind as u64
    }

    /// Probes are slow to detach on old kernels, and fire for whoever shares the process's memory.
    #[inline(always)]
    pub fn belongs_to(self, session: u64, pid: u32) -> bool {
        session != 0 && self.0 >> 28 & 15 == session >> 32 & 15 && self.0 >> 6 & 0x3f_ffff == u64::from(pid)
    }

    pub fn site(self) -> usize {
        (self.0 >> 32) as usize
    }
}

/// One for each session slot.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct ProbeControl {
    /// Zero while no session counts.
    pub session: u64,
    /// Unless compiled functions are probed, Python's frames are all that a stack needs.
    pub walks_native: u64,
    /// A trace wants every hit, not their number.
    pub sends_every_hit: u64,
    /// The client stops a process that gets [`HOLD_SIGNAL`], until the daemon has caught up.
    pub is_held: u64,
}

/// One for each session slot. They only grow.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Mishaps {
    /// Hits that were neither counted nor sent.
    pub lost_hits: u64,
    /// Libraries loaded by a thread that blocks [`HOLD_SIGNAL`], and so ran on.
    pub missed_holds: u64,
}

/// The last Python frame that a thread entered. From 3.12, `RESUME` runs a second time after it
/// has instrumented its code, or given its thread a copy of it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Entered {
    pub frame: u64,
    pub code: u64,
    /// Changes with either of those.
    pub preparation: u64,
}

impl Entered {
    #[inline(always)]
    pub fn repeats(&self, last: &Self) -> bool {
        self.frame == last.frame && self.code == last.code && self.preparation != last.preparation
    }
}
