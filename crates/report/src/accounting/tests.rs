use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use profiler_proto::v1::{FrameView, Function, GroupBy, Kind};
use proptest::prelude::*;

use super::*;
use crate::Weight;
use crate::testing::{FlatSample, any_samples, build, profile_of, seeded};

const KEYS: [GroupBy; 7] = [
    GroupBy::Function,
    GroupBy::Line,
    GroupBy::File,
    GroupBy::Module,
    GroupBy::Process,
    GroupBy::Thread,
    GroupBy::Comm,
];
const VIEWS: [FrameView; 3] = [FrameView::Mixed, FrameView::All, FrameView::Managed];

/// The model: a sample is a list of labels, root first.
fn labels(sample: &FlatSample, by: GroupBy, view: FrameView) -> Vec<String> {
    let thread = &sample.thread;
    let shown = |function: &Function| match view {
        FrameView::All => true,
        FrameView::App => unreachable!("it depends on a frame's callers"),
        FrameView::Mixed => !function.plumbing,
        FrameView::Managed => !function.plumbing && [Kind::Python, Kind::Marker].contains(&function.kind()),
    };
    let label = |(function, file, line): &(Function, String, u32)| {
        let file = if file.is_empty() { &function.file } else { file };
        let Function { name, module, kind, .. } = function;
        match by {
            GroupBy::Function => format!("{name}|{module}|{}|{}|{kind}|0|0", function.file, function.line),
            GroupBy::Line => format!("{name}|{module}|{file}|{line}|{kind}|0|0"),
            GroupBy::File if !file.is_empty() => format!("{file}|||0|0|0|0"),
            _ if function.kind() == Kind::Marker => format!("{name}|||0|0|0|0"),
            GroupBy::File => format!("[no source: {module}]|||0|0|0|0"),
            _ => format!("{module}|||0|0|0|0"),
        }
    };
    match by {
        GroupBy::Process => vec![format!("{}|||0|0|{}|0", thread.process_name, thread.pid)],
        GroupBy::Thread => vec![format!("{}|||0|0|{}|{}", thread.name, thread.pid, thread.tid)],
        GroupBy::Comm => vec![format!("{}|||0|0|0|0", thread.process_name)],
        _ => sample.stack.iter().filter(|frame| shown(&frame.0)).map(label).collect(),
    }
}

fn naive(samples: &[FlatSample], by: GroupBy, view: FrameView) -> BTreeMap<String, [u64; 9]> {
    let mut rows = BTreeMap::<String, [u64; 9]>::new();
    for sample in samples {
        let labels = labels(sample, by, view);
        let Weight { samples, ns } = sample.weight;
        for label in labels.iter().collect::<BTreeSet<_>>() {
            let times = labels.iter().filter(|other| *other == label).count() as u64;
            let leaf = u64::from(labels.last() == Some(label));
            let counts = [leaf, 1, u64::from(times > 1), times].map(|factor| [factor * samples, factor * ns]);
            let row = rows.entry(label.clone()).or_default();
            row.iter_mut().zip(counts.concat()).for_each(|(sum, count)| *sum += count);
            row[8] = row[8].max(times);
        }
    }
    rows
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn agrees_with_a_naive_model(samples in any_samples()) {
        for view in VIEWS {
            let profile = build(&samples).view(view);
            for by in KEYS {
                let table = table(&profile, by, SortBy::Self_);
                let rows: BTreeMap<_, _> = (table.rows.iter())
                    .filter(|row| !["[no frames]", "[runtime]", "[no managed frames]"].contains(&row.name.as_str()))
                    .map(|r| (
                        format!("{}|{}|{}|{}|{}|{}|{}", r.name, r.module, r.file, r.line, r.kind, r.pid, r.tid),
                        [r.self_samples, r.self_ns, r.cumul_samples, r.cumul_ns, r.recursive_samples, r.recursive_ns,
                         r.frames, r.frames_ns, r.max_depth.into()],
                    ))
                    .collect();
                prop_assert_eq!(rows, naive(&samples, by, view));
                prop_assert_eq!(table.total_ns, samples.iter().map(|sample| sample.weight.ns).sum::<u64>());
                prop_assert_eq!(table.rows.iter().map(|row| row.self_ns).sum::<u64>(), table.total_ns);
                prop_assert!(table.rows.iter().all(|row| row.cumul_ns <= table.total_ns));
                prop_assert!(table.rows.is_sorted_by_key(|row| Reverse(row.self_ns)));
            }
        }
    }

    #[test]
    fn merging_equals_recording_together(first in any_samples(), second in any_samples()) {
        let mut merged = build(&first);
        merged.merge(&build(&second));
        let together = build(&[first, second].concat());
        for by in KEYS {
            prop_assert_eq!(table(&merged, by, SortBy::Cumul), table(&together, by, SortBy::Cumul));
        }
    }
}

#[test]
fn mutual_recursion_counts_once_for_each_sample() {
    let table = table(&profile_of(&[(1, "a b a b a", 3), (1, "a b", 1)]), GroupBy::Function, SortBy::Name);
    let counts: Vec<_> = table
        .rows
        .iter()
        .map(|row| (row.self_samples, row.cumul_samples, row.recursive_samples, row.frames))
        .collect();
    assert_eq!(counts, [(3, 4, 3, 10), (1, 4, 3, 7)]);
}

#[test]
fn depth_needs_no_call_stack() {
    let table = table(&profile_of(&[(1, &"f ".repeat(200_000), 2)]), GroupBy::Function, SortBy::Self_);
    assert_eq!((table.rows[0].cumul_samples, table.rows[0].frames), (2, 400_000));
}
