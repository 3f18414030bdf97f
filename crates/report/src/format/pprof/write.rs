use std::io::{self, Write};

use flate2::Compression;
use flate2::write::GzEncoder;
use foldhash::HashMap;
use profiler_proto::pprof::{self, Function, Label, Line, Location, Mapping, Sample, ValueType};
use profiler_proto::v1::{Thread, Unit};
use prost::Message;
use prost::encoding::{WireType, encode_key, encode_varint, message};

use super::{COMM, FORMAT_VERSION, FUNCTIONS, LOCATIONS, PID, PROCESS, SAMPLES, STRINGS, THREAD, TID};
use crate::dense::{Dense, DenseSet};
use crate::profile::{Profile, Set};
use crate::symbols::PackedFunction;
use crate::text::total;
use crate::texts::{TextId, Texts};

/// How much is gathered for each call of the compressor.
const PIECE_BYTES: usize = 64 << 10;

/// The file's strings, in the order of their first use.
struct Strings<'a> {
    texts: &'a Texts,
    /// By text, its index plus one, or zero.
    indexes: Vec<u32>,
    /// Those that the profile's texts lack.
    others: HashMap<&'a str, i64>,
    all: Vec<&'a str>,
}

impl<'a> Strings<'a> {
    fn of_text(&mut self, id: TextId) -> i64 {
        if self.indexes[id.index()] == 0 {
            self.all.push(self.texts.get(id));
            self.indexes[id.index()] = self.all.len() as u32;
        }
        i64::from(self.indexes[id.index()] - 1)
    }

    fn id(&mut self, text: &'a str) -> i64 {
        if let Some(id) = self.texts.find(text) {
            return self.of_text(id);
        }
        *self.others.entry(text).or_insert_with(|| {
            self.all.push(text);
            self.all.len() as i64 - 1
        })
    }
}

/// Protobuf's messages concatenate, so fields go out one at a time rather than pile up in memory.
struct Fields<Out: Write> {
    out: GzEncoder<Out>,
    piece: Vec<u8>,
}

impl<Out: Write> Fields<Out> {
    fn add(&mut self, encode: impl FnOnce(&mut Vec<u8>)) -> io::Result<()> {
        encode(&mut self.piece);
        if self.piece.len() >= PIECE_BYTES {
            self.out.write_all(&self.piece)?;
            self.piece.clear();
        }
        Ok(())
    }

    fn add_message(&mut self, number: u32, value: &impl Message) -> io::Result<()> {
        self.add(|piece| message::encode(number, value, piece))
    }

    fn add_all(&mut self, fields: pprof::Profile) -> io::Result<()> {
        self.add(|piece| piece.extend(fields.encode_to_vec()))
    }

    fn add_string(&mut self, text: &str) -> io::Result<()> {
        self.add(|piece| {
            encode_key(STRINGS, WireType::LengthDelimited, piece);
            encode_varint(text.len() as u64, piece);
            piece.extend(text.as_bytes());
        })
    }

    fn finish(mut self) -> io::Result<()> {
        self.out.write_all(&self.piece)?;
        self.out.finish().map(drop)
    }
}

pub fn write(out: &mut impl Write, profile: &Profile) -> io::Result<()> {
    let coverage = &profile.coverage;
    let comment = format!("{} samples lost, {} incomplete", total(&coverage.lost), profile.incomplete());
    let texts = &*profile.texts;
    let mut strings =
        Strings { texts, indexes: vec![0; texts.len()], others: HashMap::default(), all: Vec::new() };
    strings.id("");
    let name = if coverage.measure.is_empty() { "cpu" } else { &coverage.measure };
    let (name, unit) = match coverage.unit() {
        Unit::Nanoseconds => (name, "nanoseconds"),
        Unit::Samples => ("weight", "count"),
        Unit::Bytes => (name, "bytes"),
        Unit::Count => (name, "count"),
    };
    let weight = ValueType { r#type: strings.id(name), unit: strings.id(unit) };
    let sample_types = vec![ValueType { r#type: strings.id("samples"), unit: strings.id("count") }, weight];
    let comments = vec![strings.id(&comment)];
    let locations = Locations::of(profile, &mut strings);

    let mut fields = Fields { out: GzEncoder::new(out, Compression::default()), piece: Vec::new() };
    let (mut sample, mut labels_by_thread) = (Sample::default(), vec![None; profile.threads.len()]);
    for (id, stack, weight) in profile.samples() {
        let thread = profile.thread(id);
        sample.clear();
        sample.locations.extend(profile.leaf_to_root(stack).map(|frame| u64::from(frame.0) + 1));
        sample.values.extend([weight.samples as i64, weight.ns as i64]);
        sample
            .labels
            .clone_from(labels_by_thread[id.0 as usize].get_or_insert_with(|| labels(thread, &mut strings)));
        (sample.start_unix_ns, sample.end_unix_ns) = (thread.start_unix_ns, thread.end_unix_ns);
        fields.add_message(SAMPLES, &sample)?;
    }
    fields.add_all(pprof::Profile {
        sample_types,
        mappings: locations.mappings(&mut strings),
        ..pprof::Profile::default()
    })?;
    locations.write(profile, &mut strings, &mut fields)?;
    strings.all.iter().try_for_each(|text| fields.add_string(text))?;
    fields.add_all(pprof::Profile {
        format_version: FORMAT_VERSION,
        coverage: Some(coverage.clone()),
        start_unix_ns: coverage.start_unix_ns,
        duration_ns: coverage.end_unix_ns.saturating_sub(coverage.start_unix_ns),
        period_type: Some(weight),
        period: coverage.period_ns as i64,
        comments,
        ..pprof::Profile::default()
    })?;
    fields.finish()
}

fn labels<'a>(thread: &'a Thread, strings: &mut Strings<'a>) -> Vec<Label> {
    let ids = [(PID, thread.pid), (TID, thread.tid)];
    let ids = ids.map(|(key, id)| Label { key: strings.id(key), number: id.into(), text: 0 });
    let names = [(PROCESS, &thread.process_name), (COMM, &thread.comm), (THREAD, &thread.name)];
    let texts = names.into_iter().chain(thread.labels.iter().map(|(key, value)| (&**key, value)));
    ids.into_iter()
        .chain(texts.map(|(key, text)| Label { key: strings.id(key), text: strings.id(text), number: 0 }))
        .collect()
}

/// pprof's function has the file of its lines, and no module.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct FunctionInFile {
    function: PackedFunction,
    file: TextId,
}

impl Dense for FunctionInFile {
    fn slot(&self) -> usize {
        self.function.slot()
    }
}

/// A location for each frame, in order, and a mapping for each module.
#[derive(Default)]
struct Locations {
    modules: Set<TextId>,
    functions: DenseSet<FunctionInFile>,
    /// For each frame, an index in each of those.
    indexes: Vec<[u32; 2]>,
}

impl Locations {
    fn of(profile: &Profile, strings: &mut Strings) -> Self {
        let mut all = Self::default();
        for frame in profile.frames.iter() {
            let function = profile.functions[frame.function.0 as usize];
            let (module, file) = (function.module, frame.file.or(function.file));
            for text in [module, function.name, file, function.file] {
                strings.of_text(text);
            }
            let function =
                FunctionInFile { function: PackedFunction { module: TextId::EMPTY, ..function }, file };
            all.indexes.push([all.modules.insert_full(module).0 as u32, all.functions.insert(function)]);
        }
        all
    }

    fn mappings(&self, strings: &mut Strings) -> Vec<Mapping> {
        // The flags tell pprof not to look for the binaries.
        let mapping = Mapping {
            has_functions: true,
            has_files: true,
            has_lines: true,
            has_inlined_frames: true,
            ..Mapping::default()
        };
        self.modules
            .iter()
            .zip(1..)
            .map(|(module, id)| Mapping { id, file: strings.of_text(*module), ..mapping })
            .collect()
    }

    fn write(
        self,
        profile: &Profile,
        strings: &mut Strings,
        fields: &mut Fields<impl Write>,
    ) -> io::Result<()> {
        let mut location = Location { lines: vec![Line::default()], ..Location::default() };
        for ((frame, indexes), id) in profile.frames.iter().zip(self.indexes).zip(1..) {
            let [mapping, function] = indexes.map(|index| u64::from(index) + 1);
            (location.id, location.mapping, location.lines[0]) =
                (id, mapping, Line { function, line: frame.line.into() });
            fields.add_message(LOCATIONS, &location)?;
        }
        for (&FunctionInFile { function, file }, id) in self.functions.iter().zip(1..) {
            let [name, file, home_file] =
                [function.name, file, function.file].map(|text| strings.of_text(text));
            let PackedFunction { line, kind, plumbing, .. } = function;
            fields.add_message(
                FUNCTIONS,
                &Function { id, name, file, start_line: line.into(), kind, plumbing, home_file },
            )?;
        }
        Ok(())
    }
}
