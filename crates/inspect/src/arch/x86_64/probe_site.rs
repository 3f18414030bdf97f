//! What a uprobe costs depends on its instruction: the kernel emulates a branch, a `push` or a `nop`,
//! and takes a second trap to step over anything else.

use std::ops::Range;

use iced_x86::{FlowControl, Mnemonic};

use super::instructions::{branch_target, decode};

const LONGEST_INSTRUCTION: u64 = 15;

/// The first emulated instruction that runs exactly when the one at `start` does, or else `start`.
/// `pieces` is all the code that can jump there, and `entries` what else is jumped to. `read` gives
/// so many bytes at an address.
pub(crate) fn quickest<'a>(
    read: impl Fn(u64, u64) -> Option<&'a [u8]>,
    pieces: &[Range<u64>],
    start: u64,
    entries: &[u64],
) -> u64 {
    let mut block = decode(read(start, 128).unwrap_or_default(), start);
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
        decode(read(piece.start, piece.end - piece.start).unwrap_or_default(), piece.start)
    });
    let mut targets =
        code.filter_map(|instruction| branch_target(&instruction)).chain(entries.iter().copied());
    if targets.any(|target| start < target && target <= site) { start } else { site }
}

/// Where a thread appears to be while the kernel handles a probe at `site`.
pub(crate) fn addresses_in_probe<'a>(
    read: impl Fn(u64, u64) -> Option<&'a [u8]>,
    site: u64,
) -> impl Iterator<Item = u64> {
    let after = read(site, LONGEST_INSTRUCTION)
        .and_then(|bytes| decode(bytes, site).next())
        .map(|instruction| [Some(instruction.next_ip()), branch_target(&instruction)]);
    [site, site + 1].into_iter().chain(after.into_iter().flatten().flatten())
}
