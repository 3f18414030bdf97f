//! What machine code refers to, and where it goes.

use std::ops::Range;

use iced_x86::{Decoder, DecoderOptions, FlowControl, Instruction, Mnemonic, OpKind, Register};

use crate::arch::{Flow, Load, Routine, Step, piece_at};

pub(crate) fn decode(bytes: &[u8], address: u64) -> impl Iterator<Item = Instruction> {
    Decoder::with_ip(64, bytes, address, DecoderOptions::NONE).into_iter()
}

pub(super) fn branch_target(instruction: &Instruction) -> Option<u64> {
    Some(instruction.near_branch_target()).filter(|target| *target != 0)
}

pub(crate) fn steps(bytes: &[u8], address: u64) -> impl Iterator<Item = Step> {
    decode(bytes, address).map(|instruction| step(&instruction))
}

pub(super) fn step(instruction: &Instruction) -> Step {
    Step {
        at: instruction.ip(),
        next: instruction.next_ip(),
        flow: match instruction.flow_control() {
            FlowControl::Next | FlowControl::Call | FlowControl::IndirectCall => Flow::Next,
            FlowControl::ConditionalBranch => Flow::Branch(instruction.near_branch_target()),
            FlowControl::UnconditionalBranch => Flow::Jump(instruction.near_branch_target()),
            FlowControl::Return => Flow::Return,
            _ => Flow::Unknown,
        },
    }
}

/// The function at `entry`, and the pieces that it jumps to.
pub(crate) fn follow<'a>(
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

/// `main`, as the code at a program's entry point passes it to the C library.
pub(crate) fn main_of(start: &[u8], address: u64) -> Option<u64> {
    let load = decode(start, address)
        .find(|instruction| instruction.op0_register().full_register() == Register::RDI)?;
    if load.mnemonic() == Mnemonic::Lea {
        Some(load.ip_rel_memory_address())
    } else {
        load.try_immediate(1).ok()
    }
}

/// Where the first jump or call goes, if it is direct.
pub(crate) fn first_branch_target(code: &[u8], address: u64) -> Option<u64> {
    branch_target(&decode(code, address).find(|instruction| instruction.flow_control() != FlowControl::Next)?)
}

/// The addresses that the code takes or reads from, among any other constants.
pub(crate) fn loaded_addresses(code: &[u8], address: u64) -> impl Iterator<Item = u64> {
    decode(code, address).filter_map(|load| loaded_address(&load))
}

pub(super) fn loaded_address(load: &Instruction) -> Option<u64> {
    if load.is_ip_rel_memory_operand() {
        Some(load.ip_rel_memory_address())
    } else if load.memory_index() != Register::None && load.memory_base() == Register::None {
        Some(load.memory_displacement64())
    } else {
        load.try_immediate(load.op_count().checked_sub(1)?).ok()
    }
}

/// Whether it reads the word at `offset` in some object that is not on the stack.
pub(super) fn reads_word_at(instruction: &Instruction, offset: u64) -> bool {
    ![Register::None, Register::RSP, Register::RIP].contains(&instruction.memory_base())
        && instruction.memory_displacement64() == offset
        && !(instruction.mnemonic() == Mnemonic::Mov && instruction.op0_kind() == OpKind::Memory)
        && instruction.memory_size().size() == size_of::<u64>()
}

/// The slot that a PLT stub jumps through.
pub(crate) fn stub_slot(stub: &[u8], address: u64) -> Option<u64> {
    let jump = decode(stub, address).find(|instruction| instruction.mnemonic() != Mnemonic::Endbr64)?;
    (jump.is_jmp_near_indirect() && jump.is_ip_rel_memory_operand()).then(|| jump.ip_rel_memory_address())
}
