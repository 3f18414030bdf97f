use foldhash::HashMap;
use profiler_proto::pprof::{self, Line, Location, Mapping, Sample};
use profiler_proto::v1::{Function, Kind, Thread};
use prost::Message;

use super::columns::Columns;
use super::{COMM, FORMAT_VERSION, PID, PROCESS, THREAD, TID};
use crate::input::{check_size, kind_by_file};
use crate::profile::{Corrupt, Frame, FrameId, Profile, StackId, Weight};

/// `None` if the bytes are not pprof.
pub(crate) fn read(bytes: &[u8]) -> Option<Result<Profile, Corrupt>> {
    let file = pprof::Profile::decode(bytes).ok().filter(|file| !file.sample_types.is_empty())?;
    Some(match file.format_version {
        _ if file.strings.is_empty() => Err(undefined("string")),
        ..=FORMAT_VERSION => Reader::new(&file).profile(),
        newer => Err(Corrupt(format!("it has format version {newer}, which needs a newer profctl"))),
    })
}

struct Reader<'a> {
    file: &'a pprof::Profile,
    functions: HashMap<u64, &'a pprof::Function>,
    mappings: HashMap<u64, &'a Mapping>,
}

fn undefined(what: &str) -> Corrupt {
    Corrupt(format!("it uses a {what} without defining it"))
}

fn in_range<T: TryFrom<i64>>(number: i64) -> Result<T, Corrupt> {
    T::try_from(number).map_err(|_| Corrupt(format!("it holds the impossible number {number}")))
}

/// Some tools write -1 for a line or an id that they do not know.
fn known(number: i64) -> u32 {
    number.try_into().unwrap_or(0)
}

impl<'a> Reader<'a> {
    fn new(file: &'a pprof::Profile) -> Self {
        let functions = file.functions.iter().map(|function| (function.id, function)).collect();
        Self {
            file,
            functions,
            mappings: file.mappings.iter().map(|mapping| (mapping.id, mapping)).collect(),
        }
    }

    fn is_ours(&self) -> bool {
        self.file.format_version != 0
    }

    fn profile(&self) -> Result<Profile, Corrupt> {
        let columns = Columns::of(self.file);
        let mut profile = Profile::covering(columns.coverage.clone());
        let mut locations = HashMap::default();
        for location in &self.file.locations {
            locations.insert(location.id, self.frames(&mut profile, location)?);
        }
        for sample in &self.file.samples {
            let value = |index: usize| {
                in_range::<u64>(
                    *sample.values.get(index).ok_or_else(|| Corrupt("a sample lacks a value".into()))?,
                )
            };
            let ns = value(columns.weight)?.saturating_mul(columns.factor);
            let by_period =
                || ns.saturating_add(columns.coverage.period_ns / 2).checked_div(columns.coverage.period_ns);
            let samples = columns.count.map(value).transpose()?.or_else(by_period).unwrap_or(1);
            if ns == 0 {
                continue;
            }
            let (mut stack, mut depth) = (StackId::EMPTY, 0);
            for location in sample.locations.iter().rev() {
                let frames: &Vec<FrameId> = locations.get(location).ok_or_else(|| undefined("location"))?;
                depth += frames.len();
                check_size(&profile, depth)?;
                stack = frames.iter().fold(stack, |caller, frame| profile.add_call(caller, *frame));
            }
            let mut thread = self.thread(sample)?;
            if !self.is_ours() {
                (thread.start_unix_ns, thread.end_unix_ns) =
                    (columns.coverage.start_unix_ns, columns.coverage.end_unix_ns);
            }
            let thread = profile.add_thread(thread);
            profile.add_samples(thread, stack, Weight { samples, ns });
        }
        Ok(profile)
    }

    /// From the outermost of its inlined calls.
    fn frames(&self, profile: &mut Profile, location: &Location) -> Result<Vec<FrameId>, Corrupt> {
        let mapping = self.mappings.get(&location.mapping).map_or_else(Mapping::default, |mapping| **mapping);
        let path = self.text(mapping.file)?;
        let module = if self.is_ours() { &path } else { path.rsplit('/').next().unwrap_or_default() };
        if location.lines.is_empty() {
            let offset = location.address.wrapping_sub(mapping.start).wrapping_add(mapping.file_offset);
            let name = format!("{module}+{offset:#x}");
            let function =
                Function { name, module: module.into(), kind: Kind::Native.into(), ..Function::default() };
            let function = profile.add_function(function);
            return Ok(vec![profile.add_frame(Frame { function, file: String::new(), line: 0 })]);
        }
        location.lines.iter().rev().map(|line| self.frame(profile, module, line)).collect()
    }

    fn frame(&self, profile: &mut Profile, module: &str, line: &Line) -> Result<FrameId, Corrupt> {
        let function = self.functions.get(&line.function).ok_or_else(|| undefined("function"))?;
        let file = self.text(function.file)?;
        let (home_file, kind) = if self.is_ours() {
            (self.text(function.home_file)?, function.kind)
        } else {
            let kernel = (module == "kernel" || module.starts_with("[kernel")).then_some(Kind::Kernel);
            (file.clone(), kernel.or_else(|| kind_by_file(&file)).unwrap_or_default().into())
        };
        let id = profile.add_function(Function {
            name: self.text(function.name)?,
            module: module.into(),
            file: home_file,
            line: known(function.start_line),
            kind,
            plumbing: function.plumbing,
        });
        Ok(profile.add_frame(Frame { function: id, file, line: known(line.line) }))
    }

    fn thread(&self, sample: &Sample) -> Result<Thread, Corrupt> {
        let Sample { start_unix_ns, end_unix_ns, .. } = *sample;
        let mut thread = Thread { start_unix_ns, end_unix_ns, ..Thread::default() };
        for label in &sample.labels {
            match self.text(label.key)?.as_str() {
                PID => thread.pid = known(label.number),
                TID => thread.tid = known(label.number),
                PROCESS => thread.process_name = self.text(label.text)?,
                COMM => thread.comm = self.text(label.text)?,
                THREAD => thread.name = self.text(label.text)?,
                // A number is a measurement, such as the size of an allocation.
                _ if label.number != 0 => {}
                key => drop(thread.labels.insert(key.into(), self.text(label.text)?)),
            }
        }
        Ok(thread)
    }

    fn text(&self, index: i64) -> Result<String, Corrupt> {
        let bytes = self.file.strings.get(index as usize).ok_or_else(|| undefined("string"))?;
        Ok(String::from_utf8_lossy(bytes).into_owned())
    }
}
