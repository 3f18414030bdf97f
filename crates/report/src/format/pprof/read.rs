use std::ops::Range;

use foldhash::HashMap;
use profiler_model::FileOffset;
use profiler_proto::pprof::{Label, Mapping, Sample};
use profiler_proto::v1::{Function, Kind, Thread};
use prost::Message;

use super::columns::Columns;
use super::definitions::{ById, Definitions, FileFunction, FileLocation, known};
use super::fields::{self, Stop};
use super::{COMM, FORMAT_VERSION, PID, PROCESS, SAMPLES, THREAD, TID};
use crate::format::budget::Budget;
use crate::format::language::kind_by_file;
use crate::profile::{Corrupt, FrameId, Profile, StackBuilder, StackId, ThreadId, Weight};
use crate::symbols::{PackedFrame, PackedFunction};
use crate::texts::TextId;

const THREAD_BYTES: usize = 600;

/// `None` if the file is not pprof. It is read twice, since samples may come before what they refer to.
pub(crate) fn read(bytes: &[u8], budget: &Budget) -> Option<Result<Profile, Corrupt>> {
    let read = Definitions::read(bytes, budget).and_then(|file| match file.header.format_version {
        _ if file.header.sample_types.is_empty() => Err(Stop::NotPprof),
        _ if file.strings.is_empty() => Err(undefined("string").into()),
        ..=FORMAT_VERSION => profile(file, bytes, budget),
        newer => Err(Corrupt(format!("it has format version {newer}, which needs a newer profctl")).into()),
    });
    match read {
        Ok(profile) => Some(Ok(profile)),
        Err(Stop::Refused(cause)) => Some(Err(cause)),
        Err(Stop::NotPprof) => None,
    }
}

fn profile(file: Definitions, bytes: &[u8], budget: &Budget) -> Result<Profile, Stop> {
    let Definitions { header, texts, strings, functions, locations, lines, addresses, samples } = file;
    let columns = Columns::of(&header, |index| strings.get(index as usize).map_or("", |id| texts.get(*id)));
    check_times([columns.coverage.start_unix_ns, columns.coverage.end_unix_ns])?;
    let mut reader = Reader {
        profile: Profile { texts: texts.into(), ..Profile::covering(columns.coverage.clone()) },
        budget,
        is_ours: header.format_version != 0,
        strings,
        locations: ById::default(),
        frames: Vec::with_capacity(lines.len()),
        stacks: StackBuilder::default(),
        threads: Threads::default(),
    };
    reader.add_locations(locations, lines, addresses, functions, header.mappings)?;

    let (mut sample, mut left) = (Sample::default(), samples);
    fields::take_while(bytes, |field| {
        if field.number == SAMPLES {
            sample.clear();
            sample.merge(field.bytes()?)?;
            reader.add_sample(&mut sample, &columns)?;
            left -= 1;
        }
        Ok(left > 0)
    })?;
    Ok(reader.profile)
}

struct Reader<'a> {
    profile: Profile,
    budget: &'a Budget,
    is_ours: bool,
    strings: Vec<TextId>,
    /// Where in `frames` each has its own.
    locations: ById<Range<u32>>,
    frames: Vec<FrameId>,
    stacks: StackBuilder<u64>,
    threads: Threads,
}

/// By a sample's labels and its slice of time.
type Threads = HashMap<(Vec<Label>, [i64; 2]), ThreadId>;

fn undefined(what: &str) -> Corrupt {
    Corrupt(format!("it uses a {what} without defining it"))
}

fn in_range<T: TryFrom<i64>>(number: i64) -> Result<T, Corrupt> {
    T::try_from(number).map_err(|_| Corrupt(format!("it holds the impossible number {number}")))
}

fn check_times(unix_ns: [i64; 2]) -> Result<(), Corrupt> {
    unix_ns.into_iter().try_for_each(|time| in_range::<u64>(time).map(drop))
}

fn weight(sample: &Sample, columns: &Columns) -> Result<Weight, Corrupt> {
    let value = |index: usize| {
        in_range::<u64>(*sample.values.get(index).ok_or_else(|| Corrupt("a sample lacks a value".into()))?)
    };
    let (ns, period_ns) = (value(columns.weight)?.saturating_mul(columns.factor), columns.coverage.period_ns);
    let by_period = || ns.saturating_add(period_ns / 2).checked_div(period_ns);
    Ok(Weight { samples: columns.count.map(value).transpose()?.or_else(by_period).unwrap_or(1), ns })
}

impl Reader<'_> {
    fn add_locations(
        &mut self,
        locations: Vec<FileLocation>,
        lines: Vec<(u64, u32)>,
        addresses: Vec<u64>,
        functions: ById<FileFunction>,
        mappings: Vec<Mapping>,
    ) -> Result<(), Corrupt> {
        let mut by_id = ById::default();
        mappings.into_iter().for_each(|mapping| by_id.insert(mapping.id, mapping));
        let (mut lines, mut addresses) = (lines.into_iter(), addresses.into_iter());
        for location in locations {
            let mapping = by_id.get(location.mapping).copied().unwrap_or_default();
            let (module, first) = (self.module(&mapping)?, self.frames.len() as u32);
            if location.lines == 0 {
                let address = addresses.next().expect("a location without lines has one");
                self.add_address(
                    module,
                    address.wrapping_sub(mapping.start).wrapping_add(mapping.file_offset),
                );
            }
            for (function, line) in lines.by_ref().take(location.lines as usize) {
                self.add_line(module, *functions.get(function).ok_or_else(|| undefined("function"))?, line)?;
            }
            self.locations.insert(location.id, first..self.frames.len() as u32);
        }
        Ok(())
    }

    fn module(&mut self, mapping: &Mapping) -> Result<TextId, Corrupt> {
        let path = self.text_id(mapping.file)?;
        let name = self.profile.texts.get(path).rsplit_once('/').filter(|_| !self.is_ours);
        Ok(name.map(|(_, name)| name.to_owned()).map_or(path, |name| self.profile.add_text(&name)))
    }

    fn add_address(&mut self, module: TextId, offset: u64) {
        let function = Function::unnamed(self.profile.texts.get(module), FileOffset(offset));
        let function = self.profile.add_function(function);
        self.frames.push(self.profile.add_packed_frame(PackedFrame {
            function,
            file: TextId::EMPTY,
            line: 0,
        }));
    }

    fn add_line(&mut self, module: TextId, function: FileFunction, line: u32) -> Result<(), Corrupt> {
        let (name, file) = (self.text_id(function.name.into())?, self.text_id(function.file.into())?);
        let module_name = self.profile.texts.get(module);
        self.budget.spend(module_name.len())?;
        let (home_file, kind) = if self.is_ours {
            (self.text_id(function.home_file.into())?, function.kind)
        } else {
            let kernel =
                (module_name == "kernel" || module_name.starts_with("[kernel")).then_some(Kind::Kernel);
            (file, kernel.or_else(|| kind_by_file(self.profile.texts.get(file))).unwrap_or_default().into())
        };
        let function = PackedFunction {
            name,
            module,
            file: home_file,
            line: function.line,
            kind,
            plumbing: function.plumbing,
        };
        let function = self.profile.add_packed_function(function);
        self.frames.push(self.profile.add_packed_frame(PackedFrame { function, file, line }));
        Ok(())
    }

    fn add_sample(&mut self, sample: &mut Sample, columns: &Columns) -> Result<(), Corrupt> {
        let weight = weight(sample, columns)?;
        if weight.ns != 0 {
            let span = [columns.coverage.start_unix_ns, columns.coverage.end_unix_ns];
            let slice = if self.is_ours { [sample.start_unix_ns, sample.end_unix_ns] } else { span };
            let (stack, thread) =
                (self.stack(&sample.locations)?, self.thread_id(&mut sample.labels, slice)?);
            self.profile.add_samples(thread, stack, weight);
        }
        Ok(())
    }

    fn stack(&mut self, locations: &[u64]) -> Result<StackId, Corrupt> {
        let frames_of = |id: u64| {
            let Range { start, end } = self.locations.get(id).ok_or_else(|| undefined("location"))?;
            Ok(&self.frames[*start as usize..*end as usize])
        };
        let depth =
            locations.iter().map(|id| frames_of(*id).map(<[_]>::len)).sum::<Result<usize, Corrupt>>()?;
        self.budget.check_stack(&self.profile, depth)?;
        // Inlined calls take time here, and no room in the file.
        self.budget.spend(depth - locations.len())?;
        self.stacks.add(locations.iter().rev().copied(), |caller, id| {
            Ok(frames_of(id)?.iter().fold(caller, |caller, frame| self.profile.add_call(caller, *frame)))
        })
    }

    fn thread_id(&mut self, labels: &mut Vec<Label>, slice: [i64; 2]) -> Result<ThreadId, Corrupt> {
        // Any other number is a measurement, such as the size of an allocation.
        let is_id = |key: &TextId| [PID, TID].contains(&self.profile.texts.get(*key));
        labels.retain(|label| label.number == 0 || self.strings.get(label.key as usize).is_none_or(is_id));
        let key = (labels.clone(), slice);
        if let Some(known) = self.threads.get(&key) {
            return Ok(*known);
        }
        check_times(slice)?;
        self.budget.spend(THREAD_BYTES + size_of_val(&labels[..]))?;
        let thread = self.thread(labels, slice)?;
        let thread = self.profile.add_thread(thread);
        self.threads.insert(key, thread);
        Ok(thread)
    }

    fn thread(&self, labels: &[Label], [start_unix_ns, end_unix_ns]: [i64; 2]) -> Result<Thread, Corrupt> {
        let mut thread = Thread { start_unix_ns, end_unix_ns, ..Thread::default() };
        for label in labels {
            match self.text(label.key)?.as_str() {
                PID => thread.pid = known(label.number),
                TID => thread.tid = known(label.number),
                PROCESS => thread.process_name = self.text(label.text)?,
                COMM => thread.comm = self.text(label.text)?,
                THREAD => thread.name = self.text(label.text)?,
                key => drop(thread.labels.insert(key.into(), self.text(label.text)?)),
            }
        }
        Ok(thread)
    }

    /// Each use of a text is paid for, since most outputs give each a copy.
    fn text_id(&self, index: i64) -> Result<TextId, Corrupt> {
        let id = *self.strings.get(index as usize).ok_or_else(|| undefined("string"))?;
        self.budget.spend(self.profile.texts.get(id).len())?;
        Ok(id)
    }

    fn text(&self, index: i64) -> Result<String, Corrupt> {
        Ok(self.profile.texts.get(self.text_id(index)?).into())
    }
}
