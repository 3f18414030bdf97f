use std::cmp::Reverse;
use std::io::{self, Write};

use profiler_proto::v1::Kind;

use crate::profile::{Frame, Map, Profile, Set};
use crate::text::{place, printable};

/// Writes the `limit` heaviest stacks, heaviest first.
pub fn write(out: &mut impl Write, profile: &Profile, with_lines: bool, limit: usize) -> io::Result<()> {
    let mut labels = Set::<String>::default();
    // The format has no escape for its separator.
    let mut intern = |label: &str| labels.insert_full(printable(label).replace(';', ":")).0;
    let frame_labels: Vec<usize> =
        profile.frames.iter().map(|frame| intern(&label(profile, frame, with_lines))).collect();
    let process_labels: Vec<usize> = profile.threads().map(|thread| intern(&thread.process_name)).collect();

    // A second tree, in which the stacks that print alike are one.
    let mut nodes = Set::<(Option<usize>, usize)>::default();
    let mut node_of = vec![None; profile.stack_count()];
    for (stack, caller, frame) in profile.stacks() {
        node_of[stack.index()] =
            Some(nodes.insert_full((node_of[caller.index()], frame_labels[frame.0 as usize])).0);
    }
    let mut lines = Map::<(usize, Option<usize>), u64>::default();
    for ((thread, stack), weight) in &profile.samples {
        let ns = lines.entry((process_labels[thread.0 as usize], node_of[stack.index()])).or_default();
        *ns = ns.saturating_add(weight.ns);
    }
    lines.sort_by_key(|_, ns| Reverse(*ns));

    let period_ns = profile.coverage.period_ns.max(1);
    for ((process, leaf), ns) in lines.into_iter().take(limit) {
        let path: Vec<usize> = std::iter::successors(leaf, |node| nodes[*node].0).collect();
        // Another tool's profile may name no process.
        let process = Some(process).filter(|process| !labels[*process].is_empty());
        for (index, label) in
            process.into_iter().chain(path.into_iter().rev().map(|node| nodes[node].1)).enumerate()
        {
            write!(out, "{}{}", if index == 0 { "" } else { ";" }, labels[label])?;
        }
        writeln!(out, " {}", ns.saturating_add(period_ns / 2) / period_ns)?;
    }
    Ok(())
}

fn label(profile: &Profile, frame: &Frame, with_lines: bool) -> String {
    let (function, file) = (profile.function(frame.function), profile.file_of(frame));
    let suffix = if function.kind() == Kind::Kernel { "_[k]" } else { "" };
    if with_lines && !file.is_empty() {
        format!("{} ({}){suffix}", function.name, place(file, frame.line))
    } else {
        format!("{}{suffix}", function.name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::profile_of;

    fn folded(with_lines: bool) -> String {
        let mut out = Vec::new();
        let profile = profile_of(&[(1, "main a;b\n", 1), (3, "main a;b\n", 2), (2, "main", 2)]);
        write(&mut out, &profile, with_lines, usize::MAX).unwrap();
        String::from_utf8(out).unwrap()
    }

    #[test]
    fn equal_lines_merge_and_names_cannot_break_them() {
        assert_eq!(folded(false), "p1;main;a:b\\n 3\np0;main 2\n");
        assert_eq!(folded(true), "p1;main (app.py:2);a:b\\n (app.py:2) 3\np0;main (app.py:2) 2\n");
    }
}
