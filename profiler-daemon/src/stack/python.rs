//! A sample's Python frames.

use profiler_common::record::PythonEntry;
use profiler_common::runtime::python::FrameStyle;
use profiler_common::walk::WalkEnd;

use super::memo::{Memo, SiteNumber};
use super::merge::{Managed, Native, Role, anchor_each_call, greenlet_root, merge};
use super::resolved::Resolved;
use super::{RawSample, Sample, outcome};
use crate::process::AddressSpace;
use crate::runtime::python::{CodeCatalog, RemoteCode, Resolved as Remote, UNKNOWN_FUNCTION};

/// The id under which no names are ever learnt.
const UNKNOWN_CODE: u64 = 1;

/// Gives ids to the code objects that the kernel could not read, while they are still as the sample
/// found them. Returns how many of its entries can be used.
pub(super) fn read_missing_code(
    raw: &mut RawSample,
    space: &AddressSpace,
    catalog: &mut CodeCatalog,
) -> usize {
    let Some(interpreter) = raw.python().first().and_then(|_| space.python()) else { return 0 };
    if raw.header.code_salt == 0 {
        return raw.python().len();
    }
    let (header, mut remote) = (raw.header, None);
    let is_missing = |entry: &PythonEntry| entry.code != 0 && entry.code & PythonEntry::ID_BIT == 0;
    for (index, entry) in raw.python_mut().iter_mut().enumerate().filter(|(_, entry)| is_missing(entry)) {
        let remote = remote
            .get_or_insert_with(|| RemoteCode::new([header.tid, header.pid], header.code_salt, interpreter));
        entry.code = match remote.resolve(entry, catalog, header.time_ns) {
            Remote::Code(id) => id,
            Remote::Unknown => UNKNOWN_CODE,
            Remote::Garbage => {
                raw.header.python_outcome = WalkEnd::InterpreterInTransition as u32;
                return index;
            }
        };
    }
    raw.python().len()
}

/// Those of the sample that is being assembled.
#[derive(Default)]
pub(super) struct PythonStack {
    pub(super) resolved: Resolved<SiteNumber>,
    anchored: Vec<Managed<SiteNumber>>,
}

impl PythonStack {
    pub(super) fn resolve(&mut self, sample: &Sample, memo: &mut Memo, catalog: &mut CodeCatalog) {
        self.resolved
            .replace(sample.python(), |entry| memo.python(entry, catalog, sample.raw.header.time_ns));
    }

    pub(super) fn has_named_leaf(&self, memo: &Memo) -> bool {
        let leaf = self.resolved.managed().iter().find_map(Managed::frame).map(|leaf| memo.sites.get(leaf));
        leaf.is_some_and(|leaf| leaf.frames().iter().all(|frame| frame.function.name != UNKNOWN_FUNCTION))
    }

    /// CPython's JIT does not keep the running frame's position up to date.
    pub(super) fn drop_line_if_compiled(
        &mut self,
        (sample, native): (&Sample, &[Native<SiteNumber>]),
        memo: &mut Memo,
        catalog: &mut CodeCatalog,
    ) {
        let Some(generated) = native.iter().find(|frame| frame.role == Role::Generated) else { return };
        let evaluator = self.resolved.managed().iter().find_map(Managed::anchor).or_else(|| {
            native.iter().find(|frame| frame.role == Role::PerCallEvaluator).map(|frame| frame.sp)
        });
        if let Some(leaf) = sample.python().first().filter(|leaf| leaf.code != 0)
            && evaluator.is_none_or(|evaluator| generated.sp < evaluator)
            && let Some(site) = catalog.site(leaf.code, None, sample.raw.header.time_ns)
        {
            self.resolved.replace_leaf(memo.sites.add(site));
        }
    }

    /// Appends the user stack to `sites`.
    pub(super) fn merge_with(
        &mut self,
        sample: &Sample,
        (mut native, mut native_end): (&[Native<SiteNumber>], WalkEnd),
        sites: &mut Vec<SiteNumber>,
    ) -> WalkEnd {
        let end = outcome(sample.raw.header.python_outcome);
        // A probe of a program that has only Python functions to count walks no native frames.
        if native.is_empty() && native_end == WalkEnd::Root && !self.resolved.managed().is_empty() {
            if matches!(end, WalkEnd::Root | WalkEnd::Truncated) {
                sites.extend(self.resolved.managed().iter().filter_map(Managed::frame));
            }
            return end;
        }
        let python = sample.python().first().and_then(|_| sample.space.python());
        let has_anchors = python.is_none_or(|(_, layout)| layout.frame_style != FrameStyle::PER_CALL);
        if let Some(root) =
            greenlet_root(native, self.resolved.managed(), has_anchors).filter(|_| end == WalkEnd::Root)
        {
            (native, native_end) = (&native[..=root], WalkEnd::Root);
        }
        if !has_anchors {
            let both_whole = native_end == WalkEnd::Root && end == WalkEnd::Root;
            self.anchored.clear();
            self.anchored.extend(anchor_each_call(native, self.resolved.managed(), both_whole));
        }
        merge(
            (native, native_end),
            (if has_anchors { self.resolved.managed() } else { &self.anchored }, end),
            sites,
        )
    }
}
