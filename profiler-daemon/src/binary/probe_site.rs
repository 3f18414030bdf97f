//! What a uprobe costs depends on its instruction: the kernel emulates a branch, a `push` or a `nop`,
//! and takes a second trap to step over anything else. This runs in a worker.

use std::ops::Range;

use iced_x86::{FlowControl, Instruction, Mnemonic};

use super::disassembly::{branch_target, decode};
use super::{Elf, bytes_at};

const LONGEST_INSTRUCTION: u64 = 15;

fn instruction_at(elf: &Elf, address: u64) -> Option<Instruction> {
    decode(bytes_at(elf, address, LONGEST_INSTRUCTION)?, address).next()
}

/// The first emulated instruction that runs exactly when the one at `start` does, or else `start`.
/// `pieces` is all the code that can jump there, and `entries` what else is jumped to.
pub(crate) fn quick_probe_site(elf: &Elf, pieces: &[Range<u64>], start: u64, entries: &[u64]) -> u64 {
    let mut block = decode(bytes_at(elf, start, 128).unwrap_or_default(), start);
    let last = block.find(|instruction| {
        instruction.flow_control() != FlowControl::Next || instruction.mnemonic() == Mnemonic::Push
    });
    let Some(site) = last
        .filter(|last| branch_target(last).is_some() || last.mnemonic() == Mnemonic::Push)
        .map(|last| last.ip())
    else {
        return start;
    };
    let code = pieces.iter().flat_map(|piece| {
        decode(bytes_at(elf, piece.start, piece.end - piece.start).unwrap_or_default(), piece.start)
    });
    let mut targets =
        code.filter_map(|instruction| branch_target(&instruction)).chain(entries.iter().copied());
    if targets.any(|target| start < target && target <= site) { start } else { site }
}

/// Where a thread appears to be while the kernel handles a probe at `site`.
pub(crate) fn addresses_in_probe(elf: &Elf, site: u64) -> impl Iterator<Item = u64> + use<> {
    let after = instruction_at(elf, site)
        .map(|instruction| [Some(instruction.next_ip()), branch_target(&instruction)]);
    [site, site + 1].into_iter().chain(after.into_iter().flatten().flatten())
}
