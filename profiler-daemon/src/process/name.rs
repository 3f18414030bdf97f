//! What a process is called in reports.

use std::hash::{Hash, Hasher};
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::sync::{Arc, OnceLock};

use crate::runtime::python::command_line;

/// The interpreter's options and its script fit in this.
const COMMAND_LINE_BYTES: u64 = 16 * 1024;

struct Parts {
    comm: String,
    /// Learnt a little after the exec, and then true of the samples before that too.
    python_program: OnceLock<Option<String>>,
}

/// Equal only to its own clones.
#[derive(Clone)]
pub(crate) struct ProcessName(Arc<Parts>);

impl ProcessName {
    pub(crate) fn new(comm: String) -> Self {
        Self(Arc::new(Parts { comm, python_program: OnceLock::new() }))
    }

    pub(super) fn renamed(&self, comm: String) -> Self {
        Self(Arc::new(Parts { comm, python_program: self.0.python_program.clone() }))
    }

    pub(super) fn lacks_program(&self) -> bool {
        self.0.python_program.get().is_none()
    }

    /// `launcher` is the inode of the Python executable that the process was seen to map.
    pub(super) fn learn_python_program(&self, pid: u32, launcher: u64) {
        let command_line = super::read_with_patience(pid, move || {
            let mut bytes = Vec::new();
            std::fs::File::open(format!("/proc/{pid}/cmdline"))
                .ok()?
                .take(COMMAND_LINE_BYTES)
                .read_to_end(&mut bytes)
                .ok()?;
            // After another exec, these would be some other program's arguments.
            let is_still_python = std::fs::metadata(format!("/proc/{pid}/exe")).ok()?.ino() == launcher;
            (is_still_python && !bytes.is_empty()).then_some(bytes)
        });
        if let Some(bytes) = command_line {
            let _ = self.0.python_program.set(command_line::program(&bytes));
        }
    }

    pub(crate) fn comm(&self) -> &str {
        &self.0.comm
    }

    pub(crate) fn whole(&self) -> String {
        let comm = self.comm();
        // A script that was run through its `#!` line has given the process its name already.
        let is_comm = |program: &str| program.rsplit('/').next() == Some(comm);
        match self.0.python_program.get() {
            Some(Some(program)) if !is_comm(program) => format!("{comm} {program}"),
            _ => comm.into(),
        }
    }
}

impl PartialEq for ProcessName {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for ProcessName {}

impl Hash for ProcessName {
    fn hash<H: Hasher>(&self, state: &mut H) {
        Arc::as_ptr(&self.0).hash(state);
    }
}
