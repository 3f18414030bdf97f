use std::io::Read;

use flate2::read::MultiGzDecoder;
use foldhash::HashMap;
use profiler_proto::pprof::{self, Location, Sample};
use profiler_proto::v1::{Function, Thread};
use prost::Message;

use super::{COMM, FORMAT_VERSION, PID, PROCESS, THREAD, TID};
use crate::profile::{Corrupt, Frame, FrameId, Profile, StackId, Weight};

/// The most that a file may hold once it is unpacked.
pub const MAX_BYTES: u64 = 1 << 30;

pub fn read(gzipped: impl Read) -> Result<Profile, Corrupt> {
    let mut bytes = Vec::new();
    (MultiGzDecoder::new(gzipped).take(MAX_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|error| Corrupt(format!("it is not a whole gzipped pprof file ({error})")))?;
    if bytes.len() as u64 > MAX_BYTES {
        return Err(Corrupt("it unpacks to more than 1 GiB".into()));
    }
    let file =
        pprof::Profile::decode(&*bytes).map_err(|_| Corrupt("what it unpacks to is not pprof".into()))?;
    drop(bytes);
    match file.format_version {
        0 => Err(Corrupt("profctl did not write it, or another program has rewritten it".into())),
        FORMAT_VERSION => Reader::new(&file).profile(),
        newer => Err(Corrupt(format!("it has format version {newer}, which needs a newer profctl"))),
    }
}

struct Reader<'a> {
    file: &'a pprof::Profile,
    functions: HashMap<u64, &'a pprof::Function>,
    modules: HashMap<u64, i64>,
}

fn undefined(what: &str) -> Corrupt {
    Corrupt(format!("it uses a {what} without defining it"))
}

fn in_range<T: TryFrom<i64>>(number: i64) -> Result<T, Corrupt> {
    T::try_from(number).map_err(|_| Corrupt(format!("it holds the impossible number {number}")))
}

impl<'a> Reader<'a> {
    fn new(file: &'a pprof::Profile) -> Self {
        let functions = file.functions.iter().map(|function| (function.id, function)).collect();
        Self {
            file,
            functions,
            modules: file.mappings.iter().map(|mapping| (mapping.id, mapping.file)).collect(),
        }
    }

    fn profile(&self) -> Result<Profile, Corrupt> {
        let mut profile = Profile::covering(self.file.coverage.clone().unwrap_or_default());
        let mut frames = HashMap::default();
        for location in &self.file.locations {
            frames.insert(location.id, self.frame(&mut profile, location)?);
        }
        for sample in &self.file.samples {
            let mut stack = StackId::EMPTY;
            for location in sample.locations.iter().rev() {
                stack = profile.add_call(stack, *frames.get(location).ok_or_else(|| undefined("location"))?);
            }
            let [samples, ns] = sample.values[..] else {
                return Err(Corrupt("one of its samples lacks a count or a time".into()));
            };
            let thread = profile.add_thread(self.thread(sample)?);
            profile.add_samples(thread, stack, Weight { samples: in_range(samples)?, ns: in_range(ns)? });
        }
        Ok(profile)
    }

    fn frame(&self, profile: &mut Profile, location: &Location) -> Result<FrameId, Corrupt> {
        let line = location.lines.first().ok_or_else(|| undefined("line"))?;
        let function = self.functions.get(&line.function).ok_or_else(|| undefined("function"))?;
        let id = profile.add_function(Function {
            name: self.text(function.name)?,
            module: self.text(*self.modules.get(&location.mapping).ok_or_else(|| undefined("mapping"))?)?,
            file: self.text(function.home_file)?,
            line: in_range(function.start_line)?,
            kind: function.kind,
            plumbing: function.plumbing,
        });
        Ok(profile.add_frame(Frame {
            function: id,
            file: self.text(function.file)?,
            line: in_range(line.line)?,
        }))
    }

    fn thread(&self, sample: &Sample) -> Result<Thread, Corrupt> {
        let mut thread = Thread::default();
        for label in &sample.labels {
            match self.text(label.key)?.as_str() {
                PID => thread.pid = in_range(label.number)?,
                TID => thread.tid = in_range(label.number)?,
                PROCESS => thread.process_name = self.text(label.text)?,
                COMM => thread.comm = self.text(label.text)?,
                THREAD => thread.name = self.text(label.text)?,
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
