//! What a file's numbers stand for. Each list goes on from the same list in the row before. This is a
//! stored format.

use profiler_report::collector::{Batch, Catalog};
use profiler_report::{Function, FunctionRef, Selector, Thread, ThreadRef};
use serde::{Deserialize, Serialize};

use crate::encoded::Encoded;
use crate::error::{Error, Result};

/// A reader borrows the `Text`.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Definitions<Text = String> {
    pub(crate) functions: Vec<StoredFunction<Text>>,
    /// A function, a file if it is not the function's, and a line.
    pub(crate) frames: Vec<(u32, Text, u32)>,
    /// For each stack, how far before it its caller was defined, and its leaf. Stack 0 is the empty one.
    pub(crate) caller_distances: Vec<u32>,
    pub(crate) leaves: Vec<u32>,
    pub(crate) threads: Vec<StoredThread<Text>>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct StoredFunction<Text = String>(Text, Text, Text, u32, i32, bool);

#[derive(Serialize, Deserialize)]
pub(crate) struct StoredThread<Text = String>(u32, u32, Text, Text, Text, Labels<Text>);

/// In the order of their keys. postcard writes a map as it does a list of pairs.
type Labels<Text> = Vec<(Text, Text)>;

impl From<Function> for StoredFunction {
    fn from(Function { name, module, file, line, kind, plumbing }: Function) -> Self {
        Self(name, module, file, line, kind, plumbing)
    }
}

impl From<Thread> for StoredThread {
    fn from(Thread { pid, tid, process_name, comm, name, labels, .. }: Thread) -> Self {
        Self(pid, tid, process_name, comm, name, labels.into_iter().collect())
    }
}

impl StoredThread<&str> {
    /// One that is not wanted is never copied. A busy host has hundreds of thousands.
    pub(crate) fn define(self, catalog: &mut Catalog, selector: &Selector) {
        let Self(pid, tid, process_name, comm, name, labels) = self;
        let label = |wanted: &str| labels.iter().rfind(|(key, _)| *key == wanted).map(|(_, value)| *value);
        let verdict = selector.judge_ref(ThreadRef { pid, tid, process_name, comm, name }, label);
        if verdict != Some(true) {
            return catalog.define_unwanted_thread(verdict);
        }
        let [process_name, comm, name] = [process_name, comm, name].map(String::from);
        let labels = labels.into_iter().map(|(key, value)| (key.into(), value.into())).collect();
        catalog.define_thread(
            Thread { pid, tid, process_name, comm, name, labels, ..Thread::default() },
            selector,
        );
    }
}

impl<'a> From<StoredFunction<&'a str>> for FunctionRef<'a> {
    fn from(StoredFunction(name, module, file, line, kind, plumbing): StoredFunction<&'a str>) -> Self {
        Self { name, module, file, line, kind, plumbing }
    }
}

impl<'a> Definitions<&'a str> {
    /// Without its threads.
    pub(crate) fn into_batch(self) -> Batch<'a> {
        let Self { functions, frames, caller_distances, leaves, .. } = self;
        Batch { functions: functions.into_iter().map(Into::into).collect(), frames, caller_distances, leaves }
    }

    /// The memory that it takes, without its text.
    pub(crate) fn borrowed_bytes(&self) -> usize {
        let threads = self.threads.iter().map(|thread| size_of_val(thread) + size_of_val(&thread.5[..]));
        size_of_val(&self.functions[..])
            + size_of_val(&self.frames[..])
            + 8 * self.leaves.len()
            + threads.sum::<usize>()
    }
}

impl Definitions {
    pub(crate) fn is_empty(&self) -> bool {
        self.leaves.is_empty() && self.threads.is_empty()
    }

    /// Roughly the memory that a reader needs for them.
    pub(crate) fn bytes(&self) -> usize {
        let functions = self.functions.iter().map(|each| 128 + each.0.len() + each.1.len() + each.2.len());
        let frames = self.frames.iter().map(|(_, file, _)| 48 + file.len());
        functions.chain(frames).sum::<usize>() + 32 * self.leaves.len() + 200 * self.threads.len()
    }
}

/// A row of [`Definitions`], of which it is known only where each list begins.
pub(crate) struct EncodedRow {
    bytes: Vec<u8>,
    /// In the order of the fields: how many bytes are left at a list's first item, and its length.
    lists: [(usize, usize); 5],
}

/// The bytes from a list's first item on, and its length.
type List<'a> = (Encoded<'a>, usize);

impl EncodedRow {
    pub(crate) fn of(bytes: Vec<u8>) -> Result<Self> {
        let mut encoded = Encoded(&bytes);
        let mut list = |skip: fn(&mut Encoded, usize) -> Result<()>| {
            let len = encoded.number()? as usize;
            let left = encoded.0.len();
            skip(&mut encoded, len).map(|()| (left, len))
        };
        let (functions, frames) = (list(Self::skip_functions)?, list(Self::skip_frames)?);
        let distances = list(|encoded, len| encoded.skip_numbers(len))?;
        let leaves = list(|encoded, len| encoded.skip_numbers(len))?;
        let lists = [functions, frames, distances, leaves, list(|_, _| Ok(()))?];
        let row = Self { bytes, lists };
        if row.caller_distances().1 == row.leaves().1 { Ok(row) } else { Err(Error::Damaged) }
    }

    /// The memory that it takes in a growing list.
    pub(crate) fn bytes(&self) -> usize {
        2 * size_of::<Self>() + self.bytes.len()
    }

    fn list(&self, index: usize) -> List<'_> {
        let (left, len) = self.lists[index];
        (Encoded(&self.bytes[self.bytes.len() - left..]), len)
    }

    pub(crate) fn functions(&self) -> List<'_> {
        self.list(0)
    }

    pub(crate) fn frames(&self) -> List<'_> {
        self.list(1)
    }

    pub(crate) fn caller_distances(&self) -> List<'_> {
        self.list(2)
    }

    pub(crate) fn leaves(&self) -> List<'_> {
        self.list(3)
    }

    pub(crate) fn define_threads(&self, catalog: &mut Catalog, selector: &Selector) -> Result<()> {
        let (mut encoded, len) = self.list(4);
        (0..len).try_for_each(|_| {
            encoded.take::<StoredThread<&str>>().map(|thread| thread.define(catalog, selector))
        })
    }

    pub(crate) fn skip_functions(encoded: &mut Encoded, count: usize) -> Result<()> {
        for _ in 0..count {
            (0..3).try_for_each(|_| encoded.skip_text())?;
            encoded.skip_numbers(3)?;
        }
        Ok(())
    }

    pub(crate) fn skip_frames(encoded: &mut Encoded, count: usize) -> Result<()> {
        for _ in 0..count {
            encoded.skip_numbers(1)?;
            encoded.skip_text()?;
            encoded.skip_numbers(1)?;
        }
        Ok(())
    }

    pub(crate) fn take_function<'a>(encoded: &mut Encoded<'a>) -> Result<FunctionRef<'a>> {
        encoded.take::<StoredFunction<&str>>().map(Into::into)
    }
}
