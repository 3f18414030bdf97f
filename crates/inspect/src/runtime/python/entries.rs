//! Where a probe sees each Python function start or resume.

use foldhash::HashMap;
use object::{Object, ObjectSection};
use profiler_common::probe::ProbeKind;

use super::build::InterpreterBuild;
use crate::arch::{RELATIVE_RELOCATION, piece_at, probe_site};
use crate::binary::{Disassembly, Elf, bytes_at};

const OPCODES: usize = 256;

/// The opcodes of `RESUME`, then of the form that it takes once it is warm, then of any others.
fn resume_opcodes(minor: u8) -> &'static [usize] {
    match minor {
        11 => &[151, 150],
        12 => &[151, 240],
        13 => &[149, 207, 236],
        14 => &[128, 196, 245],
        _ => &[128, 200, 201, 244],
    }
}

impl InterpreterBuild {
    /// The error completes a sentence about the file.
    pub(super) fn entry_sites(&self, elf: &Elf) -> Result<Vec<(u64, ProbeKind)>, &'static str> {
        let [_, minor, _] = self.version.release();
        match minor {
            8 => return Ok(vec![(self.evaluator, ProbeKind::EvaluateFirst)]),
            9 | 10 => return Ok(vec![(self.evaluator, ProbeKind::EvaluateSecond)]),
            _ => {}
        }
        let pieces = Disassembly::pieces_of(elf, self.evaluator);
        let cold = Disassembly::cold_pieces(elf);
        let opcodes = resume_opcodes(minor);
        let handlers = handler_table(elf, opcodes, |address| {
            pieces.iter().any(|piece| piece.contains(&address)) || piece_at(&cold, address).is_some()
        })
        .ok_or(
            "its table of opcode handlers was not found, as in a build with the tail-calling interpreter",
        )?;
        let mut sites: Vec<u64> = opcodes.iter().map(|opcode| handlers[*opcode]).collect();
        sites[1] =
            probe_site::quickest(|address, len| bytes_at(elf, address, len), &pieces, sites[1], &handlers);
        sites.sort_unstable();
        sites.dedup();
        Ok(sites
            .into_iter()
            .map(|site| (site, ProbeKind::Resume))
            .chain([(self.evaluator, ProbeKind::Throw)])
            .collect())
    }
}

/// The run of 256 pointers into the evaluator, most of them different, in which `RESUME`'s forms
/// have handlers of their own. Other such tables send every opcode to one place.
fn handler_table(elf: &Elf, resumes: &[usize], is_in_evaluator: impl Fn(u64) -> bool) -> Option<Vec<u64>> {
    let relative = elf.dynamic_relocations().into_iter().flatten();
    let relative = relative.filter(|(_, relocation)| relocation.flags() == RELATIVE_RELOCATION);
    let relocated: HashMap<u64, u64> = relative
        .map(|(at, relocation)| (at, relocation.addend() as u64))
        .filter(|(_, target)| is_in_evaluator(*target))
        .collect();
    [".data.rel.ro", ".rodata", ".data"].into_iter().filter_map(|name| elf.section_by_name(name)).find_map(
        |section| {
            let stored: Vec<u64> = bytemuck::pod_collect_to_vec(section.data().ok()?);
            let addresses = (section.address()..).step_by(8);
            let words: Vec<u64> = stored
                .into_iter()
                .zip(addresses)
                .map(|(word, at)| relocated.get(&at).copied().unwrap_or(word))
                .collect();
            let runs = words.split(|word| !is_in_evaluator(*word)).filter(|run| run.len() % OPCODES == 0);
            let is_unique = |table: &[u64], opcode: usize| {
                table.iter().filter(|handler| **handler == table[opcode]).count() == 1
            };
            let is_the_one = |table: &&[u64]| {
                is_unique(table, resumes[0])
                    && (0..OPCODES).filter(|opcode| is_unique(table, *opcode)).count() > 128
            };
            runs.flat_map(|run| run.chunks(OPCODES)).find(is_the_one).map(<[u64]>::to_vec)
        },
    )
}
