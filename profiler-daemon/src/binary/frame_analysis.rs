//! Unwind rules worked out from machine code, for assembly such as OpenBLAS's that has none.
//!
//! It follows each function from its entry, tracking the stack pointer. The result is used only if
//! every path agrees, and some path returns with the stack as it found it.

use iced_x86::{Decoder, DecoderOptions, FlowControl, Instruction, Mnemonic, OpKind, Register};
use profiler_common::native::{Cfa, Rule, Saved};

/// What is known of `rbp` or `rbx`. Distances are in bytes below the canonical frame address.
#[derive(Clone, Copy, PartialEq)]
struct Kept {
    saved_at: Option<i64>,
    points_at: Option<i64>,
    overwritten: bool,
}

#[derive(Clone, Copy, PartialEq)]
struct Frame {
    sp: Option<i64>,
    bp: Kept,
    bx: Kept,
}

impl Frame {
    const AT_ENTRY: Self = Self { sp: Some(8), bp: Kept::NEW, bx: Kept::NEW };

    fn kept(&mut self, register: Register) -> Option<&mut Kept> {
        match register.full_register() {
            Register::RBP => Some(&mut self.bp),
            Register::RBX => Some(&mut self.bx),
            _ => None,
        }
    }

    fn distance(&mut self, register: Register) -> Option<i64> {
        if register == Register::RSP {
            self.sp
        } else {
            self.kept(register).filter(|_| register.is_gpr64())?.points_at
        }
    }

    fn save(&mut self, register: Register, at: Option<i64>) {
        if let Some(kept) = self.kept(register).filter(|kept| !kept.overwritten && kept.saved_at.is_none()) {
            kept.saved_at = at;
        }
    }

    fn write(&mut self, register: Register, distance: Option<i64>) {
        if register.full_register() == Register::RSP {
            self.sp = distance;
        } else if let Some(kept) = self.kept(register) {
            (kept.points_at, kept.overwritten) = (distance, true);
        }
    }

    fn after(mut self, instruction: &Instruction) -> Self {
        let (target, source) = (instruction.op0_register(), instruction.op1_register());
        let base =
            self.distance(instruction.memory_base()).filter(|_| instruction.memory_index() == Register::None);
        let in_memory = base.map(|base| base.wrapping_sub(instruction.memory_displacement64() as i64));
        let constant = instruction.try_immediate(1).ok().map(|constant| constant as i64);
        let moved = |distance: Option<i64>, by: Option<i64>| distance?.checked_add(by?);
        let current = self.distance(target);
        match instruction.mnemonic() {
            Mnemonic::Push | Mnemonic::Pushfq => {
                self.sp = moved(self.sp, Some(8));
                self.save(target, self.sp);
            }
            Mnemonic::Pop | Mnemonic::Popfq => {
                self.sp = moved(self.sp, Some(-8));
                self.write(target, None);
            }
            Mnemonic::Leave => {
                self.sp = moved(self.bp.points_at, Some(-8));
                self.write(Register::RBP, None);
            }
            Mnemonic::Mov if instruction.op0_kind() == OpKind::Memory => {
                self.save(source, in_memory.filter(|_| source.is_gpr64()))
            }
            Mnemonic::Mov => {
                let distance = self.distance(source);
                self.write(target, distance);
            }
            Mnemonic::Lea => self.write(target, in_memory),
            Mnemonic::Sub => self.write(target, moved(current, constant)),
            Mnemonic::Add => self.write(target, moved(current, constant.map(i64::wrapping_neg))),
            Mnemonic::Cmp | Mnemonic::Test | Mnemonic::Call | Mnemonic::Jmp => {}
            Mnemonic::Cpuid => self.write(Register::RBX, None),
            Mnemonic::Xchg => [target, source].into_iter().for_each(|register| self.write(register, None)),
            _ => self.write(target, None),
        }
        // With the frame gone, the function has put back what it saved.
        if self.sp == Some(8) && instruction.op0_register() == Register::RSP { Self::AT_ENTRY } else { self }
    }

    fn rule(&self) -> Rule {
        let saved = |kept: Kept| match kept.saved_at {
            Some(at @ 0..) => Saved::BelowCfa(at as u64),
            None if !kept.overwritten => Saved::Unchanged,
            _ => Saved::Lost,
        };
        let bases = [(Cfa::Sp, self.sp), (Cfa::Bx, self.bx.points_at), (Cfa::Bp, self.bp.points_at)];
        let base = bases.into_iter().find_map(|(cfa, distance)| {
            Some((cfa, u64::try_from(distance?).ok().filter(|bytes| *bytes >= 8)?))
        });
        base.map_or(Rule::NO_INFO, |(cfa, bytes)| Rule::new(cfa, bytes, saved(self.bp), saved(self.bx)))
    }
}

impl Kept {
    const NEW: Self = Self { saved_at: None, points_at: None, overwritten: false };
}

/// The rule from each offset in `code` on, where it changes. `code` begins with a function or padding.
pub(super) fn rules(code: &[u8]) -> Vec<(usize, Rule)> {
    let mut analysis =
        Analysis { decoder: Decoder::new(64, code, DecoderOptions::NONE), rules: vec![None; code.len()] };
    let mut offset = 0;
    while offset < code.len() {
        if analysis.rules[offset].is_none() {
            let instruction = analysis.decode(offset);
            if matches!(instruction.mnemonic(), Mnemonic::Nop | Mnemonic::Int3) {
                offset += instruction.len();
                continue;
            }
            analysis.function(offset);
        }
        offset += 1;
    }
    let mut changes: Vec<(usize, Rule)> = Vec::new();
    for (offset, rule) in analysis.rules.into_iter().map(|rule| rule.unwrap_or(Rule::NO_INFO)).enumerate() {
        if changes.last().is_none_or(|last| last.1 != rule) {
            changes.push((offset, rule));
        }
    }
    changes
}

struct Analysis<'a> {
    decoder: Decoder<'a>,
    /// For each byte, once it has been reached.
    rules: Vec<Option<Rule>>,
}

impl Analysis<'_> {
    fn decode(&mut self, offset: usize) -> Instruction {
        let _ = self.decoder.set_position(offset);
        self.decoder.set_ip(offset as u64);
        self.decoder.decode()
    }

    fn function(&mut self, entry: usize) {
        let (mut pending, mut reached) = (vec![(entry, Frame::AT_ENTRY)], Vec::new());
        let (mut is_sound, mut returns) = (true, false);
        while let Some((offset, frame)) = pending.pop() {
            let rule = frame.rule();
            match self.rules.get(offset) {
                Some(None) => {}
                Some(Some(known)) => {
                    is_sound &= known.has_same_frame(rule);
                    continue;
                }
                // A jump to other code, which expects a frame of its own.
                None => {
                    is_sound &= frame.sp == Some(8);
                    continue;
                }
            }
            let instruction = self.decode(offset);
            let next = (offset + instruction.len().max(1)).min(self.rules.len());
            self.rules[offset..next].fill(Some(rule));
            reached.push(offset..next);
            let (after, target) = (frame.after(&instruction), instruction.near_branch_target() as usize);
            match instruction.flow_control() {
                FlowControl::Next | FlowControl::Call | FlowControl::IndirectCall => {
                    pending.push((next, after))
                }
                FlowControl::ConditionalBranch => pending.extend([(target, after), (next, after)]),
                FlowControl::UnconditionalBranch => pending.push((target, after)),
                FlowControl::Return => (is_sound, returns) = (is_sound && frame.sp == Some(8), true),
                _ => is_sound &= !instruction.is_invalid(),
            }
        }
        if !(is_sound && returns) {
            reached.into_iter().for_each(|bytes| self.rules[bytes].fill(Some(Rule::NO_INFO)));
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn follows_a_function_that_realigns_its_stack() {
        let code = [
            &[0x90][..],               // nop
            &[0x48, 0x83, 0xec, 0x60], // sub rsp, 0x60
            &[0x48, 0x89, 0x1c, 0x24], // mov [rsp], rbx
            &[0x48, 0x89, 0xe3],       // mov rbx, rsp
            &[0x48, 0x83, 0xe4, 0xc0], // and rsp, -64
            &[0x75, 0xfe],             // jne itself
            &[0x48, 0x89, 0xdc],       // mov rsp, rbx
            &[0x48, 0x83, 0xc4, 0x60], // add rsp, 0x60
            &[0xc3],                   // ret
        ];
        let rule = |cfa, bytes, bx| Rule::new(cfa, bytes, Saved::Unchanged, bx);
        let (entry, saved) = (rule(Cfa::Sp, 8, Saved::Unchanged), Saved::BelowCfa(0x68));
        let expected = [
            (0, Rule::NO_INFO),
            (1, entry),
            (5, rule(Cfa::Sp, 0x68, Saved::Unchanged)),
            (9, rule(Cfa::Sp, 0x68, saved)),
            (16, rule(Cfa::Bx, 0x68, saved)),
            (21, rule(Cfa::Sp, 0x68, saved)),
            (25, entry),
        ];
        assert_eq!(rules(&code.concat()), expected);
    }

    #[test]
    fn code_that_does_not_balance_gets_no_rules() {
        // The tail of a function: pop rbx; ret
        assert_eq!(rules(&[0x5b, 0xc3]), [(0, Rule::NO_INFO)]);
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn any_bytes_give_rules_in_order(code in prop::collection::vec(any::<u8>(), 0..400)) {
            let rules = rules(&code);
            prop_assert!(rules.is_sorted_by(|a, b| a.0 < b.0) && rules.iter().all(|(offset, _)| *offset < code.len()));
        }
    }
}
