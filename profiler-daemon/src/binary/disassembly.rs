//! What each function's machine code refers to. It needs no symbols. This runs in a worker.

use std::ops::Range;

use foldhash::HashSet;
use iced_x86::{Decoder, DecoderOptions, FlowControl, Instruction, Mnemonic, Register};
use object::{Object, ObjectSection};

use super::eh_frame::function_pieces;
use super::{Elf, bytes_at};

/// How many instructions [`Disassembly::reachable`] follows.
const REACH: usize = 200;

/// An instruction that takes an address, or reads from one.
pub(crate) struct Load {
    pub(crate) at: u64,
    pub(crate) target: u64,
    /// Which argument of a call it prepares, from zero, if one of the first two.
    pub(crate) argument: Option<u8>,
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
    vector_loops: Vec<Range<u64>>,
    /// Such a jump would count as a call.
    pub(crate) jumps_to_start: bool,
    /// Each `call`, and the function or GOT slot that it goes to.
    pub(crate) call_sites: Vec<(u64, u64)>,
}

pub(crate) struct Disassembly<'a> {
    pub(crate) routines: Vec<Routine>,
    /// Sorted, each with the start of the function that it belongs to.
    pub(crate) pieces: Vec<(Range<u64>, u64)>,
    text_address: u64,
    text: &'a [u8],
}

pub(crate) fn decode(bytes: &[u8], address: u64) -> impl Iterator<Item = Instruction> {
    Decoder::with_ip(64, bytes, address, DecoderOptions::NONE).into_iter()
}

pub(super) fn branch_target(instruction: &Instruction) -> Option<u64> {
    Some(instruction.near_branch_target()).filter(|target| *target != 0)
}

/// The index of the piece that holds `address`.
pub(crate) fn piece_at<T>(pieces: &[(Range<u64>, T)], address: u64) -> Option<usize> {
    let index = pieces.partition_point(|(range, _)| range.start <= address).checked_sub(1)?;
    pieces[index].0.contains(&address).then_some(index)
}

/// The function at `entry`, and the pieces that it jumps to.
fn follow<'a>(
    pieces: &[(Range<u64>, bool)],
    entry: usize,
    code: impl Fn(&Range<u64>) -> Option<&'a [u8]>,
) -> (Routine, Vec<usize>) {
    let mut routine = Routine { start: pieces[entry].0.start, ..Routine::default() };
    let (mut owned, mut done) = (vec![entry], 0);
    while let Some(range) = owned.get(done).map(|index| &pieces[*index].0) {
        done += 1;
        let (mut lea_into, mut last_packed) = ([None; 2], None);
        for instruction in decode(code(range).unwrap_or_default(), range.start) {
            let argument = [Register::RDI, Register::RSI]
                .iter()
                .position(|register| *register == instruction.op0_register());
            let argument = argument.map(|index| index as u8);
            // Unoptimised code loads an address first, and then moves it into place.
            if instruction.mnemonic() == Mnemonic::Mov
                && let Some((_, load)) =
                    lea_into.iter().flatten().find(|(register, _)| *register == instruction.op1_register())
            {
                let load: &mut Load = &mut routine.loads[*load];
                load.argument = load.argument.or(argument);
            }
            let is_lea = instruction.mnemonic() == Mnemonic::Lea && instruction.is_ip_rel_memory_operand();
            lea_into = [is_lea.then(|| (instruction.op0_register(), routine.loads.len())), lea_into[0]];
            if instruction.is_ip_rel_memory_operand() {
                let target = instruction.ip_rel_memory_address();
                routine.loads.push(Load {
                    at: instruction.ip(),
                    target,
                    argument: argument.filter(|_| is_lea),
                });
            }
            if instruction.is_call_near()
                || (instruction.is_call_near_indirect() && instruction.is_ip_rel_memory_operand())
            {
                let target = branch_target(&instruction).unwrap_or(instruction.ip_rel_memory_address());
                routine.call_sites.push((instruction.ip(), target));
            }
            let is_call = instruction.is_call_near();
            if instruction.memory_size().is_packed() {
                last_packed = Some(instruction.ip());
            } else if is_call
                || matches!(
                    instruction.flow_control(),
                    FlowControl::Return | FlowControl::UnconditionalBranch
                )
            {
                last_packed = None;
            }
            if let Some(target) = branch_target(&instruction).filter(|_| !is_call) {
                routine.has_loop |=
                    (routine.start..=instruction.ip()).contains(&target) && range.contains(&target);
                let is_vector_loop =
                    range.contains(&target) && last_packed.is_some_and(|packed| target <= packed);
                routine.vector_loops.extend(is_vector_loop.then(|| target..instruction.next_ip()));
                routine.jumps_to_start |= target == routine.start;
            }
            let Some(target) =
                branch_target(&instruction).filter(|target| is_call || !range.contains(target))
            else {
                continue;
            };
            match piece_at(pieces, target).filter(|_| !is_call) {
                Some(index) if owned.contains(&index) => {}
                Some(index) if !pieces[index].1 && owned.len() < 16 => owned.push(index),
                _ => routine.calls.push(target),
            }
        }
    }
    routine.calls.sort_unstable();
    routine.calls.dedup();
    (routine, owned)
}

impl<'a> Disassembly<'a> {
    pub(crate) fn of(elf: &Elf<'a>) -> Option<Self> {
        let (text, all) = (elf.section_by_name(".text")?, function_pieces(elf).ok()?);
        let mut this = Self {
            routines: Vec::new(),
            pieces: Vec::new(),
            text_address: text.address(),
            text: text.data().ok()?,
        };
        for entry in (0..all.len()).filter(|index| all[*index].1) {
            let (routine, owned) = follow(&all, entry, |range| {
                this.from(range.start)?.get(..(range.end - range.start) as usize)
            });
            this.pieces.extend(owned.into_iter().map(|index| (all[index].0.clone(), routine.start)));
            this.routines.push(routine);
        }
        this.pieces.sort_by_key(|(range, _)| range.start);
        Some(this)
    }

    pub(crate) fn routine_at(&self, address: u64) -> Option<&Routine> {
        let start = self.pieces[piece_at(&self.pieces, address)?].1;
        self.routines.get(self.routines.binary_search_by_key(&start, |routine| routine.start).ok()?)
    }

    pub(crate) fn is_in_vector_loop(&self, code: &Range<u64>) -> bool {
        let mut loops = self.routine_at(code.start).into_iter().flat_map(|routine| &routine.vector_loops);
        loops.any(|body| body.start < code.end && code.start < body.end)
    }

    /// All the code of one function, without decoding the others.
    pub(crate) fn pieces_of(elf: &Elf, function: u64) -> Vec<Range<u64>> {
        let all = function_pieces(elf).unwrap_or_default();
        let Some(entry) = piece_at(&all, function) else { return Vec::new() };
        let (_, owned) = follow(&all, entry, |range| bytes_at(elf, range.start, range.end - range.start));
        owned.into_iter().map(|index| all[index].0.clone()).collect()
    }

    /// The pieces that were moved out of any function. One that only a table leads to has no known owner.
    pub(crate) fn cold_pieces(elf: &Elf) -> Vec<(Range<u64>, bool)> {
        function_pieces(elf).unwrap_or_default().into_iter().filter(|(_, is_entry)| !is_entry).collect()
    }

    fn from(&self, address: u64) -> Option<&'a [u8]> {
        self.text.get(address.checked_sub(self.text_address)? as usize..)
    }

    /// The instructions that can run soon after the one at `start`, in its function.
    pub(crate) fn reachable(&self, start: u64) -> HashSet<u64> {
        let (mut seen, mut pending) = (HashSet::default(), std::collections::VecDeque::from([start]));
        while let Some(address) = pending.pop_front().filter(|_| seen.len() < REACH) {
            let Some(instruction) = self.from(address).and_then(|bytes| decode(bytes, address).next()) else {
                continue;
            };
            if !seen.insert(address) {
                continue;
            }
            let (next, target) = (Some(instruction.next_ip()), branch_target(&instruction));
            let successors = match instruction.flow_control() {
                FlowControl::Next | FlowControl::Call | FlowControl::IndirectCall => [next, None],
                FlowControl::ConditionalBranch => [next, target],
                FlowControl::UnconditionalBranch => [target, None],
                _ => [None, None],
            };
            pending.extend(successors.into_iter().flatten());
        }
        seen
    }

    /// `main`, as the entry point passes it to the C library.
    pub(crate) fn main(elf: &Elf) -> Option<u64> {
        let mut start = decode(bytes_at(elf, elf.entry(), 48)?, elf.entry());
        let load = start.find(|instruction| instruction.op0_register().full_register() == Register::RDI)?;
        if load.mnemonic() == Mnemonic::Lea {
            Some(load.ip_rel_memory_address())
        } else {
            load.try_immediate(1).ok()
        }
    }

    /// Whether the short function at `function` does nothing but hand over to `target`.
    pub(crate) fn leads_to(elf: &Elf, function: u64, target: u64) -> bool {
        let mut instructions = decode(bytes_at(elf, function, 64).unwrap_or_default(), function);
        instructions
            .find(|instruction| instruction.flow_control() != FlowControl::Next)
            .is_some_and(|branch| branch_target(&branch) == Some(target))
    }

    /// The slot that a PLT stub jumps through.
    pub(crate) fn stub_slot(stub: &[u8], address: u64) -> Option<u64> {
        let jump = decode(stub, address).find(|instruction| instruction.mnemonic() != Mnemonic::Endbr64)?;
        (jump.is_jmp_near_indirect() && jump.is_ip_rel_memory_operand()).then(|| jump.ip_rel_memory_address())
    }
}
