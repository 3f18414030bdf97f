//! What the daemon tells the uprobe program about each probe and each session.

use bytemuck::{Contiguous, Pod, Zeroable};

use crate::maps::{SESSION_SLOTS, SessionKey};

/// Distinct stacks that the kernel counts. Past this, it sends every hit of the others.
pub const MAX_COUNTED_STACKS: u32 = 128 * 1024;
/// `SIGURG`: ignored by default, so harmless if its tracer has gone.
pub const HOLD_SIGNAL: i32 = 23;
const SITE_BITS: u32 = 23;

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
    /// The same from 3.11, where only a `throw` enters a frame without a `RESUME`. It serves where [`Self::Thrown`] has no site.
    Throw,
    /// An operation to trace, which needs no stack.
    Operation,
    /// The loader has mapped a library: stop the thread for its tracer.
    Hold,
    /// A VM enters a function: the leaf of its own stack.
    Enter,
    /// The evaluator's path for a `throw`: the thread's current Python frame resumes with an exception.
    Thrown,
    /// The tail-calling interpreter's plain `RESUME` handler, which a specialised one calls when it gives up.
    ResumeOrRerun,
    /// A hardware watchpoint on a code object.
    Watchpoint,
    /// The interpreter has made a code object. The site is the register that holds it, and a record's `stack_key` its address.
    NewCode,
    /// No probe: a record whose `stack_key` is a place where a watchpoint traps.
    TrapPlace,
    /// A builtin's C function, a little after its start. See [`Probe::builtin_site`].
    Builtin,
}

/// One probe's identity, attached to it as its BPF cookie. From the top bit down: 8 bits for a builtin, 23 of site,
/// 4 of the session's serial number, 22 of pid, 4 of kind and 3 of slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Probe(pub u64);

impl Probe {
    pub fn new(session: SessionKey, pid: u32, kind: ProbeKind, site: u32) -> Self {
        let session = (session.0 >> 32 & 15) << 29 | u64::from(session.slot());
        Self(u64::from(site) << 33 | u64::from(pid) << 7 | (kind as u64) << 3 | session)
    }

    #[inline(always)]
    pub fn slot(self) -> u32 {
        self.0 as u32 % SESSION_SLOTS
    }

    #[inline(always)]
    pub fn is(self, kind: ProbeKind) -> bool {
        self.0 >> 3 & 15 == kind as u64
    }

    /// Whether it is one of the probes that, between them, see every Python frame start and resume.
    #[inline(always)]
    pub fn enters_python(self) -> bool {
        use ProbeKind::{EvaluateFirst, EvaluateSecond, Resume, ResumeOrRerun, Thrown};
        const KINDS: u64 = 1 << Resume as u64
            | 1 << ResumeOrRerun as u64
            | 1 << Thrown as u64
            | 1 << EvaluateFirst as u64
            | 1 << EvaluateSecond as u64;
        KINDS >> (self.0 >> 3 & 15) & 1 != 0
    }

    /// Whether a Python frame is what it counts. A timer's sample has the probe zero, which is not.
    pub fn is_in_python(self) -> bool {
        ![ProbeKind::Function, ProbeKind::Operation, ProbeKind::Enter].into_iter().any(|kind| self.is(kind))
    }

    #[inline(always)]
    pub fn pid(self) -> u32 {
        (self.0 >> 7 & 0x3f_ffff) as u32
    }

    /// Probes are slow to detach on old kernels, and fire for whoever shares the process's memory.
    #[inline(always)]
    pub fn belongs_to(self, session: u64, pid: u32) -> bool {
        session != 0 && self.0 >> 29 & 15 == session >> 32 & 15 && self.pid() == pid
    }

    pub fn site(self) -> usize {
        (self.0 >> 33) as usize % (1 << SITE_BITS)
    }

    /// The site of a builtin's probe that lies so many bytes into its function.
    pub fn builtin_site(site: u32, distance: u8) -> u32 {
        site | u32::from(distance) << SITE_BITS
    }

    #[inline(always)]
    pub fn builtin_distance(self) -> u64 {
        self.0 >> (33 + SITE_BITS)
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
    /// Unless they are probed, stacks have none.
    pub counts_builtins: u64,
    /// A trace wants every hit, not their number.
    pub sends_every_hit: u64,
    /// The client stops a process that gets [`HOLD_SIGNAL`], until the daemon has caught up.
    pub is_held: u64,
}

/// How long a session's probes may stay. The daemon renews it, and the keeper of the probes enforces it.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct ProbeLease {
    /// Zero once the daemon has ended it.
    pub session: u64,
    /// False if the client itself traces the processes, which keeps every other tracer out.
    pub ends_at_tracer: u64,
    pub until_ns: u64,
    /// The count of the slot's timer ticks at which the budget is spent, if every tick that the
    /// daemon has not seen fell inside a probe.
    pub most_ticks: u64,
    pub renewed_ns: u64,
}

impl ProbeLease {
    /// Sooner than this, the daemon is only between two rounds, and will judge the ticks itself.
    pub const LATE_NS: u64 = 100_000_000;
    pub const LONGEST_SILENCE_NS: u64 = 5_000_000_000;

    pub fn expiry(&self, now_ns: u64, ticks: impl FnOnce() -> u64) -> Option<StopCause> {
        if self.until_ns <= now_ns {
            Some(StopCause::TimeUp)
        } else if now_ns.saturating_sub(self.renewed_ns) >= Self::LATE_NS && ticks() >= self.most_ticks {
            Some(StopCause::BudgetInDoubt)
        } else {
            let silent_ns = now_ns.saturating_sub(self.renewed_ns);
            (silent_ns >= Self::LONGEST_SILENCE_NS).then_some(StopCause::Silence)
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Contiguous)]
#[repr(u64)]
pub enum StopCause {
    Tracer,
    TimeUp,
    BudgetInDoubt,
    Silence,
}

/// How the kernel or the keeper ended a session, without the daemon. One for each session slot.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct ProbeStop {
    /// A [`StopCause`].
    pub cause: u64,
    pub ns: u64,
    /// Written last.
    pub session: u64,
}

/// One for each session slot. They only grow.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct ProbeCounters {
    /// Hits that were neither counted nor sent.
    pub lost_hits: u64,
    /// Libraries loaded by a thread that blocks [`HOLD_SIGNAL`], and so ran on.
    pub missed_holds: u64,
    /// Hits of builtins that may or may not have been calls.
    pub doubtful_builtins: u64,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lease_ends_at_its_time_its_ticks_or_a_long_silence() {
        let lease = ProbeLease { until_ns: u64::MAX, most_ticks: 10, renewed_ns: 7, ..ProbeLease::default() };
        let (late_ns, silent_ns) = (7 + ProbeLease::LATE_NS, 7 + ProbeLease::LONGEST_SILENCE_NS);
        assert_eq!(ProbeLease { until_ns: 8, ..lease }.expiry(8, || 0), Some(StopCause::TimeUp));
        assert_eq!(lease.expiry(late_ns - 1, || 10), None);
        assert_eq!(lease.expiry(late_ns, || 10), Some(StopCause::BudgetInDoubt));
        assert_eq!(lease.expiry(silent_ns - 1, || 9), None);
        assert_eq!(lease.expiry(silent_ns, || 9), Some(StopCause::Silence));
    }
}
