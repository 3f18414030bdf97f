//! Merges native and Python frames into one stack, by where on the C stack each evaluator lies.

use std::iter::{once, repeat, repeat_n};

use profiler_common::walk::WalkEnd;

#[derive(Clone, Copy)]
pub(super) enum Managed<T> {
    Frame(T),
    /// A stack address inside the native frame that runs the frames since the last anchor.
    Anchor(u64),
}

#[derive(Clone, Copy)]
pub(super) struct Native<T> {
    pub(super) frame: T,
    /// What it is shown as when it runs Python frames. The evaluator's own line and inlined calls come
    /// after those frames, not before, and would make a new copy of the stack for each of its instructions.
    pub(super) as_evaluator: T,
    pub(super) sp: u64,
    pub(super) role: Role,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Role {
    Other,
    Interpreter,
    /// An evaluator that runs one Python frame, as up to 3.10.
    PerCallEvaluator,
    Greenlet,
    /// Code without a file.
    Generated,
}

impl<T: Clone> Managed<T> {
    pub(super) fn frame(&self) -> Option<T> {
        match self {
            Self::Frame(frame) => Some(frame.clone()),
            Self::Anchor(_) => None,
        }
    }

    pub(super) fn anchor(&self) -> Option<u64> {
        match self {
            Self::Frame(_) => None,
            Self::Anchor(address) => Some(*address),
        }
    }
}

impl<T> Native<T> {
    fn in_interpreter(&self) -> bool {
        matches!(self.role, Role::Interpreter | Role::PerCallEvaluator)
    }
}

/// Pairs frames that have no anchors with evaluators. The innermost evaluator may have no frame yet,
/// so if both stacks are whole they are paired from the root.
pub(super) fn anchor_each_call<T: Clone>(
    native: &[Native<T>],
    frames: &[Managed<T>],
    both_whole: bool,
) -> impl Iterator<Item = Managed<T>> {
    let evaluators = native.iter().filter(|native| native.role == Role::PerCallEvaluator);
    let count = if both_whole { evaluators.clone().count() } else { frames.len() };
    let anchors =
        evaluators.skip(count.saturating_sub(frames.len())).map(|native| Some(Managed::Anchor(native.sp)));
    let anchors = repeat_n(None, frames.len().saturating_sub(count)).chain(anchors).chain(repeat(None));
    frames.iter().zip(anchors).flat_map(|(frame, anchor)| once(frame.clone()).chain(anchor))
}

/// The native frame at which the running greenlet began. What lies beyond it is another greenlet's.
pub(super) fn greenlet_root<T: Clone>(
    native: &[Native<T>],
    managed: &[Managed<T>],
    has_anchors: bool,
) -> Option<usize> {
    let outermost =
        managed.windows(2).rev().find_map(|pair| pair[1].anchor().filter(|_| pair[0].anchor().is_none()));
    let mut evaluators = 0;
    native.iter().position(|frame| {
        evaluators += usize::from(frame.role == Role::PerCallEvaluator);
        let is_past_python = if has_anchors {
            outermost.is_none_or(|anchor| anchor < frame.sp)
        } else {
            evaluators >= managed.len()
        };
        frame.role == Role::Greenlet && is_past_python
    })
}

/// Appends the frames to `out`. All lists run from the leaf. Returns how the whole ends.
pub(super) fn merge<T: Clone>(
    (native, native_end): (&[Native<T>], WalkEnd),
    (managed, managed_end): (&[Managed<T>], WalkEnd),
    out: &mut Vec<T>,
) -> WalkEnd {
    let leaf = out.len();
    let interpreted = native.iter().any(|native| native.in_interpreter());
    let end = match managed_end {
        WalkEnd::Root | WalkEnd::Truncated => interleave((native, native_end), (managed, managed_end), out),
        // No Python function is running, or the interpreter's own frames would be here.
        _ if !interpreted && (native_end == WalkEnd::Root || managed_end == WalkEnd::InterpreterNotKnown) => {
            interleave((native, native_end), (&[], WalkEnd::Root), out)
        }
        _ => managed_end,
    };
    if matches!(end, WalkEnd::InterpreterInTransition | WalkEnd::InterpreterNotKnown) {
        // Keep only what certainly lies above the missing frames. Native callers below them would
        // be charged with their time.
        let called = native.iter().take_while(|native| !native.in_interpreter()).count();
        let innermost = native[called..].iter().take_while(|native| native.in_interpreter()).count();
        out.truncate(leaf);
        out.extend(native[..called + innermost].iter().map(|native| native.frame.clone()));
    }
    end
}

fn interleave<T: Clone>(
    (native, native_end): (&[Native<T>], WalkEnd),
    (managed, managed_end): (&[Managed<T>], WalkEnd),
    out: &mut Vec<T>,
) -> WalkEnd {
    let mut runs = managed.split_inclusive(|entry| matches!(entry, Managed::Anchor(_))).peekable();
    let append = |run: &[Managed<T>], out: &mut Vec<T>| out.extend(run.iter().filter_map(Managed::frame));
    for (index, frame) in native.iter().enumerate() {
        // An evaluator that has no frame yet, or an anchor that was never on the stack.
        while runs.next_if(|run| matches!(run, [Managed::Anchor(_)])).is_some() {}
        let extent = frame.sp..native.get(index + 1).map_or(frame.sp, |caller| caller.sp);
        match runs.peek().and_then(|run| run.last()) {
            Some(Managed::Anchor(anchor)) if extent.contains(anchor) => {
                runs.next().into_iter().for_each(|run| append(run, out));
                out.push(frame.as_evaluator.clone());
                continue;
            }
            // The walk was cut in this run, so it has no anchor, and its callers are unknown.
            Some(Managed::Frame(_)) if frame.in_interpreter() => break,
            None if managed_end == WalkEnd::Truncated => break,
            _ => {}
        }
        out.push(frame.frame.clone());
    }
    let placed = out.len();
    runs.for_each(|run| append(run, out));
    match (native_end, managed_end) {
        (_, WalkEnd::Truncated) => WalkEnd::Truncated,
        // A whole native stack has no evaluator for these frames: the thread is switching stacks.
        (WalkEnd::Root, _) if out.len() > placed => WalkEnd::InterpreterInTransition,
        _ => native_end,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn role(frame: &str) -> Role {
        match frame {
            "CALL" => Role::PerCallEvaluator,
            "greenlet" => Role::Greenlet,
            _ if frame == frame.to_uppercase() => Role::Interpreter,
            _ => Role::Other,
        }
    }

    /// Native frames are 100 bytes each from address 100, and capitals are the interpreter's.
    /// Among managed entries, numbers are anchors.
    fn merged(native: &str, native_end: WalkEnd, managed: &str, managed_end: WalkEnd) -> (String, WalkEnd) {
        let native: Vec<_> = (native.split_whitespace().zip(1..))
            .map(|(frame, index)| Native { frame, as_evaluator: frame, sp: index * 100, role: role(frame) })
            .collect();
        let managed: Vec<_> = managed
            .split_whitespace()
            .map(|entry| entry.parse().map_or(Managed::Frame(entry), Managed::Anchor))
            .collect();
        let has_anchors = native.iter().all(|frame| frame.role != Role::PerCallEvaluator);
        let native =
            &native[..greenlet_root(&native, &managed, has_anchors).map_or(native.len(), |root| root + 1)];
        let managed = if has_anchors { managed } else { anchor_each_call(native, &managed, true).collect() };
        let mut out = Vec::new();
        let end = merge((native, native_end), (&managed, managed_end), &mut out);
        (out.join(" "), end)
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
        assert_eq!(merged("jit", NoUnwindInfo, "a 250 b 400", Root), ("jit a b".into(), NoUnwindInfo));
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
    fn a_program_without_an_interpreter_is_whole() {
        assert_eq!(merged("f main", Root, "", InterpreterNotKnown), ("f main".into(), Root));
    }
}
