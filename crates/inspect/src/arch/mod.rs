//! All that depends on the processor: instructions, DWARF's registers, relocations and system calls. Each
//! architecture has a folder with the same items. They take bytes, and know nothing of files.

#[cfg(target_arch = "x86_64")]
mod x86_64;

use std::collections::VecDeque;
use std::ops::Range;

use foldhash::HashSet;

#[cfg(target_arch = "x86_64")]
pub(crate) use self::x86_64::*;

/// An instruction, as far as the flow of control goes.
pub(crate) struct Step {
    pub(crate) at: u64,
    /// The address after it.
    pub(crate) next: u64,
    pub(crate) flow: Flow,
}

impl Step {
    /// What can run next in the same function, but for an indirect jump's targets.
    fn successors(self) -> impl Iterator<Item = u64> {
        let ways = match self.flow {
            Flow::Next => [Some(self.next), None],
            Flow::Branch(target) => [Some(self.next), Some(target)],
            Flow::Jump(target) => [None, Some(target)],
            Flow::Return | Flow::Unknown => [None, None],
        };
        ways.into_iter().flatten()
    }
}

/// The instructions that can run soon after the one at `start`, in its function, nearest first.
pub(crate) fn reachable(start: u64, step_at: impl Fn(u64) -> Option<Step>) -> impl Iterator<Item = u64> {
    const REACH: usize = 200;
    let (mut seen, mut pending) = (HashSet::from_iter([start]), VecDeque::from([start]));
    let next = move || {
        let address = pending.pop_front()?;
        pending.extend(
            step_at(address).into_iter().flat_map(Step::successors).filter(|next| seen.insert(*next)),
        );
        Some(address)
    };
    std::iter::from_fn(next).take(REACH)
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Flow {
    /// To the next instruction, as after a call.
    Next,
    /// To this address, or to the next instruction.
    Branch(u64),
    Jump(u64),
    Return,
    /// An indirect jump, or a trap.
    Unknown,
}

/// An instruction that takes an address, or reads from one.
pub(crate) struct Load {
    pub(crate) at: u64,
    pub(crate) target: u64,
    /// Which argument of a call it prepares, from zero, if one of the first two.
    pub(crate) argument: Option<u8>,
}

/// Where a count is kept.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Counter {
    Global(u64),
    /// At this offset in some structure.
    Field(u32),
}

/// A function with all its pieces.
#[derive(Default)]
pub(crate) struct Routine {
    pub(crate) start: u64,
    pub(crate) loads: Vec<Load>,
    /// Tail calls too.
    pub(crate) calls: Vec<u64>,
    pub(crate) has_loop: bool,
    /// The loops that work on packed vectors.
    pub(crate) vector_loops: Vec<Range<u64>>,
    /// Such a jump would count as a call.
    pub(crate) jumps_to_start: bool,
    /// Each `call`, and the function or GOT slot that it goes to.
    pub(crate) call_sites: Vec<(u64, u64)>,
}

/// The index of the piece that holds `address`.
pub(crate) fn piece_at<T>(pieces: &[(Range<u64>, T)], address: u64) -> Option<usize> {
    let index = pieces.partition_point(|(range, _)| range.start <= address).checked_sub(1)?;
    pieces[index].0.contains(&address).then_some(index)
}
