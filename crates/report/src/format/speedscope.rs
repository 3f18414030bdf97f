//! speedscope's JSON, with a profile for each process.

use std::io::{self, Write};

use profiler_proto::v1::Unit;
use serde::Serialize;

use super::json::{Streamed, known};
use crate::dense::{Dense, DenseSet};
use crate::profile::{Profile, StackId};
use crate::texts::TextId;

#[derive(Serialize)]
struct File<'a, Frames> {
    #[serde(rename = "$schema")]
    schema: &'a str,
    exporter: &'a str,
    shared: Shared<Frames>,
    profiles: Vec<Sampled<'a>>,
}

#[derive(Serialize)]
struct Shared<Frames> {
    frames: Frames,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct FrameKey {
    name: TextId,
    file: TextId,
    line: u32,
}

impl Dense for FrameKey {
    fn slot(&self) -> usize {
        self.name.index()
    }
}

#[derive(Serialize)]
struct Frame<'a> {
    name: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    file: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    line: Option<u32>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Sampled<'a> {
    r#type: &'static str,
    name: String,
    unit: &'static str,
    start_value: u64,
    end_value: u64,
    samples: Vec<Stack<'a>>,
    weights: Vec<u64>,
}

/// Its frames are listed only as it is written: all stacks together may be far larger than their tree.
struct Stack<'a> {
    profile: &'a Profile,
    /// By frame.
    numbers: &'a [u32],
    id: StackId,
}

impl Serialize for Stack<'_> {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let frames: Vec<_> = self.profile.leaf_to_root(self.id).collect();
        serializer.collect_seq(frames.iter().rev().map(|frame| self.numbers[frame.0 as usize]))
    }
}

pub fn write(out: &mut impl Write, profile: &Profile, with_lines: bool) -> io::Result<()> {
    let mut frames = DenseSet::default();
    let numbers = profile.frames.iter().map(|frame| {
        let function = profile.functions[frame.function.0 as usize];
        let (file, line) = if with_lines {
            (frame.file.or(function.file), frame.line)
        } else {
            (function.file, function.line)
        };
        frames.insert(FrameKey { name: function.name, file: file.or(function.module), line })
    });
    let numbers: Vec<u32> = numbers.collect();
    let unit = match profile.coverage.unit() {
        Unit::Nanoseconds => "nanoseconds",
        Unit::Bytes => "bytes",
        Unit::Samples | Unit::Count => "none",
    };
    let processes = profile.samples_by(|thread| (&thread.process_name, thread.pid));
    let profiles = processes.map(|((name, pid), mut samples)| {
        samples.sort_by_key(|(thread, ..)| profile.thread(*thread).start_unix_ns);
        let weights: Vec<u64> = samples.iter().map(|(.., weight)| weight.ns).collect();
        let stacks = samples.into_iter().map(|(_, id, _)| Stack { profile, numbers: &numbers, id });
        let name = if pid == 0 { name.clone() } else { format!("{name} (pid {pid})") };
        let name = if profile.coverage.measure.is_empty() {
            name
        } else {
            format!("{name}, {}", crate::Measure::of(&profile.coverage).name)
        };
        let end_value = weights.iter().fold(0u64, |sum, ns| sum.saturating_add(*ns));
        Sampled {
            r#type: "sampled",
            name,
            unit,
            start_value: 0,
            end_value,
            samples: stacks.collect(),
            weights,
        }
    });
    let schema = "https://www.speedscope.app/file-format-schema.json";
    let text = |id| profile.texts.get(id);
    let frame = |&FrameKey { name, file, line }| Frame {
        name: text(name),
        file: known(text(file)),
        line: known(line),
    };
    let shared = Shared { frames: Streamed::of(frames.iter().map(frame)) };
    Ok(serde_json::to_writer(
        out,
        &File { schema, exporter: "profctl", shared, profiles: profiles.collect() },
    )?)
}
