//! Unwind rules worked out from machine code, for code that has none: OpenBLAS's assembly, all of musl.
//!
//! It follows each function from its entry, tracking the stack pointer, and keeps only what every
//! path agrees on. Two things are unknown: whether a call returns, and where a switch jumps. The code
//! after a call, and the blocks that nothing reaches, are tried on trust and dropped if they do not fit.

use std::collections::{BTreeSet, VecDeque};
use std::ops::Range;

use iced_x86::{Decoder, DecoderOptions, FlowControl, Instruction, Mnemonic};
use profiler_common::native::Rule;

use super::frame_state::Frame;

/// How often each byte may be tried, on average.
const EFFORT: usize = 4;

/// The rule from each offset in `code` on, where it changes. `code` begins with a function or padding.
pub(crate) fn rules(code: &[u8]) -> Vec<(usize, Rule)> {
    let mut analysis = Analysis {
        decoder: Decoder::new(64, code, DecoderOptions::NONE),
        rules: vec![None; code.len()],
        called: called(code),
        steps_left: EFFORT * code.len(),
    };
    for entry in analysis.called.clone() {
        analysis.function(entry);
    }
    let mut offset = 0;
    while let Some(entry) = analysis.next_unreached(offset) {
        analysis.function(entry);
        offset = entry + 1;
    }
    let mut changes: Vec<(usize, Rule)> = Vec::new();
    for (offset, rule) in analysis.rules.into_iter().map(|rule| rule.unwrap_or(Rule::NO_INFO)).enumerate() {
        if changes.last().is_none_or(|last| last.1 != rule) {
            changes.push((offset, rule));
        }
    }
    changes
}

/// The instructions that a direct call goes to.
fn called(code: &[u8]) -> BTreeSet<usize> {
    let (mut starts, mut targets) = (vec![false; code.len()], BTreeSet::new());
    for instruction in Decoder::new(64, code, DecoderOptions::NONE) {
        starts[instruction.ip() as usize] = true;
        targets.extend(instruction.is_call_near().then(|| instruction.near_branch_target() as usize));
    }
    targets.retain(|target| starts.get(*target) == Some(&true));
    targets
}

struct Analysis<'a> {
    decoder: Decoder<'a>,
    /// For each byte, once it has been reached.
    rules: Vec<Option<Rule>>,
    called: BTreeSet<usize>,
    steps_left: usize,
}

/// The code that runs from one place up to the next calls.
#[derive(Default)]
struct Stretch {
    reached: Vec<Range<usize>>,
    after_calls: Vec<(usize, Frame)>,
    /// The frame at a jump through a table.
    switch: Option<Frame>,
    is_unsound: bool,
    returns: bool,
    /// It ran into code that was known, with the same frame.
    joins: bool,
}

/// The ABI aligns the stack at each call. So code that is entered with another's frame, one word
/// off from its own, shows at its first call.
fn is_aligned(frame: &Frame) -> Option<bool> {
    frame.sp.map(|bytes| bytes % 16 == 0)
}

impl Analysis<'_> {
    fn decode(&mut self, offset: usize) -> Instruction {
        let _ = self.decoder.set_position(offset);
        self.decoder.set_ip(offset as u64);
        self.decoder.decode()
    }

    fn next_unreached(&mut self, mut offset: usize) -> Option<usize> {
        loop {
            offset += self.rules.get(offset..)?.iter().position(Option::is_none)?;
            let instruction = self.decode(offset);
            if !matches!(instruction.mnemonic(), Mnemonic::Nop | Mnemonic::Int3) {
                return Some(offset);
            }
            offset += instruction.len();
        }
    }

    fn set(&mut self, reached: &[Range<usize>], rule: Option<Rule>) {
        reached.iter().for_each(|bytes| self.rules[bytes.clone()].fill(rule));
    }

    fn function(&mut self, entry: usize) {
        let mut whole = self.stretch(entry, Frame::AT_ENTRY);
        let calls_aligned = whole.after_calls.iter().any(|(_, frame)| is_aligned(frame) == Some(true));
        if !whole.is_unsound {
            self.follow_calls(&mut whole);
            self.follow_switch(entry, &mut whole);
        }
        if whole.is_unsound || !(whole.returns || calls_aligned || self.called.contains(&entry)) {
            self.set(&whole.reached, Some(Rule::NO_INFO));
        }
    }

    fn follow_calls(&mut self, whole: &mut Stretch) {
        let mut pending = VecDeque::from(std::mem::take(&mut whole.after_calls));
        while let Some((offset, frame)) = pending.pop_front() {
            let next = self.stretch(offset, frame);
            let is_off = |(_, later): &(usize, Frame)| {
                (is_aligned(&frame), is_aligned(later)) == (Some(true), Some(false))
            };
            if next.is_unsound || next.after_calls.iter().any(is_off) {
                self.set(&next.reached, None);
            } else {
                pending.extend(whole.take_in(next));
            }
        }
    }

    fn follow_switch(&mut self, entry: usize, whole: &mut Stretch) {
        let Some(frame) = whole.switch else { return };
        let next_function = self.called.range(entry + 1..).next().map_or(self.rules.len(), |next| *next);
        let mut end = whole.reached.iter().map(|bytes| bytes.end).filter(|end| *end <= next_function).max();
        let mut offset = entry;
        while let Some(case) = self.next_unreached(offset).filter(|case| *case < next_function) {
            let next = self.stretch(case, frame);
            let is_inside = Some(case) < end;
            let calls_fit = next.after_calls.iter().all(|(_, frame)| is_aligned(frame) != Some(false));
            if !next.is_unsound
                && calls_fit
                && (is_inside || next.returns || next.joins || !next.after_calls.is_empty())
            {
                end = end.max(Some(case));
                whole.after_calls = whole.take_in(next);
                self.follow_calls(whole);
            } else {
                self.set(&next.reached, None);
                if !is_inside || self.steps_left == 0 {
                    return;
                }
            }
            offset = case + self.decode(case).len().max(1);
        }
    }

    fn stretch(&mut self, start: usize, frame: Frame) -> Stretch {
        let (mut stretch, mut pending) = (Stretch::default(), vec![(start, frame)]);
        while let Some((offset, frame)) = pending.pop() {
            let (rule, is_bare) = (frame.rule(), frame.sp == Some(8));
            let is_own_entry = offset == start && is_bare;
            match self.rules.get(offset).filter(|_| is_own_entry || !self.called.contains(&offset)) {
                Some(None) if self.steps_left > 0 => self.steps_left -= 1,
                Some(Some(known)) if known.has_same_frame(rule) => {
                    stretch.joins = true;
                    continue;
                }
                // A jump to another function, which expects a frame of its own.
                None if is_bare => {
                    stretch.returns |= offset < self.rules.len();
                    continue;
                }
                _ => {
                    stretch.is_unsound = true;
                    continue;
                }
            }
            let instruction = self.decode(offset);
            let next = (offset + instruction.len().max(1)).min(self.rules.len());
            self.rules[offset..next].fill(Some(rule));
            stretch.reached.push(offset..next);
            let (after, target) = (frame.after(&instruction), instruction.near_branch_target() as usize);
            // V8's builtins take their return address off the stack, and put it back elsewhere.
            stretch.is_unsound |= after.sp.is_some_and(|bytes| bytes < 8);
            match instruction.flow_control() {
                _ if instruction.mnemonic() == Mnemonic::Hlt => {}
                _ if instruction.mnemonic() == Mnemonic::Syscall => pending.push((next, after)),
                FlowControl::Next => pending.push((next, after)),
                FlowControl::Call | FlowControl::IndirectCall => stretch.after_calls.push((next, after)),
                FlowControl::ConditionalBranch => pending.extend([(target, after), (next, after)]),
                FlowControl::UnconditionalBranch => pending.push((target, after)),
                FlowControl::IndirectBranch if !is_bare => stretch.switch = Some(after),
                FlowControl::Return if is_bare => stretch.returns = true,
                flow => stretch.is_unsound |= flow == FlowControl::Return || instruction.is_invalid(),
            }
        }
        stretch
    }
}

impl Stretch {
    /// Gives back the other's calls, which are yet to be followed.
    fn take_in(&mut self, other: Self) -> Vec<(usize, Frame)> {
        self.reached.extend(other.reached);
        self.switch = self.switch.or(other.switch);
        self.returns |= other.returns;
        other.after_calls
    }
}

#[cfg(test)]
mod tests {
    use profiler_common::native::{Cfa, Saved};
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
        #![proptest_config(profiler_testing::seeded())]

        #[test]
        fn any_bytes_give_rules_in_order(code in prop::collection::vec(any::<u8>(), 0..400)) {
            let rules = rules(&code);
            prop_assert!(rules.is_sorted_by(|a, b| a.0 < b.0) && rules.iter().all(|(offset, _)| *offset < code.len()));
        }
    }
}
