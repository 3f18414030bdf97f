//! A sample's Python frames, named while their process is still as the sample found it.

use std::borrow::Cow;
use std::sync::Arc;

use profiler_common::python::FrameStyle;
use profiler_common::record::PythonEntry;
use profiler_common::walk::WalkEnd;

use super::merge::{Managed, Native, Role, anchor_each_call, greenlet_root, merge};
use super::{RawSample, outcome};
use crate::process::Process;
use crate::runtime::python::{CodeCatalog, RemoteCode, Resolved, UNKNOWN_FUNCTION};
use crate::symbolize::Site;

/// The id under which no names are ever learnt.
const UNKNOWN_CODE: u64 = 1;

pub(super) struct PythonStack {
    entries: Vec<Managed<Arc<Site>>>,
    end: WalkEnd,
    has_anchors: bool,
    /// The first entry without its line, in a process that has generated code.
    leaf_without_line: Option<Arc<Site>>,
}

impl PythonStack {
    pub(super) fn new(raw: &RawSample, process: &Process, catalog: &mut CodeCatalog) -> Self {
        let header = &raw.header;
        let mut stack = Self {
            entries: Vec::new(),
            end: outcome(header.python_outcome),
            has_anchors: true,
            leaf_without_line: None,
        };
        let Some(interpreter) = raw.python().first().and_then(|_| process.space.python()) else {
            return stack;
        };
        stack.has_anchors = interpreter.1.frame_style != FrameStyle::PER_CALL;
        let mut remote = None;
        for entry in raw.python() {
            let id = if entry.code == 0 {
                stack.entries.push(Managed::Anchor(entry.position));
                continue;
            } else if entry.code & PythonEntry::ID_BIT != 0 {
                entry.code
            } else {
                let program = header.first_sp ^ u64::from(header.pid) << 47;
                let remote = remote
                    .get_or_insert_with(|| RemoteCode::new([header.tid, header.pid], program, interpreter));
                match remote.resolve(entry, catalog, header.time_ns) {
                    Resolved::Code(id) => id,
                    Resolved::Unknown => UNKNOWN_CODE,
                    Resolved::Garbage => return Self { end: WalkEnd::InterpreterInTransition, ..stack },
                }
            };
            if stack.entries.is_empty() && process.space.regions.iter().any(|region| region.binary.is_none())
            {
                stack.leaf_without_line = catalog.site(id, None, header.time_ns);
            }
            stack
                .entries
                .extend(catalog.site(id, Some(entry.instruction()), header.time_ns).map(Managed::Frame));
        }
        stack
    }

    pub(super) fn has_named_leaf(&self) -> bool {
        let leaf = self.entries.iter().find_map(Managed::frame);
        leaf.is_some_and(|leaf| leaf.frames().iter().all(|frame| frame.function.name != UNKNOWN_FUNCTION))
    }

    /// Appends the user stack to `sites`.
    pub(super) fn merge_with(
        &self,
        native: &mut Vec<Native<Arc<Site>>>,
        mut native_end: WalkEnd,
        sites: &mut Vec<Arc<Site>>,
    ) -> WalkEnd {
        // A probe of a program that has only Python functions to count walks no native frames.
        if native.is_empty() && native_end == WalkEnd::Root && !self.entries.is_empty() {
            if matches!(self.end, WalkEnd::Root | WalkEnd::Truncated) {
                sites.extend(self.entries.iter().filter_map(Managed::frame));
            }
            return self.end;
        }
        let mut entries = Cow::Borrowed(&self.entries[..]);
        if let Some(root) =
            greenlet_root(native, &entries, self.has_anchors).filter(|_| self.end == WalkEnd::Root)
        {
            native.truncate(root + 1);
            native_end = WalkEnd::Root;
        }
        if !self.has_anchors {
            entries =
                anchor_each_call(native, &entries, native_end == WalkEnd::Root && self.end == WalkEnd::Root)
                    .into();
        }
        // CPython's JIT does not keep the running frame's position up to date.
        let evaluator = entries.iter().find_map(Managed::anchor).unwrap_or(u64::MAX);
        if let Some(leaf) = &self.leaf_without_line
            && native.iter().any(|frame| frame.role == Role::Generated && frame.sp < evaluator)
        {
            entries.to_mut()[0] = Managed::Frame(leaf.clone());
        }
        merge((native, native_end), (&entries, self.end), sites)
    }
}
