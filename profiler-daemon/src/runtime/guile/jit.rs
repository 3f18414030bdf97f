//! What the JIT's machine code tells of itself. Nothing else maps an address in it to its procedure.

use iced_x86::{FlowControl, Instruction, Mnemonic, OpKind, Register};

use crate::binary::decode;

/// The thread is always in `rbx`.
const SAVED_POSITION: u64 = 8;
const FRAME_POINTER: u64 = 24;
/// A call's trampoline and the pushing of its frame fit in this.
pub(super) const CALL_BYTES: u64 = 256;

fn stores(instruction: &Instruction, field: u64) -> bool {
    instruction.mnemonic() == Mnemonic::Mov
        && instruction.op0_kind() == OpKind::Memory
        && (instruction.memory_base(), instruction.memory_displacement64()) == (Register::RBX, field)
}

/// The first position that `code` saves before it calls a helper, and where it does so. Every procedure has
/// such a slow path after its main code. A tail call saves its callee's position, and then jumps.
pub(super) fn next_saved_position(code: &[u8], address: u64) -> Option<(u64, u64)> {
    let (mut load, mut store) = (Instruction::default(), Instruction::default());
    for next in decode(code, address) {
        if stores(&store, SAVED_POSITION)
            && (load.mnemonic(), load.op0_register().full_register()) == (Mnemonic::Mov, store.op1_register())
            && next.flow_control() != FlowControl::UnconditionalBranch
            && let Ok(position) = load.try_immediate(1)
        {
            return Some((position, store.ip()));
        }
        (load, store) = (store, next);
    }
    None
}

/// Whether the code at `address` has pushed its callee's frame, and has yet to jump there. A call is laid out as
/// a trampoline that pops the link and jumps, then the pushing of the frame, then a `call` back to the trampoline.
pub(super) fn has_pushed_frame(code: &[u8], address: u64, read: impl Fn(u64) -> Option<[u8; 2]>) -> bool {
    let pops = |at| {
        read(at).is_some_and(|bytes| {
            decode(&bytes, at).next().is_some_and(|first| first.mnemonic() == Mnemonic::Pop)
        })
    };
    let (mut has_jumped, mut has_stored) = (false, false);
    for instruction in decode(code, address).take_while(|each| each.ip() - address < CALL_BYTES) {
        let target = instruction.near_branch_target();
        if instruction.is_call_near() && instruction.ip().wrapping_sub(target) < CALL_BYTES && pops(target) {
            return target <= address && (has_jumped || !has_stored);
        }
        has_stored |= stores(&instruction, FRAME_POINTER);
        has_jumped |= matches!(
            instruction.flow_control(),
            FlowControl::UnconditionalBranch | FlowControl::IndirectBranch
        );
    }
    false
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_frame_is_pushed_from_its_store_to_the_jump() {
        // jmp push; pop rax; jmp r13; push: nop; mov [rbx+24], rcx; nop; call trampoline; nop
        let code = [
            0xeb, 4, 0x58, 0x41, 0xff, 0xe5, 0x90, 0x48, 0x89, 0x4b, 0x18, 0x90, 0xe8, 0xf1, 0xff, 0xff,
            0xff, 0x90,
        ];
        let pushed = [0, 2, 3, 6, 7, 11, 12, 17].map(|at| {
            has_pushed_frame(&code[at..], at as u64, |target| {
                code.get(target as usize..)?.first_chunk().copied()
            })
        });
        assert_eq!(pushed, [false, true, true, false, false, true, true, false]);
    }

    #[test]
    fn a_tail_calls_position_is_not_the_procedures() {
        let save = |position: u8| [0x49, 0xbc, position, 0, 0, 0, 0, 0, 0, 0, 0x4c, 0x89, 0x63, 8];
        let code = [&save(1)[..], &[0xeb, 0], &save(2), &[0xff, 0xd0]].concat();
        assert_eq!(next_saved_position(&code, 100), Some((2, 126)));
    }
}
