//! Nuitka. Its functions link frames of their own into the thread's chain, which give their names and lines even in a
//! stripped binary. What is left is to find their place among the native frames, which are all hidden.

use object::{Object, ObjectSection};
use profiler_common::record::PythonEntry;
use profiler_common::walk::WalkEnd;
use profiler_model::runtime::{Place, Role, WalkedFrame};

use super::merge::{self, Entry, in_interpreter, runs};
use crate::binary::Elf;

/// The names of two types that every binary of Nuitka's defines.
const MARKS: [&[u8]; 2] = [b"compiled_frame\0", b"compiled_cell\0"];

pub(super) fn is_marked(elf: &Elf) -> bool {
    let strings = elf.section_by_name(".rodata").and_then(|section| section.data().ok()).unwrap_or_default();
    MARKS.iter().all(|mark| memchr::memmem::find(strings, mark).is_some())
}

pub(super) fn is_compiled(entry: &PythonEntry) -> bool {
    entry.anchor().is_none()
        && matches!(entry.place(), Place::Code(_, Some(at)) if PythonEntry::compiled_line(at).is_some())
}

/// As [`merge::merge`], for entries among which some are compiled. Those come first in their run, and get an anchor in
/// the innermost of Nuitka's native frames above the run's evaluator.
pub(super) fn merge(
    (native, native_end): (&[WalkedFrame], WalkEnd),
    (entries, entries_end): (&[PythonEntry], WalkEnd),
    out: &mut Vec<WalkedFrame>,
) -> WalkEnd {
    let (mut kept, mut anchored, mut rest) = (Vec::with_capacity(native.len()), Vec::new(), native);
    for run in runs(entries) {
        let anchor = run.last().and_then(Entry::anchor);
        let holds_anchor =
            |pair: &[WalkedFrame]| anchor.is_some_and(|anchor| (pair[0].sp..pair[1].sp).contains(&anchor));
        // A program's entry point lies in Nuitka's binary too.
        let evaluator = rest.windows(2).position(holds_anchor).unwrap_or(rest.len().saturating_sub(1));
        let (compiled, interpreted) =
            run.split_at(run.iter().rposition(is_compiled).map_or(0, |last| last + 1));
        let above;
        (above, rest) = rest.split_at(evaluator);
        let is_nuitkas = |frame: &WalkedFrame| frame.role == Role::Compiled;
        let innermost = above.iter().position(is_nuitkas).or_else(|| above.iter().rposition(in_interpreter));
        anchored.extend(compiled);
        if let Some(innermost) = innermost.filter(|_| !compiled.is_empty()) {
            anchored.push(PythonEntry::new_anchor(above[innermost].sp));
            // Nothing tells between which two of the functions another library's frames belong.
            let outermost = above.iter().rposition(is_nuitkas).filter(|_| compiled.len() > 1);
            let (between, beyond) = above[innermost + 1..].split_at(outermost.map_or(0, |at| at - innermost));
            kept.extend(&above[..innermost]);
            kept.push(WalkedFrame { role: Role::Compiled, ..above[innermost] });
            kept.extend(between.iter().filter(|frame| in_interpreter(frame)).chain(beyond));
        } else {
            kept.extend(above);
        }
        anchored.extend(interpreted);
    }
    kept.extend(rest);
    merge::merge((&kept, native_end), (&anchored, entries_end), out)
}
