//! A sample's Python frames, among its native ones.

use std::cell::Cell;

use profiler_common::probe::Probe;
use profiler_common::record::{PythonEntry, ThreadFacts};
use profiler_common::walk::WalkEnd;
use profiler_model::inspection::IN_BUILTIN;
use profiler_model::record::{RawSample, outcome};
use profiler_model::runtime::{Attached, Place, Role, WalkedFrame};
use profiler_model::{CodeId, Function, Kind};

use super::interpreters::from_innermost;
use super::names::UNKNOWN_FUNCTION;
use crate::runtime::merge::{Entry, anchor_each_call, append_frames, coroutine_root, merge, rewrite};
use crate::runtime::nuitka;

impl Entry for PythonEntry {
    fn new_anchor(address: u64) -> Self {
        Self { code: 0, position: address }
    }

    fn anchor(&self) -> Option<u64> {
        (self.code == 0).then_some(self.position)
    }

    fn place(&self) -> Place {
        Place::Code(CodeId(self.code), if self.is_builtin() { IN_BUILTIN } else { Some(self.instruction()) })
    }

    fn has_evaluator(&self) -> bool {
        !self.is_builtin() && !nuitka::is_compiled(self)
    }
}

pub(super) struct Stacks {
    /// Up to 3.10 the walker gives no anchors: each frame has an evaluator of its own.
    pub(super) has_anchors: bool,
}

impl Attached for Stacks {
    fn merge(&mut self, sample: &RawSample, frames: &mut Vec<WalkedFrame>, native_end: WalkEnd) -> WalkEnd {
        let (entries, end) = (sample.interpreted(), outcome(sample.header.python_outcome));
        // A probe of a program that has only Python functions to count walks no native frames.
        if frames.is_empty() && native_end == WalkEnd::Root && !entries.is_empty() {
            if matches!(end, WalkEnd::Root | WalkEnd::Truncated) {
                append_frames(frames, entries);
            }
            return end;
        }
        let mut entries = &*from_innermost(entries, (frames, native_end), self.has_anchors);
        let is_compiled = sample.header.probe == 0 && is_leaf_compiled(frames, entries);
        if is_compiled && entries[0].is_builtin() {
            entries = &entries[1..];
        }
        let has_nuitka = sample.header.thread.has(ThreadFacts::RUNS_NUITKA);
        let end = rewrite(frames, |native, out| {
            self.merge_entries((native, native_end), (entries, end), has_nuitka, out)
        });
        // The tail-calling interpreter's handlers lie above the frame that a probe in one of them sees entered.
        if Probe(sample.header.probe).is_in_python()
            && let Some(leaf) = frames.iter().position(|frame| matches!(frame.place, Place::Code(..)))
        {
            frames.drain(..leaf);
        }
        // An evaluator that is in no call may have put the result where the builtin was, and that may be another builtin.
        if sample.header.probe == 0
            && matches!(frames.first().map(|leaf| leaf.place), Some(Place::Code(_, IN_BUILTIN)))
        {
            frames.remove(0);
        }
        if is_compiled
            && let Some(leaf) = frames.iter_mut().find(|frame| matches!(frame.place, Place::Code(..)))
        {
            // CPython's JIT does not keep the running frame's position up to date.
            leaf.place = Place::Code(CodeId(entries[0].code), None);
        }
        end
    }

    fn unknown_function(&self) -> Function {
        Function::new(UNKNOWN_FUNCTION, "", Kind::Python)
    }
}

impl Stacks {
    fn merge_entries(
        &self,
        (mut native, mut native_end): (&[WalkedFrame], WalkEnd),
        (entries, end): (&[PythonEntry], WalkEnd),
        has_nuitka: bool,
        out: &mut Vec<WalkedFrame>,
    ) -> WalkEnd {
        thread_local!(static ANCHORED: Cell<Vec<PythonEntry>> = const { Cell::new(Vec::new()) });
        if let Some(root) = coroutine_root(native, entries, self.has_anchors).filter(|_| end == WalkEnd::Root)
        {
            (native, native_end) = (&native[..=root], WalkEnd::Root);
        }
        let merge = if has_nuitka { nuitka::merge } else { merge };
        if self.has_anchors {
            return merge((native, native_end), (entries, end), out);
        }
        let (mut anchored, both_whole) =
            (ANCHORED.take(), native_end == WalkEnd::Root && end == WalkEnd::Root);
        anchored.clear();
        anchor_each_call(native, entries, both_whole).for_each(|entry| anchored.push(entry));
        let end = merge((native, native_end), (&anchored, end), out);
        ANCHORED.set(anchored);
        end
    }
}

/// Whether the innermost Python frame runs generated code. Code that an extension has called, as numba's, is not its own.
fn is_leaf_compiled(native: &[WalkedFrame], entries: &[PythonEntry]) -> bool {
    let Some(generated) = native.iter().find(|frame| frame.role == Role::Generated) else { return false };
    let per_call = || native.iter().find(|frame| frame.role == Role::PerCallEvaluator).map(|frame| frame.sp);
    let evaluator = entries.iter().find_map(Entry::anchor).or_else(per_call);
    let above = native.partition_point(|frame| evaluator.is_some_and(|evaluator| frame.sp <= evaluator));
    let entered = native[..above].iter().rposition(|frame| frame.role == Role::Generated);
    let caller = entered.filter(|_| above < native.len()).map(|entered| native[entered + 1]);
    caller.is_none_or(|caller| caller.role != Role::Other)
        && entries.first().is_some_and(|leaf| leaf.anchor().is_none() && !nuitka::is_compiled(leaf))
        && evaluator.is_none_or(|evaluator| generated.sp < evaluator)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn role(frame: &str) -> Role {
        match frame {
            "CALL" => Role::PerCallEvaluator,
            "nuitka" => Role::Compiled,
            "jit" => Role::Generated,
            "greenlet" => Role::StackSwitch,
            _ if frame == frame.to_uppercase() => Role::Interpreter,
            _ => Role::Other,
        }
    }

    /// Native frames are 100 bytes each from address 100, and capitals are the interpreter's.
    /// Among managed entries, numbers are anchors and Nuitka's begin with `n_`. A frame without a line comes out with a question mark.
    fn merged(native: &str, native_end: WalkEnd, managed: &str, managed_end: WalkEnd) -> (String, WalkEnd) {
        let (native, managed): (Vec<_>, Vec<_>) =
            (native.split_whitespace().collect(), managed.split_whitespace().collect());
        let mut frames: Vec<_> = (native.iter().zip(0..))
            .map(|(name, index)| WalkedFrame {
                place: Place::Native(index),
                sp: (index + 1) * 100,
                role: role(name),
            })
            .collect();
        let position =
            |entry: &str| if entry.starts_with("n_") { PythonEntry::compiled_position(1) } else { 0 };
        let words = managed
            .iter()
            .zip(1..)
            .flat_map(|(entry, code)| entry.parse().map_or([code, position(entry)], |anchor| [0, anchor]));
        let mut sample = RawSample { wait: None, header: bytemuck::zeroed(), words: words.collect() };
        (sample.header.python_end, sample.header.python_outcome) =
            (sample.words.len() as u32, managed_end as u32);
        if managed.iter().any(|entry| entry.starts_with("n_")) {
            sample.header.thread.set(ThreadFacts::RUNS_NUITKA);
        }
        let end = Stacks { has_anchors: !native.contains(&"CALL") }.merge(&sample, &mut frames, native_end);
        let names = frames.iter().map(|frame| match frame.place {
            Place::Native(index) | Place::Evaluator(index) => native[index as usize].to_owned(),
            Place::Code(CodeId(code), line) => {
                format!("{}{}", managed[code as usize - 1], line.map_or("?", |_| ""))
            }
            Place::Vm(_) => unreachable!(),
        });
        (names.collect::<Vec<_>>().join(" "), end)
    }

    use WalkEnd::{InterpreterInTransition, InterpreterNotKnown, NoUnwindInfo, Root, Truncated};
    const NATIVE: &str = "read EVAL qsort EVAL MAIN start";

    #[test]
    fn each_run_goes_above_its_evaluator() {
        let expected = "read key EVAL qsort inner outer EVAL MAIN start";
        assert_eq!(merged(NATIVE, Root, "key 250 inner outer 400 9999", Root), (expected.into(), Root));
    }

    #[test]
    fn python_frames_survive_a_failed_native_walk() {
        assert_eq!(merged("asm", NoUnwindInfo, "a 250 b 400", Root), ("asm a b".into(), NoUnwindInfo));
    }

    #[test]
    fn nothing_lies_below_a_cut() {
        assert_eq!(
            merged(NATIVE, Root, "key 250 f f", Truncated),
            ("read key EVAL qsort f f".into(), Truncated)
        );
    }

    #[test]
    fn missing_python_frames_are_marked_and_charged_to_no_caller() {
        for end in [InterpreterInTransition, InterpreterNotKnown] {
            assert_eq!(merged(NATIVE, Root, "garbage", end), ("read EVAL".into(), end));
        }
        assert_eq!(
            merged(NATIVE, Root, "elsewhere 9999", Root),
            ("read EVAL".into(), InterpreterInTransition)
        );
    }

    #[test]
    fn frames_without_anchors_are_paired_from_the_root() {
        let expected = "CALL key CALL qsort outer CALL start";
        assert_eq!(merged("CALL CALL qsort CALL start", Root, "key outer", Root), (expected.into(), Root));
    }

    #[test]
    fn a_greenlet_ends_where_it_began() {
        for (evaluator, managed) in [("EVAL", "run 250"), ("CALL", "run")] {
            let native = format!("greenlet {evaluator} greenlet {evaluator} start");
            assert_eq!(
                merged(&native, Root, managed, Root),
                (format!("greenlet run {evaluator} greenlet"), Root)
            );
        }
    }

    #[test]
    fn only_a_leaf_in_compiled_code_loses_its_line() {
        assert_eq!(merged("jit EVAL start", Root, "a b 250", Root), ("jit a? b EVAL start".into(), Root));
        assert_eq!(
            merged("jit numba EVAL start", Root, "a 350", Root),
            ("jit numba a EVAL start".into(), Root)
        );
        assert_eq!(merged("EVAL jit start", Root, "a b 150", Root), ("a b EVAL jit start".into(), Root));
    }

    #[test]
    fn nuitkas_frames_go_above_its_innermost_native_one() {
        for (native, managed, expected) in [
            ("read nuitka nuitka libc nuitka", "n_a n_b", "read n_a n_b nuitka nuitka libc nuitka"),
            ("read nuitka libc start", "n_a 9999", "read n_a nuitka libc start"),
            ("EVAL lib nuitka EVAL start", "a 150 n_b c 450", "a EVAL lib n_b nuitka c EVAL start"),
            ("CALL lib nuitka CALL start", "a n_b c", "a CALL lib n_b nuitka c CALL start"),
            ("nuitka qsort SORT nuitka start", "n_a n_b", "n_a n_b nuitka SORT nuitka start"),
        ] {
            assert_eq!(merged(native, Root, managed, Root), (expected.into(), Root));
        }
    }

    #[test]
    fn a_probe_without_native_frames_has_all_its_python_frames() {
        assert_eq!(merged("", Root, "a 250 b 400", Root), ("a b".into(), Root));
        assert_eq!(merged("", Root, "a", InterpreterInTransition), (String::new(), InterpreterInTransition));
    }

    #[test]
    fn a_program_without_an_interpreter_is_whole() {
        assert_eq!(merged("f main", Root, "", InterpreterNotKnown), ("f main".into(), Root));
    }
}
