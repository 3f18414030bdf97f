use foldhash::HashMap;
use profiler_proto::pprof::{self, Label, Line, Location, Mapping, Sample};
use profiler_proto::v1::{Function, Kind, Thread};
use prost::Message;

use super::columns::Columns;
use super::fields::{self, Field, Stop};
use super::{COMM, FORMAT_VERSION, PID, PROCESS, THREAD, TID};
use crate::format::budget::{Budget, RECORD_BYTES};
use crate::format::language::kind_by_file;
use crate::profile::{Corrupt, Frame, FrameId, Profile, StackId, ThreadId, Weight};

/// The numbers of fields in `pprof.proto`.
const SAMPLES: u32 = 2;
const STRINGS: u32 = 6;
const COMMENTS: u32 = 13;
/// Roughly the memory of a definition here and in the profile, and the most for each byte of its lists.
const DEFINITION_BYTES: usize = 256;
const DECODED_BYTES: usize = 12;
const THREAD_BYTES: usize = 600;

/// `None` if the file is not pprof. It is read twice, since samples may come before what they refer to.
pub(crate) fn read(bytes: &[u8], budget: &Budget) -> Option<Result<Profile, Corrupt>> {
    let read = definitions(bytes, budget).and_then(|file| match file.format_version {
        _ if file.sample_types.is_empty() => Err(Stop::NotPprof),
        _ if file.strings.is_empty() => Err(undefined("string").into()),
        ..=FORMAT_VERSION => Reader::new(&file, budget).profile(bytes),
        newer => Err(Corrupt(format!("it has format version {newer}, which needs a newer profctl")).into()),
    });
    match read {
        Ok(profile) => Some(Ok(profile)),
        Err(Stop::Refused(cause)) => Some(Err(cause)),
        Err(Stop::NotPprof) => None,
    }
}

/// All but the samples.
fn definitions(bytes: &[u8], budget: &Budget) -> Result<pprof::Profile, Stop> {
    let mut file = pprof::Profile::default();
    fields::for_each(bytes, |Field { number, whole, .. }| {
        match number {
            SAMPLES | COMMENTS => return Ok(budget.spend(RECORD_BYTES)?),
            STRINGS => budget.spend(DEFINITION_BYTES + whole.len())?,
            _ => budget.spend(DEFINITION_BYTES + DECODED_BYTES * whole.len())?,
        }
        Ok(file.merge(whole)?)
    })?;
    Ok(file)
}

struct Reader<'a> {
    file: &'a pprof::Profile,
    budget: &'a Budget,
    functions: HashMap<u64, &'a pprof::Function>,
    mappings: HashMap<u64, &'a Mapping>,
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

/// Some tools write -1 for a line or an id that they do not know.
fn known(number: i64) -> u32 {
    number.try_into().unwrap_or(0)
}

impl<'a> Reader<'a> {
    fn new(file: &'a pprof::Profile, budget: &'a Budget) -> Self {
        let functions = file.functions.iter().map(|function| (function.id, function)).collect();
        Self {
            file,
            budget,
            functions,
            mappings: file.mappings.iter().map(|mapping| (mapping.id, mapping)).collect(),
        }
    }

    fn is_ours(&self) -> bool {
        self.file.format_version != 0
    }

    fn profile(&self, bytes: &[u8]) -> Result<Profile, Stop> {
        let columns = Columns::of(self.file);
        let span = [columns.coverage.start_unix_ns, columns.coverage.end_unix_ns];
        check_times(span)?;
        let mut profile = Profile::covering(columns.coverage.clone());
        let (mut locations, mut threads) = (HashMap::default(), Threads::default());
        for location in &self.file.locations {
            locations.insert(location.id, self.frames(&mut profile, location)?);
        }
        fields::for_each(bytes, |field| {
            if field.number != SAMPLES {
                return Ok(());
            }
            let sample = Sample::decode(field.value)?;
            let weight = weight(&sample, &columns)?;
            if weight.ns != 0 {
                let stack = self.stack(&mut profile, &locations, &sample)?;
                let slice = if self.is_ours() { [sample.start_unix_ns, sample.end_unix_ns] } else { span };
                let thread = self.thread_id(&mut profile, &mut threads, sample.labels, slice)?;
                profile.add_samples(thread, stack, weight);
            }
            Ok(())
        })?;
        Ok(profile)
    }

    fn stack(
        &self,
        profile: &mut Profile,
        locations: &HashMap<u64, Vec<FrameId>>,
        sample: &Sample,
    ) -> Result<StackId, Corrupt> {
        let (mut stack, mut depth) = (StackId::EMPTY, 0);
        for location in sample.locations.iter().rev() {
            let frames = locations.get(location).ok_or_else(|| undefined("location"))?;
            depth += frames.len();
            self.budget.check_stack(profile, depth)?;
            stack = frames.iter().fold(stack, |caller, frame| profile.add_call(caller, *frame));
        }
        // Inlined calls take time here, and no room in the file.
        self.budget.spend(depth - sample.locations.len())?;
        Ok(stack)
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
        self.budget.spend(module.len())?;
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

    fn thread_id(
        &self,
        profile: &mut Profile,
        threads: &mut Threads,
        mut labels: Vec<Label>,
        slice: [i64; 2],
    ) -> Result<ThreadId, Corrupt> {
        // Any other number is a measurement, such as the size of an allocation.
        let is_id = |key: &Vec<u8>| [PID, TID].map(str::as_bytes).contains(&&key[..]);
        labels
            .retain(|label| label.number == 0 || self.file.strings.get(label.key as usize).is_none_or(is_id));
        let key = (labels, slice);
        if let Some(known) = threads.get(&key) {
            return Ok(*known);
        }
        check_times(slice)?;
        self.budget.spend(THREAD_BYTES + key.0.capacity() * size_of::<Label>())?;
        let thread = profile.add_thread(self.thread(&key.0, slice)?);
        threads.insert(key, thread);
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

    fn text(&self, index: i64) -> Result<String, Corrupt> {
        let bytes = self.file.strings.get(index as usize).ok_or_else(|| undefined("string"))?;
        self.budget.spend(bytes.len())?;
        Ok(String::from_utf8_lossy(bytes).into_owned())
    }
}
