//! Guile 3.0: recognising libguile, and what must be read from its machine code, since it exports none of it.

mod image;
mod jit;
mod names;
mod splice;

use std::ops::Range;

use iced_x86::{FlowControl, Instruction, Mnemonic, Register};
use object::elf::{R_X86_64_DTPMOD64, R_X86_64_RELATIVE};
use object::{Object, ObjectSection, RelocationFlags, RelocationTarget};
use profiler_common::memory::Memory;
use profiler_common::runtime::guile::{Engine, INSTRUMENT_ENTRY, Layout};
use profiler_common::runtime::{Span, Vm};
use serde::{Deserialize, Serialize};

pub(super) use self::names::Namer;
use super::machine::{Attach, Instance, Peek};
use crate::binary::{Elf, bytes_at, decode, exported, function_ranges, quick_probe_site};

pub(super) const JIT_IS_ON: &str =
    "Guile's JIT is on, and the calls that it compiles pass no probe: run with GUILE_JIT_THRESHOLD=-1";

/// An engine has a dispatch for most of its instructions.
const FEWEST_DISPATCHES: usize = 100;
const PRESERVED: [Register; 6] =
    [Register::R15, Register::R14, Register::R13, Register::R12, Register::RBP, Register::RBX];

/// Addresses are the linker's, or a process's once it is attached.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Build {
    tls_module: u64,
    text: Range<u64>,
    /// The code of each from its first dispatch, which register has its position, and its table of handlers.
    engines: Vec<(Range<u64>, u64, u64)>,
    /// Where an engine gets back the code of the procedure that it is calling.
    entering: Vec<u64>,
    /// The instructions with which an engine restores registers and returns.
    leaving: Vec<u64>,
    /// `scm_call_n`, and the addresses that it takes. One is the bytecode of the frame that it puts below its callee.
    call_from_c: Range<u64>,
    boot_code: Vec<u64>,
    primitive_names: u64,
    jit_threshold: Option<u64>,
}

fn instructions(elf: &Elf, code: &Range<u64>) -> Vec<Instruction> {
    decode(bytes_at(elf, code.start, code.end - code.start).unwrap_or_default(), code.start).collect()
}

fn global(instruction: &Instruction) -> Option<u64> {
    instruction.is_ip_rel_memory_operand().then(|| instruction.ip_rel_memory_address())
}

fn is_dispatch(instruction: &Instruction) -> bool {
    instruction.is_jmp_near_indirect() && instruction.memory_index_scale() == 8
}

pub(super) fn recognise(elf: &Elf) -> Option<Result<Build, String>> {
    let [call, major, minor, subr_name] =
        exported(elf, ["scm_call_n", "scm_major_version", "scm_minor_version", "scm_subr_name"]);
    // Each makes an integer of the radix, and then of its number.
    let number = |function: &Range<u64>| {
        let first = instructions(elf, function)
            .into_iter()
            .filter(|each| each.op0_register() == Register::EDI)
            .nth(1)?;
        Some(first.try_immediate(1).unwrap_or(0))
    };
    let (call, version) = (call?, (number(&major?), number(&minor?)));
    let build = subr_name
        .filter(|_| version == (Some(3), Some(0)))
        .and_then(|subr_name| Build::read(elf, call, &subr_name));
    Some(build.ok_or_else(|| {
        let what = match version {
            (Some(major), Some(minor)) if (major, minor) != (3, 0) => format!("Guile {major}.{minor}"),
            _ => "this build of Guile".into(),
        };
        format!("{what} is not supported, so it shows native stacks only")
    }))
}

impl Build {
    fn read(elf: &Elf, call_from_c: Range<u64>, subr_name: &Range<u64>) -> Option<Self> {
        let text = elf.section_by_name(".text")?;
        let (tls_module, _) = elf.dynamic_relocations()?.find(|(_, relocation)| {
            relocation.flags() == RelocationFlags::Elf { r_type: R_X86_64_DTPMOD64 }
                && relocation.target() == RelocationTarget::Absolute
        })?;
        let taken =
            instructions(elf, &call_from_c).into_iter().filter(|each| each.mnemonic() == Mnemonic::Lea);
        let loads = instructions(elf, subr_name).into_iter().filter(|each| each.op0_register().is_gpr64());
        let mut build = Self {
            tls_module,
            text: text.address()..text.address().checked_add(text.size())?,
            boot_code: taken.filter_map(|each| global(&each)).collect(),
            primitive_names: loads
                .filter(|each| each.mnemonic() == Mnemonic::Mov)
                .find_map(|each| global(&each))?,
            call_from_c,
            ..Self::default()
        };
        for function in
            function_ranges(elf).ok()?.iter().filter(|code| code.end.saturating_sub(code.start) > 4096)
        {
            let code = instructions(elf, function);
            if code.iter().filter(|each| is_dispatch(each)).count() >= FEWEST_DISPATCHES {
                build.add_engine(&code, function.end)?;
            }
        }
        (build.engines.len() == 2).then_some(build)
    }

    fn add_engine(&mut self, code: &[Instruction], end: u64) -> Option<()> {
        // Each instruction is loaded through it.
        let loads = |register: &Register| {
            code.iter()
                .filter(|each| {
                    each.op0_register().is_gpr32()
                        && each.memory_base() == *register
                        && each.memory_displacement64() == 0
                })
                .count()
        };
        let (index, position) = PRESERVED.iter().enumerate().max_by_key(|(_, register)| loads(register))?;
        let first = code.iter().position(is_dispatch).filter(|_| loads(position) >= FEWEST_DISPATCHES)?;
        let handlers = code[..first]
            .iter()
            .rev()
            .find(|each| each.op0_register() == code[first].memory_base())
            .and_then(global)?;
        self.engines.push((code[first].ip()..end, index as u64, handlers));

        for (at, call) in
            code.iter().enumerate().filter(|(_, each)| each.is_call_near() || each.is_call_near_indirect())
        {
            let mut after = code[at + 1..].iter().take(5).take_while(|each| !is_dispatch(each));
            if after.any(|each| (each.op0_register(), each.op1_register()) == (*position, Register::RAX)) {
                self.entering.push(call.next_ip());
            }
        }
        for (at, _) in code.iter().enumerate().filter(|(_, each)| each.mnemonic() == Mnemonic::Ret) {
            let run = code[..at].iter().rev().take_while(|each| each.flow_control() == FlowControl::Next);
            let pops = run.enumerate().filter(|(_, each)| each.mnemonic() == Mnemonic::Pop).last();
            self.leaving
                .extend(code[at - pops.map_or(0, |(back, _)| back + 1)..=at].iter().map(Instruction::ip));
        }
        // The only global of its size that an engine reads.
        let mut numbers = code.iter().filter(|each| each.memory_size().size() == 4);
        self.jit_threshold = self.jit_threshold.or(numbers.find_map(global));
        Some(())
    }

    pub(super) fn landmark(&self) -> u64 {
        self.call_from_c.start
    }

    pub(super) fn attach(&self, bias: u64) -> Attach {
        let at = |address: &u64| address.wrapping_add(bias);
        let over = |code: &Range<u64>| at(&code.start)..at(&code.end);
        let loaded = Self {
            tls_module: at(&self.tls_module),
            text: over(&self.text),
            engines: self
                .engines
                .iter()
                .map(|(code, register, handlers)| (over(code), *register, at(handlers)))
                .collect(),
            entering: self.entering.iter().map(at).collect(),
            leaving: self.leaving.iter().map(at).collect(),
            call_from_c: over(&self.call_from_c),
            boot_code: self.boot_code.iter().map(at).collect(),
            primitive_names: at(&self.primitive_names),
            jit_threshold: self.jit_threshold.as_ref().map(at),
        };
        let span = |code: &Range<u64>| Span { start: code.start, end: code.end };
        let mut guile =
            Layout { tls_module: loaded.tls_module, text: span(&loaded.text), ..bytemuck::zeroed() };
        for (engine, (code, register, _)) in guile.engines.iter_mut().zip(&loaded.engines) {
            *engine = Engine { code: span(code), register: *register };
        }
        Attach::Done(Instance::Guile(loaded), Box::new(Vm { guile, ..Vm::NONE }))
    }

    /// Every procedure begins with `instrument-entry`.
    pub(super) fn entry_sites(&self, elf: &Elf) -> impl Iterator<Item = u64> {
        self.engines.iter().filter_map(|(code, _, table)| {
            let handlers = elf.dynamic_relocations()?.filter(|(at, relocation)| {
                at.wrapping_sub(*table) < 256 * 8
                    && relocation.flags() == RelocationFlags::Elf { r_type: R_X86_64_RELATIVE }
            });
            let (slots, handlers): (Vec<u64>, Vec<u64>) =
                handlers.map(|(at, relocation)| (at, relocation.addend() as u64)).unzip();
            let slot = table + 8 * u64::from(INSTRUMENT_ENTRY);
            // Packed relocations leave the address in the file.
            let stored = || Some(u64::from_le_bytes(bytes_at(elf, slot, 8)?.try_into().ok()?));
            match slots.iter().position(|at| *at == slot) {
                Some(index) => {
                    Some(quick_probe_site(elf, std::slice::from_ref(code), handlers[index], &handlers))
                }
                None => stored().filter(|handler| code.contains(handler)),
            }
        })
    }

    pub(super) fn is_jit_on(&self, memory: &impl Memory) -> bool {
        // While the loader is still mapping the library, other bytes of it lie where its data will be.
        let handler = self.engines.first().and_then(|(.., table)| memory.get::<u64>(*table, 0));
        let is_loaded = handler.is_some_and(|handler| self.text.contains(&handler));
        let threshold = self.jit_threshold.filter(|_| is_loaded).and_then(|at| memory.get::<u32>(at, 0));
        threshold.is_some_and(|threshold| threshold != u32::MAX)
    }
}
