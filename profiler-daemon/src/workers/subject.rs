//! Opening the file that goes with a request. It is done for each request, on the thread that asks the worker.

use std::any::Any;
use std::fs::File;
use std::io;

use profiler_inspect::worker::Worker;
use profiler_kernel::files::{self, PerfMap};
use profiler_kernel::proc;
use profiler_model::inspection::{Failure, Reply, Request};
use profiler_model::process::Handle;
use profiler_model::{BinaryId, Pid};
use profiler_pipeline::Subject;

use crate::binaries::{BinaryFile, unavailable};
use crate::held::Held;
use crate::pool::Claims;

/// The group of the perf maps that have yet to be found.
const UNKNOWN_DEVICE: u64 = 0;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Key {
    Binary(BinaryId),
    Process(Pid),
}

pub(super) fn claims(subject: &Subject) -> Claims<Key> {
    match subject {
        Subject::Nothing => Claims::NONE,
        Subject::Binary(handle) => {
            let binary = BinaryFile::of(handle);
            Claims::key(Key::Binary(binary.id)).in_group(binary.device())
        }
        Subject::PerfMap { pid, handle } => {
            let device = handle.get::<Held<PerfMap>>().and_then(|map| map.device());
            Claims::key(Key::Process(*pid)).in_group(device.unwrap_or(UNKNOWN_DEVICE))
        }
        Subject::Memory { pid, .. } | Subject::CommandLine { pid, .. } => Claims::key(Key::Process(*pid)),
    }
}

pub(super) fn call(worker: &mut Worker, subject: &Subject, request: &Request) -> Result<Reply, Failure> {
    let file = match subject {
        Subject::Nothing => return worker.call(request, None, |_| None),
        Subject::Binary(handle) => return call_with_binary(worker, &BinaryFile::of(handle), request),
        Subject::Memory { pid, tid, handle } => {
            kept(handle, || proc::memory(*pid, *tid)).and_then(File::try_clone)
        }
        Subject::PerfMap { pid, handle } => {
            kept(handle, || PerfMap::locate(*pid).map(Held::new)).and_then(|map| map.open())
        }
        Subject::CommandLine { pid, inode } => {
            proc::command_line(*pid, *inode).and_then(|bytes| files::in_memory("cmdline", &bytes))
        }
    };
    worker.call(request, Some(file.map_err(unavailable)?), |_| None)
}

fn call_with_binary(worker: &mut Worker, binary: &BinaryFile, request: &Request) -> Result<Reply, Failure> {
    binary.require_intact()?;
    let file = binary.handle().reopen().map_err(unavailable)?;
    let reply = worker.call(request, Some(file), |companion| binary.open_companion(companion));
    // Any other failure is no fact about the file, and may come from a file system that would hold up this check.
    if let Ok(_) | Err(Failure::Malformed(_)) = reply {
        binary.require_intact()?;
    }
    reply
}

/// What the handle holds, which `open` gives at its first use.
fn kept<T: Any + Send + Sync>(handle: &Handle, open: impl FnOnce() -> io::Result<T>) -> io::Result<&T> {
    if handle.get::<T>().is_none() {
        handle.fill(open()?);
    }
    Ok(handle.get().expect("a handle serves one kind of subject"))
}
