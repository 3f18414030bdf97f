//! What the daemon tells the kernel about a session's hardware watchpoints.

use bytemuck::{Contiguous, Pod, Zeroable};

use crate::maps::SessionKey;
use crate::probe::{Probe, ProbeKind};
use crate::runtime::python::{NameFilter, Watched};

/// How many builds of CPython one session can watch.
pub const BUILDS_EACH: u32 = 8;
/// Set in the address of a new code object whose thread was not stopped.
pub const RAN_ON: u64 = 1;

/// One for each session slot. It is in force from before the session counts, so that no new code is missed.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct WatchControl {
    pub filter: NameFilter,
    pub is_held: u64,
    /// Written last. Zero while no session watches.
    pub session: u64,
}

/// One for each session slot. The kernel skips the watchpoints' program on a CPU that is updating a map, and counts the trap
/// all the same. So a keeper compares the two once it has removed its watchpoints.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct WatchCounters {
    /// Of the program.
    pub runs: u64,
    /// How many traps of the last session that was audited had none.
    pub missed: u64,
    /// That session. Written last.
    pub audited: u64,
}

/// A watchpoint's identity is a [`Probe`] whose site says what it watches, and in which of its session's builds.
impl Probe {
    pub fn of_watchpoint(session: SessionKey, pid: u32, watched: Watched, build: u32) -> Self {
        Self::new(session, pid, ProbeKind::Watchpoint, watched as u32 * BUILDS_EACH + build)
    }

    #[inline(always)]
    pub fn watched(self) -> Option<Watched> {
        Watched::from_integer(self.site() as u32 / BUILDS_EACH)
    }

    /// The index of its build's [`crate::runtime::python::Readers`].
    #[inline(always)]
    pub fn readers(self) -> u32 {
        self.slot() * BUILDS_EACH + self.site() as u32 % BUILDS_EACH
    }
}
