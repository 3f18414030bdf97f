//! Callgrind's format, for KCachegrind and `callgrind_annotate`.
//!
//! Readers add up the calls into a function to get its inclusive cost. So a sample is charged only to the
//! outermost of a function's calls, and every stack gets a root that nothing calls.

use std::io::{self, Write};

use profiler_proto::v1::Thread;

use super::names::by_file_and_name;
use crate::Measure;
use crate::accounting::{StackKeys, Visit};
use crate::profile::{FrameId, Profile, Weight};
use crate::texts::{TextId, Texts};

const HEADER: &str = "# callgrind format
version: 1
creator: profctl
desc: Calls: not counted. Each is given as 1, since a reader takes the cost of 0 calls for the caller's own.
positions: line";

/// A name is written once, and then only its number.
struct Numbered<'a> {
    texts: &'a Texts,
    /// What stands for a blank name.
    unknown: TextId,
    /// By text. Zero until it has been written.
    numbers: Vec<u32>,
    last: u32,
}

impl Numbered<'_> {
    fn write(&mut self, out: &mut impl Write, key: &str, name: TextId) -> io::Result<()> {
        let name = if self.texts.get(name).trim().is_empty() { self.unknown } else { name };
        match self.numbers[name.index()] {
            0 => {
                self.last += 1;
                self.numbers[name.index()] = self.last;
                writeln!(out, "{key}=({}) {}", self.last, self.texts.get(name))
            }
            number => writeln!(out, "{key}=({number})"),
        }
    }
}

pub fn write(out: &mut impl Write, profile: Profile) -> io::Result<()> {
    let root = |thread: &Thread| {
        let name = if thread.process_name.is_empty() { "all" } else { &thread.process_name };
        Thread { process_name: format!("[{}]", crate::text::printable(name)), ..Thread::default() }
    };
    let mut profile = profile.with_functions(by_file_and_name).with_threads(root).under_processes();
    let (unknown, profile) = (profile.add_text("???"), &profile);
    // `callgrind_annotate` would make two functions of one with lines in two files.
    let place = |id: FrameId| {
        let frame = profile.frames[id.0 as usize];
        (frame.function.0, if frame.file == TextId::EMPTY { frame.line } else { 0 })
    };
    // By function, line and callee.
    let mut costs = Vec::<(((u32, u32), Option<u32>), Weight)>::new();
    StackKeys::of(profile, |_, frame| place(frame).0).visit(
        profile,
        |Visit { stack, key, depth, at_leaf, below }| {
            let mut frames = profile.leaf_to_root(stack).map(place);
            if let Some(leaf) = frames.next().filter(|_| at_leaf != Weight::default()) {
                costs.push(((leaf, None), at_leaf));
            }
            if let Some(caller) = frames.next() {
                costs.push(((caller, Some(key as u32)), if depth == 1 { below } else { Weight::default() }));
            }
        },
    );
    costs.sort_unstable_by_key(|(key, _)| *key);

    let (measure, total) = (Measure::of(&profile.coverage), profile.total());
    writeln!(out, "{HEADER}\nevent: Weight : {}, in {}", measure.name, measure.unit_name())?;
    writeln!(out, "events: Weight Samples\nsummary: {} {}", total.ns, total.samples)?;
    let texts = &profile.texts;
    let [mut files, mut names] =
        [(); 2].map(|()| Numbered { texts, unknown, numbers: vec![0; texts.len()], last: 0 });
    let mut write_name = |out: &mut _, keys: [&str; 2], id: u32| {
        let function = profile.functions[id as usize];
        files.write(out, keys[0], function.file).and_then(|()| names.write(out, keys[1], function.name))
    };
    let mut current = None;
    for alike in costs.chunk_by(|a, b| a.0 == b.0) {
        let (((function, line), callee), mut weight) = (alike[0].0, Weight::default());
        alike.iter().for_each(|(_, part)| weight += *part);
        if current.replace(function) != Some(function) {
            writeln!(out)?;
            write_name(&mut *out, ["fl", "fn"], function)?;
        }
        if let Some(callee) = callee {
            write_name(&mut *out, ["cfi", "cfn"], callee)?;
            writeln!(out, "calls=1 0")?;
        }
        writeln!(out, "{line} {} {}", weight.ns, weight.samples)?;
    }
    Ok(())
}
