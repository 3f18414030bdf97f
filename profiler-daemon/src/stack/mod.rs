//! From the kernel's record of a sample to one whole stack.

mod memo;
mod merge;
mod python;
mod record;
mod resolved;

use std::rc::Rc;
use std::sync::Arc;

use bytemuck::Contiguous;
use profiler_common::maps::Session;
use profiler_common::memory::PageCache;
use profiler_common::native::{NativeWalk, Rule};
use profiler_common::record::{NativeFrame, PythonEntry, Words};
use profiler_common::walk::{Step, WalkEnd};

use self::memo::{Memo, SiteNumber, Sites};
use self::merge::{Native, Role};
use self::python::PythonStack;
pub(crate) use self::record::{RawSample, Record, SamplePool};
use crate::binary::{Binary, Tables};
use crate::cursor::until_nul;
use crate::labels::Cgroup;
use crate::process::{AddressSpace, Process, ProcessName};
use crate::runtime::python::CodeCatalog;
use crate::store::ThreadLabel;
use crate::symbolize::{GeneratedCode, Site, Symbolizer};

/// A sample with all that it needs of its process, so that it can wait for a table.
pub(crate) struct Sample {
    pub(crate) raw: Box<RawSample>,
    pub(crate) thread: ThreadLabel,
    /// When the daemon got it.
    pub(crate) received_ns: u64,
    space: Rc<AddressSpace>,
    generated: Rc<GeneratedCode>,
    python_entries: usize,
    /// Stands for the innermost native frame: a probe knows which inlined function it is the entry of.
    pub(crate) leaf: Option<Arc<Site>>,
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
            slice: 0..0,
        };
        Self {
            python_entries: python::read_missing_code(&mut raw, &process.space, codes),
            leaf: None,
            received_ns,
            thread,
            space: process.space.clone(),
            generated: process.generated.clone(),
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

    pub(crate) fn session(&self) -> Session {
        Session(self.raw.header.session)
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
    memo: Memo,
    python: PythonStack,
    native: Vec<Native<SiteNumber>>,
    merged: Vec<SiteNumber>,
    pub(crate) symbolizer: Symbolizer,
}

fn outcome(number: u32) -> WalkEnd {
    WalkEnd::from_integer(number).unwrap_or(WalkEnd::UnreadableStack)
}

fn role(binary: &Binary, file_offset: u64) -> Role {
    match binary.python() {
        Some((build, _)) if build.is_per_call_evaluator(file_offset) => Role::PerCallEvaluator,
        Some(_) => Role::Interpreter,
        None if binary.facts.get().is_some_and(|facts| facts.is_greenlet) => Role::Greenlet,
        None => Role::Other,
    }
}

impl Assembler {
    pub(crate) fn new(symbolizer: Symbolizer) -> Self {
        let (memo, python, native, merged) = Default::default();
        Self {
            pages: bytemuck::zeroed_box(),
            words: bytemuck::zeroed_box(),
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

    pub(crate) fn sweep(&mut self) {
        self.forget_sites();
        self.symbolizer.name_new_sites();
        self.symbolizer.sweep();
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

    /// Fills `self.native`, and says how it ends. As for `assemble`.
    fn resolve_native(&mut self, sample: &Sample, tables: &Tables, may_wait: bool) -> Option<WalkEnd> {
        let (header, space) = (&sample.raw.header, &*sample.space);
        let (mut walked, mut end) = (sample.raw.native(), outcome(header.native_outcome));
        self.words.len = 0;
        let is_stale = |frame: &NativeFrame| {
            space.find(frame.address).is_some_and(|region| region.replaced_ns > header.view_ns)
        };
        if space.replaced_ns > header.view_ns
            && let Some(index) = walked.iter().position(is_stale)
        {
            (walked, end) = (&walked[..=index], WalkEnd::CodeReplaced);
        } else if end == WalkEnd::NeedsTable {
            end = self.finish_walk(sample, tables);
        }
        if may_wait && end == WalkEnd::NeedsTable {
            return None;
        }

        let Self { memo, native, symbolizer, words, .. } = self;
        native.clear();
        for &NativeFrame { address, sp } in walked.iter().chain(bytemuck::cast_slice(words.as_slice())) {
            if let Some(known) = memo.native.get(&(space.id, address)) {
                native.push(Native { sp, ..*known });
                continue;
            }
            let file = space
                .find(address)
                .and_then(|region| Some((region.binary.as_ref()?, region.file_offset_of(address))));
            let file = file.filter(|(binary, _)| !binary.facts.get().is_some_and(|facts| facts.is_generated));
            let Some((binary, file_offset)) = file else {
                let frame = memo.sites.add(symbolizer.generated_site(&sample.generated, address));
                native.push(Native { frame, as_evaluator: frame, sp, role: Role::Generated });
                continue;
            };
            let is_inspected = binary.facts.get().is_some();
            if may_wait && !is_inspected {
                return None;
            }
            binary.sampled_ns.set(header.time_ns);
            let frame = memo.sites.add(symbolizer.native_site(binary, file_offset, header.time_ns));
            let as_evaluator = (binary.evaluator_offset()).map_or(frame, |entry| {
                memo.sites.add(symbolizer.function_site(binary, entry, header.time_ns))
            });
            let resolved = Native { frame, as_evaluator, sp, role: role(binary, file_offset) };
            memo.native.extend(is_inspected.then_some(((space.id, address), resolved)));
            native.push(resolved);
        }
        Some(end)
    }

    /// Goes on from where the kernel stopped, over its copy of the stack, into `self.words`.
    fn finish_walk(&mut self, sample: &Sample, tables: &Tables) -> WalkEnd {
        let header = &sample.raw.header;
        let copy = header.copy.pieces(sample.raw.copy());
        let mut walk = NativeWalk {
            registers: header.registers,
            first_sp: header.first_sp,
            frames: sample.raw.native().len() as u64,
        };
        self.pages.clear();
        loop {
            let Some(region) = sample.space.find(walk.address()) else { return WalkEnd::UnknownCode };
            let rule = region.binary.as_ref().map_or(Rule::FRAME_POINTER, |binary| {
                // In use from now on, so that its table is not evicted before this sample has had it.
                binary.sampled_ns.set(crate::clock::monotonic_ns());
                tables.prepare(binary);
                tables.rule(binary, region.file_offset_of(walk.address()))
            });
            match walk.step(rule, &copy, &mut self.pages, &mut self.words) {
                Step::Continue => {}
                Step::End(WalkEnd::UnreadableStack) => return WalkEnd::CopyExhausted,
                Step::End(WalkEnd::NeedsTable) => {
                    self.words.push([walk.address(), walk.registers.sp]);
                    return WalkEnd::NeedsTable;
                }
                Step::End(end) => return end,
            }
        }
    }
}
