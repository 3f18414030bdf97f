use std::io::{self, Write};

use flate2::Compression;
use flate2::write::GzEncoder;
use profiler_proto::pprof::{self, Function, Label, Line, Location, Mapping, Sample, ValueType};
use profiler_proto::v1::Unit;
use prost::Message;

use super::{COMM, FORMAT_VERSION, PID, PROCESS, THREAD, TID};
use crate::profile::{Profile, Set};
use crate::text::total;

#[derive(Default)]
struct Strings<'a>(Set<&'a str>);

impl<'a> Strings<'a> {
    fn id(&mut self, text: &'a str) -> i64 {
        self.0.insert_full(text).0 as i64
    }
}

pub fn write(out: &mut impl Write, profile: &Profile) -> io::Result<()> {
    let coverage = &profile.coverage;
    let comment = format!("{} samples lost, {} incomplete", total(&coverage.lost), profile.incomplete());
    let mut strings = Strings::default();
    strings.id("");
    let name = if coverage.measure.is_empty() { "cpu" } else { &coverage.measure };
    let (name, unit) = match coverage.unit() {
        Unit::Nanoseconds => (name, "nanoseconds"),
        Unit::Samples => ("weight", "count"),
        Unit::Bytes => (name, "bytes"),
        Unit::Count => (name, "count"),
    };
    let weight = ValueType { r#type: strings.id(name), unit: strings.id(unit) };
    let mut file = pprof::Profile {
        format_version: FORMAT_VERSION,
        coverage: Some(coverage.clone()),
        sample_types: vec![ValueType { r#type: strings.id("samples"), unit: strings.id("count") }, weight],
        start_unix_ns: coverage.start_unix_ns,
        duration_ns: coverage.end_unix_ns.saturating_sub(coverage.start_unix_ns),
        period_type: Some(weight),
        period: coverage.period_ns as i64,
        comments: vec![strings.id(&comment)],
        ..pprof::Profile::default()
    };
    add_locations(&mut file, profile, &mut strings);

    // Protobuf messages concatenate, so the samples go out one at a time rather than pile up in memory.
    let mut out = GzEncoder::new(out, Compression::default());
    for ((thread, stack), weight) in &profile.samples {
        let thread = profile.thread(*thread);
        let mut sample = Sample {
            locations: profile.leaf_to_root(*stack).map(|frame| u64::from(frame.0) + 1).collect(),
            values: vec![weight.samples as i64, weight.ns as i64],
            start_unix_ns: thread.start_unix_ns,
            end_unix_ns: thread.end_unix_ns,
            labels: vec![
                Label { key: strings.id(PID), number: thread.pid.into(), text: 0 },
                Label { key: strings.id(TID), number: thread.tid.into(), text: 0 },
                Label { key: strings.id(PROCESS), text: strings.id(&thread.process_name), number: 0 },
                Label { key: strings.id(COMM), text: strings.id(&thread.comm), number: 0 },
                Label { key: strings.id(THREAD), text: strings.id(&thread.name), number: 0 },
            ],
        };
        for (key, value) in &thread.labels {
            sample.labels.push(Label { key: strings.id(key), text: strings.id(value), number: 0 });
        }
        out.write_all(
            &pprof::Profile { samples: vec![sample], ..pprof::Profile::default() }.encode_to_vec(),
        )?;
    }
    file.strings = strings.0.into_iter().map(Vec::from).collect();
    out.write_all(&file.encode_to_vec())?;
    out.finish().map(drop)
}

/// A location for each frame, in order, and a mapping for each module.
fn add_locations<'a>(file: &mut pprof::Profile, profile: &'a Profile, strings: &mut Strings<'a>) {
    let mut modules = Set::default();
    let mut functions = Set::default();
    for (frame, id) in profile.frames.iter().zip(1..) {
        let function = profile.function(frame.function);
        let mapping = modules.insert_full(strings.id(&function.module)).0 as u64 + 1;
        let (index, _) = functions.insert_full(Function {
            id: 0,
            name: strings.id(&function.name),
            file: strings.id(profile.file_of(frame)),
            start_line: function.line.into(),
            kind: function.kind,
            plumbing: function.plumbing,
            home_file: strings.id(&function.file),
        });
        let lines = vec![Line { function: index as u64 + 1, line: frame.line.into() }];
        file.locations.push(Location { id, mapping, address: 0, lines });
    }
    file.functions =
        functions.into_iter().zip(1..).map(|(function, id)| Function { id, ..function }).collect();
    // The flags tell pprof not to look for the binaries.
    let mapping = Mapping {
        has_functions: true,
        has_files: true,
        has_lines: true,
        has_inlined_frames: true,
        ..Mapping::default()
    };
    file.mappings = modules.into_iter().zip(1..).map(|(file, id)| Mapping { id, file, ..mapping }).collect();
}
