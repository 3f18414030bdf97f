//! Follows one value through registers and the stack to the branches that depend on it.

use std::collections::BTreeSet;

use foldhash::HashSet;
use iced_x86::{FlowControl, Instruction, InstructionInfoFactory, Mnemonic, OpAccess, OpKind, Register};

use super::flow_graph::FlowGraph;
use super::instructions::{reads_word_at, step};

const MOST_STEPS: usize = 10_000;
const CALLEE_SAVED: [Register; 6] =
    [Register::RBX, Register::RBP, Register::R12, Register::R13, Register::R14, Register::R15];

/// One way out of a branch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Edge {
    pub(crate) from: u64,
    pub(crate) to: u64,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Place {
    Register(Register),
    Stack { base: Register, offset: u64 },
}

impl Place {
    fn of_operand(instruction: &Instruction, operand: u32) -> Option<Self> {
        let base = instruction.memory_base();
        let is_on_stack =
            [Register::RSP, Register::RBP].contains(&base) && instruction.memory_index() == Register::None;
        match instruction.op_kind(operand) {
            OpKind::Register => Some(Self::Register(instruction.op_register(operand).full_register())),
            OpKind::Memory if is_on_stack => {
                Some(Self::Stack { base, offset: instruction.memory_displacement64() })
            }
            _ => None,
        }
    }
}

/// What holds on one path before an instruction.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
struct State {
    at: u64,
    places: BTreeSet<Place>,
    /// The flags are those of a comparison with the value.
    is_compared: bool,
    has_called: bool,
}

/// The branches taken when the third argument of the function at `entry` is not zero. `None` if it is used in any other way.
pub(crate) fn where_third_argument_is_set(code: &FlowGraph, entry: u64) -> Option<Vec<Edge>> {
    let start = State { at: entry, places: [Place::Register(Register::RDX)].into(), ..State::default() };
    edges(code, start)
}

/// The branches taken when the word at `offset` in some object differs from another value.
pub(crate) fn where_field_differs(code: &FlowGraph, offset: u32) -> BTreeSet<Edge> {
    let from_read = |read: &Instruction| {
        let at = read.next_ip();
        match read.mnemonic() {
            Mnemonic::Cmp => edges(code, State { at, is_compared: true, ..State::default() }),
            Mnemonic::Mov => {
                edges(code, State { at, places: [Place::of_operand(read, 0)?].into(), ..State::default() })
            }
            _ => None,
        }
    };
    code.instructions()
        .filter(|read| reads_word_at(read, offset.into()))
        .filter_map(from_read)
        .flatten()
        .collect()
}

fn edges(code: &FlowGraph, start: State) -> Option<Vec<Edge>> {
    let (mut pending, mut seen, mut found) = (vec![start], HashSet::default(), BTreeSet::new());
    let mut uses = InstructionInfoFactory::new();
    while let Some(mut state) = pending.pop() {
        let is_live = state.is_compared || !state.places.is_empty();
        let Some(instruction) = code.at(state.at).filter(|_| is_live && seen.insert(state.clone())) else {
            continue;
        };
        (seen.len() < MOST_STEPS).then_some(())?;
        if state.is_compared && instruction.rflags_read() != 0 {
            let is_taken = match instruction.mnemonic() {
                Mnemonic::Je => false,
                Mnemonic::Jne => true,
                _ => return None,
            };
            let to = if is_taken { instruction.near_branch_target() } else { instruction.next_ip() };
            found.insert(Edge { from: state.at, to });
            continue;
        }
        if matches!(instruction.flow_control(), FlowControl::Call | FlowControl::IndirectCall) {
            // Only a way out for errors calls twice, and what follows a call that never returns is another path's.
            if std::mem::replace(&mut state.has_called, true) {
                continue;
            }
            state.places.retain(
                |place| !matches!(place, Place::Register(register) if !CALLEE_SAVED.contains(register)),
            );
            state.is_compared = false;
        } else {
            state.apply(instruction, &mut uses)?;
        }
        pending.extend(step(instruction).successors().map(|at| State { at, ..state.clone() }));
    }
    Some(found.into_iter().collect())
}

impl State {
    /// `None` if the instruction computes something from the value.
    fn apply(&mut self, instruction: &Instruction, uses: &mut InstructionInfoFactory) -> Option<()> {
        let [first, second] = [0, 1].map(|operand| {
            (operand < instruction.op_count()).then(|| Place::of_operand(instruction, operand)).flatten()
        });
        let holds = |place: Option<Place>| place.is_some_and(|place| self.places.contains(&place));
        let is_copy = instruction.mnemonic() == Mnemonic::Mov && first.is_some() && holds(second);
        let is_comparison = match instruction.mnemonic() {
            Mnemonic::Test => holds(first) && first == second,
            Mnemonic::Cmp => holds(first) || holds(second),
            _ => false,
        };
        let uses = uses.info(instruction);
        let registers = uses
            .used_registers()
            .iter()
            .map(|used| (Place::Register(used.register().full_register()), used.access()));
        let stack = uses
            .used_memory()
            .iter()
            .map(|used| (Place::Stack { base: used.base(), offset: used.displacement() }, used.access()));
        let (read, written): (Vec<_>, Vec<_>) = (
            registers
                .clone()
                .chain(stack.clone())
                .filter(|(_, access)| !matches!(access, OpAccess::Write | OpAccess::CondWrite))
                .collect(),
            registers
                .chain(stack)
                .filter(|(_, access)| !matches!(access, OpAccess::Read | OpAccess::CondRead))
                .collect(),
        );
        if !is_copy && !is_comparison && read.iter().any(|(place, _)| self.places.contains(place)) {
            return None;
        }
        for (written, _) in written {
            self.places.retain(|place| {
                *place != written
                    && !matches!(place, Place::Stack { base, .. } if Place::Register(*base) == written)
            });
        }
        self.places.extend(first.filter(|_| is_copy));
        self.is_compared = is_comparison || (self.is_compared && instruction.rflags_modified() == 0);
        Some(())
    }
}
