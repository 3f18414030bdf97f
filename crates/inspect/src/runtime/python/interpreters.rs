//! The order of a thread's frames, where it has entered one interpreter from another.

use std::borrow::Cow;

use profiler_common::record::PythonEntry;
use profiler_common::walk::WalkEnd;
use profiler_model::runtime::{Role, WalkedFrame};

use crate::runtime::merge::{Entry, count_evaluated};

fn is_end(entry: &PythonEntry) -> bool {
    [PythonEntry::END_OF_FIRST_INTERPRETER, PythonEntry::END_OF_INTERPRETER].contains(entry)
}

/// Up to 3.11 a thread may borrow another's state, so frames that this thread's native stack has no room for are left out.
pub(super) fn from_innermost<'a>(
    entries: &'a [PythonEntry],
    (native, native_end): (&[WalkedFrame], WalkEnd),
    has_anchors: bool,
) -> Cow<'a, [PythonEntry]> {
    let Some(first_end) = entries.iter().position(is_end) else { return entries.into() };
    let has_frames = |chain: &&[PythonEntry]| chain.iter().any(|entry| entry.anchor().is_none());
    let mut chains: Vec<&[PythonEntry]> = entries.split(is_end).filter(has_frames).collect();
    let root = native.last().filter(|_| native_end == WalkEnd::Root);
    if has_anchors {
        let anchor = |chain: &[PythonEntry]| {
            chain
                .iter()
                .skip_while(|entry| entry.anchor().is_some())
                .find_map(Entry::anchor)
                .unwrap_or(u64::MAX)
        };
        let is_on_stack = |anchor| root.is_none_or(|root| (native[0].sp..root.sp).contains(&anchor));
        let mut index = 0..;
        chains.retain(|chain| index.next() == Some(0) || is_on_stack(anchor(chain)));
        chains.sort_by_key(|chain| anchor(chain));
    } else {
        let evaluators = native.iter().filter(|frame| frame.role == Role::PerCallEvaluator).count();
        if root.is_some() && chains.iter().map(|chain| count_evaluated(chain)).sum::<usize>() > evaluators {
            chains.truncate(1);
        }
        // The lists have the newest interpreter first.
        if entries[first_end] == PythonEntry::END_OF_FIRST_INTERPRETER && !chains.is_empty() {
            chains.rotate_left(1);
        }
    }
    chains.concat().into()
}
