//! Where the code that makes an object of some type has finished one, and where a field is read.

use std::collections::{BTreeSet, VecDeque};
use std::ops::Range;

use iced_x86::{FlowControl, Instruction, Mnemonic, OpKind, Register};

use super::flow_graph::FlowGraph;
use super::instructions::{loaded_address, step};

/// As `pt_regs` orders them.
const REGISTERS: [Register; profiler_common::arch::GENERAL_REGISTERS] = {
    use Register::{R8, R9, R10, R11, R12, R13, R14, R15, RAX, RBP, RBX, RCX, RDI, RDX, RSI};
    [R15, R14, R13, R12, RBP, RBX, R11, R10, R9, R8, RAX, RCX, RDX, RSI, RDI]
};
/// How far a value or a handler is followed, in instructions.
const REACH: usize = 200;

/// A site at which a register holds the function's result.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Exit {
    pub(crate) site: u64,
    /// Its index among the general ones.
    pub(crate) register: u32,
}

/// Those of a function that uses one of `types` for more than a comparison, and fills all these `fields`. Any other has none.
/// `None` if it leaves in a way that cannot be followed.
pub(crate) fn exits(code: &FlowGraph, types: &[u64], fields: &[u64]) -> Option<Vec<Exit>> {
    if !fields.iter().all(|field| code.instructions().any(|instruction| stores_to(instruction, *field))) {
        return Some(Vec::new());
    }
    let is_use = |load: &&Instruction| {
        loaded_address(load).is_some_and(|address| types.contains(&address)) && !is_for_comparison(code, load)
    };
    let mut exits = Vec::new();
    for instruction in after(code, code.instructions().filter(is_use).map(Instruction::ip), |_| true) {
        match instruction.flow_control() {
            FlowControl::Return => {
                exits.push(branch_before(code, instruction.ip()).or(exit(instruction.ip(), Register::RAX))?)
            }
            FlowControl::IndirectBranch => return None,
            _ => {}
        }
    }
    Some(exits)
}

/// The first instructions on each way from `start` that use the field at `offset`, nearest first. No way leads through a call.
pub(crate) fn next_uses(code: &FlowGraph, start: u64, offset: u64) -> Vec<Range<u64>> {
    let is_use = |instruction: &Instruction| {
        is_in_object(instruction) && instruction.memory_displacement64() == offset
    };
    let goes_on = |instruction: &Instruction| !is_use(instruction) && !instruction.is_call_near();
    after(code, [start], goes_on)
        .take(REACH)
        .filter(|instruction| is_use(instruction))
        .map(|used| used.ip()..used.next_ip())
        .collect()
}

/// What can run from `starts` on, nearest first.
fn after(
    code: &FlowGraph,
    starts: impl IntoIterator<Item = u64>,
    goes_on: impl Fn(&Instruction) -> bool,
) -> impl Iterator<Item = &Instruction> {
    let mut pending = VecDeque::from_iter(starts);
    let mut seen = BTreeSet::from_iter(pending.iter().copied());
    std::iter::from_fn(move || {
        let instruction = std::iter::from_fn(|| pending.pop_front()).find_map(|address| code.at(address))?;
        pending
            .extend(step(instruction).successors().filter(|next| goes_on(instruction) && seen.insert(*next)));
        Some(instruction)
    })
}

fn is_in_object(instruction: &Instruction) -> bool {
    instruction.mnemonic() != Mnemonic::Lea
        && ![Register::None, Register::RSP, Register::RIP].contains(&instruction.memory_base())
}

fn stores_to(instruction: &Instruction, field: u64) -> bool {
    instruction.op0_kind() == OpKind::Memory
        && is_in_object(instruction)
        && ![Mnemonic::Cmp, Mnemonic::Test, Mnemonic::Call, Mnemonic::Nop].contains(&instruction.mnemonic())
        && field.wrapping_sub(instruction.memory_displacement64()) < instruction.memory_size().size() as u64
}

fn is_for_comparison(code: &FlowGraph, load: &Instruction) -> bool {
    let register = load.op0_register().full_register();
    let mentions = |instruction: &Instruction| {
        let registers = [instruction.op0_register(), instruction.op1_register(), instruction.memory_base()];
        instruction.is_call_near() || registers.map(Register::full_register).contains(&register)
    };
    let first_use =
        || after(code, [load.next_ip()], |_| true).take(REACH).find(|instruction| mentions(instruction));
    load.mnemonic() == Mnemonic::Cmp
        || register != Register::None && first_use().is_some_and(|used| used.mnemonic() == Mnemonic::Cmp)
}

/// The branch from which only an epilogue leads to the return. The kernel emulates a branch, and must step over a return.
fn branch_before(code: &FlowGraph, mut address: u64) -> Option<Exit> {
    let mut result = Register::RAX;
    loop {
        let before = code
            .instructions()
            .find(|before| before.next_ip() == address)
            .filter(|_| !code.is_jumped_to(address))?;
        let written = before.op0_register().full_register();
        match before.mnemonic() {
            _ if before.is_jcc_short_or_near() => return exit(before.ip(), result),
            Mnemonic::Mov if written == result && before.op1_register().is_gpr64() => {
                result = before.op1_register()
            }
            Mnemonic::Pop if written != result => {}
            Mnemonic::Add | Mnemonic::Lea if written == Register::RSP => {}
            _ => return None,
        }
        address = before.ip();
    }
}

fn exit(site: u64, register: Register) -> Option<Exit> {
    Some(Exit { site, register: REGISTERS.iter().position(|general| *general == register)? as u32 })
}
