//! Rules for code that `.eh_frame` leaves out, where its bytes show what its frames are.

use object::elf::{PF_X, PT_LOAD};
use object::read::elf::ProgramHeader;
use object::{LittleEndian, ReadRef};
use profiler_common::native::{Row, Rule};

use super::Elf;

/// `syscall; test rax, rax`. glibc ends `clone`'s entry here, since the child has another stack.
const CLONE_TAIL: &[u8] = &[0x0f, 0x05, 0x48, 0x85, 0xc0];
/// `push rbp; mov rbp, rsp`
const FRAME_POINTER_PROLOGUE: &[u8] = &[0x55, 0x48, 0x89, 0xe5];
const SHORTEST_GAP: u64 = 10;
const SCANNED_BYTES: u64 = 4096;

pub(super) fn fill(elf: &Elf, rows: &mut Vec<Row>) {
    let is_code = |header: &&_| {
        ProgramHeader::p_type(*header, LittleEndian) == PT_LOAD
            && ProgramHeader::p_flags(*header, LittleEndian) & PF_X != 0
    };
    for (start, size) in
        elf.elf_program_headers().iter().filter(is_code).map(|header| header.file_range(LittleEndian))
    {
        let Ok(start) = u32::try_from(start) else { continue };
        let segment_end = u64::from(start).saturating_add(size);
        let first = rows.partition_point(|row| row.file_offset < start);
        if rows.get(first).is_some_and(|row| row.file_offset > start) {
            rows.insert(first, Row { file_offset: start, rule: Rule::NO_INFO });
        }
        for index in first..rows.len() {
            let gap_start = u64::from(rows[index].file_offset);
            let gap_end =
                rows.get(index + 1).map_or(segment_end, |next| segment_end.min(next.file_offset.into()));
            // Shorter ones are padding, and there is one after most functions.
            if rows[index].rule == Rule::NO_INFO && gap_start + SHORTEST_GAP <= gap_end {
                let gap = elf.data().read_bytes_at(gap_start, (gap_end - gap_start).min(SCANNED_BYTES));
                rows[index].rule = gap.map_or(Rule::NO_INFO, rule);
            }
        }
    }
}

/// Without such evidence, following `rbp` could silently skip frames.
fn rule(gap: &[u8]) -> Rule {
    if gap.starts_with(CLONE_TAIL) && gap.len() <= 32 {
        Rule::CLONE
    } else if gap.windows(4).any(|bytes| bytes == FRAME_POINTER_PROLOGUE) {
        Rule::FRAME_POINTER
    } else {
        Rule::NO_INFO
    }
}
