//! Callgrind's format, for KCachegrind and `callgrind_annotate`.
//!
//! Readers add up the calls into a function to get its inclusive cost. So a sample is charged only to the
//! outermost of a function's calls, and every stack gets a root that nothing calls.

use std::collections::BTreeMap;
use std::io::{self, Write};

use profiler_proto::v1::{Function, Thread};

use super::names::by_file_and_name;
use crate::Measure;
use crate::accounting::{Visit, visit};
use crate::profile::{FrameId, Profile, Set, Weight};

const HEADER: &str = "# callgrind format
version: 1
creator: profctl
desc: Calls: not counted. Each is given as 1, since a reader takes the cost of 0 calls for the caller's own.
positions: line";

/// A name is written once, and then only its number.
#[derive(Default)]
struct Numbered<'a>(Set<&'a str>);

impl<'a> Numbered<'a> {
    fn name(&mut self, name: &'a str) -> String {
        match self.0.insert_full(if name.trim().is_empty() { "???" } else { name }) {
            (index, true) => format!("({}) {}", index + 1, self.0[index]),
            (index, false) => format!("({})", index + 1),
        }
    }
}

pub fn write(out: &mut impl Write, profile: &Profile) -> io::Result<()> {
    let root = |thread: &Thread| {
        let name = if thread.process_name.is_empty() { "all" } else { &thread.process_name };
        Thread { process_name: format!("[{}]", crate::text::printable(name)), ..Thread::default() }
    };
    let profile = &profile.rewritten(by_file_and_name, root).under_processes();
    // `callgrind_annotate` would make two functions of one with lines in two files.
    let place = |id: FrameId| {
        let frame = profile.frame(id);
        (frame.function.0, if frame.file.is_empty() { frame.line } else { 0 })
    };
    // By function, line and callee.
    let mut costs = BTreeMap::<((u32, u32), Option<u32>), Weight>::new();
    visit(
        profile,
        |_, frame| place(frame).0 as usize,
        |Visit { stack, key, depth, at_leaf, below }| {
            let mut frames = profile.leaf_to_root(stack).map(place);
            if let Some(leaf) = frames.next().filter(|_| at_leaf != Weight::default()) {
                *costs.entry((leaf, None)).or_default() += at_leaf;
            }
            if let Some(caller) = frames.next() {
                *costs.entry((caller, Some(key as u32))).or_default() +=
                    if depth == 1 { below } else { Weight::default() };
            }
        },
    );

    let (measure, total) = (Measure::of(&profile.coverage), profile.total());
    writeln!(out, "{HEADER}\nevent: Weight : {}, in {}", measure.name, measure.unit_name())?;
    writeln!(out, "events: Weight Samples\nsummary: {} {}", total.ns, total.samples)?;
    let (mut files, mut names, mut current) = (Numbered::default(), Numbered::default(), None);
    let mut name = |keys: [&str; 2], id: u32| {
        let Function { file, name, .. } = &profile.functions[id as usize];
        format!("{}={}\n{}={}", keys[0], files.name(file), keys[1], names.name(name))
    };
    for (((function, line), callee), weight) in costs {
        if current.replace(function) != Some(function) {
            writeln!(out, "\n{}", name(["fl", "fn"], function))?;
        }
        if let Some(callee) = callee {
            writeln!(out, "{}\ncalls=1 0", name(["cfi", "cfn"], callee))?;
        }
        writeln!(out, "{line} {} {}", weight.ns, weight.samples)?;
    }
    Ok(())
}
