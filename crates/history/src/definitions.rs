//! What a file's numbers stand for. Each list goes on from the same list in the row before. This is a
//! stored format.

use profiler_report::collector::Batch;
use profiler_report::{Function, FunctionRef, Thread};
use serde::{Deserialize, Serialize};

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

impl From<StoredThread<&str>> for Thread {
    fn from(StoredThread(pid, tid, process_name, comm, name, labels): StoredThread<&str>) -> Self {
        let [process_name, comm, name] = [process_name, comm, name].map(String::from);
        let labels = labels.into_iter().map(|(key, value)| (key.into(), value.into())).collect();
        Self { pid, tid, process_name, comm, name, labels, ..Self::default() }
    }
}

impl<'a> Definitions<&'a str> {
    /// Without its threads.
    pub(crate) fn into_batch(self) -> Batch<'a> {
        let function = |StoredFunction(name, module, file, line, kind, plumbing)| FunctionRef {
            name,
            module,
            file,
            line,
            kind,
            plumbing,
        };
        let Self { functions, frames, caller_distances, leaves, .. } = self;
        Batch { functions: functions.into_iter().map(function).collect(), frames, caller_distances, leaves }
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
