//! From the kernel's record of a sample to one whole stack.

mod memo;
mod merge;
mod native;
pub(crate) mod outside;
mod python;
mod record;
mod resolved;
mod state;

use std::rc::Rc;
use std::sync::Arc;

use bytemuck::Contiguous;
use profiler_common::maps::SessionKey;
use profiler_common::memory::PageCache;
use profiler_common::record::{NativeFrame, PythonEntry, Words};
use profiler_common::runtime::VmWalk;
use profiler_common::walk::WalkEnd;

use self::memo::{Memo, SiteNumber, Sites};
use self::merge::Native;
use self::python::PythonStack;
pub(crate) use self::record::{RawSample, Record, SamplePool};
pub(crate) use self::state::waiting as state_of_wait;
use crate::binary::Tables;
use crate::cursor::until_nul;
use crate::engine::WaitStack;
use crate::labels::Cgroup;
use crate::process::{AddressSpace, Attachment, Process, ProcessName};
use crate::runtime::python::CodeCatalog;
use crate::store::ThreadLabel;
use crate::symbolize::{GeneratedCode, Site, Symbolizer};

/// A sample with all that it needs of its process, so that it can wait for a table.
pub(crate) struct Sample {
    pub(crate) raw: Box<RawSample>,
    pub(crate) thread: ThreadLabel,
    /// How many of the timer's ticks it counts for.
    pub(crate) ticks: u64,
    /// When the daemon got it.
    pub(crate) received_ns: u64,
    space: Rc<AddressSpace>,
    generated: Rc<GeneratedCode>,
    machine: Rc<Attachment>,
    python_entries: usize,
    /// Stands for the innermost native frame: a probe knows which inlined function it is the entry of.
    pub(crate) leaf: Option<Arc<Site>>,
    /// Where a wait's stack goes.
    pub(crate) wait: Option<Rc<WaitStack>>,
}

impl Sample {
    /// Without a process, only its kernel frames can be trusted.
    pub(crate) fn new(
        mut raw: Box<RawSample>,
        process: Option<&Process>,
        cgroup: Cgroup,
        codes: &mut CodeCatalog,
        received_ns: u64,
    ) -> Self {
        let unknown;
        let process = match process {
            Some(process) => process,
            None => {
                raw.drop_user_stack(WalkEnd::EventsLost);
                let name = String::from_utf8_lossy(until_nul(&raw.header.thread_name)).into_owned();
                unknown = Process::new(raw.header.pid, ProcessName::new(name));
                &unknown
            }
        };
        let header = &raw.header;
        let thread = ThreadLabel {
            pid: header.pid,
            tid: header.tid,
            process_name: process.name.clone(),
            name: header.thread_name,
            cgroup,
            access: header.access,
            slice: 0..0,
            state: state::of(&raw),
            gil_waiters: None,
            tasks: (!raw.tasks().is_empty()).then(|| state::tasks(&raw).into()),
        };
        Self {
            python_entries: python::read_missing_code(&mut raw, &process.space, codes),
            ticks: 1,
            leaf: None,
            wait: None,
            received_ns,
            thread,
            space: process.space.clone(),
            generated: process.generated.clone(),
            machine: process.machine.clone(),
            raw,
        }
    }

    /// The binary and file offset at which the thread was in user mode.
    pub(crate) fn position(&self) -> Option<(u64, u64)> {
        let address = self.raw.native().first().map_or(self.raw.header.registers.pc, |frame| frame.address);
        let region = self.space.find(address).filter(|_| self.raw.header.first_sp != 0)?;
        Some((region.binary.as_ref()?.id, region.file_offset_of(address)))
    }

    fn python(&self) -> &[PythonEntry] {
        &self.raw.python()[..self.python_entries]
    }

    pub(crate) fn session(&self) -> SessionKey {
        SessionKey(self.raw.header.session)
    }
}

pub(crate) struct Stack<'a> {
    assembler: &'a Assembler,
    pub(crate) end: WalkEnd,
}

impl<'a> Stack<'a> {
    /// From the leaf.
    pub(crate) fn sites(&self) -> impl DoubleEndedIterator<Item = &'a Arc<Site>> + use<'a> {
        let sites: &Sites = &self.assembler.memo.sites;
        self.assembler.merged.iter().map(|number| sites.get(*number))
    }

    pub(crate) fn has_named_python_leaf(&self) -> bool {
        self.assembler.python.has_named_leaf(&self.assembler.memo)
    }
}

/// It keeps its lists from one sample to the next, and so allocates nothing for a stack that it has met.
pub(crate) struct Assembler {
    pages: Box<PageCache>,
    words: Box<Words>,
    machine: Box<VmWalk>,
    frames: Vec<NativeFrame>,
    memo: Memo,
    python: PythonStack,
    native: Vec<Native<SiteNumber>>,
    merged: Vec<SiteNumber>,
    pub(crate) symbolizer: Symbolizer,
}

fn outcome(number: u32) -> WalkEnd {
    WalkEnd::from_integer(number).unwrap_or(WalkEnd::UnreadableStack)
}

impl Assembler {
    pub(crate) fn new(symbolizer: Symbolizer) -> Self {
        let (memo, python, native, merged) = Default::default();
        Self {
            pages: bytemuck::zeroed_box(),
            words: bytemuck::zeroed_box(),
            machine: bytemuck::zeroed_box(),
            frames: Vec::new(),
            memo,
            python,
            native,
            merged,
            symbolizer,
        }
    }

    fn forget_sites(&mut self) {
        self.memo.clear();
        self.python.resolved.clear();
    }

    pub(crate) fn sweep(&mut self, now_ns: u64) {
        self.forget_sites();
        self.symbolizer.name_new_sites();
        self.symbolizer.sweep(now_ns);
    }

    /// `None` if a worker has yet to deliver something and the sample `may_wait`.
    pub(crate) fn assemble(
        &mut self,
        sample: &Sample,
        (tables, codes): (&Tables, &mut CodeCatalog),
        may_wait: bool,
    ) -> Option<Stack<'_>> {
        if std::mem::take(&mut codes.has_revised) || self.memo.is_full() {
            self.forget_sites();
        }
        self.python.resolve(sample, &mut self.memo, codes);
        let native_end = self.resolve_native(sample, tables, may_wait)?;
        let Self { memo, python, native, merged, symbolizer, .. } = self;
        let leaf = sample.leaf.clone().map(|leaf| memo.sites.add(leaf));
        if let Some((leaf, innermost)) = leaf.zip(native.first_mut()) {
            (innermost.frame, innermost.as_evaluator) = (leaf, leaf);
        }
        python.drop_line_if_compiled((sample, native), memo, codes);

        merged.clear();
        for (index, address) in sample.raw.kernel().iter().enumerate() {
            // All but the first are return addresses.
            let address = address.wrapping_sub(u64::from(index > 0));
            let Some(address) = crate::symbolize::kernel_key(address, index, sample.raw.wait.is_some())
            else {
                continue;
            };
            let new = || memo.sites.add(symbolizer.kernel_site(address, sample.raw.header.time_ns));
            merged.push(*memo.kernel.entry(address).or_insert_with(new));
        }
        let end = python.merge_with(sample, (native, native_end), merged);
        // A function that is inlined in an evaluator lies above that evaluator's Python frames.
        if let Some(at) = leaf.and_then(|leaf| merged.iter().position(|site| *site == leaf)) {
            merged[..=at].rotate_right(1);
        }
        if end != WalkEnd::Root {
            merged.push(memo.sites.add(symbolizer.marker(end)));
        }
        Some(Stack { assembler: self, end })
    }
}
