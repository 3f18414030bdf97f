//! What a file's numbers stand for. Each list goes on from the same list in the row before. This is a
//! stored format.

use std::collections::BTreeMap;

use profiler_report::{Function, Thread};
use serde::{Deserialize, Serialize};

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Definitions {
    pub(crate) functions: Vec<StoredFunction>,
    /// A function, a file if it is not the function's, and a line.
    pub(crate) frames: Vec<(u32, String, u32)>,
    /// For each stack, how far before it its caller was defined, and its leaf. Stack 0 is the empty one.
    pub(crate) caller_distances: Vec<u32>,
    pub(crate) leaves: Vec<u32>,
    pub(crate) threads: Vec<StoredThread>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct StoredFunction(String, String, String, u32, i32, bool);

#[derive(Serialize, Deserialize)]
pub(crate) struct StoredThread(u32, u32, String, String, String, BTreeMap<String, String>);

impl From<Function> for StoredFunction {
    fn from(Function { name, module, file, line, kind, plumbing }: Function) -> Self {
        Self(name, module, file, line, kind, plumbing)
    }
}

impl From<&StoredFunction> for Function {
    fn from(StoredFunction(name, module, file, line, kind, plumbing): &StoredFunction) -> Self {
        Self {
            name: name.clone(),
            module: module.clone(),
            file: file.clone(),
            line: *line,
            kind: *kind,
            plumbing: *plumbing,
        }
    }
}

impl From<Thread> for StoredThread {
    fn from(Thread { pid, tid, process_name, comm, name, labels, .. }: Thread) -> Self {
        Self(pid, tid, process_name, comm, name, labels)
    }
}

impl From<StoredThread> for Thread {
    fn from(StoredThread(pid, tid, process_name, comm, name, labels): StoredThread) -> Self {
        Self { pid, tid, process_name, comm, name, labels, ..Self::default() }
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
